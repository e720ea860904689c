//! What an open file's calls and jobs share.

mod chunks;
mod cufile;

use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use gpusluice_device::Device;
use gpusluice_fork::Mutex;
use gpusluice_io::local::{Direct, LocalFile, Mapping, Share};
use gpusluice_io::{Source, Version};
use gpusluice_provenance::{Control, Provenance, reason};

use chunks::Chunks;
pub(super) use chunks::{Chunk, PinnedChunks};
pub(super) use cufile::Seen;
use cufile::{Cufile, direct_routes, likely_device};

use super::options::FileOptions;
use super::part::Part;
use super::plan::{Facts, Guess, Medium, possible_routes};
use crate::cufile::Handle;
use crate::handle::Inherit;
use crate::memory::{Direction, Staging};
use crate::record::{Recorder, Refusal, provenance_of, provenance_of_source};
use crate::{Error, Location, Mode, Place, Receipt, Result, Route, RouteRequest, unreported};

#[derive(Debug)]
pub(super) struct OpenFile {
    pub(super) source: Arc<dyn Source>,
    /// Tells its drive from others, if it has one.
    pub(super) drive: Option<u64>,
    /// A file that stands for a source which is many, in receipts.
    sample: Option<std::fs::File>,
    pub(super) options: FileOptions,
    pub(super) recorder: Recorder,
    /// Bytes moved so far.
    pub(super) progress: Arc<AtomicU64>,
    pub(super) guess: Guess,
    pub(super) chunks: Chunks,
    pub(super) cufile: Cufile,
    view: Mutex<Option<(Version, Arc<Mapping>)>>,
    own_staging: Option<Staging>,
    provenance: Mutex<Vec<(Device, Arc<Provenance>)>>,
}

fn read_only_route() -> Error {
    let detail = "a mapping is only read; write by auto, buffered or odirect";
    Refusal::new(reason::READ_ONLY_ROUTE, detail).into_error(RouteRequest::Mapped)
}

/// Fails if a volume of this process has the file open, since its cache would not see the change.
fn require_unclaimed(local: &LocalFile) -> Result<()> {
    if local.is_claimed() {
        return Err(Error::io(
            "change it until the Volume or Table that has it open is closed",
            rustix::io::Errno::BUSY,
        ));
    }
    Ok(())
}

impl OpenFile {
    pub(super) fn new(location: &Location, options: &FileOptions) -> Result<Self> {
        let (route, path, creates) =
            (options.settings.route, location.name(), matches!(options.mode, Mode::Create | Mode::CreateNew));
        match route {
            RouteRequest::Mapped if creates => return Err(read_only_route()),
            RouteRequest::Auto
            | RouteRequest::Mapped
            | RouteRequest::Buffered
            | RouteRequest::Odirect
            | RouteRequest::Cufile => {}
            _ => {
                let detail = "a File takes auto, mapped, buffered, odirect or cufile";
                return Err(Refusal::new(reason::UNSUPPORTED_ROUTE, detail).into_error(route));
            }
        }
        if options.threads == Some(0) || options.time_limit().is_zero() {
            return Err(Error::invalid("the threads and the deadline must be above zero"));
        }
        let existed = !creates || (options.mode == Mode::Create && (path.is_symlink() || path.exists()));
        let open = Self::over(
            location.at_one_version(options.mode, &options.settings)?.open(options.mode)?,
            options.clone(),
            Arc::default(),
        );
        let refusal = match route {
            RouteRequest::Mapped => open.local().err(),
            RouteRequest::Buffered if open.source.geometry().is_remote => open.local().err(),
            RouteRequest::Odirect => open.direct().err(),
            RouteRequest::Cufile => open.handle().err(),
            _ => None,
        };
        if let Some(refusal) = refusal {
            if !existed {
                let _ = std::fs::remove_file(path);
            }
            return Err(refusal.into_error(route));
        }
        if let Some(local) = open.source.local().filter(|_| creates) {
            if existed {
                require_unclaimed(local)?;
            }
            if existed && open.len()? > 0 {
                // It is worth knowing before the file is emptied.
                open.facts(None, None).reject_if_excluded(Direction::Write, true)?;
            }
            let emptied = local.changing(|| if existed { local.file().set_len(0) } else { Ok(()) });
            emptied.map_err(|error| Error::io("empty it", error))?;
        }
        Ok(open)
    }

    /// Over a source that is many files of one `drive`, such as `sample`.
    pub(super) fn of_many(source: Arc<dyn Source>, options: &FileOptions, drive: u64, sample: std::fs::File) -> Self {
        let mut open = Self::over(source, options.clone(), Arc::default());
        (open.drive, open.sample) = (Some(drive), Some(sample));
        open
    }

