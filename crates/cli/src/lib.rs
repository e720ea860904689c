//! The `gpusluice` command, as a library so that other packages can ship it too.

mod commands;
mod console;
mod exit;
mod options;
mod outputs;
mod progress;
mod stored;

use std::ffi::OsString;

use clap::Parser;

use crate::console::Console;
use crate::exit::Status;

/// Moves data between storage and GPU memory, and proves which way it went.
#[derive(Debug, Parser)]
#[command(name = "gpusluice", bin_name = "gpusluice", version)]
struct Call {
    /// Print one JSON object a line, and nothing else, on standard output
    #[arg(long, global = true, display_order = 900)]
    json: bool,
    #[command(subcommand)]
    command: commands::Command,
}

/// Runs the command and gives its exit status. The first of `args` is the program's name.
pub fn main(args: impl IntoIterator<Item = impl Into<OsString> + Clone>) -> u8 {
    let call = match Call::try_parse_from(args) {
        Ok(call) => call,
        Err(error) => {
            // If even this cannot be printed, the status is all that is left to say.
            let _ = error.print();
            return if error.use_stderr() { Status::WrongCall } else { Status::Done } as u8;
        }
    };
    // SAFETY: ignoring a signal runs no code. A closed pipe and a file-size limit then arrive as errors.
    unsafe {
        libc::signal(libc::SIGPIPE, libc::SIG_IGN);
        libc::signal(libc::SIGXFSZ, libc::SIG_IGN);
    }
    let console = Console::new(call.json);
    call.command.run(&console).unwrap_or_else(|failure| {
        console.error(&failure);
        failure.status()
    }) as u8
}
