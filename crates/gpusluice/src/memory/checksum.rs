//! Checksums of the caller's memory, taken on its device so that they cover the whole way to the drive and back.
//! The layouts are those of `kernels/checksum.cu`.

use std::ops::{Range, RangeInclusive};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use gpusluice_device::{Device, Event, Grid, PerProcess, Pinned, Stream};

use super::{Allocation, Buffer, EarlierWork, OUTSIDE, Pool, Scratch, wait_for};
use crate::kernels::kernels;
use crate::{Error, Result};

kernels!("checksum": CHECKSUM = gpusluice_checksum);

/// What one warp sums: less in a small call, which then has enough warps to end soon.
const PIECE_BYTES: RangeInclusive<u64> = 4 << 10..=64 << 10;
const ENOUGH_PIECES: u64 = 1024;
/// On the CPU, what is worth another thread.
const THREAD_BYTES: u64 = 4 << 20;

#[repr(C)]
#[derive(Clone, Copy)]
struct Checksums {
    pieces: u64,
    slots: u64,
    sums: u64,
    piece_count: u64,
    slot_count: u64,
}

/// The `len` bytes from `offset` of a block, which for slot `n` lie at `first + n * stride`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct BlockPart {
    pub(crate) first: u64,
    pub(crate) stride: u64,
    pub(crate) offset: u64,
    pub(crate) len: u64,
}

/// A kernel's tables and answers, and a stream for a call that has none.
#[derive(Debug)]
struct Workspace {
    memory: Pinned,
    stream: Stream,
}

impl Allocation for Workspace {
    fn allocate(device: Device, bytes: usize) -> Result<Self> {
        Ok(Self { memory: Pinned::new(device, bytes)?, stream: Stream::new(device)? })
    }
}

#[derive(Debug, Default)]
pub(crate) struct Checksummer(Pool<Workspace>);

/// Checksums that a stream has yet to take.
#[derive(Debug)]
pub(crate) struct Sums {
    scratch: Scratch<Workspace>,
    /// The words of the scratch that take the sums of the pieces, slot after slot.
    words: Range<usize>,
    /// For each piece, whether a block starts with it.
    is_first: Vec<bool>,
    /// What every sum starts from.
    initial: u64,
    /// What the kernel used, if it ran on the CPU.
    cpu: Arc<OnceLock<Duration>>,
    /// Follows the kernel.
    pub(crate) end: Event,
}

impl Checksummer {
    /// Queues the checksums of the blocks that `parts` make for each of `slots`, on `stream` or else on one of its own.
    /// Neither list is empty.
    ///
    /// # Safety
    /// That memory is on `device`, and both it and the answer live until the stream has passed [`Sums::end`].
    pub(crate) unsafe fn start(
        &self,
        device: Device,
        parts: impl Iterator<Item = BlockPart>,
        slots: impl ExactSizeIterator<Item = u64>,
        stream: Option<&Stream>,
    ) -> Result<Sums> {
        let (parts, slot_count, mut table) = (Vec::from_iter(parts), slots.len(), Vec::new());
        let bytes = parts.iter().map(|part| part.len).sum::<u64>() * slot_count as u64;
        let step = (bytes / ENOUGH_PIECES).next_power_of_two().clamp(*PIECE_BYTES.start(), *PIECE_BYTES.end());
        for BlockPart { first, stride, offset, len } in parts {
            let piece = |at| [first + at, stride, offset + at, step.min(len - at)];
            table.extend((0..len).step_by(step as usize).flat_map(piece));
        }
        let is_first: Vec<_> = table.chunks(4).map(|piece| piece[2] == 0).collect();
        let (pieces, items) = (is_first.len(), is_first.len() * slot_count);
        table.extend(slots);
        let (scratch, end) = (self.0.take(device, 8 * (table.len() + items))?, Event::new(device)?);
        let word = |index: usize| scratch.memory.address() + 8 * index as u64;
        let job = Checksums {
            pieces: word(0),
            slots: word(4 * pieces),
            sums: word(table.len()),
            piece_count: pieces as u64,
            slot_count: slot_count as u64,
        };
        let (wanted, most) = match device {
            Device::Cpu => (bytes.div_ceil(THREAD_BYTES), device.processors()),
            _ => (items.div_ceil(8) as u64, 8 * device.processors()),
        };
        // Starting a thread for a CPU stream would take longer than the sum of a small block.
        let runs_here = device == Device::Cpu && stream.is_none();
        let (stream, cpu) = (stream.unwrap_or(&scratch.stream), Arc::new(OnceLock::new()));
        let (grid, noted) = (Grid { blocks: wanted.min(most.into()) as u32, threads: 256 }, cpu.clone());
        // SAFETY: the scratch was sized for the table and the sums, and the blocks are the caller's promise.
        unsafe {
            scratch.memory.as_ptr().cast::<u64>().copy_from_nonoverlapping(table.as_ptr(), table.len());
            let note = move |time| _ = noted.set(time);
            if runs_here {
                note(CHECKSUM.run_on_cpu(grid.blocks, job))
            } else {
                stream.launch_timed(&CHECKSUM, grid, job, note)?
            }
        }
        stream.record(&end).inspect_err(|_| _ = stream.synchronize())?;
        Ok(Sums { scratch, words: table.len()..table.len() + items, is_first, initial: 0, cpu, end })
    }

