use gpusluice_provenance::doctor::{Examination, Target};
use gpusluice_provenance::{Relation, Topology};
use serde_json::json;

use crate::tree::*;

fn distance(topology: &Topology) -> (Relation, u32, Option<u32>) {
    let distance = topology.distance.unwrap();
    (distance.relation, distance.pcie_bridges, distance.numa_distance)
}

#[test]
fn both_sysfs_layouts_of_nvme_lead_to_the_same_controller() {
    let tree = Tree::healthy();
    let plain = tree.diagnose().provenance();
    assert_eq!(plain.storage.name.as_deref(), Some("nvme0n1p1"));
    let drive = &plain.storage.drives[0];
    assert_eq!((&*drive.name, drive.model.as_deref()), ("nvme0n1", Some("Fast Drive 3")));
    assert_eq!(drive.controllers[0].pci_address.as_deref(), Some("0000:14:00.0"));

    tree.remove(&format!("{DRIVE}/nvme/nvme0/nvme0n1")).nvme_subsystem(&[&format!("{DRIVE}/nvme/nvme0")]);
    assert_eq!(tree.diagnose().provenance(), plain);
}

#[test]
fn the_distance_follows_the_pci_tree_and_the_numa_table() {
    for (drive, node, expected) in [
        (DRIVE, 0, (Relation::SameRootPort, 2, Some(10))),
        ("/sys/devices/pci0000:10/0000:10:02.0/0000:20:00.0", 0, (Relation::SameHostBridge, 4, Some(10))),
        ("/sys/devices/pci0000:40/0000:40:01.0/0000:41:00.0", -1, (Relation::AcrossHostBridges, 4, None)),
        ("/sys/devices/pci0000:80/0000:80:01.0/0000:81:00.0", 1, (Relation::AcrossNumaNodes, 4, Some(21))),
        // Behind Intel's VMD.
        (
            "/sys/devices/pci0000:10/0000:10:05.5/pci10000:00/10000:00:02.0/10000:01:00.0",
            0,
            (Relation::SameHostBridge, 5, Some(10)),
        ),
    ] {
        assert_eq!(
            distance(&Tree::healthy().nvme(drive, 0, node).diagnose().provenance().topology),
            expected,
            "{drive}"
        );
    }
}

#[test]
fn an_array_is_as_far_as_its_farthest_drive() {
    let provenance = Tree::healthy()
        .raid("raid0")
        .nvme("/sys/devices/pci0000:80/0000:80:01.0/0000:81:00.0", 1, 1)
        .diagnose()
        .provenance();
    assert_eq!((provenance.storage.layers, provenance.storage.drives.len()), (vec!["raid0".to_owned()], 2));
    assert_eq!(distance(&provenance.topology).0, Relation::AcrossNumaNodes);
}

#[test]
fn the_nearest_gpu_is_the_same_whichever_is_in_use() {
    let tree = Tree::healthy();
    let gpus = json!([{"kind": "cuda", "ordinal": 0, "pci_address": "00000000:8A:00.0"}, {"kind": "cuda", "ordinal": 1, "pci_address": "0000:13:00.0"}]);
    tree.pci("/sys/devices/pci0000:80/0000:80:01.0/0000:8a:00.0", 1).probe("cuda.gpus", gpus);
    let on = |ordinal| Examination::new().root(tree.folder()).target(Target::Cuda(ordinal)).run();
    for (ordinal, relation) in [(0, Relation::AcrossNumaNodes), (1, Relation::SameRootPort)] {
        let topology = on(ordinal).unwrap().provenance().topology;
        assert_eq!((distance(&topology).0, topology.nearest_gpu.as_deref()), (relation, Some("0000:13:00.0")));
    }
    assert_eq!(on(2).unwrap_err().to_string(), "there is no cuda:2; the GPUs are numbered from 0 to 1");
}
