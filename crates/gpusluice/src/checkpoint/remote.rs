//! Finding a checkpoint at a URL, and saving one to a bucket.
//!
//! An object appears whole, and a folder's objects do not. So shards that would replace others go to a folder of their
//! own first, and the index is what changes the checkpoint.

use std::path::Path;

use gpusluice_io::remote::{Entry, Traffic, Upload};

use super::index::Index;
use super::naming::{self, EXTENSION, Found, INDEX, Names, USUAL};
use super::remote_lock::RemoteLock;
use super::save::Shards;
use super::{Metadata, TensorData, shard};
use crate::format::Contents;
use crate::provenance::{Control, Leg, Operation, RemoteCounts};
use crate::record::{Recorder, Recording, Stopwatch, Totals, provenance_without_file};
use crate::{Buffer, Device, Error, ErrorKind, Location, Receipt, Result, Route, RouteRequest, Settings, Url};

const COPIES_AT_ONCE: usize = 16;

/// Each file, and the tensors that an index puts in it.
pub(super) type Files = Vec<(Location, Option<Vec<String>>)>;

/// The files of a checkpoint, and what shows whether a save has replaced it since.
pub(super) struct Listing {
    pub(super) files: Files,
    index: Option<(Url, Contents)>,
}

impl Listing {
    /// As for a path: a file, an index, or a folder that has either.
    pub(super) fn at(url: &Url, settings: &Settings) -> Result<Self> {
        if naming::ends_with(url.path().as_ref(), ".json") {
            return Self::of_index(url, settings);
        }
        let single = |url: &Url| {
            let file = url.open(settings).map(|(source, _)| vec![(Location::Source(url.name().into(), source), None)]);
            or_if_absent(file.map(|files| Self { files, index: None }), || Self::of_index(&index_of(url), settings))
        };
        if naming::ends_with(url.path().as_ref(), EXTENSION) {
            return single(url);
        }
        let other = || {
            if url.path().ends_with('/') {
                Self::search(url, settings)
            } else {
                or_if_absent(single(url), || Self::search(url, settings))
            }
        };
        or_if_absent(single(&url.join(USUAL)), other)
    }

    fn of_index(url: &Url, settings: &Settings) -> Result<Self> {
        let (source, opened) = url.open(settings)?;
        let (index, folder) = (Index::read(&*source).map_err(|error| error.on(url.name()))?, opened.parent());
        let files =
            index.0.into_iter().map(|(file, names)| (Location::Url(folder.join(&file.to_string_lossy())), Some(names)));
        Ok(Self { files: files.collect(), index: Some((opened, Contents::of(&*source)?)) })
    }

    fn search(folder: &Url, settings: &Settings) -> Result<Self> {
        let entries = if folder.is_in_bucket() { folder.list(settings)? } else { Vec::new() };
        let inside = |name: &Path| folder.join(&name.to_string_lossy());
        match naming::choose(entries.into_iter().map(|entry| entry.name.into()).collect())
            .map_err(|error| error.on(folder.name()))?
        {
            Found::Index(name) => Self::of_index(&inside(&name), settings),
            Found::Files(names) => {
                Ok(Self { files: names.iter().map(|name| (Location::Url(inside(name)), None)).collect(), index: None })
            }
        }
    }

    /// Ask it once the files are open. A save replaces the index before it touches any shard.
    pub(super) fn is_current(&self, settings: &Settings) -> Result<bool> {
        let Some((url, contents)) = &self.index else { return Ok(true) };
        or_if_absent(url.open(settings).and_then(|(source, _)| Ok(Contents::of(&*source)? == *contents)), || Ok(false))
    }
}

/// A bucket refuses access to an absent object unless it may be listed. If both fail so, the first's error counts.
fn or_if_absent<T>(first: Result<T>, second: impl FnOnce() -> Result<T>) -> Result<T> {
    let may_be_absent = |error: &Error| {
        error.is_not_found()
            || matches!(error.kind(), ErrorKind::Io { source, .. } if source.kind() == std::io::ErrorKind::PermissionDenied)
    };
    match first {
        Err(error) if may_be_absent(&error) => {
            second().map_err(|other| if may_be_absent(&other) { error } else { other })
        }
        result => result,
    }
}

