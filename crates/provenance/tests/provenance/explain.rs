use std::fs;
use std::path::{Path, PathBuf};

use gpusluice_provenance::explain::{Explanation, explain};
use serde_json::{Value, json};

use crate::tree::codes;

pub fn samples() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/provenance/samples")
}

fn sample(name: &str) -> String {
    fs::read_to_string(samples().join(name)).unwrap()
}

fn read(text: &str) -> Explanation {
    explain(text.as_bytes()).unwrap()
}

/// `facts` maps JSON pointers to the values that must stand there. `findings` must be there, or with a `!` must not.
#[track_caller]
pub fn assert_reads(text: &str, kind: &str, route: &str, findings: &str, facts: Value) {
    let explanation = read(text);
    let shown = format!("{explanation}\n{}", explanation.facts);
    assert_eq!((explanation.kind.name(), explanation.route.name()), (kind, route), "{shown}");
    for code in findings.split_whitespace().chain(["!several-kinds"]) {
        let found = codes(&explanation.findings).contains(&code.trim_start_matches('!'));
        assert_eq!(found, !code.starts_with('!'), "{code} in {shown}");
    }
    for (pointer, value) in facts.as_object().unwrap() {
        assert_eq!(explanation.facts.pointer(pointer).unwrap_or(&Value::Null), value, "{pointer} in {shown}");
    }
}

#[test]
fn gdscheck_reads_in_all_three_dialects_and_proves_no_route() {
    let check = |name, findings, facts| assert_reads(&sample(name), "gdscheck", "unproven", findings, facts);
    check(
        "gdscheck-beta.txt",
        "gpu-too-old verification-failed nvme-not-registered compat-allowed !iommu-translating",
        json!({"/gds_version": "0.9.0.7", "/backends/lustre": ["supported"], "/gpus/0/name": "Tesla M60"}),
    );
    check(
        "gdscheck-rows.txt",
        "proprietary-driver nvme-not-registered iommu-translating acs-enabled support-is-not-use !compat-forced",
        json!({"/verified": true, "/cuda_driver_version": "12.8", "/gpus/0/bar1_mib": 131072, "/acs_bridges": ["0000:30:02.0"]}),
    );
    check(
        "gdscheck-tokens.txt",
        "compat-forced compat-disallowed gpfs-p2pdma-token !nvme-not-registered",
        json!({"/nvidia_fs_version": "2.28", "/backends/nvme": ["p2pdma", "nvfs", "compat"], "/open_driver": true}),
    );
}

#[test]
fn gds_stats_proves_the_route_that_its_per_gpu_counters_show() {
    let text = sample("gds-stats.txt");
    for (counters, route, findings) in [
        ("posix=256", "cufile-posix", "staged-by-cpu global-count-doubled !cut-short"),
        ("posix=0", "nvfs-or-p2pdma", "direct-route-unnamed !staged-by-cpu"),
        ("posix=6", "mixed", "staged-by-cpu direct-operations"),
        ("pcie p2pdma=256 nvfs=0 posix=0", "p2pdma", "!direct-route-unnamed"),
        ("pcie p2pdma=0 nvfs=256 posix=0", "nvfs", ""),
        ("pcie p2pdma=56 nvfs=200 posix=0", "mixed", ""),
    ] {
        assert_reads(
            &text.replace("posix=256", counters),
            "gds_stats",
            route,
            findings,
            json!({"/gpus/0/index": 3, "/operations/total": 256}),
        );
    }
    let check = |text: &str, route, findings| assert_reads(text, "gds_stats", route, findings, json!({}));
    check(&text.replace("n=256 posix=256", "n=0 posix=0"), "unproven", "nothing-counted");
    check(&text.replace("posix=256", "posix=0").replace("err=0 MiB=1024", "err=256 MiB=0"), "unproven", "io-errors");
    check(text.split("PER_GPU").next().unwrap(), "unproven", "no-route-counters");
    check(&text.replace("(MiB): 1024", "(MiB): 9000"), "cufile-posix", "cut-short");
    check(
        &format!("PosixBatchEnqueued: ok = 9 err = 0\n{}", text.replace("posix=256", "posix=0")),
        "mixed",
        "batches-staged",
    );
}

