//! What a broker would find on this machine, and what it said of a grant.

use serde::{Deserialize, Serialize};

use super::host::has_capability;
use super::root::{Root, split_name};
use super::topology::is_pci_address;

const DEVICES: &str = "/sys/bus/pci/devices";
const NVME_CLASS: &str = "0x010802";
const BRIDGE_CLASS: &str = "0x0604";
const CAP_SYS_ADMIN: u32 = 21;

/// What only a client of the broker can find out about `nvme://GRANT`. Where nothing was tried, it is all empty.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct GrantProbe {
    /// Why no broker was reached.
    pub no_broker: Option<String>,
    /// Why the broker would not describe it.
    pub refusal: Option<String>,
    /// The broker's answer.
    pub granted: Option<Granted>,
    /// Why the device's memory cannot be offered to a drive.
    pub peer_refusal: Option<String>,
}

/// A grant, as its broker describes it.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Granted {
    /// `nvme`, or for files `buffered` or `odirect`.
    pub route: String,
    /// Whether its mode is exclusive rather than relay.
    pub exclusive: bool,
    /// Whether it allows peer placement.
    pub peer: bool,
    /// The PCI addresses of its drives.
    pub drives: Vec<String>,
}

#[derive(Debug, Clone, Default, Serialize)]
pub(crate) struct Brokerage {
    #[serde(flatten)]
    pub(crate) probe: GrantProbe,
    pub(crate) vfio_loaded: Option<bool>,
    pub(crate) sys_admin: bool,
    /// Every NVMe controller on the PCI bus.
    pub(crate) functions: Option<Vec<Function>>,
}

#[derive(Debug, Clone, Serialize)]
pub(crate) struct Function {
    pub(crate) address: String,
    pub(crate) has_iommu: bool,
    /// The other devices in its IOMMU group, bridges apart.
    pub(crate) shares_group_with: Vec<String>,
    /// Its disks and partitions that are mounted, swapped to, or part of another device.
    pub(crate) in_use: Vec<String>,
}

impl Brokerage {
    pub(crate) fn read(root: &Root, probe: &GrantProbe) -> Self {
        let is_nvme = |address: &&String| class_of(root, address) == NVME_CLASS;
        let addresses = root.list(DEVICES, is_pci_address).ok();
        Self {
            probe: probe.clone(),
            vfio_loaded: root.exists("/sys/bus/pci/drivers/vfio-pci"),
            sys_admin: has_capability(root, CAP_SYS_ADMIN),
            functions: addresses.map(|all| all.iter().filter(is_nvme).map(|one| Function::read(root, one)).collect()),
        }
    }
}

fn class_of(root: &Root, address: &str) -> String {
    root.value(&format!("{DEVICES}/{address}/class")).unwrap_or_default()
}

impl Function {
    fn read(root: &Root, address: &str) -> Self {
        let (folder, names) = (format!("{DEVICES}/{address}"), |path: String| root.list(&path, |_| true));
        let group = names(format!("{folder}/iommu_group/devices"));
        let is_real = root.value(&format!("{folder}/iommu_group/name")).as_deref() != Some("vfio-noiommu");
        let is_other = |other: &&String| *other != address && !class_of(root, other).starts_with(BRIDGE_CLASS);
        let controllers = names(format!("{folder}/nvme")).unwrap_or_default();
        let children = |controller| root.list(&format!("{folder}/nvme/{controller}"), |name| name.starts_with("nvme"));
        let disks = controllers.iter().flat_map(children).flatten().filter_map(|child| disk_of(&child));
        Self {
            address: address.into(),
            has_iommu: group.is_ok() && is_real,
            shares_group_with: group.iter().flatten().filter(is_other).cloned().collect(),
            in_use: disks.flat_map(|disk| parts_in_use(root, &disk)).collect(),
        }
    }
}

/// With native multipath, `nvme0c1n2` is a path to `nvme0n2`.
fn disk_of(child: &str) -> Option<String> {
    let (instance, namespace) = child.strip_prefix("nvme")?.split_once('n')?;
    Some(format!("nvme{}n{namespace}", instance.split('c').next()?))
}

fn parts_in_use(root: &Root, disk: &str) -> Vec<String> {
    // A capture keeps only the devices' names from these tables.
    let devices = |table: &str| {
        let first_words = table.lines().filter_map(|line| line.split_whitespace().next());
        first_words.filter(|word| word.starts_with("/dev/nvme")).flat_map(|word| [word, "\n"]).collect()
    };
    let used: String =
        ["/proc/self/mounts", "/proc/swaps"].iter().flat_map(|table| root.excerpt(table, devices)).collect();
    let whole = format!("/sys/block/{disk}");
    let partitions = root.list(&whole, |name| name.starts_with(disk)).unwrap_or_default();
    let is_used = |folder: &String| {
        used.lines().any(|device| split_name(device).1 == split_name(folder).1)
            || root.list(&format!("{folder}/holders"), |_| true).is_ok_and(|holders| !holders.is_empty())
    };
    let folders = partitions.iter().map(|name| format!("{whole}/{name}")).chain([whole.clone()]);
    folders.filter(is_used).map(|folder| split_name(&folder).1.into()).collect()
}
