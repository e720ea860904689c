//! /proc/driver/nvidia-fs/stats: the kernel module's counters, for the whole host.

use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::json;

use super::fields::{Figures, total};
use super::paste::Line;
use super::{Explanation, Kind, MAX_ROWS, ProvenRoute, Reader, findings_among};
use crate::Severity::{Info, Warns};
use crate::doctor::rules::{apply_only, cite};
use crate::machine::Facts;
use crate::machine::settings::parse_switch;
use crate::machine::topology::sysfs_address;

const ROWS: &[&str] = &["batches", "reads", "sparse reads", "writes", "mmap", "bar1-map", "error", "ops"];
const ERROR_KEYS: &[&str] = &["err", "io_state_err", "cpu-gpu-pages", "sg-ext", "dma-map", "dma-ref"];

#[derive(Default, Serialize)]
pub(super) struct NvfsStats {
    nvidia_fs_version: Option<String>,
    /// A stamp of the module's build, not the libcufile that is installed.
    built_with_gds: Option<String>,
    io_stats: Option<bool>,
    peer_stats: Option<bool>,
    counters: BTreeMap<String, Figures>,
    gpus: BTreeMap<String, Figures>,
}

impl Reader for NvfsStats {
    fn read(&mut self, line: &Line<'_>) -> bool {
        if let Some(version) = line.word_after("nvfs driver(version:") {
            self.nvidia_fs_version = Some(version.replace(':', "."));
        } else if let Some(peer) = line.word_after("peer io stats:") {
            (self.io_stats, self.peer_stats) =
                (line.word_after("io stats:").and_then(parse_switch), parse_switch(peer));
        } else if line.lower.contains("registered_mib=") {
            let address = line.word_after("gpu ").and_then(sysfs_address).filter(|_| self.gpus.len() < MAX_ROWS);
            self.gpus.extend(address.map(|address| (address, Figures::parse(line.text))));
        } else {
            let Some((label, value)) = line.labelled() else { return false };
            if label == "gds version" {
                self.built_with_gds = line.word_after("version:").map(String::from);
            }
            if !ROWS.contains(&label) {
                return label == "nvfs statistics(ver" || label == "active shadow-buffer (mib)";
            }
            let figures = Figures::parse(value);
            // Words such as "Error:" begin many a line that is not ours.
            if !["n", "err", "read", "cpu-gpu-pages", "bandwidth(mib/s)"].iter().any(|key| figures.get(key).is_some()) {
                return false;
            }
            self.counters.entry(label.replace([' ', '-'], "_")).or_default().absorb(figures);
        }
        true
    }

    fn finish(self: Box<Self>) -> Explanation {
        let count = |row: &str, key: &str| self.counters.get(row).map_or(0, |figures| figures.count(key));
        let counted = self.io_stats.or_else(|| {
            Some(self.counters.get("reads").filter(|reads| reads.get("err").is_some())?.get("n").is_some())
        });
        let (transfers, sparse) =
            (total(["reads", "writes", "batches"].map(|row| count(row, "ok"))), count("sparse_reads", "n"));
        let errors = total(self.counters.values().flat_map(|figures| ERROR_KEYS.iter().map(|key| figures.count(key))));
        let moved = transfers.max(sparse) > 0;
        let maps = count("bar1_map", "ok");
        let mut findings = findings_among([
            (
                errors > 0,
                "io-errors",
                Warns,
                format!("nvidia-fs counted {errors} errors."),
                "dmesg and cufile.log name them.",
            ),
            (
                transfers > 0,
                "direct-operations",
                Info,
                format!("{transfers} transfers went through nvidia-fs."),
                "Staged I/O leaves no trace here, so compare readMiB and writeMiB with what the program moved.",
            ),
            (
                transfers == 0 && sparse > 0,
                "sparse-reads-only",
                Info,
                format!(
                    "Sparse Reads shows that nvidia-fs took {sparse} reads of files with holes. It counts no others."
                ),
                "Go by Reads and Writes, with the counters on.",
            ),
            (
                moved,
                "host-wide-counters",
                Warns,
                "These counters cover every process since the module was loaded, and so prove nothing about any one \
                 run."
                    .into(),
                "Take them before and after the run, on a machine that is otherwise idle.",
            ),
            (
                counted == Some(true) && transfers == 0,
                "nothing-counted",
                Info,
                "The counters are on, and have counted no read or write since then. P2PDMA and Weka's reads pass them \
                 by."
                .into(),
                "If a program ran meanwhile, run `gpusluice doctor PATH` on that machine.",
            ),
            (
                !moved && maps > 0,
                "registration-is-not-io",
                Info,
                format!("Bar1-map ok={maps} shows that buffers were registered, not that data moved."),
                "Go by Reads and Writes, with the counters on.",
            ),
            (
                self.counters.contains_key("ops"),
                "ops-is-a-gauge",
                Info,
                "Ops counts what is in flight at this instant. It is not a total, and is 0 after any run.".into(),
                "Go by Reads and Writes, with the counters on.",
            ),
            (
                self.gpus.values().any(|gpu| gpu.count("cross_root_port(%)") > 0),
                "crosses-root-port",
                Info,
                "Some DMA crossed the CPU's root complex, which is slower.".into(),
                "`gpusluice doctor PATH` names the GPU that is nearest to the drive.",
            ),
        ]);
        if counted == Some(false) {
            let message =
                "IO stats are disabled, so reads and writes are neither counted nor shown. The zeros here say nothing.";
            findings
                .extend(cite("nvidia-fs-counters-off", message).map(|off| crate::Finding { severity: Warns, ..off }));
        }
        let mut machine = Facts::default();
        machine.nvidia_fs.version.clone_from(&self.nvidia_fs_version);
        findings.extend(apply_only(&["nvidia-fs-faulty"], &machine));
        Explanation {
            kind: Kind::NvidiaFsStats,
            route: ProvenRoute::Nvfs.if_counted(moved.into()),
            findings,
            facts: json!(self),
        }
    }
}
