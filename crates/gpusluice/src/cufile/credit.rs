//! From the process's counters to one call's legs: only as much as the counts prove.

use std::collections::BTreeMap;
use std::sync::Arc;

use gpusluice_provenance::{Control, CufileCounts, Evidence, Fallback, Leg, Provenance, Receipt, Route, reason};

use super::{BatchCounts, Counts, Library};

/// The reads, or the writes, that libcufile finished for one caller between two snapshots.
#[derive(Clone, Debug, Default)]
pub struct Tasks {
    by_size: BTreeMap<u64, u64>,
}

/// What the counters prove of some [`Tasks`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Credit {
    /// Their bytes add up to the tasks'.
    pub legs: Vec<Leg>,
    /// All the operations that the library counted meanwhile, where that is known.
    pub operations: Option<u64>,
    /// Whether some of these tasks were staged. That can be certain even where no leg is.
    pub is_staged: bool,
}

impl Tasks {
    /// Adds a call that moved `bytes`.
    pub fn add(&mut self, bytes: u64) {
        *self.by_size.entry(bytes).or_default() += 1;
    }

    /// How many there are.
    pub fn count(&self) -> u64 {
        self.by_size.values().sum()
    }

    /// What they moved together.
    pub fn bytes(&self) -> u64 {
        self.smallest(u64::MAX)
    }

    /// The size of the largest.
    pub fn largest(&self) -> u64 {
        self.by_size.last_key_value().map_or(0, |(size, _)| *size)
    }

    /// The bytes of the `count` smallest.
    fn smallest(&self, mut count: u64) -> u64 {
        let take = |(size, held): (&u64, &u64)| {
            let taken = count.min(*held);
            count -= taken;
            size * taken
        };
        self.by_size.iter().map(take).sum()
    }

    /// The legs of plain or stream calls, from what their GPU's counters gained while all of them ran.
    ///
    /// The gain may hold other callers' operations, and one task may be several. So a route is credited with the tasks
    /// that are left if every operation of another route spoilt one of them, and with the smallest tasks at that.
    pub fn credit(&self, gained: Option<Counts>) -> Credit {
        let (count, bytes, operations) = (self.count(), self.bytes(), gained.map(|gained| gained.operations));
        let Some(gained) = gained.filter(|gained| gained.bytes >= bytes && gained.operations >= count) else {
            return self.with_rest(Vec::new(), 0, operations, false);
        };
        let routes = [(Route::Nvfs, gained.nvfs), (Route::P2pdma, gained.p2pdma), (Route::CufilePosix, gained.posix)];
        let all = routes.iter().fold(0, |sum, (_, counted)| counted.saturating_add(sum)).max(gained.operations);
        let is_alone = gained.bytes == bytes;
        let (mut legs, mut credited) = (Vec::new(), 0);
        for (route, counted) in routes {
            let proven = count.saturating_sub(all - counted);
            if proven > 0 {
                legs.push(reported(route, self.smallest(proven), if is_alone { counted } else { proven }));
                credited += proven;
            }
        }
        self.with_rest(legs, credited, operations, is_alone && gained.posix > 0)
    }

    /// The legs of batch entries that went in `submissions`. The counters are by submission, so only a gain on one
    /// route alone proves anything.
    pub fn credit_batches(&self, submissions: u64, gained: Option<BatchCounts>) -> Credit {
        let count = self.count();
        let proven = gained.and_then(|gained| match gained {
            BatchCounts { nvfs, p2pdma: 0, other: 0, posix_entries: 0 } if nvfs >= submissions => {
                Some((Route::Nvfs, nvfs))
            }
            BatchCounts { nvfs: 0, p2pdma, other: 0, posix_entries: 0 } if p2pdma >= submissions => {
                Some((Route::P2pdma, p2pdma))
            }
            BatchCounts { nvfs: 0, p2pdma: 0, posix_entries, .. } if posix_entries >= count => {
                Some((Route::CufilePosix, posix_entries))
            }
            _ => None,
        });
        match proven {
            Some((route, counted)) => {
                self.with_rest(vec![reported(route, self.bytes(), count)], count, Some(counted), false)
            }
            None => self.with_rest(Vec::new(), 0, None, false),
        }
    }

    /// Adds a leg for all that `legs`, which cover `credited` tasks, leave unproven.
    fn with_rest(&self, mut legs: Vec<Leg>, credited: u64, operations: Option<u64>, is_staged: bool) -> Credit {
        let rest = self.bytes() - legs.iter().map(|leg| leg.bytes).sum::<u64>();
        legs.push(Leg {
            evidence: Evidence::Unproven,
            ..reported(Route::CufileUnproven, rest, self.count() - credited)
        });
        legs.retain(|leg| leg.bytes > 0);
        Credit { is_staged: is_staged || legs.iter().any(|leg| leg.route == Route::CufilePosix), legs, operations }
    }
}

impl Credit {
    /// Adds to `receipt` the legs, the counts and any fallback of `tasks`. `by_kernel` is what nvidia-fs counted meanwhile.
    pub fn enter(&self, tasks: &Tasks, by_kernel: Option<u64>, library: &Library, receipt: &mut Receipt) {
        self.legs.iter().for_each(|leg| receipt.add_leg(*leg));
        receipt.decomposition.tasks += tasks.count();
        receipt.decomposition.task_bytes = receipt.decomposition.task_bytes.max(tasks.largest());
        let mut counts = CufileCounts::default();
        (counts.tasks, counts.operations, counts.nvidia_fs_operations) = (tasks.count(), self.operations, by_kernel);
        receipt.cufile.get_or_insert_default().absorb(&counts);
        // What happened outranks what the doctor expected.
        let provenance = Arc::make_mut(&mut receipt.provenance);
        provenance.software.libcufile = Some(library.version());
        provenance.ruled_out.retain(|out| self.legs.iter().all(|leg| leg.route != out.route));
        if self.is_staged {
            let fallback = staging(provenance);
            receipt.add_fallback(fallback);
        }
    }
}

/// The library's own fallback, with the doctor's cause where it rules out both direct routes.
fn staging(provenance: &Provenance) -> Fallback {
    let (from, cause) = match [Route::Nvfs, Route::P2pdma].map(|route| provenance.rules_out(route)) {
        [Some(cause), Some(_)] => (Route::Nvfs, cause),
        [Some(_), None] => (Route::P2pdma, reason::CUFILE_STAGED),
        [None, _] => (Route::Nvfs, reason::CUFILE_STAGED),
    };
    Fallback::new(
        from,
        Route::CufilePosix,
        cause.to_owned(),
        "libcufile's counters show that it staged through the CPU",
    )
}

fn reported(route: Route, bytes: u64, operations: u64) -> Leg {
    Leg { route, control: Control::Host, bytes, operations, evidence: Evidence::Reported }
}
