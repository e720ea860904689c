//! Standard output and standard error. Commands print only through this, since `println!` panics on a closed pipe.

use std::fmt::Display;
use std::io::{self, Write};

use serde::Serialize;

use crate::exit::{Failure, Outcome};

/// Where a command's results and complaints go.
#[derive(Debug)]
pub(crate) struct Console {
    json: bool,
}

impl Console {
    pub(crate) fn new(json: bool) -> Self {
        Self { json }
    }

    pub(crate) fn is_json(&self) -> bool {
        self.json
    }

    /// Prints a result: `value` as one line under `--json`, else `text`.
    pub(crate) fn result(&self, value: &impl Serialize, text: impl Display) -> Outcome<()> {
        let line = if self.json { serde_json::to_string(value).map_err(Failure::failed)? } else { text.to_string() };
        let mut out = io::stdout().lock();
        match writeln!(out, "{}", line.trim_end_matches('\n')).and_then(|()| out.flush()) {
            // A reader that has gone, such as `head`, has all that it wanted.
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
                Err(Failure::failed(format_args!("cannot write to standard output: {error}")))
            }
            _ => Ok(()),
        }
    }

    /// Prints on standard error what would spoil the data on standard output.
    pub(crate) fn aside(&self, text: impl Display) {
        let _ = writeln!(io::stderr(), "{text}");
    }

    /// Prints a complaint on standard error.
    pub(crate) fn error(&self, message: impl Display) {
        // File names are other people's text, which must not steer the terminal.
        let message = message.to_string().replace(|c: char| c.is_control() && c != '\n', "\u{fffd}");
        let _ = writeln!(io::stderr(), "gpusluice: {message}");
    }
}
