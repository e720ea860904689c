//! Nothing outside a grant is reached.

use gpusluice::Mode;
use gpusluice_nvme::{Command, Opcode, Status};

use super::{FOUR_K, PLAIN, SEVERAL};
use crate::guest::*;
use crate::raw_queue::RawQueue;

fn raw(user: u32, grant: &str, writable: bool) -> std::io::Result<RawQueue> {
    as_user(user, || RawQueue::attach(SOCKET, grant, writable))
}

in_the_lab! {
    fn a_relay_refuses_blocks_namespaces_opcodes_and_addresses_outside_the_grant() {
        let bobs = format!("[grants.bobs]\ngroup = 'readers'\ndrive = '{SEVERAL}'\nnamespace = 1\nfirst_block = 2000\n");
        let _broker = Broker::start(&(grant("part", &[SEVERAL], "relay", "namespace = 1\nfirst_block = 1000\nblock_count = 1000") + &bobs));
        let before = [image("first"), image("second")];
        let (mut alice, mut bob) = (raw(ALICE, "part", true).unwrap(), raw(BOB, "bobs", false).unwrap());
        alice.expect_refusals(1000);
        assert_eq!(bob.run(bob.command(Opcode::Write, 0)), Status::WRITE_PROTECTED);
        assert!(bob.canaries_are_intact());
        says(raw(BOB, "bobs", true).err().unwrap(), "for reading only");
        says(raw(BOB, "part", false).err().unwrap(), "user 1001 has no grant \"part\"; it has bobs");
        says(raw(1002, "part", false).err().unwrap(), "user 1002 has no grant");
        assert!([image("first"), image("second")] == before);

        // Both still work, on the one drive.
        for (client, asked, block) in [(&mut alice, 999, 1999), (&mut bob, 0, 2000)] {
            assert_eq!(client.run(client.command(Opcode::Read, asked)), Status::SUCCESS);
            assert!(client.staging()[..512] == before[0][block * 512..][..512]);
        }
    }

    fn the_iommu_keeps_an_exclusive_client_from_all_but_its_own_memory() {
        let bobs = format!("[grants.bobs]\nuser = 'bob'\ndrive = '{FOUR_K}'\n");
        let _broker = Broker::start(&(grant("plain", &[PLAIN], "exclusive", "") + &bobs));
        let (mut alice, mut bob) = (raw(ALICE, "plain", true).unwrap(), raw(BOB, "bobs", false).unwrap());
        says(open(&options().mode(Mode::Read), "plain").unwrap_err(), &format!("process {} of user 1000", std::process::id()));

        // A drive that had no IOMMU would take the physical address of Bob's canaries.
        let mut entry = [0; 8];
        let pagemap = std::fs::File::open("/proc/self/pagemap").unwrap();
        std::os::unix::fs::FileExt::read_exact_at(&pagemap, &mut entry, bob.staging().as_ptr() as u64 / 4096 * 8).unwrap();
        let physical = (u64::from_le_bytes(entry) & ((1 << 55) - 1)) * 4096;
        assert_ne!(physical, 0);
        // The status proves nothing: a transfer that the IOMMU has blocked can still report success.
        alice.run(Command { prp: [physical, 0], ..alice.command(Opcode::Read, 0) });
        alice.run(Command { prp: [physical, 0], ..alice.command(Opcode::Write, 9) });
        assert!(bob.canaries_are_intact() && alice.canaries_are_intact());
        assert!(image("plain")[9 * 512..][..512] != bob.staging()[..512]);
        assert_eq!(alice.run(alice.command(Opcode::Read, 16384)), Status::OUT_OF_RANGE);
        assert_eq!(alice.run(alice.command(Opcode::Read, 5)), Status::SUCCESS);
        assert!(alice.staging()[..512] == image("plain")[5 * 512..][..512]);

        // While she keeps the doorbells she could command the controller, so nobody is given it.
        assert!(alice.attachment.link.leave(std::time::Duration::from_secs(30)));
        says(open(&options(), "plain").unwrap_err(), &format!("still held by process {} (lab)", std::process::id()));
        drop(alice);
        open(&options(), "plain").unwrap().close().unwrap();
    }

    fn grants_that_cannot_be_kept_are_refused_and_the_drive_goes_back() {
        for (grants, why) in [
            (grant("a", &[SEVERAL], "exclusive", "namespace = 1"), "all its namespaces (1, 2, 3), so a grant of namespace 1 could not be enforced"),
            (grant("a", &[SEVERAL], "relay", "namespace = 3"), "namespace 3 has 8 bytes of metadata"),
            (grant("a", &[SEVERAL], "relay", ""), "say which `namespace` is meant; it has 1, 2, 3"),
            (grant("a", &[PLAIN], "relay", "first_block = 16000\nblock_count = 385"), "blocks 16000..16385 are granted, but it has only 16384"),
            (grant("a", &[PLAIN, FOUR_K], "relay", ""), "blocks of 512 and of 4096 bytes cannot be striped"),
            (grant("a", &[PLAIN, "00:1e.0"], "relay", ""), "drive 0000:00:1e.0: it is not an NVMe controller"),
            (grant("a", &["00:1d.0"], "relay", ""), "no such PCI device"),
        ] {
            says(Broker::refusal(&grants), why);
            assert_eq!([PLAIN, FOUR_K, SEVERAL].map(|drive| driver_of(drive).unwrap()), ["nvme"; 3]);
        }
        let _broker = Broker::start(&grant("a", &[PLAIN], "exclusive", ""));
        says(Broker::refusal(&format!("socket = '/tmp/other'\n{}", grant("a", &[PLAIN], "relay", ""))), "another broker has it");
    }
}
