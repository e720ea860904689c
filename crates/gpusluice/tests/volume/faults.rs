//! No fault leaves a kernel waiting, looks like success, or loses a write.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use gpusluice::{ErrorKind, Memory, Mode, RouteRequest, Stream, Volume, VolumeOptions};
use gpusluice_bench::probe::Probe;
use gpusluice_nvme::Opcode;

use crate::rig::{Rig, rigs, run_apart};
use crate::script::{Script, Verb, read, status, write};
use crate::source::Faults;
use crate::storage::Disk;

const SHORT: Duration = Duration::from_millis(150);
/// For a volume that must also work, while a crowd of threads keeps its server waiting for a core.
const FAIR: Duration = Duration::from_secs(1);

fn faulty(options: VolumeOptions, disk: &Disk) -> (Volume, Arc<Faults>) {
    disk.open_faulty(&options.route(RouteRequest::Buffered))
}

/// Threads that wait for completions, for credits and for each other's lines.
fn crowd(rig: Rig) -> Script {
    let mut script = Script::new(rig.full_grid());
    (0..rig.full_grid()).for_each(|thread| _ = script.add_read(Verb::Read, thread * 37 % 50 * 512, 8));
    script
}

#[test]
fn a_server_that_never_answers_gives_an_error_and_the_device_goes_on() {
    for rig in rigs() {
        let disk = Disk::new(1 << 16);
        let (volume, faults) = faulty(rig.options().deadline(FAIR).queues(1).queue_depth(4), &disk);
        faults.stalls.store(true, SeqCst);
        assert_eq!(crowd(rig).run(rig, &volume).statuses(), [status::TIMED_OUT]);
        let error = volume.check().unwrap_err();
        assert!(matches!(error.kind(), ErrorKind::TimedOut(FAIR)) && error.path() == Some(&disk.paths[0]), "{error}");
        faults.stalls.store(false, SeqCst);
        // The late completions must not be taken for answers to new commands.
        assert_eq!(read(rig, &volume, 60 * 512, 8).0, status::TIMED_OUT);
        volume.invalidate().unwrap();
        crowd(rig).run(rig, &volume).assert_read(&disk.bytes);
        volume.close().unwrap();
    }
}

#[test]
fn a_server_that_dies_or_is_aborted_ends_the_waits_before_the_deadline() {
    for (rig, dies) in rigs().flat_map(|rig| [(rig, true), (rig, false)]) {
        let disk = Disk::new(1 << 16);
        let (volume, faults) = faulty(rig.options().deadline(Duration::from_secs(20)), &disk);
        faults.stalls.store(true, SeqCst);
        faults.dies.store(dies, SeqCst);
        let running = crowd(rig).start(rig, &volume);
        faults.wait_for_a_command();
        if !dies {
            volume.abort();
        }
        assert_eq!(running.finish().statuses(), [status::ABORTED]);
        let error = volume.close().unwrap_err().to_string();
        assert!(error.contains(if dies { "server has died" } else { "canceled" }), "{error}");
        faults.stalls.store(false, SeqCst);
    }
}

#[test]
fn a_slow_disk_is_waited_for_beyond_the_deadline_while_it_completes_commands() {
    for rig in rigs() {
        let disk = Disk::new(1 << 16);
        let (volume, faults) = faulty(rig.options().deadline(2 * SHORT).threads(1).queues(1).queue_depth(2), &disk);
        faults.delay.store(rig.pick(50_000, 15_000, 15_000), SeqCst);
        crowd(rig).run(rig, &volume).assert_read(&disk.bytes);
    }
}

#[test]
fn writes_from_before_a_timeout_are_still_flushed() {
    for rig in rigs() {
        let mut disk = Disk::new(1 << 16);
        let (volume, faults) = faulty(rig.options().deadline(FAIR).mode(Mode::Update).cache(512), &disk);
        assert_eq!(write(rig, &volume, 100, b"kept"), status::OK);
        disk.bytes[100..104].copy_from_slice(b"kept");
        faults.stalls.store(true, SeqCst);
        assert_eq!(write(rig, &volume, 5000, b"lost"), status::TIMED_OUT);
        assert!(volume.flush().is_err());
        faults.stalls.store(false, SeqCst);
        assert!(matches!(volume.close().unwrap_err().kind(), ErrorKind::TimedOut(_)));
        assert_eq!(faults.unflushed_writes.load(SeqCst), 0);
        disk.assert_stored();
    }
}