fn index_of(single: &Url) -> Url {
    single.with_path(|path| format!("{path}{INDEX}"))
}

/// Where one checkpoint is saved.
#[derive(Debug)]
pub(super) struct Destination {
    folder: Url,
    /// Within that folder.
    pub(super) names: Names,
}

impl Destination {
    /// A bucket has no folders, so a URL is taken for one unless it is named as a checkpoint's file is.
    pub(super) fn of(url: &Url) -> Result<Self> {
        if !url.is_in_bucket() {
            return Err(Error::invalid("it is a URL, and only s3://, gs:// and az:// can be saved to").on(url.name()));
        }
        let single = url.path().strip_suffix(INDEX).unwrap_or(url.path());
        let (folder, name) = match single.rsplit_once('/').filter(|_| naming::ends_with(single.as_ref(), EXTENSION)) {
            Some((_, name)) => (url.parent(), name),
            None => (url.clone(), USUAL),
        };
        Ok(Self { folder, names: Names { single: name.into(), is_folder: false } })
    }

    fn inside(&self, name: &Path) -> Url {
        self.folder.join(&name.to_string_lossy())
    }

    pub(super) fn single(&self) -> Url {
        self.inside(&self.names.single)
    }

    pub(super) fn save(
        &self,
        shards: Option<&Shards>,
        tensors: Vec<TensorData>,
        metadata: Option<&Metadata>,
        settings: &Settings,
    ) -> Result<Receipt> {
        let (single, index) = (self.single(), index_of(&self.single()));
        let is_of_shards = |entry: &Entry| {
            let name = Path::new(&entry.name);
            name == self.names.index() || self.names.is_shard(name) || self.names.is_hidden_folder(name)
        };
        // One object replaces another whole, so that takes no lock.
        if shards.is_none() && !self.folder.list(settings)?.iter().any(is_of_shards) {
            return save_object(&single, shard::laid_out(tensors, metadata)?.parts(), settings);
        }
        let (lock, entries) = RemoteLock::acquire(&self.folder, self.names.lock(), settings)?;
        let has = |name: &Path| entries.iter().any(|entry| Path::new(&entry.name) == name);
        let Some(shards) = shards else {
            let receipt = save_object(&single, shard::laid_out(tensors, metadata)?.parts(), settings)?;
            lock.require_held()?;
            has(&self.names.index()).then(|| index.remove(settings)).transpose()?;
            return self.remove_older(&entries, &[], settings).map(|()| receipt);
        };
        let is_replacing =
            has(&self.names.index()) || entries.iter().any(|entry| self.names.is_shard(entry.name.as_ref()));
        let (hidden, mut written) = (if is_replacing { &*shards.hidden } else { Path::new("") }, Vec::new());
        let upload_all = |recording: &mut Recording| {
            shards.deal(tensors).try_for_each(|(name, own)| {
                let url = self.inside(&hidden.join(name));
                let upload = send(&url, shard::laid_out(own, metadata)?.parts(), settings, recording)?;
                // Under its usual name it could replace the shard of a save that has taken the lock over.
                (!is_replacing).then(|| lock.require_held()).transpose()?;
                written.push(url.clone());
                commit(upload, &url).map(|traffic| recording.add_traffic(traffic))
            })
        };
        let receipt = Recorder::new(settings).measure(Operation::Write, upload_all);
        let remove_written = || {
            if is_replacing || lock.require_held().is_ok() {
                written.iter().for_each(|url| _ = url.remove(settings));
            }
        };
        let receipt = receipt.and_then(|receipt| lock.require_held().map(|()| receipt));
        let receipt = receipt.inspect_err(|_| crate::interrupt::shielded(remove_written))?;
        index.write(shards.remote_index(hidden)?.as_bytes(), true, settings)?;
        // It would hide the index.
        has(&self.names.single).then(|| single.remove(settings)).transpose()?;
        let usual: Vec<_> = shards.index.0.keys().map(|name| &**name).collect();
        // S3 copies no object of over 5 GB. The shards then stay where the index says that they are.
        let moves: Vec<_> = written.iter().zip(&usual).filter(|_| is_replacing).collect();
        let copy = |(from, name): &(&Url, &&Path)| from.copy_to(&self.inside(name), settings);
        let copied = crate::bulk::map_side_by_side(&moves, COPIES_AT_ONCE, copy);
        lock.require_held()?;
        if copied.is_err() {
            return self
                .remove_older(&entries, &[], settings)
                .and_then(|()| self.remove_all(&usual, settings))
                .map(|()| receipt);
        }
        if !moves.is_empty() {
            index.write(shards.remote_index(Path::new(""))?.as_bytes(), true, settings)?;
            written.iter().try_for_each(|url| url.remove(settings))?;
        }
        self.remove_older(&entries, &usual, settings).map(|()| receipt)
    }

