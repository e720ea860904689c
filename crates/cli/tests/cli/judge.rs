//! `gpusluice judge`.

use serde_json::{Value, json};

use crate::sandbox::{Sandbox, text};

pub const POLICY: &str = "[exclude]\nroutes_other_than = ['nvfs', 'p2pdma']\n[flag]\npage_cache_share_above = 0.05\n";

/// A stored receipt of a gigabyte by `route`.
pub fn receipt(route: &str, seconds: f64, page_cache_share: f64) -> Value {
    json!({"schema": 1, "operation": "read", "requested": "auto", "bytes": 1_000_000_000, "seconds": seconds,
        "cpu_seconds": seconds / 2.0, "page_cache_share": page_cache_share,
        "legs": [{"route": route, "control": "host", "bytes": 1_000_000_000, "operations": 16, "evidence": "counted"}],
        "device": {"kind": "cuda"}, "filesystem": {"type": "ext4"}, "verdict": {"outcome": "accept", "reasons": []}})
}

fn sandbox() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write("policy.toml", POLICY);
    sandbox.write("direct.json", receipt("nvfs", 1.0, 0.0).to_string());
    sandbox.write("warm.json", receipt("p2pdma", 1.0, 1.0).to_string());
    sandbox.write("two.json", format!("{}\n{}\n", receipt("cufile-posix", 1.0, 0.0), receipt("nvfs", 1.0, 0.0)));
    sandbox
}

fn judge(sandbox: &Sandbox, args: &str) -> (i32, String, String) {
    let output = sandbox.command(&format!("judge --policy policy.toml {args}")).output().unwrap();
    (output.status.code().unwrap(), text(&output.stdout), text(&output.stderr))
}

#[test]
fn the_status_is_that_of_the_gravest_verdict() {
    let sandbox = sandbox();
    assert_eq!(judge(&sandbox, "direct.json"), (0, "accept   direct.json\n".into(), String::new()));
    assert_eq!(judge(&sandbox, "direct.json - < warm.json").0, 3);
    let (status, printed, _) = judge(&sandbox, "two.json warm.json");
    let expected = "exclude  two.json #1
         exclude.routes_other_than: 1000000000 bytes took cufile-posix, not nvfs or p2pdma
accept   two.json #2
flag     warm.json
         flag.page_cache_share_above: the page cache's share is 100%, above 5%
";
    assert_eq!((status, printed.as_str()), (4, expected));
}

#[test]
fn json_gives_each_receipt_back_with_its_new_verdict() {
    let sandbox = sandbox();
    let printed = judge(&sandbox, "two.json --json").1;
    let lines = printed.lines().map(|line| line.parse::<Value>().unwrap());
    let found: Vec<_> = lines.map(|line| json!([line["file"], line["number"], line["verdict"]["outcome"]])).collect();
    assert_eq!(found, [json!(["two.json", 1, "exclude"]), json!(["two.json", 2, "accept"])]);
    sandbox.write("judged.json", printed);
    sandbox.write("policy.toml", "[flag]");
    assert_eq!(judge(&sandbox, "judged.json").0, 0);
}

#[test]
fn files_from_windows_are_judged_alike() {
    let sandbox = sandbox();
    let expected = judge(&sandbox, "two.json");
    for name in ["policy.toml", "two.json"] {
        sandbox.write(
            name,
            format!("\u{feff}{}", text(&sandbox.read(name)).replace('\n', "\r\n").replace("nvfs", "NVFS")),
        );
    }
    assert_eq!(judge(&sandbox, "two.json"), expected);
}

#[test]
fn a_file_that_cannot_be_read_fails_the_call_and_the_others_are_still_judged() {
    let sandbox = sandbox();
    sandbox.write("newer.json", r#"{"schema": 2}"#);
    let (status, printed, complaint) = judge(&sandbox, "newer.json absent.json /dev/zero direct.json");
    assert_eq!((status, printed.as_str()), (1, "accept   direct.json\n"));
    for words in ["newer.json: receipt 1", "upgrade gpusluice", "absent.json: cannot read it", "not text"] {
        assert!(complaint.contains(words), "{complaint}");
    }
    let mut blank = receipt("nvfs", 1.0, 0.0);
    blank["seconds"] = serde_json::Value::Null;
    sandbox.write("blank.json", blank.to_string());
    sandbox.refuses("judge blank.json --policy policy.toml", 1, &["invalid type: null", "\"seconds\":null`"]);
    sandbox.write("typo.toml", POLICY.replace("nvfs", "nvf"));
    sandbox.refuses("judge direct.json --policy typo.toml", 2, &["typo.toml", "line 2", "did you mean \"nvfs\"?"]);
    sandbox.refuses("judge direct.json", 2, &["--policy"]);
}
