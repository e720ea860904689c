//! Grants in relay mode: a queue server for each client, over slices of drives or over files.

use std::fs::File;
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use gpusluice_io::local::{Claim, IoMode, LocalFile};
use gpusluice_io::{Source, Watch};

use super::claims::Hold;
use super::protocol::{Member, Report};
use super::watched::{Watched, WatchedFiles, Watches};
use super::{Description, Grant, Limits};
use crate::driver::{Drive, Slice, Slices};
use crate::explain::{Explain, listed, refuse};
use crate::mapping::Mapping;
use crate::{Backend, Layout, Server, Sources, Window};

const FILE_BLOCK: u64 = 512;

/// What a grant in relay mode stands for.
#[derive(Debug)]
pub(super) enum Relayed {
    Slices(Vec<Slice>),
    Files(Vec<GrantedFile>, IoMode),
}

#[derive(Debug)]
pub(super) struct GrantedFile {
    path: PathBuf,
    /// Opened once, so that nobody can put another file in its place.
    local: Arc<LocalFile>,
    watched: Arc<Watched>,
}

impl Relayed {
    pub(super) fn slice(grant: &Grant, drive: &Arc<Drive>, namespace: Option<u32>) -> io::Result<Slice> {
        let all = &drive.identity.namespaces;
        let Some(namespace) = namespace.or(all.keys().next().copied().filter(|_| all.len() == 1)) else {
            refuse!(InvalidInput, "say which `namespace` is meant; it has {}", listed(all.keys()));
        };
        let format = drive.identity.usable(namespace)?;
        Ok(Slice {
            drive: drive.clone(),
            namespace,
            blocks: grant.blocks_of(format.blocks)?,
            block_shift: format.block_shift,
        })
    }

    pub(super) fn files(grant: &Grant, paths: &[PathBuf], mode: IoMode, known: &mut WatchedFiles) -> io::Result<Self> {
        let mut open = |path: &PathBuf| {
            // Opening a pipe would wait for its other end.
            let file = File::options().read(true).write(grant.writable).custom_flags(libc::O_NONBLOCK).open(path)?;
            if !file.metadata()?.is_file() {
                refuse!(InvalidInput, "it is not a regular file");
            }
            rustix::fs::fcntl_setfl(&file, rustix::fs::OFlags::empty())?;
            let local = Arc::new(LocalFile::new(file, grant.writable)?);
            Ok(GrantedFile { path: path.clone(), watched: known.watch(path, &local)?, local })
        };
        let files: Vec<_> = paths.iter().map(|path| open(path).about(path.display())).collect::<io::Result<_>>()?;
        let windows = windows(grant, &files)?;
        Sources::new(windows, mode, FILE_BLOCK as u32, grant.writable)
            .about("its files cannot be opened with O_DIRECT")?;
        Ok(Self::Files(files, mode))
    }

    pub(super) fn describe(&self, grant: &Grant, limits: &Limits) -> io::Result<Description> {
        let parts: Vec<_> = match self {
            Self::Slices(slices) => slices
                .iter()
                .map(|slice| (slice.bytes(), 1 << slice.block_shift, Some(slice.drive.identity.facts.clone())))
                .collect(),
            Self::Files(files, _) => windows(grant, files)?
                .iter()
                .map(|window| (window.range.end - window.range.start, FILE_BLOCK as u32, None))
                .collect(),
        };
        let mut description = Description::of(grant, limits, parts.iter().map(|part| part.1))?;
        description.members =
            (1..).zip(parts).map(|(namespace, (bytes, _, drive))| Member { namespace, bytes, drive }).collect();
        if let Self::Files(files, mode) = self {
            description.direct = *mode == IoMode::Direct;
            description.inodes = files.iter().map(|file| numbers_of(&file.local)).collect();
        }
        Ok(description)
    }

    /// Fails if a granted path now leads to another file, which is the one that a client would expect.
    pub(super) fn require_paths(&self) -> io::Result<()> {
        let Self::Files(files, _) = self else { return Ok(()) };
        let is_taken = |GrantedFile { path, local, .. }: &GrantedFile| {
            path.metadata().is_ok_and(|named| (named.dev(), named.ino()) != numbers_of(local))
        };
        if files.iter().any(is_taken) {
            refuse!(StaleNetworkFileHandle, "another file has taken the name of its file; restart the broker");
        }
        Ok(())
    }

