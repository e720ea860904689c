//! Opens a [`Volume`] over files, other sources or a grant.

use std::ops::Range;
use std::path::Path;

use super::calls::Volume;
use super::grant::Grant;
use super::members::Members;
use super::options::VolumeOptions;
use crate::{DeviceChoice, Error, FileOptions, Location, Mode, Result, Settings};

/// Enough for a line of every command in flight.
const STREAMING_CACHE: u64 = 64 << 20;

impl Volume {
    /// Opens one file for reading, with the defaults of [`VolumeOptions`].
    pub fn open(location: impl Into<Location>) -> Result<Self> {
        VolumeOptions::new().open([location])
    }
}

impl VolumeOptions {
    /// Opens one file, several as one striped volume, or a broker's grant (`nvme://GRANT`), which has its own block and
    /// stripe, and lengthens a line that is shorter than its block.
    pub fn open(&self, locations: impl IntoIterator<Item = impl Into<Location>>) -> Result<Volume> {
        self.validate()?;
        match &locations.into_iter().map(Into::into).collect::<Vec<_>>()[..] {
            [Location::Grant(path)] => self.open_front(path, u64::MAX, |_| self.line),
            _ if self.peer.is_some() => Err(Error::invalid("peer placement needs an exclusive grant, and not files")),
            locations => Volume::over(Members::open(locations, None, self)?, self),
        }
    }

    /// Opens a grant to be read or written in bulk: with the longest lines that it allows, and a small cache.
    pub fn open_for_streaming(&self, grant: impl Into<Location>) -> Result<Volume> {
        let grant = grant.into();
        if !grant.is_grant() {
            return Err(Error::invalid("it is not a grant, such as nvme://data").on(grant.name()));
        }
        self.clone().cache(STREAMING_CACHE).open_front(grant.name(), u64::MAX, |longest| longest)
    }

    /// Opens a grant as far as the block in which its first `len` bytes end. `line` is given the longest that it allows.
    pub(crate) fn open_front(&self, path: &Path, len: u64, line: impl FnOnce(u64) -> u64) -> Result<Volume> {
        self.validate()?;
        let grant = Grant::find(path, self, len).map_err(|error| error.on(path))?;
        self.clone().line(line(grant.description.largest_transfer as u64)).over_grant(grant)
    }

    /// Opens a grant for the host to read a few bytes of, with no cache and no device.
    pub(crate) fn open_for_header(&self, path: &Path) -> Result<Volume> {
        self.validate()?;
        let options = Self::new().device(DeviceChoice::Cpu).cache(0).deadline(self.time_limit()).line(4096);
        let grant = Grant::find(path, &options, u64::MAX).map_err(|error| error.on(path))?;
        options.over_grant(grant.without_peer())
    }

    fn over_grant(mut self, grant: Grant) -> Result<Volume> {
        self.validate()?;
        grant.fit(&mut self).map_err(|error| error.on(&grant.path))?;
        Volume::over(Members::of_grant(grant, &self)?, &self)
    }

    /// Opens the `len` bytes from `start` of one file, so that address 0 is the byte at `start`.
    pub fn open_window(&self, location: impl Into<Location>, start: u64, len: u64) -> Result<Volume> {
        self.open_windows(&[location.into()], std::iter::once(start..start.saturating_add(len)).collect())
    }

    /// Opens a range of each file. Each is one [stripe](Volume::stripe), and nothing may read past its end.
    pub(crate) fn open_windows(&self, locations: &[Location], windows: Vec<Range<u64>>) -> Result<Volume> {
        self.validate()?;
        let longest = windows.iter().map(|window| window.end - window.start).fold(self.line, u64::max);
        // Files of unequal lengths leave gaps, which need no cache. Twice their lines seldom overfill a set.
        let lines = windows.iter().map(|window| (window.end - window.start).div_ceil(self.line) + 16);
        let cache = self.cache.min(lines.fold(0, u64::saturating_add).saturating_mul(2 * self.line));
        let options = Self { stripe: longest.min(1 << 62).next_power_of_two(), cache, ..self.clone() };
        Volume::over(Members::open(locations, Some(windows), &options)?, &options)
    }

    /// Opens a file that this process's Files, opened with `files`, go on writing and lengthening. The caller sees to
    /// it that kernels read only bytes that have not changed since the volume was opened or invalidated.
    pub(crate) fn open_beside_writer(self, path: &Path, files: &FileOptions) -> Result<Volume> {
        let settings = Settings { deadline: self.settings.deadline, ..files.settings.clone() };
        let options = self.mode(Mode::Read).settings(settings);
        options.validate()?;
        Volume::over(Members::beside_writer(path, &options)?, &options)
    }
}
