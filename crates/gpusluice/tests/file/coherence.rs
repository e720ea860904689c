//! Pinned pages never show a file's old bytes, and a shrinking file is an error and not a signal.

use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use gpusluice::{Device, ErrorKind, Location, Memory, Route, RouteRequest, Stream};
use gpusluice_io::Source;
use gpusluice_io::local::{Direct, LocalFile, write_all_at};

use crate::fixture::{MIB, Sample, assert_same, devices, noise, turn};
use crate::injection::forbidding;
use crate::{by, legs, on_few_cores, open, range, routes};

/// Writes around the page cache, and around this library.
fn overwrite_directly(sample: &Sample, bytes: &[u8]) {
    let (aligned, direct) =
        (Memory::from_bytes(Device::Cpu, bytes).unwrap(), Direct::open(&sample.plain(), true).unwrap());
    // SAFETY: the whole allocation.
    unsafe { write_all_at(direct.file(), aligned.address() as _, bytes.len(), 0) }.unwrap();
}

#[test]
fn a_mapped_read_sees_every_kind_of_change() {
    let (_turn, sample) = (turn(), Sample::new(4 * MIB));
    let other = open(&sample, RouteRequest::Auto);
    type Change<'a> = Box<dyn Fn(&Vec<u8>) + 'a>;
    let mut changes: Vec<Change> = vec![
        Box::new(|bytes| _ = other.write(bytes, 0).unwrap()),
        Box::new(|bytes| std::fs::write(&sample.path, bytes).unwrap()),
    ];
    if sample.has_direct_io() {
        changes.push(Box::new(|bytes| overwrite_directly(&sample, bytes)));
    }
    for device in devices() {
        let (file, memory) = (open(&sample, RouteRequest::Mapped), Memory::new(device, 4 * MIB).unwrap());
        for (seed, change) in changes.iter().cycle().take(4 * changes.len()).enumerate() {
            // Changes come both at once after a read, and after the timestamp has settled.
            std::thread::sleep(std::time::Duration::from_millis(15 * (seed as u64 % 2)));
            file.read_into(&memory, 0).unwrap();
            let bytes = noise(4 * MIB, seed as u64);
            change(&bytes);
            file.read_into(&memory, 0).unwrap();
            assert_same(&memory.to_vec().unwrap(), &bytes);
        }
    }
}

/// Linux stamps a write's start. Only a GPU keeps the pages from before its end, so the version is checked too.
#[test]
fn pages_that_were_pinned_during_a_long_direct_write_are_not_used_after_it() {
    let (_turn, sample) = (turn(), Sample::new(128 * MIB));
    if !sample.has_direct_io() {
        return;
    }
    let (mut seeds, last) = (1.., 127 * MIB);
    for device in devices() {
        let local = Arc::new(LocalFile::new(sample.plain(), false).unwrap());
        let file = by(RouteRequest::Mapped).open(Location::Source("sample".into(), local.clone())).unwrap();
        let memory = Memory::new(device, MIB).unwrap();
        let tail = || file.read_into(&memory, last as u64).map(|_| memory.to_vec().unwrap()).unwrap();
        // Gives a version from the middle of a write, unless this thread was too late for that.
        let race = |seed| {
            let (bytes, old, before) = (noise(128 * MIB, seed), tail(), local.version().unwrap());
            let during = std::thread::scope(|scope| {
                let writer = scope.spawn(|| overwrite_directly(&sample, &bytes));
                while local.version().unwrap() == before && !writer.is_finished() {}
                let during = Some(local.version().unwrap()).filter(|_| tail() == old);
                while !writer.is_finished() {
                    tail();
                }
                during
            });
            assert_same(&tail(), &bytes[last..]);
            during
        };
        match seeds.by_ref().take(39).find_map(race) {
            Some(during) => assert_ne!(local.version().unwrap(), during),
            None => gpusluice_testing::skip("needs a drive on which a read can overtake a long write"),
        }
    }
}

#[test]
fn a_job_uses_pinned_chunks_until_an_earlier_job_writes() {
    let _turn = turn();
    for device in devices() {
        let (sample, fresh, stream) = (Sample::new(8 * MIB), noise(8 * MIB, 1), Stream::new(device).unwrap());
        let file = on_few_cores().open(&sample.path).unwrap();
        let memory = Arc::new(Memory::new(device, 8 * MIB).unwrap());
        file.read_into(&*memory, 0).unwrap();
        let before = file.read_into_async(memory.clone(), 0, &stream).unwrap();
        file.write_async(Arc::new(Memory::from_bytes(device, &fresh).unwrap()), 0, &stream).unwrap();
        let after = file.read_into_async(memory.clone(), 0, &stream).unwrap();
        assert_eq!(legs(&before.wait().unwrap()), [(Route::Mapped, 8 * MIB)]);
        assert_eq!(after.wait().unwrap().bytes_by(Route::Mapped), 0);
        assert_same(&memory.to_vec().unwrap(), &fresh);
    }
}

