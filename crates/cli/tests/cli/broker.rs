//! The real broker over files, on a socket of the test's own. Drives are for the lab.

use std::io::{BufRead, BufReader, Read};
use std::path::PathBuf;
use std::process::{Child, Stdio};
use std::time::Duration;

use gpusluice::{DeviceChoice, Mode, TableOptions, VolumeOptions};
use gpusluice_nvme::{Opcode, Status};
use gpusluice_testing::skip;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketAddrUnix, SocketType};
use rustix::process::{Pid, Signal, geteuid, kill_process};

use crate::raw_queue::RawQueue;
use crate::sandbox::{Sandbox, devices, npy, npy_aligned, random};

/// Its folder is apart from the sandbox, since a socket's path must be short.
struct Broker {
    child: Child,
    folder: PathBuf,
}

/// A grant of `files` in the sandbox to whoever runs the test.
fn grant(sandbox: &Sandbox, name: &str, files: &[&str], settings: &str) -> String {
    let files: Vec<_> = files.iter().map(|file| sandbox.path(file)).collect();
    format!("[grants.{name}]\nuser = {}\nfiles = {files:?}\n{settings}\n", geteuid().as_raw())
}

impl Broker {
    fn start(sandbox: &Sandbox, grants: &str) -> Self {
        Self::start_in(tempfile::tempdir().unwrap().keep(), sandbox, grants)
    }

    fn start_in(folder: PathBuf, sandbox: &Sandbox, grants: &str) -> Self {
        Self::start_through("", folder, sandbox, grants)
    }

    fn start_through(wrapper: &str, folder: PathBuf, sandbox: &Sandbox, grants: &str) -> Self {
        std::fs::write(folder.join("grants.toml"), format!("socket = 'socket'\n{grants}")).unwrap();
        let mut command =
            sandbox.shell(&format!("exec {wrapper} \"$0\" broker --config {}/grants.toml", folder.display()));
        command.env_remove("NOTIFY_SOCKET").stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut broker = Self { child: command.spawn().unwrap(), folder };
        if BufReader::new(broker.child.stdout.take().unwrap()).lines().next().is_none() {
            let mut said = String::new();
            broker.child.stderr.take().unwrap().read_to_string(&mut said).unwrap();
            panic!("the broker did not start: {said}");
        }
        broker
    }

    fn socket(&self) -> PathBuf {
        self.folder.join("socket")
    }

    fn at(&self, grant: &str) -> String {
        format!("nvme://{grant}?broker={}", self.socket().display())
    }

    fn end(&mut self, signal: Signal) -> Option<i32> {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
        self.child.wait().unwrap().code()
    }
}

impl Drop for Broker {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
        let _ = std::fs::remove_dir_all(&self.folder);
    }
}

#[track_caller]
fn says(error: impl ToString, phrase: &str) {
    assert!(error.to_string().contains(phrase), "{:?} does not say {phrase:?}", error.to_string());
}

fn writing() -> VolumeOptions {
    VolumeOptions::new().mode(Mode::Update).cache(64 << 10)
}

#[test]
fn put_and_read_reach_just_the_granted_blocks_by_the_granted_route() {
    let (sandbox, new) = (Sandbox::new(), random(200_001));
    for route in ["buffered", "odirect"].into_iter().filter(|route| *route == "buffered" || sandbox.has_drive()) {
        for device in devices() {
            let mut model = random(1 << 20);
            sandbox.write("disk", &model);
            sandbox.write("new", &new);
            let settings = format!("route = '{route}'\naccess = 'write'\nfirst_block = 8\nblock_count = 1024");
            let mut broker = Broker::start(&sandbox, &grant(&sandbox, "part", &["disk"], &settings));
            let part = format!("'{}' --device {device}", broker.at("part"));
            sandbox.json(&format!("put new {part} --offset 1001"));
            model[4096 + 1001..][..new.len()].copy_from_slice(&new);
            assert!(sandbox.read("disk") == model);

            let receipt = sandbox.json(&format!("read {part} --out out"));
            assert!(sandbox.read("out") == model[4096..][..512 << 10]);
            let leg = receipt["legs"].as_array().unwrap().iter().find(|leg| leg["route"] != "gpu-cache").unwrap();
            assert_eq!((&leg["route"], &leg["control"]), (&route.into(), &"gpu-via-host".into()));
            sandbox.refuses(&format!("put new {part} --offset 400k"), 1, &["524288"]);
            sandbox.refuses(&format!("put disk {part}"), 2, &["this very file"]);
            sandbox.refuses(&format!("read {part} --route nvme"), 1, &[&format!("by the route `{route}`")]);
            sandbox.write("policy", "[exclude]\nroutes_other_than = ['nvme']");
            let excluded = sandbox.command(&format!("put new {part} --policy policy")).output().unwrap();
            assert!(excluded.status.code() == Some(4) && sandbox.read("disk") == model);
            assert_eq!(broker.end(Signal::TERM), Some(0));
            sandbox.refuses(&format!("read {part}"), 1, &["no broker is listening"]);
        }
    }
}

