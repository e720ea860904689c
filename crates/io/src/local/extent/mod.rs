//! Part of a local file as a source for many small requests. Resident bytes are copied out of a mapping with no system
//! call, and the rest go to the drive.

mod regions;
mod source;
mod stores;

pub use source::{Extent, IoMode};
