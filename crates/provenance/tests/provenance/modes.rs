use gpusluice_provenance::Route;
use gpusluice_provenance::doctor::Examination;
use serde_json::json;

use crate::tree::*;

const GROUP: &str = "/sys/kernel/iommu_groups/7";
const ADMIN: &str = "CapEff:\t0000000000200000\n";

/// A free drive in an IOMMU group of its own, and a broker that has greeted a process with CAP_SYS_ADMIN.
fn ready() -> Tree {
    let tree = Tree::healthy();
    tree.probe("path", json!("nvme://"))
        .probe("grant", json!({}))
        .file("/proc/self/status", ADMIN)
        .file("/proc/self/mounts", "/dev/sda1 / btrfs rw 0 0\n/dev/nvme0n11 /other xfs rw 0 0\n")
        .file("/sys/bus/pci/drivers/vfio-pci/bind", "")
        .file(&format!("{DRIVE}/class"), "0x010802\n")
        .link(&format!("{GROUP}/devices/0000:14:00.0"), DRIVE)
        .link(&format!("{DRIVE}/iommu_group"), GROUP)
        .pci(SWITCH, 0)
        .file(&format!("{SWITCH}/class"), "0x060400\n")
        .link(&format!("{GROUP}/devices/0000:11:00.0"), SWITCH);
    tree
}

fn granted(tree: &Tree, exclusive: bool, peer: bool) -> &Tree {
    tree.probe(
        "grant.granted",
        json!({"route": "nvme", "exclusive": exclusive, "peer": peer, "drives": ["0000:14:00.0"]}),
    )
}

fn verdicts(diagnosis: &gpusluice_provenance::doctor::Diagnosis) -> String {
    let letter = |mode| if diagnosis.modes[mode].possible.unwrap() { 'y' } else { 'n' };
    ["relay", "exclusive", "peer"].into_iter().map(letter).collect()
}

/// With the verdicts on relay, exclusive and peer.
#[rustfmt::skip]
const CASES: &[crate::rules::Case] = &[
    ("no-nvme", "nnn", |t| t.file(&format!("{DRIVE}/class"), "0x010601\n")),
    ("no-iommu", "nnn", |t| t.remove(&format!("{DRIVE}/iommu_group"))),
    ("no-iommu", "nnn", |t| t.file(&format!("{GROUP}/name"), "vfio-noiommu\n")),
    ("iommu-group-shared", "nnn", |t| t.link(&format!("{GROUP}/devices/0000:13:00.0"), GPU)),
    ("drive-in-use", "nnn", |t| t.file("/proc/self/mounts", "/dev/nvme0n1p1 /data ext4 rw 0 0\n")),
    ("drive-in-use", "nnn", |t| t.file("/proc/swaps", "Filename Type\n/dev/nvme0n1\tpartition\n")),
    ("drive-in-use", "nnn", |t| t.file(&format!("{DISK}/nvme0n1p1/holders/md0"), "")),
    ("vfio-not-loaded", "nnn", |t| t.remove("/sys/bus/pci/drivers/vfio-pci")),
    ("no-broker", "nnn", |t| t.probe("grant.no_broker", json!("no broker is listening"))),
    ("not-granted", "nnn", |t| t.probe("grant.refusal", json!("user 7 has no grant"))),
    ("grant-is-relayed", "ynn", |t| granted(t, false, false)),
    ("grant-is-exclusive", "nyy", |t| granted(t, true, true)),
    ("peer-not-mappable", "yyn", |t| t.probe("grant.peer_refusal", json!("its driver will not map it"))),
    ("doorbell-not-mapped", "yyy", |t| t.remove("/proc/self/status")),
];

#[test]
fn each_thing_that_a_mode_lacks_is_named_and_a_capture_says_the_same() {
    assert_eq!(codes(&ready().diagnose().findings), [""; 0]);
    for (code, expected, change) in CASES {
        let (tree, copy) = (ready(), Tree::empty());
        let diagnosis = Examination::new().root(change(&tree).folder()).capture(copy.folder()).run().unwrap();
        assert_eq!((codes(&diagnosis.findings), &*verdicts(&diagnosis)), (vec![*code], *expected), "{diagnosis}");
        assert_eq!(diagnosis.routes[&Route::Nvme].possible, Some(*expected != "nnn"));
        assert_eq!(diagnosis.routes[&Route::NvmePeer], diagnosis.modes["peer"]);
        assert_eq!(copy.diagnose().to_string(), diagnosis.to_string());
    }
    let diagnosis = granted(&ready(), true, false).diagnose();
    assert_eq!(("peer-not-granted", "nyn"), (diagnosis.modes["peer"].reason.unwrap(), &*verdicts(&diagnosis)));
}

#[test]
fn one_free_drive_is_enough_and_the_driver_s_key_stands_in_for_the_capability() {
    let (tree, mounted) = (ready(), format!("{SWITCH}/0000:12:02.0/0000:15:00.0"));
    tree.nvme(&mounted, 1, 0)
        .file(&format!("{mounted}/class"), "0x010802\n")
        .file("/proc/self/mounts", "/dev/nvme1n1p1 / ext4 rw 0 0\n")
        .remove("/proc/self/status")
        .file("/proc/driver/nvidia/params", "RegistryDwords: \"PeerMappingOverride=1;\"\n");
    assert_eq!(codes(&tree.diagnose().findings), [""; 0]);
}
