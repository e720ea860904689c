//! What a broker and its clients say: one JSON value a packet on a Unix socket, with descriptors beside it.
//!
//! The broker greets. The client asks for a description, or attaches; it then holds the grant until it hangs up.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::Mode;
use super::settings::MOST_MEMBERS;
use crate::explain::refuse;
use crate::{Counts, DriveFacts, Fallback, Layout};

pub(super) const VERSION: u32 = 2;
const LONGEST_MESSAGE: usize = 64 << 10;
const CONTROL_BYTES: usize = rustix::cmsg_space!(ScmRights(MOST_MEMBERS + 1));

/// Which grant a client means.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Target {
    pub(super) grant: String,
    pub(super) namespace: Option<u32>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(super) enum Ask {
    Describe(Target),
    /// With a descriptor if there is a `peer`.
    Attach(Target, Wish),
    /// After attaching in relay mode.
    Report,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Wish {
    pub(super) writable: bool,
    pub(super) queues: usize,
    pub(super) depth: usize,
    pub(super) slots: usize,
    pub(super) slot_bytes: usize,
    /// The offset and the length of device memory in its descriptor.
    pub(super) peer: Option<(u64, usize)>,
}

impl Wish {
    pub(super) fn layout(&self) -> io::Result<Layout> {
        Layout::new(self.queues, self.depth, self.slots, self.slot_bytes)
    }
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(super) enum Say {
    Hello {
        version: u32,
    },
    Refused {
        errno: i32,
        message: String,
    },
    Described(Description),
    /// With the memory unless the client brought its own, and then each controller of an exclusive grant.
    Attached {
        description: Description,
        bus: u64,
        doorbells: Vec<DoorbellPlace>,
        changes: u64,
    },
    Reported(Report),
}

/// Where a controller's doorbells lie in its descriptor.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct DoorbellPlace {
    pub(super) offset: u64,
    pub(super) stride: usize,
}

/// What a client needs to know to lay its queues out.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Description {
    /// Differs for each run of the broker.
    pub broker: u64,
    /// Who answers the queues.
    pub mode: Mode,
    /// Whether it may be written.
    pub writable: bool,
    /// Whether peer placement is allowed.
    pub peer: bool,
    /// The drives or files, in the order of their stripes.
    pub members: Vec<Member>,
    /// The size of a logical block.
    pub block_bytes: u32,
    /// The bytes that lie on one member before the next takes over.
    pub stripe: u64,
    /// For files, whether they are read around the page cache.
    pub direct: bool,
    /// For files, the numbers of each one's device and inode.
    pub inodes: Vec<(u64, u64)>,
    /// The most bytes in one command.
    pub largest_transfer: usize,
    /// The most queue pairs: in all in relay mode, and for each member in exclusive mode.
    pub most_queues: usize,
    /// The most entries in a ring.
    pub deepest: usize,
    /// The most bytes of queues and staging.
    pub most_memory: u64,
}

/// One drive or file of a grant.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Member {
    /// What commands call it. Its first block is 0.
    pub namespace: u32,
    /// Its length.
    pub bytes: u64,
    /// None for a file.
    pub drive: Option<DriveFacts>,
}

impl Description {
    /// How many controllers share the client's queues equally, in the order of the members. A relay is one.
    pub fn controllers(&self) -> usize {
        if self.mode == Mode::Exclusive { self.members.len() } else { 1 }
    }

    /// The length of the striped whole, which ends where the first member runs out.
    pub fn bytes(&self) -> u64 {
        let rows = self.members.iter().map(|member| member.bytes / self.stripe).min().unwrap_or(0);
        let mut bytes = rows * self.stripe * self.members.len() as u64;
        for rest in self.members.iter().map(|member| member.bytes - rows * self.stripe) {
            bytes += rest.min(self.stripe);
            if rest < self.stripe {
                break;
            }
        }
        bytes
    }
}

/// What the broker has done for a client in relay mode.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Report {
    /// Its server's counts.
    pub counts: Counts,
    /// The slower paths that files had to take.
    pub fallbacks: Vec<Fallback>,
    /// Whether another program has written or replaced one of its files since the client attached.
    pub has_changed: bool,
    /// Whether one of its files has lost its last name.
    pub is_deleted: bool,
}

