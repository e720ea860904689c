//! What is read and written is what the disk images hold.

use std::fs;

use gpusluice::{Mode, RouteRequest, TableOptions};
use rustix::process::Signal;

use super::{BAR, FOUR_K, NARROW, PLAIN, SEVERAL, STRIPES};
use crate::guest::*;

const STRIPE: usize = 64 << 10;

fn striped() -> Vec<u8> {
    let images = ["stripe0", "stripe1", "stripe2"].map(image);
    let rows = (0..images[0].len()).step_by(STRIPE);
    rows.flat_map(|row| images.iter().map(move |image| &image[row..][..STRIPE])).collect::<Vec<_>>().concat()
}

fn every_shape(mode: &str, settings: &str) -> String {
    let single = [("plain", PLAIN), ("4kn", FOUR_K), ("narrow", NARROW)]
        .map(|(name, drive)| grant(name, &[drive], mode, settings));
    single.concat() + &grant("striped", &STRIPES, mode, &format!("stripe = '64KiB'\n{settings}"))
}

/// Lines of one page or less, of two, and of a PRP list.
fn exercise_every_shape(query: &str, narrow_line: u64, leg: &str) {
    for (name, line) in
        [("plain", 512), ("plain", 8192), ("4kn", 512), ("4kn", 65536), ("narrow", narrow_line), ("striped", 16384)]
    {
        let on_disk = || if name == "striped" { striped() } else { image(name) };
        let receipt = exercise(&options().line(line), &format!("{name}{query}"), on_disk);
        assert_eq!(legs(&receipt), [leg], "{name}");
        assert_eq!(receipt.page_cache_share, Some(0.0));
    }
}

