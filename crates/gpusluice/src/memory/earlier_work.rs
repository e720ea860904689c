//! Calls that a CUDA graph cannot hold. Waiting on a stream that is being captured would spoil the caller's capture.

use crate::{Buffer, Error, Result, Stream};

pub(crate) const OUTSIDE: &str = "make it outside the capture";

/// `advice` says what to do instead.
pub(crate) fn refuse_capture(stream: &Stream, advice: &str) -> Result<()> {
    if stream.is_capturing()? {
        return Err(Error::invalid(format!("this call cannot be captured in a CUDA graph; {advice}")));
    }
    Ok(())
}

pub(crate) fn wait_for(stream: &Stream, advice: &str) -> Result<()> {
    refuse_capture(stream, advice)?;
    crate::interrupt::wait_for_stream(stream)
}

/// Waits for the work that may still be using the caller's buffers.
pub(crate) fn wait_for_earlier_work<'a>(buffers: impl IntoIterator<Item = &'a Buffer<'a>>, advice: &str) -> Result<()> {
    let mut last = None;
    let is_new = |stream: &Stream| last.replace(stream.id()) != Some(stream.id());
    buffers.into_iter().filter_map(Buffer::earlier_work).filter(is_new).try_for_each(|stream| wait_for(&stream, advice))
}

/// The streams whose work may still use some buffers, each once.
#[derive(Clone, Debug, Default)]
pub(crate) struct EarlierWork(pub(crate) Vec<Stream>);

impl EarlierWork {
    pub(crate) fn add(&mut self, buffer: &Buffer) {
        buffer.earlier_work().into_iter().for_each(|stream| self.add_stream(stream));
    }

    pub(crate) fn add_stream(&mut self, stream: Stream) {
        if self.0.iter().all(|known| known.id() != stream.id()) {
            self.0.push(stream);
        }
    }
}
