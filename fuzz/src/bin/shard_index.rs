//! A sharded checkpoint's index leads to no tensor but those of the one shard that there is.
#![no_main]

use gpusluice::checkpoint::Checkpoint;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let header = br#"{"a":{"dtype":"U8","shape":[1],"data_offsets":[0,1]}}"#;
    gpusluice_fuzz::file("shard", [&(header.len() as u64).to_le_bytes()[..], header, &[7]].concat());
    if let Ok(checkpoint) = Checkpoint::open(gpusluice_fuzz::file("model.safetensors.index.json", bytes)) {
        assert!(checkpoint.tensors().iter().all(|tensor| tensor.name == "a"));
        checkpoint.close().unwrap();
    }
});
