//! The routes on which the host reads or writes the bytes: `buffered`, `odirect`, and a source's own channels.

use gpusluice_fork::Mutex;
use gpusluice_io::local::{DescriptorChannel, LocalFile, Share, drive_waits, reopen};
use gpusluice_io::remote::Traffic;
use gpusluice_io::{Origin, Version};
use gpusluice_provenance::reason;

use crate::bulk::plan::Work;
use crate::bulk::run::{Call, ChannelStage, PageCache, Refused, Syscalls, Workers};
use crate::memory::{Direction, bytes_of};
use crate::record::{Recording, Refusal, ResidentBytes};
use crate::{Error, Place, Result, Route};

/// The descriptor of each worker that has one of its own. All are opened before any is read, since opening a FUSE file
/// may empty its page cache.
fn own_descriptors(work: &Work, file: &std::fs::File, direction: Direction, flags: i32) -> Vec<Option<std::fs::File>> {
    let has_own = |number| work.team.has_own_descriptors && number > 0;
    let own = |number| has_own(number).then(|| reopen(file, direction == Direction::Write, flags))?.ok();
    (0..work.team.workers.max(1)).map(own).collect()
}

pub(super) fn buffered(
    call: Call,
    local: &LocalFile,
    version: Version,
    work: &Work,
    recording: &mut Recording,
) -> Result<()> {
    let (direction, workers) = (call.part.direction, Workers::new(call, work));
    let view = work.team.uses_view.then(|| call.open.view(version)).flatten();
    let own = own_descriptors(work, local.file(), direction, 0);
    let tally = if call.part.place == Place::Host {
        workers.in_place(|number, each_piece| {
            let storage = storage_of(&own[number], local, view.as_deref(), direction);
            // SAFETY: the buffer is host memory, and a view covers the file.
            each_piece(&|piece| unsafe { storage.in_place(piece) })
        })
    } else {
        workers.staged(|number, pass| pass(&mut storage_of(&own[number], local, view.as_deref(), direction)))
    };
    tally?.enter(Route::Buffered, work, recording);
    match view {
        Some(view) if !view.is_intact() => Err(direction.failed(call.part.hull.clone(), rustix::io::Errno::IO)),
        _ => Ok(()),
    }
}

fn storage_of<'a>(
    own: &'a Option<std::fs::File>,
    local: &'a LocalFile,
    view: Option<&'a gpusluice_io::local::Mapping>,
    direction: Direction,
) -> PageCache<'a> {
    view.map_or(
        PageCache::Syscalls(Syscalls { file: own.as_ref().unwrap_or(local.file()), direction }),
        PageCache::View,
    )
}

/// Whether the pages were resident shows afterwards, in this thread's waits for the drive.
pub(super) fn guessed(
    call: Call,
    local: &LocalFile,
    version: Version,
    work: &Work,
    resident: &mut ResidentBytes,
    recording: &mut Recording,
) -> Result<()> {
    let (pieces, before) = (&call.part.pieces, drive_waits());
    buffered(call, local, version, work, recording)?;
    let share =
        |waits: u64| Share { resident: (1.0 - waits as f64 / pieces.len() as f64).max(0.0), estimated: waits > 0 };
    resident.count(bytes_of(pieces), drive_waits().zip(before).map(|(after, before)| share(after - before)));
    Ok(())
}

/// If it is refused, all the pieces are still to do.
pub(super) fn direct(call: Call, with_ring: bool, work: &Work, recording: &mut Recording) -> Result<Option<Refused>> {
    let refused = |refusal| Ok(Some((refusal, work.tasks.pieces().to_vec())));
    let (file, direction) = match call.open.direct() {
        Ok(direct) => (direct.file(), call.part.direction),
        Err(refusal) => return refused(refusal),
    };
    let (with_ring, ring) =
        (with_ring && work.tasks.extents() > 1, || DescriptorChannel::with_ring(file, Origin::Direct));
    let first_ring = match with_ring.then(ring).transpose() {
        Ok(first) => Mutex::new(first),
        Err(error) => {
            let detail = format!("{error}; threads make the direct calls instead");
            return refused(Refusal::new(reason::IO_URING_UNAVAILABLE, detail));
        }
    };
    let own = own_descriptors(work, file, direction, libc::O_DIRECT);
    let tally = Workers::new(call, work).staged(|number, pass| {
        let first = first_ring.lock().take();
        if let Some(mut channel) = first.or_else(|| with_ring.then(ring)?.ok()) {
            return pass(&mut ChannelStage::new(&mut channel, direction));
        }
        pass(&mut Syscalls { file: own[number].as_ref().unwrap_or(file), direction })
    });
    match tally {
        // Some file systems accept the flag, and refuse the calls.
        Err(error) if matches!(error.raw_os_error(), Some(libc::EINVAL | libc::EOPNOTSUPP)) => {
            refused(Refusal::new(reason::ODIRECT_UNSUPPORTED, error))
        }
        tally => Ok(tally?.enter(Route::Odirect, work, recording)),
    }
}

pub(super) fn by_channel(
    call: Call,
    (route, version): (Route, Version),
    work: &Work,
    recording: &mut Recording,
) -> Result<()> {
    let (traffic, own) = (Mutex::new(Traffic::default()), call.open.source.for_stretches(&work.stretches));
    let source = own.as_deref().unwrap_or(&*call.open.source);
    let tally = Workers::new(call, work).staged(|_, pass| {
        let mut channel = source.channel(version).map_err(|error| Error::io("reach it", error))?;
        let (tally, mut sum) = (pass(&mut ChannelStage::new(&mut *channel, call.part.direction)), traffic.lock());
        *sum = sum.combine(channel.traffic(), u64::saturating_add);
        tally
    });
    if route == Route::Remote {
        recording.add_traffic(traffic.into_inner());
    }
    tally?.enter(route, work, recording);
    Ok(())
}
