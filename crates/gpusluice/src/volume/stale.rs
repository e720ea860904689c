//! The errors for storage that another program has changed under a volume.

use std::path::Path;

use crate::{Error, ErrorKind};

pub(super) fn changed(path: &Path) -> Error {
    let message = "it has changed while a volume had it open, so reads may have been stale; invalidate the volume or open it again";
    Error::from(ErrorKind::Changed(message.into())).on(path)
}

pub(super) fn nameless(path: &Path) -> Error {
    let message = "it has been deleted or replaced, so the writes are in no file that has a name";
    Error::from(ErrorKind::Changed(message.into())).on(path)
}

pub(super) fn replaced(path: &Path) -> Error {
    Error::from(ErrorKind::Changed("another file has taken its name; open it again".into())).on(path)
}
