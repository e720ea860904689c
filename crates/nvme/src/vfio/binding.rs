//! Takes a drive from the kernel's driver, after checking that this is safe, and gives it back.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::{Duration, Instant};
use std::{fmt, io};

use rustix::fs::{FlockOperation, flock};

use super::users;
use crate::explain::{Explain, listed, refuse};

const VFIO: &str = "vfio-pci";
const NVME_CLASS: &str = "0x010802";
const BRIDGE_CLASS: &str = "0x0604";
/// How long a process that is ending may take to let a drive go.
const LETTING_GO: Duration = Duration::from_secs(2);

/// A PCI function's address, such as `0000:01:00.0`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PciAddress(String);

impl FromStr for PciAddress {
    type Err = io::Error;

    /// The domain may be left out, as `lspci` does.
    fn from_str(text: &str) -> io::Result<Self> {
        let numbers = text.trim().rsplit_once('.').and_then(|(front, function)| {
            front
                .split(':')
                .chain([function])
                .map(|part| u32::from_str_radix(part, 16).ok())
                .collect::<Option<Vec<_>>>()
        });
        let (domain, rest) = match numbers.as_deref() {
            Some([domain, rest @ ..]) if rest.len() == 3 => (*domain, rest),
            other => (0, other.unwrap_or_default()),
        };
        let &[bus @ ..256, slot @ ..32, function @ ..8] = rest else {
            refuse!(InvalidInput, "{text:?} is not a PCI address such as 0000:01:00.0 (see /sys/class/nvme/*/address)");
        };
        Ok(Self(format!("{domain:04x}:{bus:02x}:{slot:02x}.{function}")))
    }
}

impl fmt::Display for PciAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl PciAddress {
    fn folder(&self) -> PathBuf {
        Path::new("/sys/bus/pci/devices").join(&self.0)
    }

    fn link(&self, name: &str) -> Option<String> {
        Some(fs::read_link(self.folder().join(name)).ok()?.file_name()?.to_str()?.into())
    }

    fn set(&self, name: &str, value: &str) -> io::Result<()> {
        let path = self.folder().join(name);
        fs::write(&path, value).about(format_args!("cannot write to {}", path.display()))
    }

    /// Moves it to `driver`, or with none to whichever the kernel chooses.
    fn rebind(&self, driver: Option<&str>) -> io::Result<()> {
        self.set("driver_override", driver.unwrap_or("\n"))?;
        if self.link("driver").is_some() {
            self.set("driver/unbind", &self.0)?;
        }
        self.set("subsystem/drivers_probe", &self.0)
    }
}

pub(super) fn attribute(path: impl AsRef<Path>) -> String {
    fs::read_to_string(path).unwrap_or_default().trim().into()
}

pub(super) fn entries(folder: impl AsRef<Path>) -> impl Iterator<Item = (String, PathBuf)> {
    let found = fs::read_dir(folder).into_iter().flatten().flatten();
    found.map(|entry| (entry.file_name().to_string_lossy().into_owned(), entry.path()))
}

/// A drive that may be taken. Meanwhile nothing can mount it.
#[derive(Debug)]
pub(crate) struct Candidate {
    address: PciAddress,
    group: String,
    /// Keeps other brokers away, even while the group is closed.
    _lock: File,
    disks: Vec<File>,
}

