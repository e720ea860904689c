//! Virtual functions, and drives that the kernel is using.

mod mounts;
mod sriov;