#[test]
fn staged_io_never_reads_as_direct_wherever_the_text_is_cut() {
    let text = sample("gds-stats.txt");
    for end in 30..text.len() {
        assert!(["unproven", "cufile-posix"].contains(&read(&text[..end]).route.name()), "{}", &text[..end]);
    }
}

#[test]
fn lines_that_a_mail_has_wrapped_read_alike() {
    for name in ["gds-stats.txt", "gdsio.txt"] {
        for width in [50, 72, 80, 100] {
            assert_eq!(
                read(&textwrap::fill(
                    &sample(name),
                    textwrap::Options::new(width).word_splitter(textwrap::WordSplitter::NoHyphenation)
                )),
                read(&sample(name)),
                "{width}"
            );
        }
    }
}

#[test]
fn gdsio_proves_nothing_by_printing_gpud() {
    assert_reads(
        &sample("gdsio.txt"),
        "gdsio",
        "unproven",
        "gpud-is-a-request cufile-not-used data-read-again",
        json!({"/runs/0/io_size_kib": "64-256-64", "/runs/0/seconds": 1.23, "/runs/1/gib_per_second": 2.5, "/runs/1/done_kib": 2097152}),
    );
}

#[test]
fn nvidia_fs_counters_prove_nvfs_only_where_they_are_on_and_have_moved() {
    let text = sample("nvidia-fs-stats.txt");
    assert_reads(
        &text,
        "nvidia-fs-stats",
        "nvfs",
        "io-errors host-wide-counters ops-is-a-gauge !nvidia-fs-counters-off",
        json!({"/counters/reads/readmib": 1192, "/counters/reads/bandwidth(mib~1s)": 5100, "/gpus/0000:3b:00.0/max_pinned_mib": 16}),
    );
    let off = text
        .replace("Enabled", "Disabled")
        .replace("n=300 ok=298 err=2 readMiB=1192", "err=0")
        .replace("Read=0", "Read=7");
    assert_reads(
        &off,
        "nvidia-fs-stats",
        "unproven",
        "nvidia-fs-counters-off registration-is-not-io !io-errors",
        json!({"/io_stats": false}),
    );
    assert_reads(&text.replace("2.26.6", "2.25.6"), "nvidia-fs-stats", "nvfs", "nvidia-fs-faulty", json!({}));
}

#[test]
fn peer_tables_give_traffic_and_the_nearest_gpu() {
    assert_reads(
        &sample("peer-affinity.txt"),
        "peer_affinity",
        "nvfs",
        "crosses-root-port",
        json!({"/transfers": 100, "/across_root_complex": 30, "/gpus/0/by_distance": {"3": 70}}),
    );
    assert_reads("GPU :0000:3b:00.0 :0 0 70", "peer_affinity", "nvfs", "!crosses-root-port", json!({"/columns": null}));
    assert_reads(
        &sample("peer-distance.txt"),
        "peer_distance",
        "nvfs",
        "!no-shared-root-port !crosses-root-port",
        json!({"/transfers": 10, "/nearest_gpu/0000:3c:00.0": "0000:3b:00.0", "/pairs/1/remote_numa_node": true}),
    );
}

#[test]
fn the_driver_version_tells_the_open_module_from_the_proprietary() {
    assert_reads(
        &sample("driver-version.txt"),
        "driver-version",
        "unproven",
        "proprietary-driver !driver-too-old",
        json!({"/version": "550.54.15"}),
    );
    assert_reads(
        "NVRM version: NVIDIA Open Kernel Module for aarch64  580.65  Release Build",
        "driver-version",
        "unproven",
        "open-driver !proprietary-driver",
        json!({"/version": "580.65", "/open": true}),
    );
}

