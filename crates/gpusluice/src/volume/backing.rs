//! Chooses the route for a volume's misses, and records why others were not taken.

use std::sync::Arc;

use gpusluice_device::Stream;
use gpusluice_io::local::IoMode;
use gpusluice_nvme::{self as nvme, Counts, Sources, Window};
use gpusluice_provenance::{Control, Fallback, RuledOut, reason};

use super::counters::Unserved;
use super::grant::{Attached, History};
use super::mapped::{self, Mapped};
use super::members::{Member, Members};
use super::options::VolumeOptions;
use super::queues::Queues;
use super::signals::Beacon;
use crate::record::Refusal;
use crate::{Error, Result, Route, RouteRequest};

/// How many queues the cpu device has by default for a remote volume.
const REMOTE_QUEUES: usize = 8;

pub(super) enum Backing {
    Mapped(Mapped),
    Queued(Queues),
    Granted(Box<Attached>),
    /// Between two of the others, or after the second could not be had.
    Detached,
}

/// What a receipt says of the choice.
#[derive(Clone, Debug, Default)]
pub(super) struct Choice {
    pub(super) ruled_out: Option<RuledOut>,
    pub(super) fallbacks: Vec<Fallback>,
    pub(super) unserved: Option<Unserved>,
}

/// Why `auto` rules the mapped route out, if it does.
fn why_not_to_map(writable: bool, can_pin: bool, is_resident: impl FnOnce() -> bool) -> Option<&'static str> {
    if writable {
        Some(reason::READ_ONLY_ROUTE)
    } else if !can_pin {
        Some(reason::REGISTRATION_REFUSED)
    } else {
        (!is_resident()).then_some(reason::NOT_RESIDENT)
    }
}

impl Backing {
    pub(super) fn choose(
        stream: &Stream,
        members: &Members,
        options: &VolumeOptions,
        beacon: &Arc<Beacon>,
        choice: &mut Choice,
    ) -> Result<Self> {
        if let Some(grant) = &members.grant {
            let attached = Attached::new(stream, grant, options, beacon)?;
            choice.unserved = attached.unserved();
            choice.fallbacks.extend(attached.fallback());
            return Ok(Self::Granted(Box::new(attached)));
        }
        let (route, writable) = (options.settings.route, options.mode.is_writable());
        let refuse = |refusal: Refusal| refusal.into_error(route);
        let device = stream.device();
        if matches!(route, RouteRequest::Mapped | RouteRequest::Odirect)
            || (route != RouteRequest::Auto && members.is_remote())
        {
            mapped::require_files(members).map_err(refuse)?;
        }
        let map = || Mapped::new(device, members, options.settings.pinned);
        let mode = match route {
            RouteRequest::Auto if mapped::require_files(members).is_err() => IoMode::Buffered,
            // A device's page cache does not follow a file system on it, nor another host of its fabric.
            RouteRequest::Auto if members.has_block_device() => IoMode::Direct,
            RouteRequest::Auto => {
                let reason = why_not_to_map(writable, device.can_pin_read_only(), || mapped::is_resident(members));
                choice.ruled_out = reason.map(|reason| RuledOut { route: Route::Mapped, reason: reason.into() });
                if reason.is_none() {
                    match map()? {
                        Ok(mapped) => return Ok(Self::Mapped(mapped)),
                        Err(refusal) => choice.fallbacks.push(refusal.into_fallback(Route::Mapped, Route::Buffered)),
                    }
                }
                IoMode::Auto
            }
            RouteRequest::Mapped if writable => {
                return Err(refuse(Refusal::new(reason::READ_ONLY_ROUTE, "the volume is opened for writing")));
            }
            RouteRequest::Mapped if !device.can_register_read_only() => {
                return Err(refuse(Refusal::new(
                    reason::REGISTRATION_REFUSED,
                    "this GPU cannot register read-only memory",
                )));
            }
            RouteRequest::Mapped => return map()?.map(Self::Mapped).map_err(refuse),
            RouteRequest::Buffered => IoMode::Buffered,
            RouteRequest::Odirect => IoMode::Direct,
            _ => {
                let detail = "a volume over files takes auto, mapped, buffered or odirect";
                let reason = if route == RouteRequest::Nvme { reason::NOT_A_GRANT } else { reason::HOST_ONLY_ROUTE };
                return Err(refuse(Refusal::new(reason, detail)));
            }
        };
        let window = |Member { source, range, watch, .. }: &Member| Window {
            source: source.clone(),
            range: range.clone(),
            watch: Some(watch.clone()),
        };
        let sources = Sources::new(members.list.iter().map(window).collect(), mode, options.block as u32, writable);
        let sources = sources.map_err(|error| match mode {
            IoMode::Direct => refuse(Refusal::new(reason::ODIRECT_UNSUPPORTED, error)),
            _ => Error::io("read its length", error),
        })?;
        // The CPU has a queue for each core, which would hold too few requests for a server.
        let needs_more = members.is_remote() && device == crate::Device::Cpu && options.queues.is_none();
        let options = if needs_more { &options.clone().queues(REMOTE_QUEUES) } else { options };
        // Kernels know only where the last file ends, and ask the others for whole lines.
        Queues::start(stream, sources.padded_to(options.line), options, beacon).map(Self::Queued)
    }

