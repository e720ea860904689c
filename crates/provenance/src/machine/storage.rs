//! The block device under a mount, followed through partitions, device mapper and RAID down to its drives.

use serde::{Deserialize, Serialize};

use super::mount::Filesystem;
use super::root::{Root, split_name};
use super::topology::PciPath;

/// More layers and members than any real stack has. A tree from elsewhere may hold a cycle.
const MAX_DEVICES: usize = 256;

/// The block device under a mount.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(default)]
#[non_exhaustive]
pub struct Storage {
    /// The kernel's name for it, as in `nvme0n1p2` or `md0`.
    pub name: Option<String>,
    /// The smallest unit that it reads or writes.
    pub logical_block_bytes: Option<u32>,
    /// What lies between it and its drives, from the top: `device-mapper`, or a RAID level such as `raid0`.
    pub layers: Vec<String>,
    /// The drives at the bottom.
    pub drives: Vec<Drive>,
}

/// A drive, or an NVMe namespace.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(default)]
#[non_exhaustive]
pub struct Drive {
    /// The kernel's name for it, as in `nvme0n1`.
    pub name: String,
    /// `nvme`, `scsi`, `virtio`, `loop`, `scaleflux`, `nvmesh` or `other`.
    pub kind: String,
    /// The product name.
    pub model: Option<String>,
    /// Whether it is formatted with integrity metadata.
    pub integrity_metadata: Option<bool>,
    /// Its controller; several where NVMe multipath joins them.
    pub controllers: Vec<Controller>,
}

/// The controller through which a drive is reached.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(default)]
#[non_exhaustive]
pub struct Controller {
    /// For NVMe: `pcie`, `rdma`, `tcp`, `fc` or `loop`.
    pub transport: Option<String>,
    /// As in `0000:3b:00.0`.
    pub pci_address: Option<String>,
    /// The NUMA node that it hangs from.
    pub numa_node: Option<u32>,
    #[serde(skip)]
    pub(crate) pci_path: Option<PciPath>,
}

impl Storage {
    pub(crate) fn read(root: &Root, filesystem: &Filesystem) -> Self {
        let named = filesystem.source.as_deref().and_then(|source| source.strip_prefix("/dev/"));
        let by_number = filesystem.device_number.iter().map(|number| format!("/sys/dev/block/{number}"));
        // btrfs has a device number of its own, so only its source leads to the drive.
        let by_name = named.iter().flat_map(|name| [format!("/sys/class/block/{name}"), format!("/sys/block/{name}")]);
        let mut storage = Self::default();
        if let Some(folder) = by_number.chain(by_name).find_map(|path| root.resolve(&path).ok()) {
            storage.name = Some(split_name(&folder).1.into());
            storage.logical_block_bytes =
                root.number(&format!("{}/queue/logical_block_size", whole_disk(root, &folder)));
            storage.descend(root, &folder, &mut { MAX_DEVICES });
        } else if let Some(name) = named.filter(|name| *name != "root") {
            // Without sysfs the name is all there is to go by.
            storage.name = Some(name.into());
            storage.descend(root, &format!("/sys/block/{}", name.replace("mapper/", "dm-")), &mut 1);
        }
        storage
    }

    /// Controllers that a broker has, each a PCI address and a model. The kernel has no name for them.
    pub(crate) fn of_controllers<'a>(root: &Root, drives: impl Iterator<Item = (&'a str, Option<&'a str>)>) -> Self {
        let drive = |(address, model): (&str, Option<&str>)| {
            let folder = root.resolve(&format!("/sys/bus/pci/devices/{address}")).unwrap_or_default();
            let (transport, pci_address) = (Some("pcie".into()), Some(address.into()));
            Drive {
                name: address.into(),
                kind: "nvme".into(),
                model: model.map(String::from),
                integrity_metadata: Some(false),
                controllers: vec![Controller { transport, pci_address, ..Controller::read(root, &folder, false) }],
            }
        };
        Self { drives: drives.map(drive).collect(), ..Self::default() }
    }

    fn descend(&mut self, root: &Root, folder: &str, budget: &mut usize) {
        let Some(left) = budget.checked_sub(1) else { return };
        *budget = left;
        let disk = whole_disk(root, folder);
        let name = split_name(disk).1;
        let layer = if name.starts_with("dm-") {
            "device-mapper".into()
        } else if name.starts_with("md") {
            root.value(&format!("{disk}/md/level")).unwrap_or_else(|| "md".into())
        } else {
            if !self.drives.iter().any(|drive| drive.name == name) {
                self.drives.push(Drive::read(root, disk));
            }
            return;
        };
        if !self.layers.contains(&layer) {
            self.layers.push(layer);
        }
        for member in root.list(&format!("{disk}/slaves"), |_| true).unwrap_or_default() {
            if let Ok(folder) = root.resolve(&format!("{disk}/slaves/{member}")) {
                self.descend(root, &folder, budget);
            }
        }
    }

    pub(crate) fn controllers(&self) -> impl Iterator<Item = (&Drive, &Controller)> {
        self.drives.iter().flat_map(|drive| drive.controllers.iter().map(move |controller| (drive, controller)))
    }

    /// The levels of its md RAID layers.
    pub(crate) fn raid(&self) -> impl Iterator<Item = &str> {
        self.layers.iter().map(String::as_str).filter(|layer| *layer != "device-mapper")
    }
}

