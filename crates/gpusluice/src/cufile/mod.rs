//! NVIDIA's libcufile, loaded at run time, and the evidence that its counters give.
//!
//! What is public here serves gpusluice's other crates, and may change in any release.

pub mod abi;
mod batch;
mod counters;
mod credit;
mod driver;
mod fault;
mod handle;
mod library;
mod log;
mod memory;
mod nvidia_fs;
mod rest;
mod stream;
mod trial;

pub use counters::{BatchCounts, Counts, Layout, Snapshot, Uuid, uuid_of};
pub use credit::{Credit, Tasks};
pub(crate) use driver::Driver;
pub use fault::Fault;
pub(crate) use handle::{Failure, Handle};
pub use library::Library;
pub(crate) use memory::Claim;
pub use nvidia_fs::KernelCounts;
pub(crate) use stream::Queued;
