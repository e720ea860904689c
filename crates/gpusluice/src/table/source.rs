//! Where a table's rows come from: its file's page cache, pinned whole.

use std::sync::Arc;

use gpusluice_device::{Deferred, Device, release_retired};
use gpusluice_pagecache::{Residency, Share};
use parking_lot::Mutex;

use super::TableOptions;
use crate::budget::Budget;
use crate::inode::{Shared, Version};
use crate::pinning::{PinnedPages, Refusal};
use crate::{ErrorKind, Layout, LayoutHint, Result, RouteRequest};

/// The file at one version.
#[derive(Debug)]
pub(super) struct View {
    version: Version,
    /// None for an empty file.
    pub(super) pages: Option<Deferred<PinnedPages>>,
    /// How much was resident before it was pinned.
    pub(super) share: Option<Share>,
}

#[derive(Debug)]
pub(super) struct Source {
    pub(super) file: std::fs::File,
    pub(super) layout: Layout,
    hint: LayoutHint,
    device: Device,
    shared: Arc<Shared>,
    budget: Arc<Budget>,
    view: Mutex<Option<Arc<View>>>,
}

impl Source {
    pub(super) fn new(file: std::fs::File, layout: Layout, device: Device, options: &TableOptions) -> Result<Self> {
        let (shared, budget, hint) = (Shared::of(&file)?, Budget::new(options.pinned), options.layout.clone());
        let source = Self { file, layout, hint, device, shared, budget, view: Mutex::default() };
        source.view().map(|_| source)
    }

    /// A view of the file as it is now, pinned afresh if it has changed.
    pub(super) fn view(&self) -> Result<Arc<View>> {
        let mut view = self.view.lock();
        let mut version = self.shared.version(&self.file)?;
        if let Some(view) = view.as_ref().filter(|view| view.version == version) {
            return Ok(view.clone());
        }
        if !version.stamp.is_settled() {
            std::thread::sleep(std::time::Duration::from_millis(11));
            version = self.shared.version(&self.file)?;
        }
        if Layout::of(&self.file, &self.hint)? != self.layout {
            return Err(
                ErrorKind::Changed("its shape or type has changed since it was opened; open it again".into()).into()
            );
        }
        *view = None;
        release_retired();
        let len = self.layout.data_offset() + self.layout.data_bytes();
        let share = Residency::of(&self.file).share(&self.file, 0..len);
        let pin = || {
            let charge = self.budget.charge(len).ok_or_else(|| Refusal::over(&self.budget, len))?;
            PinnedPages::new(&self.file, 0..len, self.device, charge).map(Deferred::new)
        };
        let pages = (len > 0).then(pin).transpose().map_err(|refusal| refusal.into_error(RouteRequest::Mapped))?;
        Ok(view.insert(Arc::new(View { version, pages, share })).clone())
    }

    /// Fails if rows that were read through `view` may not have been the file's.
    pub(super) fn confirm(&self, view: &View) -> Result<()> {
        let is_intact = view.pages.as_ref().is_none_or(|pages| pages.mapping().is_intact());
        if is_intact
            && self.shared.version(&self.file)?.stamp.len >= self.layout.data_offset() + self.layout.data_bytes()
        {
            return Ok(());
        }
        *self.view.lock() = None;
        Err(ErrorKind::Changed("it shrank, or could not be read, while rows were gathered".into()).into())
    }
}
