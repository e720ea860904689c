//! Errors that say what was being done.

use std::fmt::Display;
use std::io;

pub(crate) trait Explain<T> {
    /// Puts `subject` before the error's text, and keeps its kind.
    fn about(self, subject: impl Display) -> io::Result<T>;
}

impl<T, E: Into<io::Error>> Explain<T> for Result<T, E> {
    fn about(self, subject: impl Display) -> io::Result<T> {
        self.map_err(Into::into).map_err(|error| io::Error::new(error.kind(), format!("{subject}: {error}")))
    }
}

/// Returns an error of the given `io::ErrorKind`.
macro_rules! refuse {
    ($kind:ident, $($text:tt)+) => {
        return Err(std::io::Error::new(std::io::ErrorKind::$kind, format!($($text)+)))
    };
}
pub(crate) use refuse;

/// As in `1, 2, 3`.
pub(crate) fn listed(items: impl IntoIterator<Item = impl Display>) -> String {
    let items: Vec<_> = items.into_iter().map(|item| item.to_string()).collect();
    if items.is_empty() { "none".into() } else { items.join(", ") }
}