#[test]
fn reads_of_a_file_that_keeps_shrinking_fail_and_never_signal() {
    let _turn = turn();
    for device in devices() {
        let (sample, stop) = (Sample::new(16 * MIB), AtomicBool::new(false));
        let memory = Memory::new(device, 16 * MIB).unwrap();
        let mut failures = 0;
        std::thread::scope(|scope| {
            scope.spawn(|| {
                for len in
                    [16 << 20, 10].into_iter().cycle().take(100_000).take_while(|_| !stop.load(Ordering::Relaxed))
                {
                    sample.plain().set_len(len).unwrap();
                    std::thread::sleep(std::time::Duration::from_micros(if len == 10 { 300 } else { 1500 }));
                }
            });
            for route in routes(&sample) {
                let file = open(&sample, route);
                failures += (0..40).filter(|_| file.read_into(&memory, 0).is_err()).count();
            }
            stop.store(true, Ordering::Relaxed);
        });
        assert!(failures > 0);
    }
}

/// Truncation zeroes the tail of the last page that stays, and a system call that is copying that page still succeeds.
#[test]
fn a_read_that_races_a_truncation_never_gives_the_zeros_that_it_leaves() {
    let _turn = turn();
    for (device, len) in devices().into_iter().flat_map(|device| [(device, 60 << 10), (device, MIB)]) {
        let (sample, memory) = (Sample::new(len), Memory::new(device, len).unwrap());
        for route in routes(&sample) {
            let file = open(&sample, route);
            for round in 0..60 {
                std::fs::write(&sample.path, &sample.bytes).unwrap();
                let is_cut = AtomicBool::new(false);
                std::thread::scope(|scope| {
                    scope.spawn(|| {
                        std::thread::sleep(std::time::Duration::from_micros(100 + 7 * round));
                        sample.plain().set_len(len as u64 - 4000).unwrap();
                        is_cut.store(true, Ordering::SeqCst);
                    });
                    while let (was_cut, Ok(_)) = (is_cut.load(Ordering::SeqCst), file.read_into(&memory, 0)) {
                        assert!(!was_cut);
                        assert_same(&memory.to_vec().unwrap(), &sample.bytes);
                    }
                });
            }
        }
    }
}

#[test]
fn a_file_that_shrank_since_it_was_pinned_is_past_its_end() {
    let _turn = turn();
    for device in devices() {
        let sample = Sample::new(4 * MIB);
        let (file, memory) = (open(&sample, RouteRequest::Mapped), Memory::new(device, 4 * MIB).unwrap());
        file.read_into(&memory, 0).unwrap();
        sample.plain().set_len(4 * MIB as u64 - 1).unwrap();
        assert!(matches!(file.read_into(&memory, 0).unwrap_err().kind(), ErrorKind::PastEnd { .. }));
    }
}

#[test]
fn an_address_that_is_freed_and_used_again_gets_the_new_bytes() {
    let (_turn, sample) = (turn(), Sample::new(6 * MIB));
    for device in devices() {
        let file = open(&sample, RouteRequest::Auto);
        for offset in 0..4 {
            let memory = Memory::new(device, 5 * MIB).unwrap();
            file.read_into(&memory, offset as u64).unwrap();
            assert_same(&memory.to_vec().unwrap(), &sample.bytes[offset..][..5 * MIB]);
        }
    }
}

/// On NFS, `fstat` first writes out the file's dirty pages.
#[test]
fn a_write_never_asks_for_the_files_times() {
    let sample = Sample::new(MIB);
    let (file, fresh) = (open(&sample, RouteRequest::Auto), noise(100, 1));
    file.write(&fresh, 0).unwrap();
    forbidding(libc::SYS_fstat, libc::EIO, || {
        assert_eq!(file.write(&fresh, 7).unwrap().bytes, 100);
        assert_eq!(file.read_into(&mut vec![0; 9], 0).unwrap_err().raw_os_error(), Some(libc::EIO));
    });
    assert_same(&sample.on_disk()[7..107], &fresh);
}

/// On NFS, a mapping that was made before another client's write goes on showing the old bytes.
#[test]
fn many_small_reads_use_a_new_mapping_after_each_change() {
    let sample = Sample::new(MIB);
    let (file, mut buffer) = (open(&sample, RouteRequest::Buffered), vec![0; 4096 * 16]);
    let ranges: Vec<_> = (0..4096).map(|index| range(index * 256, index * 16, 16)).collect();
    let is_mapped = || std::fs::read_to_string("/proc/self/maps").unwrap().contains(sample.path.to_str().unwrap());
    file.read_ranges(&mut buffer, &ranges).unwrap();
    assert!(is_mapped());
    sample.plain().write_all_at(&[7; 16], 0).unwrap();
    // With `mmap` forbidden, a read that kept the old mapping would leave it there.
    forbidding(libc::SYS_mmap, libc::ENODEV, || _ = file.read_ranges(&mut buffer, &ranges[..512]).unwrap());
    assert!(buffer[..16] == [7; 16] && !is_mapped());
}
