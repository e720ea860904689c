//! GPUs that this machine does not have, each played by a double of its driver in a child process.

use std::process::Output;
use std::sync::Arc;
use std::time::Duration;

use gpusluice::{Device, DeviceChoice, File, ManyFiles, Memory, Route, RouteRequest, Stream, finish_jobs};
use gpusluice_testing::with_driver_double;

use crate::fixture::{KIB, MIB, Sample, assert_same};
use crate::{legs, on_few_cores, open};

/// Runs `check` in a child whose streams answer `status`.
fn with_driver(status: u32, check: impl FnOnce(Device)) -> Option<Output> {
    with_driver_double(include_str!("driver_double.cpp"), &[("libcuda.so.1", &format!("-DSTATUS={status}"))], || {
        check(Device::open(DeviceChoice::Cuda(Some(0))).unwrap())
    })
}

#[test]
fn a_dropped_job_on_a_dead_gpu_does_not_hold_up_the_exit() {
    let output = with_driver(700, |device| {
        let sample = Sample::new(KIB);
        let (file, memory) = (File::open(&sample.path).unwrap(), Arc::new(Memory::new(device, KIB).unwrap()));
        drop(file.read_into_async(memory, 0, &Stream::default_of(device)).unwrap());
        drop(file);
        assert!(finish_jobs(Duration::from_secs(20)));
    });
    let Some(Output { status, stderr, .. }) = output else { return };
    let said = String::from_utf8_lossy(&stderr);
    assert!(status.code() == Some(1) && said.contains("nobody asked") && said.contains("cuEventQuery"), "{said}");
}

#[test]
fn a_gpu_that_cannot_pin_read_only_pages_is_never_asked_to() {
    with_driver(0, |device| {
        let (sample, memory) = (Sample::new(8 * MIB), Memory::new(device, 8 * MIB).unwrap());
        let receipt = on_few_cores().open(&sample.path).unwrap().read_into(&memory, 0).unwrap();
        assert_eq!((legs(&receipt), receipt.fallbacks.len()), (vec![(Route::Buffered, 8 * MIB)], 0));
        assert_same(&memory.to_vec().unwrap(), &sample.bytes);
        let refusal = open(&sample, RouteRequest::Mapped).read_into(&memory, 0).unwrap_err();
        assert!(refusal.to_string().contains("cannot register read-only memory"), "{refusal}");
    });
}

#[test]
fn one_call_fills_two_gpus_side_by_side() {
    let source = concat!(include_str!("driver_double.cpp"), include_str!("two_gpus_double.cpp"));
    with_driver_double(source, &[("libcuda.so.1", "-DSTATUS=0 -DTWO_GPUS")], || {
        let sample = Sample::new(12 * MIB);
        let gpus = [0, 1].map(|number| Device::open(DeviceChoice::Cuda(Some(number))).unwrap());
        assert!(gpus.iter().all(|gpu| Device::in_use().any(|used| used == *gpu)));
        let (memories, mut files) = (gpus.map(|gpu| Memory::new(gpu, 6 * MIB).unwrap()), ManyFiles::new());
        files.add(&sample.path, &memories[0], 0);
        files.add(&sample.path, &memories[1], 6 * MIB as u64);
        // More workers would copy with a kernel, and the double runs none.
        let receipt = on_few_cores().read_many(files).unwrap();
        assert_same(&memories.each_ref().map(|memory| memory.to_vec().unwrap()).concat(), &sample.bytes);
        let mut named: Vec<_> = receipt.places().map(|place| place.device.ordinal).collect();
        named.sort();
        assert_eq!(named, [Some(0), Some(1)]);
    });
}
