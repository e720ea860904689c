//! Long GETs. Each is for a stretch that one call reads from start to end, and passes from one request of that call to the next.
//!
//! A GET for each request would spend most of its time waiting for its first byte (R1).

use std::collections::HashMap;
use std::ops::Range;

use gpusluice_fork::Mutex;
use tokio::sync::oneshot::{self, Receiver, Sender};

use crate::object::OpenGet;

pub(crate) struct Stretches {
    /// In order.
    ranges: Vec<Range<u64>>,
    /// What each unfinished GET will pass on, by the offset at which it goes on.
    passed_on: Mutex<HashMap<u64, Receiver<OpenGet>>>,
}

/// One request's place in its stretch.
#[derive(Default)]
pub(crate) struct Link {
    pub(crate) earlier: Option<Receiver<OpenGet>>,
    /// With the end of the stretch.
    pub(crate) later: Option<(Sender<OpenGet>, u64)>,
}

impl Stretches {
    pub(crate) fn new(ranges: &[Range<u64>]) -> Self {
        Self { ranges: ranges.into(), passed_on: Mutex::default() }
    }

    /// A request that comes before its turn has no earlier one, and so makes a GET of its own.
    pub(crate) fn link(&self, range: &Range<u64>) -> Link {
        let stretch = self.ranges.get(self.ranges.partition_point(|stretch| stretch.end <= range.start));
        let Some(stretch) = stretch.filter(|stretch| stretch.start <= range.start) else { return Link::default() };
        let mut passed_on = self.passed_on.lock();
        let later = (range.end < stretch.end).then(|| {
            let (sender, receiver) = oneshot::channel();
            passed_on.insert(range.end, receiver);
            (sender, stretch.end)
        });
        Link { earlier: passed_on.remove(&range.start), later }
    }
}
