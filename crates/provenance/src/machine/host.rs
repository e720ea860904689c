//! The kernel, its modules, and the container and limits of this process.

use serde::Serialize;

use super::mount::Filesystem;
use super::root::{Root, split_name};

const GRACE_SOC: &str = "jep106:036b:0241";
const CAP_IPC_LOCK: u32 = 14;
/// The first is a data symbol, which not every kernel lists.
const P2PDMA_SYMBOLS: [&str; 2] = ["p2pdma_pgmap_ops", "pci_p2pdma_add_resource"];
const NVME_HOOKS: [&str; 2] = ["nvme_v1_register_nvfs_dma_ops", "nvme_v2_register_nvfs_dma_ops"];

#[derive(Debug, Clone, Default, Serialize)]
pub(crate) struct Host {
    pub(crate) kernel: Option<String>,
    pub(crate) grace: bool,
    pub(crate) container: bool,
    pub(crate) udev: Option<Udev>,
    pub(crate) nvme_multipath: Option<bool>,
    /// The release of MLNX_OFED, or of the OFED inside DOCA.
    pub(crate) ofed: Option<String>,
    pub(crate) peermem_loaded: bool,
    pub(crate) rdma_devices: Option<bool>,
    /// RLIMIT_MEMLOCK; `None` where nothing limits this process, or where that is not known.
    pub(crate) memlock_bytes: Option<u64>,
    #[serde(flatten)]
    pub(crate) symbols: Symbols,
    #[serde(flatten)]
    pub(crate) modules: Modules,
}

/// What udev's database knows of the mounted device.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Udev {
    Absent,
    NoEntry,
    NoFilesystem,
    Present,
}

impl Host {
    /// Leaves `symbols` and `modules` unknown: they take milliseconds.
    pub(crate) fn read(root: &Root, filesystem: &Filesystem) -> Self {
        let exists = |path: &&str| root.exists(path) == Some(true);
        let banner = |text: &str| text.split_whitespace().take(3).collect::<Vec<_>>().join(" ");
        let in_banner = || Some(root.excerpt("/proc/version", banner).ok()?.split(' ').nth(2)?.to_owned());
        let peermem = || {
            root.lines("/proc/modules", |line| line.starts_with("nvidia_peermem ")).is_ok_and(|line| !line.is_empty())
        };
        Self {
            kernel: root.value("/proc/sys/kernel/osrelease").or_else(in_banner),
            grace: root.value("/sys/devices/soc0/soc_id").is_some_and(|id| id == GRACE_SOC),
            container: [
                "/.dockerenv",
                "/run/.containerenv",
                "/run/systemd/container",
                "/.singularity.d",
                "/run/secrets/kubernetes.io",
            ]
            .iter()
            .any(exists),
            udev: udev(root, filesystem),
            nvme_multipath: root.switch("/sys/module/nvme_core/parameters/multipath"),
            ofed: ofed(root),
            peermem_loaded: exists(&"/sys/module/nvidia_peermem") || peermem(),
            rdma_devices: root.exists("/dev/infiniband"),
            memlock_bytes: memlock(root),
            symbols: Symbols::default(),
            modules: Modules::default(),
        }
    }
}

fn udev(root: &Root, filesystem: &Filesystem) -> Option<Udev> {
    if !root.exists("/run/udev")? {
        return Some(Udev::Absent);
    }
    // Major 0 is a file system with no block device, of which udev knows nothing.
    let Some(number) = filesystem.device_number.as_ref().filter(|number| !number.starts_with("0:")) else {
        return Some(Udev::Present);
    };
    let entry = root.lines(&format!("/run/udev/data/b{number}"), |line| line.starts_with("E:ID_FS_USAGE="));
    Some(match entry {
        Ok(line) if line.is_empty() => Udev::NoFilesystem,
        Ok(_) => Udev::Present,
        Err(_) => super::root::presence(&entry).map(|_| Udev::NoEntry)?,
    })
}

