//! How far each GPU is from the drive, over PCIe and between NUMA nodes, and what stands in between.

use serde::{Deserialize, Serialize};

use super::nvidia::Gpu;
use super::root::Root;
use super::storage::Storage;
use crate::names::vocabulary;

vocabulary! {
    /// The nearest thing that a GPU and a drive have in common, from the best to the worst.
    Relation, "relation" {
        /// A PCIe switch: traffic need not reach the CPU.
        SameRootPort = "same-root-port",
        /// A host bridge of one CPU.
        SameHostBridge = "same-host-bridge",
        /// Two host bridges, not known to be on different NUMA nodes.
        AcrossHostBridges = "across-host-bridges",
        /// Traffic crosses from one NUMA node to another.
        AcrossNumaNodes = "across-numa-nodes",
    }
}

vocabulary! {
    /// What the IOMMU does with DMA.
    Iommu, "IOMMU state" {
        /// There is none, or it is switched off.
        Off = "off",
        /// It lets addresses through unchanged.
        Passthrough = "passthrough",
        /// It translates addresses.
        Translating = "translating",
    }
}

/// How a device and a drive are connected.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(default)]
#[non_exhaustive]
pub struct Topology {
    /// From the GPU in use to the drive; to the farthest, where there are several.
    pub distance: Option<Distance>,
    /// The NUMA node of the GPU in use.
    pub gpu_numa_node: Option<u32>,
    /// The PCI address of the GPU that is nearest to the drive.
    pub nearest_gpu: Option<String>,
    /// The state of the IOMMU for the GPU and the drive.
    pub iommu: Option<Iommu>,
    /// The bridges above the GPU or the drive that have ACS on. Only nvidia-fs shows this without root.
    pub acs_bridges: Option<Vec<String>>,
    /// Whether a hypervisor stands between the kernel and the hardware.
    pub virtual_machine: Option<bool>,
}

/// The way between two PCI devices. The shorter is the lesser.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct Distance {
    /// The nearest thing that they have in common.
    pub relation: Relation,
    /// The firmware's distance between their NUMA nodes; 10 is local.
    pub numa_distance: Option<u32>,
    /// The bridges on the way.
    pub pcie_bridges: u32,
}

/// Where a device hangs in the PCI tree.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct PciPath {
    host_bridge: String,
    /// From the root port down to the device itself; never empty.
    addresses: Vec<String>,
    /// The device's folder in sysfs.
    pub(crate) folder: String,
    pub(crate) numa_node: Option<u32>,
}

impl PciPath {
    /// The last PCI device in a path under /sys/devices that is free of links.
    pub(crate) fn read(root: &Root, path: &str) -> Option<Self> {
        let parts: Vec<_> = path.split('/').collect();
        let device = parts.iter().rposition(|part| is_pci_address(part))?;
        let host_bridge = parts.iter().find(|part| part.starts_with("pci") && part.contains(':'))?;
        let folder = parts[..=device].join("/");
        Some(Self {
            host_bridge: host_bridge.to_string(),
            addresses: parts.iter().filter(|part| is_pci_address(part)).map(|part| part.to_string()).collect(),
            numa_node: root.number(&format!("{folder}/numa_node")),
            folder,
        })
    }

    pub(crate) fn address(&self) -> &str {
        &self.addresses[self.addresses.len() - 1]
    }

    fn bridges(&self) -> &[String] {
        &self.addresses[..self.addresses.len() - 1]
    }

    fn distance(&self, other: &Self, root: &Root) -> Distance {
        let shared = self.bridges().iter().zip(other.bridges()).take_while(|(a, b)| a == b).count();
        let nodes = self.numa_node.zip(other.numa_node);
        let relation = match nodes {
            _ if shared > 0 => Relation::SameRootPort,
            Some((a, b)) if a != b => Relation::AcrossNumaNodes,
            _ if self.host_bridge == other.host_bridge => Relation::SameHostBridge,
            _ => Relation::AcrossHostBridges,
        };
        let pcie_bridges = (self.bridges().len() + other.bridges().len() - 2 * shared) as u32;
        Distance { relation, numa_distance: nodes.and_then(|(a, b)| numa_distance(root, a, b)), pcie_bridges }
    }
}

fn numa_distance(root: &Root, from: u32, to: u32) -> Option<u32> {
    const NODES: &str = "/sys/devices/system/node";
    let number = |name: &str| name.strip_prefix("node")?.parse::<u32>().ok();
    // The row has a column for each node that is online, and their numbers may have gaps.
    let column = root.list(NODES, |name| number(name).is_some_and(|node| node < to)).ok()?.len();
    root.value(&format!("{NODES}/node{from}/distance"))?.split_whitespace().nth(column)?.parse().ok()
}

