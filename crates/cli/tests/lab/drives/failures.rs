//! Bad media, a drive that hangs, and either side being killed.

use std::fs;
use std::process::Stdio;
use std::time::Duration;

use gpusluice::ErrorKind;
use rustix::process::Signal;

use super::{FAULTY, PLAIN, SLOW, STUCK};
use crate::guest::*;

const MODES: [&str; 2] = ["relay", "exclusive"];
const FLUSHED: usize = 200_000;
/// Where a write of 6 MiB starts, which the slow drive needs six seconds for.
const LONG_WRITE: usize = 1 << 20;

fn wait_until_it_has_begun(bytes: &[u8]) {
    let page = |offset: usize| {
        let mut page = [0; 4096];
        std::os::unix::fs::FileExt::read_exact_at(&fs::File::open("/images/slow").unwrap(), &mut page, offset as u64)
            .unwrap();
        page
    };
    wait_until("the write has begun", || {
        (0..8).any(|line| page(LONG_WRITE + (line << 16)) == bytes[line << 16..][..4096])
    });
}

in_the_lab! {
    fn a_media_error_reaches_the_caller_with_its_address() {
        for mode in MODES {
            let _broker = Broker::start(&grant("faulty", &[FAULTY], mode, ""));
            let volume = open(&options(), "faulty").unwrap();
            let error = read(&volume, 3990 * 512, 20 * 512).unwrap_err();
            says(&error, "nvme://faulty: cannot read bytes 2048000..2048512 of the volume, at block 4000 of its share of drive 0000:00:0b.0");
            says(&error, "unrecovered read error");
            as_user(ALICE, || volume.invalidate()).unwrap();
            assert!(read(&volume, 4001 * 512, 5000).unwrap() == image("faulty")[4001 * 512..][..5000]);
            volume.write(&[1_u8; 512][..], 5000 * 512).unwrap();
            let error = as_user(ALICE, || volume.close()).unwrap_err();
            says(&error, "write back bytes 2560000..2560512 of the volume, at block 5000");
            says(&error, "write fault");
        }
    }

    fn a_drive_that_hangs_is_reset_and_its_commands_fail() {
        let _broker = Broker::start(&format!("timeout_seconds = 2\n{}", grant("stuck", &[STUCK], "relay", "")));
        let mut client = as_user(ALICE, || crate::raw_queue::RawQueue::attach(SOCKET, "stuck", true)).unwrap();
        let write = client.command(gpusluice_nvme::Opcode::Write, 0);
        let long = gpusluice_nvme::Command { last_block: 15, prp: [write.prp[0], write.prp[0] + 4096], ..write };
        // The first uses up eight seconds of the drive's allowance.
        assert_eq!([client.run(long), client.run(long)], [gpusluice_nvme::Status::SUCCESS, gpusluice_nvme::Status::ABORTED]);
        wait_until("the broker says so", || Broker::log().contains("a command took more than 2s, so it was reset"));
        assert_eq!(client.run(client.command(gpusluice_nvme::Opcode::Read, 100)), gpusluice_nvme::Status::SUCCESS);
        assert!(client.staging()[..512] == image("stuck")[100 * 512..][..512]);
    }

    fn a_client_that_is_killed_loses_no_flushed_write_and_the_next_one_works() {
        for (seed, mode) in (10..).zip(MODES) {
            let _broker = Broker::start(&grant("slow", &[SLOW], mode, ""));
            let bytes = random_bytes(seed, 6 << 20);
            fs::write("/tmp/short", &bytes[..FLUSHED]).unwrap();
            fs::write("/tmp/long", &bytes).unwrap();
            succeed(gpusluice("put /tmp/short nvme://slow"));
            let mut writer = gpusluice("put /tmp/long nvme://slow --offset 1M").stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
            wait_until_it_has_begun(&bytes);
            writer.kill().unwrap();
            assert_eq!(writer.wait().unwrap().code(), None, "it had finished");

            let volume = open(&options().line(65536), "slow").unwrap();
            says(Broker::log(), &format!("process {} (gpusluice) of user 1000: left", writer.id()));
            let on_disk = image("slow");
            assert!(on_disk[..FLUSHED] == bytes[..FLUSHED] && on_disk[LONG_WRITE..][..bytes.len()] != bytes);
            assert!(read(&volume, 0, on_disk.len()).unwrap() == on_disk);
            volume.close().unwrap();
        }
    }

    fn a_broker_that_is_killed_gives_an_error_and_the_next_start_works() {
        for (seed, mode) in (20..).zip(MODES) {
            let grants = grant("slow", &[SLOW], mode, "");
            let (mut broker, bytes) = (Broker::start(&grants), random_bytes(seed, 6 << 20));
            // An error that came from the deadline would be another one.
            let volume = open(&options().line(65536).deadline(Duration::from_secs(20)), "slow").unwrap();
            volume.write(&bytes[..FLUSHED], 0).and_then(|_| volume.flush()).unwrap();
            let error = std::thread::scope(|scope| {
                let writer = scope.spawn(|| volume.write(&bytes, LONG_WRITE as u64));
                wait_until_it_has_begun(&bytes);
                broker.end(Signal::KILL);
                writer.join().unwrap().unwrap_err()
            });
            says(error, "the broker has gone");
            says(as_user(ALICE, || volume.close()).unwrap_err(), "the broker has gone");
            assert!(image("slow")[..FLUSHED] == bytes[..FLUSHED]);

            assert_eq!(driver_of(SLOW).unwrap(), "vfio-pci");
            let broker = Broker::start(&grants);
            assert!(succeed(gpusluice("read nvme://slow --size 200000 --out -")) == bytes[..FLUSHED]);
            drop(broker);
            assert_eq!(driver_of(SLOW).unwrap(), "nvme");
        }
    }

    fn a_relay_that_is_stopped_meets_the_deadline_and_no_write_is_lost() {
        let broker = Broker::start(&grant("plain", &[PLAIN], "relay", ""));
        let volume = open(&options().deadline(Duration::from_secs(2)), "plain").unwrap();
        let bytes = random_bytes(3, 4096);
        volume.write(&bytes, 8192).unwrap();
        broker.signal(Signal::STOP);
        wait_until("the broker has stopped", || broker.is_stopped());
        assert!(matches!(volume.flush().unwrap_err().kind(), ErrorKind::TimedOut(_)));
        broker.signal(Signal::CONT);
        as_user(ALICE, || volume.invalidate().and_then(|()| volume.close())).unwrap();
        assert!(image("plain")[8192..][..4096] == bytes);
    }

    fn an_ending_broker_names_the_process_that_still_holds_a_drive() {
        let grants = grant("plain", &[PLAIN], "exclusive", "") + &grant("slow", &[SLOW], "relay", "");
        let mut broker = Broker::start(&grants);
        let volumes = ["plain", "slow"].map(|name| open(&options(), name).unwrap());
        assert_eq!(broker.end(Signal::TERM), Some(1));
        let holder = format!("it is still held by process {} (lab)", std::process::id());
        says(Broker::log(), &format!("drive 0000:00:04.0 was not given back to the kernel: {holder}"));
        assert_eq!([PLAIN, SLOW].map(|drive| driver_of(drive).unwrap()), ["vfio-pci", "nvme"]);
        says(Broker::refusal(&grants), &holder);
        for volume in volumes {
            says(read(&volume, 0, 512).unwrap_err(), "the broker has gone");
            assert!(volume.close().is_err());
        }
        drop(Broker::start(&grants));
        assert_eq!(driver_of(PLAIN).unwrap(), "nvme");
    }
}
