//! One client's connection, from its request until it has gone and its commands have ended.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use rustix::process::{Pid, PidfdFlags, pidfd_open};

use super::caller::Caller;
use super::claims::{Claim, Claims};
use super::exclusive::{CLIENT_BUS, Exclusive};
use super::inventory::{Backing, Offer};
use super::memory::{self, Sealed};
use super::protocol::{Ask, Say, Socket, Target, VERSION, Wish};
use super::relayed::{Relayed, Service};
use super::{Description, Limits, Log};
use crate::Layout;
use crate::explain::{listed, refuse};

/// How long a connection may stay silent before it has asked for anything.
const FIRST_WORD: Duration = Duration::from_secs(10);

#[derive(Debug)]
pub(super) struct Connection {
    pub(super) socket: Socket,
    pub(super) caller: Caller,
    /// The broker has ended the connection, so the client may not know yet.
    is_evicted: AtomicBool,
}

impl Connection {
    pub(super) fn new(socket: Socket) -> io::Result<Self> {
        Ok(Self { caller: Caller::of(&socket)?, socket, is_evicted: false.into() })
    }

    pub(super) fn evict(&self) {
        self.is_evicted.store(true, SeqCst);
        self.socket.hang_up();
    }
}

/// What all connections share.
#[derive(Clone, Copy)]
pub(super) struct Shared<'a> {
    pub(super) offers: &'a [Offer],
    pub(super) claims: &'a Claims,
    pub(super) limits: &'a Limits,
    pub(super) log: &'a Log,
}

pub(super) struct Handler<'a> {
    pub(super) shared: Shared<'a>,
    pub(super) connection: Arc<Connection>,
}

