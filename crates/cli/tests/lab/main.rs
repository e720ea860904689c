//! The real broker and the runtime on emulated drives. `scripts/lab` boots each machine, and runs its module there.

/// Tests that run only in the guest, one after another, as root.
macro_rules! in_the_lab {
    ($(fn $name:ident() $body:block)+) => {$(
        #[test]
        #[ignore = "needs the QEMU lab: run scripts/lab"]
        fn $name() {
            let is_guest = std::fs::read_to_string("/proc/cmdline").unwrap().contains(" gpusluice.lab ");
            assert!(is_guest, "this takes drives from the kernel, so it runs only under scripts/lab");
            $body
        }
    )+};
}

mod bench;
mod drives;
mod functions;
mod guest;
mod no_iommu;
#[path = "../cli/raw_queue.rs"]
mod raw_queue;
mod service;