    pub(crate) fn release(&self) {
        self.0.clear();
    }
}

impl Sums {
    /// Adds `term` to each checksum.
    pub(crate) fn plus(self, term: u64) -> Self {
        Self { initial: term, ..self }
    }

    /// The CPU time of other threads, once the checksums are there.
    pub(crate) fn cpu(&self) -> Duration {
        self.cpu.get().copied().unwrap_or_default()
    }

    /// Waits for the checksums.
    pub(crate) fn finish(&self) -> Result<Vec<u64>> {
        self.end.wait()?;
        // SAFETY: inside the scratch, and the kernel has ended.
        let parts = unsafe { std::slice::from_raw_parts(self.scratch.memory.as_ptr().cast::<u64>(), self.words.end) };
        let mut sums = Vec::new();
        for (&part, &is_first) in parts[self.words.clone()].iter().zip(self.is_first.iter().cycle()) {
            match sums.last_mut() {
                Some(sum) if !is_first => *sum = part.wrapping_add(*sum),
                _ => sums.push(part.wrapping_add(self.initial)),
            }
        }
        Ok(sums)
    }
}

/// For each buffer, the checksum of each `block_bytes` of it, and of the rest.
#[doc(hidden)]
pub fn checksums(buffers: &[Buffer], block_bytes: u64) -> Result<Vec<Vec<u64>>> {
    static CHECKSUMMER: PerProcess<Checksummer> = PerProcess::new();
    if block_bytes == 0 {
        return Err(Error::invalid("a checksum's block cannot be empty"));
    }
    let (mut streams, mut all) = (EarlierWork::default(), vec![Vec::new(); buffers.len()]);
    buffers.iter().for_each(|buffer| streams.add(buffer));
    streams.0.iter().try_for_each(|stream| wait_for(stream, OUTSIDE))?;
    let mut waiting: Vec<_> = buffers.iter().zip(&mut all).filter(|(buffer, _)| !buffer.is_empty()).collect();
    while let Some(device) = waiting.first().map(|(buffer, _)| buffer.place().device()) {
        let own: Vec<_> = waiting.extract_if(.., |(buffer, _)| buffer.place().device() == device).collect();
        let blocks = own.iter().flat_map(|(buffer, _)| {
            let (first, len) = (buffer.address(), buffer.len() as u64);
            let block = move |at| BlockPart { first: first + at, stride: 0, offset: 0, len: block_bytes.min(len - at) };
            (0..len).step_by(block_bytes as usize).map(block)
        });
        // SAFETY: the buffers are borrowed until `finish` has waited.
        let mut sums = unsafe { CHECKSUMMER.get().start(device, blocks, [0].into_iter(), None) }?.finish()?.into_iter();
        for (buffer, list) in own {
            list.extend(sums.by_ref().take(buffer.len().div_ceil(block_bytes as usize)));
        }
    }
    Ok(all)
}