/// Whether `text` has the form `0000:3b:00.0`. Domains behind Intel's VMD have five digits.
pub(crate) fn is_pci_address(text: &str) -> bool {
    let lengths =
        text.split([':', '.']).map(|part| if part.bytes().all(|b| b.is_ascii_hexdigit()) { part.len() } else { 0 });
    matches!(lengths.take(5).collect::<Vec<_>>()[..], [4..=8, 2, 2, 1])
}

/// The address as sysfs spells it. CUDA and nvidia-smi use capitals, and up to eight digits for the domain.
pub(crate) fn sysfs_address(address: &str) -> Option<String> {
    let address = address.trim().to_ascii_lowercase();
    let (domain, rest) = is_pci_address(&address).then(|| address.split_once(':'))??;
    let (device, function) = rest.rsplit_once([':', '.'])?;
    Some(format!("{:04x}:{device}.{function}", u32::from_str_radix(domain, 16).ok()?))
}

impl Topology {
    /// Also gives each of `gpus` its distance.
    pub(crate) fn read(root: &Root, storage: &Storage, gpus: &mut [Gpu], in_use: Option<usize>) -> Self {
        let drives: Vec<_> = storage.controllers().filter_map(|(_, controller)| controller.pci_path.as_ref()).collect();
        for gpu in gpus.iter_mut() {
            gpu.distance =
                gpu.pci_path.as_ref().and_then(|path| drives.iter().map(|drive| path.distance(drive, root)).max());
        }
        let gpu = in_use.map(|index| &gpus[index]);
        let gpu_path = gpu.and_then(|gpu| gpu.pci_path.as_ref());
        let ends: Vec<_> = drives.iter().copied().chain(gpu_path).collect();
        // Of equally near GPUs, the one in use.
        let nearest =
            gpu.into_iter().chain(gpus.iter()).filter(|gpu| gpu.distance.is_some()).min_by_key(|gpu| gpu.distance);
        // Where an end is not known, as with a network card, any bridge may be on the way.
        let on_the_way = |bridge: &String| {
            drives.is_empty() || gpu_path.is_none() || ends.iter().any(|end| end.bridges().contains(bridge))
        };
        let bridges = root.lines("/proc/driver/nvidia-fs/bridges", |line| is_pci_address(line.trim())).ok();
        Self {
            distance: gpu.and_then(|gpu| gpu.distance),
            gpu_numa_node: gpu_path.and_then(|path| path.numa_node),
            nearest_gpu: nearest.and_then(|gpu| gpu.probe.facts.pci_address.clone()),
            iommu: iommu(root, &ends),
            acs_bridges: bridges.map(|list| list.lines().filter_map(sysfs_address).filter(on_the_way).collect()),
            virtual_machine: virtual_machine(root),
        }
    }
}

fn iommu(root: &Root, ends: &[&PciPath]) -> Option<Iommu> {
    let domains = ends.iter().filter_map(|end| root.value(&format!("{}/iommu_group/type", end.folder)));
    let by_group =
        domains.map(|domain| if domain == "identity" { Iommu::Passthrough } else { Iommu::Translating }).max();
    if by_group.is_some() {
        return by_group;
    }
    let about_iommu =
        |line: &str| line.split_whitespace().filter(|word| word.contains("iommu")).collect::<Vec<_>>().join(" ");
    let command_line = root.excerpt("/proc/cmdline", about_iommu).ok();
    let says = |words: [&str; 2]| {
        command_line.iter().flat_map(|line| line.split(' ')).any(|word| words.iter().any(|w| word.starts_with(w)))
    };
    // The command line is a wish: the units that the kernel found count for more, where they can be seen.
    let present = match root.list("/sys/class/iommu", |_| true) {
        Ok(units) => !units.is_empty(),
        Err(_) => command_line.as_ref().map(|_| says(["intel_iommu=on", "amd_iommu=on"]))?,
    };
    Some(match (present, says(["iommu=pt", "iommu.passthrough=1"])) {
        (false, _) => Iommu::Off,
        (true, true) => Iommu::Passthrough,
        (true, false) => Iommu::Translating,
    })
}

/// Only x86 has the flag. The first CPU is enough, and describing hundreds is slow.
fn virtual_machine(root: &Root) -> Option<bool> {
    let flags =
        root.excerpt_of_head("/proc/cpuinfo", 4096, |text| match text.lines().find(|line| line.starts_with("flags")) {
            Some(flags) if flags.split_whitespace().any(|flag| flag == "hypervisor") => "flags : hypervisor\n".into(),
            Some(_) => "flags :\n".into(),
            None => String::new(),
        });
    flags.ok().filter(|flags| !flags.is_empty()).map(|flags| flags.contains("hypervisor"))
}
