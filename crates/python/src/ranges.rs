//! A list of ranges from three columns of integers: lists, or arrays of any framework on any device.

use gpusluice::{ByteRange, Lent, Place, Spare};
use pyo3::exceptions::{PyMemoryError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::{PyList, PyRange, PyTuple};

use crate::array::{Description, Item};
use crate::error::{OrRaise, invalid};
use crate::settings::unsigned;

/// `sizes` may be one integer, for ranges of one size.
pub(crate) fn ranges(
    file_offsets: &Bound<'_, PyAny>,
    buf_offsets: &Bound<'_, PyAny>,
    sizes: &Bound<'_, PyAny>,
) -> PyResult<Lent<ByteRange>> {
    static SPARE: Spare<ByteRange> = Spare::new();
    let (file_offsets, buf_offsets) =
        (Column::of("file_offsets", file_offsets)?, Column::of("buf_offsets", buf_offsets)?);
    let mut ranges = SPARE.lend(file_offsets.len);
    fill(&mut ranges, file_offsets.len)?;
    file_offsets.store(&mut ranges, |range, value| range.file_offset = value)?;
    buf_offsets.store(&mut ranges, |range, value| range.buffer_offset = value)?;
    if sizes.len().is_ok() || !sizes.hasattr("__index__")? {
        Column::of("sizes", sizes)?.store(&mut ranges, |range, value| range.len = value)?;
    } else {
        let len = unsigned("sizes", sizes.extract()?)?;
        ranges.iter_mut().for_each(|range| range.len = len);
    }
    Ok(ranges)
}

/// One column on its own.
pub(crate) fn integers(name: &'static str, given: &Bound<'_, PyAny>) -> PyResult<Vec<u64>> {
    let column = Column::of(name, given)?;
    let mut values = zeroed(column.len)?;
    column.store(&mut values, |place, value| *place = value).map(|()| values)
}

/// A broadcast array or a `range` can claim any length at no cost.
fn fill<T: Clone + Default>(empty: &mut Vec<T>, len: usize) -> PyResult<()> {
    empty.try_reserve_exact(len).map_err(|_| PyMemoryError::new_err(format!("no memory for {len} ranges")))?;
    empty.resize(len, T::default());
    Ok(())
}

fn zeroed<T: Clone + Default>(len: usize) -> PyResult<Vec<T>> {
    let mut values = Vec::new();
    fill(&mut values, len).map(|()| values)
}

struct Column<'a, 'py> {
    name: &'static str,
    len: usize,
    object: &'a Bound<'py, PyAny>,
    /// None for a sequence of Python integers.
    array: Option<Description<'py>>,
}

impl<'a, 'py> Column<'a, 'py> {
    fn of(name: &'static str, object: &'a Bound<'py, PyAny>) -> PyResult<Self> {
        if object.is_instance_of::<PyList>() || object.is_instance_of::<PyTuple>() || object.is_instance_of::<PyRange>()
        {
            return Ok(Self { name, len: object.len()?, object, array: None });
        }
        let array = Description::of(object, None)?;
        match array.shape[..] {
            [len] => Ok(Self { name, len, object, array: Some(array) }),
            _ => Err(invalid(format!("{name} must have one dimension, and has the shape {:?}", array.shape))),
        }
    }

    fn store<R>(&self, ranges: &mut [R], set: impl Fn(&mut R, u64) + Copy) -> PyResult<()> {
        let Self { name, len, .. } = *self;
        if len != ranges.len() {
            return Err(invalid(format!("{name} has {len} entries, and file_offsets has {}", ranges.len())));
        }
        match &self.array {
            _ if len == 0 => Ok(()),
            None => {
                for (position, range) in ranges.iter_mut().enumerate() {
                    let value: i64 = self.object.get_item(position)?.extract()?;
                    set(range, value.try_into().map_err(|_| self.negative(position))?);
                }
                Ok(())
            }
            Some(array) => match array.item {
                Item::Signed(8) => self.store_as::<i64, R>(array, ranges, set),
                Item::Signed(4) => self.store_as::<i32, R>(array, ranges, set),
                Item::Signed(2) => self.store_as::<i16, R>(array, ranges, set),
                Item::Signed(1) => self.store_as::<i8, R>(array, ranges, set),
                Item::Unsigned(8) => self.store_as::<u64, R>(array, ranges, set),
                Item::Unsigned(4) => self.store_as::<u32, R>(array, ranges, set),
                Item::Unsigned(2) => self.store_as::<u16, R>(array, ranges, set),
                Item::Unsigned(1) => self.store_as::<u8, R>(array, ranges, set),
                _ => Err(PyTypeError::new_err(format!("{name} must hold integers in native byte order"))),
            },
        }
    }

    fn store_as<T: Copy + TryInto<u64>, R>(
        &self,
        array: &Description<'py>,
        ranges: &mut [R],
        set: impl Fn(&mut R, u64),
    ) -> PyResult<()> {
        let stride = array.strides.as_ref().map_or(size_of::<T>() as isize, |strides| strides[0]);
        let mut first = array.address as *const u8;
        let mut on_host;
        if array.place != Place::Host {
            let last = stride * (self.len as isize - 1);
            on_host = zeroed::<u8>(last.unsigned_abs() + size_of::<T>())?;
            let (to, len) = (on_host.as_mut_ptr() as u64, on_host.len());
            let (stream, from) = (array.earlier_work(), array.address.wrapping_add_signed(last.min(0) as i64));
            // SAFETY: from the array's lowest element to its highest, and both sides outlive the wait.
            let copy = || unsafe { stream.copy(to, from, len) }.and_then(|()| stream.spin());
            self.object.py().detach(copy).or_raise()?;
            first = on_host[last.min(0).unsigned_abs()..].as_ptr();
        }
        for (position, range) in ranges.iter_mut().enumerate() {
            // SAFETY: there are as many elements as ranges.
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
