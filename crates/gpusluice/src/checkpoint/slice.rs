//! A box within a tensor, as ranges of its file.

use std::ops::Range;

use super::Tensor;
use crate::{ByteRange, Error, Result};

/// Equal runs of bytes, which lie apart in the file and together in memory.
#[derive(Debug)]
pub(super) struct Runs {
    first: u64,
    len: u64,
    /// The count and the step in bytes of each dimension outside a run, innermost first.
    outer: Vec<(u64, u64)>,
}

impl Runs {
    /// `slice` has a range for each of the leading dimensions. The others are taken whole.
    pub(super) fn of(tensor: &Tensor, slice: &[Range<u64>]) -> Result<Self> {
        let Tensor { name, element, shape, .. } = tensor;
        let refuse =
            |why| Err(Error::invalid(format!("the slice {slice:?} of tensor {name:?}, {element} {shape:?}, {why}")));
        if slice.len() > shape.len() || slice.iter().zip(shape).any(|(part, &n)| part.start > part.end || part.end > n)
        {
            return refuse("does not lie inside it");
        }
        if tensor.bytes == 0 || slice.iter().any(Range::is_empty) {
            return Ok(Self { first: tensor.offset, len: 0, outer: Vec::new() });
        }
        // In bits, none above the tensor's own count.
        let (mut first, mut len, mut step, mut outer) = (0, element.bits(), element.bits(), Vec::new());
        for (dimension, &extent) in shape.iter().enumerate().rev() {
            let part = slice.get(dimension).cloned().unwrap_or(0..extent);
            let count = part.end - part.start;
            if len == step {
                len *= count;
            } else if count > 1 {
                outer.push((count, step));
            }
            first += part.start * step;
            step *= extent;
        }
        if [first, len].into_iter().chain(outer.iter().map(|&(_, step)| step)).any(|bits| bits % 8 != 0) {
            return refuse("would split a byte");
        }
        let outer = outer.into_iter().map(|(count, step)| (count, step / 8)).collect();
        Ok(Self { first: tensor.offset + first / 8, len: len / 8, outer })
    }

    pub(super) fn count(&self) -> u64 {
        self.outer.iter().map(|&(count, _)| count).product()
    }

    pub(super) fn bytes(&self) -> u64 {
        self.count() * self.len
    }

    pub(super) fn range(&self, number: u64) -> ByteRange {
        let place = |(offset, rest), &(count, step)| (offset + rest % count * step, rest / count);
        let (file_offset, _) = self.outer.iter().fold((self.first, number), place);
        ByteRange { file_offset, buffer_offset: number * self.len, len: self.len }
    }
}