    fn over(source: Arc<dyn Source>, options: FileOptions, progress: Arc<AtomicU64>) -> Self {
        Self {
            drive: source.local().map(|local| local.inode().device()),
            sample: None,
            recorder: Recorder::new(&options.settings),
            guess: Guess::default(),
            chunks: Chunks::new(options.settings.pinned),
            cufile: Cufile::default(),
            view: Mutex::default(),
            own_staging: options.staging.map(Staging::of_bytes),
            provenance: Mutex::default(),
            source,
            options,
            progress,
        }
    }

    /// Refuses a part that the mode, the route or the policy is certain to stop.
    pub(super) fn admit(&self, part: &Part) -> Result<()> {
        if part.direction == Direction::Write {
            if !self.options.mode.is_writable() {
                return Err(Error::invalid("it is open only for reading; use the mode \"r+\""));
            } else if self.options.settings.route == RouteRequest::Mapped {
                return Err(read_only_route());
            }
            self.source.local().map_or(Ok(()), require_unclaimed)?;
        }
        if part.pieces.is_empty() {
            return Ok(());
        }
        self.facts(Some(part.place.device()), None).reject_if_excluded(part.direction, part.place != Place::Host)
    }

    /// What a plan may ask. Without a `version`, nothing counts as pinned.
    pub(super) fn facts(&self, device: Option<Device>, version: Option<Version>) -> FileFacts<'_> {
        FileFacts { open: self, device, version }
    }

    /// The file's version now. Chunks that show another are retired.
    pub(super) fn version(&self) -> Result<Version> {
        let version = self.source.version().map_err(|error| Error::io("read its length", error))?;
        self.chunks.refresh(version);
        Ok(version)
    }

    pub(super) fn len(&self) -> Result<u64> {
        let len = self.source.local().map_or_else(|| self.source.version().map(|now| now.len), LocalFile::len);
        len.map_err(|error| Error::io("read its length", error))
    }

    /// For the end of every read. A file that shrinks meanwhile shows as one of many errors, or as none: truncation
    /// zeroes the tail of a page, and whoever is copying that page, `pread` included, takes the zeros for data.
    pub(super) fn require_still_inside(&self, part: &Part) -> Result<()> {
        if self.source.local().is_some() { part.require_inside(self.len()?) } else { Ok(()) }
    }

    /// Makes every write so far durable, and a new file's name too.
    pub(super) fn sync(&self) -> Result<()> {
        self.source.flush().map_err(|error| Error::io("make it durable", error))?;
        let is_new = matches!(self.options.mode, Mode::Create | Mode::CreateNew);
        let name = self.source.local().filter(|_| is_new).and_then(LocalFile::name).unwrap_or_default();
        name.parent()
            .map_or(Ok(()), crate::save::sync_folder)
            .map_err(|error| Error::io("make its name durable", error))
    }

    /// Fails if the file system reports, on closing, that a write has failed.
    pub(super) fn check_close(&self) -> Result<()> {
        self.source.local().map_or(Ok(()), LocalFile::check_close).map_err(|error| Error::io("close it", error))
    }

    pub(super) fn local(&self) -> std::result::Result<&LocalFile, Refusal> {
        self.source.local().ok_or_else(|| Refusal::new(reason::UNSUPPORTED_ROUTE, "it is not a local file"))
    }

    pub(super) fn direct(&self) -> std::result::Result<&Direct, Refusal> {
        self.local()?.direct().map_err(|error| Refusal::new(reason::ODIRECT_UNSUPPORTED, error))
    }

    pub(super) fn handle(&self) -> std::result::Result<&Handle, Refusal> {
        self.cufile.handle(self.local()?, self.options.mode.is_writable())
    }

    /// A mapping of the whole file for the CPU to copy from, armed. It is kept, because its page tables fill with use,
    /// but only for one version: on NFS and overlayfs a mapping goes on showing the bytes from before a change.
    pub(super) fn view(&self, version: Version) -> Option<Arc<Mapping>> {
        let (local, mut kept) = (self.source.local()?, self.view.lock());
        if !kept.as_ref().is_some_and(|(shown, view)| *shown == version && view.is_intact()) {
            let view = version.is_settled.then(|| Mapping::new(local.file(), 0..version.len).ok());
            *kept = view.flatten().map(|view| (version, Arc::new(view)));
        }
        kept.as_ref().map(|(_, view)| view.clone()).inspect(|view| view.arm())
    }

    /// Lets go of every mapping.
    pub(super) fn release(&self) {
        self.chunks.clear();
        *self.view.lock() = None;
    }

    pub(super) fn staging(&self) -> &Staging {
        self.own_staging.as_ref().unwrap_or_else(|| Staging::shared())
    }

    pub(super) fn provenance(&self, device: Device) -> Arc<Provenance> {
        let mut known = self.provenance.lock();
        known.iter().find(|(of, _)| *of == device).map(|(_, provenance)| provenance.clone()).unwrap_or_else(|| {
            let of_source = || provenance_of_source(&*self.source, device);
            let provenance = self.sample.as_ref().map_or_else(of_source, |sample| provenance_of(sample, device));
            known.push((device, provenance.clone()));
            provenance
        })
    }
}

