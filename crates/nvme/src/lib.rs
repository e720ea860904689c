//! NVMe's wire format, and a server that answers queues in shared memory from a back end. No CUDA.
//!
//! A client lays its queues out in a [`Region`] by a [`Layout`]. The [`Server`] copies each command, checks it, and
//! hands it to a [`Backend`] as a [`Request`]. [`Files`] is the back end for ordinary files.

mod admit;
mod backend;
mod files;
mod layout;
mod server;
mod wire;

pub use backend::{Backend, Channel, Namespace, Payload, Reply, Request, Source};
pub use files::{Detour, Extent, Failure, Files, Way};
pub use layout::{Layout, QueuePair, Region};
pub use server::{Counts, Server};
pub use wire::{Command, Completion, Opcode, Status};
