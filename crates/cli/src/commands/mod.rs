//! One file a command: its arguments, and a `run` that hands them to the library.

use crate::console::Console;
use crate::exit::Outcome;

#[derive(Debug, clap::Subcommand)]
pub(crate) enum Command {}

impl Command {
    pub(crate) fn run(self, _console: &Console) -> Outcome {
        match self {}
    }
}
