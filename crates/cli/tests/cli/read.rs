use serde_json::Value;

use crate::sandbox::{Sandbox, devices, random};

#[test]
fn every_route_delivers_any_range_and_names_itself() {
    let (sandbox, data) = (Sandbox::new(), random(3_000_001));
    sandbox.write("in", &data);
    let routes = if sandbox.has_drive() { &["mapped", "buffered", "odirect"][..] } else { &["mapped", "buffered"] };
    for device in devices() {
        for route in routes {
            for (range, args) in [(0..data.len(), ""), (1025..2_001_025, "--offset 1025 --size '2 MB'")] {
                let receipt = sandbox.json(&format!("read in --out out --device {device} --route {route} {args}"));
                assert!(sandbox.read("out") == data[range.clone()], "{device} {route} {args}");
                assert_eq!(receipt["bytes"], range.len());
                assert_eq!((&receipt["legs"][0]["route"], &receipt["legs"][1]), (&(*route).into(), &Value::Null));
                assert_eq!(receipt["device"]["kind"], *device);
            }
        }
    }
}

#[test]
fn a_file_larger_than_the_window_has_one_receipt_for_all_of_it() {
    let (sandbox, data) = (Sandbox::new(), random(1_000_003));
    sandbox.write("in", &data);
    for device in devices() {
        let receipt =
            sandbox.json(&format!("read in --offset 3 --window 99999 --out out --receipt r --device {device}"));
        assert!(sandbox.read("out") == data[3..]);
        assert_eq!((&receipt["bytes"], &receipt["decomposition"]["requests"]), (&1_000_000.into(), &11.into()));
        assert_eq!(serde_json::from_slice::<Value>(&sandbox.read("r")).unwrap(), receipt);
    }
}

#[test]
fn nothing_to_read_gives_an_empty_file() {
    let sandbox = Sandbox::new();
    sandbox.write("empty", "");
    sandbox.write("ten", "0123456789");
    for args in ["empty", "ten --offset 10", "ten --size 0"] {
        sandbox.write("out", "old");
        assert_eq!(sandbox.json(&format!("read {args} --out out"))["bytes"], 0);
        assert_eq!(sandbox.read("out"), b"");
    }
}

#[test]
fn a_budget_of_nothing_keeps_the_file_unpinned() {
    let sandbox = Sandbox::new();
    sandbox.write("in", random(1 << 20));
    sandbox.refuses("read in --route mapped --pinned 0", 1, &["in: ", "pinned-budget"]);
    assert!(sandbox.ok("read in --pinned 0").contains("buffered"));
}

#[test]
fn bad_input_names_the_file_and_the_cause() {
    let sandbox = Sandbox::new();
    sandbox.write("ten", "0123456789");
    sandbox.write("out", "old");
    sandbox.succeeds(sandbox.shell("mkdir folder && mkfifo pipe"));
    for (args, status, words) in [
        ("missing", 1, &["missing: ", "No such file"][..]),
        ("folder", 1, &["folder: ", "directory"]),
        ("pipe", 1, &["pipe: ", "not a regular file"]),
        ("ten --size 4096", 1, &["ten: ", "0..4096", "10 bytes"]),
        ("ten --offset 11", 1, &["ten: ", "past the end"]),
        ("ten --offset 15EiB --size 15EiB", 1, &["ten: ", "past the end"]),
        ("ten --device cuda:99", 1, &["GPU"]),
        ("ten --size 1,5G", 2, &["--size", "comma"]),
        ("ten --offset -1", 2, &["--offset", "negative"]),
        ("ten --window 0", 2, &["--window", "more than zero"]),
        ("ten --route maped", 2, &["did you mean \"mapped\""]),
        ("ten --device tpu", 2, &["cuda:N"]),
    ] {
        sandbox.refuses(&format!("read {args} --out out --receipt receipt --json"), status, words);
    }
}
