//! Where a call's blocks lie in memory.

use std::collections::HashSet;
use std::sync::Arc;

use super::Number;
use crate::format::safetensors::Element;
use crate::memory::EarlierWork;
use crate::memory::checksum::{BlockPart, Checksummer, Sums};
use crate::{Buffer, ByteRange, Error, File, Place, Result, Stream, Transfers};

/// The memory of one block for each key of a call.
#[derive(Debug, Default)]
pub struct Blocks<'a> {
    pub(super) layers: Vec<Layer<'a>>,
    /// None until [`Blocks::checked`], for rows.
    slots: Option<Vec<u64>>,
    pub(super) element: Option<Element>,
    may_be_short: bool,
    /// What each block lacks of the store's length. Known after [`Blocks::checked`].
    missing_bytes: u64,
}

/// Slot `n` has `len` bytes at `n * stride` from each of `starts`.
#[derive(Debug)]
pub(super) struct Layer<'a> {
    pub(super) buffer: Buffer<'a>,
    starts: Vec<u64>,
    len: u64,
    stride: u64,
}

impl Layer<'_> {
    /// How many slots lie inside its buffer.
    fn slots(&self) -> u64 {
        let end = self.starts.iter().max().map_or(0, |start| start.saturating_add(self.len));
        (self.buffer.len() as u64).checked_sub(end).map_or(0, |rest| rest.checked_div(self.stride).unwrap_or(0) + 1)
    }
}

/// A key's position in its call, and the block that it moves.
pub(super) type Move = (usize, Number);

impl<'a> Blocks<'a> {
    /// One block after another, just as many as there are keys.
    pub fn rows(buffer: impl Into<Buffer<'a>>) -> Self {
        Self::default().layer(buffer, 0)
    }

    /// Each key's block is its slot of every [`Blocks::layer`], joined in their order.
    pub fn paged(slots: impl Into<Vec<u64>>) -> Self {
        Self { slots: Some(slots.into()), ..Self::default() }
    }

    /// Adds a layer of paged blocks: an array of slots of `slot_bytes` each. All layers are on one device.
    #[must_use]
    pub fn layer(self, buffer: impl Into<Buffer<'a>>, slot_bytes: u64) -> Self {
        self.strided_layer(buffer, [0], slot_bytes, slot_bytes)
    }

    /// Adds a layer whose slot `n` has `len` bytes at `n * stride` from each of `starts`. K and V in an array of shape
    /// `[2, slots, ...]` are two starts, and K alone in one of `[slots, 2, ...]` has a stride of twice its length.
    #[must_use]
    pub fn strided_layer(
        mut self,
        buffer: impl Into<Buffer<'a>>,
        starts: impl Into<Vec<u64>>,
        len: u64,
        stride: u64,
    ) -> Self {
        self.layers.push(Layer { buffer: buffer.into(), starts: starts.into(), len, stride });
        self
    }

    /// Names the type of the elements. A store keeps that of its first such put, and refuses any other.
    #[must_use]
    pub fn element(self, element: Element) -> Self {
        Self { element: Some(element), ..self }
    }

    /// Lets paged blocks be shorter than the store's. A key must be got with the length that it was put with.
    #[must_use]
    pub fn may_be_short(self) -> Self {
        Self { may_be_short: true, ..self }
    }

    /// Refuses what does not make `count` blocks, before the store is changed.
    pub(super) fn checked(mut self, count: usize, block_bytes: u64, is_written: bool) -> Result<Self> {
        let refuse = |problem: String| Err(Error::invalid(problem));
        if let (None, [Layer { buffer, len, stride, .. }]) = (&self.slots, &mut self.layers[..]) {
            if (count as u64).checked_mul(block_bytes) != Some(buffer.len() as u64) {
                return refuse(format!("{} bytes are not {count} blocks of {block_bytes}, one a key", buffer.len()));
            }
            (*len, *stride, self.slots) = (block_bytes, block_bytes, Some((0..count as u64).collect()));
        }
        self.layers.retain(|layer| layer.len > 0 && !layer.starts.is_empty());
        let (slots, mut seen) = (self.slots(), HashSet::new());
        let bytes_of = |layer: &Layer| layer.len.saturating_mul(layer.starts.len() as u64);
        let joined = self.layers.iter().map(bytes_of).fold(0, u64::saturating_add);
        if slots.len() != count {
            return refuse(format!("{count} keys need as many slots, not {}", slots.len()));
        }
        if count > 0 && joined != block_bytes && !(self.may_be_short && (1..block_bytes).contains(&joined)) {
            return refuse(format!("a slot of every layer makes {joined} bytes, but a block has {block_bytes}"));
        }
        let missing_bytes = block_bytes.saturating_sub(joined);
        if let Some(slot) = slots.iter().find(|slot| is_written && !seen.insert(**slot)) {
            return refuse(format!("slot {slot} is the destination of two keys"));
        }
        let highest = slots.iter().max();
        for (number, layer) in self.layers.iter().enumerate() {
            let (held, layer) = (layer.slots(), &layer.buffer);
            if let Some(slot) = highest.filter(|slot| **slot >= held) {
                return refuse(format!("slot {slot} lies outside layer {number}, which has {held}"));
            }
            if layer.place() != self.place() {
                return refuse(format!("layer {number} is not on the device of layer 0"));
            }
            if is_written {
                layer.require_writable()?;
            }
        }
        Ok(Self { missing_bytes, ..self })
    }

