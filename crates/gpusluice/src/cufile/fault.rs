//! libcufile's errors, in all the forms that it gives them.

use std::{fmt, io};

use super::abi::Status;

const CODES: std::ops::Range<i64> = 5001..6000;
const CUDA_FAILED: i32 = 5011;

/// Why a call into libcufile failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// An `errno`.
    System(i32),
    /// One of its own codes.
    Code(Status),
}

impl Fault {
    /// The outcome of a call that returns a status.
    pub fn check(status: Status) -> Result<(), Self> {
        if status.code == 0 { Ok(()) } else { Err(Self::Code(status)) }
    }

    /// The outcome of a transfer: a count, a negated code, a negated `errno`, or -1 with either in `errno`. Pass 0
    /// where `errno` was not this thread's to see.
    pub fn count(result: isize, errno: i32) -> Result<u64, Self> {
        let number = match result {
            0.. => return Ok(result as u64),
            -1 => i64::from(errno).abs(),
            negated => (negated as i64).saturating_neg(),
        };
        Err(match number {
            code if CODES.contains(&code) => Self::Code(Status { code: code as i32, cuda: 0 }),
            errno @ 1..4096 => Self::System(errno as i32),
            _ => Self::System(libc::EIO),
        })
    }

    pub(super) fn is_cuda(self) -> bool {
        matches!(self, Self::Code(Status { code: CUDA_FAILED, .. }))
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::System(errno) => io::Error::from_raw_os_error(errno).fmt(f),
            Self::Code(Status { code: CUDA_FAILED, cuda: cuda @ 1.. }) => {
                write!(f, "the CUDA driver answered it with error {cuda} (cuFile error {CUDA_FAILED})")
            }
            Self::Code(Status { code, .. }) => write!(f, "{} (cuFile error {code})", meaning(code)),
        }
    }
}

fn meaning(code: i32) -> &'static str {
    match code {
        5001 => "its driver is not open, as happens without nvidia-fs where compat mode is disallowed",
        5002 | 5003 => "a setting is wrong or out of range; check cufile.json",
        5004 | 5005 => "it does not work with this version of nvidia-fs",
        5006 => "its driver is closing",
        5007 => "it does not support this platform",
        5008 => "it has no route to this file",
        5009 => "it does not support this GPU",
        5010 | 5048 => "nvidia-fs failed; dmesg has the cause",
        CUDA_FAILED => "a call to the CUDA driver failed",
        5012 | 5013 => "the buffer is not memory of a kind that it can use",
        5014 => "the range runs past the end of the buffer's allocation",
        5015 | 5047 => "the buffer belongs to another CUDA context",
        5016 | 5017 => "the range runs past what was registered of the buffer",
        5018 => "it takes only regular files and block devices",
        5019 | 5020 => "it refuses the flags that the file was opened with",
        5022 => "an argument is out of its range",
        5023 => "the buffer is registered already",
        5024 => "the buffer is not registered",
        5025 => "it may not use nvidia-fs or the file; check the permissions of /dev/nvidia-fs*",
        5026 => "its driver is open already",
        5027 => "it did not register the file, most often because it could not identify the volume that holds it",
        5028 => "the file is registered already",
        5029 => "it did not find the GPU",
        5030 => "it failed inside, most often while identifying the volume or allocating its own buffers",
        5031 => "it could not open the file a second time; check the limit on open files",
        5033 => "it could not set itself up, most often for want of the CUDA driver or nvidia-fs",
        5034 => "cufile.json forbids it for this file",
        5035 | 5039..=5042 => "a batch failed",
        5036 | 5045 => "it could not pin GPU memory; BAR1 or its limit may be used up",
        5037 => "the batch is full",
        5038 => "it cannot make stream-ordered calls here",
        5043 => "it is out of memory",
        5044 => "the transfer failed",
        5046 => "a look-up in its own tables failed",
        5049 => "the batch needs compat mode, which is disallowed",
        _ => "it failed with a code that this release does not know",
    }
}