#[test]
fn striped_files_read_as_one() {
    let (sandbox, stripe) = (Sandbox::new(), 64 << 10);
    let whole = random(5 * stripe + 777);
    for (place, name) in ["a", "b"].into_iter().enumerate() {
        sandbox.write(name, whole.chunks(stripe).skip(place).step_by(2).collect::<Vec<_>>().concat());
    }
    let broker = Broker::start(&sandbox, &grant(&sandbox, "both", &["a", "b"], "stripe = '64KiB'"));
    sandbox.json(&format!("read '{}' --out out", broker.at("both")));
    assert!(sandbox.read("out") == whole);
    sandbox.refuses(&format!("put out '{}'", broker.at("both")), 1, &["for reading only"]);
    sandbox.refuses(&format!("read '{}'", broker.at("bth")), 1, &["has no grant \"bth\"; it has both"]);
}

#[test]
fn a_table_on_a_grant_gathers_and_scatters_behind_its_header_and_spares_what_follows() {
    let sandbox = Sandbox::new();
    // Enough ids for a batch to be ordered.
    let ids: Vec<i64> = (0..5000).map(|turn| turn * 7 % 40).collect();
    for (row, align) in [(3, 64), (512, 64), (1024, 64), (1300, 64), (2048, 4096)] {
        let (mut rows, behind) = (random(40 * row), random(3000));
        let file = |rows: &[u8]| [npy_aligned("|u1", &format!("(40, {row})"), rows, align), behind.clone()].concat();
        sandbox.write("disk", file(&rows));
        let broker = Broker::start(&sandbox, &grant(&sandbox, "table", &["disk"], "access = 'write'"));
        let table = TableOptions::new().mode(Mode::Update).cache(16 << 10).open(broker.at("table")).unwrap();
        let new = random(3 * row);
        table.scatter(&[39_i64, 0, 17][..], &new).unwrap();
        for (id, new) in [39, 0, 17].into_iter().zip(new.chunks(row)) {
            rows[id * row..][..row].copy_from_slice(new);
        }
        for ids in [&ids[..], &ids[..50]] {
            let mut out = vec![0; ids.len() * row];
            table.gather(ids, &mut out).unwrap();
            assert!(out.chunks(row).zip(ids).all(|(got, id)| got == &rows[*id as usize * row..][..row]), "{row}");
        }
        table.close().unwrap();
        assert!(sandbox.read("disk") == file(&rows), "{row}");
    }
}

#[test]
fn gather_takes_a_grant_and_a_table_stops_when_its_shape_has_changed() {
    let (sandbox, rows) = (Sandbox::new(), random(4000));
    sandbox.write("disk", npy("|u1", "(40, 100)", &rows));
    sandbox.write("ids", "39\n1\n");
    let broker = Broker::start(&sandbox, &grant(&sandbox, "table", &["disk"], ""));
    sandbox.json(&format!("gather '{}' --ids ids --out out.npy", broker.at("table")));
    assert!(sandbox.read("out.npy") == npy("|u1", "(2, 100)", &[&rows[3900..], &rows[100..200]].concat()));

    let table = TableOptions::new().open(broker.at("table")).unwrap();
    table.invalidate().unwrap();
    sandbox.write("disk", npy("|u1", "(80, 50)", &rows));
    says(table.invalidate().unwrap_err(), "its type or shape has changed");
    assert!(table.gather(&[0_i64][..], &mut vec![0; 100]).is_err());
}

#[test]
fn commands_outside_a_grant_are_refused_and_change_nothing() {
    let (sandbox, bytes) = (Sandbox::new(), random(1 << 20));
    sandbox.write("disk", &bytes);
    let part = grant(&sandbox, "part", &["disk"], "access = 'write'\nfirst_block = 100\nblock_count = 1000");
    let others = format!("[grants.others]\nuser = {}\nfile = {:?}\n", geteuid().as_raw() + 1, sandbox.path("disk"));
    let broker = Broker::start(&sandbox, &(part + &others));
    let mut reader = RawQueue::attach(broker.socket(), "part", false).unwrap();
    RawQueue::attach(broker.socket(), "part", true).unwrap().expect_refusals(1000);
    assert_eq!(reader.run(reader.command(Opcode::Write, 0)), Status::WRITE_PROTECTED);
    assert_eq!(reader.run(reader.command(Opcode::Read, 999)), Status::SUCCESS);
    assert!(reader.staging()[..512] == bytes[1099 * 512..][..512] && sandbox.read("disk") == bytes);
    says(RawQueue::attach(broker.socket(), "others", false).err().unwrap(), "has no grant \"others\"");
}

