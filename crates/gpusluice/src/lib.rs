//! Moves data between storage and GPU memory, and proves which way it went.
#![allow(dead_code, unused_imports, unused_macros)]

mod array;
mod budget;
mod buffer;
mod error;
mod kernels;
mod mode;
mod save;
mod size;

pub use array::{Dtype, IdList, Layout, LayoutHint};
pub use budget::{default_pinned_budget, pinned_bytes};
pub use buffer::{Buffer, Place};
pub use error::{Error, ErrorKind, Result};
pub use gpusluice_device::{self as device, Device, DeviceChoice, Memory, Stream};
pub use gpusluice_provenance::{self as provenance, Receipt, Route, RouteRequest};
pub use mode::Mode;
pub use save::Save;
pub use size::{format_size, parse_size};
