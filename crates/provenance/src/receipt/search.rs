//! What the queries of a vector index read.

use serde::{Deserialize, Serialize};

/// The work of a run's queries.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(default)]
#[non_exhaustive]
pub struct SearchCounts {
    /// The queries that were answered.
    pub queries: u64,
    /// The nodes that they read, from the cache or from storage.
    pub reads: u64,
    /// The rounds of reads, each of which depended on the one before.
    pub hops: u64,
    /// `reads` over `queries`.
    pub reads_per_query: Option<f64>,
}

impl SearchCounts {
    /// The counts, with `reads_per_query` worked out from them.
    pub fn new(queries: u64, reads: u64, hops: u64) -> Self {
        Self { queries, reads, hops, reads_per_query: (queries > 0).then(|| reads as f64 / queries as f64) }
    }

    /// Adds the counts of a run that followed.
    pub fn absorb(&mut self, other: &Self) {
        let sum = u64::saturating_add;
        *self = Self::new(sum(self.queries, other.queries), sum(self.reads, other.reads), sum(self.hops, other.hops));
    }
}
