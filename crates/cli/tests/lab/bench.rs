//! A benchmark, not run with the tests: four drives that are throttled alike, striped, beside one of them.

use crate::guest::*;

const DRIVES: [&str; 4] = ["00:04.0", "00:05.0", "00:06.0", "00:07.0"];
const FLOOR: f64 = 3.5;

/// Bytes a second, with 4 MiB for each drive to read.
fn rate(drives: &[&str], mode: &str) -> f64 {
    let _broker = Broker::start(&grant("data", drives, mode, "stripe = '64KiB'"));
    let size = drives.len() << 22;
    let printed = succeed(gpusluice(&format!("read nvme://data --size {size} --out -")));
    let images: Vec<_> = (0..drives.len()).map(|number| image(&format!("throttled{number}"))).collect();
    let stripe_of = |number: usize| &images[number % drives.len()][(number / drives.len()) << 16..][..1 << 16];
    assert!(printed.chunks(1 << 16).eq((0..size >> 16).map(stripe_of)), "the bytes are not the images'");
    let report = json(&format!("bench nvme://data --size {size} --runs 5"));
    assert_eq!(report["results"][0]["medium"], "drive");
    report["results"][0]["bytes_per_second"].as_f64().unwrap()
}

in_the_lab! {
    fn four_striped_drives_beside_one() {
        for mode in ["relay", "exclusive"] {
            let (one, four) = (rate(&DRIVES[..1], mode), rate(&DRIVES, mode));
            let verdict = if four / one >= FLOOR { "reaches" } else { "MISSES" };
            println!(
                "\n{mode}: one drive {:.2} MB/s, four {:.2} MB/s: {:.2}x, which {verdict} the floor of {FLOOR}x",
                one / 1e6,
                four / 1e6,
                four / one
            );
        }
    }
}
