//! [`Table`]: rows of an array on storage, gathered by id.

mod batch;
mod calls;
mod ids;
mod options;
mod scratch;
mod source;

pub use calls::Table;
pub use ids::{IdType, Ids};
pub use options::TableOptions;
