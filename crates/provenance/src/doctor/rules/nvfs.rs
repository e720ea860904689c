//! Rules about the nvidia-fs module and the storage drivers that must register with it.

use super::Effect::{Blocks, Informs, Obscures, Warns};
use super::Rule;
use crate::Route::Nvfs;
use crate::machine::Facts;
use crate::reason;
use crate::version::{below, numbers};

/// Modules that were built in one installation are minutes apart.
const ONE_INSTALLATION_SECONDS: i64 = 3600;

pub(super) const MODULE: &[Rule] = &[
    Rule {
        code: reason::NVIDIA_FS_NOT_LOADED,
        effect: Blocks,
        routes: &[Nvfs],
        check: |f| {
            let installed =
                f.host.modules.nvidia_fs_module.as_ref().map(|path| format!(" It is installed, as {path}."));
            (f.nvidia_fs.loaded == Some(false)).then(|| {
                format!(
                    "nvidia-fs is not loaded: there is no /proc/driver/nvidia-fs/version.{}",
                    installed.unwrap_or_default()
                )
            })
        },
        fix: "On the host, install the package nvidia-fs (from CUDA 13.4 it is not part of the toolkit) and run \
              `modprobe nvidia_fs`. Look at the other blockers first: the module alone is not enough.",
    },
    Rule {
        code: "nvidia-fs-unknown",
        effect: Obscures,
        routes: &[Nvfs],
        check: |f| match f.nvidia_fs.loaded {
            None => Some("/proc/driver/nvidia-fs cannot be read.".into()),
            Some(true) if needed_drivers(f).any(|driver| registered(f, driver).is_none()) => Some(
                "/proc/driver/nvidia-fs/modules, which lists the registered storage drivers, cannot be read.".into(),
            ),
            _ => None,
        },
        fix: "Run the doctor where /proc is mounted and not masked.",
    },
    Rule {
        code: "nvidia-fs-stale",
        effect: Warns,
        routes: &[Nvfs],
        check: |f| {
            let seconds =
                f.host.modules.nvidia_fs_older_by_seconds.filter(|seconds| *seconds > ONE_INSTALLATION_SECONDS)?;
            Some(format!(
                "nvidia-fs.ko is {} hours older than nvidia.ko. Built for another driver, it can fail to load or to \
                 pin memory.",
                seconds / 3600
            ))
        },
        fix: "Rebuild it: reinstall the package nvidia-fs-dkms. dmesg shows whether its symbols disagree.",
    },
    Rule {
        code: "nvidia-fs-faulty",
        effect: Blocks,
        routes: &[Nvfs],
        check: |f| {
            (numbers(f.nvidia_fs.version.as_ref()?) == [2, 25, 6])
                .then(|| "nvidia-fs is 2.25.6, whose I/O fails with error -14.".into())
        },
        fix: "Upgrade nvidia-fs to 2.25.7 or later.",
    },
    Rule {
        code: "nvidia-fs-too-old",
        effect: Blocks,
        routes: &[Nvfs],
        check: |f| {
            let (module, library) = f.nvidia_fs.version.as_ref().zip(f.cufile.version.as_ref())?;
            (below(module, &[2, 12]) && !below(library, &[1, 16]))
                .then(|| format!("nvidia-fs is {module}, and libcufile {library} needs 2.12."))
        },
        fix: "Upgrade nvidia-fs.",
    },
    Rule {
        code: "nvidia-fs-devices-missing",
        effect: Blocks,
        routes: &[Nvfs],
        check: |f| {
            let expected = f.host.container || f.nvidia_fs.device_count > Some(0);
            (expected && f.nvidia_fs.device_nodes == Some(false))
                .then(|| "nvidia-fs is loaded, but there is no /dev/nvidia-fs0 through which to reach it.".into())
        },
        fix: "Give the container every /dev/nvidia-fs* (`--device`, or NVIDIA_GDS=enabled with the NVIDIA container \
              toolkit).",
    },
    Rule {
        code: "kernel-too-old",
        effect: Warns,
        routes: &[Nvfs],
        check: |f| {
            let kernel = f.host.kernel.as_ref()?;
            let old = below(kernel, if kernel.ends_with("-generic") { &[5, 15, 0, 67] } else { &[4, 18, 0, 477] });
            old.then(|| {
                format!(
                    "The kernel is {kernel}. Current nvidia-fs releases support 4.18.0-477 on RHEL and 5.15.0-67 on \
                     Ubuntu, and later."
                )
            })
        },
        fix: "Upgrade the kernel, or stay with the nvidia-fs release that was made for it.",
    },
    Rule {
        code: "nvidia-fs-counters-off",
        effect: Informs,
        routes: &[Nvfs],
        check: |f| {
            (f.nvidia_fs.counts_io == Some(false)).then(|| {
                "nvidia-fs counts no reads or writes while rw_stats_enabled is 0, so its zeros say nothing.".into()
            })
        },
        fix: "To have them counted, as root: `echo 1 > /sys/module/nvidia_fs/parameters/rw_stats_enabled`.",
    },
];

