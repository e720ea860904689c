//! Which file each of the real library's handles stands for.

use std::collections::BTreeMap;
use std::os::fd::{BorrowedFd, RawFd};
use std::sync::Arc;

use gpusluice::cufile::abi::{Descriptor, Status};
use gpusluice::provenance::Provenance;
use gpusluice::{Device, facts_of};
use parking_lot::Mutex;

/// A descriptor, and its provenance once a transfer has shown the device.
type Registered = (RawFd, Option<Arc<Provenance>>);

static FILES: Mutex<BTreeMap<usize, Registered>> = Mutex::new(BTreeMap::new());

/// # Safety
/// The pointers are those that `real` passes to `cuFileHandleRegister`.
pub(crate) unsafe fn registering(
    real: impl FnOnce() -> Status,
    out: *const usize,
    descriptor: *const Descriptor,
) -> Status {
    let status = real();
    // SAFETY: the library has accepted both, and filled in the handle.
    unsafe {
        if status.code == 0 && (*descriptor).kind == Descriptor::FD && (*descriptor).fd as RawFd >= 0 {
            FILES.lock().insert(*out, ((*descriptor).fd as RawFd, None));
        }
    }
    status
}

pub(crate) fn deregistering(real: impl FnOnce(), handle: usize) {
    FILES.lock().remove(&handle);
    real();
}

/// Of the handle's first transfer, whose buffer is at `base`.
pub(super) fn provenance(handle: usize, base: u64) -> Arc<Provenance> {
    let mut files = FILES.lock();
    let Some((fd, known)) = files.get_mut(&handle) else { return Arc::default() };
    let find = || {
        let device = Device::holding(base).ok().flatten().unwrap_or(Device::Cpu);
        // SAFETY: the program keeps a registered descriptor open.
        let mut provenance = Provenance::of(unsafe { BorrowedFd::borrow_raw(*fd) }, &facts_of(device));
        Arc::make_mut(&mut provenance).software.libcufile = super::library().ok().map(|library| library.version());
        provenance
    };
    known.get_or_insert_with(find).clone()
}
