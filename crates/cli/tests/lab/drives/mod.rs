//! Drives of every shape, each in an IOMMU group of its own.

mod bytes;
mod failures;
mod fences;

const PLAIN: &str = "00:04.0";
const FOUR_K: &str = "00:05.0";
const NARROW: &str = "00:06.0";
const SEVERAL: &str = "00:07.0";
const STRIPES: [&str; 3] = ["00:08.0", "00:09.0", "00:0a.0"];
const FAULTY: &str = "00:0b.0";
const SLOW: &str = "00:0c.0";
const STUCK: &str = "00:0d.0";
/// Stands in for a GPU's memory. The host's file `bar` is the same bytes.
const BAR: &str = "/sys/bus/pci/devices/0000:00:1e.0/resource2";
