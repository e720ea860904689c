//! One file a command: its arguments, and a `run` that hands them to the library.

mod bench;
mod broker;
mod doctor;
mod explain;
mod gather;
mod judge;
mod pack;
mod put;
mod read;
mod report;
mod run;
mod search;

use crate::console::Console;
use crate::exit::Outcome;

#[derive(Debug, clap::Subcommand)]
pub(crate) enum Command {
    Bench(bench::Args),
    Read(read::Args),
    Gather(gather::Args),
    Pack(pack::Args),
    Search(search::Args),
    Doctor(doctor::Args),
    Explain(explain::Args),
    Run(run::Args),
    Judge(judge::Args),
    Report(report::Args),
    Broker(broker::Args),
    Put(put::Args),
}

impl Command {
    pub(crate) fn run(self, console: &Console) -> Outcome {
        match self {
            Self::Bench(args) => args.run(console),
            Self::Read(args) => args.run(console),
            Self::Gather(args) => args.run(console),
            Self::Pack(args) => args.run(console),
            Self::Search(args) => args.run(console),
            Self::Doctor(args) => args.run(console),
            Self::Explain(args) => args.run(console),
            Self::Run(args) => args.run(console),
            Self::Judge(args) => args.run(console),
            Self::Report(args) => args.run(console),
            Self::Broker(args) => args.run(console),
            Self::Put(args) => args.run(console),
        }
    }
}
