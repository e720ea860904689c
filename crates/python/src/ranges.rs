//! A list of ranges from three columns of integers: lists, or arrays of any framework on any device.

use gpusluice::{ByteRange, Lent, Place, Spare};
use pyo3::exceptions::{PyMemoryError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::{PyList, PyRange, PyTuple};

use crate::array::{Description, Item};
use crate::error::{OrRaise, invalid};
use crate::settings::unsigned;
use crate::unlocked::Unlocked;

/// Ranges that take all three columns in turn while they are in the processor's cache.
const BLOCK: usize = 512;

/// `sizes` may be one integer, for ranges of one size.
pub(crate) fn ranges(
    file_offsets: &Bound<'_, PyAny>,
    buf_offsets: &Bound<'_, PyAny>,
    sizes: &Bound<'_, PyAny>,
) -> PyResult<Lent<ByteRange>> {
    static SPARE: Spare<ByteRange> = Spare::new();
    let file_offsets = Column::of("file_offsets", file_offsets)?;
    let count = file_offsets.len;
    let buf_offsets = Column::of("buf_offsets", buf_offsets)?.of_len(count)?;
    let (sizes, len) = match sizes.len().is_ok() || !sizes.hasattr("__index__")? {
        true => (Some(Column::of("sizes", sizes)?.of_len(count)?), 0),
        false => (None, unsigned("sizes", sizes.extract()?)?),
    };
    let mut ranges = SPARE.lend(count);
    reserve(&mut ranges, count)?;
    for start in (0..count).step_by(BLOCK) {
        ranges.resize(count.min(start + BLOCK), ByteRange { len, ..ByteRange::default() });
        let block = &mut ranges[start..];
        file_offsets.store(start, block, |range, value| range.file_offset = value)?;
        buf_offsets.store(start, block, |range, value| range.buffer_offset = value)?;
        sizes.iter().try_for_each(|sizes| sizes.store(start, block, |range, value| range.len = value))?;
    }
    Ok(ranges)
}

/// One column on its own.
pub(crate) fn integers(name: &'static str, given: &Bound<'_, PyAny>) -> PyResult<Vec<u64>> {
    let column = Column::of(name, given)?;
    let mut values = zeroed(column.len)?;
    column.store(0, &mut values, |place, value| *place = value).map(|()| values)
}

/// A broadcast array or a `range` can claim any length at no cost.
fn reserve<T>(list: &mut Vec<T>, len: usize) -> PyResult<()> {
    list.try_reserve_exact(len).map_err(|_| PyMemoryError::new_err(format!("no memory for {len} ranges")))
}

fn zeroed<T: Clone + Default>(len: usize) -> PyResult<Vec<T>> {
    let mut values = Vec::new();
    reserve(&mut values, len)?;
    values.resize(len, T::default());
    Ok(values)
}

/// An array's integers, in host memory.
struct Integers<'py> {
    array: Description<'py>,
    stride: isize,
    /// Of an array on a device: the bytes from its lowest element to its highest, and where the first lies in them.
    copy: Option<(Vec<u8>, usize)>,
}

impl<'py> Integers<'py> {
    fn of(py: Python<'py>, name: &str, array: Description<'py>, len: usize) -> PyResult<Self> {
        let (Item::Signed(width @ (1 | 2 | 4 | 8)) | Item::Unsigned(width @ (1 | 2 | 4 | 8))) = array.item else {
            return Err(PyTypeError::new_err(format!("{name} must hold integers in native byte order")));
        };
        let stride = array.strides.as_ref().map_or(width as isize, |strides| strides[0]);
        if array.place == Place::Host {
            return Ok(Self { array, stride, copy: None });
        }
        let last = stride * (len as isize - 1);
        let mut bytes = zeroed::<u8>(last.unsigned_abs() + width)?;
        let (to, len) = (bytes.as_mut_ptr() as u64, bytes.len());
        let (stream, from) = (array.earlier_work(), array.address.wrapping_add_signed(last.min(0) as i64));
        // SAFETY: from the array's lowest element to its highest, and both sides outlive the wait.
        py.unlocked(|| unsafe { stream.copy(to, from, len) }.and_then(|()| stream.spin())).or_raise()?;
        Ok(Self { array, stride, copy: Some((bytes, last.min(0).unsigned_abs())) })
    }

