//! One call's ranges over many separate buffers.

use gpusluice_device::Stream;

use crate::capture::{OUTSIDE, wait_for};
use crate::{Buffer, ByteRange, Error, File, Job, Place, Receipt, Result};

/// Buffers in one [`Place`], each with its own ranges of a file, to be moved in one call.
///
/// ```
/// use gpusluice::{File, Scatter};
///
/// let (mut first, mut second) = (vec![0; 3], vec![0; 5]);
/// let mut scatter = Scatter::new();
/// scatter.add(&mut first, 1)?;
/// scatter.add(&mut second, 4)?;
/// File::open("Cargo.toml")?.read_scattered(scatter)?;
/// assert_eq!([first, second].concat(), std::fs::read("Cargo.toml")?[1..9]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug, Default)]
pub struct Scatter<'a> {
    buffers: Vec<Buffer<'a>>,
    /// Each `buffer_offset` is an address.
    ranges: Vec<ByteRange>,
}

impl<'a> Scatter<'a> {
    /// A list of nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// Pairs all of `buffer` with the bytes at `file_offset`.
    pub fn add(&mut self, buffer: impl Into<Buffer<'a>>, file_offset: u64) -> Result<()> {
        let buffer = buffer.into();
        let len = buffer.len() as u64;
        self.add_ranges(buffer, [ByteRange { file_offset, buffer_offset: 0, len }])
    }

    /// Pairs parts of `buffer` with parts of the file. After an error the list is as it was.
    pub fn add_ranges(
        &mut self,
        buffer: impl Into<Buffer<'a>>,
        ranges: impl IntoIterator<Item = ByteRange>,
    ) -> Result<()> {
        let (buffer, before) = (buffer.into(), self.ranges.len());
        if self.buffers.first().is_some_and(|first| first.place() != buffer.place()) {
            return Err(Error::invalid("the buffers of one call must all be in host memory, or all on one device"));
        }
        for range @ ByteRange { file_offset, buffer_offset, len } in ranges {
            if buffer_offset.checked_add(len).is_none_or(|end| end > buffer.len() as u64) {
                self.ranges.truncate(before);
                let size = buffer.len();
                return Err(Error::invalid(format!("{len} bytes at {buffer_offset} do not fit in a buffer of {size}")));
            }
            let address = buffer.address() + buffer_offset;
            match self.ranges[before..].last_mut() {
                Some(last)
                    if last.file_offset.checked_add(last.len) == Some(file_offset)
                        && last.buffer_offset + last.len == address =>
                {
                    last.len += len;
                }
                _ => self.ranges.push(ByteRange { buffer_offset: address, ..range }),
            }
        }
        self.buffers.push(buffer);
        Ok(())
    }

    /// How many ranges it holds.
    pub(crate) fn ranges(&self) -> usize {
        self.ranges.len()
    }

    /// The buffer in which the ranges' addresses are offsets.
    ///
    /// # Safety
    /// It is used only with these ranges, and only while these buffers live.
    unsafe fn address_space(&self) -> Buffer<'static> {
        let place = self.buffers.first().map_or(Place::Host, Buffer::place);
        let is_writable = self.buffers.iter().all(|buffer| buffer.require_writable().is_ok());
        // SAFETY: each range was checked against its own buffer.
        unsafe { Buffer::from_raw(0, usize::MAX, place, is_writable) }
    }

    fn blocking(self, call: impl FnOnce(Buffer, &[ByteRange]) -> Result<Receipt>) -> Result<Receipt> {
        let last = wait_for_all_but_last(&self.buffers)?;
        // SAFETY: the call ends before `self` does.
        let space = unsafe { self.address_space() };
        call(last.into_iter().fold(space, Buffer::after), &self.ranges)
    }
}

/// Waits for the earlier work of `buffers`, except on one stream, which it returns.
fn wait_for_all_but_last(buffers: &[Buffer]) -> Result<Option<Stream>> {
    let mut streams: Vec<_> = buffers.iter().filter_map(Buffer::earlier_work).collect();
    // A CPU's streams have no handles to tell them apart.
    streams.dedup_by(|a, b| a.device().info().is_some() && (a.device(), a.as_raw()) == (b.device(), b.as_raw()));
    let last = streams.pop();
    streams.iter().try_for_each(|stream| wait_for(stream, OUTSIDE))?;
    Ok(last)
}

impl Scatter<'static> {
    fn into_owning(self) -> (Buffer<'static>, Vec<ByteRange>) {
        // SAFETY: it is given the buffers to keep.
        let space = unsafe { self.address_space() };
        (space.keeping(self.buffers.into_iter().map(Buffer::without_stream).collect::<Vec<_>>()), self.ranges)
    }
}

impl File {
    /// [`File::read_ranges`] into many buffers.
    pub fn read_scattered(&self, scatter: Scatter) -> Result<Receipt> {
        scatter.blocking(|space, ranges| self.read_ranges(space, ranges)).map_err(|error| error.on(self.path()))
    }

    /// [`File::write_ranges`] from many buffers.
    pub fn write_scattered(&self, scatter: Scatter) -> Result<Receipt> {
        scatter.blocking(|space, ranges| self.write_ranges(space, ranges)).map_err(|error| error.on(self.path()))
    }

    /// [`File::read_scattered`] in stream order.
    pub fn read_scattered_async(&self, scatter: Scatter<'static>, stream: &Stream) -> Result<Job> {
        let (space, ranges) = scatter.into_owning();
        self.read_ranges_async(space, &ranges, stream)
    }

    /// [`File::write_scattered`] in stream order.
    pub fn write_scattered_async(&self, scatter: Scatter<'static>, stream: &Stream) -> Result<Job> {
        let (space, ranges) = scatter.into_owning();
        self.write_ranges_async(space, &ranges, stream)
    }
}
