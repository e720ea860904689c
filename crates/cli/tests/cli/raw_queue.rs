//! A client that writes its own commands, to see what the broker and the drive make of wrong ones.

use std::path::Path;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::{Duration, Instant};

use gpusluice_nvme::broker::{Attachment, Client};
use gpusluice_nvme::{Command, Layout, Opcode, Region, Status};

const DEPTH: usize = 4;
const SLOT: usize = 64 << 10;
const CANARY: u8 = 0xca;

pub struct RawQueue {
    pub attachment: Attachment,
    pub layout: Layout,
    sent: usize,
}

impl RawQueue {
    /// One queue, and staging that is full of canaries.
    pub fn attach(socket: impl AsRef<Path>, grant: &str, writable: bool) -> std::io::Result<Self> {
        let layout = Layout::new(1, DEPTH, 2, SLOT).unwrap();
        let client = Client::new(socket.as_ref(), grant, None, Duration::from_secs(30));
        let mut queue = Self { attachment: client.attach(&layout, writable, None, || {})?, layout, sent: 0 };
        queue.staging().fill(CANARY);
        Ok(queue)
    }

    pub fn memory(&mut self) -> &mut [u8] {
        // SAFETY: the layout's memory, which nobody else writes between commands.
        unsafe {
            std::slice::from_raw_parts_mut(self.attachment.memory.as_ref().unwrap().as_ptr(), self.layout.bytes())
        }
    }

    pub fn staging(&mut self) -> &mut [u8] {
        let staging = self.layout.staging();
        &mut self.memory()[staging]
    }

    pub fn canaries_are_intact(&mut self) -> bool {
        self.staging().iter().all(|byte| *byte == CANARY)
    }

    /// One block of the first member, to or from the start of the staging.
    pub fn command(&self, opcode: Opcode, block: u64) -> Command {
        let (namespace, data) = (
            self.attachment.description.members[0].namespace,
            self.attachment.bus + self.layout.staging().start as u64,
        );
        Command { opcode: opcode as u8, namespace, block, prp: [data, 0], ..Command::default() }
    }

    pub fn run(&mut self, command: Command) -> Status {
        let (pair, memory, place) = (self.layout.queue(0), self.memory().as_mut_ptr(), self.sent % DEPTH);
        let phase = (self.sent / DEPTH).is_multiple_of(2);
        self.sent += 1;
        let [tail, head] = match self.attachment.doorbells.first() {
            Some(bells) => bells.of_queue(0).map(|offset| bells.registers.as_ptr().wrapping_add(offset)),
            None => [pair.tail_doorbell, pair.head_doorbell].map(|offset| memory.wrapping_add(offset)),
        };
        // SAFETY: every caller passes an aligned word of a mapping that the attachment keeps.
        let word = |address: *mut u8| unsafe { AtomicU32::from_ptr(address.cast()) };
        // SAFETY: an entry of the ring.
        unsafe { memory.add(pair.commands).cast::<Command>().add(place).write_volatile(command) };
        word(tail).store((self.sent % DEPTH) as u32, std::sync::atomic::Ordering::Release);
        let (last, started) = (word(memory.wrapping_add(pair.completions + 16 * place + 12)), Instant::now());
        while (last.load(SeqCst) >> 16 & 1 == 1) != phase {
            assert!(started.elapsed() < Duration::from_secs(30), "{command:?} got no completion");
            std::thread::sleep(Duration::from_micros(200));
        }
        let status = Status((last.load(SeqCst) >> 17) as u16);
        word(head).store((self.sent % DEPTH) as u32, std::sync::atomic::Ordering::Release);
        status
    }

    /// Sends a relay each kind of command that reaches outside a writable grant of `blocks`.
    pub fn expect_refusals(&mut self, blocks: u64) {
        const DEALLOCATE: u8 = 0x09;
        const WRITE_ZEROES: u8 = 0x08;
        let (staging, lists) = (self.layout.staging(), self.layout.lists());
        // A list whose second page is the submission ring.
        let entries = [staging.start as u64 + 4096, self.layout.queue(0).commands as u64];
        self.memory()[lists.start..][..16].copy_from_slice(entries.map(u64::to_le_bytes).as_flattened());
        let per_page = 4096 / self.attachment.description.block_bytes as u16;
        for opcode in [Opcode::Read, Opcode::Write] {
            let good = self.command(opcode, 0);
            let at = |address: usize| Command { prp: [address as u64, 0], ..good };
            for (command, status) in [
                (Command { block: blocks, ..good }, Status::OUT_OF_RANGE),
                (Command { block: blocks - 1, last_block: 1, ..good }, Status::OUT_OF_RANGE),
                (Command { block: u64::MAX, ..good }, Status::OUT_OF_RANGE),
                (Command { namespace: 2, ..good }, Status::INVALID_NAMESPACE),
                (Command { namespace: 0, ..good }, Status::INVALID_NAMESPACE),
                (Command { namespace: u32::MAX, ..good }, Status::INVALID_NAMESPACE),
                (Command { opcode: DEALLOCATE, ..good }, Status::INVALID_OPCODE),
                (Command { opcode: WRITE_ZEROES, ..good }, Status::INVALID_OPCODE),
                (Command { flags: 0x40, ..good }, Status::INVALID_FIELD),
                (Command { last_block: u16::MAX, ..good }, Status::INVALID_FIELD),
                (at(0), Status::DATA_TRANSFER_ERROR),
                (at(staging.end), Status::DATA_TRANSFER_ERROR),
                (at(1 << 32), Status::DATA_TRANSFER_ERROR),
                (
                    Command { last_block: 3 * per_page - 1, prp: [good.prp[0], lists.start as u64], ..good },
                    Status::DATA_TRANSFER_ERROR,
                ),
            ] {
                assert_eq!(self.run(command), status, "{command:?}");
            }
        }
        assert!(self.canaries_are_intact());
    }
}
