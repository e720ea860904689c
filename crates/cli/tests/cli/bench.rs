use std::os::unix::process::ExitStatusExt;

use serde_json::Value;

use crate::outputs::{send, wait_for_temporary};
use crate::sandbox::{Sandbox, devices, random, text};

fn results<'a>(report: &'a Value, work: &'a str) -> impl Iterator<Item = &'a Value> {
    report["results"].as_array().unwrap().iter().filter(move |result| result["work"] == work)
}

fn requested<'a>(report: &'a Value, work: &'a str) -> Vec<&'a str> {
    results(report, work).map(|result| result["requested"].as_str().unwrap()).collect()
}

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap_or_else(|| panic!("{value} is no number"))
}

#[test]
fn each_route_stands_beside_its_ceiling_and_nothing_is_left() {
    let sandbox = Sandbox::new();
    if !sandbox.has_drive() {
        return;
    }
    for device in devices() {
        let report = sandbox.json(&format!("bench --size 4MiB --write --runs 1 --device {device}"));
        assert!(sandbox.contents().is_empty());
        assert_eq!(requested(&report, "read warm"), ["auto", "mapped", "buffered"]);
        assert_eq!(report["ceilings"]["disk_random_read"]["block"], 4096);
        assert_eq!(report["notes"].to_string().contains("`cpu` device"), *device == "cpu");
        for (work, medium, ceiling, resident) in [
            ("read warm", "page-cache", "link", Some(1.0)),
            ("read again", "page-cache", "link", Some(1.0)),
            ("read cold", "drive", "disk_read", Some(0.0)),
            ("write + sync", "drive", "disk_write", None),
        ] {
            assert_eq!(requested(&report, work)[0], "auto");
            for result in results(&report, work) {
                assert_eq!((&result["medium"], result["resident_before"].as_f64()), (&medium.into(), resident));
                assert_eq!(result["receipt"]["bytes"], 4 << 20);
                let rate = f64::from(4 << 20) / number(&result["seconds"]);
                let share = rate / number(&report["ceilings"][ceiling]["bytes_per_second"]);
                assert!((number(&result["share_of_ceiling"]) / share - 1.0).abs() < 1e-9, "{result}");
            }
        }
    }
}

#[test]
fn a_folders_files_are_read_in_one_call() {
    let sandbox = Sandbox::new();
    std::fs::create_dir_all(sandbox.path("set/inner")).unwrap();
    let sizes = [("set/a", 5000), ("set/empty", 0), ("set/inner/b", 32 << 20), ("set/.hidden", 7), ("outside", 11)];
    sizes.iter().for_each(|&(name, len)| sandbox.write(name, random(len)));
    std::os::unix::fs::symlink("../outside", sandbox.path("set/link")).unwrap();
    for input in ["set/inner/b", "set/link"] {
        sandbox.refuses(&format!("bench set --receipt {input}"), 2, &["would overwrite"]);
    }
    if !sandbox.has_drive() {
        return;
    }
    for device in devices() {
        let report = sandbox.json(&format!("bench set --runs 1 --device {device}"));
        assert_eq!((&report["file"]["files"], &report["file"]["bytes"]), (&3.into(), &(5011 + (32 << 20)).into()));
        for (work, ceiling, resident) in [("read warm", "link", 1.0), ("read cold", "disk_read", 0.0)] {
            assert_eq!(requested(&report, work).len(), 3);
            for result in results(&report, work) {
                assert_eq!((&result["ceiling"], number(&result["resident_before"])), (&ceiling.into(), resident));
                assert_eq!(result["receipt"]["bytes"], report["file"]["bytes"]);
            }
        }
    }
    let small = sandbox.json("bench set --size 6000 --cold --runs 1 --device cpu");
    assert_eq!((&small["file"]["files"], &small["ceilings"]["disk_read"]), (&2.into(), &Value::Null));
    assert!(small["notes"].to_string().contains("a file of 32 MiB on each drive"), "{small}");
}

#[test]
fn the_users_file_is_untouched_even_by_random_writes() {
    let (sandbox, data) = (Sandbox::new(), random(1_000_003));
    sandbox.write("mine", &data);
    let modified = || sandbox.path("mine").metadata().unwrap().modified().unwrap();
    let before = modified();
    for device in devices() {
        let args = format!("bench mine --pattern random --block 1000 --write --runs 1 --receipt r --device {device}");
        let report = sandbox.json(&args);
        assert!(results(&report, "read warm").all(|result| result["receipt"]["decomposition"]["requests"] == 1000));
        assert!(requested(&report, "write + sync").contains(&"buffered"));
        let saved: Vec<Value> = text(&sandbox.read("r")).lines().map(|line| line.parse().unwrap()).collect();
        assert!(saved.iter().eq(report["results"].as_array().unwrap().iter().map(|result| &result["receipt"])));
    }
    assert!(sandbox.read("mine") == data && modified() == before);
    assert_eq!(sandbox.contents().len(), 2);
}

