//! What the real library is known to do to a process, and must not do to ours.

use std::time::Duration;

use gpusluice::{Device, ErrorKind, Mode, RouteRequest};

use crate::fixture::{MIB, Sample, assert_same};
use crate::{by, by_cufile, on_double, read, read_scattered};

fn input() -> std::path::PathBuf {
    std::fs::read_link("/proc/self/fd/0").unwrap()
}

#[test]
fn a_library_that_does_not_open_harms_neither_the_process_nor_the_file() {
    let cases = [
        ((1200, "DOUBLE_FAULT=open-hangs GPUSLUICE_CUFILE_DEADLINE=0.3"), "did not answer within 300ms"),
        ((1200, "DOUBLE_FAULT=open-aborts"), "killed a trial process with signal 6"),
        (
            (1150, "DOUBLE_FAULT=open-fails"),
            "the CUDA driver or nvidia-fs (cuFile error 5033); its log says \"no CUDA here\"",
        ),
        (
            (1150, "DOUBLE_FAULT=file=5027"),
            "identify the volume that holds it (cuFile error 5027); its log says \"no such volume\"",
        ),
        ((1150, "DOUBLE_FAULT=file=5030"), "its own buffers (cuFile error 5030)"),
        ((1150, "GPUSLUICE_LIBCUFILE=libm.so.6"), "1.13 or later is needed"),
        ((1150, "GPUSLUICE_LIBCUFILE="), "(no-gpu)"),
    ];
    on_double(&cases, |cause| {
        let (sample, before) = (Sample::new(100), input());
        let error = by(RouteRequest::Cufile).mode(Mode::Create).open(&sample.path).unwrap_err();
        assert!(
            matches!(error.kind(), ErrorKind::RouteUnavailable { .. }) && error.to_string().contains(cause),
            "{error}"
        );
        assert_same(&sample.on_disk(), &sample.bytes);
        assert_eq!(input(), before);
    });
}

#[test]
fn opening_leaves_descriptor_0_and_the_environment_as_they_were() {
    on_double(&[((1150, "DOUBLE_FAULT=open-closes-input"), ())], |()| {
        let (sample, before) = (Sample::new(100), (input(), Vec::from_iter(std::env::vars_os())));
        read(&by_cufile(&sample), &sample, 100).unwrap();
        assert_eq!((input(), Vec::from_iter(std::env::vars_os())), before);
    });
}

#[test]
fn every_form_of_error_is_decoded() {
    let cases = [
        ((1200, "DOUBLE_FAULT=transfer=-1,28"), ("No space left", Some(libc::ENOSPC))),
        ((1200, "DOUBLE_FAULT=transfer=-5,0"), ("Input/output error", Some(libc::EIO))),
        ((1200, "DOUBLE_FAULT=transfer=-5030,0"), ("it failed inside", None)),
        ((1200, "DOUBLE_FAULT=transfer=-1,5036"), ("could not pin GPU memory", None)),
        ((1200, "DOUBLE_FAULT=transfer=-1,0"), ("Input/output error", Some(libc::EIO))),
        ((1200, "DOUBLE_FAULT=transfer=0,0"), ("unexpected end of file", None)),
    ];
    on_double(&cases, |(words, errno)| {
        let sample = Sample::new(MIB);
        let file = by_cufile(&sample);
        let error = read(&file, &sample, 5000).unwrap_err();
        let message = error.to_string();
        assert!(["sample.bin", "read bytes 0..5000", words].iter().all(|part| message.contains(part)), "{message}");
        assert_eq!(error.raw_os_error(), *errno);
        read_scattered(&file, &sample, Device::Cpu, 40).unwrap_err();
    });
}

#[test]
fn an_error_in_a_batchs_unsigned_result_is_no_count() {
    on_double(&[((1200, "DOUBLE_FAULT=transfer=-5017,0"), ())], |()| {
        let sample = Sample::new(MIB);
        let error = read_scattered(&by_cufile(&sample), &sample, Device::Cpu, 40).unwrap_err().to_string();
        assert!(error.contains("past what was registered of the buffer (cuFile error 5017)"), "{error}");
    });
}

#[test]
fn short_counts_are_carried_on_and_the_end_of_the_file_is_an_error() {
    on_double(&[((1200, "DOUBLE_FAULT=short"), ())], |()| {
        let sample = Sample::new(MIB);
        let file = by_cufile(&sample);
        assert_eq!(read(&file, &sample, MIB).unwrap().bytes, MIB as u64);
        assert!(matches!(
            file.read_into(&mut vec![0; 10], MIB as u64 - 5).unwrap_err().kind(),
            ErrorKind::PastEnd { .. }
        ));
    });
}

#[test]
fn a_batch_that_never_ends_is_given_up() {
    on_double(&[((1200, "DOUBLE_FAULT=batch-sticks"), ())], |()| {
        let sample = Sample::new(MIB);
        let file = by(RouteRequest::Cufile).deadline(Duration::from_millis(50)).open(&sample.path).unwrap();
        assert!(matches!(read_scattered(&file, &sample, Device::Cpu, 40).unwrap_err().kind(), ErrorKind::TimedOut(_)));
    });
}
