//! How an index is opened, and how hard it is searched.

use gpusluice_provenance::Operation;

use super::job::WIDEST_BEAM;
use super::{Element, IndexPaths, Metric, VectorIndex};
use crate::format::diskann::Description;
use crate::settings::settings_methods;
use crate::{DeviceChoice, Error, Location, Result, RouteRequest, Settings, Volume, VolumeOptions};

const LONGEST_LIST: usize = 1 << 16;

/// Settings for opening a [`VectorIndex`].
///
/// The route and the policy are those of the reads of nodes, and `buffered` and `odirect` mean the queues. The policy
/// judges on opening where exclusion is certain, and after each search by the receipt so far.
#[derive(Clone, Debug)]
#[must_use]
pub struct IndexOptions {
    volume: VolumeOptions,
    pub(super) settings: Settings,
    cache: u64,
    line: Option<u64>,
    element: Option<Element>,
    metric: Option<Metric>,
}

impl Default for IndexOptions {
    fn default() -> Self {
        Self::new()
    }
}

impl IndexOptions {
    /// On a GPU if there is one, by the fastest route, with a cache of 1 GiB.
    pub fn new() -> Self {
        Self {
            volume: VolumeOptions::new(),
            settings: Settings::default(),
            cache: 1 << 30,
            line: None,
            element: None,
            metric: None,
        }
    }

    /// Where the codes and the cache live, and the search runs.
    pub fn device(self, device: impl Into<DeviceChoice>) -> Self {
        Self { volume: self.volume.device(device), ..self }
    }

    settings_methods!();

    /// The device memory that caches nodes; 0 is none.
    pub fn cache(self, bytes: u64) -> Self {
        Self { cache: bytes, ..self }
    }

    /// What the cache holds and a miss fetches. By default it is 4096 bytes where nodes come from a drive, which
    /// counts commands, and 512 where they come from memory, which counts bytes.
    pub fn line(self, bytes: u64) -> Self {
        Self { line: Some(bytes), ..self }
    }

    /// The type of the vectors, for an index whose files leave it open.
    pub fn dtype(self, element: Element) -> Self {
        Self { element: Some(element), ..self }
    }

    /// The metric that the index was built for. Only diskannpy records it in every case.
    pub fn metric(self, metric: Metric) -> Self {
        Self { metric: Some(metric), ..self }
    }

    /// Opens the index with that prefix. See [`IndexPaths::find`] for what else may name one.
    pub fn open(&self, prefix: impl Into<Location>) -> Result<VectorIndex> {
        let paths = IndexPaths::find(prefix)?;
        crate::bulk::wait_for_writes(&paths.all().map(Location::from))?;
        let description = Description::read(&paths, &self.settings, self.element, self.metric)?;
        let volume = self.open_nodes(&description).map_err(|error| error.on(&description.nodes.path))?;
        VectorIndex::over(description, volume, self)
    }

    fn open_nodes(&self, description: &Description) -> Result<Volume> {
        let nodes = &description.nodes;
        let is_warm = || {
            nodes.source.local().and_then(|local| local.share(0..nodes.len())).is_some_and(|share| share.resident > 0.9)
        };
        let from_drive =
            self.settings.route != RouteRequest::Mapped && (self.settings.route == RouteRequest::Odirect || !is_warm());
        let sector_fits = self.cache == 0 || self.cache >= 4096;
        let whole_sectors = sector_fits && (from_drive || description.graph.node_bytes >= 4096);
        let line = self.line.unwrap_or(if whole_sectors { 4096 } else { 512 });
        self.volume
            .clone()
            .settings(self.settings.for_parts())
            .counted_as(Operation::Search)
            .cache(self.cache)
            .line(line)
            .open([nodes.location()])
    }
}

/// What one search asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Search {
    pub(super) k: usize,
    pub(super) complexity: usize,
    pub(super) beam_width: usize,
}

impl Search {
    /// The `k` nearest points, with a complexity of 100 and a beam of 4.
    pub fn nearest(k: usize) -> Self {
        Self { k, complexity: 100, beam_width: 4 }
    }

    /// How many candidates are kept, and roughly how many nodes are read. It is raised to `k` where it is less.
    pub fn complexity(self, complexity: usize) -> Self {
        Self { complexity, ..self }
    }

    /// How many nodes a query reads at a time. More make fewer hops, and a few more reads.
    pub fn beam_width(self, beam_width: usize) -> Self {
        Self { beam_width, ..self }
    }

    /// Fails unless the three numbers are within their limits. Every search checks this first.
    pub fn check(self) -> Result<()> {
        let limits = [
            ("k", self.k, LONGEST_LIST),
            ("the complexity", self.complexity, LONGEST_LIST),
            ("the beam's width", self.beam_width, WIDEST_BEAM),
        ];
        match limits.into_iter().find(|(_, value, most)| !(1..=*most).contains(value)) {
            Some((what, value, most)) => Err(Error::invalid(format!("{what} is {value}: use 1 to {most}"))),
            None => Ok(()),
        }
    }
}
