//! Where a run took place: the GPU, the mount, the drive, how they are connected, and the software.

use std::borrow::Cow;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::Route;

/// The facts that every receipt of one mount and one device shares. What is not known is `None`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(default)]
#[non_exhaustive]
pub struct Provenance {
    /// Routes that were known in advance to be impossible.
    pub ruled_out: Vec<RuledOut>,
    /// The GPU, or the CPU that stood in for one.
    pub device: DeviceFacts,
    /// The mount that holds the file.
    pub filesystem: Filesystem,
    /// The block device under that mount.
    pub storage: Storage,
    /// How the device and the drive are connected.
    pub topology: Topology,
    /// Versions and settings.
    pub software: Software,
}

impl Provenance {
    /// The provenance of transfers between `file` and `device`. Never fails.
    pub fn of(file: BorrowedFd<'_>, device: &DeviceFacts) -> Arc<Self> {
        let _ = file;
        let kernel = rustix::system::uname().release().to_string_lossy().into_owned();
        let software = Software { gpusluice: Some(env!("CARGO_PKG_VERSION").into()), kernel: Some(kernel) };
        Arc::new(Self { device: device.clone(), software, ..Self::default() })
    }
}

/// A route that was known in advance to be impossible.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct RuledOut {
    /// The route.
    pub route: Route,
    /// The code of the decisive finding; `gpusluice doctor` gives its evidence and its fix.
    pub reason: Cow<'static, str>,
}

/// A GPU as its driver describes it, or the CPU.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(default)]
pub struct DeviceFacts {
    /// `cpu` or `cuda`.
    pub kind: String,
    /// The CUDA device number.
    pub ordinal: Option<u32>,
    /// The product name.
    pub name: Option<String>,
    /// The GPU's UUID.
    pub uuid: Option<String>,
    /// The PCI address, as in `0000:3b:00.0`.
    pub pci_address: Option<String>,
    /// The size of the device's memory.
    pub memory_bytes: Option<u64>,
    /// As in `9.0`.
    pub compute_capability: Option<String>,
    /// The newest CUDA version that the driver supports, as in `13.0`.
    pub cuda_driver_version: Option<String>,
}

/// The mount that holds a file.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(default)]
#[non_exhaustive]
pub struct Filesystem {
    /// As in `ext4`.
    #[serde(rename = "type")]
    pub kind: Option<String>,
}

/// The block device under a mount.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(default)]
#[non_exhaustive]
pub struct Storage {
    /// The kernel's name for it, as in `nvme0n1`.
    pub name: Option<String>,
}

/// How a device and a drive are connected.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(default)]
#[non_exhaustive]
pub struct Topology {
    /// Whether a hypervisor stands between the kernel and the hardware.
    pub virtual_machine: Option<bool>,
}

/// Versions and settings of the software that took part.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(default)]
#[non_exhaustive]
pub struct Software {
    /// The version of gpusluice.
    pub gpusluice: Option<String>,
    /// The kernel's release.
    pub kernel: Option<String>,
}
