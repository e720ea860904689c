//! A controller's registers and its admin queue.

use std::io;
use std::time::{Duration, Instant};

use super::rings::Rings;
use crate::explain::{Explain, refuse};
use crate::vfio::{Binding, Buffer, DeviceMay, Function};
use crate::wire::PAGE;
use crate::{Command, Layout, Status};

// "Controller Properties"
const CAPABILITIES: u64 = 0x00;
const CONFIGURATION: u64 = 0x14;
const STATUS: u64 = 0x1c;
const ADMIN_SIZES: u64 = 0x24;
const ADMIN_RINGS: u64 = 0x28;
const DOORBELLS: u64 = 0x1000;

/// Enabled, with the NVM command set, pages of 4 KiB, commands of 2^6 bytes and completions of 2^4.
const ENABLED: u32 = 1 | 6 << 16 | 4 << 20;
const SHUT_DOWN: u32 = 1 << 14;
const READY: u32 = 1;
const FATAL: u32 = 2;
const SHUTDOWN_COMPLETE: u32 = 2 << 2;

const ADMIN_DEPTH: u32 = 8;
const NUMBER_OF_QUEUES: u32 = 7;

#[derive(Clone, Copy, Debug)]
enum Admin {
    DeleteSubmissionQueue = 0,
    CreateSubmissionQueue = 1,
    DeleteCompletionQueue = 4,
    CreateCompletionQueue = 5,
    Identify = 6,
    SetFeatures = 9,
}

/// A running controller. Dropping it stops the controller, so it is dropped before any memory that a command names.
#[derive(Debug)]
pub(crate) struct Controller {
    admin: Rings,
    page: Buffer,
    function: Function,
    capabilities: u64,
    timeout: Duration,
    next_id: u16,
    most_queues: usize,
    queues: u16,
}

impl Controller {
    /// Resets and enables it. `timeout` is the longest that a command may take.
    pub(crate) fn open(binding: &Binding, timeout: Duration) -> io::Result<Self> {
        let function = Function::open(binding)?;
        function.set_bus_master(false)?;
        let capabilities = u64::from(function.read(CAPABILITIES)?) | u64::from(function.read(CAPABILITIES + 4)?) << 32;
        if capabilities == u64::MAX || capabilities == 0 {
            refuse!(Other, "its registers do not answer{}", offline_hint(binding));
        }
        if capabilities >> 37 & 1 == 0 {
            refuse!(Unsupported, "it lacks the NVM command set");
        }
        if capabilities >> 48 & 15 != 0 {
            refuse!(Unsupported, "it cannot address memory in pages of 4 KiB");
        }
        let admin = Rings::new(&function, ADMIN_DEPTH)?;
        let page = Buffer::new(&function, PAGE as usize, DeviceMay::ReadAndWrite)?;
        let mut controller =
            Self { admin, page, function, capabilities, timeout, next_id: 0, most_queues: 0, queues: 0 };
        controller.restart().about(format_args!("cannot start it{}", offline_hint(binding)))?;
        Ok(controller)
    }

    pub(crate) fn function(&self) -> &Function {
        &self.function
    }

    pub(super) fn most_queues(&self) -> usize {
        self.most_queues
    }

    pub(super) fn deepest(&self) -> usize {
        usize::from(self.capabilities as u16) + 1
    }

    /// The bytes from one doorbell to the next.
    pub(crate) fn doorbell_stride(&self) -> usize {
        4 << (self.capabilities >> 32 & 15)
    }

    /// Where the doorbells start in the function's descriptor.
    pub(crate) fn doorbells(&self) -> u64 {
        self.function.registers().1 + DOORBELLS
    }

    /// Ends every command, forgets every I/O queue, and enables it afresh.
    pub(super) fn restart(&mut self) -> io::Result<()> {
        self.halt();
        self.admin.clear();
        self.function.set_bus_master(true)?;
        self.function.write(ADMIN_SIZES, (ADMIN_DEPTH - 1) << 16 | (ADMIN_DEPTH - 1))?;
        for (register, bus) in (ADMIN_RINGS..).step_by(8).zip(self.admin.bus_addresses()) {
            self.function.write(register, bus as u32)?;
            self.function.write(register + 4, (bus >> 32) as u32)?;
        }
        self.function.write(CONFIGURATION, ENABLED)?;
        if self.wait_until("become ready", |status| status & (READY | FATAL) != 0)? & FATAL != 0 {
            refuse!(Other, "it reports a fatal error");
        }
        let wanted = Layout::MOST_QUEUES as u32 - 1;
        let given = self.execute(Admin::SetFeatures, 0, 0, [NUMBER_OF_QUEUES, wanted << 16 | wanted])?;
        self.most_queues = (given >> 16).min(given & 0xffff).min(wanted) as usize + 1;
        Ok(())
    }

