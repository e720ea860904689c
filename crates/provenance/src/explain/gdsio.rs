//! The result lines of `gdsio`, which repeat the route that was asked for and never show the one that was taken.

use serde::Serialize;
use serde_json::{Number, json};

use super::fields::number;
use super::paste::Line;
use super::{Explanation, Kind, MAX_ROWS, ProvenRoute, Reader, findings_among};
use crate::Severity::{Info, Warns};

const KEYS: &[&str] =
    &["iotype", "xfertype", "threads", "datasetsize", "iosize", "throughput", "avg_latency", "ops", "total_time"];

#[derive(Default, Serialize)]
pub(super) struct Gdsio {
    runs: Vec<Run>,
    data_verified: bool,
    /// The key whose value comes next, perhaps on the next line.
    #[serde(skip)]
    key: Option<&'static str>,
    #[serde(skip)]
    run_open: bool,
}

#[derive(Default, Serialize)]
struct Run {
    io_type: Option<String>,
    transfer_type: Option<String>,
    threads: Option<Number>,
    done_kib: Option<u64>,
    asked_kib: Option<u64>,
    /// A size, or `min-max-step`.
    io_size_kib: Option<String>,
    gib_per_second: Option<Number>,
    latency_microseconds: Option<Number>,
    operations: Option<Number>,
    seconds: Option<Number>,
}

impl Reader for Gdsio {
    fn read(&mut self, line: &Line<'_>) -> bool {
        self.data_verified |= line.lower == "verifying data";
        let starts = line.lower.contains("iotype:") || line.lower.contains("xfertype:");
        let key_named =
            |word: &str| KEYS.iter().copied().find(|key| word.trim_matches(['"', '\'', ':']).eq_ignore_ascii_case(key));
        self.run_open = starts
            || (self.run_open && (self.key.is_some() || line.text.split(' ').any(|word| key_named(word).is_some())));
        if !self.run_open {
            return false;
        }
        for word in line.text.split(' ') {
            if let Some(key) = std::mem::replace(&mut self.key, key_named(word)) {
                self.set(key, word.get(..32).unwrap_or(word));
            }
        }
        starts
    }

    fn finish(self: Box<Self>) -> Explanation {
        let labelled = |label: &str| {
            self.runs.iter().filter(|run| run.transfer_type.as_ref().is_some_and(|own| own.starts_with(label))).count()
        };
        let (cpu, all) = (labelled("CPU"), self.runs.len());
        let repeated = self.runs.iter().filter(|run| run.asked_kib.is_some() && run.done_kib > run.asked_kib).count();
        let findings = findings_among([
            (
                cpu < all,
                "gpud-is-a-request",
                Warns,
                "XferType repeats the -x option. GPUD is printed as well when libcufile stages every byte through the \
                 CPU, and throughput does not tell the two apart."
                    .into(),
                "Run `gds_stats -p PID -l 3` meanwhile, or run gdsio under `gpusluice run --route cufile`.",
            ),
            (
                cpu > 0,
                "cufile-not-used",
                Info,
                format!("{cpu} of {all} runs (CPUONLY, CPU_GPU) did not use libcufile at all."),
                "They are baselines; -x 0 uses libcufile.",
            ),
            (
                repeated > 0,
                "data-read-again",
                Info,
                format!(
                    "{repeated} of {all} runs moved more than the data set, so they went over it again, as -T does."
                ),
                "Use a data set that is larger than the storage's own cache.",
            ),
        ]);
        Explanation { kind: Kind::Gdsio, route: ProvenRoute::Unproven, findings, facts: json!(self) }
    }
}

impl Gdsio {
    fn set(&mut self, key: &str, word: &str) {
        let starts_a_run =
            key == "iotype" || (key == "xfertype" && self.runs.last().is_none_or(|run| run.transfer_type.is_some()));
        if starts_a_run {
            self.runs.truncate(MAX_ROWS - 1);
            self.runs.push(Run::default());
        }
        let Some(run) = self.runs.last_mut() else { return };
        let size = word.split('(').next().unwrap_or(word);
        match key {
            "iotype" => run.io_type = Some(word.to_ascii_uppercase()),
            "xfertype" => run.transfer_type = Some(word.to_ascii_uppercase()),
            "threads" => run.threads = number(word),
            "datasetsize" => {
                let mut sizes = size.split('/').map(|kib| kib.parse().ok());
                run.done_kib = sizes.next().flatten();
                // Without its unit the second size may have been cut.
                run.asked_kib = sizes.next().flatten().filter(|_| word.contains('('));
            }
            "iosize" => run.io_size_kib = Some(size.into()),
            "throughput" => run.gib_per_second = number(word),
            "avg_latency" => run.latency_microseconds = number(word),
            "ops" => run.operations = number(word),
            _ => run.seconds = number(word),
        }
    }
}
