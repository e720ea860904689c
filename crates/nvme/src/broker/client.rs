//! The unprivileged side: asks a broker about a grant, and for queues on it.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use gpusluice_fork::Mutex;
use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::net::{self, SocketAddrUnix};

use super::caller::Caller;
use super::protocol::{Ask, Say, Socket, Target, VERSION, Wish};
use super::{Description, Mode, Report};
use crate::explain::{Explain, refuse};
use crate::{Layout, Mapping};

/// A broker that has greeted is alive, but it may have drives to reset and an earlier client's commands to wait for.
const SETTING_UP: Duration = Duration::from_secs(60);
/// How often a wait for a report asks whether to go on.
const WAIT_STEP: Duration = Duration::from_millis(50);

/// The way to one grant of one broker.
#[derive(Clone, Debug)]
pub struct Client {
    socket: PathBuf,
    target: Target,
    patience: Duration,
}

/// Device memory in which the drive is to find the queues and the payloads.
#[derive(Clone, Copy, Debug)]
pub struct Peer<'a> {
    /// One that can be mapped: a BAR in sysfs, a VFIO device or a dma-buf.
    pub descriptor: BorrowedFd<'a>,
    /// Where the memory starts in it.
    pub offset: u64,
    /// How much the drive may reach. The layout is at its start.
    pub bytes: usize,
}

/// Queues that a broker has set up.
#[derive(Debug)]
#[non_exhaustive]
pub struct Attachment {
    /// They are served for as long as this lives.
    pub link: Link,
    /// The grant as it is now.
    pub description: Description,
    /// Zeroed memory that holds the layout. None with peer placement, where the client clears the rings itself.
    pub memory: Option<Mapping>,
    /// What a command calls the first byte of that memory.
    pub bus: u64,
    /// In exclusive mode, each member's own doorbells, which take the place of the layout's.
    pub doorbells: Vec<Doorbells>,
    /// Grows by one for each writer that attaches, this one included, and with other programs' changes to its files.
    pub changes: u64,
}

/// A controller's doorbell registers. While they are mapped, nobody else can be given the controller.
#[derive(Debug)]
pub struct Doorbells {
    /// Write 32 bits at a time, and never read.
    pub registers: Mapping,
    /// Where the first doorbell lies in them.
    first: usize,
    stride: usize,
}

impl Doorbells {
    /// The offsets of the tail's and the head's doorbell of the controller's I/O queue `index`, counted from 0.
    pub fn of_queue(&self, index: usize) -> [usize; 2] {
        [2, 3].map(|bell| self.first + (2 * index + bell) * self.stride)
    }
}

fn hear(socket: &Socket, patience: Duration) -> io::Result<(Say, Vec<OwnedFd>)> {
    match socket.receive(Some(patience)).about("the broker did not answer")? {
        None => refuse!(ConnectionAborted, "the broker has gone"),
        Some((Say::Refused { errno, message }, _)) => {
            Err(io::Error::new(io::Error::from_raw_os_error(errno).kind(), message))
        }
        Some(said) => Ok(said),
    }
}

fn out_of_turn<T>() -> io::Result<T> {
    refuse!(InvalidData, "the broker's answer does not fit the question")
}

impl Client {
    /// `namespace` chooses among an exclusive grant's. `patience` is how long each answer may take.
    pub fn new(socket: &Path, grant: &str, namespace: Option<u32>, patience: Duration) -> Self {
        Self { socket: socket.into(), target: Target { grant: grant.into(), namespace }, patience }
    }

    fn connect(&self) -> io::Result<Socket> {
        let (socket, path) = (Socket::new()?, self.socket.display());
        match SocketAddrUnix::new(&self.socket).and_then(|address| net::connect(&socket.0, &address)) {
            Err(Errno::NOENT | Errno::CONNREFUSED) => {
                refuse!(
                    ConnectionRefused,
                    "no broker is listening on {path}: start `gpusluice broker`, or name its socket in GPUSLUICE_BROKER"
                )
            }
            connected => connected.about(format_args!("cannot reach the broker on {path}"))?,
        }
        let owner = Caller::of(&socket)?.user;
        if owner != 0 && owner != rustix::process::geteuid().as_raw() {
            refuse!(
                PermissionDenied,
                "the broker on {path} is user {owner}'s, and only root's or one's own is trusted"
            );
        }
        match hear(&socket, self.patience)?.0 {
            Say::Hello { version: VERSION } => Ok(socket),
            Say::Hello { version } => {
                refuse!(Unsupported, "the broker speaks version {version} of the protocol, and this client {VERSION}")
            }
            _ => out_of_turn(),
        }
    }

    /// Succeeds if the broker is there, and has some grant for this user.
    pub fn greet(&self) -> io::Result<()> {
        self.connect().map(drop)
    }

