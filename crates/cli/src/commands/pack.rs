//! `gpusluice pack`.

use std::path::PathBuf;

use gpusluice::{Device, FileOptions, Layout, Location, Mode};

use crate::console::Console;
use crate::exit::Outcome;
use crate::options::{RawTable, Transfer, Window};
use crate::outputs::Outputs;
use crate::progress;

/// Save a table as a .npy file whose rows start at byte 4096, in line with pages and sectors
#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// A .npy file, or raw rows
    table: PathBuf,
    /// The packed table; it may be TABLE itself, and - is standard output
    #[arg(value_name = "OUT.npy")]
    out: PathBuf,
    #[command(flatten)]
    window: Window,
    #[command(flatten)]
    raw: RawTable,
    #[command(flatten)]
    transfer: Transfer,
}

impl Args {
    pub(crate) fn run(self, console: &Console) -> Outcome {
        let settings = self.transfer.settings(None);
        let table = Location::from(&self.table).at_one_version(Mode::Read, &settings)?;
        let file = FileOptions::new().settings(settings).open(&table)?;
        let hint = self.raw.hint();
        let layout = Layout::of_path(&table, &hint)?;
        let mut outputs = Outputs::of_transfer(console, &[&self.table], &self.transfer)?;
        // Bytes before a raw table or after any table would not be in the packed one.
        if hint.offset.unwrap_or(0) == 0 && layout.data_offset() + layout.data_bytes() == file.len()? {
            outputs.allow_replacing(&self.table, &self.out);
        }
        let out = outputs.add(&self.out)?;
        let copy = self.window.copy_on(Device::open(self.transfer.device)?);
        let pack = || copy.pack(&file, &layout, &out);
        let run = progress::bytes("packing", layout.data_bytes(), || file.progress(), pack);
        file.close()?;
        outputs.conclude(Some(out), run)
    }
}