    pub(super) fn slots(&self) -> &[u64] {
        self.slots.as_deref().unwrap_or_default()
    }

    pub(super) fn place(&self) -> Place {
        self.layers.first().map_or(Place::Host, |layer| layer.buffer.place())
    }

    /// Queues the checksum of each of `moves`, which is not empty.
    ///
    /// # Safety
    /// As for [`Checksummer::start`]. It has been checked.
    pub(super) unsafe fn start_checksums(
        &self,
        with: &Checksummer,
        moves: &[Move],
        stream: Option<&Stream>,
    ) -> Result<Sums> {
        let parts = self.parts().map(|(layer, start, offset)| BlockPart {
            first: layer.buffer.address() + start,
            stride: layer.stride,
            offset,
            len: layer.len,
        });
        let slots = moves.iter().map(|&(position, _)| self.slots()[position]);
        // SAFETY: the caller's promise.
        let sums = unsafe { with.start(self.place().device(), parts, slots, stream) }?;
        // Padding alone would let a block pass for one with a few zeros more.
        Ok(sums.plus(self.missing_bytes))
    }

    /// Each part of a block: its layer, its start there, and its offset in the block.
    fn parts(&self) -> impl Iterator<Item = (&Layer<'a>, u64, u64)> {
        let starts = self.layers.iter().flat_map(|layer| layer.starts.iter().map(move |&start| (layer, start)));
        starts.scan(0, |end, (layer, start)| Some((layer, start, std::mem::replace(end, *end + layer.len))))
    }

    /// Adds the blocks at `places`, each a key's position and an offset of `file`, in buffers that `lend` makes.
    pub(super) fn add_to<'s, 'b>(
        &'s self,
        transfers: &mut Transfers<'b>,
        file: &File,
        places: &[(usize, u64)],
        lend: impl Fn(&'s Buffer<'a>) -> Buffer<'b>,
    ) -> Result<()> {
        self.parts().try_for_each(|(layer, start, within)| {
            let range = |&(position, offset): &(usize, u64)| ByteRange {
                file_offset: offset + within,
                buffer_offset: start + self.slots()[position] * layer.stride,
                len: layer.len,
            };
            transfers.add(file, lend(&layer.buffer), places.iter().map(range))
        })
    }
}

impl Blocks<'static> {
    fn map_buffers(mut self, change: impl Fn(Buffer<'static>) -> Buffer<'static>) -> Self {
        self.layers = self.layers.into_iter().map(|layer| Layer { buffer: change(layer.buffer), ..layer }).collect();
        self
    }

    /// For a background job, which waits for the layers' streams by itself.
    pub(super) fn unordered(self) -> (Self, EarlierWork) {
        let mut streams = EarlierWork::default();
        self.layers.iter().for_each(|layer| streams.add(&layer.buffer));
        (self.map_buffers(Buffer::unordered), streams)
    }

    /// For a worker thread to keep.
    pub(super) fn shared(self) -> Arc<Self> {
        Arc::new(self.map_buffers(Buffer::without_stream))
    }

    /// The blocks at `places` for a job, which keeps the memory.
    pub(super) fn owning_transfers(
        self: &Arc<Self>,
        file: &File,
        places: &[(usize, u64)],
    ) -> Result<Transfers<'static>> {
        let mut transfers = Transfers::new();
        self.add_to(&mut transfers, file, places, |layer| {
            let is_writable = layer.require_writable().is_ok();
            // SAFETY: it keeps the buffer whose memory it names.
            unsafe { Buffer::from_raw(layer.address(), layer.len(), layer.place(), is_writable) }.keeping(self.clone())
        })?;
        Ok(transfers)
    }
}
