//! The ids of a batch of rows.

use crate::{Buffer, Error, Place, Result};

/// The type of an id in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum IdType {
    /// Signed, 32 bits.
    I32,
    /// Signed, 64 bits.
    I64,
}

impl IdType {
    /// The width of one id.
    pub fn bytes(self) -> usize {
        match self {
            Self::I32 => 4,
            Self::I64 => 8,
        }
    }
}

/// Row numbers, in host or device memory.
#[derive(Debug)]
pub struct Ids<'a> {
    pub(super) buffer: Buffer<'a>,
    pub(super) kind: IdType,
    pub(super) padding: Option<i64>,
}

impl<'a> Ids<'a> {
    /// The ids that fill `buffer`.
    pub fn new(buffer: impl Into<Buffer<'a>>, kind: IdType) -> Self {
        Self { buffer: buffer.into(), kind, padding: None }
    }

    /// Names an id that gives a row of zeros. It need not be in range.
    #[must_use]
    pub fn padding(self, id: i64) -> Self {
        Self { padding: Some(id), ..self }
    }

    pub(super) fn count(&self) -> Result<u64> {
        let width = self.kind.bytes();
        let is_aligned = self.buffer.is_empty() || self.buffer.address().is_multiple_of(width as u64);
        if !self.buffer.len().is_multiple_of(width) || !is_aligned {
            return Err(Error::invalid(format!(
                "the ids' address and length must be multiples of their width, {width}"
            )));
        }
        Ok((self.buffer.len() / width) as u64)
    }

    fn of_slice<T>(ids: &'a [T], kind: IdType) -> Self {
        // SAFETY: borrowed for `'a`, and marked read-only.
        Self::new(unsafe { Buffer::from_raw(ids.as_ptr() as u64, size_of_val(ids), Place::Host, false) }, kind)
    }
}

impl<'a> From<&'a [i64]> for Ids<'a> {
    fn from(ids: &'a [i64]) -> Self {
        Self::of_slice(ids, IdType::I64)
    }
}

impl<'a> From<&'a [i32]> for Ids<'a> {
    fn from(ids: &'a [i32]) -> Self {
        Self::of_slice(ids, IdType::I32)
    }
}
