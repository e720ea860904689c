//! The machine that the tests run on, against what other means say of it.

use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::sync::Arc;

use gpusluice_provenance::doctor::Examination;
use gpusluice_provenance::{DeviceFacts, Provenance, Route};

fn cpu() -> DeviceFacts {
    DeviceFacts { kind: "cpu".into(), ..DeviceFacts::default() }
}

#[test]
fn provenance_names_the_kernel_and_the_mount_and_is_read_once() {
    let file = File::open("/proc/version").unwrap();
    let provenance = Provenance::of(file.as_fd(), &cpu());
    assert_eq!(provenance.software.kernel.as_deref(), rustix::system::uname().release().to_str().ok());
    assert_eq!(provenance.filesystem.kind.as_deref(), Some("proc"));
    let device = file.metadata().unwrap().dev();
    assert_eq!(
        provenance.filesystem.device_number,
        Some(format!("{}:{}", rustix::fs::major(device), rustix::fs::minor(device)))
    );
    assert!(provenance.ruled_out.iter().map(|ruled_out| ruled_out.route).eq([Route::Nvfs, Route::P2pdma, Route::Nvme]));

    assert!(Arc::ptr_eq(&provenance, &Provenance::of(File::open("/proc/uptime").unwrap().as_fd(), &cpu())));
    let gpu = DeviceFacts { kind: "cuda".into(), uuid: Some("GPU-1".into()), ..DeviceFacts::default() };
    assert_eq!(Provenance::of(file.as_fd(), &gpu).device, gpu);
    assert_ne!(Provenance::of(File::open("/dev/null").unwrap().as_fd(), &cpu()).filesystem, provenance.filesystem);
}

#[test]
fn a_file_on_no_visible_mount_is_not_credited_to_the_root() {
    let anonymous = rustix::fs::memfd_create("anonymous", rustix::fs::MemfdFlags::CLOEXEC).unwrap();
    let provenance = Provenance::of(anonymous.as_fd(), &cpu());
    assert_eq!((&provenance.filesystem.kind, &provenance.storage.name), (&None, &None));
}

#[test]
fn the_verdicts_on_a_file_are_those_of_trying_it() {
    let possible = |path: &str, route| Examination::new().path(path).run().unwrap().routes[&route].possible;
    let ours = env!("CARGO_MANIFEST_PATH");
    let direct = File::options().read(true).custom_flags(rustix::fs::OFlags::DIRECT.bits() as i32).open(ours);
    let in_memory = rustix::fs::statfs(ours).unwrap().f_type == 0x0102_1994;
    assert_eq!(possible(ours, Route::Odirect), Some(direct.is_ok() && !in_memory));
    assert_eq!(possible(ours, Route::Mapped), Some(true));
    assert_eq!(possible("/proc/version", Route::Mapped), Some(false));
    assert_eq!(possible("/proc/version", Route::Buffered), Some(true));
    assert_eq!(possible("/dev/null", Route::Buffered), Some(false));
    let error = Examination::new().path("/no/such/file").run().unwrap_err().to_string();
    assert!(error.starts_with("cannot examine /no/such/file: No such file"), "{error}");
}