    /// What a writer keeps other writers from.
    pub(super) fn holds(&self) -> Vec<Hold> {
        let of_slice = |slice: &Slice| {
            (format!("{}/{}", slice.drive.identity.facts.pci_address, slice.namespace), slice.blocks.clone())
        };
        let of_file = |file: &GrantedFile| {
            let (device, inode) = numbers_of(&file.local);
            (format!("{device}:{inode}"), 0..u64::MAX)
        };
        match self {
            Self::Slices(slices) => slices.iter().map(of_slice).collect(),
            Self::Files(files, _) => files.iter().map(of_file).collect(),
        }
    }

    /// Starts to answer the queues in `memory`.
    pub(super) fn serve(
        &self,
        grant: &Grant,
        writable: bool,
        (layout, memory): (&Layout, Mapping),
        threads: usize,
        on_death: impl Fn() + Send + Sync + 'static,
    ) -> io::Result<Service> {
        let (mut claims, mut watches, mut changes) = (Vec::new(), Watches::default(), 0);
        let (backend, files): (Arc<dyn Backend>, _) = match self {
            Self::Slices(slices) => (Arc::new(Slices::new(slices, writable, &memory, layout.staging())?), None),
            Self::Files(files, mode) => {
                if writable {
                    let claim = |file: &GrantedFile| Claim::new(&(file.local.clone() as Arc<dyn Source>), true).ok();
                    let Some(all) = files.iter().map(claim).collect() else {
                        refuse!(ResourceBusy, "another program is writing its file");
                    };
                    claims = all;
                }
                for file in files {
                    let (watch, own_changes) = file.watched.accept()?;
                    watches.0.push(watch);
                    changes += own_changes;
                }
                let watched = |(window, watch): (_, &Arc<Watch>)| Window { watch: Some(watch.clone()), ..window };
                let windows = windows(grant, files)?.into_iter().zip(&watches.0).map(watched).collect();
                let files = Arc::new(Sources::new(windows, *mode, FILE_BLOCK as u32, writable)?);
                (files.clone(), Some(files))
            }
        };
        let server = Server::start(Arc::new(memory), layout, backend, threads, on_death)?;
        Ok(Service { server, files, watches, changes, _claims: claims })
    }
}

/// The file's device number and inode number.
fn numbers_of(file: &LocalFile) -> (u64, u64) {
    (file.inode().device(), file.inode().number())
}

fn windows(grant: &Grant, files: &[GrantedFile]) -> io::Result<Vec<Window>> {
    let window = |file: &Arc<LocalFile>| {
        let len = file.version()?.len;
        let blocks = grant.blocks_of(len.div_ceil(FILE_BLOCK))?;
        let range = len.min(blocks.start * FILE_BLOCK)..len.min(blocks.end * FILE_BLOCK);
        io::Result::Ok(Window { source: file.clone(), range, watch: None })
    };
    files.iter().map(|file| window(&file.local).about(file.path.display())).collect()
}

/// One client's server. Dropping it waits until its commands have ended.
pub(super) struct Service {
    server: Server,
    files: Option<Arc<Sources>>,
    /// Declared after `server` and `files`, so that it is dropped after their descriptors.
    watches: Watches,
    /// How often other programs had changed its files when it started.
    pub(super) changes: u64,
    _claims: Vec<Claim>,
}

impl Service {
    pub(super) fn report(&self) -> Report {
        Report {
            counts: self.server.counts(),
            fallbacks: self.files.as_ref().map(|files| files.fallbacks()).unwrap_or_default(),
            has_changed: self.watches.has_changed(),
            is_deleted: self.watches.is_deleted(),
        }
    }

    /// The system's reason for the first failure, of which the client has seen only a status.
    pub(super) fn failure(&self) -> Option<String> {
        self.files.as_ref()?.first_failure().map(String::from)
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        while !self.server.stop(Duration::from_secs(60)) {}
    }
}
