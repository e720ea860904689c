//! `gpusluice put`.

use std::path::PathBuf;

use gpusluice::{Error, FileOptions, Location, Mode, VolumeOptions, parse_size};

use crate::console::Console;
use crate::exit::{Failure, Outcome};
use crate::options::{Deadline, Transfer, Window};
use crate::outputs::Outputs;
use crate::progress;

/// Write a file's contents onto a broker's grant, over whatever is there, and flush them
#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// The file to copy
    file: PathBuf,
    /// Where it goes, as in nvme://GRANT
    grant: PathBuf,
    /// Where on the grant it starts
    #[arg(long, value_name = "SIZE", value_parser = parse_size, default_value = "0", allow_negative_numbers = true)]
    offset: u64,
    #[command(flatten)]
    window: Window,
    #[command(flatten)]
    deadline: Deadline,
    #[command(flatten)]
    transfer: Transfer,
}

impl Args {
    pub(crate) fn run(self, console: &Console) -> Outcome {
        if Location::from(&self.file).is_grant() || !Location::from(&self.grant).is_grant() {
            return Err(Failure::wrong_call(
                "give a file and then a grant, as in `gpusluice put data.npy nvme://data`",
            ));
        }
        // The route, the policy and the receipt are those of the way onto the grant.
        let file = self.transfer.pinned.into_iter().fold(FileOptions::new(), FileOptions::pinned).open(&self.file)?;
        let outputs = Outputs::of_transfer(console, &[&self.file], &self.transfer)?;
        let options = VolumeOptions::new()
            .device(self.transfer.device)
            .settings(self.transfer.settings(self.deadline.seconds))
            .mode(Mode::Update);
        let run = options.open_for_streaming(&self.grant).and_then(|volume| {
            if volume.is_grant_of(&self.file)? {
                let problem = "the grant writes to this very file; put a copy of it";
                return Err(Error::invalid(problem).on(&self.file));
            }
            let copy = self.window.copy_on(volume.device());
            let put = || copy.put(&file, &volume, self.offset);
            let receipt = progress::bytes("writing", file.len()?, || copy.progress(), put)?;
            volume.close().map(|()| receipt)
        });
        outputs.conclude(None, run)
    }
}
