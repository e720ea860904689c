//! The guest as its tests see it: its users, its disk images, and a broker in a process of its own.

use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Output, Stdio};
use std::time::{Duration, Instant};

use gpusluice::{DeviceChoice, Mode, Receipt, Volume, VolumeOptions};
use rustix::process::{Gid, Pid, Signal, Uid, kill_process};
use rustix::thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid};

pub const ALICE: u32 = 1000;
/// He is in the group `readers`.
pub const BOB: u32 = 1001;
pub const SOCKET: &str = "/run/gpusluice/broker.sock";
const LOG: &str = "/tmp/broker.log";

/// Runs `work` on a thread that is `user`'s and has no capability, as are the threads that it starts.
pub fn as_user<T: Send>(user: u32, work: impl FnOnce() -> T + Send) -> T {
    let (uid, gid) = (Uid::from_raw(user), Gid::from_raw(user));
    let unprivileged = || {
        set_thread_groups(&if user == BOB { vec![Gid::from_raw(2000)] } else { Vec::new() }).unwrap();
        set_thread_res_gid(gid, gid, gid).unwrap();
        set_thread_res_uid(uid, uid, uid).unwrap();
        assert!(fs::File::open(format!("{SOCKET}.lock")).is_err());
        work()
    };
    std::thread::scope(|scope| scope.spawn(unprivileged).join().unwrap())
}

/// The command, for Alice to run.
pub fn gpusluice(arguments: &str) -> Command {
    let mut command = Command::new("gpusluice");
    command.args(arguments.split(' ')).uid(ALICE).gid(ALICE);
    command
}

pub fn succeed(mut command: Command) -> Vec<u8> {
    let Output { status, stdout, stderr } = command.output().unwrap();
    assert!(status.success(), "{command:?}: {}{}", String::from_utf8_lossy(&stdout), String::from_utf8_lossy(&stderr));
    stdout
}

pub fn json(arguments: &str) -> serde_json::Value {
    serde_json::from_slice(&succeed(gpusluice(&format!("--json {arguments}")))).unwrap()
}

pub fn shell(script: &str) -> String {
    let mut command = Command::new("sh");
    command.args(["-ec", script]);
    String::from_utf8(succeed(command)).unwrap().trim().into()
}