    /// The routes that its misses and write-backs can take, and their control path.
    pub(super) fn prospects(&self, options: &VolumeOptions) -> (&'static [Route], Control) {
        let route = if let Self::Granted(attached) = self { attached.route } else { options.settings.route };
        match (self, route) {
            (Self::Mapped(_), _) => (&[Route::Mapped], Control::Gpu),
            (Self::Granted(attached), RouteRequest::Nvme) => match attached.unserved() {
                Some(Unserved { route: Route::NvmePeer, control }) => (&[Route::NvmePeer], control),
                other => (&[Route::Nvme], other.map_or(Control::GpuViaHost, |unserved| unserved.control)),
            },
            (_, RouteRequest::Buffered) => (&[Route::Buffered], Control::GpuViaHost),
            (_, RouteRequest::Odirect) if !options.mode.is_writable() => (&[Route::Odirect], Control::GpuViaHost),
            _ => (&[Route::Buffered, Route::Odirect], Control::GpuViaHost),
        }
    }

    pub(super) fn queues(&self) -> Option<&Queues> {
        match self {
            Self::Queued(queues) => Some(queues),
            _ => None,
        }
    }

    pub(super) fn served(&self) -> Counts {
        match self {
            Self::Queued(queues) => queues.server.counts(),
            Self::Granted(attached) => attached.report().counts,
            _ => Counts::default(),
        }
    }

    pub(super) fn attached(&self) -> Option<&Attached> {
        if let Self::Granted(attached) = self { Some(attached) } else { None }
    }

    pub(super) fn history(&self) -> Option<History> {
        self.attached().map(|attached| attached.history)
    }

    /// The slower paths that the server has had to take for `asked`.
    pub(super) fn fallbacks(&self, asked: RouteRequest) -> impl Iterator<Item = Fallback> {
        let asked = if let Self::Granted(attached) = self { attached.route } else { asked };
        let planned = if asked == RouteRequest::Buffered { Route::Buffered } else { Route::Odirect };
        let taken = match self {
            Self::Queued(queues) => queues.sources.fallbacks(),
            Self::Granted(attached) => attached.last_report().fallbacks,
            _ => Vec::new(),
        };
        taken.into_iter().filter_map(move |fallback| match fallback {
            nvme::Fallback::NoDirect(why) => {
                Some(Fallback::new(Route::Odirect, Route::Buffered, reason::ODIRECT_UNSUPPORTED, why))
            }
            nvme::Fallback::NoRing(why) => Some(Fallback::new(planned, planned, reason::IO_URING_UNAVAILABLE, why)),
            _ => None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_resident_file_is_mapped_only_for_a_gpu_that_pins_read_only_pages() {
        assert_eq!(why_not_to_map(false, true, || true), None);
        assert_eq!(why_not_to_map(false, false, || true), Some(reason::REGISTRATION_REFUSED));
    }
}
