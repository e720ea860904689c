//! The matrix of `nvidia-smi topo -m`: how far each GPU is from the network cards, and which cores are near it.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;
use serde_json::json;

use super::paste::Line;
use super::{Explanation, Kind, ProvenRoute, Reader, findings_among};
use crate::Severity::Info;
use crate::doctor::rules::cite;

/// Links over PCIe, the nearest first. SOC is the old name of SYS.
const LINKS: [&str; 6] = ["PIX", "PXB", "PHB", "NODE", "SYS", "SOC"];
const MAX_DEVICES: usize = 256;

#[derive(Default)]
pub(super) struct Topology {
    columns: Vec<String>,
    rows: Vec<Row>,
    /// The legend's name for each column such as NIC0.
    legend: BTreeMap<String, String>,
}

struct Row {
    name: String,
    links: Vec<String>,
    /// The cores and the NUMA node, as far as the release prints them.
    affinity: Vec<String>,
}

#[derive(Serialize)]
struct Gpu<'a> {
    name: &'a str,
    cores: Option<&'a str>,
    numa_node: Option<u32>,
    /// The best link to a network card, and the cards that have it.
    nearest_link: Option<&'static str>,
    nearest_cards: Vec<&'a str>,
}

fn is_numbered(word: &str, stem: &str) -> bool {
    word.strip_prefix(stem).is_some_and(|number| number.parse::<u16>().is_ok())
}

fn is_link(word: &&str) -> bool {
    LINKS.contains(word) || matches!(*word, "X" | "C2C") || is_numbered(word, "NV")
}

impl Reader for Topology {
    fn read(&mut self, line: &Line<'_>) -> bool {
        if !(line.lower.contains("cpu affinity") || line.lower.contains("nic") || line.text.contains(" X")) {
            return false;
        }
        // The header is underlined, and some logs keep all of that code but its first byte.
        let words = line.text.split(' ').map(|word| word.trim_start_matches("[4m").trim_end_matches("[0m"));
        let words: Vec<_> = words.filter(|word| !matches!(*word, "" | "|" | ":")).take(MAX_DEVICES).collect();
        let owned = |words: &[&str]| words.iter().map(|word| word.to_string()).collect::<Vec<_>>();
        let [first, rest @ ..] = &words[..] else { return false };
        if let Some(start) = words.iter().position(|word| *word == "GPU0").filter(|_| words.contains(&"CPU")) {
            // Of several matrices, the last is explained.
            *self = Self {
                columns: owned(words[start..].split(|word| *word == "CPU").next().unwrap_or(&[])),
                ..Self::default()
            };
            return true;
        }
        if let (Some(card), [name]) = (first.strip_suffix(':').filter(|card| is_numbered(card, "NIC")), rest) {
            self.legend.extend((self.legend.len() < MAX_DEVICES).then(|| (card.into(), name.to_string())));
            return !self.rows.is_empty();
        }
        let (links, affinity) = rest.split_at(rest.iter().copied().take_while(is_link).count());
        // The matrix of `topo -p2p` has other words after its X.
        let has_cores = affinity.first().map(|word| *word == "N/A" || word.starts_with(|c: char| c.is_ascii_digit()));
        let is_row = links.contains(&"X") && has_cores.unwrap_or(links.len() > 1);
        if is_row && self.rows.len() < MAX_DEVICES {
            self.rows.push(Row { name: first.to_string(), links: owned(links), affinity: owned(affinity) });
        }
        // Any text may have a line that looks like a row, so only a matrix with a GPU counts.
        is_row && self.rows.iter().any(|row| is_numbered(&row.name, "GPU"))
    }

    fn finish(mut self: Box<Self>) -> Explanation {
        if self.columns.is_empty() {
            // A row has its X in its own column.
            let own = |row: &Row| row.links.iter().position(|link| link == "X");
            let name = |column| self.rows.iter().find(|row| own(row) == Some(column)).map(|row| row.name.clone());
            self.columns = (0..).map_while(name).collect();
        }
        let gpus: Vec<_> =
            self.rows.iter().filter(|row| is_numbered(&row.name, "GPU")).map(|row| self.gpu(row)).collect();
        let with = |links: &[&str]| {
            let named = gpus.iter().filter(|gpu| gpu.nearest_link.is_some_and(|link| links.contains(&link)));
            named.map(|gpu| gpu.name.to_owned()).reduce(|all, name| format!("{all}, {name}"))
        };
        let nodes: BTreeSet<_> = gpus.iter().filter_map(|gpu| gpu.numa_node).collect();
        let mut findings = findings_among([
            (
                true,
                "no-drives-listed",
                Info,
                "The matrix lists no drives, so it shows the distance only to storage behind a network card.".into(),
                "`gpusluice doctor PATH` gives each GPU's distance to the drive that holds the path.",
            ),
            (
                nodes.len() > 1,
                "several-numa-nodes",
                Info,
                format!(
                    "The GPUs are on {} NUMA nodes. Staging on another node than the GPU's is slower.",
                    nodes.len()
                ),
                "Run each process on the cores of its GPU's row, as with `numactl --cpunodebind`.",
            ),
        ]);
        let past_root = with(&["PHB", "NODE"]).map(|gpus| format!("No network card shares a PCIe switch with {gpus}."));
        let far = with(&["SYS", "SOC"]).map(|gpus| format!("Every network card is on another NUMA node than {gpus}."));
        findings.extend(past_root.and_then(|message| cite("no-shared-root-port", message)));
        findings.extend(far.and_then(|message| cite("remote-numa-node", message)).map(|finding| crate::Finding {
            fix: "For storage over the network, use a GPU on a card's node.",
            ..finding
        }));
        let cards = self.columns.iter().filter(|name| !is_numbered(name, "GPU")).count();
        let facts = json!({"gpu_count": gpus.len(), "network_card_count": cards, "gpus": gpus});
        Explanation { kind: Kind::Topology, route: ProvenRoute::Unproven, findings, facts }
    }
}

impl Topology {
    fn gpu<'a>(&'a self, row: &'a Row) -> Gpu<'a> {
        let cards = || self.columns.iter().zip(&row.links).filter(|(name, _)| !is_numbered(name, "GPU"));
        let nearest_link = LINKS.into_iter().find(|link| cards().any(|(_, own)| own == link));
        let nearest = cards().filter(|(_, link)| Some(link.as_str()) == nearest_link);
        Gpu {
            name: &row.name,
            cores: row.affinity.first().map(String::as_str).filter(|cores| *cores != "N/A"),
            numa_node: row.affinity.get(1).and_then(|node| node.parse().ok()),
            nearest_link,
            nearest_cards: nearest.map(|(name, _)| self.legend.get(name).unwrap_or(name).as_str()).collect(),
        }
    }
}
