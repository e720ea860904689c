//! Lists of calls for the threads of script.cu.

use gpusluice::{Memory, Stream, Volume};

use crate::rig::Rig;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd)]
#[repr(u32)]
pub enum Verb {
    #[default]
    Skip,
    Read,
    Write,
    Prefetch,
    ReadToStack,
    WriteFromStack,
    GetElement,
    SetElement,
    Trap,
    WarpRead,
    WarpWrite,
    ReadEach,
    WriteEach,
    LoadEach,
}

/// The values of `gpusluice::Status`, which users' kernels are compiled with.
pub mod status {
    pub const OK: u32 = 0;
    pub const OUT_OF_RANGE: u32 = 1;
    pub const READ_ONLY: u32 = 2;
    pub const IO_ERROR: u32 = 3;
    pub const TIMED_OUT: u32 = 4;
    pub const ABORTED: u32 = 5;
    pub const CLOSED: u32 = 6;
}

/// What lies between buffers, and in those that are read into.
pub const UNTOUCHED: u8 = 0xa5;

#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Call {
    pub verb: Verb,
    pub status: u32,
    pub address: u64,
    pub len: u64,
    pub buffer: u64,
}

impl Call {
    pub fn bytes(&self) -> std::ops::Range<usize> {
        self.buffer as usize..(self.buffer + self.len) as usize
    }
}

#[derive(Clone)]
pub struct Script {
    threads: usize,
    pub calls: Vec<Call>,
    pub buffers: Vec<u8>,
}

pub struct Running {
    script: Script,
    pub stream: Stream,
    calls: Memory,
    buffers: Memory,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Parameters([u64; 5]);

impl Script {
    pub fn new(threads: usize) -> Self {
        Self { threads, calls: Vec::new(), buffers: Vec::new() }
    }

    /// Adds the next thread's call, step by step. Its buffer starts `skew` bytes past a multiple of 16.
    pub fn add(&mut self, verb: Verb, address: usize, bytes: &[u8], skew: usize) -> Call {
        self.buffers.resize((self.buffers.len() + 1).next_multiple_of(16) + skew, UNTOUCHED);
        let call = Call {
            verb,
            status: u32::MAX,
            address: address as u64,
            len: bytes.len() as u64,
            buffer: self.buffers.len() as u64,
        };
        self.buffers.extend_from_slice(bytes);
        self.calls.push(call);
        call
    }

    pub fn add_read(&mut self, verb: Verb, address: usize, len: usize) -> Call {
        self.add(verb, address, &vec![UNTOUCHED; len], 0)
    }

    /// One call by one thread.
    pub fn single(verb: Verb, address: usize, bytes: &[u8]) -> Self {
        let mut script = Self::new(1);
        script.add(verb, address, bytes, 0);
        script
    }

    pub fn start(mut self, rig: Rig, volume: &Volume) -> Running {
        self.buffers.extend([UNTOUCHED; 16]);
        let (asked, steps) = (self.calls.len(), self.calls.len().div_ceil(self.threads));
        // The lanes of a last, partial step must still join its warp's calls.
        let filler = Call { verb: self.calls[asked - 1].verb, ..Call::default() };
        self.calls.resize(steps * self.threads, filler);
        // SAFETY: calls have no padding.
        let calls = unsafe { std::slice::from_raw_parts(self.calls.as_ptr().cast(), size_of_val(&self.calls[..])) };
        let [calls, buffers] = [calls, &self.buffers].map(|bytes| Memory::from_bytes(rig.device(), bytes).unwrap());
        self.calls.truncate(asked);
        let parameters =
            Parameters([volume.handle(), calls.address(), buffers.address(), self.threads as u64, steps as u64]);
        let stream = Stream::new(rig.device()).unwrap();
        // SAFETY: the kernel's parameters; `Running` keeps the memory, and waits when it is dropped.
        unsafe { stream.launch(rig.kernel(), rig.grid(self.threads), parameters) }.unwrap();
        Running { script: self, stream, calls, buffers }
    }

    pub fn run(self, rig: Rig, volume: &Volume) -> Self {
        self.start(rig, volume).finish()
    }

    /// The different statuses that its calls ended with.
    pub fn statuses(&self) -> Vec<u32> {
        self.calls.iter().map(|call| call.status).collect::<std::collections::BTreeSet<_>>().into_iter().collect()
    }

    /// Every call succeeded, and its buffer holds that range of `bytes`.
    #[track_caller]
    pub fn assert_read(&self, bytes: &[u8]) {
        for call in &self.calls {
            assert_eq!(call.status, status::OK, "{call:?}");
            assert!(self.buffers[call.bytes()] == bytes[call.address as usize..][..call.len as usize], "{call:?}");
        }
    }
}

impl Running {
    pub fn finish(mut self) -> Script {
        self.stream.synchronize().unwrap();
        let mut script = std::mem::replace(&mut self.script, Script::new(0));
        for (call, bytes) in script.calls.iter_mut().zip(self.calls.to_vec().unwrap().chunks(size_of::<Call>())) {
            call.status = u32::from_le_bytes(bytes[4..8].try_into().unwrap());
        }
        Script { buffers: self.buffers.to_vec().unwrap(), ..script }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.stream.synchronize();
    }
}

/// One thread's read: its status, and its bytes.
pub fn read(rig: Rig, volume: &Volume, address: usize, len: usize) -> (u32, Vec<u8>) {
    let script = Script::single(Verb::Read, address, &vec![UNTOUCHED; len]).run(rig, volume);
    (script.calls[0].status, script.buffers[script.calls[0].bytes()].to_vec())
}

pub fn write(rig: Rig, volume: &Volume, address: usize, bytes: &[u8]) -> u32 {
    Script::single(Verb::Write, address, bytes).run(rig, volume).calls[0].status
}
