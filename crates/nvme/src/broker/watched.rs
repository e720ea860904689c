//! Other programs' changes to the files of grants. What clients write through the broker is no such change.

use std::collections::HashMap;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use gpusluice_fork::Mutex;
use gpusluice_io::local::{Inode, LocalFile};
use gpusluice_io::{Watch, Writer};

use crate::explain::refuse;

/// Grants that share a file share its watch.
#[derive(Debug, Default)]
pub(super) struct WatchedFiles(HashMap<Inode, Arc<Watched>>);

impl WatchedFiles {
    pub(super) fn watch(&mut self, path: &Path, file: &Arc<LocalFile>) -> io::Result<Arc<Watched>> {
        if let Some(known) = self.0.get(&file.inode()) {
            return Ok(known.clone());
        }
        let watch = Arc::new(Watch::new(file.clone(), path, Writer::Server)?);
        let watched = Arc::new(Watched { path: path.into(), file: file.clone(), latest: Mutex::new((watch, 0)) });
        self.0.insert(file.inode(), watched.clone());
        Ok(watched)
    }
}

/// One client's watches. Dropping them examines the files, so drop them after the client's descriptors: Linux reports the
/// closing of one that could write, and a later chmod would then pass for a write.
#[derive(Debug, Default)]
pub(super) struct Watches(pub(super) Vec<Arc<Watch>>);

impl Watches {
    pub(super) fn has_changed(&self) -> bool {
        self.0.iter().any(|watch| !matches!(watch.change(), Ok(None)))
    }

    /// As of the last examination.
    pub(super) fn is_deleted(&self) -> bool {
        self.0.iter().any(|watch| watch.is_deleted())
    }
}

impl Drop for Watches {
    fn drop(&mut self) {
        self.0.iter().for_each(|watch| _ = watch.change());
    }
}

#[derive(Debug)]
pub(super) struct Watched {
    path: PathBuf,
    file: Arc<LocalFile>,
    /// The watch for new clients, and how many changes came before it. Earlier clients keep the watch that saw theirs.
    latest: Mutex<(Arc<Watch>, u64)>,
}

impl Watched {
    /// A watch for a new client, and how many changes there have been.
    pub(super) fn accept(&self) -> io::Result<(Arc<Watch>, u64)> {
        let mut latest = self.latest.lock();
        if latest.0.change()?.is_some() {
            // A new watch would take it for a file that never had a name.
            if self.file.file().metadata()?.nlink() == 0 {
                refuse!(StaleNetworkFileHandle, "its file has been deleted or replaced; restart the broker");
            }
            *latest = (Arc::new(Watch::new(self.file.clone(), &self.path, Writer::Server)?), latest.1 + 1);
        }
        let (watch, changes) = latest.clone();
        drop(latest);
        watch.arm(|| io::Result::Ok(()))?;
        Ok((watch, changes))
    }
}
