//! The calls of a [`KvStore`].

use std::path::Path;
use std::sync::{Arc, Weak};
use std::time::Duration;

use gpusluice_device::Device;

use super::call::Work;
use super::open::OpenStore;
use super::{Blocks, KvJob, KvOptions, Number, Pager, Stats, digest, digests};
use crate::memory::checksum::CHECKSUM;
use crate::{Error, Receipt, Result, Stream, VolumeOptions};

/// Blocks of one length under keys that name their contents, in a folder. Any thread may call it, for any device,
/// and any processes of one machine may share it.
///
/// When it is full, a put evicts the blocks that were used longest ago. Whenever its process is killed, each block is
/// afterwards whole or absent. Dropping it does not make its blocks durable. That waits for its stream-ordered jobs, and a
/// background job keeps it open until the job has ended.
#[derive(Debug)]
pub struct KvStore(Arc<OpenStore>);

/// Blocks that are not evicted until this is dropped, its store is closed, or its process ends.
#[derive(Debug)]
pub struct Hold {
    store: Weak<OpenStore>,
    numbers: Vec<Option<Number>>,
}

impl Hold {
    /// Whether each key was there.
    pub fn found(&self) -> Vec<bool> {
        self.numbers.iter().map(Option::is_some).collect()
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.store.upgrade().inspect(|store| store.release(self.numbers.iter().flatten().copied()));
    }
}

impl KvOptions {
    /// Opens the store in `folder`, and makes either if need be. Others on this machine may have it open too.
    pub fn open(&self, folder: impl AsRef<Path>) -> Result<KvStore> {
        self.open_across(&[folder])
    }

    /// The same for a store whose blocks are dealt among several folders, one on each drive. It is always opened with the
    /// same folders, in the same order.
    pub fn open_across(&self, folders: &[impl AsRef<Path>]) -> Result<KvStore> {
        let folders: Vec<_> = folders.iter().map(AsRef::as_ref).collect();
        let first = folders.first().ok_or_else(|| Error::invalid("a store needs a folder"))?;
        let store = OpenStore::open(&folders, self).map_err(|error| error.on(first))?;
        // Loading waits for running kernels, which a stream-ordered call should not. A failure shows at the launch.
        Device::in_use().for_each(|device| _ = device.preload(&CHECKSUM));
        Ok(KvStore(store.into()))
    }
}

impl KvStore {
    /// Opens a store that exists. [`KvOptions`] makes new ones.
    pub fn open(folder: impl AsRef<Path>) -> Result<Self> {
        KvOptions::new().open(folder)
    }

    /// Stores a block for each key that it lacks, and says of each key whether it now has it. Only a call with more
    /// keys than it has room for, beside pinned blocks, leaves some out: the last ones.
    pub fn put(&self, keys: &[impl AsRef<[u8]>], blocks: Blocks) -> Result<Vec<bool>> {
        self.0.run(Work::Put, &digests(keys), blocks).map_err(|error| error.on(self.path()))
    }

    /// Reads the block of each key that it has, and says of each key whether its block arrived and is right.
    /// The memory of an absent key is left alone. A damaged block counts as absent, but its memory has been written.
    pub fn get(&self, keys: &[impl AsRef<[u8]>], out: Blocks) -> Result<Vec<bool>> {
        self.0.run(Work::Get, &digests(keys), out).map_err(|error| error.on(self.path()))
    }

    /// [`KvStore::put`] in the background, after the work that is now on the blocks' streams. The keys count as present
    /// at once, and a get of them comes after it. It waits only if earlier jobs hold the room that it needs.
    pub fn put_in_background(&self, keys: &[impl AsRef<[u8]>], blocks: Blocks<'static>) -> Result<KvJob> {
        self.0.start_in_background(Work::Put, &digests(keys), blocks).map_err(|error| error.on(self.path()))
    }

    /// [`KvStore::get`] in the background, of the keys that it has now. Wait for the job before using `out`.
    pub fn get_in_background(&self, keys: &[impl AsRef<[u8]>], out: Blocks<'static>) -> Result<KvJob> {
        self.0.start_in_background(Work::Get, &digests(keys), out).map_err(|error| error.on(self.path()))
    }

    /// [`KvStore::put`], after the work that is on `stream` and before any that follows. The keys count as present
    /// at once, and a get of them comes after it. It waits only if earlier jobs hold the room that it needs.
    pub fn put_async(&self, keys: &[impl AsRef<[u8]>], blocks: Blocks<'static>, stream: &Stream) -> Result<KvJob> {
        self.0.queue(Work::Put, &digests(keys), blocks, stream).map_err(|error| error.on(self.path()))
    }

