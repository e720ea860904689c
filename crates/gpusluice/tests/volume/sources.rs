//! One source that is no file serves every kind of object.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use gpusluice::checkpoint::Checkpoint;
use gpusluice::io::Opcode;
use gpusluice::{ErrorKind, FileOptions, Layout, Location, Memory, Mode, RouteRequest, Stream, TableOptions};

use crate::rig::{Rig, rigs};
use crate::script::{read, status, write};
use crate::source::{Faults, MemorySource};
use crate::storage::Random;

fn in_memory(bytes: &[u8]) -> (Location, Arc<MemorySource>, Arc<Faults>) {
    let faults = Arc::new(Faults { shuffles: true.into(), ..Faults::default() });
    let source = MemorySource::new(bytes.into(), &faults);
    (Location::Source("in memory".into(), source.clone()), source, faults)
}

fn each_device() -> impl Iterator<Item = Rig> {
    rigs().filter(|rig| *rig != Rig::Warps)
}

#[test]
fn a_file_reads_and_writes_it_blocking_and_in_stream_order() {
    for device in each_device().map(Rig::device) {
        let mut bytes = Random(1).bytes((5 << 20) + 77);
        let (location, source, faults) = in_memory(&bytes);
        let (file, stream) =
            (FileOptions::new().mode(Mode::Update).open(location).unwrap(), Stream::new(device).unwrap());
        let [first, second] = [(); 2].map(|()| Arc::new(Memory::new(device, 3 << 20).unwrap()));
        assert_eq!(file.read_into(&*first, 5).unwrap().bytes, 3 << 20);
        file.read_into_async(second.clone(), 1001, &stream).unwrap().wait().unwrap();
        let (from_5, from_1001) = (bytes[5..][..3 << 20].to_vec(), bytes[1001..][..3 << 20].to_vec());
        assert!(first.to_vec().unwrap() == from_5 && second.to_vec().unwrap() == from_1001);

        file.write(&*first, 0).unwrap();
        file.write_async(second, 4 << 20, &stream).unwrap().wait().unwrap();
        bytes[..3 << 20].copy_from_slice(&from_5);
        bytes.splice(4 << 20.., from_1001);
        file.sync().unwrap();
        assert!(source.bytes() == bytes && faults.unflushed_writes.load(SeqCst) == 0);

        faults.fail(Opcode::Read, 1);
        let error = file.read_into(&*first, 0).unwrap_err().to_string();
        assert!(error.starts_with("in memory: ") && error.contains("injected fault"), "{error}");
    }
}

#[test]
fn a_checkpoint_loads_from_it_until_it_is_written() {
    for device in each_device().map(Rig::device) {
        let header = br#"{"a":{"dtype":"U8","shape":[7],"data_offsets":[0,7]},
            "b":{"dtype":"F32","shape":[1000,1000],"data_offsets":[7,4000007]}}"#;
        let data = Random(4).bytes(4_000_007);
        let (location, ..) = in_memory(&[&(header.len() as u64).to_le_bytes()[..], header, &data].concat());
        let checkpoint = Checkpoint::open(&location).unwrap();
        let loaded = checkpoint.load(device).unwrap();
        assert!(loaded["a"].to_vec().unwrap() == data[..7] && loaded["b"].to_vec().unwrap() == data[7..]);

        FileOptions::new().mode(Mode::Update).open(location).unwrap().write(&loaded["a"], 1000).unwrap();
        assert!(matches!(checkpoint.load(device).unwrap_err().kind(), ErrorKind::Changed(_)));
    }
}

#[test]
fn a_table_gathers_from_it_and_scatters_to_it_without_touching_what_follows_the_rows() {
    for device in each_device().map(Rig::device) {
        let header = Layout::new("uint8".parse().unwrap(), vec![100, 30], 0).unwrap().npy_header(64);
        let mut bytes = [header.clone(), Random(2).bytes(3000 + 200)].concat();
        let row = |id: i64| header.len() + 30 * id as usize..header.len() + 30 * (id as usize + 1);
        let (location, source, _) = in_memory(&bytes);
        let table = TableOptions::new().device(device).mode(Mode::Update).open(location).unwrap();
        let (ids, mut rows) = ([99_i64, 0, 17], [0; 90]);
        table.gather(&ids[..], &mut rows[..]).unwrap();
        assert_eq!(rows[..], ids.map(|id| &bytes[row(id)]).concat());

        table.scatter(&ids[..], &[7; 90][..]).unwrap();
        table.close().unwrap();
        ids.into_iter().for_each(|id| bytes[row(id)].fill(7));
        assert_eq!(source.bytes(), bytes);
    }
}

#[test]
fn a_flush_writes_a_full_cache_back_in_the_order_of_the_file() {
    let bytes = Random(5).bytes(63 * 512);
    let (location, source, faults) = in_memory(&vec![0; bytes.len()]);
    let rig = Rig::Threads;
    let volume = rig.options().mode(Mode::Update).line(512).cache(32 << 10).open([&location]).unwrap();
    assert_eq!(write(rig, &volume, 0, &bytes), status::OK);
    faults.written_at.lock().clear();
    volume.flush().unwrap();
    let written_at = faults.written_at.lock().clone();
    assert!(written_at.len() > 50 && written_at[..written_at.len() - 2].is_sorted(), "{written_at:?}");
    assert_eq!(source.bytes(), bytes);
}

#[test]
fn a_volume_tells_its_own_writes_to_it_from_those_of_others() {
    for rig in rigs() {
        let mut bytes = Random(3).bytes(10_000);
        let (location, source, _) = in_memory(&bytes);
        let volume = rig.options().mode(Mode::Update).open([&location]).unwrap();
        assert_eq!(write(rig, &volume, 9996, b"ours"), status::OK);
        volume.flush().unwrap();
        bytes[9996..].copy_from_slice(b"ours");
        assert_eq!(read(rig, &volume, 0, 10_000), (status::OK, bytes.clone()));

        FileOptions::new().mode(Mode::Update).open(&location).unwrap().write(&b"theirs"[..], 0).unwrap();
        bytes[..6].copy_from_slice(b"theirs");
        assert!(matches!(volume.check().unwrap_err().kind(), ErrorKind::Changed(_)));
        volume.invalidate().unwrap();
        assert_eq!(read(rig, &volume, 0, 10_000).1, bytes);
        volume.close().unwrap();
        assert_eq!(source.bytes(), bytes);

        for route in [RouteRequest::Mapped, RouteRequest::Odirect] {
            let error = rig.options().route(route).open([&location]).unwrap_err();
            assert!(error.to_string().contains("not a local file"), "{error}");
        }
    }
}