#[test]
fn a_log_is_judged_process_by_process() {
    let text = sample("cufile-log.txt");
    assert_reads(
        &text,
        "cufile-log",
        "mixed",
        "ext4-not-ordered file-staged several-runs",
        json!({"/errors": 1, "/processes/0/route": "cufile-posix", "/processes/1/route": "nvfs"}),
    );
    let announced: String = text.split_inclusive('\n').take(2).collect();
    let failed = announced
        + " 03-02-2026 09:15:01:8 [pid=900 tid=900] ERROR  cufio:340 cuFileHandleRegister error: internal error\n";
    assert_reads(&failed, "cufile-log", "unproven", "registration-failed", json!({}));
    let mapper = "cufio-fs:268 Unsupported block device: /dev/dm-3";
    assert_reads(mapper, "cufile-log", "unproven", "device-mapper !not-nvme", json!({}));
    assert_reads("cufio-drv:830 running in compatible mode", "cufile-log", "cufile-posix", "compat-mode", json!({}));
}

#[test]
fn a_long_log_keeps_what_its_first_process_proved_and_a_bounded_list() {
    let quiet = |pid| format!(" 03-02-2026 10:00:00:1 [pid={pid} tid={pid}] INFO   cufio:1 started\n");
    let text = sample("cufile-log.txt") + &(1000..6000).map(quiet).collect::<String>();
    assert_reads(
        &text,
        "cufile-log",
        "mixed",
        "ext4-not-ordered",
        json!({"/process_count": 5002, "/processes/256": null}),
    );
}

#[test]
fn cufile_json_reads_whole_cut_short_or_in_part() {
    let text = sample("cufile.json");
    let check = |text: &str, findings, facts| assert_reads(text, "cufile-json", "unproven", findings, facts);
    check(
        &text,
        "compat-forced compat-allowed p2pdma-not-enabled denylisted small-io-staged no-route-counters !cufile-json-invalid",
        json!({"/settings/denylist.mounts": ["/scratch"], "/settings/fs.lustre.posix_gds_min_kb": 16}),
    );
    check(text.split("_addr_list").next().unwrap(), "compat-forced cufile-json-invalid", json!({}));
    check("\"force_compat_mode\": true,", "compat-forced !cufile-json-invalid", json!({}));
    let broken = read(&text.replace("\"allow_compat_mode\": true,", "\"allow_compat_mode\": true"));
    assert!(broken.findings.iter().any(|finding| finding.message.ends_with("line 8.")), "{broken}");
    check(&format!("{}\"allow_compat_mode\": true", "{\"a\":".repeat(5000)), "cufile-json-invalid", json!({}));
}

#[test]
fn text_of_no_known_kind_is_refused_with_the_known_kinds() {
    for text in [
        "",
        "\n\n",
        "Error: n of them\nWrite: to me\nNVMe: a fine drive",
        "{\"name\": \"x\"}",
        "\u{7f}ELF\x01",
        "a? X 5",
    ] {
        let error = explain(text.as_bytes()).unwrap_err().to_string();
        assert!(
            error.contains("gdscheck, gds_stats, gdsio") && error.ends_with("cufile-json, topology, dmesg"),
            "{error}"
        );
    }
}

#[test]
fn a_second_kind_in_one_text_is_named() {
    let explanation = read(&(sample("gdsio.txt") + &sample("gds-stats.txt")));
    assert_eq!((explanation.kind.name(), explanation.route.name()), ("gds_stats", "cufile-posix"));
    assert!(
        explanation.findings.iter().any(|finding| finding.code == "several-kinds" && finding.message.contains("gdsio"))
    );
}

#[track_caller]
fn assert_says(text: &str, code: &str, words: &str) {
    let explanation = read(text);
    let says = |finding: &&gpusluice_provenance::Finding| finding.code == code && finding.message.contains(words);
    assert_eq!(explanation.findings.iter().filter(says).count(), 1, "{text}\n{explanation}");
}

