//! One of an index's files, and the matrices in it: two 32-bit extents, then the rows.

use std::path::PathBuf;
use std::sync::Arc;

use gpusluice_io::{Change, Source, Version, Watch, Writer};

use crate::{Error, ErrorKind, Location, Mode, Result, Settings};

pub(crate) const MATRIX_HEADER_BYTES: u64 = 8;

/// Every error names the file.
#[derive(Debug)]
pub(crate) struct BinFile {
    pub(crate) source: Arc<dyn Source>,
    pub(crate) path: PathBuf,
    version: Version,
    /// Only for truncation. An index that grows keeps the bytes that its header names.
    watch: Watch,
}

impl BinFile {
    pub(crate) fn open(location: &Location, settings: &Settings) -> Result<Self> {
        let location = location.at_one_version(Mode::Read, settings)?;
        let (source, path) = (location.open(Mode::Read)?, location.name());
        let opened = Watch::new(source.clone(), path, Writer::Process).and_then(|watch| Ok((watch, source.version()?)));
        let (watch, version) = opened.map_err(|error| Error::io("find its length", error).on(path))?;
        Ok(Self { source, path: path.into(), version, watch })
    }

    /// The length when it was opened.
    pub(crate) fn len(&self) -> u64 {
        self.version.len
    }

    /// None if there is no such file. A link to nowhere is an error.
    pub(crate) fn optional(location: &Location, settings: &Settings) -> Result<Option<Self>> {
        match Self::open(location, settings) {
            Err(error) if error.is_not_found() && !location.name().is_symlink() => Ok(None),
            opened => opened.map(Some),
        }
    }

    /// For another reader of the same version.
    pub(crate) fn location(&self) -> Location {
        self.source.local().map_or_else(
            || Location::Source(self.path.clone(), self.source.clone()),
            |_| Location::Path(self.path.clone()),
        )
    }

    pub(crate) fn malformed(&self, message: impl Into<String>) -> Error {
        Error::from(ErrorKind::Format(message.into())).on(&self.path)
    }

    pub(crate) fn require(&self, end: u64, what: &str) -> Result<()> {
        if end <= self.len() {
            return Ok(());
        }
        Err(self.malformed(format!("the file is cut short: it has {} bytes, and needs {end} for {what}", self.len())))
    }

    pub(crate) fn read_into(&self, bytes: &mut [u8], offset: u64) -> Result<()> {
        let range = offset..offset + bytes.len() as u64;
        let read = self.source.read_exact_at(self.version, bytes, offset);
        read.map_err(|error| Error::io(format!("read bytes {range:?}"), error).on(&self.path))
    }

    /// Memory is taken only once the file is known to hold that much.
    pub(crate) fn read(&self, offset: u64, len: u64, what: &str) -> Result<Vec<u8>> {
        self.require(offset.saturating_add(len), what)?;
        let mut bytes = Vec::new();
        bytes
            .try_reserve_exact(len as usize)
            .map_err(|error| Error::io(format!("hold {what}"), error).on(&self.path))?;
        bytes.resize(len as usize, 0);
        self.read_into(&mut bytes, offset)?;
        // A read that races a truncation can succeed with zeros.
        let change = self.watch.change().map_err(|error| Error::io("find its length", error).on(&self.path))?;
        if change == Some(Change::Written) {
            return Err(
                Error::from(ErrorKind::Changed("it was cut short while it was being read".into())).on(&self.path)
            );
        }
        Ok(bytes)
    }

    pub(crate) fn words(&self, offset: u64, count: u64, what: &str) -> Result<Vec<u64>> {
        Ok(self.read(offset, count * 8, what)?.as_chunks().0.iter().map(|&word| u64::from_le_bytes(word)).collect())
    }

    /// The rows and columns of the matrix at `offset`.
    pub(crate) fn extents(&self, offset: u64, what: &str) -> Result<(u64, u64)> {
        let both = self.words(offset, 1, what)?[0];
        Ok((both & 0xffff_ffff, both >> 32))
    }

    /// A matrix of 32-bit elements, and its rows and columns.
    pub(crate) fn matrix<T>(&self, offset: u64, what: &str, of: fn([u8; 4]) -> T) -> Result<(Vec<T>, u64, u64)> {
        let (rows, columns) = self.extents(offset, what)?;
        let bytes = self.read(offset + MATRIX_HEADER_BYTES, (rows * columns).saturating_mul(4), what)?;
        Ok((bytes.as_chunks().0.iter().map(|&word| of(word)).collect(), rows, columns))
    }
}