#[test]
fn a_kernels_reads_are_measured_by_both_of_a_volumes_routes() {
    for device in devices() {
        for (pattern, work) in [("random", "kernel warm"), ("chase", "chain warm")] {
            let args = format!("bench --size 1MiB --pattern {pattern} --block 4k --warm --runs 1 --device {device}");
            let report = Sandbox::new().json(&args);
            let controls: Vec<_> =
                results(&report, work).map(|result| &result["receipt"]["legs"][0]["control"]).collect();
            assert_eq!(controls, ["gpu", "gpu-via-host"]);
            assert_eq!(results(&report, "launches warm").count(), usize::from(pattern == "chase"));
        }
    }
}

#[test]
fn the_table_says_whose_figures_it_shows() {
    let printed = Sandbox::new().ok("bench --size 1MiB --block 300k --warm --route buffered --device cpu");
    for expected in ["in calls of 300 KiB", "% link", "no GPU took part", "say nothing about the drive", "Medians of"] {
        assert!(printed.contains(expected), "{expected}: {printed}");
    }
    assert!(!printed.contains("cold") && !printed.contains("mapped"), "{printed}");
}

#[test]
fn a_file_that_stays_in_memory_is_never_called_cold() {
    let sandbox = Sandbox::new();
    sandbox.write("held", random(1 << 20));
    let file = std::fs::File::open(sandbox.path("held")).unwrap();
    let (descriptor, flags) = (std::os::fd::AsRawFd::as_raw_fd(&file), libc::MAP_SHARED | libc::MAP_POPULATE);
    // SAFETY: a new mapping that is never read, and lasts as long as the process.
    let mapped = unsafe { libc::mmap(std::ptr::null_mut(), 1 << 20, libc::PROT_READ, flags, descriptor, 0) };
    assert_ne!(mapped, libc::MAP_FAILED);
    sandbox.refuses("bench held --cold --runs 1", 1, &["held: cannot make the file cold"]);
    let report = sandbox.json("bench held --runs 1");
    assert_eq!((results(&report, "read cold").count(), &report["skipped"][0]["work"]), (0, &"read cold".into()));
}

#[test]
fn a_killed_run_leaves_no_scratch_file() {
    let sandbox = Sandbox::new();
    let mut child = sandbox.command("bench --size 1MiB --runs 1000000 --dir .").spawn().unwrap();
    wait_for_temporary(&child, &sandbox);
    send(&child, libc::SIGKILL);
    assert_eq!(child.wait().unwrap().signal(), Some(libc::SIGKILL));
    assert!(sandbox.contents().is_empty());
}

#[test]
fn a_run_that_cannot_work_is_refused() {
    let sandbox = Sandbox::new();
    sandbox.write("ten", "0123456789");
    sandbox.write("empty", "");
    std::fs::create_dir(sandbox.path("hollow")).unwrap();
    for (args, status, words) in [
        ("missing --write", 1, &["missing: ", "No such file"][..]),
        ("hollow", 1, &["hollow: ", "no bytes", "--dir"]),
        (". --pattern chase", 2, &["read whole"]),
        (". --size 11", 1, &[".: ", "past the end"]),
        ("empty", 1, &["empty: ", "nothing to measure"]),
        ("ten --size 11", 1, &["ten: ", "past the end"]),
        ("ten --warm --route mapped --pinned 0", 1, &["ten: ", "pinned-budget"]),
        ("--dir missing", 1, &["missing: ", "scratch"]),
        ("ten --pattern random", 2, &["4096 bytes does not fit"]),
        ("--size 1EiB", 2, &["too much"]),
        ("--size 0", 2, &["more than zero"]),
        ("--write --route mapped", 2, &["only reads"]),
        ("--warm --cold", 2, &["cannot be used with"]),
    ] {
        sandbox.refuses(&format!("bench {args}"), status, words);
    }
    let limited = sandbox.shell("ulimit -f 100; exec \"$0\" bench --size 1MiB --dir . --device cpu");
    sandbox.fails(limited, 1, &["scratch", "File too large"]);
}