#[test]
fn a_failed_read_reaches_the_host_with_its_file_and_address_and_sticks() {
    for rig in rigs() {
        let disk = Disk::striped(1 << 16, 2, 4096);
        let (volume, faults) = faulty(rig.options().stripe(4096), &disk);
        faults.fail(Opcode::Read, 1);
        assert_eq!(read(rig, &volume, 3 * 4096 + 600, 8).0, status::IO_ERROR);
        assert_eq!(read(rig, &volume, 0, 8).0, status::IO_ERROR);
        faults.fail(Opcode::Read, 0);
        assert_eq!(read(rig, &volume, 0, 8), (status::OK, disk.bytes[..8].to_vec()));
        for error in [volume.check(), volume.flush(), volume.check(), volume.close()].map(Result::unwrap_err) {
            let expected = "read bytes 12800..13312 of the volume, at offset 4608 of the file: injected fault";
            assert!(error.to_string().contains(expected) && error.path() == Some(&disk.paths[1]), "{error}");
        }
    }
}

#[test]
fn flush_and_close_return_only_after_a_flush_command_and_report_its_failure() {
    for (rig, failing) in rigs().flat_map(|rig| [(rig, Opcode::Write), (rig, Opcode::Flush)]) {
        let mut disk = Disk::new(1 << 16);
        let (volume, faults) = faulty(rig.options().mode(Mode::Update), &disk);
        assert_eq!(write(rig, &volume, 0, &[1; 5000]), status::OK);
        volume.flush().unwrap();
        disk.bytes[..5000].fill(1);
        disk.assert_stored();
        // The tenth line is read first, and then there are ten writes and the flush.
        assert_eq!((faults.seen.load(SeqCst), faults.unflushed_writes.load(SeqCst)), (12, 0));
        assert_eq!(volume.receipt().unwrap().bytes_by(gpusluice::Route::Buffered), 5000);

        assert_eq!(write(rig, &volume, 0, &[2; 512]), status::OK);
        faults.fail(failing, 1);
        assert!(volume.invalidate().is_err());
        assert_eq!(read(rig, &volume, 0, 2).1, [2, 2]);
        let cause = if failing == Opcode::Flush { "an earlier flush failed" } else { "injected fault" };
        assert!(volume.close().unwrap_err().to_string().contains(cause));
    }
}

#[test]
fn a_flush_succeeds_once_storage_takes_the_lines_that_it_refused() {
    for rig in rigs() {
        let mut disk = Disk::new(1 << 16);
        let (volume, faults) = faulty(rig.options().mode(Mode::Update), &disk);
        disk.bytes[..9000].fill(1);
        assert_eq!(write(rig, &volume, 0, &[1; 9000]), status::OK);
        faults.fail(Opcode::Write, 1);
        (0..2).for_each(|_| assert!(volume.flush().unwrap_err().to_string().contains("injected fault")));
        faults.fail(Opcode::Write, 0);
        volume.flush().unwrap();
        disk.assert_stored();
        volume.close().unwrap();
    }
}

#[test]
fn close_reports_a_lost_write_before_an_earlier_bad_call() {
    for rig in rigs() {
        let disk = Disk::new(1 << 16);
        let (volume, faults) = faulty(rig.options().mode(Mode::Update), &disk);
        assert_eq!(
            (read(rig, &volume, 1 << 20, 8).0, write(rig, &volume, 0, &[2; 512])),
            (status::OUT_OF_RANGE, status::OK)
        );
        faults.fail(Opcode::Write, 1);
        assert!(volume.close().unwrap_err().to_string().contains("injected fault"));
    }
}