in_the_lab! {
    fn relayed_bytes_are_the_images_and_the_kernel_gets_its_drives_back() {
        let second = grant("second", &[SEVERAL], "relay", "namespace = 2\nfirst_block = 100\nblock_count = 300");
        let mut broker = Broker::start(&(every_shape("relay", "") + &second));
        assert_eq!([PLAIN, super::SLOW].map(|drive| driver_of(drive).unwrap()), ["vfio-pci", "nvme"]);
        // The narrow drive takes each line in eight parts, through a queue of three.
        exercise_every_shape("", 65536, "nvme gpu-via-host");
        let before = [image("first"), image("second")];
        exercise(&options(), "second", || image("second")[100 * 4096..400 * 4096].into());
        let (after, outside) = (image("second"), [0..100 * 4096, 400 * 4096..4 << 20]);
        assert!(image("first") == before[0] && outside.into_iter().all(|range| after[range.clone()] == before[1][range]));
        says(open(&options().route(RouteRequest::Odirect), "plain").unwrap_err(), "by the route `nvme`");

        assert_eq!(broker.end(Signal::TERM), Some(0));
        assert!(fs::read(disk_of(PLAIN)).unwrap() == image("plain"));
    }

    fn exclusive_bytes_are_the_images() {
        let _broker = Broker::start(&(every_shape("exclusive", "") + &grant("several", &[SEVERAL], "exclusive", "")));
        exercise_every_shape("", 8192, "nvme gpu");
        exercise(&options(), "several?namespace=2", || image("second"));
        says(open(&options(), "several?namespace=3").unwrap_err(), "namespace 3 has 8 bytes of metadata");
        says(open(&options().line(16384), "narrow").unwrap_err(), "at most 8192 bytes");
        says(open(&options().queue_depth(5), "narrow").unwrap_err(), "limit of 1 of depth 4");
        says(open(&options(), &format!("plain?peer={BAR}")).unwrap_err(), "`peer = true`");
        // As where the GPU may not map the doorbells.
        assert_eq!(legs(&exercise(&options().line(4096), "striped?doorbell=host", striped)), ["nvme gpu-via-host"]);
    }

    fn a_drive_fills_lines_in_a_peer_s_memory() {
        shell(&format!("chown alice {BAR}"));
        let _broker = Broker::start(&every_shape("exclusive", "peer = true"));
        exercise_every_shape(&format!("?peer={BAR}"), 8192, "nvme-peer gpu");

        // One lane reads its line a second time, into staging. A line that was copied from there would leave no more.
        let (half, plain) = (8 << 20, image("plain"));
        let bar = fs::File::options().read(true).write(true).open(BAR).unwrap();
        let front = image("bar")[..half].to_vec();
        let volume = open(&options().mode(Mode::Read).peer_memory(bar.into(), half as u64..16 << 20), "plain").unwrap();
        assert!(read(&volume, 1 << 20, 64 << 10).unwrap() == plain[1 << 20..][..64 << 10]);
        let seen = image("bar");
        let lines: std::collections::HashSet<_> = seen[half..].chunks(512).collect();
        assert!(plain[1 << 20..][..64 << 10].chunks(512).all(|line| lines.contains(line)), "the lines are not in the BAR");
        assert!(seen[..half] == front);
        volume.close().unwrap();

        fs::write("/tmp/ordinary", vec![1; 4 << 20]).unwrap();
        shell("chown alice /tmp/ordinary");
        says(open(&options(), "plain?peer=/tmp/ordinary").unwrap_err(), "not a device's memory");
        assert!(fs::read("/tmp/ordinary").unwrap() == vec![1; 4 << 20]);
        says(open(&options(), "plain?peer").unwrap_err(), "the `cpu` device has no memory of its own");
        says(open(&options().queues(16).line(65536), &format!("plain?peer={BAR}")).unwrap_err(), "the peer has 16 MiB");
    }

    fn exclusive_io_goes_on_while_the_broker_is_stopped() {
        let broker = Broker::start(&grant("plain", &[PLAIN], "exclusive", ""));
        let (volume, mut model) = (open(&options().line(4096), "plain").unwrap(), image("plain"));
        broker.signal(Signal::STOP);
        wait_until("the broker has stopped", || broker.is_stopped());
        model[1000..][..300_000].copy_from_slice(&random_bytes(1, 300_000));
        as_user(ALICE, || {
            volume.write(&model[1000..][..300_000], 1000).unwrap();
            volume.flush().unwrap();
            assert!(read(&volume, 0, 1 << 20).unwrap() == model[..1 << 20]);
        });
        assert!(image("plain") == model && broker.is_stopped());
        broker.signal(Signal::CONT);
        volume.close().unwrap();
    }

    fn a_table_that_was_put_on_a_drive_gathers_and_scatters() {
        shell(&format!("chown alice {BAR}"));
        let _broker = Broker::start(&(grant("4kn", &[FOUR_K], "exclusive", "peer = true") + &grant("plain", &[PLAIN], "relay", "")));
        let header = gpusluice::Layout::new("uint8".parse().unwrap(), vec![100, 700], 0).unwrap().npy_header(64);
        let (rows, new) = (random_bytes(8, 70_000), random_bytes(9, 700));
        fs::write("/tmp/table.npy", [&header[..], &rows].concat()).unwrap();
        for (name, query, leg) in [("plain", String::new(), "nvme gpu-via-host"), ("4kn", format!("?peer={BAR}"), "nvme-peer gpu")] {
            succeed(gpusluice(&format!("put /tmp/table.npy nvme://{name}")));
            let mut model = image(name);
            as_user(ALICE, || {
                let table = TableOptions::new().mode(Mode::Update).open(format!("nvme://{name}{query}")).unwrap();
                let mut out = vec![0; 1400];
                assert_eq!(legs(&table.gather(&[50_i64, 0][..], &mut out).unwrap()), [leg]);
                assert!(out == [&rows[35_000..35_700], &rows[..700]].concat());
                table.scatter(&[99_i64][..], &new).and_then(|_| table.close()).unwrap();
            });
            model[header.len() + 69_300..][..700].copy_from_slice(&new);
            assert!(image(name) == model);
        }
        let diagnosis = json(&format!("doctor nvme://4kn?peer={BAR}"));
        assert_eq!(["relay", "exclusive", "peer"].map(|mode| diagnosis["modes"][mode]["possible"] == true), [false, true, true]);
        assert_eq!(diagnosis["facts"]["storage"]["drives"][0]["name"], format!("0000:{FOUR_K}"));
    }

    fn the_commands_put_a_file_on_a_grant_and_read_it() {
        let _broker = Broker::start(&(grant("striped", &STRIPES, "relay", "stripe = '64k'") + &grant("4kn", &[FOUR_K], "exclusive", "")));
        let bytes = random_bytes(2, 1_000_003);
        fs::write("/tmp/data", &bytes).unwrap();
        for (name, control, drives, on_disk) in [("striped", "gpu-via-host", 3, striped as fn() -> _), ("4kn", "gpu", 1, || image("4kn"))] {
            let mut model = on_disk();
            model[777..][..bytes.len()].copy_from_slice(&bytes);
            fs::write("/tmp/policy", format!("[exclude]\nroutes_other_than = ['nvme']\ncontrol_other_than = ['{control}']")).unwrap();
            let receipt = json(&format!("put /tmp/data nvme://{name} --offset 777 --window 300k --policy /tmp/policy"));
            assert!(on_disk() == model);
            assert_eq!((&receipt["legs"][0]["route"], &receipt["legs"][0]["control"]), (&"nvme".into(), &control.into()));
            assert_eq!(receipt["legs"][0]["bytes"], bytes.len());
            assert_eq!(receipt["storage"]["drives"].as_array().unwrap().len(), drives);
            assert_eq!(receipt["storage"]["drives"][0]["model"], "QEMU NVMe Ctrl");
            assert!(succeed(gpusluice(&format!("read nvme://{name} --route nvme --size 2M --out -"))) == model[..2 << 20]);
        }
    }
}
