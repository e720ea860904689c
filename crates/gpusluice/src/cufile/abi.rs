//! cuFile's C types. They are the same from 1.13 to 1.20; the statistics are not, and have a [`Layout`](super::Layout).

use std::ffi::{c_int, c_uint, c_void};
use std::mem::offset_of;

/// `CUfileHandle_t`, and the handle of a batch.
pub(super) type RawHandle = *mut c_void;

/// `CUfileError_t`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct Status {
    /// Zero, or from 5001.
    pub code: c_int,
    /// A `CUresult`, where the code is 5011.
    pub cuda: c_int,
}

/// `CUfileDescr_t` for a file descriptor.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Descriptor {
    /// [`Descriptor::FD`].
    pub kind: c_int,
    /// In C, an `int` in a union with a pointer: only its low half counts.
    pub fd: i64,
    /// For file systems in user space.
    pub operations: *const c_void,
}

impl Descriptor {
    /// The kind that holds a Linux file descriptor.
    pub const FD: c_int = 1;
}

/// `CUfileDrvProps_t`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Properties {
    /// nvidia-fs's version, limits and flags.
    pub nvfs: [u64; 4],
    /// The feature flags, and three sizes of caches.
    pub limits: [c_uint; 4],
    /// The most entries of a batch.
    pub batch_entries: c_uint,
    /// In milliseconds.
    pub batch_timeout: c_uint,
}

/// `CUfileIOParams_t`: one entry of a batch.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Entry {
    /// [`Entry::BATCH`].
    pub mode: c_int,
    /// The buffer.
    pub base: *mut c_void,
    /// Where it starts in the file.
    pub file_offset: i64,
    /// Where it starts in the buffer.
    pub buffer_offset: i64,
    /// Its length.
    pub size: usize,
    /// The file.
    pub handle: RawHandle,
    /// 0 reads, and 1 writes.
    pub opcode: c_int,
    /// Comes back in its event.
    pub cookie: usize,
}

impl Entry {
    /// The only mode.
    pub const BATCH: c_int = 1;
}

/// `CUfileIOEvents_t`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Event {
    /// The entry's.
    pub cookie: usize,
    /// One of the constants, or a failure.
    pub status: c_uint,
    /// A count, or a negated error. The header calls it unsigned.
    pub result: isize,
}

impl Event {
    /// Waiting, or pending.
    pub const UNFINISHED: c_uint = 0x1 | 0x2;
    /// Done.
    pub const COMPLETE: c_uint = 0x10;
}

const _: () = assert!(size_of::<Status>() == 8 && size_of::<Descriptor>() == 24 && size_of::<Properties>() == 56);
const _: () = assert!(offset_of!(Descriptor, fd) == 8 && offset_of!(Properties, batch_entries) == 48);
const _: () = assert!(size_of::<Entry>() == 64 && size_of::<Event>() == 24);

/// `cuFileRead` and `cuFileWrite`: the file, the buffer, the size, the file offset and the buffer offset.
pub type Transfer = unsafe extern "C" fn(RawHandle, *mut c_void, usize, i64, i64) -> isize;
/// Their stream-ordered forms, with the same by pointer, then the result and the stream.
pub(super) type StreamTransfer =
    unsafe extern "C" fn(RawHandle, *mut c_void, *mut usize, *mut i64, *mut i64, *mut isize, *mut c_void) -> Status;
