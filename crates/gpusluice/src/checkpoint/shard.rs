//! One safetensors file: opened for loading, or written whole.

use std::io::Write;
use std::path::Path;
use std::time::SystemTime;

use super::header::Header;
use super::{Metadata, Source, Tensor};
use crate::capture::{OUTSIDE, refuse_capture};
use crate::provenance::{Control, Leg, Operation};
use crate::total::Total;
use crate::{Buffer, Error, ErrorKind, File, FileOptions, Mode, Place, Receipt, Result, Route, Save, Scatter};

#[derive(Debug)]
pub(super) struct Shard {
    pub(super) file: File,
    opened_as: Contents,
}

/// Length and time of the last write. The time of the last change would also move when a new save takes the name.
type Contents = (u64, Option<SystemTime>);

fn contents_of(file: &std::fs::File) -> Result<Contents> {
    let facts = file.metadata().map_err(|error| Error::io("read its length", error))?;
    Ok((facts.len(), facts.modified().ok()))
}

impl Shard {
    pub(super) fn open(path: &Path, options: &FileOptions) -> Result<(Self, Header)> {
        let file = Total::for_parts(options).mode(Mode::Read).read_once().open(path)?;
        let read = |plain| contents_of(&plain).and_then(|now| Ok((now, Header::read(&plain, now.0)?)));
        let (opened_as, header) = file.descriptor().and_then(read).map_err(|error| error.on(path))?;
        Ok((Self { file, opened_as }, header))
    }

    /// Fails unless the file still holds what its header described.
    pub(super) fn require_unchanged(&self) -> Result<()> {
        let now = contents_of(&self.file.descriptor()?)?;
        if now == self.opened_as {
            return Ok(());
        }
        let problem =
            format!("it has changed since it was opened, with {} bytes then and {} now", self.opened_as.0, now.0);
        Err(Error::from(ErrorKind::Changed(problem)).on(self.file.path()))
    }
}

/// Writes `sources` as the whole of `save`, which is left to commit.
pub(super) fn write(
    save: &Save,
    mut sources: Vec<Source>,
    metadata: Option<&Metadata>,
    options: &FileOptions,
    total: &mut Total,
) -> Result<()> {
    // The format has no padding, so this order is what keeps each tensor aligned for those who map the file.
    sources.sort_by_key(|source| std::cmp::Reverse(source.element.bits()));
    let mut end = 0;
    let place = |Source { name, element, shape, buffer }: &Source| {
        let (offset, bytes) = (end, buffer.len() as u64);
        end += bytes;
        Tensor { name: name.clone(), element: *element, shape: shape.clone(), offset, bytes }
    };
    let tensors: Vec<_> = sources.iter().map(place).collect();
    let header = Header::encode(&tensors, metadata)?;
    let (start, len) = (header.len() as u64, header.len() as u64 + end);
    let Some(temporary) = save.temporary_path() else {
        return stream(save, &header, &sources, options).map(|receipt| total.add(&receipt));
    };
    save.reserve(len)?;
    let file = Total::for_parts(options).mode(Mode::Update).open(temporary)?;
    append(save, &header)?;
    let mut places: Vec<(Place, Scatter)> = Vec::new();
    for (Source { buffer, .. }, tensor) in sources.into_iter().zip(&tensors) {
        let known = places.iter().position(|(place, _)| *place == buffer.place()).unwrap_or(places.len());
        if known == places.len() {
            places.push((buffer.place(), Scatter::new()));
        }
        places[known].1.add(buffer, start + tensor.offset)?;
    }
    for (_, scatter) in places {
        total.add(&file.write_scattered(scatter)?);
    }
    file.close()
}

pub(super) fn append(save: &Save, bytes: &[u8]) -> Result<()> {
    save.file().write_all(bytes).map_err(|error| Error::io("write it", error).on(save.path()))
}

/// A pipe or a device takes the bytes in order.
fn stream(save: &Save, header: &[u8], sources: &[Source], options: &FileOptions) -> Result<Receipt> {
    const STEP: usize = 16 << 20;
    if !matches!(options.route, crate::RouteRequest::Auto | crate::RouteRequest::Buffered) {
        return Err(Error::invalid("a pipe or a device is written only by the route `buffered`"));
    }
    let watch = crate::account::Stopwatch::start();
    let device = sources.first().map_or(crate::Device::Cpu, |source| source.buffer.place().device());
    let mut receipt = Receipt::new(Operation::Write, options.route, crate::account::provenance_of(save.file(), device));
    append(save, header)?;
    for Source { buffer, .. } in sources {
        for start in (0..buffer.len()).step_by(STEP) {
            let bytes = copy_of(buffer, start..buffer.len().min(start + STEP))?;
            append(save, &bytes)?;
            receipt.add_leg(Leg::counted(Route::Buffered, Control::Host, bytes.len() as u64, 1));
        }
    }
    watch.stop(std::time::Duration::ZERO, &mut receipt);
    Ok(receipt)
}

/// A copy in host memory of `part`, which lies inside `buffer`, as it is after the buffer's earlier work.
pub(super) fn copy_of(buffer: &Buffer, part: std::ops::Range<usize>) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let exhausted = |_| gpusluice_device::Error::OutOfMemory { bytes: part.len(), kind: "host" };
    bytes.try_reserve_exact(part.len()).map_err(exhausted)?;
    let stream = buffer.earlier_work().unwrap_or_else(|| crate::Stream::default_of(crate::Device::Cpu));
    refuse_capture(&stream, OUTSIDE)?;
    // SAFETY: both ranges live until the stream has been waited for, and by then every byte has been written.
    unsafe {
        stream.copy(bytes.as_mut_ptr() as u64, buffer.address() + part.start as u64, part.len())?;
        stream.synchronize()?;
        bytes.set_len(part.len());
    }
    Ok(bytes)
}
