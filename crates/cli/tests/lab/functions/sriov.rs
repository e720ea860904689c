//! Two virtual functions of one controller, each with a namespace of its own.

use gpusluice_nvme::{Command, Opcode, Status};

use crate::guest::*;
use crate::raw_queue::RawQueue;

const PHYSICAL: &str = "01:00.0";
const LEFT: &str = "01:00.1";
const RIGHT: &str = "01:00.2";

in_the_lab! {
    fn two_virtual_functions_cannot_read_each_other() {
        let folder = format!("/sys/bus/pci/devices/0000:{PHYSICAL}");
        let controller = shell(&format!("echo /dev/$(ls {folder}/nvme)"));
        shell(&format!("echo 0 > {folder}/sriov_drivers_autoprobe; echo 2 > {folder}/sriov_numvfs"));
        says(Broker::refusal(&grant("all", &[PHYSICAL], "relay", "")), "it has virtual functions");
        says(Broker::refusal(&grant("left", &[LEFT], "exclusive", "")), "nvme virt-mgmt");
        for function in [1, 2] {
            let manage = format!("nvme virt-mgmt {controller} -c {function}");
            shell(&format!("{manage} -r 0 -n 2 -a 8; {manage} -r 1 -n 1 -a 8; {manage} -a 9"));
        }
        shell(&format!("nvme attach-ns {controller} -n 1 -c 1"));
        says(Broker::refusal(&grant("left", &[LEFT], "exclusive", "")), "namespace 2 is attached nowhere, so this function could claim it");
        shell(&format!("nvme attach-ns {controller} -n 2 -c 2"));

        let bobs = grant("right", &[RIGHT], "exclusive", "namespace = 2").replace("alice", "bob");
        let _broker = Broker::start(&(grant("left", &[LEFT], "exclusive", "") + &bobs));
        assert_eq!(legs(&exercise(&options(), "left", || image("left"))), ["nvme gpu"]);
        let before = ["left", "right"].map(image);
        let mut clients = [(ALICE, "left"), (BOB, "right")].map(|(user, name)| as_user(user, || RawQueue::attach(SOCKET, name, true)).unwrap());
        for (own, other) in [(0, 1), (1, 0)] {
            let client = &mut clients[own];
            for opcode in [Opcode::Read, Opcode::Write] {
                assert_ne!(client.run(Command { namespace: other as u32 + 1, ..client.command(opcode, 0) }), Status::SUCCESS);
            }
            assert!(client.canaries_are_intact());
        }
        // Both name the same bus address, which leads each to its own memory.
        assert_eq!(clients[0].run(clients[0].command(Opcode::Read, 0)), Status::SUCCESS);
        assert!(clients[1].canaries_are_intact());
        assert_eq!(clients[1].run(clients[1].command(Opcode::Read, 0)), Status::SUCCESS);
        assert!(clients.iter_mut().zip(&before).all(|(client, image)| client.staging()[..512] == image[..512]));
        assert!(["left", "right"].map(image) == before);

        // The check is made again for each client.
        drop(clients);
        shell(&format!("nvme detach-ns {controller} -n 2 -c 2"));
        says(open(&options(), "left").unwrap_err(), "namespace 2 is attached nowhere");
    }
}
