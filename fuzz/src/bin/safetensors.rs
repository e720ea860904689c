//! A safetensors file that opens gives each tensor the file's own bytes.
#![no_main]

use gpusluice::Device;
use gpusluice::checkpoint::Checkpoint;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Ok(checkpoint) = Checkpoint::open(gpusluice_fuzz::file("model.safetensors", bytes)) else { return };
    let loaded = checkpoint.load(Device::Cpu).unwrap();
    let data = checkpoint.tensors().iter().flat_map(|tensor| loaded[&tensor.name].to_vec().unwrap());
    let header = u64::from_le_bytes(*bytes.first_chunk().unwrap()) as usize;
    assert!(data.eq(bytes[8 + header..].iter().copied()));
    checkpoint.close().unwrap();
});
