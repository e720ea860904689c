//! Rules about the file system and what lies under it.

use super::Effect::{Blocks, Obscures, Warns};
use super::{DIRECT, Rule, nvfs};
use crate::Route::{CufilePosix, Nvfs, Nvme};
use crate::machine::Facts;
use crate::version::below;
use crate::{Drive, reason};

pub(super) const LOCAL: &[&str] = &["ext4", "xfs"];
const NFS: &[&str] = &["nfs", "nfs4"];
/// Their clients move data by RDMA in the kernel, and register with nvidia-fs.
pub(super) const KERNEL_RDMA: &[&str] = &["lustre", "beegfs", "scatefs"];
/// libcufile itself does the RDMA for these.
pub(super) const USER_RDMA: &[&str] = &["wekafs", "gpfs"];

pub(super) const RULES: &[Rule] = &[
    Rule {
        code: reason::UNSUPPORTED_FILESYSTEM,
        effect: Blocks,
        routes: DIRECT,
        check: |f| {
            let kind = f.filesystem.kind.as_ref().filter(|_| !has_direct_route(f))?;
            Some(format!("{} is on {kind}, where libcufile has no direct route.", f.path))
        },
        fix: "Keep the data on ext4 or XFS on NVMe, on NFS over RDMA, or on Lustre, BeeGFS, ScaTeFS, Weka or GPFS. In \
              a container, mount such a folder from the host.",
    },
    Rule {
        code: "filesystem-needs-newer-cufile",
        effect: Obscures,
        routes: &[CufilePosix],
        check: |f| {
            let minor = match f.filesystem.kind.as_deref()? {
                "tmpfs" | "ramfs" | "overlay" | "squashfs" => 16,
                "zfs" | "btrfs" => 17,
                _ => return None,
            };
            let version = f.cufile.version.as_ref().filter(|version| below(version, &[1, minor]))?;
            Some(format!(
                "libcufile is {version}, and before 1.{minor} it may refuse files on this file system outright."
            ))
        },
        fix: "Upgrade libcufile, or use `mapped` or `buffered`.",
    },
    Rule {
        code: "storage-unknown",
        effect: Obscures,
        routes: DIRECT,
        check: |f| match f.filesystem.kind {
            None => Some(format!("/proc/self/mountinfo shows no mount for {}.", f.path)),
            _ => (f.filesystem.is(LOCAL) && f.storage.drives.is_empty())
                .then(|| "/sys does not show the drive under the mount.".into()),
        },
        fix: "Run the doctor where /proc and /sys are mounted and not masked.",
    },
    Rule {
        code: reason::NOT_NVME,
        effect: Blocks,
        routes: DIRECT,
        check: |f| {
            let drive = f.storage.drives.iter().find(|drive| !is_supported(f, drive))?;
            Some(format!("The drive {} is not NVMe (its kind is {}).", drive.name, drive.kind))
        },
        fix: "Keep the data on an NVMe drive, local or over RDMA; a virtual machine needs it passed through. \
              Otherwise `odirect` is the fastest way off this drive.",
    },
    Rule {
        code: reason::DEVICE_MAPPER,
        effect: Blocks,
        routes: DIRECT,
        check: |f| {
            let name =
                f.storage.name.as_ref().filter(|_| f.storage.layers.iter().any(|layer| layer == "device-mapper"))?;
            Some(format!("The file system on {name} goes through the device mapper (LVM, LUKS or multipath)."))
        },
        fix: "Keep the data on a file system that is directly on an NVMe namespace or partition, or on md RAID 0.",
    },
    Rule {
        code: "raid-not-striped",
        effect: Blocks,
        routes: DIRECT,
        check: |f| {
            let level = f.storage.raid().find(|level| !["raid0", "md"].contains(level))?;
            Some(format!("The md array is {level}, and libcufile supports only raid0."))
        },
        fix: "Keep the data on RAID 0 or on a single drive.",
    },
    Rule {
        code: "nvmeof-not-rdma",
        effect: Blocks,
        routes: DIRECT,
        check: |f| {
            f.storage.controllers().find_map(|(drive, controller)| {
                let transport =
                    controller.transport.as_deref().filter(|transport| !["pcie", "rdma"].contains(transport))?;
                Some(format!("{} is reached by NVMe over Fabrics with the {transport} transport.", drive.name))
            })
        },
        fix: "Connect to the target over RDMA (`nvme connect -t rdma`).",
    },
    Rule {
        code: "nvme-integrity",
        effect: Blocks,
        routes: DIRECT,
        check: |f| {
            let drive =
                f.storage.drives.iter().find(|drive| drive.kind == "nvme" && drive.integrity_metadata == Some(true))?;
            Some(format!(
                "{} is formatted with integrity metadata (integrity/device_is_integrity_capable is 1).",
                drive.name
            ))
        },
        fix: "Use a namespace without metadata. Reformatting one erases it.",
    },
    Rule {
        code: reason::EXT4_NOT_ORDERED,
        effect: Blocks,
        routes: DIRECT,
        check: |f| {
            (f.filesystem.is(&["ext4"]) && !f.filesystem.has_option("data=ordered")).then(|| {
                format!(
                    "The ext4 mount's options are {}. libcufile looks for a literal data=ordered, although that is \
                     the default.",
                    f.filesystem.options.join(",")
                )
            })
        },
        fix: "Add data=ordered to the mount's options in /etc/fstab and mount it again (for /, add \
              rootflags=data=ordered to the kernel's command line). It needs a journal.",
    },
    Rule {
        code: "nfs-not-rdma",
        effect: Blocks,
        routes: DIRECT,
        check: |f| {
            let rdma = f.filesystem.has_option("proto=rdma") || f.filesystem.has_option("proto=rdma6");
            (f.filesystem.is(NFS) && !rdma)
                .then(|| format!("The NFS mount's options are {}, without proto=rdma.", f.filesystem.options.join(",")))
        },
        fix: "Mount it with `-o proto=rdma,port=20049`, from a server that offers RDMA.",
    },
    Rule {
        code: "rdma-devices-missing",
        effect: Blocks,
        routes: DIRECT,
        check: |f| {
            (f.filesystem.is(USER_RDMA) && f.host.rdma_devices == Some(false))
                .then(|| "This file system needs RDMA in user space, and there is no /dev/infiniband.".into())
        },
        fix: "Load the RDMA drivers, and give a container /dev/infiniband and the capability IPC_LOCK.",
    },
    Rule {
        code: "rdma-memory-unreachable",
        effect: Blocks,
        routes: DIRECT,
        check: |f| {
            let no_dmabuf =
                f.driver.open == Some(false) || f.host.kernel.as_ref().is_some_and(|kernel| below(kernel, &[5, 12]));
            (f.filesystem.is(USER_RDMA) && !f.host.peermem_loaded && no_dmabuf).then(|| {
                "The network card cannot reach GPU memory: nvidia_peermem is not loaded, and dma-buf needs the open \
                 driver and Linux 5.12."
                    .into()
            })
        },
        fix: "Run `modprobe nvidia_peermem` on the host.",
    },
    Rule {
        code: "rdma-memlock",
        effect: Warns,
        routes: &[Nvfs],
        check: |f| {
            let kib = f.host.memlock_bytes.filter(|_| f.filesystem.is(USER_RDMA))? >> 10;
            Some(format!("RDMA registrations count against RLIMIT_MEMLOCK, which is {kib} KiB."))
        },
        fix: "Lift the limit (`ulimit -l unlimited`), or give a container the capability IPC_LOCK.",
    },
    Rule {
        code: reason::NO_NVME,
        effect: Blocks,
        routes: &[Nvme],
        check: |f| {
            (f.any_nvme == Some(false)).then(|| {
                "The machine has no NVMe controller: /sys/class/nvme lists none, and none is bound to vfio-pci.".into()
            })
        },
        fix: "The `nvme` route needs a drive of its own. On ordinary files a Volume's queues use `buffered` and \
              `odirect`.",
    },
];

fn has_direct_route(facts: &Facts) -> bool {
    [LOCAL, NFS, KERNEL_RDMA, USER_RDMA].iter().any(|kinds| facts.filesystem.is(kinds))
}

/// A few vendors ship drivers for other kinds of drive that register with nvidia-fs.
fn is_supported(facts: &Facts, drive: &Drive) -> bool {
    let driver = match drive.kind.as_str() {
        "scsi" => "scsi_mod",
        "scaleflux" => "sfxvdriver",
        "nvmesh" => "nvmeib_common",
        kind => return kind == "nvme",
    };
    nvfs::registered(facts, driver) == Some(true)
}
