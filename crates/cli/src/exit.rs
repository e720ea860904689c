//! How a command ends.

use std::fmt;

use gpusluice::ErrorKind;

/// The exit statuses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Status {
    Done = 0,
    Failed = 1,
    WrongCall = 2,
    Flagged = 3,
    Excluded = 4,
}

/// What a command returns.
pub(crate) type Outcome<T = Status> = Result<T, Failure>;

/// A message for standard error, and the status that goes with it.
#[derive(Debug)]
pub(crate) struct Failure {
    status: Status,
    message: String,
}

impl Failure {
    /// The work could not be done.
    pub(crate) fn failed(message: impl fmt::Display) -> Self {
        Self { status: Status::Failed, message: message.to_string() }
    }

    /// The arguments cannot be right.
    pub(crate) fn wrong_call(message: impl fmt::Display) -> Self {
        Self { status: Status::WrongCall, message: message.to_string() }
    }

    pub(crate) fn status(&self) -> Status {
        self.status
    }
}

impl From<gpusluice::Error> for Failure {
    fn from(error: gpusluice::Error) -> Self {
        match error.kind() {
            ErrorKind::Invalid(_) => Self::wrong_call(error),
            ErrorKind::Excluded(_) => Self { status: Status::Excluded, message: error.to_string() },
            _ => Self::failed(error),
        }
    }
}

impl From<gpusluice::device::Error> for Failure {
    fn from(error: gpusluice::device::Error) -> Self {
        Self::failed(error)
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}
