use std::sync::Arc;

use gpusluice::{ByteRange, FileOptions, Memory, Mode, RouteRequest, Scatter, Stream};

use crate::fixture::{MIB, Sample, assert_same, devices, turn};

#[test]
fn one_call_fills_and_writes_allocations_that_may_be_neighbours() {
    let (_turn, sample) = (turn(), Sample::new(9 * MIB));
    let sizes = [2 * MIB, 2 * MIB, 2 * MIB, 0, 1, 4097, MIB];
    let starts = |first: usize| sizes.iter().scan(first, |end, size| Some(std::mem::replace(end, *end + size) as u64));
    let total: usize = sizes.iter().sum();
    for device in devices() {
        for route in [RouteRequest::Mapped, RouteRequest::Buffered, RouteRequest::Auto] {
            for is_ordered in [false, true] {
                let memories = sizes.map(|size| Arc::new(Memory::from_bytes(device, &vec![0; size]).unwrap()));
                let from = |first| {
                    let mut scatter = Scatter::new();
                    memories
                        .iter()
                        .zip(starts(first))
                        .for_each(|(memory, at)| scatter.add(memory.clone(), at).unwrap());
                    scatter
                };
                let (file, stream) =
                    (FileOptions::new().route(route).open(&sample.path).unwrap(), Stream::new(device).unwrap());
                let out = Sample::new(0);
                let writer = FileOptions::new().mode(Mode::Update).open(&out.path).unwrap();
                let receipt = match is_ordered {
                    true => file.read_scattered_async(from(3), &stream).unwrap().wait(),
                    false => file.read_scattered(from(3)),
                };
                assert_eq!(receipt.unwrap().bytes, total as u64);
                assert_same(
                    &memories.each_ref().map(|memory| memory.to_vec().unwrap()).concat(),
                    &sample.bytes[3..3 + total],
                );
                match is_ordered {
                    true => writer.write_scattered_async(from(0), &stream).unwrap().wait().unwrap(),
                    false => writer.write_scattered(from(0)).unwrap(),
                };
                assert_same(&out.on_disk(), &sample.bytes[3..3 + total]);
            }
        }
    }
}

#[test]
fn a_range_outside_its_own_buffer_or_a_read_only_one_is_refused() {
    let (sample, mut writable, frozen) = (Sample::new(100), vec![0; 8], vec![0; 8]);
    let mut scatter = Scatter::new();
    assert!(scatter.add_ranges(&frozen, [ByteRange { file_offset: 0, buffer_offset: 4, len: 5 }]).is_err());
    scatter.add(&mut writable, 0).unwrap();
    scatter.add(&frozen, 8).unwrap();
    let error = gpusluice::File::open(&sample.path).unwrap().read_scattered(scatter).unwrap_err();
    assert!(error.to_string().contains("read-only"), "{error}");
    assert_eq!([writable, frozen], [[0; 8]; 2]);
}
