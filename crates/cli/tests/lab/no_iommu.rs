//! A machine with a drive and no IOMMU.

use crate::guest::*;

in_the_lab! {
    fn a_drive_without_an_iommu_is_refused() {
        says(Broker::refusal(&grant("a", &["00:04.0"], "relay", "")), "drive 0000:00:04.0: it has no IOMMU");
        assert_eq!(driver_of("00:04.0").unwrap(), "nvme");
        assert_eq!(json("doctor nvme://")["modes"]["relay"]["reason"], "no-iommu");
    }
}
