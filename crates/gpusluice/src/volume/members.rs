//! The sources of a volume: which bytes of them, who else has them, and whether they have changed.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use gpusluice_io::local::{Claim, LocalFile, check_close, reopen};
use gpusluice_io::remote::Traffic;
use gpusluice_io::{Change, Source, Watch, Writer};
use rustix::fs::{FlockOperation, flock};
use rustix::io::Errno;

use super::grant::Grant;
use super::layout::MOST_LINES;
use super::options::VolumeOptions;
use super::stale::{changed, nameless, replaced};
use crate::{Error, ErrorKind, Location, Mode, Result, interrupt};

/// Opens a source for a volume. If a file has a writer already, a second is refused before it opens the file for
/// writing, because the first would take the closing of that descriptor for the end of a change.
pub(crate) fn open_source(location: &Location, mode: Mode) -> Result<Arc<dyn Source>> {
    let reader = location.open(Mode::Read)?;
    if !mode.is_writable() {
        return Ok(reader);
    }
    if let (Location::Path(path), Some(local)) = (location, reader.local()) {
        if flock(local.file(), FlockOperation::NonBlockingLockShared) == Err(Errno::WOULDBLOCK) {
            return Err(has_other_writer(path));
        }
        let _ = flock(local.file(), FlockOperation::Unlock);
    }
    location.open(mode)
}

fn has_other_writer(path: &Path) -> Error {
    Error::io("open it for writing until its other writer has closed it", Errno::BUSY).on(path)
}

#[derive(Debug)]
pub(super) struct Member {
    pub(super) path: PathBuf,
    pub(super) source: Arc<dyn Source>,
    /// The bytes of `source` that belong to the volume.
    pub(super) range: Range<u64>,
    pub(super) watch: Arc<Watch>,
}

impl Member {
    fn is(&self, other: &Arc<dyn Source>) -> bool {
        let files = self.source.local().zip(other.local());
        files.map_or_else(|| Arc::ptr_eq(&self.source, other), |(own, other)| own.inode() == other.inode())
    }

    fn check(&self) -> Result<()> {
        match self.watch.change().map_err(|error| unexamined(&self.path, error))? {
            None => Ok(()),
            Some(Change::Written) => Err(changed(&self.path)),
            Some(Change::Replaced) => Err(replaced(&self.path)),
        }
    }

    /// The source's length now. A reader of a changed file opens it again, which makes NFS and FUSE drop stale pages.
    fn measure(&mut self, is_writable: bool) -> Result<u64> {
        if let Some(local) = self.source.local().filter(|_| !is_writable && self.check().is_err()) {
            self.source = match reopen(local.file(), false, 0).and_then(|file| LocalFile::new(file, false)) {
                Ok(reopened) => Arc::new(reopened),
                Err(_) => Location::from(&self.path).open(Mode::Read)?,
            };
        }
        self.watch.restart().map_err(|error| unexamined(&self.path, error))
    }
}

#[derive(Debug)]
pub(super) struct Members {
    /// Empty only where there is a grant, whose files or drives are the broker's.
    pub(super) list: Vec<Member>,
    pub(super) grant: Option<Grant>,
    pub(super) len: u64,
    windows: Option<Vec<Range<u64>>>,
    stripe: u64,
    line: u64,
    claims: Vec<Claim>,
    writer: Writer,
}

impl Members {
    pub(super) fn open(
        locations: &[Location],
        windows: Option<Vec<Range<u64>>>,
        options: &VolumeOptions,
    ) -> Result<Self> {
        crate::bulk::wait_for_writes(locations)?;
        Self::of_sources(
            locations,
            windows,
            options,
            if options.mode.is_writable() { Writer::Server } else { Writer::Nobody },
        )
    }

    /// Takes no claim even for a moment, since that would refuse a write by another thread.
    pub(super) fn beside_writer(path: &Path, options: &VolumeOptions) -> Result<Self> {
        Self::of_sources(&[path.into()], None, options, Writer::Process)
    }

