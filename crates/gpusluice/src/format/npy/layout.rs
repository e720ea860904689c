//! Where a table's rows lie in its file.

use super::header::{self, Header, array_bytes, tuple};
use super::{Dtype, malformed};
use crate::{Error, Result, Source};

/// What the caller says about a table. A raw file needs some of it; a .npy file needs none, and must agree with it.
#[derive(Clone, Debug, Default)]
pub struct LayoutHint {
    /// The size of a row.
    pub row_bytes: Option<u64>,
    /// The elements' type. It replaces a .npy file's own if it is as wide, which is how bfloat16 is read.
    pub dtype: Option<Dtype>,
    /// The whole shape, rows first. A raw file may be longer than this needs.
    pub shape: Option<Vec<u64>>,
    /// Where the first row starts.
    pub offset: Option<u64>,
}

/// A C-ordered array of one or more dimensions at some offset of a file. Its rows are not empty, and its end fits
/// in an `i64`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layout {
    dtype: Dtype,
    shape: Vec<u64>,
    row_bytes: u64,
    data_offset: u64,
}

impl Layout {
    /// An array of `shape` whose first row is at `data_offset`.
    pub fn new(dtype: Dtype, shape: Vec<u64>, data_offset: u64) -> Result<Self> {
        let Some((_, row)) = shape.split_first() else {
            return Err(malformed("the array is a single value and has no rows; a table needs one dimension or more"));
        };
        let end = array_bytes(dtype.bytes(), &shape)?.saturating_add(data_offset);
        if i64::try_from(end).is_err() {
            return Err(malformed(format!("the shape {} is absurd at offset {data_offset}", tuple(&shape))));
        }
        match array_bytes(dtype.bytes(), row)? {
            0 => Err(malformed(format!("the rows of the shape {} are empty", tuple(&shape)))),
            row_bytes => Ok(Self { dtype, shape, row_bytes, data_offset }),
        }
    }

    /// The layout of `source`: from its header if it is a .npy file, else from `hint`. It holds all of the rows.
    pub fn of(source: &dyn Source, hint: &LayoutHint) -> Result<Self> {
        let version = source.version().map_err(|error| Error::io("find its length", error))?;
        let fill = |start: &mut [u8]| {
            source.read_exact_at(version, start, 0).map_err(|error| Error::io("read its header", error))
        };
        Self::read(version.len, hint, fill)
    }

    /// The same for `len` bytes, of which `fill` reads the first.
    pub(crate) fn read(len: u64, hint: &LayoutHint, fill: impl Fn(&mut [u8]) -> Result<()>) -> Result<Self> {
        let first = |bytes: usize| {
            let mut start = vec![0; len.min(bytes as u64) as usize];
            fill(&mut start).map(|()| start)
        };
        let start = first(header::PREFIX_BYTES)?;
        let layout = if start.starts_with(header::MAGIC) {
            Self::of_npy(Header::parse(&first(header::locate(&start, len)?.end)?)?, hint)?
        } else if hint.row_bytes.is_none() && hint.dtype.is_none() && hint.shape.is_none() {
            return Err(not_npy(&start, "for a raw table give the bytes of a row, or the dtype and shape"));
        } else {
            Self::of_raw(len, hint)?.agreeing_with(hint)?
        };
        let end = layout.data_offset + layout.data_bytes();
        if end > len {
            return Err(malformed(format!("the file is cut short: it has {len} bytes, and {layout} needs {end}")));
        }
        Ok(layout)
    }

    fn of_npy(header: Header, hint: &LayoutHint) -> Result<Self> {
        let stored: Dtype = header.descr.parse().map_err(|error: Error| malformed(error.to_string()))?;
        if header.fortran_order {
            return Err(malformed(
                "the array is in Fortran order, so its rows are not contiguous; save numpy.ascontiguousarray(array)",
            ));
        }
        Self::new(stored, header.shape, header.data_offset as u64)?.agreeing_with(hint)
    }