    /// [`KvStore::get`] in stream order, of the keys that it has now.
    pub fn get_async(&self, keys: &[impl AsRef<[u8]>], out: Blocks<'static>, stream: &Stream) -> Result<KvJob> {
        self.0.queue(Work::Get, &digests(keys), out, stream).map_err(|error| error.on(self.path()))
    }

    /// How many of the leading keys it has. That counts as a use of them.
    pub fn longest_prefix(&self, keys: &[impl AsRef<[u8]>]) -> Result<usize> {
        let (keys, mut state) = (digests(keys), self.0.open_state()?);
        let numbers: Vec<_> = state.directory.find_all(&keys).map_while(|number| number).collect();
        state.count_lookup(keys.len(), &numbers);
        Ok(numbers.len())
    }

    /// Keeps the blocks of the keys that it has from being evicted, by any process. That counts as a use of them.
    pub fn hold(&self, keys: &[impl AsRef<[u8]>]) -> Result<Hold> {
        let (keys, mut state) = (digests(keys), self.0.open_state()?);
        let numbers: Vec<_> = state.directory.find_all(&keys).collect();
        let found: Vec<_> = numbers.iter().flatten().copied().collect();
        found.iter().for_each(|&number| state.directory.hold(number));
        state.count_lookup(keys.len(), &found);
        Ok(Hold { store: Arc::downgrade(&self.0), numbers })
    }

    /// Whether it has the key. That is not a use.
    pub fn contains(&self, key: impl AsRef<[u8]>) -> Result<bool> {
        Ok(self.0.open_state()?.directory.find(&digest(key.as_ref())).is_some())
    }

    /// Forgets the keys that it has. Their bytes stay in the file until other blocks take their place.
    pub fn remove(&self, keys: &[impl AsRef<[u8]>]) -> Result<()> {
        let (keys, mut state) = (digests(keys), self.0.open_state()?);
        // Two processes may each have stored a key at the same moment.
        while let numbers = Vec::from_iter(state.directory.find_all(&keys).flatten())
            && !numbers.is_empty()
        {
            self.0.forget(&mut state, numbers.into_iter())?;
        }
        Ok(())
    }

    /// Lets kernels read blocks that the host has pinned. The mode, route, policy and pinned budget are the store's.
    pub fn pager(&self, options: VolumeOptions) -> Result<Pager> {
        Pager::open(self.0.clone(), options)
    }

    /// Waits for its jobs, makes every block durable, and reports the first failure that nobody has seen. It fails
    /// with [`ErrorKind::Changed`](crate::ErrorKind::Changed) if the store's files have been removed.
    pub fn flush(&self) -> Result<()> {
        drop(self.0.open_state()?);
        self.0.end_all()?;
        self.make_durable()
    }

    fn make_durable(&self) -> Result<()> {
        let durable = self.0.write_last_uses().and(self.0.disk.sync());
        self.0.unseen_failure().and(durable)
    }

    /// Closes its pagers, flushes, and releases its holds. Closing again does nothing.
    pub fn close(&self) -> Result<()> {
        if self.0.require_own().is_err() {
            return Ok(());
        }
        // An interrupt here leaves it open.
        self.0.end_all()?;
        if std::mem::replace(&mut self.0.state().is_closed, true) {
            return Ok(());
        }
        self.0.end_each_within(Duration::MAX);
        let volumes = std::mem::take(&mut self.0.state().volumes);
        let mut results = vec![self.make_durable()];
        results.extend(volumes.iter().filter_map(Weak::upgrade).map(|volume| volume.close()));
        self.0.checksummer.release();
        results.extend(self.0.readers.iter().chain(&self.0.writers).map(crate::File::close));
        self.0.leave();
        results.into_iter().collect()
    }

    /// Whether it has been closed, or belongs to the process from which this one was forked.
    pub fn is_closed(&self) -> bool {
        self.0.require_own().is_err() || self.0.state().is_closed
    }

    /// Accounts for every put and get that has ended. It also works after `close`.
    pub fn receipt(&self) -> Result<Receipt> {
        self.0.require_own()?;
        self.0.end_finished();
        Ok(self.0.recorder.total())
    }

    /// Its counts. They can also be had after `close`.
    pub fn stats(&self) -> Result<Stats> {
        self.0.require_own()?;
        self.0.end_finished();
        Ok(self.0.state().current_stats())
    }

    /// The length of every block.
    pub fn block_bytes(&self) -> u64 {
        self.0.block_bytes()
    }

    /// Its first folder.
    pub fn path(&self) -> &Path {
        &self.0.folder
    }
}
