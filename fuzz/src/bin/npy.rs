//! A .npy file that opens holds all its rows, and reads alike with the header that we would write.
#![no_main]

use gpusluice::{Layout, LayoutHint};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let read = |bytes: &[u8]| Layout::of_path(gpusluice_fuzz::file("table.npy", bytes), &LayoutHint::default());
    let Ok(layout) = read(bytes) else { return };
    let data = &bytes[layout.data_offset() as usize..][..layout.data_bytes() as usize];
    let again = read(&[&layout.npy_header(64), data].concat()).unwrap();
    assert_eq!((again.shape(), again.row_bytes()), (layout.shape(), layout.row_bytes()));
});