    fn of_sources(
        locations: &[Location],
        windows: Option<Vec<Range<u64>>>,
        options: &VolumeOptions,
        writer: Writer,
    ) -> Result<Self> {
        let mut members = Self {
            list: Vec::new(),
            grant: None,
            len: 0,
            windows,
            stripe: options.stripe,
            line: options.line,
            claims: Vec::new(),
            writer,
        };
        for location in locations {
            let location = &location.at_one_version(options.mode, &options.settings)?;
            let path = location.name();
            // Checked before it is opened for writing, where our own lock would refuse it.
            let named = location.open(Mode::Read)?;
            if members.list.iter().any(|member| member.is(&named)) {
                return Err(Error::invalid("it is named twice among the volume's files").on(path));
            }
            if !members.list.is_empty() && members.is_remote() != named.geometry().is_remote {
                return Err(Error::invalid("a volume's files must be all local or all remote").on(path));
            }
            let source = open_source(location, options.mode)?;
            if writer != Writer::Process {
                members
                    .claims
                    .push(Claim::new(&source, options.mode.is_writable()).map_err(|_| has_other_writer(path))?);
            }
            let watch = Watch::new(source.clone(), path, writer).map_err(|error| unexamined(path, error))?.into();
            members.list.push(Member { path: path.into(), source, range: 0..0, watch });
        }
        if members.list.is_empty() {
            return Err(Error::invalid("a volume needs at least one file"));
        }
        members.measure().map(|()| members)
    }

    pub(super) fn of_grant(grant: Grant, options: &VolumeOptions) -> Result<Self> {
        let (len, stripe, line) = (grant.len(), options.stripe, options.line);
        let members = Self {
            list: Vec::new(),
            grant: Some(grant),
            len,
            windows: None,
            stripe,
            line,
            claims: Vec::new(),
            writer: Writer::Nobody,
        };
        members.require_addressable(len).map(|()| members)
    }

    pub(super) fn is_remote(&self) -> bool {
        self.list.first().is_some_and(|member| member.source.geometry().is_remote)
    }

    pub(super) fn has_block_device(&self) -> bool {
        self.list.iter().filter_map(|member| member.source.local()).any(|local| local.inode().is_block_device())
    }

    /// All that their servers have been asked, if they are remote.
    pub(super) fn traffic(&self) -> Option<Traffic> {
        let each = self.list.iter().map(|member| member.source.traffic());
        self.is_remote().then(|| each.fold(Traffic::default(), |sum, own| sum.combine(own, u64::saturating_add)))
    }

    /// How many files or drives there are.
    pub(super) fn count(&self) -> usize {
        self.grant.as_ref().map_or(self.list.len(), |grant| grant.description.members.len())
    }

    fn require_addressable(&self, len: u64) -> Result<()> {
        if len.div_ceil(self.line) > MOST_LINES || (self.count() > 1 && len / self.stripe > u64::from(u32::MAX)) {
            return Err(
                Error::invalid(format!("a volume of {len} bytes needs longer lines or stripes")).on(self.path())
            );
        }
        Ok(())
    }

    /// Takes the files as they are now, unless they no longer make a volume.
    pub(super) fn measure(&mut self) -> Result<()> {
        if let Some(len) = self.grant.as_mut().map(Grant::measure).transpose()? {
            return self.require_addressable(len).map(|()| self.len = len);
        }
        self.measure_files().inspect_err(|_| self.list.iter().for_each(|member| member.watch.reject()))
    }

    fn measure_files(&mut self) -> Result<()> {
        let is_writable = self.writer == Writer::Server;
        let lens = self.list.iter_mut().map(|member| member.measure(is_writable)).collect::<Result<Vec<_>>>()?;
        let ranges = self.windows.clone().unwrap_or_else(|| lens.iter().map(|&len| 0..len).collect());
        let mut files = self.list.iter().zip(&ranges).zip(&lens);
        if let Some(((member, range), &len)) = files.find(|((_, range), len)| range.end > **len) {
            return Err(Error::from(ErrorKind::PastEnd { range: range.clone(), len }).on(&member.path));
        }
        let len = match self.windows.as_deref() {
            Some([others @ .., last]) => {
                self.stripe.saturating_mul(others.len() as u64).saturating_add(last.end - last.start)
            }
            _ => self.striped_len(&lens)?,
        };
        self.require_addressable(len)?;
        self.list.iter_mut().zip(ranges).for_each(|(member, range)| member.range = range);
        self.len = len;
        Ok(())
    }