    /// A header's layout, unless `hint` says otherwise. The hint's dtype replaces one that only holds its bits.
    pub(crate) fn agreeing_with(self, hint: &LayoutHint) -> Result<Self> {
        let disagree = |given| Err(Error::invalid(format!("the file holds {self}, which does not fit the {given}")));
        match hint {
            LayoutHint { dtype: Some(dtype), .. } if !self.dtype.may_hold(dtype) => {
                disagree(format!("dtype {dtype}: rows are never converted, so cast them after reading"))
            }
            LayoutHint { shape: Some(shape), .. } if *shape != self.shape => {
                disagree(format!("shape {}", tuple(shape)))
            }
            LayoutHint { offset: Some(offset), .. } if *offset != self.data_offset => {
                disagree(format!("offset {offset}: its rows start at byte {}", self.data_offset))
            }
            LayoutHint { row_bytes: Some(given), .. } if *given != self.row_bytes => {
                Err(Error::invalid(format!("{self} has rows of {} bytes, not the {given} given", self.row_bytes)))
            }
            _ => Ok(Self { dtype: hint.dtype.clone().unwrap_or(self.dtype), ..self }),
        }
    }

    fn of_raw(len: u64, hint: &LayoutHint) -> Result<Self> {
        let offset = hint.offset.unwrap_or(0);
        let bytes = len.checked_sub(offset).ok_or_else(|| {
            Error::invalid(format!("the offset {offset} lies past the end of the file, which has {len} bytes"))
        })?;
        let dtype = hint.dtype.clone().unwrap_or(Dtype::UINT8);
        if let Some(shape) = &hint.shape {
            let layout = Self::new(dtype, shape.clone(), offset)?;
            if hint.dtype.is_none() && hint.row_bytes.is_none() && layout.data_bytes() != bytes {
                return Err(Error::invalid(format!("give the dtype too: its {bytes} bytes are not {layout}")));
            }
            return Ok(layout);
        }
        let row_bytes = hint.row_bytes.unwrap_or(dtype.bytes());
        if row_bytes == 0 || !row_bytes.is_multiple_of(dtype.bytes()) {
            return Err(Error::invalid(format!("a row of {row_bytes} bytes is not one or more elements of {dtype}")));
        }
        if !bytes.is_multiple_of(row_bytes) {
            return Err(malformed(format!(
                "its {bytes} bytes are not a whole number of rows of {row_bytes} bytes ({} are left over): \
                 the row size or the offset is wrong, or the file is cut short",
                bytes % row_bytes
            )));
        }
        let columns = hint.row_bytes.map(|row_bytes| row_bytes / dtype.bytes());
        Self::new(dtype, [bytes / row_bytes].into_iter().chain(columns).collect(), offset)
    }

    /// The elements' type.
    pub fn dtype(&self) -> &Dtype {
        &self.dtype
    }

    /// The whole shape, rows first.
    pub fn shape(&self) -> &[u64] {
        &self.shape
    }

    /// How many rows there are; perhaps none.
    pub fn rows(&self) -> u64 {
        self.shape[0]
    }

    /// The size of a row; never zero.
    pub fn row_bytes(&self) -> u64 {
        self.row_bytes
    }

    /// Where the first row starts.
    pub fn data_offset(&self) -> u64 {
        self.data_offset
    }

    /// The size of all rows together.
    pub fn data_bytes(&self) -> u64 {
        self.rows() * self.row_bytes
    }

    /// A .npy header for this dtype and shape, padded to a multiple of `align` bytes. numpy's own is 64.
    pub fn npy_header(&self, align: u16) -> Vec<u8> {
        header::header(&self.dtype, &self.shape, align)
    }
}

/// As in `float32 of shape (1000, 128)`.
impl std::fmt::Display for Layout {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} of shape {}", self.dtype, tuple(&self.shape))
    }
}

/// `advice` is for a file of an unknown kind.
pub(super) fn not_npy(start: &[u8], advice: &str) -> Error {
    malformed(match start {
        [] => "the file is empty",
        [b'P', b'K', 3, 4, ..] => "it is a zip archive (.npz or .pt), not a .npy file; save the array with numpy.save",
        [_, _, _, _, 0, 0, 0, 0, b'{', ..] => "it is a safetensors file, not a .npy file; name one of its tensors",
        _ if header::MAGIC.starts_with(start) => "the .npy file is cut short: it ends inside its header",
        _ => return malformed(format!("it is not a .npy file; {advice}")),
    })
}

#[cfg(test)]
mod tests;
