//! A part of a file's page cache, mapped and registered so that a device reads it in place.

use std::io;
use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use gpusluice_device::{Access, Device, Registration, cores_of_rank};
use gpusluice_io::local::Mapping;
use gpusluice_provenance::reason;

use crate::memory::Charge;
use crate::record::Refusal;

/// Threads share out a mapping's page tables in parts of this length (W1).
const POPULATED_AT_ONCE: usize = 128 << 20;

/// Dropping this waits for every running kernel, so hold it in a [`Deferred`](gpusluice_device::Deferred).
#[derive(Debug)]
pub(crate) struct PinnedPages {
    // Declared first, so that it ends before the mapping does.
    registration: Registration,
    mapping: Mapping,
    _charge: Charge,
}

impl PinnedPages {
    /// Pins `range`, which starts on a page boundary, reading whatever of it is not resident.
    pub(crate) fn new(
        file: &std::fs::File,
        range: Range<u64>,
        device: Device,
        charge: Charge,
    ) -> Result<Self, Refusal> {
        if !device.can_register_read_only() {
            return Err(Refusal::new(
                reason::REGISTRATION_REFUSED,
                "this GPU's driver cannot register read-only memory",
            ));
        }
        let unmappable = |error| Refusal::new(reason::MAPPING_REFUSED, error);
        let mapping = Mapping::new(file, range).map_err(unmappable)?;
        populate(&mapping).map_err(unmappable)?;
        // SAFETY: the mapping outlives the registration.
        let registration = unsafe { Registration::new(device, mapping.as_ptr(), mapping.bytes(), Access::Read) };
        let registration = registration.map_err(|error| Refusal::new(reason::REGISTRATION_REFUSED, error))?;
        Ok(Self { registration, mapping, _charge: charge })
    }

    /// The first byte, as the device sees it.
    pub(crate) fn address(&self) -> u64 {
        self.registration.address()
    }

    /// The `cpu` device reads through this, and so must arm and check it.
    pub(crate) fn mapping(&self) -> &Mapping {
        &self.mapping
    }
}

/// The driver would fill the page tables itself, on one thread and under its lock.
fn populate(mapping: &Mapping) -> io::Result<()> {
    let (next, failure) = (AtomicUsize::new(0), OnceLock::new());
    let work = |_| {
        while let start = next.fetch_add(POPULATED_AT_ONCE, Relaxed)
            && start < mapping.bytes()
            && failure.get().is_none()
        {
            _ = mapping.populate(start..start + POPULATED_AT_ONCE).map_err(|error| failure.set(error));
        }
    };
    let threads = (mapping.bytes() / POPULATED_AT_ONCE).min(cores_of_rank() as usize);
    gpusluice_fork::side_by_side(1..threads, None, &work, &|| ());
    failure.into_inner().map_or(Ok(()), Err)
}