/// `ofed_info` is a script that prints its release, so reading it is enough.
fn ofed(root: &Root) -> Option<String> {
    let release = |script: &str| {
        let rest = ["OFED-internal-", "MLNX_OFED_LINUX-"].iter().find_map(|prefix| script.split_once(prefix))?.1;
        rest.split(|c: char| !(c.is_ascii_digit() || c == '.' || c == '-')).next().map(String::from)
    };
    let keep = |script: &str| release(script).map(|release| format!("OFED-internal-{release}\n")).unwrap_or_default();
    release(&root.excerpt_of_head("/usr/bin/ofed_info", 4096, keep).ok()?)
}

fn memlock(root: &Root) -> Option<u64> {
    const LIMIT: &str = "Max locked memory";
    let limit = root.lines("/proc/self/limits", |line| line.starts_with(LIMIT)).ok()?;
    let bytes = limit.strip_prefix(LIMIT)?.split_whitespace().next()?.parse().ok()?;
    (!has_capability(root, CAP_IPC_LOCK)).then_some(bytes)
}

pub(super) fn has_capability(root: &Root, capability: u32) -> bool {
    let status = root.lines("/proc/self/status", |line| line.starts_with("CapEff:")).unwrap_or_default();
    let capabilities = status.split_whitespace().nth(1).and_then(|hex| u64::from_str_radix(hex, 16).ok()).unwrap_or(0);
    capabilities >> capability & 1 == 1
}

/// What /proc/kallsyms shows the kernel to have.
#[derive(Debug, Clone, Default, Serialize)]
pub(crate) struct Symbols {
    pub(crate) kernel_has_p2pdma: Option<bool>,
    pub(crate) nvme_has_nvfs_hook: Option<bool>,
}

impl Symbols {
    pub(crate) fn read(root: &Root) -> Self {
        let symbols = root.excerpt("/proc/kallsyms", |table| {
            let found = P2PDMA_SYMBOLS.iter().chain(&NVME_HOOKS).filter(|symbol| table.contains(**symbol));
            // Addresses are left out. `_text` tells a table without these symbols from one that is masked.
            found
                .chain((!table.trim().is_empty()).then_some(&"_text"))
                .map(|symbol| format!("0 t {symbol}\n"))
                .collect()
        });
        let has = |names: [&str; 2]| {
            symbols
                .as_ref()
                .ok()
                .filter(|table| !table.is_empty())
                .map(|table| names.iter().any(|name| table.contains(name)))
        };
        Self { kernel_has_p2pdma: has(P2PDMA_SYMBOLS), nvme_has_nvfs_hook: has(NVME_HOOKS) }
    }
}

/// The module files that are installed for the running kernel.
#[derive(Debug, Clone, Default, Serialize)]
pub(crate) struct Modules {
    pub(crate) nvme_module: Option<String>,
    pub(crate) nvidia_fs_module: Option<String>,
    /// How much later the NVIDIA driver's module was built than nvidia-fs's.
    pub(crate) nvidia_fs_older_by_seconds: Option<i64>,
}

impl Modules {
    pub(crate) fn read(root: &Root, kernel: &str) -> Self {
        let folder = format!("/lib/modules/{kernel}");
        let is = |path: &str, module: &str| {
            split_name(path).1.strip_prefix(module).is_some_and(|rest| rest.starts_with(".ko"))
        };
        let index = root.excerpt(&format!("{folder}/modules.dep"), |index| {
            let paths = index.lines().filter_map(|line| Some(line.split_once(':')?.0));
            paths
                .filter(|path| ["nvme", "nvidia", "nvidia-fs"].iter().any(|module| is(path, module)))
                .flat_map(|path| [path, ":\n"])
                .collect()
        });
        let find = |module| {
            Some(format!(
                "{folder}/{}",
                index.as_ref().ok()?.lines().find(|path| is(path, module))?.trim_end_matches(':')
            ))
        };
        let built = |module| root.modified(&find(module)?);
        Self {
            nvme_module: find("nvme"),
            nvidia_fs_module: find("nvidia-fs"),
            nvidia_fs_older_by_seconds: built("nvidia")
                .zip(built("nvidia-fs"))
                .map(|(driver, fs)| driver.saturating_sub(fs)),
        }
    }
}
