//! A made-up machine in a folder, healthy until a test changes it.

use std::fs;
use std::path::{Path, PathBuf};

use gpusluice_provenance::doctor::{Diagnosis, Examination};
use serde_json::{Value, json};

pub const SWITCH: &str = "/sys/devices/pci0000:10/0000:10:01.0/0000:11:00.0";
pub const GPU: &str = "/sys/devices/pci0000:10/0000:10:01.0/0000:11:00.0/0000:12:00.0/0000:13:00.0";
pub const DRIVE: &str = "/sys/devices/pci0000:10/0000:10:01.0/0000:11:00.0/0000:12:01.0/0000:14:00.0";
pub const DISK: &str = "/sys/block/nvme0n1";
pub const MODULES: &str = "/lib/modules/6.8.0-60-generic";
pub const PROPRIETARY: &str =
    "NVRM version: NVIDIA UNIX x86_64 Kernel Module  570.86.15  Thu Jan 23 23:23:10 UTC 2025\n";
const MANIFEST: &str = "/gpusluice-capture.json";

pub struct Tree(tempfile::TempDir);

impl Tree {
    pub fn empty() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    /// An H100 and an NVMe drive under one PCIe switch, with every condition of both direct routes met.
    pub fn healthy() -> Self {
        let tree = Self::empty();
        let gpu = json!({"kind": "cuda", "ordinal": 0, "name": "NVIDIA H100 PCIe", "pci_address": "0000:13:00.0",
            "compute_capability": "9.0", "cuda_driver_version": "13.0", "registers_read_only": true});
        let probes = json!({"path": "/data/model.bin", "architecture": "x86_64", "io_uring": "works", "host_ipc": true,
            "file": {"open": "works", "map": "works", "direct": "works", "direct_alignment": 512}, "cuda": {"gpus": [gpu]}});
        let config = json!({"properties": {"allow_compat_mode": true, "use_pci_p2pdma": true}, "block": {"nvme": {"use_pci_p2pdma": true}}});
        tree.file(MANIFEST, &json!({"format": 1, "probes": probes}).to_string())
            .file("/etc/cufile.json", &config.to_string())
            .mount("ext4", "/dev/nvme0n1p1", "259:1", "data=ordered")
            .file("/proc/sys/kernel/osrelease", "6.8.0-60-generic\n")
            .file("/proc/cpuinfo", "processor\t: 0\nflags\t\t: fpu vme sse2\n")
            .file("/proc/cmdline", "root=/dev/sda1 quiet\n")
            .file("/proc/kallsyms", "0 T _text\n0 d p2pdma_pgmap_ops\n0 t nvme_v1_register_nvfs_dma_ops\t[nvme]\n")
            .file("/proc/self/limits", "Max locked memory         unlimited            unlimited            bytes\n")
            .driver("580.65.06")
            .file(
                "/proc/driver/nvidia/params",
                "ResmanDebugLevel: 0\nRegistryDwords: \"RMForceStaticBar1=1;RmForceDisableIomapWC=1;\"\n",
            )
            .file("/proc/driver/nvidia/gpus/0000:13:00.0/information", "Model: \t\t NVIDIA H100 PCIe\n")
            .file("/proc/driver/nvidia-fs/version", "version: 2.26\n")
            .file("/proc/driver/nvidia-fs/stats", "NVFS statistics(ver: 4.0)\nNVFS Driver(version: 2.26.6)\n")
            .file("/proc/driver/nvidia-fs/modules", "nvme: 1.0\nwekafsio: 0\n")
            .file("/proc/driver/nvidia-fs/devcount", "16\n")
            .file("/proc/driver/nvidia-fs/bridges", "")
            .file("/dev/nvidia-fs0", "")
            .file("/sys/module/nvidia_fs/parameters/rw_stats_enabled", "1\n")
            .file("/sys/module/nvme_core/parameters/multipath", "N\n")
            .file("/sys/devices/system/node/node0/distance", "10 21\n")
            .file("/sys/devices/system/node/node1/distance", "21 10\n")
            .libcufile("1.16.1")
            .pci(GPU, 0)
            .file(&format!("{GPU}/resource"), "0xc0000000 0xc0ffffff 0x40200\n0x2000000000 0x3fffffffff 0x14220c\n")
            .nvme(DRIVE, 0, 0);
        tree
    }

    pub fn folder(&self) -> &Path {
        self.0.path()
    }

    pub fn diagnose(&self) -> Diagnosis {
        Examination::new().root(self.folder()).run().unwrap()
    }

    pub fn at(&self, path: &str) -> PathBuf {
        let path = self.folder().join(&path[1..]);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        path
    }

    pub fn file(&self, path: &str, text: &str) -> &Self {
        fs::write(self.at(path), text).unwrap();
        self
    }

    /// A relative link, as in sysfs.
    pub fn link(&self, path: &str, target: &str) -> &Self {
        let _ = fs::remove_file(self.at(path));
        std::os::unix::fs::symlink("../".repeat(path.matches('/').count() - 1) + &target[1..], self.at(path)).unwrap();
        self
    }

    pub fn remove(&self, path: &str) -> &Self {
        fs::remove_file(self.at(path)).or_else(|_| fs::remove_dir_all(self.at(path))).unwrap();
        self
    }

    fn edit(&self, path: &str, key: &str, value: Value) -> &Self {
        let mut json: Value = fs::read_to_string(self.at(path)).unwrap().parse().unwrap();
        *key.split('.').fold(&mut json, |json, name| match name.parse::<usize>() {
            Ok(index) => &mut json[index],
            Err(_) => &mut json[name],
        }) = value;
        self.file(path, &json.to_string())
    }

    pub fn manifest(&self, key: &str, value: Value) -> &Self {
        self.edit(MANIFEST, key, value)
    }

