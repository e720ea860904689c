//! The manual's set-up, on a machine whose first process is systemd.

use std::fs;

use crate::guest::*;

const UNIT: &str = include_str!("../../../../systemd/gpusluice-broker.service");
const GRANTS: &str = "/etc/gpusluice/grants.toml";
const DRIVE: &str = "00:04.0";

fn property(name: &str) -> String {
    shell(&format!("systemctl show --value --property {name} gpusluice-broker"))
}

fn serves_its_drive() {
    exercise(&options(), "plain", || image("plain"));
    assert_eq!(driver_of(DRIVE).unwrap(), "vfio-pci");
}

in_the_lab! {
    fn the_unit_starts_restarts_and_stops_the_broker() {
        wait_until("systemd is up", || shell("systemctl is-system-running || true") == "running");
        // The unit must load these itself.
        shell("modprobe -r vfio-pci vfio_iommu_type1; cp /bin/gpusluice /usr/local/bin; mkdir /etc/gpusluice");
        fs::write("/etc/systemd/system/gpusluice-broker.service", UNIT).unwrap();
        fs::write(GRANTS, grant("plain", &[DRIVE], "relay", "")).unwrap();
        shell("systemctl enable --now gpusluice-broker");
        serves_its_drive();
        says(fs::read_to_string(format!("/proc/{}/status", property("MainPID"))).unwrap(), "Seccomp:\t2");

        fs::write(GRANTS, grant("plain", &[DRIVE], "exclusive", "")).unwrap();
        shell("systemctl kill --signal KILL gpusluice-broker");
        wait_until("it is back", || property("NRestarts") == "1" && property("ActiveState") == "active");
        serves_its_drive();

        shell("systemctl stop gpusluice-broker");
        assert_eq!(property("Result"), "success");
        assert_eq!(driver_of(DRIVE).unwrap(), "nvme");

        fs::write(GRANTS, grant("absent", &["00:1d.0"], "relay", "")).unwrap();
        shell("if systemctl start gpusluice-broker; then exit 1; fi");
        assert_eq!([property("ActiveState"), property("ExecMainStatus")], ["failed", "1"]);
    }
}
