//! `--policy` on the commands that move data.

use serde_json::Value;

use crate::sandbox::{Sandbox, npy, random, text};

const COMMANDS: [&str; 4] = [
    "read table.npy --out out --window 64k",
    "pack table.npy out",
    "gather table.npy --ids ids --out out",
    "bench table.npy --warm --runs 1",
];

/// Each command's status, its complaints, its first receipt, and whether it wrote its data.
fn each_under(policy: &str, check: impl Fn(&str, i32, String, Value, bool)) {
    for command in COMMANDS {
        let sandbox = Sandbox::new();
        sandbox.write("table.npy", npy("|u1", "(512, 512)", &random(512 * 512)));
        sandbox.write("ids", "3\n1\n");
        sandbox.write("policy.toml", policy);
        let output =
            sandbox.command(&format!("{command} --device cpu --policy policy.toml --receipt saved")).output().unwrap();
        assert!(sandbox.path("saved").exists(), "{command}: {}", text(&output.stderr));
        let receipt = text(&sandbox.read("saved")).lines().next().unwrap().parse().unwrap();
        check(command, output.status.code().unwrap(), text(&output.stderr), receipt, sandbox.path("out").exists());
    }
}

#[test]
fn a_run_that_cannot_pass_ends_with_status_4_before_it_moves_data() {
    each_under("[exclude]\nroutes_other_than = ['nvfs']", |command, status, complaint, receipt, has_data| {
        assert_eq!((status, has_data, &receipt["bytes"]), (4, false, &0.into()), "{command}: {complaint}");
        assert!(complaint.contains("before any data moved") && complaint.contains("nvfs is ruled out"), "{complaint}");
        assert_eq!(receipt["verdict"]["outcome"], "exclude");
    });
}

#[test]
fn a_run_that_its_figures_exclude_leaves_its_whole_receipt_and_no_data() {
    each_under("[exclude]\npage_cache_share_above = 0.5", |command, status, complaint, receipt, has_data| {
        assert_eq!((status, has_data), (4, false), "{command}: {complaint}");
        assert!(receipt["bytes"].as_u64().unwrap() >= if command.starts_with("gather") { 1024 } else { 512 * 512 });
        assert_eq!(receipt["verdict"]["reasons"].as_array().unwrap().len(), 1);
    });
}

#[test]
fn a_flagged_run_warns_and_succeeds() {
    each_under("[flag]\nroutes_other_than = ['nvfs']", |command, status, complaint, receipt, has_data| {
        assert_eq!((status, has_data), (0, !command.starts_with("bench")), "{command}: {complaint}");
        assert!(complaint.contains("warning: flagged by the policy: flag.routes_other_than"), "{complaint}");
        assert_eq!(receipt["verdict"]["outcome"], "flag");
    });
}

#[test]
fn a_policy_is_checked_first_and_never_overwritten() {
    let sandbox = Sandbox::new();
    sandbox.write("data", "x");
    sandbox.write("policy.toml", "[flag]");
    sandbox.write("newer.toml", "schema = 2");
    sandbox.refuses("read data --policy policy.toml --receipt policy.toml", 2, &["would overwrite"]);
    sandbox.refuses("read data --policy newer.toml --out out", 2, &["newer.toml", "upgrade gpusluice"]);
}

#[test]
fn bench_skips_the_rows_that_a_policy_excludes() {
    let sandbox = Sandbox::new();
    for (admitted, pattern) in [("mapped", "chase"), ("mapped", "random"), ("mapped", "bulk"), ("buffered", "bulk")] {
        sandbox.write("policy.toml", format!("[exclude]\nroutes_other_than = ['{admitted}']"));
        let words = format!("bench --device cpu --warm --size 32MiB --runs 1 --pattern {pattern} --policy policy.toml");
        let output = sandbox.command(&format!("{words} --json")).output().unwrap();
        assert!(output.status.success(), "{words}: {}", text(&output.stderr));
        let report: Value = text(&output.stdout).parse().unwrap();
        let results = report["results"].as_array().unwrap();
        assert!(!results.is_empty() && results.iter().all(|result| result["receipt"]["legs"][0]["route"] == admitted));
        assert!(report["skipped"][0]["reason"].as_str().unwrap().contains("routes_other_than"), "{report}");
    }
}
