use std::fs;
use std::path::Path;

use gpusluice_provenance::doctor::Examination;
use serde_json::json;

use crate::rules::CASES;
use crate::tree::*;

/// Every name, link and content under `folder`.
fn everything_in(folder: &Path) -> String {
    let describe = |entry: fs::DirEntry| {
        let (path, kind) = (entry.path(), entry.file_type().unwrap());
        let inside = match (kind.is_symlink(), kind.is_dir()) {
            (true, _) => fs::read_link(path).unwrap().display().to_string(),
            (_, true) => everything_in(&path),
            _ => fs::read_to_string(path).unwrap(),
        };
        format!("{} {inside}\n", entry.file_name().display())
    };
    fs::read_dir(folder).unwrap().flatten().map(describe).collect()
}

#[test]
fn a_capture_of_any_machine_gives_the_same_diagnosis() {
    for (code, _, change) in CASES {
        let (machine, capture) = (Tree::healthy(), Tree::empty());
        let original = Examination::new().root(change(&machine).folder()).capture(capture.folder()).run().unwrap();
        drop(machine);
        assert_eq!(capture.diagnose().to_json(), original.to_json(), "{code}");
    }
}

#[test]
fn a_capture_of_this_machine_gives_the_same_diagnosis() {
    let capture = Tree::empty();
    let live = Examination::new().path("/etc/passwd").capture(capture.folder()).run().unwrap();
    let replayed = capture.diagnose();
    assert_eq!((&replayed.routes, codes(&replayed.findings)), (&live.routes, codes(&live.findings)));
    assert_eq!(replayed.provenance().topology, live.provenance().topology);
    assert_eq!(Examination::new().path("/etc/passwd").run().unwrap().to_json(), live.to_json());
}

#[test]
fn a_capture_holds_no_host_name_serial_number_or_uuid() {
    const UUID: &str = "0f1e2d3c-4b5a-6978-8796-a5b4c3d2e1f0";
    let nfs =
        format!("1 0 0:50 /home/ann /net/vault9/{UUID} rw - nfs4 vault9.example.org:/x rw,proto=rdma,addr=192.0.2.9\n");
    let local = format!(
        "1 0 259:1 / /net/vault9/{UUID} rw - ext4 /dev/disk/by-id/nvme-S5GXNX0T rw\n2 0 0:9 / /n rw - nfs other7:/x rw\n"
    );
    for (mounts, secrets) in [(nfs, &["vault9", "example", "ann"][..]), (local, &["other7"])] {
        let (machine, capture) = (Tree::healthy(), Tree::empty());
        let path = format!("/net/vault9/{UUID}/Gpu-Node-12.bin");
        machine
            .file("/proc/sys/kernel/hostname", "gpu-node-12.cluster.test\n")
            .file("/proc/self/mountinfo", &mounts)
            .file("/proc/cmdline", &format!("root=UUID={UUID} ip=192.0.2.4 iommu=pt"))
            .file(
                "/proc/driver/nvidia-fs/stats",
                &format!("NVFS Driver(version: 2.26.6)\nGPU 0000:13:00.0 uuid:{UUID}\n"),
            )
            .file("/run/udev/data/b259:1", "E:ID_SERIAL=S5GXNX0T\nE:ID_FS_USAGE=filesystem\n")
            .nvme(&format!("/sys/devices/VMBUS:00/{UUID}/pci0001:00/0001:00:00.0"), 0, 0)
            .file("/sys/block/nvme0n1/wwid", "S5GXNX0T")
            .config("properties.rdma_dev_addr_list", json!(["192.0.2.17"]))
            .config("logging.dir", json!("/var/log/forge-7"))
            .config("denylist.mounts", json!([format!("/net/vault9/{UUID}")]))
            .probe("path", json!(path));
        let original = Examination::new().root(machine.folder()).capture(capture.folder()).run().unwrap();
        let saved = everything_in(capture.folder()).to_lowercase();
        for secret in secrets.iter().chain(&[UUID, "gpu-node", "s5gxnx0t", "192.0.2", "forge-7"]) {
            assert!(!saved.contains(secret), "{secret} in\n{saved}");
        }
        let replayed = Examination::new().root(capture.folder()).path(&path).run().unwrap();
        assert!(codes(&replayed.findings).contains(&"denylisted"));
        assert_eq!(codes(&replayed.findings), codes(&original.findings));
    }
}

