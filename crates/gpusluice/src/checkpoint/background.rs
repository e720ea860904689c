//! Saves that go on while the program does.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::time::Duration;

use gpusluice_fork::{Mutex, PerProcess};

use super::naming::Names;
use super::remote::Destination;
use super::{SaveOptions, TensorData};
use crate::memory::Snapshot;
use crate::pending::{Pending, Promise};
use crate::{Error, Location, Receipt, Result};

/// Saves that may still be running, by their paths.
static RUNNING: PerProcess<Mutex<Vec<(PathBuf, Saving)>>> = PerProcess::new();

/// A save in the background. It runs to its end whether or not this is kept, unless the process ends first: see
/// [`finish_jobs`](crate::finish_jobs). A failure that nobody waits for is printed, and fails the exit status.
#[derive(Clone, Debug)]
pub struct Saving(Pending<Receipt>);

impl SaveOptions {
    /// Copies `tensors` to host memory, and returns while a thread saves the copy. They may then be changed at once.
    /// An earlier save of the same path is waited for first. The memory is kept for the next save: see
    /// [`release_snapshots`](super::release_snapshots). Where there is too little, the save has ended when this returns.
    pub fn save_in_background(&self, tensors: Vec<TensorData>, path: impl AsRef<Path>) -> Result<Saving> {
        let draft = self.begin(&tensors, path.as_ref())?;
        let buffers: Vec<_> = tensors.iter().map(|tensor| &tensor.buffer).collect();
        let Some(snapshot) = Snapshot::take(&buffers).map_err(|error| error.on(&draft.names.single))? else {
            let promise = Promise::new("a save in the background");
            promise.fulfil(Ok(draft.finish(tensors)?));
            return Ok(Saving(Pending::new(promise)));
        };
        let copy = |(TensorData { name, element, shape, .. }, buffer)| TensorData { name, element, shape, buffer };
        let copies = tensors.into_iter().zip(snapshot.buffers()).map(copy).collect();
        drop(snapshot);
        let (promise, path) = (Promise::new("a save in the background"), draft.names.single.clone());
        let (saving, name) = (Saving(Pending::new(promise.clone())), path.clone());
        let work = move || {
            let fault = |_| Err(Error::io("save it", std::io::Error::other("a fault in gpusluice")).on(&name));
            promise.fulfil(catch_unwind(AssertUnwindSafe(|| draft.finish(copies))).unwrap_or_else(fault));
        };
        gpusluice_device::spawn_work(work).map_err(|error| Error::io("start a thread", error))?;
        let mut running = RUNNING.get().lock();
        running.retain(|(_, earlier)| !earlier.done());
        running.push((path, saving.clone()));
        Ok(saving)
    }
}

impl Saving {
    /// Whether it has ended, well or not.
    pub fn done(&self) -> bool {
        self.0.done()
    }

    /// Waits until the checkpoint is durable. It may be asked again.
    pub fn wait(&self) -> Result<Receipt> {
        self.0.wait()
    }

    /// Like [`Saving::wait`], or none if it has not ended within `time`.
    pub fn wait_for(&self, time: Duration) -> Option<Result<Receipt>> {
        self.0.wait_for(time)
    }
}

/// Keeps an older save from ending after a newer one.
pub(super) fn wait_for_earlier(path: &Path) -> Result<()> {
    let running = RUNNING.get().lock().clone();
    running
        .iter()
        .filter(|(other, _)| other == path || crate::Save::would_overwrite(other, path))
        .try_for_each(|(_, saving)| saving.0.wait_for_end())
}

/// Lets a load see what this process has already begun to save or write there.
pub(super) fn wait_for_own_writes(locations: &[Location]) -> Result<()> {
    crate::bulk::wait_for_writes(locations)?;
    if RUNNING.get().lock().iter().all(|(_, saving)| saving.done()) {
        return Ok(());
    }
    locations.iter().try_for_each(|location| match location {
        Location::Url(url) => Destination::of(url).map_or(Ok(()), |to| wait_for_earlier(to.single().name())),
        // A name that is not there yet may be a file or a folder.
        _ => [false, true]
            .into_iter()
            .try_for_each(|is_sharded| wait_for_earlier(&Names::of(location.name(), is_sharded).single)),
    })
}
