//! Checkpoints in the safetensors format: one file, or shards with an index.
//!
//! ```
//! use gpusluice::checkpoint::{Checkpoint, Element, SaveOptions, TensorData, Target};
//!
//! let folder = tempfile::tempdir()?;
//! let weight: Vec<u8> = (0..12).collect();
//! SaveOptions::new().save(vec![TensorData::new("weight", Element::U8, [3, 4], &weight)], folder.path())?;
//!
//! let mut columns = vec![0; 6];
//! Checkpoint::open(folder.path())?.load_into(vec![Target::new("weight", &mut columns).slice([0..3, 2..4])])?;
//! assert_eq!(columns, [2, 3, 6, 7, 10, 11]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod background;
mod index;
mod load;
mod lock;
mod naming;
mod remote;
mod remote_lock;
mod replace;
mod save;
mod shard;
mod slice;

pub use background::Saving;
pub use load::{Checkpoint, Target};
#[doc(hidden)]
pub use lock::Lock;
pub use save::{SaveOptions, TensorData};

pub use crate::format::safetensors::{Element, Metadata, Tensor};
pub use crate::memory::release_snapshots;
