//! What a controller says of itself and of its namespaces: "Identify command".

use std::collections::BTreeMap;
use std::io;

use serde::{Deserialize, Serialize};

use super::Controller;
use crate::Layout;
use crate::explain::{listed, refuse};
use crate::wire::PAGE;

const NAMESPACE: u32 = 0x00;
const CONTROLLER: u32 = 0x01;
const ACTIVE_NAMESPACES: u32 = 0x02;
const ALLOCATED_NAMESPACES: u32 = 0x10;
const ALLOCATED_NAMESPACE: u32 = 0x11;
const ATTACHED_CONTROLLERS: u32 = 0x12;

/// Which drive it is.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct DriveFacts {
    /// Such as `0000:01:00.0`.
    pub pci_address: String,
    /// The model's name.
    pub model: String,
    /// The firmware's revision.
    pub firmware: String,
}

#[derive(Clone, Debug)]
pub(crate) struct Identity {
    pub(crate) facts: DriveFacts,
    pub(crate) largest_transfer: usize,
    pub(crate) most_queues: usize,
    pub(crate) deepest: usize,
    pub(crate) manages_namespaces: bool,
    pub(crate) namespaces: BTreeMap<u32, Format>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Format {
    pub(crate) blocks: u64,
    pub(crate) block_shift: u8,
    metadata_bytes: u16,
}

fn field<const N: usize>(page: &[u8], at: usize) -> [u8; N] {
    std::array::from_fn(|index| page[at + index])
}

fn text(bytes: &[u8]) -> String {
    bytes
        .iter()
        .map(|&byte| if byte.is_ascii_graphic() { char::from(byte) } else { ' ' })
        .collect::<String>()
        .trim()
        .into()
}

impl Format {
    fn of(page: &[u8]) -> Self {
        // The index of the format has its two upper bits apart from the lower four.
        let format = 128 + 4 * usize::from(page[26] & 15 | page[26] >> 1 & 0x30);
        let (blocks, metadata_bytes) = (u64::from_le_bytes(field(page, 0)), u16::from_le_bytes(field(page, format)));
        Self { blocks, block_shift: page[format + 2], metadata_bytes }
    }
}

/// A page holds 1024 ids, and asking with the last of them gives the next.
fn namespace_list(controller: &mut Controller, kind: u32) -> io::Result<Vec<u32>> {
    let mut ids = Vec::new();
    loop {
        let (before, last) = (ids.len(), ids.last().copied().unwrap_or(0));
        let page = controller.identify(kind, last)?;
        ids.extend(page.as_chunks().0.iter().map(|id| u32::from_le_bytes(*id)).take_while(|id| *id > last));
        if ids.len() - before < page.len() / 4 {
            return Ok(ids);
        }
    }
}

impl Identity {
    pub(crate) fn of(controller: &mut Controller, pci_address: String) -> io::Result<Self> {
        let page = controller.identify(CONTROLLER, 0)?;
        let limit = if (1..16).contains(&page[77]) { (PAGE as usize) << page[77] } else { usize::MAX };
        let mut namespaces = BTreeMap::new();
        for id in namespace_list(controller, ACTIVE_NAMESPACES)? {
            namespaces.insert(id, Format::of(&controller.identify(NAMESPACE, id)?));
        }
        Ok(Self {
            facts: DriveFacts { pci_address, model: text(&page[24..64]), firmware: text(&page[64..72]) },
            largest_transfer: limit.min(Layout::LARGEST_TRANSFER),
            most_queues: controller.most_queues(),
            deepest: controller.deepest().min(Layout::DEEPEST),
            manages_namespaces: page[256] & 1 << 3 != 0,
            namespaces,
        })
    }

    /// The format of namespace `id`, if this driver can use it.
    pub(crate) fn usable(&self, id: u32) -> io::Result<Format> {
        let Some(&format) = self.namespaces.get(&id).filter(|format| format.blocks != 0) else {
            refuse!(NotFound, "it has no namespace {id}; it has {}", listed(self.namespaces.keys()));
        };
        if format.metadata_bytes != 0 {
            let bytes = format.metadata_bytes;
            refuse!(
                Unsupported,
                "namespace {id} has {bytes} bytes of metadata a block: format it without (`nvme format`)"
            );
        }
        if !(9..=self.largest_transfer.ilog2()).contains(&format.block_shift.into()) {
            refuse!(Unsupported, "namespace {id} has blocks of 2^{} bytes", format.block_shift);
        }
        Ok(format)
    }

    /// Fails if whoever has this controller's admin queue could attach a further namespace to it.
    pub(crate) fn require_nothing_to_claim(&self, controller: &mut Controller) -> io::Result<()> {
        if !self.manages_namespaces {
            return Ok(());
        }
        for id in namespace_list(controller, ALLOCATED_NAMESPACES)? {
            if self.namespaces.contains_key(&id) {
                continue;
            }
            if field(&controller.identify(ATTACHED_CONTROLLERS, id)?, 0) == [0, 0] {
                refuse!(
                    PermissionDenied,
                    "namespace {id} is attached nowhere, so this function could claim it: attach or delete it"
                );
            }
            if controller.identify(ALLOCATED_NAMESPACE, id)?[30] & 1 == 1 {
                refuse!(
                    PermissionDenied,
                    "namespace {id} can be shared, so this function could claim it: make it private"
                );
            }
        }
        Ok(())
    }
}