    /// The sum of the files' lengths, if dealing it to them in stripes gives each its own.
    fn striped_len(&self, lens: &[u64]) -> Result<u64> {
        let (len, count, stripe) = (lens.iter().copied().fold(0, u64::saturating_add), lens.len() as u64, self.stripe);
        for (place, (member, &file_len)) in self.list.iter().zip(lens).enumerate() {
            let rows = len / stripe / count;
            let share = rows * stripe
                + (len - rows * stripe * count).saturating_sub(stripe.saturating_mul(place as u64)).min(stripe);
            if file_len != share {
                let problem = format!(
                    "it has {file_len} bytes, but {len} bytes dealt to {count} files in stripes of {stripe} would give it {share}; \
                     check the order of the files and the stripe"
                );
                return Err(Error::invalid(problem).on(&member.path));
            }
        }
        Ok(len)
    }

    /// Makes sure that the next change to a file will show. It may wait for the file's dirty pages to be written.
    pub(super) fn arm(&self) -> Result<()> {
        self.list.iter().try_for_each(|member| member.watch.arm(interrupt::check))
    }

    /// Fails if someone else has written or replaced a file since it was measured.
    pub(super) fn check(&self) -> Result<()> {
        self.list.iter().try_for_each(Member::check)
    }

    /// Fails if a path now leads to another file. Whoever invalidates then expects that one, and would not get it.
    pub(super) fn require_paths(&self) -> Result<()> {
        self.grant.iter().try_for_each(Grant::require_paths)?;
        for Member { source, path, .. } in &self.list {
            source.require_current().map_err(|error| Error::io("read it", error).on(path))?;
        }
        self.list
            .iter()
            .find(|member| member.watch.is_path_taken())
            .map_or(Ok(()), |member| Err(replaced(&member.path)))
    }

    /// Fails if a file had been deleted at the last `check`, since what is written there will be gone once it is closed.
    pub(super) fn require_names(&self) -> Result<()> {
        self.list.iter().find(|member| member.watch.is_deleted()).map_or(Ok(()), |member| Err(nameless(&member.path)))
    }

    /// Gives the error that closing the files would. NFS and FUSE report lost writes there.
    pub(super) fn check_close(&self) -> Result<()> {
        let closed = self.list.iter().map(|member| {
            let closed = member.source.local().map_or(Ok(()), |local| check_close(local.file()));
            closed.map_err(|error| Error::io("finish writing it", error).on(&member.path))
        });
        closed.fold(Ok(()), Result::and)
    }

    /// The grant's, or the first file's.
    pub(super) fn path(&self) -> &Path {
        self.path_of(0)
    }

    pub(super) fn path_of(&self, place: usize) -> &Path {
        self.grant.as_ref().map_or_else(|| &self.list[place].path, |grant| &grant.path)
    }

    /// What `locate` has found, in words.
    pub(super) fn whereabouts(&self, place: usize, offset: u64) -> String {
        self.grant
            .as_ref()
            .map_or_else(|| format!("at offset {offset} of the file"), |grant| grant.whereabouts(place, offset))
    }

    /// The file that holds `address`, and the offset in that file.
    pub(super) fn locate(&self, address: u64) -> (usize, u64) {
        let (stripe, count) = (address / self.stripe, self.count() as u64);
        let place = (stripe % count) as usize;
        let start = self.list.get(place).map_or(0, |member| member.range.start);
        (place, start.saturating_add(stripe / count * self.stripe + address % self.stripe))
    }

    /// Lets others write the files.
    pub(super) fn release(&mut self) {
        self.claims.clear();
    }
}

fn unexamined(path: &Path, error: std::io::Error) -> Error {
    Error::io("read its length", error).on(path)
}
