//! nvidia-fs's peer_affinity and peer_distance: how far each GPU is from its peers, and the DMA between them.

use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::json;

use super::fields::total;
use super::paste::Line;
use super::{Explanation, Kind, MAX_ROWS, ProvenRoute, Reader, findings_among};
use crate::Finding;
use crate::Severity::{Info, Warns};
use crate::machine::topology::sysfs_address;

/// nvidia-fs adds this to a distance once where no root port is shared, and again for another NUMA node.
const CROSSING: u64 = 127;
/// The widths that peer_affinity has been built with.
const AFFINITY_WIDTHS: [usize; 2] = [12, 33];
const FIRST_COLUMNS: [&str; 4] = ["gpu", "peer", "peerrank", "p2pdist"];

#[derive(Default)]
pub(super) struct Affinity {
    rows: Vec<(String, Vec<u64>)>,
}

impl Reader for Affinity {
    fn read(&mut self, line: &Line<'_>) -> bool {
        let row = line.after("gpu :").and_then(|row| row.rsplit_once(':'));
        let Some((address, counts)) = row.and_then(|(address, counts)| Some((sysfs_address(address)?, counts))) else {
            return line.lower.contains("p2p dma distribution based on pci-distance");
        };
        if self.rows.len() < MAX_ROWS {
            self.rows.push((
                address,
                counts
                    .split_whitespace()
                    .take(256)
                    .map_while(|count| count.trim_end_matches(['"', '\'']).parse().ok())
                    .collect(),
            ));
        }
        true
    }

    fn finish(self: Box<Self>) -> Explanation {
        // Only in a whole row is the last column the one for the root complex. A row may be cut where one is alone.
        let widest = self.rows.iter().map(|(_, counts)| counts.len()).max();
        let columns = widest.filter(|width| self.rows.len() > 1 || AFFINITY_WIDTHS.contains(width));
        let across = |counts: &[u64]| counts.last().copied().filter(|_| Some(counts.len()) == columns);
        let gpus = self.rows.iter().map(|(address, counts)| {
            let within = counts.iter().take(counts.len() - usize::from(across(counts).is_some()));
            let by_distance: BTreeMap<_, _> = (1..).zip(within).filter(|(_, count)| **count > 0).collect();
            json!({"pci_address": address, "by_distance": by_distance, "across_root_complex": across(counts)})
        });
        let gpus: Vec<_> = gpus.collect();
        let transfers = total(self.rows.iter().flat_map(|(_, counts)| counts).copied());
        let crossing = total(self.rows.iter().filter_map(|(_, counts)| across(counts)));
        let facts = json!({"columns": columns, "transfers": transfers, "across_root_complex": crossing, "gpus": gpus});
        let findings = traffic(transfers, crossing);
        Explanation { kind: Kind::PeerAffinity, route: ProvenRoute::Nvfs.if_counted(transfers), findings, facts }
    }
}

#[derive(Default)]
pub(super) struct Distances {
    /// Releases differ in which columns they have, and in their order.
    header: Option<Vec<String>>,
    pairs: Vec<Pair>,
}

#[derive(Serialize)]
struct Pair {
    gpu: String,
    peer: String,
    class: Option<String>,
    distance: u64,
    shared_root_port: bool,
    remote_numa_node: bool,
    link_width: Option<u64>,
    link_generation: Option<u64>,
    transfers: Option<u64>,
}

impl Reader for Distances {
    fn read(&mut self, line: &Line<'_>) -> bool {
        let words = || line.lower.trim_matches(['"', '\'']).split(' ').filter(|word| *word != "|");
        if line.lower.contains("peerrank") && line.lower.contains("p2pdist") {
            self.header = Some(words().skip_while(|word| *word != "gpu").map(String::from).collect());
            return true;
        }
        let pair = line.lower.contains(" 0x").then(|| self.parse(&words().collect::<Vec<_>>())).flatten();
        let known = pair.is_some();
        self.pairs.extend(pair.filter(|_| self.pairs.len() < MAX_ROWS));
        known
    }

    fn finish(self: Box<Self>) -> Explanation {
        let transfers = total(self.pairs.iter().filter_map(|pair| pair.transfers));
        let mut nearest = BTreeMap::<&str, &Pair>::new();
        for pair in &self.pairs {
            nearest
                .entry(&pair.peer)
                .and_modify(|best| *best = std::cmp::min_by_key(*best, pair, |pair| pair.distance))
                .or_insert(pair);
        }
        let far = nearest.values().filter(|pair| !pair.shared_root_port).count();
        let mut findings = traffic(
            transfers,
            total(self.pairs.iter().filter(|pair| !pair.shared_root_port).filter_map(|pair| pair.transfers)),
        );
        let message = format!(
            "{far} of {} drives and network cards share a PCIe root port with no GPU, so their DMA crosses the root \
             complex.",
            nearest.len()
        );
        findings.extend(crate::doctor::rules::cite("no-shared-root-port", message).filter(|_| far > 0));
        let nearest: BTreeMap<_, _> = nearest.into_iter().map(|(peer, pair)| (peer, &pair.gpu)).collect();
        let facts = json!({"transfers": transfers, "nearest_gpu": nearest, "pairs": self.pairs});
        Explanation { kind: Kind::PeerDistance, route: ProvenRoute::Nvfs.if_counted(transfers), findings, facts }
    }
}

impl Distances {
    fn parse(&self, words: &[&str]) -> Option<Pair> {
        let cell = |name: &str| {
            let column = match &self.header {
                Some(header) => header.iter().position(|title| title == name),
                // Every release begins with the same four; without a header the others cannot be told apart.
                None => FIRST_COLUMNS.iter().position(|title| *title == name),
            };
            words.get(column?).copied()
        };
        let hex = |name| u64::from_str_radix(cell(name)?.strip_prefix("0x")?, 16).ok();
        let distance = hex("p2pdist").filter(|_| words.len() > 4)?;
        Some(Pair {
            gpu: sysfs_address(cell("gpu")?)?,
            peer: sysfs_address(cell("peer")?)?,
            class: words.last().filter(|class| ["nvme", "network"].contains(class)).map(|class| class.to_string()),
            distance,
            shared_root_port: distance < CROSSING,
            remote_numa_node: distance >= 2 * CROSSING,
            link_width: hex("link"),
            link_generation: hex("gen"),
            transfers: cell("np2p").and_then(|count| count.parse().ok()),
        })
    }
}

fn traffic(transfers: u64, crossing: u64) -> Vec<Finding> {
    findings_among([
        (
            transfers == 0,
            "nothing-counted",
            Info,
            "No DMA is counted. These counters move only while peer_stats_enabled is 1, so zeros say nothing.".into(),
            "As root: `echo 1 > /sys/module/nvidia_fs/parameters/peer_stats_enabled`, then run the program again.",
        ),
        (
            transfers > 0,
            "host-wide-counters",
            Warns,
            format!(
                "nvidia-fs set up {transfers} DMA transfers. That covers every process, and so proves nothing about \
                 any one run."
            ),
            "Take the counters before and after the run, on a machine that is otherwise idle.",
        ),
        (
            crossing > 0,
            "crosses-root-port",
            Info,
            format!("{crossing} of them crossed the CPU's root complex, which is slower."),
            "`gpusluice doctor PATH` names the GPU that is nearest to the drive.",
        ),
    ])
}
