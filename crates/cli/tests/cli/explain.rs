use serde_json::Value;

use crate::sandbox::{Sandbox, text};

const GDSIO: &str = "IoType: READ XferType: GPUD Threads: 4 Throughput: 6.1 GiB/sec,\n";
const STAGED: &str = " 03-02-2026 09:15:01:7 [pid=900 tid=900] NOTICE  cufio-drv:830 running in compatible mode\n";

#[test]
fn each_file_gets_a_line_and_a_bad_one_does_not_stop_the_rest() {
    let sandbox = Sandbox::new();
    sandbox.write("run.txt", GDSIO);
    sandbox.write("cufile.log", STAGED);
    sandbox.write("notes", "Dear diary");
    let output = sandbox.command("explain --json run.txt notes gone - < cufile.log").output().unwrap();
    let summary = |line: &str| {
        let json: Value = line.parse().unwrap();
        format!("{} {} {}", json["file"], json["kind"], json["route"]).replace('"', "")
    };
    assert!(text(&output.stdout).lines().map(summary).eq(["run.txt gdsio unproven", "- cufile-log cufile-posix"]));
    let complaints = text(&output.stderr);
    assert!(complaints.contains("notes: the text is of no known kind") && complaints.contains("gone: No such file"));
    assert_eq!(output.status.code(), Some(1));
}

#[test]
fn a_finding_is_no_failure_and_a_missing_argument_is_a_wrong_call() {
    let sandbox = Sandbox::new();
    sandbox.write("run.txt", GDSIO);
    assert!(sandbox.ok("explain run.txt").contains("warns   gpud-is-a-request"));
    sandbox.refuses("explain", 2, &["FILE"]);
    sandbox.refuses("explain .", 1, &["Is a directory"]);
}
