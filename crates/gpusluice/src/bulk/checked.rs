//! The parts of a call once they have been checked: a queue for each drive and device, all at work at once.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use gpusluice_fork::{Mutex, PerProcess};
use gpusluice_io::local::LocalFile;

use super::context::Context;
use super::file::File;
use super::job::Job;
use super::named_jobs;
use super::open::OpenFile;
use super::part::{Part, refuse_overlap};
use super::plan::parts_at_once;
use super::route::Transfer;
use super::run::{Call, side_by_side};
use crate::memory::{Direction, EarlierWork, MayCallCuda, Piece, bytes_of};
use crate::record::{Recorder, Recording};
use crate::{Buffer, Device, Receipt, Result, Settings, interrupt};

pub(super) struct CheckedPart {
    pub(super) file: File,
    pub(super) open: Arc<OpenFile>,
    pub(super) part: Part,
    pub(super) streams: EarlierWork,
}

/// Parts that their files admit, and of which no two write the same byte.
pub(super) struct Checked<'a> {
    direction: Direction,
    parts: Vec<CheckedPart>,
    _buffers: Vec<Buffer<'a>>,
}

impl<'a> Checked<'a> {
    pub(super) fn new(direction: Direction, parts: Vec<CheckedPart>, buffers: Vec<Buffer<'a>>) -> Result<Self> {
        refuse_overlap_between(&parts, direction).map(|()| Self { direction, parts, _buffers: buffers })
    }

    /// Runs `call`, and has each file's policy judge it. So does that of `settings`, which the receipt then names.
    pub(super) fn record(
        &self,
        settings: Option<&Settings>,
        call: impl FnOnce(&mut Recording) -> Result<()>,
    ) -> Result<Receipt> {
        let first = settings.or(self.parts.first().map(|first| &first.open.options.settings));
        let (recorder, operation) = (Recorder::new(first.unwrap_or(&Settings::default())), self.direction.operation());
        recorder.counting(operation, || {
            let receipt = match (recorder.measure(operation, call), &self.parts[..]) {
                (receipt, [only]) if settings.is_none() => receipt.map_err(|error| error.on(only.file.path())),
                (receipt, _) => receipt,
            };
            self.parts.iter().try_fold(receipt?, |receipt, part| part.open.recorder.judge.pass_too(receipt))
        })
    }

    /// Waits for the buffers' streams and the files' jobs, and then moves everything.
    pub(super) fn wait_and_run(&self, cuda: MayCallCuda, recording: &mut Recording) -> Result<()> {
        for CheckedPart { file, part, streams, .. } in &self.parts {
            file.wait_for_turn(part, streams.0.iter().cloned(), recording).map_err(|error| error.on(file.path()))?;
        }
        self.run(cuda, recording)
    }

    fn run(&self, cuda: MayCallCuda, recording: &mut Recording) -> Result<()> {
        // One part is checked as it begins.
        for CheckedPart { file, open, part, .. } in self.parts.iter().filter(|_| self.parts.len() > 1) {
            let is_read = self.direction == Direction::Read;
            is_read.then(|| part.require_inside(open.len()?)).transpose().map_err(|error| error.on(file.path()))?;
        }
        let queues = self.queues();
        // The first thread of every queue comes before the second of any.
        let most = queues.iter().map(|queue| queue.threads).max().unwrap_or(0);
        let threads: Vec<_> =
            (0..most).flat_map(|rank| queues.iter().filter(move |queue| rank < queue.threads)).collect();
        let take_turns = |own: &Queue, recording: &mut Recording| {
            // A thread may never start, so the others also look at its queue.
            for queue in std::iter::once(own).chain(&queues) {
                while let Some(CheckedPart { file, open, part, .. }) = queue.parts.get(queue.next.fetch_add(1, Relaxed))
                {
                    (self.parts.len() > 1).then(interrupt::check).transpose()?;
                    let call = Call { open, part, context: Context::Blocking(cuda) };
                    let transfer = Transfer { call, pinned: None, parts: threads.len() };
                    transfer.run(recording).map_err(|error| error.on(file.path()))?;
                }
            }
            Ok(())
        };
        let result = match threads[..] {
            [] => Ok(()),
            [only] => take_turns(only, recording),
            _ => {
                let blank = recording.blank();
                let thread = |number: usize| {
                    let mut own = Recording::begin(blank.clone());
                    take_turns(threads[number], &mut own).map(|()| own)
                };
                side_by_side(1..threads.len(), Device::Cpu, &thread).map(|(recordings, cpu)| {
                    recordings.into_iter().for_each(|part| recording.add_part(part));
                    recording.add_cpu(Some(cpu));
                })
            }
        };
        cuda.release_retired();
        result
    }

