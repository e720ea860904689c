//! `gpusluice bench`.

use std::path::{Path, PathBuf};

use gpusluice_bench::{Settings, State};

use crate::console::Console;
use crate::exit::Outcome;
use crate::options::{Transfer, parse_positive_size};
use crate::outputs::Outputs;
use crate::progress;

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum Pattern {
    /// The file from start to end
    Bulk,
    /// Scattered blocks: as one list of ranges, and from a running kernel
    Random,
    /// A kernel's reads, each at an address that the last one gave
    Chase,
}

/// Measure each route beside this machine's ceilings
#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// The file, the folder of files or the nvme://GRANT to read, which is never changed [default: a scratch file of random data]
    file: Option<PathBuf>,
    /// The shape of the work
    #[arg(long, default_value = "bulk", ignore_case = true)]
    pattern: Pattern,
    /// The size of a request [default: the whole file for bulk, else 4KiB]
    #[arg(long, value_name = "SIZE", value_parser = parse_positive_size, allow_negative_numbers = true)]
    block: Option<u64>,
    /// How much of the file to use [default: what fits; of a scratch file, up to 1GiB]
    #[arg(long, value_name = "SIZE", value_parser = parse_positive_size, allow_negative_numbers = true)]
    size: Option<u64>,
    /// Measure writes too, on a scratch file
    #[arg(long)]
    write: bool,
    /// Read only from the page cache
    #[arg(long, conflicts_with = "cold")]
    warm: bool,
    /// Read only from the drive
    #[arg(long)]
    cold: bool,
    /// The folder for scratch files [default: FILE's, or the first on a disk of ., $TMPDIR, /var/tmp and $HOME]
    #[arg(long, value_name = "DIR")]
    dir: Option<PathBuf>,
    /// The runs behind each median [default: 5, or 3 where they are slow]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    runs: Option<u32>,
    #[command(flatten)]
    transfer: Transfer,
}

/// Whether `path` exists, and it or the file that it links to is inside `folder`.
fn lies_in(path: &Path, folder: &Path) -> bool {
    let (Ok(folder), Ok(path)) = (folder.canonicalize(), std::path::absolute(path)) else { return false };
    path.exists() && path.ancestors().take(2).any(|place| place.canonicalize().is_ok_and(|it| it.starts_with(&folder)))
}

impl Args {
    pub(crate) fn run(self, console: &Console) -> Outcome {
        // A folder's files are inputs too, so the receipt may not replace one of them.
        let is_among_the_files = |path: &&Path| self.file.as_deref().is_some_and(|folder| lies_in(path, folder));
        let inputs =
            self.file.as_deref().into_iter().chain(self.transfer.receipt.as_deref().filter(is_among_the_files));
        let outputs = Outputs::of_transfer(console, &Vec::from_iter(inputs), &self.transfer)?;
        let mut settings = Settings::default();
        (settings.file, settings.folder) = (self.file.clone(), self.dir.clone());
        settings.pattern = match self.pattern {
            Pattern::Bulk => gpusluice_bench::Pattern::Bulk,
            Pattern::Random => gpusluice_bench::Pattern::Random,
            Pattern::Chase => gpusluice_bench::Pattern::Chase,
        };
        (settings.block, settings.size, settings.write, settings.runs) = (self.block, self.size, self.write, self.runs);
        settings.state = self.warm.then_some(State::Warm).or(self.cold.then_some(State::Cold));
        (settings.device, settings.route, settings.pinned) =
            (self.transfer.device, self.transfer.route, self.transfer.pinned);
        settings.policy = self.transfer.policy_for_calls();
        let mut report = match progress::stages(|stage| gpusluice_bench::run(&settings, stage)) {
            Ok(report) => report,
            Err(error) => return outputs.conclude(None, Err(error)),
        };
        report.results.iter_mut().for_each(|result| outputs.judge(&mut result.receipt));
        outputs.finish_with(None, report.results.iter().map(|result| &result.receipt), &report)
    }
}
