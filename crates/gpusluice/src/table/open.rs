//! Opens a [`Table`] over files, other sources or a grant, and makes the file of a new one.

use std::io::Write;
use std::path::Path;

use super::calls::Table;
use super::header;
use super::options::{LONGEST_LINE, SHORTEST_LINE, TableOptions};
use super::shards::Shards;
use crate::volume::open_source;
use crate::{Dtype, Error, Layout, LayoutHint, Location, Mode, Result, Save};

/// A new table's rows start in line with pages and sectors.
const ALIGNMENT: u16 = 4096;

impl Table {
    /// Opens a .npy file. [`TableOptions`] has the other ways.
    pub fn open(location: impl Into<Location>) -> Result<Self> {
        TableOptions::new().open(location)
    }

    /// Makes a .npy file of zeros, and sets its space aside. A file that exists is an error.
    pub fn create_file(path: impl AsRef<Path>, dtype: Dtype, shape: Vec<u64>) -> Result<()> {
        let path = path.as_ref();
        let layout = Layout::new(dtype, shape, 0).map_err(|error| error.on(path))?;
        if path.symlink_metadata().is_ok() {
            return Err(Error::io("create it", rustix::io::Errno::EXIST).on(path));
        }
        let (save, header) = (Save::begin(path)?, layout.npy_header(ALIGNMENT));
        save.reserve(header.len() as u64 + layout.data_bytes())?;
        save.file().write_all(&header).map_err(|error| Error::io("write its header", error).on(path))?;
        save.commit()
    }
}

impl TableOptions {
    /// Opens a file, or a broker's grant (`nvme://GRANT`) that holds one from its first byte on.
    pub fn open(&self, location: impl Into<Location>) -> Result<Table> {
        self.open_files([location])
    }

    /// Opens the rows of several files, one file after another, as one table. They must agree in type and row shape.
    pub fn open_files(&self, locations: impl IntoIterator<Item = impl Into<Location>>) -> Result<Table> {
        let locations = Vec::from_iter(locations.into_iter().map(Into::into));
        // A table that was dropped still has its descriptors.
        gpusluice_device::release_retired();
        let table = match &locations[..] {
            [Location::Grant(path)] => self.open_grant(path),
            _ => self.open_sources(&locations),
        };
        table.map_err(|error| naming_first(error, &locations))
    }

    /// [`Table::create_file`], and then opens it for writing.
    pub fn create(&self, path: impl AsRef<Path>, dtype: Dtype, shape: Vec<u64>) -> Result<Table> {
        Table::create_file(&path, dtype.clone(), shape)?;
        self.clone().mode(Mode::Update).layout(LayoutHint { dtype: Some(dtype), ..LayoutHint::default() }).open(path)
    }

    /// The type and shape that `open` would find. It checks the file and the settings, and touches no GPU.
    pub fn layout_of(&self, location: impl Into<Location>) -> Result<Layout> {
        self.layout_of_files([location])
    }

    /// The same for [`TableOptions::open_files`].
    pub fn layout_of_files(&self, locations: impl IntoIterator<Item = impl Into<Location>>) -> Result<Layout> {
        let locations = Vec::from_iter(locations.into_iter().map(Into::into));
        let layout =
            self.volume().line(self.line.unwrap_or(SHORTEST_LINE)).validate().and_then(|()| match &locations[..] {
                [Location::Grant(path)] => self.layout_of_grant(path),
                _ => self.shards_of(&self.all_at_one_version(&locations)?, self.mode).map(|shards| shards.whole),
            });
        layout.map_err(|error| naming_first(error, &locations))
    }

    fn all_at_one_version(&self, locations: &[Location]) -> Result<Vec<Location>> {
        crate::bulk::wait_for_writes(locations)?;
        let fix = |location: &Location| location.at_one_version(self.mode, &self.settings);
        let has_urls = locations.iter().any(|location| matches!(location, Location::Url(_)));
        let at_once = if has_urls { crate::bulk::URLS_AT_ONCE } else { 1 };
        crate::bulk::map_side_by_side(locations, at_once, fix).map(|(fixed, _)| fixed)
    }

    fn shards_of(&self, locations: &[Location], mode: Mode) -> Result<Shards> {
        let layout = |location: &Location| self.layout_in(&*open_source(location, mode)?);
        let named = locations.iter().map(|it| Ok((it.name(), layout(it).map_err(|error| error.on(it.name()))?)));
        Shards::new(named.collect::<Result<_>>()?)
    }

    fn open_sources(&self, locations: &[Location]) -> Result<Table> {
        let locations = self.all_at_one_version(locations)?;
        let shards = self.shards_of(&locations, Mode::Read)?;
        let windows = shards.each.iter().map(|it| it.data_offset()..it.data_offset() + it.data_bytes()).collect();
        let options = self.volume().line(self.line.unwrap_or_else(|| self.line_for(&shards.whole)));
        Table::over(options.open_windows(&locations, windows)?, shards, self)
    }

    fn layout_of_grant(&self, path: &Path) -> Result<Layout> {
        if self.tensor.is_some() {
            return Err(Error::invalid("a grant's table is a .npy file or raw rows, and no tensor"));
        }
        header::of_grant(path, &self.volume(), &self.layout)
    }

    /// The volume reaches from the grant's first byte to the table's end.
    fn open_grant(&self, path: &Path) -> Result<Table> {
        let layout = self.layout_of_grant(path)?;
        // Lines start at the grant's first byte, so a longer one than the header is aligned to would straddle rows.
        let alignment = 1 << (layout.data_offset() | LONGEST_LINE).trailing_zeros();
        let suited = self.line_for(&layout).min(if alignment < SHORTEST_LINE { LONGEST_LINE } else { alignment });
        let end = layout.data_offset() + layout.data_bytes();
        let volume = self.volume().open_front(path, end, |longest| self.line.unwrap_or(suited.min(longest)))?;
        Table::over(volume, Shards::new(vec![(path, layout)])?, self)
    }
}

fn naming_first(error: Error, locations: &[Location]) -> Error {
    match locations.first() {
        Some(first) => error.on(first.name()),
        None => error,
    }
}