fn whole_disk<'a>(root: &Root, folder: &'a str) -> &'a str {
    if root.exists(&format!("{folder}/partition")) == Some(true) { split_name(folder).0 } else { folder }
}

impl Drive {
    fn read(root: &Root, disk: &str) -> Self {
        let (parent, name) = split_name(disk);
        let prefixes = [
            ("nvmesh", "nvmesh"),
            ("nvme", "nvme"),
            ("sd", "scsi"),
            ("vd", "virtio"),
            ("loop", "loop"),
            ("sfd", "scaleflux"),
        ];
        let kind = prefixes.iter().find(|(prefix, _)| name.starts_with(prefix)).map_or("other", |(_, kind)| kind);
        let folders = if kind != "nvme" {
            vec![disk.to_owned()]
        } else if is_nvme_controller(split_name(parent).1) {
            vec![parent.to_owned()]
        } else if split_name(parent).1.starts_with("nvme-subsys") {
            // With native multipath the disk hangs from its subsystem, which links to each controller.
            let names = root.list(parent, is_nvme_controller).unwrap_or_default();
            names.iter().filter_map(|name| root.resolve(&format!("{parent}/{name}")).ok()).collect()
        } else {
            vec![root.resolve(&format!("{disk}/device")).unwrap_or_else(|_| disk.into())]
        };
        let model = |folder: &String| root.value(&format!("{folder}/model"));
        Self {
            name: name.into(),
            kind: kind.into(),
            model: folders.iter().find_map(model).or_else(|| model(&format!("{disk}/device"))),
            integrity_metadata: root.switch(&format!("{disk}/integrity/device_is_integrity_capable")),
            controllers: folders.iter().map(|folder| Controller::read(root, folder, kind == "nvme")).collect(),
        }
    }
}

impl Controller {
    fn read(root: &Root, folder: &str, nvme: bool) -> Self {
        let pci_path = PciPath::read(root, folder);
        let transport = || root.value(&format!("{folder}/transport")).or(pci_path.as_ref().map(|_| "pcie".into()));
        Self {
            transport: nvme.then(transport).flatten(),
            pci_address: pci_path.as_ref().map(|path| path.address().into()),
            numa_node: pci_path.as_ref().and_then(|path| path.numa_node),
            pci_path,
        }
    }
}

fn is_nvme_controller(name: &str) -> bool {
    name.strip_prefix("nvme").is_some_and(|number| number.parse::<u32>().is_ok())
}

/// Whether the machine has any NVMe controller, be it the kernel's or one handed to VFIO.
pub(crate) fn any_nvme(root: &Root, storage: &Storage) -> Option<bool> {
    const VFIO: &str = "/sys/bus/pci/drivers/vfio-pci";
    let is_nvme = |address: &String| {
        root.value(&format!("{VFIO}/{address}/class")).is_some_and(|class| class.starts_with("0x0108"))
    };
    let found = storage.drives.iter().any(|drive| drive.kind == "nvme")
        || root.list("/sys/class/nvme", is_nvme_controller).is_ok_and(|names| !names.is_empty())
        || root.list(VFIO, super::topology::is_pci_address).is_ok_and(|addresses| addresses.iter().any(is_nvme));
    if found { Some(true) } else { root.exists("/sys/devices").filter(|seen| *seen).map(|_| false) }
}