#[test]
fn a_capture_hides_names_however_the_path_is_spelled() {
    for (asked, secret) in [
        ("node12-data", "node12"),
        ("/data/from node12/x", "node12"),
        ("/data/\"from node12\"", "node12"),
        ("/dev/shm/node12.bin", "node12"),
        ("/dev/mapper/node12--vg-root", "node12"),
        ("/dev/disk/by-id/nvme-Drive_S5GXNX0T", "S5GXNX0T"),
        ("/data/0f1e2d3c4b5a69788796a5b4c3d2e1f0/x", "0f1e2d3c"),
        ("/media/5E3A1C0F3A1BE2D7", "5E3A1C0F"),
    ] {
        let (machine, capture) = (Tree::healthy(), Tree::empty());
        let path = Path::new("/").join(asked).display().to_string();
        let point = path.replace(' ', "\\040");
        machine
            .file("/proc/sys/kernel/hostname", "node12\n")
            .file("/proc/self/mountinfo", &format!("1 0 259:1 / {point} rw - xfs /dev/nvme0n1p1 rw\n"))
            .config("denylist.devices", json!([path]))
            .probe("path", json!(path))
            .probe("asked", json!(asked));
        let original = Examination::new().root(machine.folder()).capture(capture.folder()).run().unwrap();
        let saved = everything_in(capture.folder());
        assert!(!saved.contains(secret), "{secret} in\n{saved}");
        let replayed = Examination::new().root(capture.folder()).path(asked).run().unwrap();
        assert_eq!(codes(&replayed.findings), codes(&original.findings), "{asked}");
    }
}

#[test]
fn a_capture_overwrites_nothing() {
    let folder = Tree::empty();
    folder.file("/notes", "mine");
    let error = Examination::new().capture(folder.folder()).run().unwrap_err();
    assert!(error.to_string().contains("is not empty"), "{error}");
    assert_eq!(everything_in(folder.folder()), "notes mine\n");
}

#[test]
fn a_root_that_cannot_answer_is_refused_with_the_cause() {
    let refusal = |examination: Examination| examination.run().unwrap_err().to_string();
    let tree = Tree::healthy();
    let of_tree = || Examination::new().root(tree.folder());
    assert!(refusal(Examination::new().root(tree.at("/nowhere"))).contains("No such file"));
    assert!(refusal(of_tree().path("/home")).contains(r#"made for "/data/model.bin""#));
    tree.manifest("format", json!(2));
    assert!(refusal(of_tree()).contains("upgrade gpusluice"));
    tree.file("/gpusluice-capture.json", r#"{"format": 1, "pro"#);
    assert!(refusal(of_tree()).contains("cannot read the capture"));
}

#[test]
fn links_stay_inside_the_root_and_cycles_and_pipes_end() {
    let (tree, outside) = (Tree::healthy(), Tree::empty());
    outside.file("/release", "9.9.9");
    tree.remove("/proc/sys/kernel/osrelease").remove("/proc/kallsyms");
    std::os::unix::fs::symlink(outside.at("/release"), tree.at("/proc/sys/kernel/osrelease")).unwrap();
    rustix::fs::mkfifoat(rustix::fs::CWD, tree.at("/proc/kallsyms"), rustix::fs::Mode::RWXU).unwrap();
    tree.raid("raid0")
        .link("/sys/devices/virtual/block/md0/slaves/md0", "/sys/block/md0")
        .link("/proc/cpuinfo", "/proc/cpuinfo");
    let provenance = tree.diagnose().provenance();
    assert_eq!((provenance.software.kernel, provenance.topology.virtual_machine), (None, None));
}
