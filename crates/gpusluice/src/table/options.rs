//! The settings of a [`Table`].

use std::path::Path;

use crate::{DeviceChoice, LayoutHint, Mode, Result, RouteRequest, Table};

/// How to open a [`Table`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct TableOptions {
    pub(super) device: DeviceChoice,
    pub(super) route: RouteRequest,
    pub(super) pinned: Option<u64>,
    pub(super) cache: Option<u64>,
    pub(super) mode: Mode,
    pub(super) layout: LayoutHint,
}

impl TableOptions {
    /// Reading a .npy file, on a GPU if there is one.
    pub fn new() -> Self {
        Self::default()
    }

    /// The device that gathers.
    pub fn device(self, device: impl Into<DeviceChoice>) -> Self {
        Self { device: device.into(), ..self }
    }

    /// A named route is used, or opening fails with the reason.
    pub fn route(self, route: RouteRequest) -> Self {
        Self { route, ..self }
    }

    /// The most bytes of the page cache to pin; by default [`default_pinned_budget`](crate::default_pinned_budget).
    pub fn pinned(self, bytes: u64) -> Self {
        Self { pinned: Some(bytes), ..self }
    }

    /// The size of the cache in device memory; 0 is none.
    pub fn cache(self, bytes: u64) -> Self {
        Self { cache: Some(bytes), ..self }
    }

    /// Whether rows may be written.
    pub fn mode(self, mode: Mode) -> Self {
        Self { mode, ..self }
    }

    /// What the file does not say of itself: all of a raw table's layout.
    pub fn layout(self, layout: LayoutHint) -> Self {
        Self { layout, ..self }
    }

    /// Opens `path`.
    pub fn open(&self, path: impl AsRef<Path>) -> Result<Table> {
        Table::with(path.as_ref(), self).map_err(|error| error.on(path.as_ref()))
    }
}
