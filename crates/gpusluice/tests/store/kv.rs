use std::sync::Arc;
use std::time::Duration;

use gpusluice::kv::{Blocks, KvOptions};
use gpusluice::{Memory, Stream};

use crate::fixture::{Hold, KIB, assert_same, devices, noise, turn};

const SIZE: usize = 300 * KIB;

#[test]
fn a_get_passes_a_queued_put_of_another_key_and_follows_one_of_its_own() {
    let _turn = turn();
    for device in devices() {
        let (folder, bytes) = (tempfile::tempdir().unwrap(), noise(3 * SIZE, 0));
        let store = KvOptions::new().block_bytes(SIZE as u64).open(folder.path()).unwrap();
        let (writing, reading) = (Stream::new(device).unwrap(), Stream::new(device).unwrap());
        let source = Arc::new(Memory::from_bytes(device, &bytes).unwrap());
        let out = Arc::new(Memory::new(device, 3 * SIZE).unwrap());
        let slot = |memory: &Arc<Memory>, slot| Blocks::paged([slot]).layer(memory.clone(), SIZE as u64);
        store.put_async(&["a"], slot(&source, 0), &writing).unwrap().wait().unwrap();

        let hold = Hold::on(&writing);
        let queued = store.put_async(&["b"], slot(&source, 1), &writing).unwrap();
        assert_eq!(store.put(&["c"], slot(&source, 2)).unwrap(), [true]);
        assert_eq!(store.longest_prefix(&["a", "b", "c"]).unwrap(), 3);
        assert_eq!(store.get(&["a", "c"], Blocks::paged([0, 2]).layer(&*out, SIZE as u64)).unwrap(), [true; 2]);
        let following = store.get_async(&["b"], slot(&out, 1), &reading).unwrap();
        assert!(following.wait_for(Duration::from_millis(50)).is_none() && !queued.done());
        drop(hold);
        reading.synchronize().unwrap();
        assert_same(&out.to_vec().unwrap(), &bytes);
        assert_eq!([following.wait().unwrap(), queued.wait().unwrap()], [[true]; 2]);
    }
}

#[test]
fn a_block_that_a_queued_get_will_read_is_not_evicted() {
    let _turn = turn();
    for device in devices() {
        let (folder, first) = (tempfile::tempdir().unwrap(), noise(SIZE, 0));
        let store = KvOptions::new().block_bytes(SIZE as u64).capacity(2 * SIZE as u64).open(folder.path()).unwrap();
        let (stream, out) = (Stream::new(device).unwrap(), Arc::new(Memory::new(device, SIZE).unwrap()));
        store.put(&["first"], Blocks::rows(&Memory::from_bytes(device, &first).unwrap())).unwrap();
        // The first call loads kernels, which would wait for the one that holds the stream.
        let warm_up = Arc::new(Memory::new(device, SIZE).unwrap());
        store.get_async(&["first"], Blocks::rows(warm_up.clone()), &stream).unwrap().wait().unwrap();
        let hold = Hold::on(&stream);
        let get = store.get_async(&["first"], Blocks::rows(out.clone()), &stream).unwrap();
        for seed in 1..4 {
            assert_eq!(store.put(&[[seed]], Blocks::rows(&noise(SIZE, seed.into()))).unwrap(), [true]);
        }
        assert!(!get.done());
        drop(hold);
        assert_eq!((get.wait().unwrap(), store.stats().unwrap().evicted), (vec![true], 2));
        assert_same(&out.to_vec().unwrap(), &first);
    }
}

#[test]
fn opening_a_pager_leaves_a_writer_of_the_blocks_alone() {
    let (_turn, folder) = (turn(), tempfile::tempdir().unwrap());
    let store = KvOptions::new().block_bytes(512).capacity(4096).open(folder.path()).unwrap();
    let put = |key: u32| store.put(&[key.to_le_bytes()], Blocks::rows(&[7; 512][..])).unwrap();
    put(0);
    let options = gpusluice::VolumeOptions::new().device(gpusluice::DeviceChoice::Cpu).cache(0);
    std::thread::scope(|scope| {
        let opening = scope.spawn(|| (0..300).for_each(|_| store.pager(options.clone()).unwrap().close().unwrap()));
        (1..).take_while(|_| !opening.is_finished()).for_each(|key| assert_eq!(put(key), [true]));
    });
}