pub fn wait_until(what: &str, mut is_so: impl FnMut() -> bool) {
    let started = Instant::now();
    while !is_so() {
        assert!(started.elapsed() < Duration::from_secs(60), "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// The host's file behind a namespace, as it is now. No NVMe controller takes part in reading it.
pub fn image(name: &str) -> Vec<u8> {
    fs::read(Path::new("/images").join(name)).unwrap()
}

pub fn random_bytes(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

pub fn driver_of(drive: &str) -> Option<String> {
    Some(fs::read_link(format!("/sys/bus/pci/devices/0000:{drive}/driver")).ok()?.file_name()?.to_str()?.into())
}

/// The kernel's device for a drive's first namespace, once it has found it.
pub fn disk_of(drive: &str) -> String {
    let find = || {
        shell(&format!(
            "ls /sys/bus/pci/devices/0000:{drive}/nvme/* 2>/dev/null | sed -n '/^nvme.*n1$/s/c[0-9]*n/n/;/^nvme.*n1$/p'"
        ))
    };
    wait_until("the kernel has the drive", || find().starts_with("nvme") && Path::new("/dev").join(find()).exists());
    format!("/dev/{}", find())
}

/// A grant to Alice, with further lines of `settings`.
pub fn grant(name: &str, drives: &[&str], mode: &str, settings: &str) -> String {
    format!("[grants.{name}]\nuser = 'alice'\ndrives = {drives:?}\nmode = '{mode}'\naccess = 'write'\n{settings}\n")
}

pub fn options() -> VolumeOptions {
    VolumeOptions::new().device(DeviceChoice::Cpu).mode(Mode::Update).cache(128 << 10)
}

pub fn open(options: &VolumeOptions, grant: &str) -> gpusluice::Result<Volume> {
    as_user(ALICE, || options.open([format!("nvme://{grant}")]))
}

pub fn read(volume: &Volume, offset: usize, len: usize) -> gpusluice::Result<Vec<u8>> {
    let mut bytes = vec![0; len];
    volume.read_into(&mut bytes, offset as u64).map(|_| bytes)
}

/// As in `nvme gpu-via-host`, for each leg but the cache's.
pub fn legs(receipt: &Receipt) -> Vec<String> {
    let legs = receipt.legs.iter().map(|leg| format!("{} {}", leg.route, leg.control));
    legs.filter(|leg| !leg.starts_with("gpu-cache")).collect()
}

/// Reads and writes ranges at random as Alice, beside a plain copy of `on_disk`, which must then be what it has become.
pub fn exercise(options: &VolumeOptions, grant: &str, on_disk: impl Fn() -> Vec<u8>) -> Receipt {
    let mut model = on_disk();
    let receipt = as_user(ALICE, || {
        let (volume, mut random) = (options.open([format!("nvme://{grant}")]).unwrap(), fastrand::Rng::with_seed(7));
        assert_eq!(volume.len(), model.len() as u64);
        for turn in 0..24 {
            let len = random.usize(1..(40 * volume.line() as usize).min(200_000));
            let start = [0, 0, model.len() - len, model.len() - len]
                .get(turn)
                .copied()
                .unwrap_or_else(|| random.usize(..model.len() - len));
            if turn % 2 == 0 {
                assert!(read(&volume, start, len).unwrap() == model[start..][..len], "{grant}: {len} bytes at {start}");
            } else {
                random.fill(&mut model[start..][..len]);
                volume.write(&model[start..][..len], start as u64).unwrap();
            }
        }
        volume.close().unwrap();
        volume.receipt().unwrap()
    });
    assert!(on_disk() == model, "{grant}: the image is not what was written");
    receipt
}

#[track_caller]
pub fn says(text: impl ToString, phrase: &str) {
    assert!(text.to_string().contains(phrase), "{:?} does not say {phrase:?}", text.to_string());
}

pub struct Broker(Child);

impl Broker {
    /// The error is what it said.
    pub fn try_start(grants: &str) -> Result<Self, String> {
        fs::write("/tmp/grants.toml", grants).unwrap();
        let mut command = Command::new("gpusluice");
        command.args(["broker", "--config", "/tmp/grants.toml"]);
        let mut child = command.stdout(Stdio::piped()).stderr(fs::File::create(LOG).unwrap()).spawn().unwrap();
        if BufReader::new(child.stdout.take().unwrap()).lines().next().is_some() {
            return Ok(Self(child));
        }
        assert_eq!(child.wait().unwrap().code(), Some(1), "{}", Self::log());
        Err(Self::log())
    }

    pub fn start(grants: &str) -> Self {
        Self::try_start(grants).unwrap()
    }

    pub fn refusal(grants: &str) -> String {
        Self::try_start(grants).err().expect("the broker started")
    }

    pub fn log() -> String {
        fs::read_to_string(LOG).unwrap()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.0), signal).unwrap();
    }

    pub fn is_stopped(&self) -> bool {
        shell(&format!("cut -d ' ' -f 3 /proc/{}/task/*/stat | sort -u", self.0.id())) == "T"
    }

    pub fn end(&mut self, signal: Signal) -> Option<i32> {
        self.signal(signal);
        self.0.wait().unwrap().code()
    }
}

impl Drop for Broker {
    fn drop(&mut self) {
        if self.0.try_wait().unwrap().is_none() {
            self.signal(Signal::CONT);
            let status = self.end(Signal::TERM);
            if std::thread::panicking() {
                return eprintln!("{}", Self::log());
            }
            assert_eq!(status, Some(0), "{}", Self::log());
        }
    }
}