    fn first(&self) -> *const u8 {
        self.copy.as_ref().map_or(self.array.address as _, |(bytes, first)| bytes.as_ptr().wrapping_add(*first))
    }
}

struct Column<'a, 'py> {
    name: &'static str,
    len: usize,
    object: &'a Bound<'py, PyAny>,
    /// None for a sequence of Python integers, and for an empty array of any type.
    integers: Option<Integers<'py>>,
}

impl<'a, 'py> Column<'a, 'py> {
    fn of(name: &'static str, object: &'a Bound<'py, PyAny>) -> PyResult<Self> {
        if object.is_instance_of::<PyList>() || object.is_instance_of::<PyTuple>() || object.is_instance_of::<PyRange>()
        {
            return Ok(Self { name, len: object.len()?, object, integers: None });
        }
        let array = Description::of(object, None)?;
        let [len] = array.shape[..] else {
            return Err(invalid(format!("{name} must have one dimension, and has the shape {:?}", array.shape)));
        };
        let integers = (len > 0).then(|| Integers::of(object.py(), name, array, len)).transpose()?;
        Ok(Self { name, len, object, integers })
    }

    fn of_len(self, count: usize) -> PyResult<Self> {
        let Self { name, len, .. } = self;
        if len == count {
            return Ok(self);
        }
        Err(invalid(format!("{name} has {len} entries, and file_offsets has {count}")))
    }

    /// Sets each of `ranges` from an entry, from number `start` on.
    fn store<R>(&self, start: usize, ranges: &mut [R], set: impl Fn(&mut R, u64)) -> PyResult<()> {
        let entries = (start..self.len).zip(ranges);
        let Some(integers) = &self.integers else {
            for (position, range) in entries {
                let entry = self.object.get_item(position)?;
                // A mask would pass for zeros and ones.
                if entry.is_instance_of::<pyo3::types::PyBool>() {
                    return Err(PyTypeError::new_err(format!("{} must hold integers, not bools", self.name)));
                }
                let value: i64 = entry.extract()?;
                set(range, value.try_into().map_err(|_| self.negative(position))?);
            }
            return Ok(());
        };
        match integers.array.item {
            Item::Signed(8) => self.store_as::<i64, R>(integers, entries, set),
            Item::Signed(4) => self.store_as::<i32, R>(integers, entries, set),
            Item::Signed(2) => self.store_as::<i16, R>(integers, entries, set),
            Item::Signed(1) => self.store_as::<i8, R>(integers, entries, set),
            Item::Unsigned(8) => self.store_as::<u64, R>(integers, entries, set),
            Item::Unsigned(4) => self.store_as::<u32, R>(integers, entries, set),
            Item::Unsigned(2) => self.store_as::<u16, R>(integers, entries, set),
            // `Integers` admits no other.
            _ => self.store_as::<u8, R>(integers, entries, set),
        }
    }

    fn store_as<'r, T: Copy + TryInto<u64>, R: 'r>(
        &self,
        integers: &Integers,
        entries: impl Iterator<Item = (usize, &'r mut R)>,
        set: impl Fn(&mut R, u64),
    ) -> PyResult<()> {
        let (first, stride) = (integers.first(), integers.stride);
        for (position, range) in entries {
            // SAFETY: `store` gives only positions that the array has, and `T` is its type.
            let value = unsafe { first.offset(position as isize * stride).cast::<T>().read_unaligned() };
            set(range, value.try_into().map_err(|_| self.negative(position))?);
        }
        Ok(())
    }

    #[cold]
    fn negative(&self, position: usize) -> PyErr {
        invalid(format!("{}[{position}] is negative", self.name))
    }
}
