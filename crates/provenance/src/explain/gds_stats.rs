//! `gds_stats`: libcufile's counters for one process. Only the per-GPU lines of level 3 show the route.

use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::{Number, json};

use super::fields::{Figures, number, total};
use super::paste::Line;
use super::{Explanation, Kind, MAX_ROWS, ProvenRoute, Reader};
use crate::{Finding, Severity};

const GROUPS: [&str; 3] = ["read", "write", "bufregister"];
const CALLS: &[&str] =
    &["read", "write", "handleregister", "bufregister", "batchsubmit", "batchenqueued", "posixbatchenqueued"];
const TOTALS: &[(&str, &str)] = &[
    ("total read size (mib)", "read_mib"),
    ("total write size (mib)", "write_mib"),
    ("read bandwidth (gib/s)", "read_gib_per_second"),
    ("write bandwidth (gib/s)", "write_gib_per_second"),
    ("total read errors", "read_errors"),
    ("total write errors", "write_errors"),
];

#[derive(Default, Serialize)]
pub(super) struct GdsStats {
    stats_version: Option<Number>,
    #[serde(flatten)]
    totals: BTreeMap<&'static str, Number>,
    /// The process-wide counts of calls that succeeded and failed.
    calls: BTreeMap<&'static str, Figures>,
    gpus: Vec<Gpu>,
    /// The group that figures belong to. It outlasts its line, which a terminal or a mail may have wrapped.
    #[serde(skip)]
    group: Option<&'static str>,
    /// The number of the GPU whose figures come next.
    #[serde(skip)]
    heading: Option<u32>,
}

#[derive(Default, Serialize)]
struct Gpu {
    index: Option<u32>,
    #[serde(flatten)]
    groups: BTreeMap<&'static str, Figures>,
}

/// Reads and writes by route.
#[derive(Default, Serialize)]
struct Operations {
    total: u64,
    nvfs: u64,
    p2pdma: u64,
    /// Not staged, in a format that does not say by which way.
    direct: u64,
    posix: u64,
    /// On a line that was cut before its route fields ended.
    unknown: u64,
}

impl Reader for GdsStats {
    fn read(&mut self, line: &Line<'_>) -> bool {
        if self.read_gpu_line(line.lower) {
            return true;
        }
        (self.group, self.heading) = (None, None);
        let Some((label, value)) = line.labelled() else { return false };
        if label.ends_with("cufile stats version") {
            self.stats_version = number(value);
        } else if let Some((_, key)) = TOTALS.iter().find(|(row, _)| *row == label) {
            self.totals.extend(number(value).map(|value| (*key, value)));
        } else if let Some(call) = CALLS.iter().find(|call| **call == label && value.starts_with("ok")) {
            self.calls.insert(call, Figures::parse(value));
        } else {
            return ["global stats", "per_gpu stats", "read-write size histogram"].contains(&label);
        }
        true
    }

    fn finish(self: Box<Self>) -> Explanation {
        let operations = self.operations();
        let posix_batches = self.calls.get("posixbatchenqueued").map_or(0, |calls| calls.count("ok"));
        let counted = [
            ProvenRoute::Nvfs.if_counted(operations.nvfs),
            ProvenRoute::P2pdma.if_counted(operations.p2pdma),
            ProvenRoute::NvfsOrP2pdma.if_counted(operations.direct),
            ProvenRoute::CufilePosix.if_counted(operations.posix.max(posix_batches)),
        ];
        let route = counted.into_iter().fold(ProvenRoute::Unproven, ProvenRoute::and);
        let mut facts = json!(self);
        facts["operations"] = json!(operations);
        Explanation { kind: Kind::GdsStats, route, findings: self.findings(&operations, posix_batches), facts }
    }
}

impl GdsStats {
    fn read_gpu_line(&mut self, line: &str) -> bool {
        let heading = line.split_once("gpu ").and_then(|(_, rest)| {
            let (index, _) = rest.split_once("(uuid:").or(rest.split_once(" read:"))?;
            index.parse().ok()
        });
        let starts = heading.is_some() || line.contains("read: bw=") || line.contains("write: bw=");
        let is_ours = |word: &str| word.contains('=') || word == "pcie" || group_named(word).is_some();
        if !starts && !((self.group.is_some() || self.heading.is_some()) && line.split(' ').all(is_ours)) {
            return false;
        }
        self.heading = heading.or(self.heading);
        for word in line.split(' ') {
            if let Some(group) = group_named(word) {
                if group == "read" || self.gpus.last().is_none_or(|gpu| gpu.groups.contains_key(group)) {
                    self.gpus.truncate(MAX_ROWS - 1);
                    self.gpus.push(Gpu { index: self.heading.take(), ..Gpu::default() });
                }
                self.group = Some(group);
            }
            if let (Some(group), Some(gpu)) = (self.group, self.gpus.last_mut()) {
                gpu.groups.entry(group).or_default().insert(word);
            }
        }
        true
    }

    fn transfers(&self) -> impl Iterator<Item = &Figures> {
        self.gpus.iter().flat_map(|gpu| ["read", "write"].map(|group| gpu.groups.get(group))).flatten()
    }

