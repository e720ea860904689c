//! What libcufile and nvidia-fs counted while a run was in their hands.

use serde::{Deserialize, Serialize};

/// The counts behind the legs that libcufile moved. Its counters are the whole process's, so they can exceed `tasks`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(default)]
#[non_exhaustive]
pub struct CufileCounts {
    /// The reads or writes that were handed to libcufile.
    pub tasks: u64,
    /// The operations that it counted meanwhile, by any route. Null where its counters cannot be read.
    pub operations: Option<u64>,
    /// The reads or writes that nvidia-fs counted meanwhile, for the whole host. Null where its counters are off.
    pub nvidia_fs_operations: Option<u64>,
}

impl CufileCounts {
    /// Adds the counts of a run that followed. What is unknown for one is unknown for the sum.
    pub fn absorb(&mut self, other: &Self) {
        let sum = |mine: Option<u64>, theirs: Option<u64>| match (self.tasks, other.tasks) {
            (0, _) => theirs,
            (_, 0) => mine,
            _ => Some(mine?.saturating_add(theirs?)),
        };
        *self = Self {
            tasks: self.tasks.saturating_add(other.tasks),
            operations: sum(self.operations, other.operations),
            nvidia_fs_operations: sum(self.nvidia_fs_operations, other.nvidia_fs_operations),
        };
    }
}
