//! What a grant is like, and how queues are laid out to fit it.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use gpusluice_device::Device;
use gpusluice_nvme::Layout;
use gpusluice_nvme::broker::{Client, Description};
use gpusluice_provenance::{Provenance, reason};

use super::peer::{Peer, PeerMemory};
use crate::broker::address::Address;
use crate::record::Refusal;
use crate::volume::layout::BANK;
use crate::volume::options::VolumeOptions;
use crate::volume::queues;
use crate::volume::stale::changed;
use crate::{Error, ErrorKind, Result, RouteRequest, facts_of};

#[derive(Debug)]
pub(in crate::volume) struct Grant {
    pub(in crate::volume) path: PathBuf,
    pub(in crate::volume) description: Description,
    wanted: u64,
    pub(super) client: Client,
    pub(super) host_rings: bool,
    source: Option<PeerMemory>,
    /// With peer placement. It outlasts each attachment, since it holds the cache's lines.
    pub(super) peer: Option<Arc<Peer>>,
}

pub(super) fn refused(error: io::Error) -> Error {
    match error.kind() {
        io::ErrorKind::StaleNetworkFileHandle => ErrorKind::Changed(error.to_string()).into(),
        _ => Error::io("open the grant", error),
    }
}

impl Grant {
    /// Asks the broker. No more is used of it than the blocks of its first `wanted` bytes.
    pub(in crate::volume) fn find(path: &Path, options: &VolumeOptions, wanted: u64) -> Result<Self> {
        let address = Address::parse(path)?;
        let client = address.client(options.time_limit());
        let description = client.describe().map_err(refused)?;
        let source = options.peer.clone().map(PeerMemory::Offered).or(address.peer.map(PeerMemory::Named));
        Ok(Self { path: path.into(), description, wanted, client, host_rings: address.host_rings, source, peer: None })
    }

    pub(in crate::volume) fn without_peer(self) -> Self {
        Self { source: None, ..self }
    }

    /// It ends with a whole block, since a write-back covers all of its last one.
    pub(in crate::volume) fn len(&self) -> u64 {
        let wanted = self.wanted.checked_next_multiple_of(self.description.block_bytes.into());
        self.description.bytes().min(wanted.unwrap_or(u64::MAX))
    }

    /// Fits `options` to what the broker has said.
    pub(in crate::volume) fn fit(&self, options: &mut VolumeOptions) -> Result<()> {
        let (description, route) = (&self.description, route_of(&self.description));
        if options.settings.route != RouteRequest::Auto && options.settings.route != route {
            let detail = format!("the broker serves this grant by the route `{route}`");
            return Err(Refusal::new(reason::NOT_GRANTED, detail).into_error(options.settings.route));
        }
        // Both belong to the storage, and a line cannot be shorter than a block.
        (options.block, options.stripe) = (description.block_bytes.into(), description.stripe);
        options.line = options.line.max(options.block);
        options.cache = if options.cache == 0 { 0 } else { options.cache.max(options.line) };
        if options.line > description.largest_transfer as u64 {
            let (line, most) = (options.line, description.largest_transfer);
            return Err(Error::invalid(format!(
                "its drive moves at most {most} bytes at once, so a line cannot have {line}"
            )));
        }
        if self.wants_peer() && !description.peer {
            let why = "it does not allow peer placement, which needs exclusive mode and `peer = true`";
            return Err(refused(io::Error::new(io::ErrorKind::PermissionDenied, why)));
        }
        Ok(())
    }

    /// Fails if the broker says that a granted path now leads to another file.
    pub(in crate::volume) fn require_paths(&self) -> Result<()> {
        let refusal =
            self.client.describe().err().filter(|error| error.kind() == io::ErrorKind::StaleNetworkFileHandle);
        refusal.map_or(Ok(()), |refusal| Err(refused(refusal).on(&self.path)))
    }

    /// Asks again, since a file may have another length by now.
    pub(in crate::volume) fn measure(&mut self) -> Result<u64> {
        let now = self.client.describe().map_err(refused)?;
        if shape_of(&now) != shape_of(&self.description) {
            return Err(changed(&self.path));
        }
        self.description = now;
        Ok(self.len())
    }

    pub(in crate::volume) fn wants_peer(&self) -> bool {
        self.source.is_some()
    }

    /// With peer placement, finds room for the queues and for a cache of `lines`.
    pub(in crate::volume) fn place(&mut self, device: Device, options: &VolumeOptions, lines: u64) -> Result<()> {
        if let Some(source) = &self.source {
            self.peer = Some(Arc::new(Peer::new(device, source, self.layout(device, options)?, lines as usize)?));
        }
        Ok(())
    }

    /// As many commands in flight as a volume over files would have, as far as the grant has queues and memory.
    pub(super) fn layout(&self, device: Device, options: &VolumeOptions) -> Result<Layout> {
        let (usual, grant) = (queues::layout_for(device, options)?, &self.description);
        let controllers = grant.controllers();
        let mut slots = (usual.slots() / controllers).max(1);
        loop {
            let each =
                options.queues.unwrap_or((usual.queues() / controllers).min(slots / BANK).clamp(1, grant.most_queues));
            let depth = options.queue_depth.unwrap_or(((slots / each).max(1) + 1).min(grant.deepest));
            let layout = queues::layout_for(device, &options.clone().queues(each * controllers).queue_depth(depth))?;
            // Half of the user's allowance is left for other volumes.
            if layout.bytes() as u64 <= grant.most_memory / 2 || slots <= BANK {
                return Ok(layout);
            }
            slots /= 2;
        }
    }

    /// Where a byte of member `place` lies, in words.
    pub(in crate::volume) fn whereabouts(&self, place: usize, offset: u64) -> String {
        let member = self.description.members.get(place);
        match member.and_then(|member| member.drive.as_ref()) {
            Some(drive) => format!(
                "at block {} of its share of drive {}",
                offset / u64::from(self.description.block_bytes),
                drive.pci_address
            ),
            None => format!("at offset {offset} of its share of file {}", place + 1),
        }
    }

    pub(in crate::volume) fn provenance(&self, device: Device) -> Arc<Provenance> {
        let drives = self.description.members.iter().filter_map(|member| member.drive.as_ref());
        let drives: Vec<_> = drives.map(|drive| (&*drive.pci_address, &*drive.model)).collect();
        Arc::new(Provenance::of_grant(&drives, self.description.block_bytes, &facts_of(device)))
    }
}

pub(super) fn route_of(grant: &Description) -> RouteRequest {
    match grant.members.first() {
        Some(member) if member.drive.is_some() => RouteRequest::Nvme,
        _ if grant.direct => RouteRequest::Odirect,
        _ => RouteRequest::Buffered,
    }
}

/// What queues and a cache that have been laid out rely on.
pub(super) fn shape_of(grant: &Description) -> impl PartialEq + use<> {
    let members: Vec<_> = grant.members.iter().map(|member| (member.namespace, member.drive.clone())).collect();
    (grant.mode, grant.block_bytes, grant.stripe, grant.direct, members)
}
