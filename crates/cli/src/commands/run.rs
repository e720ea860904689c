//! `gpusluice run`.

use std::ffi::OsString;
use std::process::Command;

use gpusluice_run::{Launch, Settings};

use crate::console::Console;
use crate::exit::Outcome;
use crate::options::Transfer;
use crate::outputs::Outputs;

/// Run a program with gpusluice in libcufile's place, and show what it moved; with --route cufile, only watch
#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// The program and its arguments, after --
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<OsString>,
    #[command(flatten)]
    transfer: Transfer,
}

impl Args {
    pub(crate) fn run(self, console: &Console) -> Outcome {
        let Transfer { route, device, pinned, .. } = self.transfer;
        let launch = Launch::new(Settings { route, device, pinned, ledger: None })?;
        let mut outputs = Outputs::of_transfer(console, &[], &self.transfer)?;
        let mut command = Command::new(&self.command[0]);
        command.args(&self.command[1..]);
        if console.is_json() {
            command.stdout(std::io::stderr());
        } else {
            outputs.leave_stdout();
        }
        if let Some(receipt) = self.transfer.policy.as_ref().and_then(|file| launch.foresee(&file.policy)) {
            return outputs.conclude(None, Ok(receipt));
        }
        let (receipt, ending) = launch.run(command)?;
        let outcome = outputs.conclude(None, Ok(receipt));
        if !ending.is_success() {
            outcome.as_ref().err().inspect(|failure| console.error(failure));
            ending.pass_on();
        }
        outcome
    }
}
