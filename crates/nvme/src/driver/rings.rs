//! The host's side of a queue pair in the driver's own memory.

use std::io;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use crate::vfio::{Buffer, DeviceMay, Function};
use crate::{Command, Status};

#[derive(Debug)]
pub(super) struct Rings {
    /// The drive cannot write to it, whatever command it is given.
    commands: Buffer,
    completions: Buffer,
    depth: u32,
    tail: u32,
    head: u32,
    lap_is_odd: bool,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Answer {
    pub(super) id: u16,
    pub(super) status: Status,
    pub(super) result: u32,
}

impl Rings {
    pub(super) fn new(function: &Function, depth: u32) -> io::Result<Self> {
        let commands = Buffer::new(function, depth as usize * 64, DeviceMay::Read)?;
        let completions = Buffer::new(function, depth as usize * 16, DeviceMay::ReadAndWrite)?;
        Ok(Self { commands, completions, depth, tail: 0, head: 0, lap_is_odd: false })
    }

    /// Of the submission ring and of the completion ring.
    pub(super) fn bus_addresses(&self) -> [u64; 2] {
        [self.commands.bus(), self.completions.bus()]
    }

    pub(super) fn depth(&self) -> u32 {
        self.depth
    }

    pub(super) fn tail(&self) -> u32 {
        self.tail
    }

    pub(super) fn head(&self) -> u32 {
        self.head
    }

    /// Empties them, while the controller does not know of them.
    pub(super) fn clear(&mut self) {
        // SAFETY: all of the ring.
        unsafe { self.completions.as_ptr().write_bytes(0, self.depth as usize * 16) };
        (self.tail, self.head, self.lap_is_odd) = (0, 0, false);
    }

    /// The caller keeps fewer commands in flight than the depth.
    pub(super) fn push(&mut self, command: Command) {
        // SAFETY: an entry of the ring.
        unsafe { self.commands.as_ptr().cast::<Command>().add(self.tail as usize).write_volatile(command) };
        self.tail = (self.tail + 1) % self.depth;
    }

    pub(super) fn pop(&mut self) -> Option<Answer> {
        // SAFETY: an entry of the ring, which is four aligned words.
        let words = unsafe { &*self.completions.as_ptr().cast::<[AtomicU32; 4]>().add(self.head as usize) };
        let last = words[3].load(Acquire);
        if (last >> 16 & 1 == 1) == self.lap_is_odd {
            return None;
        }
        let answer = Answer { id: last as u16, status: Status((last >> 17) as u16), result: words[0].load(Relaxed) };
        self.head = (self.head + 1) % self.depth;
        self.lap_is_odd ^= self.head == 0;
        Some(answer)
    }
}