impl Handler<'_> {
    pub(super) fn run(&self) {
        if let Err(error) = self.answer() {
            self.log(format_args!("{error}"));
            let _ = self.connection.socket.send(&Say::refusal(&error), &[]);
        }
    }

    fn log(&self, what: std::fmt::Arguments<'_>) {
        (self.shared.log)(&format!("{}: {what}", self.connection.caller));
    }

    fn answer(&self) -> io::Result<()> {
        let socket = &self.connection.socket;
        socket.send(&Say::Hello { version: VERSION }, &[])?;
        match socket.receive(Some(FIRST_WORD))? {
            None => Ok(()),
            Some((Ask::Report, _)) => refuse!(InvalidInput, "there is nothing to report before attaching"),
            Some((Ask::Describe(target), _)) => {
                let offer = self.find(&target)?;
                if let Backing::Relayed(relayed) = &offer.backing {
                    relayed.require_paths()?;
                }
                socket.send(&Say::Described(offer.describe(self.shared.limits, target.namespace)?), &[])
            }
            Some((Ask::Attach(target, wish), mut descriptors)) => {
                let (offer, peer) = (self.find(&target)?, descriptors.pop());
                drop(descriptors);
                let description = offer.describe(self.shared.limits, target.namespace)?;
                let layout = admit(&description, &wish)?;
                match &offer.backing {
                    Backing::Relayed(relayed) => self.relay(offer, relayed, description, &layout, wish.writable),
                    Backing::Exclusive(exclusive) => self.lend(offer, exclusive, &target, &layout, (&wish, peer)),
                }
            }
        }
    }

    /// A grant that is someone else's looks like one that does not exist.
    fn find(&self, target: &Target) -> io::Result<&Offer> {
        let own = self.shared.offers.iter().filter(|offer| self.connection.caller.may_use(&offer.grant));
        let Some(offer) = own.clone().find(|offer| offer.grant.name == target.grant) else {
            let (user, own) = (self.connection.caller.user, listed(own.map(|offer| &offer.grant.name)));
            let name: String = target.grant.chars().take(64).collect();
            refuse!(NotFound, "user {user} has no grant {name:?}; it has {own}");
        };
        Ok(offer)
    }

    fn relay(
        &self,
        offer: &Offer,
        relayed: &Relayed,
        description: Description,
        layout: &Layout,
        writable: bool,
    ) -> io::Result<()> {
        let (Shared { claims, limits, .. }, connection) = (self.shared, self.connection.clone());
        let (bytes, holds) = (memory::rounded(layout.bytes()), relayed.holds());
        let taken = if writable { holds.clone() } else { Vec::new() };
        let claim = claims.take(&connection.caller, bytes as u64, limits.memory, taken)?;
        let (sealed, mapping) = Sealed::new(bytes)?;
        let service =
            relayed.serve(&offer.grant, writable, (layout, mapping), limits.threads, move || connection.evict())?;
        let changes = service.changes + claims.count_writers(&holds, writable);
        let attached = Say::Attached { description, bus: 0, doorbells: Vec::new(), changes };
        self.connection.socket.send(&attached, &[sealed.as_fd()])?;
        let ended = self.stay(offer, &claim, Some(&service));
        service.failure().inspect(|failure| self.log(format_args!("{failure}")));
        drop(service);
        self.reclaim(Some(sealed));
        ended
    }

    fn lend(
        &self,
        offer: &Offer,
        exclusive: &Exclusive,
        target: &Target,
        layout: &Layout,
        (wish, peer): (&Wish, Option<OwnedFd>),
    ) -> io::Result<()> {
        let (Shared { claims, limits, .. }, caller) = (self.shared, &self.connection.caller);
        let peer = match (wish.peer, peer) {
            (None, _) => None,
            (Some((offset, bytes)), Some(peer)) if bytes >= layout.bytes() => {
                Some(memory::map_peer(&peer, offset, bytes)?)
            }
            _ => refuse!(
                InvalidInput,
                "peer placement needs a descriptor of memory that holds the queues and the staging"
            ),
        };
        let bytes = if peer.is_some() { 0 } else { memory::rounded(layout.bytes()) };
        let claim = claims.take(caller, bytes as u64, limits.memory, exclusive.holds())?;
        let (sealed, mapping) = match peer {
            Some(mapping) => (None, mapping),
            None => Sealed::new(bytes).map(|(sealed, mapping)| (Some(sealed), mapping))?,
        };
        let loan = exclusive.lend(caller.pid, layout, mapping)?;
        // Lending has looked at the controllers afresh.
        let description = offer.describe(limits, target.namespace)?;
        let descriptors: Vec<_> = sealed.iter().map(Sealed::as_fd).chain(loan.descriptors()).collect();
        let changes = claims.count_writers(&exclusive.holds(), wish.writable);
        let attached = Say::Attached { description, bus: CLIENT_BUS, doorbells: loan.doorbells(), changes };
        self.connection.socket.send(&attached, &descriptors)?;
        let ended = self.stay(offer, &claim, None);
        drop(loan);
        self.reclaim(sealed);
        ended
    }

    /// Until the client hangs up or dies.
    fn stay(&self, offer: &Offer, claim: &Claim<'_>, service: Option<&Service>) -> io::Result<()> {
        self.log(format_args!("attached to {:?}", offer.grant.name));
        let socket = &self.connection.socket;
        // A forked child keeps the socket open after the client has died.
        let process =
            Pid::from_raw(self.connection.caller.pid).and_then(|pid| pidfd_open(pid, PidfdFlags::empty()).ok());
        let listen = || loop {
            if !process.as_ref().map_or(Ok(true), |process| socket.wait_while_alive(process))? {
                socket.hang_up();
                return Ok(());
            }
            match (socket.receive(None)?, service) {
                (None, _) => return Ok(()),
                (Some((Ask::Report, _)), Some(service)) => socket.send(&Say::Reported(service.report()), &[])?,
                _ => refuse!(InvalidInput, "an attached client can only ask for a report, in relay mode"),
            }
        };
        let ended = listen();
        claim.begin_to_leave();
        if ended.is_err() {
            self.connection.socket.hang_up();
        }
        ended.inspect(|()| self.log(format_args!("left {:?}", offer.grant.name)))
    }

    /// A client that was evicted may still be copying a payload, which must not turn into zeros.
    fn reclaim(&self, sealed: Option<Sealed>) {
        sealed.filter(|_| !self.connection.is_evicted.load(SeqCst)).inspect(Sealed::reclaim);
    }
}

/// The layout that `wish` asks for, if the grant and the limits allow it.
fn admit(description: &Description, wish: &Wish) -> io::Result<Layout> {
    let (layout, controllers) = (wish.layout()?, description.controllers());
    if wish.writable && !description.writable {
        refuse!(PermissionDenied, "it is granted for reading only");
    }
    if wish.peer.is_some() && !description.peer {
        refuse!(
            PermissionDenied,
            "its grant does not allow peer placement, which needs exclusive mode and `peer = true`"
        );
    }
    if wish.slots == 0 || !wish.queues.is_multiple_of(controllers) {
        refuse!(InvalidInput, "a client needs staging, and the same number of queues for each controller");
    }
    if wish.queues / controllers > description.most_queues || wish.depth > description.deepest {
        let Description { most_queues, deepest, .. } = description;
        let (queues, depth) = (wish.queues / controllers, wish.depth);
        refuse!(InvalidInput, "{queues} queues of depth {depth} pass its limit of {most_queues} of depth {deepest}");
    }
    Ok(layout)
}