#[test]
fn malformed_messages_and_queues_stop_only_their_own_client() {
    let (sandbox, bytes) = (Sandbox::new(), random(1 << 20));
    sandbox.write("disk", &bytes);
    let mut broker = Broker::start(&sandbox, &grant(&sandbox, "all", &["disk"], ""));
    let attach = |queues: u64, slots: u64| {
        let wish = format!(r#""writable":false,"queues":{queues},"depth":2,"slots":{slots},"slot_bytes":512"#);
        format!(r#"{{"attach":[{{"grant":"all"}},{{{wish}}}]}}"#).into_bytes()
    };
    let messages = [random(100), vec![b'['; 60_000], vec![b' '; 70_000], b"\"report\"".into()];
    for message in messages.into_iter().chain([attach(0, 1), attach(1, 0), attach(u64::MAX, u64::MAX), attach(999, 1)])
    {
        let socket = net::socket(AddressFamily::UNIX, SocketType::SEQPACKET, None).unwrap();
        net::connect(&socket, &SocketAddrUnix::new(broker.socket()).unwrap()).unwrap();
        net::send(&socket, &message, SendFlags::empty()).unwrap();
        for expected in ["hello", "refused"] {
            let mut answer = [0; 1000];
            net::recv(&socket, &mut answer, RecvFlags::empty()).unwrap();
            says(String::from_utf8_lossy(&answer), expected);
        }
    }
    let mut confused = RawQueue::attach(broker.socket(), "all", false).unwrap();
    let mut random = fastrand::Rng::with_seed(1);
    for turn in 0..200_u32 {
        random.fill(confused.memory());
        // Doorbells that are in range, so that the commands are taken.
        confused.memory()[..8].copy_from_slice([turn % 4, random.u32(..5)].map(u32::to_le_bytes).as_flattened());
    }
    sandbox.json(&format!("read '{}' --out out", broker.at("all")));
    assert!(sandbox.read("out") == bytes);
    assert_eq!(broker.end(Signal::TERM), Some(0));
}

#[test]
fn a_user_is_held_to_the_limits_and_a_grant_has_one_writer() {
    let sandbox = Sandbox::new();
    sandbox.write("disk", random(1 << 20));
    let limits = "[limits]\nmemory = '4MiB'\nconnections = 3\nqueues = 4\n";
    let broker = Broker::start(&sandbox, &(grant(&sandbox, "all", &["disk"], "access = 'write'") + limits));
    let open = |options: VolumeOptions| options.open([broker.at("all")]);
    says(open(writing().queues(5)).unwrap_err(), "limit of 4");
    says(open(writing().queues(4).queue_depth(33).line(65536)).unwrap_err(), "limit of 4194304");
    let writer = open(writing()).unwrap();
    says(open(writing()).unwrap_err(), &format!("process {} of user", std::process::id()));
    let readers = [(); 2].map(|()| open(VolumeOptions::new()).unwrap());
    says(open(VolumeOptions::new()).unwrap_err(), "limit of 3 connections");
    writer.close().unwrap();
    open(writing()).unwrap().close().unwrap();
    drop(readers);
}

#[test]
fn a_broker_in_a_container_serves_clients_whose_numbers_it_cannot_see() {
    let (sandbox, new) = (Sandbox::new(), random(4096));
    let container = "unshare --map-current-user --pid --mount-proc --kill-child";
    if !sandbox.shell(&format!("{container} true")).output().unwrap().status.success() {
        return skip(format_args!("`{container}` is not allowed"));
    }
    sandbox.write("disk", random(1 << 20));
    let grants = grant(&sandbox, "all", &["disk"], "access = 'write'");
    let broker = Broker::start_through(container, tempfile::tempdir().unwrap().keep(), &sandbox, &grants);
    let writer = writing().open([broker.at("all")]).unwrap();
    let rival = format!("an unidentified process of user {} is writing it", geteuid().as_raw());
    says(writing().open([broker.at("all")]).unwrap_err(), &rival);
    writer.write(&new, 0).unwrap();
    writer.close().unwrap();
    assert!(sandbox.read("disk")[..new.len()] == new);
}

#[test]
fn a_killed_broker_gives_an_error_keeps_what_was_flushed_and_starts_again() {
    let (sandbox, new) = (Sandbox::new(), random(100_000));
    sandbox.write("disk", random(1 << 20));
    let grants = grant(&sandbox, "all", &["disk"], "access = 'write'");
    let mut broker = Broker::start(&sandbox, &grants);
    let volume = writing().open([broker.at("all")]).unwrap();
    volume.write(&new, 0).and_then(|_| volume.flush()).unwrap();
    sandbox.refuses(&format!("broker --config {}/grants.toml", broker.folder.display()), 1, &["another broker"]);
    broker.end(Signal::KILL);
    says(volume.read_into(&mut vec![0; 512], 900_000).unwrap_err(), "the broker has gone");
    says(volume.close().unwrap_err(), "the broker has gone");

    let again = Broker::start_in(broker.folder.clone(), &sandbox, &grants);
    let (volume, mut read) =
        (VolumeOptions::new().device(DeviceChoice::Cpu).open([again.at("all")]), vec![0; new.len()]);
    volume.unwrap().read_into(&mut read, 0).unwrap();
    assert!(read == new);
}

#[test]
fn a_writer_that_lost_its_turn_keeps_its_lines_unless_another_has_written() {
    for has_rival in [false, true] {
        let sandbox = Sandbox::new();
        sandbox.write("disk", vec![0; 4096]);
        let broker = Broker::start(&sandbox, &grant(&sandbox, "all", &["disk"], "access = 'write'"));
        let open = || writing().deadline(Duration::from_secs(1)).open([broker.at("all")]).unwrap();
        let volume = open();
        volume.write(&vec![1], 0).unwrap();
        kill_process(Pid::from_child(&broker.child), Signal::STOP).unwrap();
        // A volume that has halted gives up its grant, and asks for it again.
        volume.abort();
        let unanswered = volume.invalidate();
        kill_process(Pid::from_child(&broker.child), Signal::CONT).unwrap();
        says(unanswered.unwrap_err(), "did not answer");
        if has_rival {
            let rival = open();
            rival.write(&vec![2], 1).and_then(|_| rival.close()).unwrap();
            says(volume.invalidate().unwrap_err(), "another writer meanwhile, so the writes");
        }
        volume.invalidate().and_then(|()| volume.close()).unwrap();
        assert_eq!(sandbox.read("disk")[..2], if has_rival { [0, 2] } else { [1, 0] });
    }
}

#[test]
fn a_command_gives_up_at_its_deadline_when_storage_stalls() {
    let sandbox = Sandbox::new();
    sandbox.write("drive", random(64 << 20));
    let broker = Broker::start(&sandbox, &grant(&sandbox, "data", &["drive"], ""));
    let words = format!("read '{}' --device cpu --window 4k --out - --deadline 0.2s", broker.at("data"));
    let mut reading = sandbox.command(&words).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    reading.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    kill_process(Pid::from_child(&broker.child), Signal::STOP).unwrap();
    let ended = reading.wait_with_output().unwrap();
    kill_process(Pid::from_child(&broker.child), Signal::CONT).unwrap();
    assert_eq!(ended.status.code(), Some(1));
    says(String::from_utf8_lossy(&ended.stderr), "200ms");
    for wrong in ["0", "-1", "soon", "inf", "5ms"] {
        sandbox.refuses(&format!("read nvme://data --deadline {wrong}"), 2, &["a number of seconds"]);
    }
    sandbox.refuses("read drive --deadline 9", 2, &["is for a grant"]);
}

#[test]
fn bench_reads_a_grant_in_each_pattern_and_never_writes_it() {
    let sandbox = Sandbox::new();
    sandbox.write("disk", random(1 << 20));
    let broker = Broker::start(&sandbox, &grant(&sandbox, "all", &["disk"], "access = 'write'"));
    for (pattern, work) in [("bulk", "read"), ("random", "kernel"), ("chase", "chain")] {
        let report = sandbox.json(&format!("bench '{}' --pattern {pattern} --block 64k --runs 1", broker.at("all")));
        let result = &report["results"][0];
        assert_eq!((&result["work"], &result["medium"]), (&work.into(), &"page-cache".into()));
        assert!(result["bytes"].as_u64().unwrap() >= 1 << 20 && result["seconds"].as_f64().unwrap() > 0.0);
    }
    sandbox.refuses(&format!("bench '{}' --write", broker.at("all")), 2, &["only read"]);
}

#[test]
fn the_doctor_says_what_a_grant_allows() {
    let sandbox = Sandbox::new();
    sandbox.write("disk", random(4096));
    let mut broker = Broker::start(&sandbox, &grant(&sandbox, "all", &["disk"], ""));
    let doctor = |grant: String| sandbox.json(&format!("doctor '{grant}'"));
    let diagnosis = doctor(broker.at("all"));
    assert_eq!(diagnosis["modes"]["relay"]["possible"], true);
    assert_eq!(diagnosis["modes"]["exclusive"]["reason"], "grant-is-relayed");
    assert_eq!(["buffered", "nvme"].map(|route| diagnosis["routes"][route]["possible"] == true), [true, false]);
    says(&diagnosis["findings"], "peer-not-mappable");
    says(&doctor(broker.at("none"))["findings"], "it has all");
    broker.end(Signal::TERM);
    says(&doctor(broker.at(""))["findings"], "no-broker");
}
