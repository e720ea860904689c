//! NVIDIA's own library on a GPU, forced into compat mode so that every machine gives the same legs.

use std::sync::Arc;

use gpusluice::Route::CufilePosix;
use gpusluice::{Device, DeviceChoice, ErrorKind, FileOptions, Memory, Mode, RouteRequest, Stream};

use crate::fixture::{Hold, MIB, Sample, assert_same, noise};
use crate::libraries::{Udev, real, with_udev};
use crate::{case_in_child, legs, read_scattered, rerun};

fn on_real(body: impl Fn(Device, &FileOptions)) {
    if case_in_child().is_some() {
        let options = FileOptions::new().mode(Mode::Update).route(RouteRequest::Cufile);
        return body(
            Device::open(DeviceChoice::Cuda(None)).unwrap(),
            &options.deadline(std::time::Duration::from_secs(10)),
        );
    }
    let program = std::env::current_exe().unwrap();
    for (case, library) in real().iter().enumerate() {
        let folder = tempfile::tempdir_in(program.parent().unwrap()).unwrap();
        let Some(mut command) = with_udev(Udev::Entry, folder.path(), &program) else { return };
        command.env("GPUSLUICE_LIBCUFILE", library).env("CUFILE_FORCE_COMPAT_MODE", "true");
        rerun(&body, case, command, folder.path());
    }
}

#[test]
fn plain_calls_and_batches_move_the_right_bytes_and_are_counted() {
    on_real(|gpu, options| {
        let (sample, memory) = (Sample::new(64 * MIB + 5), Memory::new(gpu, 64 * MIB).unwrap());
        let file = options.open(&sample.path).unwrap();
        let receipt = file.read_into(&memory, 5).unwrap();
        assert_same(&memory.to_vec().unwrap(), &sample.bytes[5..]);
        let batched = read_scattered(&file, &sample, gpu, 1000).unwrap();
        let mut host = vec![0; 5000];
        file.read_into(&mut host, 3).unwrap();
        assert_same(&host, &sample.bytes[3..5003]);
        let fresh = noise(9 * MIB + 1, 3);
        let written = file.write(&Memory::from_bytes(gpu, &fresh).unwrap(), 60 * MIB as u64).unwrap();
        assert_same(&sample.on_disk(), &[&sample.bytes[..60 * MIB], &fresh].concat());
        eprintln!("{receipt}\n{batched}\n{written}");
        assert_eq!(legs(&receipt), [(CufilePosix, 64 * MIB, 17)]);
        assert_eq!(legs(&written), [(CufilePosix, 9 * MIB + 1, 3)]);
        assert_eq!(legs(&batched), [(CufilePosix, 512_000, 1000)]);
    });
}

#[test]
fn stream_calls_wait_for_their_stream_and_are_counted() {
    on_real(|gpu, options| {
        for stream in [Stream::new(gpu).unwrap(), Stream::default_of(gpu)] {
            let (sample, memory) = (Sample::new(2 * MIB), Arc::new(Memory::new(gpu, MIB).unwrap()));
            let file = options.open(&sample.path).unwrap();
            // The first calls load kernels and allocate, which would wait for the one that holds the stream.
            file.read_into_async(memory.clone(), 0, &stream).unwrap().wait().unwrap();
            let hold = Hold::on(&stream);
            let read = file.read_into_async(memory.clone(), MIB as u64, &stream).unwrap();
            let write = file.write_async(memory.clone(), 0, &stream).unwrap();
            assert!(!read.done() && !write.done());
            assert_same(&sample.on_disk(), &sample.bytes);
            drop(hold);
            let (read, write) = (read.wait().unwrap(), write.wait().unwrap());
            assert_same(&sample.on_disk(), &sample.bytes[MIB..].repeat(2));
            let short = file.read_into_async(memory, 2 * MIB as u64 - 4096, &stream).unwrap().wait().unwrap_err();
            assert!(matches!(short.kind(), ErrorKind::PastEnd { .. }), "{short}");
            eprintln!("{read}\n{write}");
            for receipt in [read, write] {
                assert_eq!((receipt.bytes, receipt.bytes_by(CufilePosix)), (MIB as u64, MIB as u64));
            }
        }
    });
}
