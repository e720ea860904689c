//! Rules about the way between the drive and the GPU. They only warn: direct routes have worked in spite of each.

use super::Effect::{Informs, Warns};
use super::{DIRECT, Rule};
use crate::{Iommu, Relation};

pub(super) const RULES: &[Rule] = &[
    Rule {
        code: "iommu-translating",
        effect: Warns,
        routes: DIRECT,
        check: |f| {
            (f.topology.iommu == Some(Iommu::Translating) && !f.host.grace).then(|| {
                "The IOMMU translates DMA, so peer traffic goes through the CPU's root complex, and NVIDIA does not \
                 guarantee that it works."
                    .into()
            })
        },
        fix: "Measure before changing anything: the IOMMU protects memory from devices. Only if receipts then show \
              failures or low speed, ask the machine's owner about passthrough mode (iommu=pt).",
    },
    Rule {
        code: "acs-enabled",
        effect: Warns,
        routes: DIRECT,
        check: |f| {
            let bridges = f.topology.acs_bridges.as_ref().filter(|bridges| !bridges.is_empty())?;
            Some(format!(
                "ACS is on at {} (/proc/driver/nvidia-fs/bridges), which can send peer traffic up to the CPU and slow \
                 it.",
                bridges.join(", ")
            ))
        },
        fix: "Both direct routes work with ACS on, so measure first. It isolates devices from each other, and \
              clearing it on a running machine can take a drive down.",
    },
    Rule {
        code: "remote-numa-node",
        effect: Warns,
        routes: DIRECT,
        check: |f| {
            (f.topology.distance?.relation == Relation::AcrossNumaNodes)
                .then(|| "The GPU and the drive are on different NUMA nodes, so data crosses between CPUs.".into())
        },
        fix: "Pair the GPU with a drive on its own node.",
    },
    Rule {
        code: "no-shared-root-port",
        effect: Informs,
        routes: DIRECT,
        check: |f| {
            matches!(f.topology.distance?.relation, Relation::SameHostBridge | Relation::AcrossHostBridges).then(|| {
                "The GPU and the drive share no PCIe switch. Peer traffic crosses the root complex, which is slower, \
                 and libcufile's dynamic routing may stage it."
                    .into()
            })
        },
        fix: "Where the machine has PCIe switches, pair the GPU with a drive under the same one.",
    },
    Rule {
        code: "nearer-gpu",
        effect: Informs,
        routes: DIRECT,
        check: |f| {
            let nearest = f.gpus.iter().find(|gpu| gpu.probe.facts.pci_address == f.topology.nearest_gpu)?;
            let (relation, own) = (nearest.distance?.relation, f.topology.distance?.relation);
            let number = nearest.probe.facts.ordinal.map(|ordinal| format!(" (cuda:{ordinal})")).unwrap_or_default();
            let address = f.topology.nearest_gpu.as_ref().filter(|_| relation < own)?;
            Some(format!("The GPU at {address}{number} is nearer to the drive: {relation}, against {own}."))
        },
        fix: "Read this drive from that GPU, where the work allows it.",
    },
    Rule {
        code: "virtual-machine",
        effect: Warns,
        routes: DIRECT,
        check: |f| {
            (f.topology.virtual_machine == Some(true)).then(|| {
                "This is a virtual machine (/proc/cpuinfo has the hypervisor flag), so the PCIe tree seen here may not \
                 be the real one."
                    .into()
            })
        },
        fix: "A direct route needs both the GPU and the drive passed through. A vGPU needs Ada or later and the open \
              kernel module.",
    },
];
