//! Queues on a grant: the broker's memory or a peer's, made reachable for the device.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use gpusluice_device::{Access, Deferred, Registration, Stream};
use gpusluice_fork::Mutex;
use gpusluice_nvme::broker::{Link, Report};
use gpusluice_nvme::{Mapping, Region};
use gpusluice_provenance::{Control, Fallback};

use super::doorbells::Bells;
use super::peer::Peer;
use super::registered::Registered;
use super::terms::{Grant, refused, route_of, shape_of};
use crate::volume::counters::Unserved;
use crate::volume::layout::{Member, REGISTERS, State};
use crate::volume::options::VolumeOptions;
use crate::volume::queues::Tables;
use crate::volume::signals::Beacon;
use crate::volume::stale::changed;
use crate::{Error, ErrorKind, Result, Route, RouteRequest, interrupt};

/// How long closing waits for a broker that is slow or stopped. It keeps other writers away until it has finished.
const FAREWELL: Duration = Duration::from_secs(3);

enum Home {
    Host(Deferred<Registered<Mapping>>),
    Peer(Arc<Peer>),
}

/// What had been done to a grant when a volume attached to it.
#[derive(Clone, Copy, Debug)]
pub(in crate::volume) struct History {
    /// Differs for each run of the broker.
    broker: u64,
    changes: u64,
}

impl History {
    /// Why lines that were cached at `earlier` may no longer match storage.
    pub(in crate::volume) fn why_stale_since(self, earlier: Self, is_writer: bool) -> Option<&'static str> {
        if self.broker != earlier.broker {
            return Some("the broker has been restarted");
        }
        (self.changes > earlier.changes + u64::from(is_writer)).then_some("it has had another writer meanwhile")
    }
}

pub(in crate::volume) struct Attached {
    /// The one that the broker serves it by.
    pub(in crate::volume) route: RouteRequest,
    pub(in crate::volume) history: History,
    link: Link,
    beacon: Arc<Beacon>,
    deadline: Duration,
    /// None in relay mode, where the broker watches the doorbells in the shared memory.
    bells: Option<Bells>,
    home: Home,
    tables: Tables,
    members: Vec<Member>,
    /// Kept for receipts after the broker has gone.
    last_report: Mutex<Report>,
}

impl Attached {
    pub(in crate::volume) fn new(
        stream: &Stream,
        grant: &Grant,
        options: &VolumeOptions,
        beacon: &Arc<Beacon>,
    ) -> Result<Self> {
        let (device, own_beacon, peer) = (stream.device(), beacon.clone(), grant.peer.as_ref());
        let layout = peer.map_or_else(|| grant.layout(device, options), |peer| Ok(peer.queues))?;
        let on_loss = move || own_beacon.report_lost_broker();
        let attachment =
            grant.client.attach(&layout, options.mode.is_writable(), peer.map(|peer| peer.offer()), on_loss);
        let attachment = attachment.map_err(|error| refused(error).on(&grant.path))?;
        let (now, bus) = (&attachment.description, attachment.bus);
        if shape_of(now) != shape_of(&grant.description) || now.bytes() < grant.description.bytes() {
            return Err(changed(&grant.path));
        }
        let home = match (attachment.memory, peer) {
            (Some(mapping), _) => {
                // SAFETY: all of a mapping that no command names yet.
                layout.write_lists(unsafe { std::slice::from_raw_parts_mut(mapping.as_ptr(), mapping.bytes()) }, bus);
                // SAFETY: the mapping is kept beside its registration.
                let registration =
                    unsafe { Registration::new(device, mapping.as_ptr(), mapping.bytes(), Access::ReadWrite) }?;
                Home::Host(Deferred::new(Registered { registration, mapping }))
            }
            // SAFETY: attaching has reset the controllers, and no kernel has been given these queues yet.
            (None, Some(peer)) => Home::Peer(unsafe { peer.prepare(bus) }),
            (None, None) => return Err(refused(io::Error::other("the broker gave no memory"))),
        };
        let each = layout.queues() / now.controllers();
        let is_exclusive = !attachment.doorbells.is_empty();
        let bells =
            is_exclusive.then(|| Bells::new(device, attachment.doorbells, each, grant.host_rings)).transpose()?;
        let (address, whole) = match &home {
            Home::Host(memory) => (memory.registration.address(), layout),
            Home::Peer(peer) => (peer.address(), peer.whole),
        };
        let doorbells = |index| bells.as_ref().map(|bells| bells.of_queue(index));
        let tables = Tables::new(stream, &layout, address, doorbells)?.seen_at(bus, &whole, each);
        let member = |(place, member): (usize, &gpusluice_nvme::broker::Member)| Member {
            namespace_id: member.namespace,
            first_queue: if is_exclusive { (place * each) as u32 } else { 0 },
            ..Member::default()
        };
        let members = now.members.iter().enumerate().map(member).collect();
        let route = route_of(now);
        Ok(Self {
            route,
            history: History { broker: now.broker, changes: attachment.changes },
            link: attachment.link,
            beacon: beacon.clone(),
            deadline: options.time_limit(),
            bells,
            home,
            tables,
            members,
            last_report: Mutex::default(),
        })
    }

