//! Finds a table's layout, in a source or on a grant.

use std::path::Path;

use super::options::TableOptions;
use crate::format::safetensors::Header;
use crate::{Error, Layout, LayoutHint, Location, Mode, Result, Source, Volume, VolumeOptions};

impl Layout {
    /// [`Layout::of`] a file, another source or a grant.
    pub fn of_path(location: impl Into<Location>, hint: &LayoutHint) -> Result<Self> {
        let location = location.into();
        let layout = match &location {
            Location::Grant(path) => of_grant(path, &VolumeOptions::new(), hint),
            other => Self::of(&*other.at_one_version(Mode::Read, &crate::Settings::new())?.open(Mode::Read)?, hint),
        };
        layout.map_err(|error| error.on(location.name()))
    }
}

impl TableOptions {
    pub(super) fn layout_in(&self, source: &dyn Source) -> Result<Layout> {
        let Some(name) = &self.tensor else { return Layout::of(source, &self.layout) };
        let version = source.version().map_err(|error| Error::io("find its length", error))?;
        let tensors = Header::read(source, version)?.tensors;
        let Some(tensor) = tensors.iter().find(|tensor| tensor.name == *name) else {
            let some = Vec::from_iter(tensors.iter().take(3).map(|tensor| &tensor.name));
            let count = tensors.len();
            return Err(Error::invalid(format!(
                "it has no tensor {name:?}; of its {count} tensors, the first are {some:?}"
            )));
        };
        Layout::new(tensor.element.name().parse()?, tensor.shape.clone(), tensor.offset)?.agreeing_with(&self.layout)
    }
}

pub(super) fn of_volume(volume: &Volume, hint: &LayoutHint) -> Result<Layout> {
    Layout::read(volume.len(), hint, |start| volume.read_into(start, 0).map(drop))
}

/// Takes the grant, and gives it up again.
pub(super) fn of_grant(path: &Path, options: &VolumeOptions, hint: &LayoutHint) -> Result<Layout> {
    let volume = options.open_for_header(path)?;
    let layout = of_volume(&volume, hint);
    volume.close().and(layout)
}