/// The kinds of error that cross the socket.
const KINDS: [Errno; 8] =
    [Errno::NOENT, Errno::ACCESS, Errno::BUSY, Errno::INVAL, Errno::NOMEM, Errno::NOSYS, Errno::TIMEDOUT, Errno::STALE];

impl Say {
    pub(super) fn refusal(error: &io::Error) -> Self {
        let errno = KINDS.into_iter().find(|errno| errno.kind() == error.kind()).unwrap_or(Errno::IO);
        Self::Refused { errno: errno.raw_os_error(), message: error.to_string() }
    }
}

/// One end of a connection.
#[derive(Debug)]
pub(super) struct Socket(pub(super) OwnedFd);

impl Socket {
    pub(super) fn new() -> io::Result<Self> {
        let flags = net::SocketFlags::CLOEXEC | net::SocketFlags::NONBLOCK;
        Ok(Self(net::socket_with(net::AddressFamily::UNIX, net::SocketType::SEQPACKET, flags, None)?))
    }

    /// Never waits: the other side has at most one message to read, unless it has stopped reading.
    pub(super) fn send(&self, message: &impl Serialize, descriptors: &[BorrowedFd<'_>]) -> io::Result<()> {
        let mut space = [MaybeUninit::uninit(); CONTROL_BYTES];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !descriptors.is_empty() {
            control.push(SendAncillaryMessage::ScmRights(descriptors));
        }
        let bytes = serde_json::to_vec(message)?;
        net::sendmsg(&self.0, &[IoSlice::new(&bytes)], &mut control, SendFlags::NOSIGNAL | SendFlags::DONTWAIT)?;
        Ok(())
    }

    /// The next message, or none once the other side has hung up.
    pub(super) fn receive<T: DeserializeOwned>(
        &self,
        patience: Option<Duration>,
    ) -> io::Result<Option<(T, Vec<OwnedFd>)>> {
        self.wait(PollFlags::IN, patience)?;
        let (mut bytes, mut space) = (vec![0; LONGEST_MESSAGE], [MaybeUninit::uninit(); CONTROL_BYTES]);
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let flags = RecvFlags::CMSG_CLOEXEC | RecvFlags::DONTWAIT;
        let received = match net::recvmsg(&self.0, &mut [IoSliceMut::new(&mut bytes)], &mut control, flags) {
            Err(Errno::CONNRESET) => return Ok(None),
            received => received?,
        };
        let mut descriptors = Vec::new();
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(rights) = message {
                descriptors.extend(rights);
            }
        }
        if received.flags.intersects(ReturnFlags::TRUNC | ReturnFlags::CTRUNC) {
            refuse!(InvalidInput, "a message was too long, or had more descriptors than could be opened");
        }
        if received.bytes == 0 {
            return Ok(None);
        }
        // serde's own words would repeat the sender's.
        let Ok(message) = serde_json::from_slice(&bytes[..received.bytes]) else {
            refuse!(InvalidInput, "a message was not of version {VERSION} of the broker's protocol");
        };
        Ok(Some((message, descriptors)))
    }

    /// Waits for `events`, or for the connection to end.
    pub(super) fn wait(&self, events: PollFlags, patience: Option<Duration>) -> io::Result<()> {
        let started = Instant::now();
        loop {
            let left =
                patience.and_then(|patience| Timespec::try_from(patience.saturating_sub(started.elapsed())).ok());
            match poll(&mut [PollFd::from_borrowed_fd(self.0.as_fd(), events)], left.as_ref()) {
                Ok(0) => refuse!(TimedOut, "no answer came within {:?}", patience.unwrap_or_default()),
                Err(Errno::INTR) => {}
                polled => return Ok(polled.map(drop)?),
            }
        }
    }

    /// Waits for a message or a hang-up. False if `process`, a pidfd, has ended first.
    pub(super) fn wait_while_alive(&self, process: &OwnedFd) -> io::Result<bool> {
        let mut both = [&self.0, process].map(|watched| PollFd::new(watched, PollFlags::IN));
        rustix::io::retry_on_intr(|| poll(&mut both, None))?;
        Ok(both[1].revents().is_empty())
    }

    /// Ends the connection for every process that shares it, and wakes those that wait on it.
    pub(super) fn hang_up(&self) {
        let _ = net::shutdown(&self.0, net::Shutdown::Both);
    }
}