    /// What the grant is like. It takes nothing.
    pub fn describe(&self) -> io::Result<Description> {
        let socket = self.connect()?;
        socket.send(&Ask::Describe(self.target.clone()), &[])?;
        let Say::Described(description) = hear(&socket, self.patience)?.0 else { return out_of_turn() };
        // Until the broker has hung up, this connection counts against the next.
        let _ = socket.wait(PollFlags::RDHUP, Some(self.patience));
        Ok(description)
    }

    /// Has the broker set up the queues of `layout`. `on_loss` is called, on another thread, if the broker goes first.
    pub fn attach(
        &self,
        layout: &Layout,
        writable: bool,
        peer: Option<Peer<'_>>,
        on_loss: impl FnOnce() + Send + 'static,
    ) -> io::Result<Attachment> {
        let (queues, depth, slots, slot_bytes) = (layout.queues(), layout.depth(), layout.slots(), layout.slot_bytes());
        let wish =
            Wish { writable, queues, depth, slots, slot_bytes, peer: peer.map(|peer| (peer.offset, peer.bytes)) };
        let socket = self.connect()?;
        socket.send(&Ask::Attach(self.target.clone(), wish), peer.map(|peer| peer.descriptor).as_slice())?;
        let (Say::Attached { description, bus, doorbells, changes }, descriptors) =
            hear(&socket, self.patience.max(SETTING_UP))?
        else {
            return out_of_turn();
        };
        let controllers = if description.mode == Mode::Exclusive { description.controllers() } else { 0 };
        if doorbells.len() != controllers || descriptors.len() != controllers + usize::from(peer.is_none()) {
            return out_of_turn();
        }
        // Only mappings are kept, and a forked child inherits none, so it cannot keep a controller from the next client.
        let (memory, devices) = descriptors.split_at(usize::from(peer.is_none()));
        let memory = memory
            .first()
            .map(|memory| Mapping::shared(memory, 0, super::memory::rounded(layout.bytes())))
            .transpose()?;
        let doorbells = devices.iter().zip(doorbells).map(|(device, place)| {
            let bytes = 2 * (queues / controllers + 1) * place.stride;
            let pages = crate::vfio::HostPages::holding(place.offset..place.offset + bytes as u64);
            Ok(Doorbells {
                registers: Mapping::shared(device, pages.start, pages.bytes).about("cannot map the doorbells")?,
                first: pages.skipped,
                stride: place.stride,
            })
        });
        let doorbells = doorbells.collect::<io::Result<_>>()?;
        Ok(Attachment { link: Link::new(socket, on_loss)?, description, memory, bus, doorbells, changes })
    }
}

/// The connection that holds a grant. The broker takes everything back when it is dropped, or its process dies.
#[derive(Debug)]
pub struct Link {
    line: Arc<Line>,
    /// When a report was asked for that has not been read.
    asked: Mutex<Option<Instant>>,
}

#[derive(Debug)]
struct Line {
    socket: Socket,
    is_leaving: AtomicBool,
}

impl Link {
    fn new(socket: Socket, on_loss: impl FnOnce() + Send + 'static) -> io::Result<Self> {
        let line = Arc::new(Line { socket, is_leaving: false.into() });
        let link = Self { line: line.clone(), asked: Mutex::default() };
        // Commands in flight get no completion from a broker that is killed, so only the socket tells.
        gpusluice_fork::spawn("sluice-link", move || {
            let _ = line.socket.wait(PollFlags::RDHUP, None);
            if !line.is_leaving.load(SeqCst) {
                on_loss();
            }
        })?;
        Ok(link)
    }

    /// In relay mode, what the broker has done so far. Every completion that has been seen is in it.
    ///
    /// `patience` runs from the oldest question without an answer, so that a silent broker is waited for once. A long
    /// wait calls `go_on` now and then, and ends if that is false.
    pub fn report(&self, patience: Duration, mut go_on: impl FnMut() -> bool) -> io::Result<Report> {
        let (mut asked, socket) = (self.asked.lock(), &self.line.socket);
        loop {
            let is_fresh = asked.is_none();
            if is_fresh {
                socket.send(&Ask::Report, &[]).about("the broker has gone")?;
            }
            let since = *asked.get_or_insert_with(Instant::now);
            while since.elapsed() < patience && socket.wait(PollFlags::IN, Some(WAIT_STEP)).is_err() && go_on() {}
            let Say::Reported(report) = hear(socket, Duration::ZERO)?.0 else { return out_of_turn() };
            *asked = None;
            if is_fresh {
                return Ok(report);
            }
        }
    }

    /// Gives the grant up, and waits until no command is in flight. False if the broker has not said so in time.
    ///
    /// Either way, the broker lets nobody else write those blocks until then.
    pub fn leave(&self, patience: Duration) -> bool {
        self.line.is_leaving.store(true, SeqCst);
        let _ = net::shutdown(&self.line.socket.0, net::Shutdown::Write);
        self.line.socket.wait(PollFlags::RDHUP, Some(patience)).is_ok()
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.line.is_leaving.store(true, SeqCst);
        self.line.socket.hang_up();
    }
}
