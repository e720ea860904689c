//! The conditions of the route that needs no nvidia-fs: the kernel's own PCI peer-to-peer DMA.

use super::Effect::{Blocks, Informs, Obscures};
use super::Rule;
use super::storage::LOCAL;
use crate::Route::P2pdma;
use crate::machine::Facts;
use crate::version::below;

const LISTED_GPUS: &[&str] =
    &["A100", "A40", "L4", "L40S", "H100", "H200", "B100", "B200", "B300", "GH200", "GB200", "GB300"];

pub(super) const RULES: &[Rule] = &[
    Rule {
        code: "p2pdma-gpu-too-old",
        effect: Blocks,
        routes: &[P2pdma],
        check: |f| {
            let capability = f.device.compute_capability.as_ref().filter(|capability| below(capability, &[8]))?;
            Some(format!("The GPU has compute capability {capability}, and P2PDMA needs Ampere (8.0) or later."))
        },
        fix: "Use the nvfs route on this GPU.",
    },
    Rule {
        code: "p2pdma-driver-too-old",
        effect: Blocks,
        routes: &[P2pdma],
        check: |f| {
            let version = f.driver.version.as_ref().filter(|version| below(version, &[565]))?;
            Some(format!("The NVIDIA driver is {version}, and P2PDMA needs 565."))
        },
        fix: "Upgrade to the open kernel module, 565 or later.",
    },
    // Before the kernel's rules, whose evidence is read for a receipt only once P2PDMA is enabled.
    Rule {
        code: "p2pdma-not-enabled",
        effect: Blocks,
        routes: &[P2pdma],
        check: |f| {
            let global = (!f.cufile.p2pdma_enabled()).then(|| "properties.use_pci_p2pdma".to_owned());
            // Releases before 1.16 have only the global key.
            let required = f.cufile.version.as_ref().is_none_or(|version| !below(version, &[1, 16]));
            let own = own_key(f).filter(|key| !f.cufile.settings.switch(key).unwrap_or(!required));
            let keys = global.into_iter().chain(own).collect::<Vec<_>>();
            (!keys.is_empty())
                .then(|| format!("P2PDMA is off: {} does not turn on {}.", f.cufile.config_name(), keys.join(" or ")))
        },
        fix: "Set both properties.use_pci_p2pdma and the key of the same name for the storage (block.nvme, \
              block.nvmeof, block.raid or fs.NAME) to true.",
    },
    Rule {
        code: "p2pdma-cufile-too-old",
        effect: Blocks,
        routes: &[P2pdma],
        check: |f| {
            let version = f.cufile.version.as_ref().filter(|version| below(version, &[1, 13]))?;
            Some(format!("libcufile is {version}, and P2PDMA needs 1.13 (CUDA 12.8)."))
        },
        fix: "Upgrade libcufile.",
    },
    Rule {
        code: "p2pdma-kernel",
        effect: Blocks,
        routes: &[P2pdma],
        check: |f| {
            // RHEL's kernels have much that is newer than their number, so their symbols decide.
            let backported = |kernel: &str| kernel.contains(".el") && f.host.symbols.kernel_has_p2pdma == Some(true);
            let old = f.host.kernel.as_ref().filter(|kernel| below(kernel, &[6, 2]) && !backported(kernel));
            old.map(|kernel| format!("The kernel is {kernel}, and P2PDMA needs 6.2.")).or_else(|| {
                (f.host.symbols.kernel_has_p2pdma == Some(false))
                    .then(|| "The kernel is built without P2PDMA: /proc/kallsyms has no p2pdma_pgmap_ops.".into())
            })
        },
        fix: "Boot Linux 6.2 or later with CONFIG_PCI_P2PDMA=y.",
    },
    Rule {
        code: "p2pdma-driver-keys",
        effect: Blocks,
        routes: &[P2pdma],
        check: |f| {
            let set = f.driver.registry.as_ref().filter(|_| f.on_x86())?;
            let before_hopper = f.device.compute_capability.as_ref().is_some_and(|capability| below(capability, &[9]));
            let needed = ["RMForceStaticBar1=1", "RmForceDisableIomapWC=1"]
                .into_iter()
                .chain(before_hopper.then_some("ForceP2P=0"));
            let missing: Vec<_> =
                needed.filter(|key| !set.iter().any(|given| given.eq_ignore_ascii_case(key))).collect();
            (!missing.is_empty())
                .then(|| format!("RegistryDwords in /proc/driver/nvidia/params lacks {}.", missing.join(" and ")))
        },
        fix: "In /etc/modprobe.d, set `options nvidia \
              NVreg_RegistryDwords=\"RMForceStaticBar1=1;RmForceDisableIomapWC=1;\"` (before Hopper, with ForceP2P=0 \
              too), rebuild the initramfs and reboot.",
    },
    Rule {
        code: "nvme-multipath",
        effect: Blocks,
        routes: &[P2pdma],
        check: |f| {
            let on_nvme = f.storage.drives.iter().any(|drive| drive.kind == "nvme");
            (f.on_x86() && on_nvme && f.host.nvme_multipath == Some(true)).then(|| {
                "NVMe multipath is on (/sys/module/nvme_core/parameters/multipath), and P2PDMA does not pass through \
                 it."
                .into()
            })
        },
        fix: "Unless a drive here relies on several paths, set `options nvme_core multipath=N` in /etc/modprobe.d, \
              rebuild the initramfs and reboot.",
    },
    Rule {
        code: "p2pdma-gpu-unlisted",
        effect: Obscures,
        routes: &[P2pdma],
        check: |f| {
            let name = f
                .device
                .name
                .as_ref()
                .filter(|name| !name.split([' ', '-']).any(|word| LISTED_GPUS.contains(&word)))?;
            Some(format!("NVIDIA does not list the {name} among the GPUs that support P2PDMA."))
        },
        fix: "A receipt from `gpusluice read --route cufile` shows whether it works.",
    },
    Rule {
        code: "p2pdma-storage-unlisted",
        effect: Obscures,
        routes: &[P2pdma],
        check: |f| {
            let key = own_key(f).filter(|key| {
                key != "block.nvme.use_pci_p2pdma"
                    && f.cufile.p2pdma_enabled()
                    && f.cufile.settings.switch(key) == Some(true)
            })?;
            Some(format!("{key} is true, but NVIDIA's documents agree on P2PDMA only for a single local NVMe drive."))
        },
        fix: "A receipt from `gpusluice read --route cufile` shows whether it works.",
    },
    Rule {
        code: "p2pdma-unknown",
        effect: Obscures,
        routes: &[P2pdma],
        check: |f| {
            let unseen = [
                (f.host.symbols.kernel_has_p2pdma.is_none(), "/proc/kallsyms"),
                (f.on_x86() && f.driver.registry.is_none(), "/proc/driver/nvidia/params"),
            ];
            let (_, file) = unseen.into_iter().find(|(unseen, _)| *unseen && f.cufile.p2pdma_enabled())?;
            Some(format!("{file}, which shows one of P2PDMA's conditions, cannot be read."))
        },
        fix: "Run the doctor where /proc is mounted and not masked.",
    },
    Rule {
        code: "grace-c2c",
        effect: Informs,
        routes: &[P2pdma],
        check: |f| {
            f.host.grace.then(|| {
                "On a Grace CPU the P2PDMA keys select the chip-to-chip link, which gdscheck calls c2c.".into()
            })
        },
        fix: "Leave the IOMMU on and translating, as NVIDIA advises for Grace.",
    },
];

/// The key of cufile.json that turns P2PDMA on for this kind of storage.
fn own_key(facts: &Facts) -> Option<String> {
    let section = match facts.filesystem.kind.as_deref()? {
        _ if facts.storage.raid().next().is_some() => "block.raid".into(),
        _ if facts.storage.controllers().any(|(_, controller)| controller.transport.as_deref() == Some("rdma")) => {
            "block.nvmeof".into()
        }
        kind if LOCAL.contains(&kind) => "block.nvme".into(),
        "nfs" | "nfs4" => "fs.nfs".into(),
        "wekafs" => "fs.weka".into(),
        kind @ ("lustre" | "beegfs" | "scatefs" | "gpfs") => format!("fs.{kind}"),
        _ => return None,
    };
    Some(section + ".use_pci_p2pdma")
}