    fn queues(&self) -> Vec<Queue<'_>> {
        let (mut places, mut queues) = (HashMap::new(), Vec::<Queue>::new());
        for entry in &self.parts {
            let place = *places.entry((entry.open.drive, entry.part.place.device())).or_insert(queues.len());
            queues.resize_with(queues.len().max(place + 1), Queue::default);
            queues[place].parts.push(entry);
        }
        let count = queues.len();
        for Queue { parts, threads, .. } in &mut queues {
            let mean = || parts.iter().map(|entry| bytes_of(&entry.part.pieces)).sum::<u64>() / parts.len() as u64;
            let wanted = || parts_at_once(mean(), count, &parts[0].open.facts(None, None));
            *threads = if parts.len() == 1 { 1 } else { wanted().min(parts.len()) };
        }
        queues
    }
}

impl Checked<'static> {
    /// Runs everything, and then `rest`, as one background job. `rest` must follow `streams` and the jobs on `paths`.
    pub(super) fn in_background(
        self,
        settings: Option<Settings>,
        (mut streams, paths): (EarlierWork, Vec<PathBuf>),
        rest: impl FnOnce(MayCallCuda, &mut Recording) -> Result<()> + Send + 'static,
    ) -> Result<Job> {
        // One step finds the earlier jobs and lists this one. Otherwise two threads' jobs could miss each other.
        static QUEUEING: PerProcess<Mutex<()>> = PerProcess::new();
        let (_alone, direction, mut files) = (QUEUEING.get().lock(), self.direction, Vec::new());
        let mut earlier = named_jobs::before(direction, paths.iter().map(PathBuf::as_path));
        for CheckedPart { file, part, streams: own, .. } in &self.parts {
            own.0.iter().for_each(|stream| streams.add_stream(stream.clone()));
            earlier.extend(file.jobs_before(direction, &part.hull));
            files.push((file.share(), part.hull.clone()));
        }
        let job = Job::in_background((direction, &streams), earlier, move |cuda| {
            self.record(settings.as_ref(), |recording| self.run(cuda, recording).and_then(|()| rest(cuda, recording)))
        })?;
        files.into_iter().for_each(|(file, bytes)| file.add_job(job.clone(), (direction, bytes), true));
        named_jobs::add(&job, direction, paths);
        Ok(job)
    }
}

/// The parts of one drive and one device.
#[derive(Default)]
struct Queue<'a> {
    parts: Vec<&'a CheckedPart>,
    next: AtomicUsize,
    threads: usize,
}

/// Each part has been checked by itself. Two may still write the same memory, or the same bytes of a file.
fn refuse_overlap_between(parts: &[CheckedPart], direction: Direction) -> Result<()> {
    if parts.len() < 2 {
        return Ok(());
    }
    let mut sharing: HashMap<_, Vec<&CheckedPart>> = HashMap::new();
    for entry in parts {
        // Host memory and every GPU's lie in one address space.
        let source = &entry.open.source;
        let file = || source.local().map(LocalFile::inode).ok_or(Arc::as_ptr(source).addr());
        sharing.entry((direction == Direction::Write).then(file)).or_default().push(entry);
    }
    sharing.values().filter(|entries| entries.len() > 1).try_for_each(|entries| {
        let mut pieces: Vec<Piece> = entries.iter().flat_map(|entry| entry.part.pieces.iter().copied()).collect();
        let overlap = refuse_overlap(&mut pieces, direction, None);
        overlap.map_err(|error| if direction == Direction::Write { error.on(entries[0].file.path()) } else { error })
    })
}
