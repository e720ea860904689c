//! Rules about the GPU and its driver.

use super::Effect::{Blocks, Informs, Warns};
use super::{CUFILE, DIRECT, Rule};
use crate::Route::{Nvfs, P2pdma};
use crate::machine::Facts;
use crate::reason;
use crate::version::{below, numbers};

const SMALL_BAR1: u64 = 256 << 20;
const SWITCH_TO_OPEN: &str = "Install the open kernel module (the package nvidia-open; Turing or later), then rebuild \
                              nvidia-fs against it and reboot.";

pub(super) const RULES: &[Rule] = &[
    Rule {
        code: reason::NO_GPU,
        effect: Blocks,
        routes: CUFILE,
        check: no_gpu,
        fix: "Install the NVIDIA driver, start a container with its GPUs (`--gpus all`), and check \
              CUDA_VISIBLE_DEVICES. The other routes work on the `cpu` device.",
    },
    Rule {
        code: "cpu-device",
        effect: Blocks,
        routes: CUFILE,
        check: |f| {
            (f.device.kind == "cpu" && no_gpu(f).is_none())
                .then(|| "The device is the CPU, and only GPU memory is reached directly.".into())
        },
        fix: "Choose a GPU, with `--device cuda`.",
    },
    Rule {
        code: reason::GPU_TOO_OLD,
        effect: Blocks,
        routes: CUFILE,
        check: |f| {
            let capability = f.device.compute_capability.as_ref().filter(|capability| below(capability, &[6]))?;
            Some(format!("The GPU has compute capability {capability}, and libcufile needs 6.0."))
        },
        fix: "Use a data-centre or workstation GPU of the Pascal generation or later.",
    },
    Rule {
        code: "consumer-gpu",
        effect: Blocks,
        routes: DIRECT,
        check: |f| {
            let name = f.device.name.as_ref().filter(|name| name.contains("GeForce"))?;
            Some(format!("The driver does not pin the memory of a {name} for other devices (error -22)."))
        },
        fix: "The direct routes need a data-centre or workstation GPU. `mapped` and `odirect` work on this one.",
    },
    Rule {
        code: reason::PROPRIETARY_DRIVER,
        effect: Blocks,
        routes: DIRECT,
        check: |f| {
            (f.driver.open == Some(false) && !old_nvidia_fs_is_loaded(f)).then(|| {
                "The NVIDIA kernel module is the proprietary one (/proc/driver/nvidia/version). nvidia-fs from 2.17.5 \
                 will not load beside it, and P2PDMA needs the open one too."
                    .into()
            })
        },
        fix: SWITCH_TO_OPEN,
    },
    Rule {
        code: reason::PROPRIETARY_DRIVER,
        effect: Blocks,
        routes: &[P2pdma],
        check: |f| {
            (f.driver.open == Some(false) && old_nvidia_fs_is_loaded(f)).then(|| {
                "The NVIDIA kernel module is the proprietary one (/proc/driver/nvidia/version). This nvidia-fs is old \
                 enough to work with it, but P2PDMA does not."
                    .into()
            })
        },
        fix: SWITCH_TO_OPEN,
    },
    Rule {
        code: "driver-too-old",
        effect: Warns,
        routes: DIRECT,
        check: |f| {
            let version = f.driver.version.as_ref().filter(|version| below(version, &[535]))?;
            Some(format!("The NVIDIA driver is {version}, and current GDS releases support 535 and later."))
        },
        fix: "Upgrade the driver, then rebuild nvidia-fs.",
    },
    Rule {
        code: "cuda-too-old",
        effect: Warns,
        routes: DIRECT,
        check: |f| {
            let driver = f
                .device
                .cuda_driver_version
                .as_ref()
                .filter(|version| below(version, &[12, 2]))
                .map(|v| format!("The driver supports CUDA {v}"));
            let library = f
                .cufile
                .version
                .as_ref()
                .filter(|version| below(version, &[1, 7]))
                .map(|v| format!("libcufile is {v}"));
            driver
                .or(library)
                .map(|seen| format!("{seen}, and current nvidia-fs releases need CUDA 12.2 (libcufile 1.7)."))
        },
        fix: "Upgrade the driver and the CUDA toolkit's GDS packages.",
    },
    Rule {
        code: "small-bar1",
        effect: Informs,
        routes: &[Nvfs],
        check: |f| {
            let mib = f.gpu()?.bar1_bytes.filter(|bytes| *bytes <= SMALL_BAR1)? >> 20;
            Some(format!(
                "The GPU's BAR1 is {mib} MiB. That works, but all registered buffers together must fit in it."
            ))
        },
        fix: "Register less at a time, or enable Resizable BAR in the firmware.",
    },
];

fn no_gpu(facts: &Facts) -> Option<String> {
    match (facts.cuda_usable, &facts.cuda_error) {
        (Some(false), Some(error)) => Some(format!("CUDA offers no GPU: {}.", error.trim_end_matches('.'))),
        (Some(false), None) => Some("CUDA offers this process no GPU.".into()),
        (None, _) if facts.driver.loaded == Some(false) && facts.gpus.is_empty() => {
            Some("The NVIDIA driver is not loaded: there is no /proc/driver/nvidia/version.".into())
        }
        _ => None,
    }
}

/// Only releases before 2.17.5 load beside the proprietary driver, so a loaded 2.17 is one of them.
fn old_nvidia_fs_is_loaded(facts: &Facts) -> bool {
    facts.nvidia_fs.version.as_ref().is_some_and(|version| numbers(version) < vec![2, 17, 5])
}