    pub fn probe(&self, key: &str, value: Value) -> &Self {
        self.manifest(&format!("probes.{key}"), value)
    }

    pub fn gpu(&self, key: &str, value: Value) -> &Self {
        self.probe(&format!("cuda.gpus.0.{key}"), value)
    }

    pub fn config(&self, key: &str, value: Value) -> &Self {
        self.edit("/etc/cufile.json", key, value)
    }

    /// Mounts /data, beside a root file system and a mount whose name only begins alike.
    pub fn mount(&self, kind: &str, source: &str, number: &str, options: &str) -> &Self {
        let others = "21 1 8:1 / / rw - btrfs /dev/sda1 rw\n22 21 0:40 / /data/mod rw - tmpfs tmpfs rw\n";
        self.file(
            "/proc/self/mountinfo",
            &format!("{others}23 21 {number} / /data rw,relatime shared:7 - {kind} {source} rw,{options}\n"),
        )
        .file(&format!("/run/udev/data/b{number}"), "I:1\nE:ID_FS_USAGE=filesystem\n")
    }

    pub fn driver(&self, version: &str) -> &Self {
        let banner = format!(
            "NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  {version}  Release Build  (me@forge-7)\n"
        );
        self.file("/proc/driver/nvidia/version", &banner)
    }

    pub fn nvidia_fs(&self, version: &str) -> &Self {
        self.file("/sys/module/nvidia_fs/version", version)
    }

    pub fn libcufile(&self, version: &str) -> &Self {
        let library = format!("/usr/local/cuda/lib64/libcufile.so.{version}");
        self.file(&library, "").link("/usr/local/cuda/lib64/libcufile.so.0", &library)
    }

    pub fn pci(&self, folder: &str, node: i32) -> &Self {
        let address = folder.rsplit('/').next().unwrap();
        self.file(&format!("{folder}/numa_node"), &format!("{node}\n"))
            .link(&format!("/sys/bus/pci/devices/{address}"), folder)
    }

    pub fn block_device(&self, folder: &str, number: &str) -> &Self {
        let name = folder.rsplit('/').next().unwrap();
        self.file(&format!("{folder}/queue/logical_block_size"), "512\n")
            .link(&format!("/sys/block/{name}"), folder)
            .link(&format!("/sys/dev/block/{number}"), folder)
    }

    fn namespace(&self, parent: &str, n: u32) -> &Self {
        let (disk, partition) = (format!("{parent}/nvme{n}n1"), format!("{parent}/nvme{n}n1/nvme{n}n1p1"));
        self.block_device(&disk, &format!("259:{}", 2 * n))
            .file(&format!("{disk}/integrity/device_is_integrity_capable"), "0\n")
            .file(&format!("{partition}/partition"), "1\n")
            .link(&format!("/sys/dev/block/259:{}", 2 * n + 1), &partition)
    }

    pub fn controller(&self, folder: &str, transport: &str) -> &Self {
        self.file(&format!("{folder}/transport"), transport).file(&format!("{folder}/model"), "Fast Drive 3  \n")
    }

    /// The layout without native multipath: the disk hangs from its controller.
    pub fn nvme(&self, pci: &str, n: u32, node: i32) -> &Self {
        let controller = format!("{pci}/nvme/nvme{n}");
        self.pci(pci, node).controller(&controller, "pcie\n").namespace(&controller, n)
    }

    /// The layout with native multipath: the disk hangs from a subsystem, which links to its controllers.
    pub fn nvme_subsystem(&self, controllers: &[&str]) -> &Self {
        let subsystem = "/sys/devices/virtual/nvme-subsystem/nvme-subsys0";
        for folder in controllers {
            self.link(&format!("{subsystem}/{}", folder.rsplit('/').next().unwrap()), folder);
        }
        self.namespace(subsystem, 0)
    }

    pub fn fabrics(&self, transport: &str) -> &Self {
        let controller = "/sys/devices/virtual/nvme-fabrics/ctl/nvme0";
        self.controller(controller, transport).nvme_subsystem(&[controller])
    }

    /// Puts /data on a virtual device over nvme0n1p1 and a second drive under the same switch.
    pub fn stacked(&self, name: &str) -> &Self {
        let folder = format!("/sys/devices/virtual/block/{name}");
        self.nvme(&format!("{SWITCH}/0000:12:02.0/0000:15:00.0"), 1, 0)
            .block_device(&folder, "9:0")
            .link(&format!("{folder}/slaves/nvme0n1p1"), "/sys/dev/block/259:1")
            .link(&format!("{folder}/slaves/nvme1n1"), "/sys/block/nvme1n1")
            .mount("xfs", &format!("/dev/{name}"), "9:0", "noquota")
    }

    pub fn raid(&self, level: &str) -> &Self {
        self.stacked("md0").file("/sys/block/md0/md/level", level).config("block.raid.use_pci_p2pdma", json!(true))
    }

    pub fn virtio(&self) -> &Self {
        self.block_device("/sys/devices/pci0000:00/0000:00:02.0/virtio1/block/vda", "254:0").mount(
            "ext4",
            "/dev/vda",
            "254:0",
            "data=ordered",
        )
    }

    /// Weka, with all that its RDMA needs.
    pub fn weka(&self) -> &Self {
        self.mount("wekafs", "default", "0:60", "readcache")
            .file("/dev/infiniband/uverbs0", "")
            .file("/sys/class/nvme/nvme0", "")
            .config("properties.rdma_dev_addr_list", json!(["192.0.2.17"]))
            .config("fs.weka.rdma_write_support", json!(true))
    }
}

pub fn codes(findings: &[gpusluice_provenance::Finding]) -> Vec<&'static str> {
    findings.iter().map(|finding| finding.code).collect()
}