#[test]
fn bad_calls_move_nothing_and_reach_the_host() {
    for rig in rigs() {
        let disk = Disk::new(1000);
        let volume = rig.options().open(&disk.paths).unwrap();
        assert_eq!(read(rig, &volume, 1000, 0).0, status::OK);
        for (verb, address) in
            [Verb::Read, Verb::WarpRead].into_iter().flat_map(|verb| [(verb, 993), (verb, usize::MAX - 3)])
        {
            let script = Script::single(verb, address, &[7; 8]).run(rig, &volume);
            assert_eq!(
                (script.calls[0].status, &script.buffers[script.calls[0].bytes()]),
                (status::OUT_OF_RANGE, &[7; 8][..])
            );
        }
        assert!(
            matches!(volume.check().unwrap_err().kind(), ErrorKind::PastEnd { range, len: 1000 } if *range == (993..1001))
        );
        volume.invalidate().unwrap();
        assert_eq!(write(rig, &volume, 0, b"no"), status::READ_ONLY);
        assert!(volume.close().unwrap_err().to_string().contains("open for reading"));
        disk.assert_stored();
    }
}

#[test]
fn a_file_that_shrinks_gives_an_error_and_is_not_lengthened_again() {
    for rig in rigs() {
        let disk = Disk::new(1 << 16);
        let volume = rig.options().mode(Mode::Update).open(&disk.paths).unwrap();
        assert_eq!((read(rig, &volume, 0, 8).0, write(rig, &volume, 50_000, b"x")), (status::OK, status::OK));
        std::fs::File::options().write(true).open(&disk.paths[0]).unwrap().set_len(8192).unwrap();
        assert_eq!(read(rig, &volume, 40_000, 8).0, status::IO_ERROR);
        assert!(matches!(volume.close().unwrap_err().kind(), ErrorKind::Changed(_)));
        assert_eq!(std::fs::metadata(&disk.paths[0]).unwrap().len(), 8192);
    }
}

#[test]
fn calls_that_wait_for_a_waiting_kernel_do_not_hold_up_its_server() {
    for rig in rigs() {
        let disk = Disk::new(1 << 16);
        let (volume, faults) = faulty(rig.options(), &disk);
        let other = rig.options().open(&disk.paths).unwrap();
        let [freed, filled] = [(); 2].map(|()| Memory::new(rig.device(), 4096).unwrap());
        let stream = Stream::new(rig.device()).unwrap();
        faults.stalls.store(true, SeqCst);
        std::thread::scope(|scope| {
            let faults = &faults;
            scope.spawn(move || (faults.wait_for_a_command(), drop(freed)));
            let prober = scope.spawn(|| (faults.wait_for_a_command(), Probe::chase(1, 512).run(&other).unwrap()));
            scope.spawn(|| {
                faults.wait_for_a_command();
                // SAFETY: the memory outlives the stream's work.
                (0..3000).for_each(|_| unsafe { stream.fill(filled.address(), 0, 4096) }.unwrap());
                stream.synchronize().unwrap();
            });
            scope
                .spawn(|| (faults.wait_for_a_command(), std::thread::sleep(SHORT), faults.stalls.store(false, SeqCst)));
            crowd(rig).run(rig, &volume).assert_read(&disk.bytes);
            // ThreadSanitizer does not see the scope's own wait.
            prober.join().unwrap();
        });
    }
}

#[test]
fn the_same_holds_with_blocking_launches_and_one_connection() {
    for rig in rigs().filter(|rig| matches!(rig, Rig::Gpu(_))) {
        rig.kernel();
        let test = "faults::calls_that_wait_for_a_waiting_kernel_do_not_hold_up_its_server";
        std::thread::scope(|scope| {
            for name in ["CUDA_LAUNCH_BLOCKING", "CUDA_DEVICE_MAX_CONNECTIONS"] {
                scope.spawn(move || run_apart(test, &[(name, "1")]));
            }
        });
    }
}

#[test]
fn a_kernel_that_fails_is_an_error_and_not_zeros() {
    for _ in rigs().filter(|rig| matches!(rig, Rig::Gpu(_))) {
        run_apart("faults::a_kernel_traps", &[]);
    }
}

#[test]
#[ignore = "it ruins the CUDA context, so another test runs it in a process of its own"]
fn a_kernel_traps() {
    for rig in rigs().filter(|rig| matches!(rig, Rig::Gpu(_))) {
        let disk = Disk::new(4096);
        let volume = rig.options().mode(Mode::Update).open(&disk.paths).unwrap();
        let _running = Script::single(Verb::Trap, 0, &[]).start(rig, &volume);
        for result in [volume.check(), volume.flush(), volume.close()] {
            assert!(matches!(result.unwrap_err().kind(), ErrorKind::Device(_)));
        }
    }
}
