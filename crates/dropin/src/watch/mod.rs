//! cuFile's calls, handed to the real library. Its answers pass unchanged, and its counters give the legs.

mod batch;
mod files;
mod stream;
mod window;

use std::sync::OnceLock;
use std::time::Instant;

use gpusluice::Error;
use gpusluice::cufile::Library;
use gpusluice::cufile::abi::Status;

pub(crate) use batch::{collecting, dropping_batch, submitting};
pub(crate) use files::{deregistering, registering};
pub(crate) use stream::queueing;

use crate::answer::{Code, Result, errno, set_errno};
use crate::exports::Direction;
use crate::session::complain;
use window::{InFlight, Kind};

/// The real library, which is loaded at the program's first call.
pub(crate) fn library() -> Result<&'static Library> {
    static LIBRARY: OnceLock<std::result::Result<Library, String>> = OnceLock::new();
    let library = LIBRARY.get_or_init(|| {
        let path =
            crate::audit::displaced().ok_or("there is no real libcufile to watch; name it in GPUSLUICE_LIBCUFILE");
        let library = path.map_err(String::from).and_then(|path| Library::load(&path));
        library.inspect(Library::start_counting).inspect_err(|cause| complain(format_args!("{cause}")))
    });
    library.as_ref().map_err(|cause| Code::DriverNotOpen.because(Error::invalid(cause)))
}

pub(crate) fn opening(real: impl FnOnce() -> Status) -> Status {
    let status = real();
    window::expect_new_driver();
    status
}

pub(crate) fn transfer(real: impl FnOnce() -> isize, direction: Direction, handle: usize, base: u64) -> isize {
    let (call, start) = (InFlight::begin(Kind::from(direction), files::provenance(handle, base)), Instant::now());
    let (count, errno) = (real(), errno());
    if let Ok(count) = u64::try_from(count) {
        call.moved(direction, &[count], start.elapsed());
    }
    drop(call);
    set_errno(errno);
    count
}
