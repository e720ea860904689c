//! Makes the saves of one checkpoint in a bucket take turns.
//!
//! A save writes a lock object of its own and then lists the folder. Listings show every write that has ended, so of two
//! saves at least one sees the other, and steps back. The holder renews its object, and all times are the server's.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use gpusluice_fork::Mutex;
use gpusluice_io::remote::Entry;

use crate::save::random_tag;
use crate::{Error, Result, Settings, Url, interrupt};

const HEARTBEAT: Duration = Duration::from_secs(10);
/// A lock that has not been renewed for this long is a killed save's.
const LEASE: Duration = Duration::from_secs(60);
/// The range of the pause between two attempts, in milliseconds.
const PAUSE: std::ops::Range<u64> = 100..2000;

pub(super) struct RemoteLock {
    object: Arc<LockObject>,
    /// Dropping it ends the thread that renews the object.
    _heartbeat: Sender<()>,
}

struct LockObject {
    folder: Url,
    name: String,
    settings: Settings,
    /// Held during a renewal, which must not come after the removal.
    is_released: Mutex<bool>,
}

impl RemoteLock {
    /// Waits for its turn, and gives the lock with the folder's entries at that moment. Lock objects are named `stem-TAG`.
    pub(super) fn acquire(folder: &Url, stem: PathBuf, settings: &Settings) -> Result<(Self, Vec<Entry>)> {
        let prefix = format!("{}-", stem.file_name().unwrap_or_default().display());
        let name = format!("{prefix}{}", random_tag());
        loop {
            let lock = Self::start(folder, name.clone(), settings)?;
            let entries = lock.object.list()?;
            let now = entries.iter().find(|entry| entry.name == lock.object.name).and_then(|entry| entry.written);
            let others = entries.iter().filter(|it| it.name.starts_with(&prefix) && it.name != lock.object.name);
            let has_lapsed = |other: &Entry| other.written.zip(now).is_some_and(|(then, now)| then + LEASE < now);
            if others.clone().all(has_lapsed) {
                others.into_iter().try_for_each(|other| folder.join(&other.name).remove(settings))?;
                return Ok((lock, entries));
            }
            // Saves that cannot remove their locks would wait for one another for ever.
            lock.object.release()?;
            let chance = u64::from_str_radix(&random_tag(), 16).unwrap_or(0);
            let until = Instant::now() + Duration::from_millis(PAUSE.start + chance % (PAUSE.end - PAUSE.start));
            interrupt::wait(|time| {
                std::thread::sleep(time);
                (Instant::now() > until).then_some(())
            })?;
        }
    }

    fn start(folder: &Url, name: String, settings: &Settings) -> Result<Self> {
        let (folder, settings, (stop, stopped)) = (folder.clone(), settings.clone(), mpsc::channel());
        let object = Arc::new(LockObject { folder, name, settings, is_released: Mutex::new(false) });
        let lock = Self { object: object.clone(), _heartbeat: stop };
        object.write()?;
        let renew = move || {
            while stopped.recv_timeout(HEARTBEAT) == Err(RecvTimeoutError::Timeout) {
                _ = object.renew();
            }
        };
        gpusluice_device::spawn_work(renew).map_err(|error| Error::io("start a thread", error))?;
        Ok(lock)
    }

    /// Fails if another save has taken this one for killed, or someone has removed the lock.
    pub(super) fn require_held(&self) -> Result<()> {
        self.object.list().map(drop)
    }
}

impl LockObject {
    fn write(&self) -> Result<()> {
        self.folder.join(&self.name).write(&[], true, &self.settings)
    }

    fn renew(&self) -> Result<()> {
        let is_released = self.is_released.lock();
        // The listing fails if another save has removed the lock, which must then not be written again.
        if *is_released { Ok(()) } else { self.list().and_then(|_| self.write()) }
    }

    fn release(&self) -> Result<()> {
        *self.is_released.lock() = true;
        self.folder.join(&self.name).remove(&self.settings)
    }

    /// The folder's entries, if this is among them.
    fn list(&self) -> Result<Vec<Entry>> {
        let entries = self.folder.list(&self.settings)?;
        let lost = || Error::io("replace the checkpoint, since this save has lost its lock", rustix::io::Errno::BUSY);
        entries.iter().any(|it| it.name == self.name).then_some(entries).ok_or_else(|| lost().on(self.folder.name()))
    }
}

impl Drop for RemoteLock {
    /// An object that stays makes the next save wait for the lease, so its removal is tried twice.
    fn drop(&mut self) {
        _ = interrupt::shielded(|| self.object.release().or_else(|_| self.object.release()));
    }
}
