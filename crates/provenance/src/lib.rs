//! Receipts, and the facts about a machine that they carry. Moves no data.

mod names;
mod provenance;
pub mod reason;
mod receipt;

pub use names::{Basis, Control, Evidence, Operation, Outcome, Route, RouteRequest, UnknownName};
pub use provenance::{DeviceFacts, Filesystem, Provenance, RuledOut, Software, Storage, Topology};
pub use receipt::{CacheStats, Decomposition, Fallback, Latency, Leg, Receipt, ReceiptError, Verdict};
