//! `--route cufile`, on the double and, where there is a GPU, on NVIDIA's library.

use std::path::Path;
use std::process::{Command, Output};

use serde_json::{Value, json};

use crate::libraries::{Udev, double, real, with_udev};
use crate::sandbox::{Sandbox, program, random, text};

const NVFS: &str = "[exclude]\nroutes_other_than = ['nvfs']";

/// The command, on `library`, with a `/run` of its own. Compat mode is forced, so that every machine stages.
fn on(library: &Path, udev: Udev, sandbox: &Sandbox, args: &str) -> Option<Command> {
    let mut command = with_udev(udev, sandbox.root(), program())?;
    command.args(args.split(' ')).env("GPUSLUICE_LIBCUFILE", library).env("CUFILE_FORCE_COMPAT_MODE", "true");
    Some(command)
}

#[track_caller]
fn ends(command: &mut Command, status: i32) -> (Value, String) {
    let Output { status: ended, stdout, stderr } = command.output().unwrap();
    assert_eq!(ended.code(), Some(status), "{command:?}: {ended:?}: {}", text(&stderr));
    (serde_json::from_slice(&stdout).unwrap_or_default(), text(&stderr))
}

/// Makes 50 runs, ten at a time, and checks that each exits cleanly and leaves nothing behind.
fn fifty_times(sandbox: &Sandbox, command: impl Fn() -> Command + Sync) {
    let before = sandbox.contents();
    let five = || (0..5).for_each(|_| assert_eq!(ends(&mut command(), 0).0["cufile"]["operations"], 1));
    std::thread::scope(|scope| (0..10).for_each(|_| _ = scope.spawn(five)));
    assert!(sandbox.contents() == before);
}

#[test]
fn statistics_are_switched_off_before_the_process_exits() {
    let sandbox = Sandbox::new();
    sandbox.write("data", random(4096));
    let library = double(sandbox.root(), 1150);
    fifty_times(&sandbox, || {
        let mut command = sandbox.command("read data --device cpu --route cufile --json");
        command.env("GPUSLUICE_LIBCUFILE", &library);
        command
    });
}

#[test]
fn a_direct_run_passes_and_a_staged_one_is_excluded() {
    let sandbox = Sandbox::new();
    sandbox.write("data", random(9 << 20));
    sandbox.write("nvfs.toml", NVFS);
    let mut command = sandbox.command("read data --device cpu --route cufile --policy nvfs.toml --window 4M --json");
    command.env("GPUSLUICE_LIBCUFILE", double(sandbox.root(), 1200)).env("GPUSLUICE_ASSUME_DIRECT", "1");
    let direct = json!({"route": "nvfs", "control": "host", "bytes": 9 << 20, "operations": 3, "evidence": "reported"});
    assert_eq!(ends(command.env("DOUBLE_ROUTES", "n"), 0).0["legs"], json!([direct]));
    let (receipt, complaint) = ends(command.env("DOUBLE_ROUTES", "nx"), 4);
    assert_eq!((&receipt["bytes"], &receipt["cufile"]["tasks"]), (&json!(8 << 20), &json!(2)));
    assert!(complaint.contains("4194304 bytes took cufile-posix, not nvfs"), "{complaint}");
}

#[test]
fn a_refusal_for_want_of_udev_names_it() {
    let sandbox = Sandbox::new();
    sandbox.write("data", random(4096));
    // A volume is looked up only where it has a block device.
    if std::os::unix::fs::MetadataExt::dev(&sandbox.root().metadata().unwrap()) >> 8 & 0xfff == 0 {
        return eprintln!("skipped: {} is not on a block device", sandbox.root().display());
    }
    let Some(mut command) = on(&double(sandbox.root(), 1150), Udev::Nothing, &sandbox, "read data --route cufile")
    else {
        return;
    };
    let complaint = ends(command.env("DOUBLE_FAULT", "file=5027"), 1).1;
    assert!(complaint.contains("(no-udev)") && complaint.contains("/run/udev"), "{complaint}");
}

#[test]
fn real_libcufile_counts_256_staged_reads_in_a_gibibyte_and_needs_udev() {
    let (libraries, sandbox) = (real(), Sandbox::new());
    if libraries.is_empty() {
        return;
    }
    sandbox.write("data", random(1 << 30));
    sandbox.write("nvfs.toml", NVFS);
    for library in &libraries {
        let run = |udev, args| on(library, udev, &sandbox, args);
        let Some(mut read) = run(Udev::Entry, "read data --route cufile --receipt staged.json --json") else { return };
        let receipt = ends(&mut read, 0).0;
        eprintln!("{receipt}");
        let leg = json!({"route": "cufile-posix", "control": "host", "bytes": 1 << 30, "operations": 256, "evidence": "reported"});
        assert_eq!(receipt["legs"], json!([leg]));
        assert_eq!(receipt["decomposition"], json!({"requests": 1, "tasks": 256, "task_bytes": 4 << 20}));
        assert_eq!(receipt["fallbacks"][0]["reason"], "compat-forced");
        ends(&mut sandbox.command("judge staged.json --policy nvfs.toml"), 4);
        let demanding = ends(&mut run(Udev::Entry, "read data --route cufile --policy nvfs.toml --json").unwrap(), 4);
        assert_eq!(demanding.0["bytes"], 0);

        let complaint = ends(&mut run(Udev::Nothing, "read data --route cufile").unwrap(), 1).1;
        eprintln!("{complaint}");
        assert!(complaint.contains("(no-udev)"));
        let mut auto = run(Udev::Nothing, "read data --json").unwrap();
        let auto = ends(auto.env_remove("CUFILE_FORCE_COMPAT_MODE"), 0).0;
        assert_eq!((&auto["bytes"], &auto["cufile"]), (&json!(1 << 30), &Value::Null));
        assert!(!sandbox.path("cufile.log").exists());
    }
}

#[test]
fn real_libcufile_lets_the_process_exit_cleanly_fifty_times() {
    let sandbox = Sandbox::new();
    sandbox.write("data", random(4096));
    for library in real() {
        let read = || on(&library, Udev::Entry, &sandbox, "read data --route cufile --json");
        if read().is_some() {
            fifty_times(&sandbox, || read().unwrap());
        }
    }
}
