//! A channel over one descriptor.

use std::fs::File;
use std::io;
use std::time::Duration;

use super::transfer::Transfer;
use super::{Ring, require_fit_for_ring};
use crate::{Channel, Origin, Reply, Request};

const DEPTH: usize = 256;

/// Requests as calls on one descriptor: one at a time, or many at once through a ring.
pub struct DescriptorChannel<'a> {
    file: &'a File,
    origin: Origin,
    ring: Option<Ring<Transfer<'a>>>,
}

impl<'a> DescriptorChannel<'a> {
    /// One that makes plain system calls. `origin` says what the descriptor was opened for.
    pub fn new(file: &'a File, origin: Origin) -> Self {
        Self { file, origin, ring: None }
    }

    /// One with a ring, or the reason why there is none.
    pub fn with_ring(file: &'a File, origin: Origin) -> io::Result<Self> {
        require_fit_for_ring(file)?;
        Ok(Self { file, origin, ring: Some(Ring::new(DEPTH)?) })
    }
}

impl Channel for DescriptorChannel<'_> {
    unsafe fn start(&mut self, requests: &mut Vec<Request>, replies: &mut Vec<Reply>) {
        for request in requests.drain(..) {
            // SAFETY: the caller's promise.
            unsafe {
                let mut transfer = Transfer::new(request, self.origin, self.file, 0, 1);
                match &mut self.ring {
                    Some(ring) => ring.push(transfer),
                    None => replies.push(transfer.run()),
                }
            }
        }
        self.collect(0, Duration::ZERO, replies);
    }

    fn collect(&mut self, wanted: usize, patience: Duration, replies: &mut Vec<Reply>) {
        let Some(ring) = &mut self.ring else { return };
        ring.turn(wanted, patience, |transfer, moved| replies.push(transfer.after_ring(moved)));
    }

    fn is_full(&self) -> bool {
        self.ring.as_ref().is_some_and(Ring::is_full)
    }
}
