//! Failures, and the forms in which cuFile's functions return them.

use std::ffi::c_int;
use std::fmt;

use gpusluice::cufile::Fault;
use gpusluice::cufile::abi::Status;
use gpusluice::{Error, ErrorKind, device};

/// The values of `CUfileOpError` that this library gives.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Code {
    DriverNotOpen = 5001,
    UnsupportedLimit = 5003,
    PlatformNotSupported = 5007,
    IoNotSupported = 5008,
    DeviceNotSupported = 5009,
    CudaFailed = 5011,
    PointerRange = 5014,
    ContextMismatch = 5015,
    MappingRange = 5017,
    InvalidFileType = 5018,
    InvalidOpenFlag = 5019,
    InvalidValue = 5022,
    AlreadyRegistered = 5023,
    NotRegistered = 5024,
    DriverAlreadyOpen = 5026,
    HandleNotRegistered = 5027,
    HandleAlreadyRegistered = 5028,
    Internal = 5030,
    NoNewDescriptor = 5031,
    BatchFull = 5037,
    AsyncNotSupported = 5038,
}

/// What the caller is told, and what the receipt can say besides.
#[derive(Clone, Debug)]
pub(crate) struct Failure {
    fault: Fault,
    cause: Option<Error>,
}

pub(crate) type Result<T = ()> = std::result::Result<T, Failure>;

impl Code {
    pub(crate) fn because(self, cause: Error) -> Failure {
        Failure { cause: Some(cause), ..self.into() }
    }

    /// Fails with this code unless `holds`.
    pub(crate) fn unless(self, holds: bool) -> Result {
        if holds { Ok(()) } else { Err(self.into()) }
    }
}

/// Refuses a null pointer.
pub(crate) fn given<T>(argument: Option<T>) -> Result<T> {
    argument.ok_or_else(|| Code::InvalidValue.into())
}

impl From<Fault> for Failure {
    fn from(fault: Fault) -> Self {
        Self { fault, cause: None }
    }
}

impl From<Code> for Failure {
    fn from(code: Code) -> Self {
        Fault::Code(Status { code: code as c_int, cuda: 0 }).into()
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let code = |code: Code, cuda| Fault::Code(Status { code: code as c_int, cuda });
        let fault = match error.kind() {
            ErrorKind::Invalid(_) => code(Code::InvalidValue, 0),
            ErrorKind::Closed => code(Code::HandleNotRegistered, 0),
            ErrorKind::RouteUnavailable { .. } => code(Code::IoNotSupported, 0),
            ErrorKind::TimedOut(_) => Fault::System(libc::ETIMEDOUT),
            ErrorKind::Device(device::Error::OutOfMemory { .. }) => Fault::System(libc::ENOMEM),
            ErrorKind::Device(device::Error::ForeignContext(_)) => code(Code::ContextMismatch, 0),
            ErrorKind::Device(device::Error::Cuda { code: cuda, .. }) => code(Code::CudaFailed, *cuda as c_int),
            ErrorKind::Device(_) => code(Code::CudaFailed, 0),
            _ => Fault::System(error.raw_os_error().unwrap_or(libc::EIO)),
        };
        Self { fault, cause: Some(error) }
    }
}

impl From<device::Error> for Failure {
    fn from(error: device::Error) -> Self {
        Error::from(error).into()
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.cause {
            Some(cause) => cause.fmt(f),
            None => self.fault.fmt(f),
        }
    }
}

impl Failure {
    /// As a batch's event or a stream call's result has it: `errno` would be another thread's.
    pub(crate) fn negated(&self) -> isize {
        match self.fault {
            Fault::System(number) | Fault::Code(Status { code: number, .. }) => -(number as isize),
        }
    }
}

pub(crate) fn errno() -> c_int {
    std::io::Error::last_os_error().raw_os_error().unwrap_or(0)
}

pub(crate) fn set_errno(errno: c_int) {
    // SAFETY: this thread's own.
    unsafe { *libc::__errno_location() = errno };
}

/// What an exported function returns.
pub(crate) trait Answer: Copy {
    /// What it says when all went well.
    type Value;

    fn of(result: Result<Self::Value>) -> Self;

    /// What the real library means by it.
    fn fault(self, errno: c_int) -> Option<Fault>;
}

impl Answer for Status {
    type Value = ();

    fn of(result: Result) -> Self {
        match result.map_err(|failure| failure.fault) {
            Ok(()) => Self::default(),
            Err(Fault::Code(status)) => status,
            Err(Fault::System(_)) => Self { code: Code::Internal as c_int, cuda: 0 },
        }
    }

    fn fault(self, _: c_int) -> Option<Fault> {
        Fault::check(self).err()
    }
}

/// A count; or -1 with `errno` where the system refused; or a negated code.
impl Answer for isize {
    type Value = u64;

    fn of(result: Result<u64>) -> Self {
        match result {
            Ok(count) => count as isize,
            Err(Failure { fault: Fault::System(errno), .. }) => {
                set_errno(errno);
                -1
            }
            Err(failure) => failure.negated(),
        }
    }

    fn fault(self, errno: c_int) -> Option<Fault> {
        Fault::count(self, errno).err()
    }
}

impl Answer for () {
    type Value = ();

    fn of(_: Result) {}

    fn fault(self, _: c_int) -> Option<Fault> {
        None
    }
}
