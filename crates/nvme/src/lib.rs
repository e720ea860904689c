//! NVMe's wire format, and a server that answers queues in shared memory from a back end. No CUDA.
//!
//! A client lays its queues out in a [`Region`] by a [`Layout`]. The [`Server`] copies each command, checks it, and
//! hands it to a [`Backend`] as a request. [`Sources`] is the back end for files and other sources. A [`broker`] serves other
//! processes so, from files or from drives that it has taken over VFIO, or lends them a whole drive.

mod admit;
mod backend;
pub mod broker;
mod driver;
mod explain;
mod layout;
mod mapping;
mod merged;
mod server;
mod sources;
mod vfio;
mod wire;

pub use backend::{Backend, Namespace};
pub use driver::DriveFacts;
pub use gpusluice_io::Opcode;
pub use layout::{Layout, QueuePair, Region};
pub use mapping::Mapping;
pub use server::{Counts, Server};
pub use sources::{Fallback, Sources, Window};
pub use vfio::PciAddress;
pub use wire::{Command, Completion, Status};