pub(super) const STORAGE_DRIVERS: &[Rule] = &[
    Rule {
        code: "doca-unsupported",
        effect: Blocks,
        routes: &[Nvfs],
        check: |f| {
            let release = f.host.ofed.as_ref().filter(|release| numbers(release).starts_with(&[26, 1]))?;
            needed_drivers(f)
                .any(|driver| driver == "nvme")
                .then(|| format!("OFED {release} belongs to DOCA 3.3, with which nvidia-fs does not support NVMe."))
        },
        fix: "Install another DOCA release, such as 3.2; NVIDIA's release notes say which suits the kernel.",
    },
    Rule {
        code: reason::NVME_NOT_REGISTERED,
        effect: Blocks,
        routes: &[Nvfs],
        check: |f| {
            let driver = unregistered(f).find(|driver| driver.starts_with("nvme"))?;
            let mut evidence =
                format!("The {driver} driver has not registered with nvidia-fs (/proc/driver/nvidia-fs/modules).");
            evidence += match (f.host.symbols.nvme_has_nvfs_hook, f.host.modules.nvme_module.as_deref()) {
                _ if driver != "nvme" => "",
                (Some(true), _) => {
                    " It has a hook, so this nvidia-fs may be too old for it (the v2 hook needs 2.28.2)."
                }
                (Some(false), Some(path)) if path.contains("/updates/") || path.contains("/extra/") => {
                    " A patched driver is installed but the running one has no hook, so the initramfs is stale."
                }
                (Some(false), _) => " It is a stock driver, without the hook.",
                (None, _) => "",
            };
            Some(evidence)
        },
        fix: "Install the patched NVMe driver (mlnx-nvme from DOCA or MLNX_OFED, or Ubuntu's -nvidia kernel), rebuild \
              the initramfs and reboot. P2PDMA needs no such driver.",
    },
    Rule {
        code: "storage-driver-not-registered",
        effect: Blocks,
        routes: &[Nvfs],
        check: |f| {
            let driver = unregistered(f).find(|driver| !driver.starts_with("nvme"))?;
            Some(format!("The {driver} driver has not registered with nvidia-fs (/proc/driver/nvidia-fs/modules)."))
        },
        fix: "Install the client that was built with GDS support: mlnx-nfsrdma from DOCA or MLNX_OFED for NFS, else \
              the vendor's.",
    },
    Rule {
        code: "ofed-too-old",
        effect: Warns,
        routes: &[Nvfs],
        check: |f| {
            let release = f.host.ofed.as_ref().filter(|release| below(release, &[5, 3]))?;
            Some(format!("MLNX_OFED is {release}, and its storage drivers work with nvidia-fs from 5.3."))
        },
        fix: "Upgrade to DOCA 3.2, or to a current MLNX_OFED.",
    },
];

/// The kernel drivers that carry this mount's I/O, by the names under which they register.
pub(super) fn needed_drivers(facts: &Facts) -> impl Iterator<Item = &'static str> {
    let of_filesystem = match facts.filesystem.kind.as_deref() {
        Some("nfs" | "nfs4") => Some("rpcrdma"),
        Some("lustre") => Some("lnet"),
        Some("beegfs") => Some("beegfs"),
        Some("scatefs") => Some("scatefs"),
        _ => None,
    };
    let of_drives = facts.storage.controllers().filter(|(drive, _)| drive.kind == "nvme");
    let of_drives = of_drives.filter_map(|(_, controller)| match controller.transport.as_deref() {
        None | Some("pcie") => Some("nvme"),
        Some("rdma") => Some("nvme_rdma"),
        _ => None,
    });
    of_filesystem.into_iter().chain(of_drives)
}

fn unregistered(facts: &Facts) -> impl Iterator<Item = &'static str> {
    needed_drivers(facts)
        .filter(|driver| facts.nvidia_fs.loaded == Some(true) && registered(facts, driver) == Some(false))
}

pub(super) fn registered(facts: &Facts, driver: &str) -> Option<bool> {
    let listed = facts.nvidia_fs.storage_drivers.as_ref().map(|drivers| drivers.iter().any(|name| name == driver));
    listed.or(facts.host.symbols.nvme_has_nvfs_hook.filter(|_| driver == "nvme"))
}