#[test]
fn a_row_that_is_marked_up_still_offers_its_direct_route() {
    for row in [
        "**NVMe : Supported**",
        "**NVMe** : **Supported**",
        "NVMe : _Supported_",
        "**NVMe:** Supported  <-- this one",
        "* `NVMe : Supported`",
        "| NVMe | **Supported** |",
        "<strong>NVMe : Supported</strong>",
    ] {
        assert_says(&format!("NVMeOF : Unsupported\n{row}\n"), "support-is-not-use", "a direct route for nvme.");
    }
}

#[test]
fn gdscheck_says_no_storage_only_where_the_rows_say_so() {
    let says = |text, words| assert_says(text, "support-is-not-use", words);
    says("NVMe : Not Supported", "a direct route for no storage");
    says("GDS release version: 1.15.1.6\nIOMMU: disabled", "has no row");
    says("NVMe : compat\nPanFS : nvfs, compat\nLaterFS : dmabuf, compat", "a direct route for laterfs, panfs.");
    assert_says("NVMe : Unsupported\nNVMe : Supported", "several-runs", "disagree");
}

#[test]
fn gdscheck_names_a_gpu_that_cannot_go_direct() {
    let rows = sample("gdscheck-rows.txt");
    assert_says(&rows.replace("A100 80GB PCIe", "GeForce RTX 4090"), "consumer-gpu", "GeForce RTX 4090");
    assert_says(&rows.replace("supports GDS", "does not support GDS"), "gpu-unsupported", "GPU 0, NVIDIA A100");
    assert_reads(&rows, "gdscheck", "unproven", "!consumer-gpu !gpu-unsupported !several-runs", json!({}));
}

#[test]
fn every_error_in_a_log_is_explained_or_quoted() {
    let stamped = |message: &str| format!(" 03-02-2026 09:15:01:7 [pid=900 tid=900] {message}\n");
    let missing = "ERROR  cufio-fs:79 mount option not found in mount table data device: /dev/nvme3n1";
    for text in [missing.into(), stamped(missing)] {
        assert_reads(&text, "cufile-log", "unproven", "ext4-not-ordered !unknown-error", json!({"/errors": 1}));
    }
    let log = ["ERROR  0:12 the moon is full on fd 7", "DEBUG  0:9 no error", "ERROR  0:12 the moon is full on fd 8"];
    let log = log.map(stamped).concat() + "ERROR cufio:5 the tide is out\n";
    assert_says(&log, "unknown-error", "The first of 2 lines: ERROR 0:12 the moon is full on fd 7");
    assert_says(&log, "unknown-error", "The line: ERROR cufio:5 the tide is out");
    assert_reads(&log, "cufile-log", "unproven", "", json!({"/errors": 3}));
    let many: String = ('a'..='z').map(|letter| stamped(&format!("ERROR  0:1 fault {letter}"))).collect();
    assert_says(&many, "unknown-error", "10 more such lines");
}

