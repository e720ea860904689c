//! Finds whoever is using a drive. The kernel unbinds a mounted disk without complaint, and shuts its file system down.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use super::binding::{attribute, entries};
use crate::explain::{Explain, listed, refuse};

const VFIO_DEVICE: &str = "anon_inode:[vfio-device]";

/// The disk that a controller's child in sysfs stands for. With native multipath, `nvme0c1n2` is a path to `nvme0n2`.
fn disk_of(child: &str) -> Option<String> {
    let (instance, namespace) = child.strip_prefix("nvme")?.split_once('n')?;
    Some(format!("nvme{}n{namespace}", instance.split('c').next()?))
}

/// Opens each disk of the controller in `folder` exclusively, unless something is using it.
pub(super) fn reserve_disks(folder: &Path) -> io::Result<Vec<File>> {
    let (mut nodes, mut disks) = (Vec::new(), Vec::new());
    for (controller, path) in entries(folder.join("nvme")) {
        nodes.push(controller);
        disks.extend(entries(path).filter_map(|(child, _)| disk_of(&child)));
    }
    let mut reserved = Vec::new();
    for disk in disks {
        let block = Path::new("/sys/block").join(&disk);
        let mut parts: Vec<_> = entries(&block).map(|entry| entry.0).filter(|name| name.starts_with(&disk)).collect();
        parts.push(disk.clone());
        match File::options().read(true).custom_flags(libc::O_EXCL).open(Path::new("/dev").join(&disk)) {
            Ok(file) => reserved.push(file),
            Err(error) if error.kind() == io::ErrorKind::ResourceBusy => refuse!(ResourceBusy, "{}", claim_on(&parts)),
            // The kernel hides a namespace whose format it cannot use.
            Err(_) if !block.exists() || attribute(block.join("hidden")) == "1" => {}
            Err(error) => return Err(error).about(format_args!("cannot tell whether /dev/{disk} is in use")),
        }
        nodes.extend(parts.into_iter().chain([disk.replacen("nvme", "ng", 1)]));
    }
    let nodes: Vec<_> = nodes.iter().map(|name| Path::new("/dev").join(name)).collect();
    // These users make no exclusive claim.
    let loops = entries("/sys/block").map(|(name, path)| (name, path.join("loop/backing_file")));
    let exports = entries("/sys/kernel/config/nvmet/subsystems").flat_map(|(_, path)| entries(path.join("namespaces")));
    for (user, setting) in loops.chain(exports.map(|(_, path)| ("the NVMe target".into(), path.join("device_path")))) {
        if let Some(node) = fs::canonicalize(attribute(setting)).ok().filter(|node| nodes.contains(node)) {
            refuse!(ResourceBusy, "{} is in use by {user}", node.display());
        }
    }
    for (pid, process) in processes() {
        if let Some(node) = open_files(&process).find(|file| nodes.contains(file)) {
            refuse!(ResourceBusy, "{} is open in {}", node.display(), name_of(pid));
        }
    }
    Ok(reserved)
}

/// `parts` are a disk's partitions, and then the disk.
fn claim_on(parts: &[String]) -> String {
    let mounts = String::from_utf8_lossy(&fs::read("/proc/self/mountinfo").unwrap_or_default()).into_owned();
    for part in parts {
        let block = Path::new("/sys/class/block").join(part);
        let number = attribute(block.join("dev"));
        let mut fields = mounts.lines().map(|line| line.split(' ').collect::<Vec<_>>());
        if let Some(mount) = fields.find(|fields| fields.len() > 4 && fields[2] == number) {
            return format!("/dev/{part} is mounted on {}: unmount it first", mount[4]);
        }
        if let Some((holder, _)) = entries(block.join("holders")).next() {
            return format!("/dev/{part} is a part of {holder}");
        }
    }
    format!("/dev/{} is in use: mounted elsewhere, as swap, or by a program", parts.last().map_or("", |disk| disk))
}

/// All but this one.
fn processes() -> impl Iterator<Item = (i32, PathBuf)> {
    let numbered = entries("/proc").filter_map(|(name, path)| Some((name.parse().ok()?, path)));
    numbered.filter(|(pid, _)| *pid as u32 != std::process::id())
}

fn open_files(process: &Path) -> impl Iterator<Item = PathBuf> {
    entries(process.join("fd")).filter_map(|(_, link)| fs::read_link(link).ok())
}

/// The kernel gives the number 0 to every process outside this one's PID namespace.
pub(crate) fn number_of(pid: i32) -> String {
    if pid == 0 { "an unidentified process".into() } else { format!("process {pid}") }
}

/// With the program's name, where that can be read.
pub(crate) fn name_of(pid: i32) -> String {
    match attribute(format!("/proc/{pid}/comm")).as_str() {
        "" => number_of(pid),
        program => format!("{} ({})", number_of(pid), program.escape_debug()),
    }
}

/// Names who keeps `group` open. A device's descriptor does not say which device it is, so `suspect` goes first.
pub(super) fn vfio_holders(group: &str, suspect: Option<i32>) -> String {
    let node = Path::new("/dev/vfio").join(group);
    let mut holders = Vec::new();
    for (pid, process) in processes() {
        let maps = fs::read(process.join("maps")).unwrap_or_default();
        let has_device = String::from_utf8_lossy(&maps).contains(VFIO_DEVICE)
            || open_files(&process).any(|file| file == Path::new(VFIO_DEVICE));
        if (has_device && suspect == Some(pid)) || open_files(&process).any(|file| file == node) {
            return name_of(pid);
        }
        holders.extend(has_device.then(|| name_of(pid)));
    }
    match holders.len() {
        0 => "a process that cannot be seen from here".into(),
        1 => listed(holders),
        _ => format!("one of {}", listed(holders)),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_path_of_native_multipath_leads_to_its_disk() {
        let disks = ["nvme0n1", "nvme3c12n2", "ng0n1", "hwmon0", "numa_node"].map(super::disk_of);
        assert_eq!(disks, [Some("nvme0n1".into()), Some("nvme3n2".into()), None, None, None]);
    }
}