    fn sum(&self, key: &str) -> u64 {
        total(self.transfers().map(|figures| figures.count(key)))
    }

    fn operations(&self) -> Operations {
        let mut sum = Operations::default();
        for figures in self.transfers() {
            let add = |count: &mut u64, more: u64| *count = count.saturating_add(more);
            let (n, posix) = (figures.count("n"), figures.count("posix"));
            let (nvfs, p2pdma) = (figures.count("nvfs"), figures.count("p2pdma"));
            let rest = n.saturating_sub(total([nvfs, p2pdma, posix]));
            // Where nothing follows `posix`, its digits may have been cut, and the rest need not be direct.
            let whole = figures.get("posix").is_some() && figures.get("unalign").is_some();
            let failed = figures.count("err").min(rest);
            add(&mut sum.total, n);
            add(&mut sum.nvfs, nvfs);
            add(&mut sum.p2pdma, p2pdma);
            add(&mut sum.posix, posix);
            if whole && figures.get("nvfs").is_none() {
                add(&mut sum.direct, rest - failed);
            } else if !whole {
                add(&mut sum.unknown, rest);
            }
        }
        sum
    }

    fn findings(&self, operations: &Operations, posix_batches: u64) -> Vec<Finding> {
        use Severity::{Info, Warns};
        const DOCTOR: &str = "Run `gpusluice doctor PATH` on that machine for the cause.";
        let Operations { total: n, posix, unknown, .. } = *operations;
        let direct = total([operations.nvfs, operations.p2pdma, operations.direct]);
        let calls = |name: &str, key: &str| self.calls.get(name).map_or(0, |figures| figures.count(key));
        let figure = |key: &str| self.totals.get(key).and_then(Number::as_u64).unwrap_or(0);
        let global = total([calls("read", "ok"), calls("write", "ok")]);
        let errors = self.sum("err").max(total([
            calls("read", "err"),
            calls("write", "err"),
            figure("read_errors"),
            figure("write_errors"),
        ]));
        // Each figure in MiB is truncated, and the process goes on while they are printed.
        let shown_mib = total([self.sum("mib"), self.sum("mib") / 50, 2 * self.gpus.len() as u64]);
        let lines_missing = !self.gpus.is_empty() && total([figure("read_mib"), figure("write_mib")]) > shown_mib;
        let candidates = [
            (posix > 0, "staged-by-cpu", Warns, format!("The CPU staged {posix} of {n} operations."), DOCTOR),
            (
                posix_batches > 0,
                "batches-staged",
                Warns,
                format!("The CPU staged {posix_batches} entries of batches."),
                DOCTOR,
            ),
            (errors > 0, "io-errors", Warns, format!("{errors} operations failed."), "cufile.log names the errors."),
            (
                self.gpus.is_empty(),
                "no-route-counters",
                Warns,
                "There is no per-GPU line, and only those count routes.".into(),
                "Set profile.cufile_stats to 3 in cufile.json, and run `gds_stats -p PID -l 3` while the program is \
                 running.",
            ),
            (
                unknown > 0 || lines_missing,
                "cut-short",
                Warns,
                "The per-GPU lines do not account for all the I/O, so the rest may have taken another route.".into(),
                "Give the whole output.",
            ),
            (
                !self.gpus.is_empty() && n == 0,
                "nothing-counted",
                Warns,
                "No read or write reached a GPU through libcufile, so posix=0 proves nothing.".into(),
                "Check that the program calls libcufile: KvikIO does not in compat mode, or for less than 16 KiB.",
            ),
            (
                self.sum("dr") > 0,
                "dynamic-routing",
                Warns,
                format!("{} operations were routed dynamically, by way of another GPU or host memory.", self.sum("dr")),
                "Pair each GPU with storage under its own PCIe switch.",
            ),
            (
                direct > 0,
                "direct-operations",
                Info,
                format!("{direct} of {n} operations went directly. I/O that never reached libcufile is not counted."),
                "Compare the size with what the program read and wrote.",
            ),
            (
                operations.direct > 0,
                "direct-route-unnamed",
                Info,
                "This format counts only the staged operations, so nvfs and P2PDMA look alike.".into(),
                "nvidia-fs's stats rise only for nvfs.",
            ),
            (
                self.sum("unalign") > 0,
                "unaligned-io",
                Info,
                format!("{} operations were not aligned to 4 KiB, and took a bounce buffer.", self.sum("unalign")),
                "Align offsets, sizes and pointers to 4 KiB.",
            ),
            (
                calls("batchsubmit", "ok") > 0,
                "batches-not-attributed",
                Info,
                "Batches do not move the per-GPU counters, so those say nothing about them.".into(),
                "PosixBatchEnqueued counts the entries that were staged.",
            ),
            (
                n > 0 && Some(global) == n.checked_mul(2),
                "global-count-doubled",
                Info,
                format!("The global count of {global} is twice the {n} operations, as some releases count them."),
                "Go by the per-GPU figures.",
            ),
        ];
        super::findings_among(candidates)
    }
}

fn group_named(word: &str) -> Option<&'static str> {
    let name = word.trim_start_matches(['"', '\'']).strip_suffix(':')?;
    GROUPS.into_iter().find(|group| *group == name)
}