    pub(in crate::volume) fn describe(&self, state: &mut State, members: &mut [Member]) {
        self.tables.describe(state);
        members.copy_from_slice(&self.members);
        if let Home::Peer(peer) = &self.home {
            state.first_line = peer.queues.slots() as u32;
            state.lines = state.staging + (u64::from(state.first_line) << state.line_shift);
        }
        if matches!(self.bells, Some(Bells::Mapped { .. })) {
            state.flags |= REGISTERS;
        }
    }

    /// How bytes move where no server counts them.
    pub(in crate::volume) fn unserved(&self) -> Option<Unserved> {
        let control =
            if matches!(self.bells.as_ref()?, Bells::Mapped { .. }) { Control::Gpu } else { Control::GpuViaHost };
        Some(Unserved {
            route: if matches!(self.home, Home::Peer(_)) { Route::NvmePeer } else { Route::Nvme },
            control,
        })
    }

    pub(in crate::volume) fn fallback(&self) -> Option<Fallback> {
        let (route, why) = (self.unserved()?.route, self.bells.as_ref()?.refusal()?);
        Some(why.into_fallback(route, route))
    }

    /// What the host has done for these queues. In relay mode it asks the broker.
    pub(in crate::volume) fn report(&self) -> Report {
        match &self.bells {
            Some(bells) => self.last_report.lock().counts.cpu_nanoseconds = bells.cpu_nanoseconds(),
            None => _ = self.ask(|| true),
        }
        self.last_report()
    }

    /// Renews the last report. A halted volume waits only briefly, since a silent broker may be why it halted.
    fn ask(&self, go_on: impl FnMut() -> bool) -> io::Result<()> {
        let patience = if self.beacon.has_halted() { self.deadline.min(FAREWELL) } else { self.deadline };
        let mut last = self.last_report.lock();
        self.link.report(patience, go_on).map(|report| *last = report)
    }

    /// Fails if another program has changed a file of the grant, which only the broker can see.
    pub(in crate::volume) fn check(&self, path: &Path) -> Result<()> {
        if self.route == RouteRequest::Nvme {
            return Ok(());
        }
        let mut interrupted = Ok(());
        let asked = self.ask(|| interrupt::check().map_err(|error| interrupted = Err(error)).is_ok());
        interrupted?;
        match asked {
            _ if self.last_report.lock().has_changed => return Err(changed(path)),
            // The kernel's own failure is reported instead, with its range.
            Err(error) if error.kind() == io::ErrorKind::TimedOut && self.beacon.has_fault() => {}
            Err(error) if error.kind() == io::ErrorKind::TimedOut => {
                return Err(Error::from(ErrorKind::TimedOut(self.deadline)).on(path));
            }
            Err(_) => self.beacon.report_lost_broker(),
            Ok(()) => {}
        }
        Ok(())
    }

    pub(in crate::volume) fn last_report(&self) -> Report {
        self.last_report.lock().clone()
    }
}

impl Drop for Attached {
    fn drop(&mut self) {
        let has_stopped = self.link.leave(FAREWELL);
        // The drive could still write to it, and no page of a device is pinned against being used again.
        if let (false, Home::Peer(peer)) = (has_stopped, &self.home) {
            std::mem::forget(peer.clone());
        }
    }
}
