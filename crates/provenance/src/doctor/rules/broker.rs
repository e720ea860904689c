//! Rules about the broker's modes, for a grant or for `nvme://` alone.

use super::Effect::{Blocks, Warns};
use super::{Effect, Rule};
use crate::Route::{self, Nvme, NvmePeer};
use crate::machine::Facts;
use crate::machine::vfio::{Brokerage, Function, Granted};
use crate::{Finding, reason};

pub(crate) const RELAY: &str = "relay";
pub(crate) const EXCLUSIVE: &str = "exclusive";
pub(crate) const PEER: &str = "peer";
pub(crate) const MODES: &[&str] = &[RELAY, EXCLUSIVE, PEER];
const BOTH: &[Route] = &[Nvme, NvmePeer];

/// Each with the modes that it bears on.
pub(super) const RULES: &[(&[&str], Rule)] = &[
    (
        MODES,
        Rule {
            code: reason::NO_NVME,
            effect: Blocks,
            routes: BOTH,
            check: |f| candidates(f)?.is_empty().then(|| "There is no NVMe controller on the PCI bus.".into()),
            fix: "The broker needs a local drive of its own. Without one it can still grant files, in relay mode.",
        },
    ),
    (
        MODES,
        Rule {
            code: "no-iommu",
            effect: Blocks,
            routes: BOTH,
            check: |f| none_is_left(f, 0, |drive| format!("{} has no IOMMU", drive.address)),
            fix: "Enable VT-d or AMD-Vi in the firmware, and boot with intel_iommu=on. A virtual machine needs a virtual \
              IOMMU.",
        },
    ),
    (
        MODES,
        Rule {
            code: "iommu-group-shared",
            effect: Blocks,
            routes: BOTH,
            check: |f| {
                none_is_left(f, 1, |drive| {
                    format!("{} shares its IOMMU group with {}", drive.address, drive.shares_group_with.join(", "))
                })
            },
            fix: "Enable ACS on the bridge above the drive, or move it to another slot.",
        },
    ),
    (
        MODES,
        Rule {
            code: "drive-in-use",
            effect: Blocks,
            routes: BOTH,
            check: |f| {
                none_is_left(f, 2, |drive| format!("{} is in use as {}", drive.address, drive.in_use.join(", ")))
            },
            fix: "The broker takes whole controllers. Give it one that is not mounted, swapped to or part of an array.",
        },
    ),
    (
        MODES,
        Rule {
            code: "vfio-not-loaded",
            effect: Blocks,
            routes: BOTH,
            check: |f| {
                (!candidates(f)?.is_empty() && f.broker.as_ref()?.vfio_loaded == Some(false))
                    .then(|| "The driver vfio-pci is not loaded.".into())
            },
            fix: "Run `modprobe -a vfio-pci vfio_iommu_type1` as root.",
        },
    ),
    (
        MODES,
        Rule {
            code: "no-broker",
            effect: Blocks,
            routes: BOTH,
            check: |f| f.broker.as_ref()?.probe.no_broker.as_deref().map(sentence),
            fix: "Write a file of grants, and run `gpusluice broker --config FILE` as root.",
        },
    ),
    (
        MODES,
        Rule {
            code: reason::NOT_GRANTED,
            effect: Blocks,
            routes: BOTH,
            check: |f| Some(format!("The broker refuses: {}.", f.broker.as_ref()?.probe.refusal.as_ref()?)),
            fix: "Ask the machine's owner for a grant to this user, or to one of its groups.",
        },
    ),
    (
        &[EXCLUSIVE, PEER],
        Rule {
            code: "grant-is-relayed",
            effect: Blocks,
            routes: &[NvmePeer],
            check: |f| (!granted(f)?.exclusive).then(|| "The grant is in relay mode.".into()),
            fix: "Nothing, unless no host thread may take part. Then grant a whole controller with `mode = \"exclusive\"`.",
        },
    ),
    (
        &[RELAY],
        Rule {
            code: "grant-is-exclusive",
            effect: Blocks,
            routes: &[],
            check: |f| {
                granted(f)?.exclusive.then(|| "The grant is in exclusive mode, for one client at a time.".into())
            },
            fix: "Nothing, unless several clients are to share the drive. Then use `mode = \"relay\"`.",
        },
    ),
    (
        &[PEER],
        Rule {
            code: "peer-not-granted",
            effect: Blocks,
            routes: &[NvmePeer],
            check: |f| {
                granted(f)
                    .filter(|it| it.exclusive && !it.peer)
                    .map(|_| "The grant does not allow peer placement.".into())
            },
            fix: "Add `peer = true` to the grant.",
        },
    ),
    (
        &[PEER],
        Rule {
            code: reason::PEER_NOT_MAPPABLE,
            effect: Blocks,
            routes: &[NvmePeer],
            check: |f| f.broker.as_ref()?.probe.peer_refusal.as_deref().map(sentence),
            fix: "The memory must be offered as a descriptor that the CPU can map. Without that the drive fills pinned \
              host memory, by the route `nvme`.",
        },
    ),
    (
        &[EXCLUSIVE, PEER],
        Rule {
            code: reason::DOORBELL_NOT_MAPPED,
            effect: Warns,
            routes: BOTH,
            check: |f| {
                let overridden =
                    f.driver.registry.iter().flatten().any(|key| key.eq_ignore_ascii_case("PeerMappingOverride=1"));
                let matters = f.device.kind == "cuda" && granted(f).is_none_or(|grant| grant.exclusive);
                (matters && !f.broker.as_ref()?.sys_admin && !overridden).then(|| {
                "This process may not map a drive's doorbells for the GPU, so in exclusive mode a host thread rings \
                 them, and the control is `gpu-via-host`."
                    .into()
            })
            },
            fix: "Give the process CAP_SYS_ADMIN, or load the NVIDIA driver with the key PeerMappingOverride=1. Either \
              lets it map any device's memory.",
        },
    ),
];

/// The rules that the facts trip, each with its modes.
pub(crate) fn apply(facts: &Facts) -> impl Iterator<Item = (&'static [&'static str], Effect, Finding)> {
    RULES.iter().filter_map(|(modes, rule)| Some((*modes, rule.effect, rule.finding((rule.check)(facts)?))))
}

pub(crate) fn granted(facts: &Facts) -> Option<&Granted> {
    facts.broker.as_ref()?.probe.granted.as_ref()
}

/// The drives that a broker might be given. They do not matter once it has described the grant.
fn candidates(facts: &Facts) -> Option<&[Function]> {
    let Brokerage { probe, functions, .. } = facts.broker.as_ref()?;
    functions.as_deref().filter(|_| probe.granted.is_none())
}

/// Describes the drives that fail at `hurdle`, if no drive clears all three.
fn none_is_left(facts: &Facts, hurdle: usize, describe: fn(&Function) -> String) -> Option<String> {
    let faults = |drive: &Function| [!drive.has_iommu, !drive.shares_group_with.is_empty(), !drive.in_use.is_empty()];
    let drives = candidates(facts).filter(|drives| drives.iter().all(|drive| faults(drive).contains(&true)))?;
    let failed: Vec<_> = drives.iter().filter(|drive| faults(drive)[hurdle]).map(describe).collect();
    (!failed.is_empty()).then(|| format!("No drive can be taken: {}.", failed.join("; ")))
}

fn sentence(text: &str) -> String {
    let mut letters = text.chars();
    letters.next().into_iter().flat_map(char::to_uppercase).chain(letters).chain(['.']).collect()
}