    /// Afterwards it reaches no memory, whatever state it was in.
    pub(super) fn halt(&mut self) {
        let disable = || {
            // Some controllers lose a reset that comes while they are being enabled.
            if self.function.read(CONFIGURATION)? & 1 == 1 {
                self.wait_until("become ready", |status| status & (READY | FATAL) != 0)?;
            }
            self.function.write(CONFIGURATION, 0)?;
            self.wait_until("stop", |status| status & READY == 0)
        };
        if disable().is_err() {
            let _ = self.function.reset();
        }
        let _ = self.function.set_bus_master(false);
        self.queues = 0;
    }

    /// "Normal Controller Shutdown", which also empties its write cache.
    pub(super) fn shut_down(&mut self) -> io::Result<()> {
        for queue in (1..=u32::from(self.queues)).rev() {
            self.execute(Admin::DeleteSubmissionQueue, 0, 0, [queue, 0])?;
            self.execute(Admin::DeleteCompletionQueue, 0, 0, [queue, 0])?;
            self.queues -= 1;
        }
        self.function.write(CONFIGURATION, ENABLED | SHUT_DOWN)?;
        self.wait_until("shut down", |status| status & 3 << 2 == SHUTDOWN_COMPLETE).map(drop)
    }

    /// Also true of a drive that has been pulled out, whose registers are all ones.
    pub(super) fn has_failed(&self) -> bool {
        self.function.read(STATUS).map_or(true, |status| status & (READY | FATAL) != READY)
    }

    /// Waits for as long as the controller says that a change of state can take.
    fn wait_until(&self, what: &str, is_done: impl Fn(u32) -> bool) -> io::Result<u32> {
        let (started, limit) = (Instant::now(), Duration::from_millis(500 * ((self.capabilities >> 24 & 255) + 1)));
        loop {
            let is_late = started.elapsed() > limit;
            match self.function.read(STATUS)? {
                u32::MAX => refuse!(Other, "its registers do not answer"),
                status if is_done(status) => return Ok(status),
                _ if is_late => refuse!(TimedOut, "it did not {what} within {limit:?}"),
                _ => std::thread::sleep(Duration::from_millis(1)),
            }
        }
    }

    /// Makes the next I/O queue pair, without interrupts, over empty rings at these bus addresses. They count from 1.
    pub(crate) fn create_queue(&mut self, [commands, completions]: [u64; 2], depth: u32) -> io::Result<()> {
        const CONTIGUOUS: u32 = 1;
        let queue = u32::from(self.queues) + 1;
        let size = (depth - 1) << 16 | queue;
        self.execute(Admin::CreateCompletionQueue, 0, completions, [size, CONTIGUOUS])?;
        self.execute(Admin::CreateSubmissionQueue, 0, commands, [size, queue << 16 | CONTIGUOUS])?;
        self.queues += 1;
        Ok(())
    }

    /// The page that Identify returns for the structure `kind`.
    pub(super) fn identify(&mut self, kind: u32, namespace: u32) -> io::Result<[u8; PAGE as usize]> {
        self.execute(Admin::Identify, namespace, self.page.bus(), [kind, 0])?;
        // SAFETY: a page, which the drive has finished writing.
        Ok(unsafe { self.page.as_ptr().cast::<[u8; PAGE as usize]>().read() })
    }

    /// Runs one command with these dwords 10 and 11, and returns its result.
    fn execute(&mut self, opcode: Admin, namespace: u32, data: u64, [low, high]: [u32; 2]) -> io::Result<u32> {
        // 0xffff is no command's id.
        self.next_id = (self.next_id + 1) % 0x8000;
        let (id, block) = (self.next_id, u64::from(high) << 32 | u64::from(low));
        self.admin.push(Command { opcode: opcode as u8, id, namespace, prp: [data, 0], block, ..Command::default() });
        self.function.write(DOORBELLS, self.admin.tail())?;
        let started = Instant::now();
        loop {
            let waited = started.elapsed();
            match self.admin.pop() {
                Some(answer) => {
                    self.function.write(DOORBELLS + self.doorbell_stride() as u64, self.admin.head())?;
                    match answer.status {
                        _ if answer.id != id => {}
                        Status::SUCCESS => return Ok(answer.result),
                        status => refuse!(Other, "it refused the command {opcode:?}: {status}"),
                    }
                }
                None if waited > self.timeout => refuse!(TimedOut, "it did not answer the command {opcode:?}"),
                None => std::thread::sleep((waited / 8).min(Duration::from_millis(10))),
            }
        }
    }
}

impl Drop for Controller {
    fn drop(&mut self) {
        self.halt();
    }
}

fn offline_hint(binding: &Binding) -> &'static str {
    if binding.is_virtual() { " (a virtual function must be brought online with `nvme virt-mgmt`)" } else { "" }
}
