//! The `cufile` route and policies. A process has one libcufile for life, so most tests run again in a child.

mod auto;
mod credit;
mod faults;
#[allow(dead_code, reason = "shared with other tests")]
#[path = "../fixture/mod.rs"]
mod fixture;
mod legs;
#[allow(dead_code, reason = "shared with the command's tests")]
mod libraries;
mod policies;
mod real;

use std::path::Path;
use std::process::{Command, Stdio};

use gpusluice::{ByteRange, Device, File, FileOptions, Memory, Mode, Receipt, Result, Route, RouteRequest};

use crate::fixture::{KIB, Sample, assert_same};

/// A release of the double, and variables such as `DOUBLE_ROUTES=n`.
type Setup<'a> = (u32, &'a str);

fn case_in_child() -> Option<usize> {
    std::env::var("CASE").ok()?.parse().ok()
}

/// Runs the test that `body` belongs to by `command`, as case number `case`.
fn rerun<F>(_body: &F, case: usize, mut command: Command, folder: &Path) {
    let test = std::any::type_name::<F>().split_once("::").unwrap().1.trim_end_matches("::{{closure}}");
    command.args([test, "--exact", "--nocapture"]).env("CASE", case.to_string()).current_dir(folder);
    let output = command.env_remove("CUFILE_LOGFILE_PATH").stdin(Stdio::piped()).output().unwrap();
    let (printed, complaints) = (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    assert!(
        output.status.success() && printed.contains("1 passed"),
        "case {case}: {:?}\n{printed}{complaints}",
        output.status
    );
    assert!(!printed.contains("initialization failed") && !folder.join("cufile.log").exists());
    eprint!("{complaints}");
}

/// Runs `body` for each case, in a process whose libcufile is the double.
fn on_double<T>(cases: &[(Setup, T)], body: impl Fn(&T)) {
    if let Some(case) = case_in_child() {
        return body(&cases[case].1);
    }
    for (case, ((version, variables), _)) in cases.iter().enumerate() {
        let (folder, mut command) = (tempfile::tempdir().unwrap(), Command::new(std::env::current_exe().unwrap()));
        command.env("GPUSLUICE_LIBCUFILE", libraries::double(folder.path(), *version)).env("DOUBLE_JOURNAL", "journal");
        // The double moves host memory, and the doctor is to find no direct route on any machine.
        command
            .env("CUDA_VISIBLE_DEVICES", "")
            .envs(variables.split_whitespace().filter_map(|pair| pair.split_once('=')));
        rerun(&body, case, command, folder.path());
    }
}

/// How often the double has noted `call`.
fn noted(call: &str) -> usize {
    std::fs::read_to_string("journal").unwrap_or_default().lines().filter(|line| *line == call).count()
}

/// On one thread, so that the double's routes fall to the tasks in order.
fn by(route: RouteRequest) -> FileOptions {
    FileOptions::new().mode(Mode::Update).route(route).threads(1)
}

fn by_cufile(sample: &Sample) -> File {
    by(RouteRequest::Cufile).open(&sample.path).unwrap()
}

/// Reads the first `len` bytes into the `cpu` device, and checks them.
fn read(file: &File, sample: &Sample, len: usize) -> Result<Receipt> {
    let memory = Memory::new(Device::Cpu, len).unwrap();
    file.read_into(&memory, 0).inspect(|_| assert_same(&memory.to_vec().unwrap(), &sample.bytes[..len]))
}

/// Reads `count` scattered ranges of 512 bytes, and checks them.
fn read_scattered(file: &File, sample: &Sample, device: Device, count: usize) -> Result<Receipt> {
    let offsets = (0..count).map(|index| index * 7919 % (sample.bytes.len() / KIB) * KIB);
    let range = |(index, offset)| ByteRange { file_offset: offset as u64, buffer_offset: 512 * index as u64, len: 512 };
    let memory = Memory::new(device, 512 * count).unwrap();
    let receipt = file.read_ranges(&memory, &offsets.clone().enumerate().map(range).collect::<Vec<_>>())?;
    assert_same(
        &memory.to_vec().unwrap(),
        &offsets.flat_map(|at| sample.bytes[at..at + 512].to_vec()).collect::<Vec<_>>(),
    );
    Ok(receipt)
}

/// Each leg's route, bytes and operations.
fn legs(receipt: &Receipt) -> Vec<(Route, usize, u64)> {
    let mut legs: Vec<_> = receipt.legs.iter().map(|leg| (leg.route, leg.bytes as usize, leg.operations)).collect();
    legs.sort();
    legs
}

fn fallbacks(receipt: &Receipt) -> Vec<(Route, Route, &str)> {
    receipt.fallbacks.iter().map(|fallback| (fallback.from, fallback.to, &*fallback.reason)).collect()
}