impl Candidate {
    /// Changes nothing.
    pub(crate) fn examine(address: &PciAddress) -> io::Result<Self> {
        let folder = address.folder();
        let Ok(lock) = File::open(&folder) else { refuse!(NotFound, "there is no such PCI device") };
        let class = attribute(folder.join("class"));
        if class != NVME_CLASS {
            refuse!(InvalidInput, "it is not an NVMe controller: its class is {class}");
        }
        let is_real = attribute(folder.join("iommu_group/name")) != "vfio-noiommu";
        let Some(group) = address.link("iommu_group").filter(|_| is_real) else {
            refuse!(
                Unsupported,
                "it has no IOMMU: enable VT-d or AMD-Vi in the firmware, and boot with intel_iommu=on"
            );
        };
        let others: Vec<_> = entries(folder.join("iommu_group/devices"))
            .filter(|(name, path)| *name != address.0 && !attribute(path.join("class")).starts_with(BRIDGE_CLASS))
            .map(|(name, _)| name)
            .collect();
        if !others.is_empty() {
            let others = listed(others);
            refuse!(Unsupported, "it shares IOMMU group {group} with {others}: enable ACS, or move it to another slot");
        }
        if !Path::new("/sys/bus/pci/drivers").join(VFIO).exists() {
            refuse!(Unsupported, "the driver {VFIO} is not loaded: run `modprobe {VFIO}`");
        }
        if !rustix::process::geteuid().is_root() {
            refuse!(PermissionDenied, "only root can take a drive from the kernel");
        }
        if flock(&lock, FlockOperation::NonBlockingLockExclusive).is_err() {
            refuse!(ResourceBusy, "another broker has it");
        }
        if folder.join("virtfn0").exists() {
            refuse!(ResourceBusy, "it has virtual functions, which a reset would end: grant those instead");
        }
        let disks = match address.link("driver").as_deref() {
            Some("nvme") => patiently(|| users::reserve_disks(&folder))?,
            Some(VFIO) => open_group(&group, None).map(|_| Vec::new())?,
            Some(other) => refuse!(ResourceBusy, "it is in use by the driver {other}"),
            None => Vec::new(),
        };
        Ok(Self { address: address.clone(), group, _lock: lock, disks })
    }

    pub(crate) fn take(self) -> io::Result<Binding> {
        let mut binding = Binding { drive: self, borrower: None, returned: false };
        let address = &binding.drive.address;
        if address.link("driver").as_deref() != Some(VFIO) {
            address.rebind(Some(VFIO))?;
        }
        if address.link("driver").as_deref() != Some(VFIO) {
            refuse!(Other, "{VFIO} did not take it: see the kernel's log");
        }
        binding.drive.disks.clear();
        Ok(binding)
    }
}

/// Tries again for a while if it is busy, since udev and processes that are ending hold a drive only briefly.
fn patiently<T>(attempt: impl Fn() -> io::Result<T>) -> io::Result<T> {
    let started = Instant::now();
    loop {
        match attempt() {
            Err(error) if error.kind() == io::ErrorKind::ResourceBusy && started.elapsed() < LETTING_GO => {
                std::thread::sleep(Duration::from_millis(50));
            }
            outcome => return outcome,
        }
    }
}

/// A group has one opener, and stays open while anyone holds its device or a mapping of it.
fn open_group(group: &str, suspect: Option<i32>) -> io::Result<File> {
    match patiently(|| super::open(&Path::new("/dev/vfio").join(group))) {
        Err(error) if error.kind() == io::ErrorKind::ResourceBusy => {
            refuse!(ResourceBusy, "it is still held by {}", users::vfio_holders(group, suspect))
        }
        opened => opened,
    }
}

/// A drive on vfio-pci. It goes back to the kernel when this is dropped.
#[derive(Debug)]
pub(crate) struct Binding {
    drive: Candidate,
    /// The last process that was given its descriptor.
    pub(crate) borrower: Option<i32>,
    returned: bool,
}

impl Binding {
    pub(crate) fn address(&self) -> &PciAddress {
        &self.drive.address
    }

    pub(crate) fn is_virtual(&self) -> bool {
        self.address().link("physfn").is_some()
    }

    pub(super) fn open_group(&self) -> io::Result<File> {
        open_group(&self.drive.group, self.borrower)
    }

    pub(crate) fn give_back(&mut self) -> io::Result<()> {
        if std::mem::replace(&mut self.returned, true) {
            return Ok(());
        }
        // Unbinding a device that is open would wait for ever.
        if self.address().link("driver").as_deref() == Some(VFIO) {
            self.open_group()?;
        }
        self.address().rebind(None)
    }
}

impl Drop for Binding {
    fn drop(&mut self) {
        let _ = self.give_back();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_is_spelled_as_sysfs_does_and_never_names_another_path() {
        for (text, address) in
            [("01:00.0", "0000:01:00.0"), (" 0:C1:1F.7", "0000:c1:1f.7"), ("10000:1:0.0", "10000:01:00.0")]
        {
            assert_eq!(text.parse::<PciAddress>().unwrap().to_string(), address);
        }
        for text in ["", "/dev/nvme0n1", "../01:00.0", "01:00", "00.0", "01:20.0", "01:00.8", "0:0:0:0.0"] {
            assert!(text.parse::<PciAddress>().is_err(), "{text}");
        }
    }
}
