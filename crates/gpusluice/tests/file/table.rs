//! `Table` against indexing a byte array.

use std::sync::Arc;

use gpusluice::{Buffer, Device, ErrorKind, IdType, Ids, LayoutHint, Memory, Stream, Table, TableOptions};
use proptest::prelude::*;

use crate::fixture::{Sample, assert_same, devices, noise, seeded, turn};

fn raw(sample: &Sample, device: Device, row_bytes: usize, offset: usize) -> Table {
    let hint = LayoutHint { row_bytes: Some(row_bytes as u64), offset: Some(offset as u64), ..LayoutHint::default() };
    TableOptions::new().device(device).layout(hint).open(&sample.path).unwrap()
}

fn encoded(ids: &[i64], kind: IdType) -> Vec<u8> {
    ids.iter().flat_map(|id| id.to_le_bytes().into_iter().take(kind.bytes())).collect()
}

#[test]
fn gathers_match_indexing_at_any_width_alignment_and_place() {
    let (_turn, devices) = (turn(), devices());
    let widths = prop::sample::select(vec![1, 3, 4, 12, 16, 100, 129, 255, 256, 400, 512, 516, 4097, 40_000]);
    let device = || prop::sample::select(devices.clone());
    let shape = (widths, prop_oneof![1..40_usize, 1..20_000_usize], prop_oneof![0..50_usize, 4000..9000_usize]);
    let places = (device(), device(), device(), prop::sample::select(vec![0, 1, 4, 128]), 0..2_usize);
    let strategy = (shape, places, any::<[bool; 3]>(), any::<u64>());
    let outcome =
        seeded(50 * devices.len().pow(2) as u32).run(&strategy, |(shape, places, [narrow, pads, ordered], seed)| {
            let ((width, rows, count), (device, ids_on, out_on, offset, skew)) = (shape, places);
            let (rows, count) = (rows.min(4_000_000 / width), count.min(20_000_000 / width));
            let (sample, mut random) = (Sample::of(noise(offset + rows * width, seed)), fastrand::Rng::with_seed(seed));
            let (table, kind) = (raw(&sample, device, width, offset), if narrow { IdType::I32 } else { IdType::I64 });
            let list: Vec<i64> = (0..count).map(|_| random.i64(-i64::from(pads)..rows as i64)).collect();
            let mut expected = vec![0xa5; skew];
            for &id in &list {
                match usize::try_from(id) {
                    Ok(id) => expected.extend(&sample.bytes[offset + id * width..][..width]),
                    Err(_) => expected.resize(expected.len() + width, 0),
                }
            }
            expected.push(0xa5);
            let (ids_on, out_on) = if ordered { (device, device) } else { (ids_on, out_on) };
            let ids = Ids::new(Arc::new(Memory::from_bytes(ids_on, &encoded(&list, kind)).unwrap()), kind);
            let ids = if pads { ids.padding(-1) } else { ids };
            let memory = Arc::new(Memory::from_bytes(out_on, &vec![0xa5; expected.len()]).unwrap());
            let out = Buffer::from(memory.clone()).slice(skew..expected.len() - 1).unwrap();
            if ordered {
                table.gather_async(ids, out, &Stream::new(device).unwrap()).unwrap();
                table.check().unwrap();
            } else {
                table.gather(ids, out).unwrap();
            }
            assert_same(&memory.to_vec().unwrap(), &expected);
            assert_eq!(table.receipt().unwrap().bytes as usize, list.iter().filter(|&&id| id >= 0).count() * width);
            table.close().unwrap();
            Ok(())
        });
    outcome.unwrap();
}

#[test]
fn a_large_batch_fetches_each_row_once() {
    let (_turn, sample) = (turn(), Sample::new(1000 * 512));
    let ids: Vec<i32> = (0..10_000).map(|index| index * 7 % 100).collect();
    for device in devices() {
        let receipt = raw(&sample, device, 512, 0).gather(&ids[..], &mut vec![0; 10_000 * 512]).unwrap();
        assert_eq!((receipt.bytes, receipt.fetched_bytes), (10_000 * 512, Some(100 * 512)));
    }
}

#[test]
fn more_ids_than_one_pass_takes_come_through() {
    let (_turn, sample) = (turn(), Sample::new(251));
    let ids: Vec<i32> = (0..(4 << 20) + 5000).map(|index| index % 251).collect();
    let expected: Vec<u8> = sample.bytes.iter().copied().cycle().take(ids.len()).collect();
    for device in devices() {
        let out = Memory::new(device, ids.len()).unwrap();
        raw(&sample, device, 1, 0).gather(&ids[..], &out).unwrap();
        assert_same(&out.to_vec().unwrap(), &expected);
    }
}

#[test]
fn a_bad_id_is_named_and_changes_nothing() {
    let (_turn, sample) = (turn(), Sample::new(80));
    for device in devices() {
        let (table, stream) = (raw(&sample, device, 8, 0), Stream::new(device).unwrap());
        for (count, bad) in [(3, 10), (3, -1), (5000, i64::MIN), (5000, 1 << 32)] {
            let mut list = vec![1; count];
            list[count - 2] = bad;
            let out = Arc::new(Memory::from_bytes(device, &vec![9; count * 8]).unwrap());
            let ids =
                Ids::new(Arc::new(Memory::from_bytes(device, &encoded(&list, IdType::I64)).unwrap()), IdType::I64);
            table.gather_async(ids, out.clone(), &stream).unwrap();
            for error in [table.check().unwrap_err(), table.gather(&list[..], &*out).unwrap_err()] {
                let &ErrorKind::IdOutOfRange { id, position, rows } = error.kind() else { panic!("{error}") };
                assert_eq!((id, position as usize, rows), (bad, count - 2, 10));
            }
            assert_eq!(out.to_vec().unwrap(), vec![9; count * 8]);
        }
        assert_eq!(table.receipt().unwrap().bytes, 0);
        assert!(table.gather(&[0_i32][..], &mut vec![0; 7]).unwrap_err().to_string().contains("do not fill"));
        table.close().unwrap();
    }
}

#[test]
fn a_rewritten_table_gives_its_new_rows_and_a_shrunken_one_an_error() {
    let _turn = turn();
    for device in devices() {
        let (sample, fresh, mut row) = (Sample::new(8192), noise(8192, 1), vec![0; 4096]);
        let table = raw(&sample, device, 4096, 0);
        std::fs::write(&sample.path, &fresh).unwrap();
        table.gather(&[1_i32][..], &mut row).unwrap();
        assert_same(&row, &fresh[4096..]);
        sample.plain().set_len(4096).unwrap();
        assert!(matches!(table.gather(&[1_i32][..], &mut row).unwrap_err().kind(), ErrorKind::Changed(_)));
    }
}