impl Inherit for OpenFile {
    fn for_child(&self) -> Result<Self> {
        let source: Arc<dyn Source> = match self.source.local() {
            Some(local) => Arc::new(local.duplicate().map_err(|error| Error::io("open it", error))?),
            None => self.source.clone(),
        };
        Ok(Self::over(source, FileOptions { precedence: None, ..self.options.clone() }, self.progress.clone()))
    }
}

impl Drop for OpenFile {
    fn drop(&mut self) {
        if let Err(error) = self.check_close() {
            let name = self.source.local().and_then(LocalFile::name).unwrap_or_default();
            unreported::report(format_args!("a File was dropped unclosed: {}", error.on(&name)));
        }
    }
}

/// An open file's answers to a plan.
#[derive(Clone, Copy)]
pub(super) struct FileFacts<'a> {
    open: &'a OpenFile,
    /// None where no buffer has named one yet.
    device: Option<Device>,
    version: Option<Version>,
}

impl FileFacts<'_> {
    fn provenance(&self) -> Arc<Provenance> {
        match (self.device, self.open.source.local()) {
            (None, Some(local)) => Provenance::of(local.file().as_fd(), &likely_device()),
            (device, _) => self.open.provenance(device.unwrap_or(Device::Cpu)),
        }
    }

    /// Fails if the policy is certain to exclude a call.
    fn reject_if_excluded(&self, direction: Direction, is_device: bool) -> Result<()> {
        let judge = &self.open.recorder.judge;
        let Some(policy) = judge.policy() else { return Ok(()) };
        let routes = possible_routes(self, direction, is_device, |route| policy.admits(route));
        judge.reject_if_excluded(&routes, &[Control::Host], || {
            Receipt::new(direction.operation(), self.route(), self.provenance())
        })
    }
}

impl Facts for FileFacts<'_> {
    fn options(&self) -> &FileOptions {
        &self.open.options
    }

    fn medium(&self) -> Medium {
        match self.open.source.local() {
            None => Medium::Other(self.open.source.geometry()),
            Some(local) if local.inode().is_block_device() => Medium::Device,
            Some(local) if local.is_in_memory() => Medium::Memory,
            Some(local) if local.is_fuse() => Medium::Fuse,
            Some(_) => Medium::Drive,
        }
    }

    fn len(&self) -> u64 {
        self.version.map_or(0, |version| version.len)
    }

    fn cores(&self) -> usize {
        gpusluice_device::cores_of_rank() as usize
    }

    fn share(&self, range: Range<u64>) -> Option<Share> {
        self.open.source.local()?.share(range)
    }

    fn are_shares_exact(&self) -> bool {
        self.open.source.local().is_some_and(|local| local.residency().is_exact())
    }

    fn do_questions_fetch(&self) -> bool {
        self.open.source.local().is_some_and(|local| local.residency().fetches())
    }

    fn is_guess_trusted(&self) -> bool {
        self.open.guess.is_trusted() && self.version.and_then(|version| self.open.view(version)).is_some()
    }

    fn chunk_bytes(&self) -> u64 {
        self.open.chunks.chunk_bytes()
    }

    fn is_pinned(&self, chunk: u64) -> bool {
        self.device
            .zip(self.version)
            .and_then(|(device, version)| self.open.chunks.find(device, chunk, version))
            .is_some()
    }

    fn was_read(&self, range: Range<u64>) -> bool {
        self.open.chunks.was_read(range)
    }

    fn can_pin(&self) -> bool {
        self.device.is_some_and(Device::can_pin_read_only)
    }

    fn direct_block(&self) -> Option<u64> {
        self.open.direct().ok().map(Direct::block)
    }

    fn direct_routes(&self) -> Vec<Route> {
        self.open.source.local().map_or(Vec::new(), |_| direct_routes(&self.provenance()).collect())
    }

    fn is_cufile_unfit(&self, direction: Direction) -> bool {
        self.open.cufile.seen(direction) == Seen::Unfit
    }

    fn has_cufile_counters(&self) -> bool {
        self.open.cufile.may_have_counters()
    }
}