    fn remove_all(&self, names: &[&Path], settings: &Settings) -> Result<()> {
        names.iter().try_for_each(|name| self.inside(name).remove(settings))
    }

    /// Removes the shards and the hidden folders that there were before this save, but for `kept`.
    fn remove_older(&self, entries: &[Entry], kept: &[&Path], settings: &Settings) -> Result<()> {
        for name in entries.iter().map(|entry| Path::new(&entry.name)).filter(|name| !kept.contains(name)) {
            if self.names.is_shard(name) {
                self.inside(name).remove(settings)?;
            } else if self.names.is_hidden_folder(name) {
                let folder = self.inside(name);
                folder.list(settings)?.iter().try_for_each(|entry| folder.join(&entry.name).remove(settings))?;
            }
        }
        Ok(())
    }
}

/// Writes an object of these buffers, each at its offset and in order, with zeros between them. One that the policy
/// excludes replaces nothing.
pub(super) fn save_object(url: &Url, parts: Vec<(u64, Buffer)>, settings: &Settings) -> Result<Receipt> {
    let recorder = Recorder::new(settings);
    let mut recording = recorder.begin(Operation::Write);
    let upload = send(url, parts, settings, &mut recording)?;
    // This marks the CPU time as unknown. The requests are known only after the commit, which the policy comes before.
    recording.add_traffic(Traffic::default());
    let (mut receipt, watch) =
        (recorder.end(Ok(recording.finish()), None).map_err(|error| error.on(url.name()))?, Stopwatch::start());
    let Traffic { requests, retries, .. } = commit(upload, url)?;
    watch.elapsed().add_to(&mut receipt);
    receipt.remote = Some(RemoteCounts { requests, retries });
    Totals::of_process().add_requests(&receipt);
    Ok(receipt)
}

fn commit(upload: Box<dyn Upload>, url: &Url) -> Result<Traffic> {
    upload.commit(true).map_err(|error| Error::io("write it", error).on(url.name()))
}

fn send(
    url: &Url,
    parts: Vec<(u64, Buffer)>,
    settings: &Settings,
    recording: &mut Recording,
) -> Result<Box<dyn Upload>> {
    if settings.route != RouteRequest::Auto {
        return Err(Error::invalid("a URL is written only by the route `auto`").on(url.name()));
    }
    let device = parts.iter().map(|(_, buffer)| buffer.place().device()).find(|&device| device != Device::Cpu);
    recording.add_place(&provenance_without_file(device.unwrap_or(Device::Cpu)));
    let (len, failed) = (parts.last().map_or(0, |(offset, last)| offset + last.len() as u64), |error| {
        Error::io("write it", error).on(url.name())
    });
    let (mut upload, mut end) = (url.upload(len, settings)?, 0);
    for (offset, buffer) in &parts {
        let gap = offset.checked_sub(end).ok_or_else(|| Error::invalid("the parts of a file overlap"))?;
        upload.append(&vec![0; gap as usize]).map_err(failed)?;
        shard::in_host_pieces(buffer, |bytes| upload.append(bytes).map_err(failed))?;
        end = offset + buffer.len() as u64;
    }
    recording.receipt.add_leg(Leg::counted(Route::Remote, Control::Host, len, parts.len() as u64));
    recording.fetched += len;
    Ok(upload)
}
