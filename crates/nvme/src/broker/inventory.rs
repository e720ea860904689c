//! The drives and files that a broker has taken, and the grants that are made of them.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::sync::Arc;
use std::sync::LazyLock;

use gpusluice_fork::Mutex;

use super::exclusive::{Exclusive, Loanable};
use super::relayed::Relayed;
use super::watched::WatchedFiles;
use super::{Description, Grant, Limits, Log, Mode, Settings, Storage};
use crate::driver::Drive;
use crate::explain::{Explain, refuse};
use crate::vfio::{Binding, Candidate};
use crate::{Layout, PciAddress};

#[derive(Debug)]
pub(super) enum Backing {
    Relayed(Relayed),
    Exclusive(Exclusive),
}

#[derive(Debug)]
pub(super) struct Offer {
    pub(super) grant: Grant,
    pub(super) backing: Backing,
}

impl Offer {
    pub(super) fn describe(&self, limits: &Limits, namespace: Option<u32>) -> io::Result<Description> {
        match &self.backing {
            Backing::Relayed(_) if namespace.is_some() => {
                refuse!(InvalidInput, "only an exclusive grant has namespaces to choose from")
            }
            Backing::Relayed(relayed) => relayed.describe(&self.grant, limits),
            Backing::Exclusive(exclusive) => exclusive.describe(&self.grant, limits, namespace),
        }
    }
}

impl Description {
    /// Without members yet, and with no limit but the broker's own.
    pub(super) fn of(grant: &Grant, limits: &Limits, block_sizes: impl IntoIterator<Item = u32>) -> io::Result<Self> {
        let mut sizes = block_sizes.into_iter();
        let block_bytes = sizes.next().unwrap_or(512);
        if let Some(other) = sizes.find(|size| *size != block_bytes) {
            refuse!(
                InvalidInput,
                "drives with blocks of {block_bytes} and of {other} bytes cannot be striped together"
            );
        }
        static RUN: LazyLock<u64> = LazyLock::new(|| RandomState::new().hash_one(()));
        Ok(Self {
            broker: *RUN,
            mode: grant.mode,
            writable: grant.writable,
            peer: grant.peer,
            members: Vec::new(),
            block_bytes,
            stripe: grant.stripe,
            direct: false,
            inodes: Vec::new(),
            largest_transfer: Layout::LARGEST_TRANSFER,
            most_queues: limits.queues,
            deepest: Layout::DEEPEST,
            most_memory: limits.memory,
        })
    }
}

/// In the order in which they must be dropped: a drive is closed before it goes back to the kernel.
#[derive(Debug, Default)]
pub(super) struct Inventory {
    pub(super) offers: Vec<Offer>,
    pub(super) shared: BTreeMap<PciAddress, Arc<Drive>>,
    files: WatchedFiles,
    loanable: BTreeMap<PciAddress, Arc<Loanable>>,
    bindings: BTreeMap<PciAddress, Arc<Mutex<Binding>>>,
}

impl Inventory {
    /// Takes all of the drives or none.
    pub(super) fn take(settings: &Settings, log: &Log) -> io::Result<Self> {
        let modes: BTreeMap<_, _> =
            settings.grants.iter().flat_map(|grant| grant.drives().iter().map(|drive| (drive, grant.mode))).collect();
        let examine = |address: &&PciAddress| Candidate::examine(address).about(format_args!("drive {address}"));
        let candidates = modes.keys().map(examine).collect::<io::Result<Vec<_>>>()?;
        let mut inventory = Self::default();
        for ((address, mode), candidate) in modes.into_iter().zip(candidates) {
            inventory.add(candidate, mode, settings, log).about(format_args!("drive {address}"))?;
        }
        for grant in &settings.grants {
            let offer = inventory.backing(grant).map(|backing| Offer { grant: grant.clone(), backing });
            let described = offer.and_then(|offer| Ok((offer.describe(&settings.limits, None)?, offer)));
            let (description, offer) = described.about(format_args!("grant {:?}", grant.name))?;
            log(&format!(
                "nvme://{}: {} bytes in blocks of {}",
                grant.name,
                description.bytes(),
                description.block_bytes
            ));
            inventory.offers.push(offer);
        }
        Ok(inventory)
    }

    fn add(&mut self, candidate: Candidate, mode: Mode, settings: &Settings, log: &Log) -> io::Result<()> {
        let binding = candidate.take()?;
        let (address, binding) = (binding.address().clone(), Arc::new(Mutex::new(binding)));
        self.bindings.insert(address.clone(), binding.clone());
        if mode == Mode::Relay {
            self.shared.insert(address, Arc::new(Drive::open(&binding.lock(), settings.timeout)?));
            return Ok(());
        }
        let drive = Loanable::new(binding, settings.timeout)?;
        if drive.can_reach_out() {
            log(&format!(
                "drive {address}: this virtual function manages namespaces, so only its firmware keeps a client from the others'"
            ));
        }
        self.loanable.insert(address, Arc::new(drive));
        Ok(())
    }

    fn backing(&mut self, grant: &Grant) -> io::Result<Backing> {
        Ok(match &grant.storage {
            Storage::Files(paths, io_mode) => {
                Backing::Relayed(Relayed::files(grant, paths, *io_mode, &mut self.files)?)
            }
            Storage::Drives(drives, namespace) if grant.mode == Mode::Relay => {
                let slice = |address| {
                    Relayed::slice(grant, &self.shared[address], *namespace).about(format_args!("drive {address}"))
                };
                Backing::Relayed(Relayed::Slices(drives.iter().map(slice).collect::<io::Result<_>>()?))
            }
            Storage::Drives(drives, namespace) => {
                let drives = drives.iter().map(|address| self.loanable[address].clone()).collect();
                Backing::Exclusive(Exclusive { drives, namespace: *namespace })
            }
        })
    }

    /// Gives every drive back to the kernel. The error names those that a client still holds.
    pub(super) fn give_back(self) -> io::Result<()> {
        drop((self.offers, self.shared, self.loanable));
        let failure = |(address, binding): (&PciAddress, &Arc<Mutex<Binding>>)| {
            Some(format!("drive {address} was not given back to the kernel: {}", binding.lock().give_back().err()?))
        };
        let failures: Vec<_> = self.bindings.iter().filter_map(failure).collect();
        if !failures.is_empty() {
            refuse!(ResourceBusy, "{}", failures.join("\n"));
        }
        Ok(())
    }
}