#[test]
fn a_key_that_libcufile_passes_over_is_named_with_the_right_one() {
    for (text, words) in [
        (r#"{"properties": {"use_compat_mode": false}}"#, "the key is allow_compat_mode"),
        (r#""use_compat_mode": false,"#, "the key is allow_compat_mode"),
        (r#"{"properties": {"Force-Compat-Mode": true}}"#, "the key is force_compat_mode"),
        (r#"{"block": {"nvme": {"use_pcie_p2pdma": true}}}"#, "the key is use_pci_p2pdma"),
        (r#"{"force_compat_mode": true}"#, "belongs in properties"),
        (r#"{"propertes": {"allow_compat_mode": false}}"#, "belongs in properties"),
        (r#"{"properties": {"cufile_stats": 3}}"#, "belongs in profile"),
    ] {
        assert_says(text, "cufile-json-key-ignored", words);
        assert_reads(text, "cufile-json", "unproven", "!compat-forced !compat-disallowed", json!({}));
    }
    let real = r#"{"properties": {"allow_compat_mode": true, "use_poll_mode": false, "force_odirect_mode": false,
        "rdma_dynamic_routing_order": []}, "fs": {"gpfs": {"gds_async_support": true}}}"#;
    for text in [real, &sample("cufile.json"), r#""cufile_stats": 3"#] {
        assert_reads(text, "cufile-json", "unproven", "!cufile-json-key-ignored", json!({}));
    }
    assert!(!read(r#""rdma_dev_adr_list": ["192.0.2.17"]"#).to_json().contains("192.0"));
}

#[test]
fn the_topology_names_each_gpu_s_nearest_network_cards() {
    let text = sample("topology.txt");
    let facts = json!({
        "/network_card_count": 2, "/gpus/0/nearest_cards": ["mlx5_2"], "/gpus/0/nearest_link": "PXB",
        "/gpus/1/nearest_cards": ["mlx5_2", "mlx5_3"], "/gpus/2/numa_node": 1, "/gpus/2/cores": "16-31,48-63",
    });
    let headless = text.split_once('\n').unwrap().1.to_owned();
    let underlined = text.replacen("GPU0", "[4mGPU0", 1).replace("NUMA ID", "NUMA ID[0m");
    let in_bars = |line: &str| {
        if line.contains('\t') { format!("| {} |\n", line.replace('\t', " | ")) } else { format!("{line}\n") }
    };
    let with_p2p = format!("{text}\n\tGPU0\tGPU1\nGPU0\tX\tOK\nGPU1\tOK\tX\n");
    for text in [headless, underlined, text.lines().map(in_bars).collect(), with_p2p, text] {
        let findings = "no-drives-listed several-numa-nodes no-shared-root-port remote-numa-node";
        assert_reads(&text, "topology", "unproven", findings, facts.clone());
    }
    let alone = "\tGPU0\tCPU Affinity\tNUMA Affinity\nGPU0\t X \t0-15\tN/A\n";
    let facts = json!({"/gpu_count": 1, "/gpus/0/numa_node": null, "/gpus/0/nearest_link": null});
    assert_reads(alone, "topology", "unproven", "!several-numa-nodes !no-shared-root-port", facts);
}

#[test]
fn the_kernel_s_messages_say_whether_nvidia_fs_loaded_in_the_end() {
    let text = sample("dmesg.txt");
    let check = |text: &str, findings, is_loaded: Value| {
        assert_reads(text, "dmesg", "unproven", findings, json!({"/nvidia_fs_loaded": is_loaded}));
    };
    check(&text, "gpu-memory-not-pinned unknown-error silence-is-not-proof open-driver !nvidia-fs-stale", true.into());
    let before = text.split("[  410").next().unwrap();
    check(before, "nvidia-fs-stale !nvidia-fs-symbols-missing !unknown-error", false.into());
    check(&format!("{text}nvidia_fs: driver unloaded successfully"), "nvidia-fs-not-loaded", false.into());
    for (line, findings, is_loaded) in [
        (
            "nvidia_fs: module using GPL-only symbols uses symbols from proprietary module nvidia.",
            "proprietary-driver",
            json!(false),
        ),
        ("nvidia_fs: Unknown symbol nvidia_p2p_put_pages (err -2)", "nvidia-fs-symbols-missing", json!(false)),
        ("nvidia-fs:nvfs_map:1 Error nvfs_setup_shadow_buffer", "shadow-buffer-not-pinned", json!(null)),
        ("DMAR: [DMA Write NO_PASID] Request device [5e:00.0] fault addr 0x1000", "iommu-fault", json!(null)),
    ] {
        check(&format!("Mar 02 10:15:00 node kernel: {line}"), findings, is_loaded);
    }
}
