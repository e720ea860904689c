//! Long GETs. A stretch is a span of an object that one call reads from start to end, a step at a time. One GET fetches all of
//! it, and each step hands that GET on to the next.
//!
//! A GET for each step would spend most of its time waiting for its first byte (R1).

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use gpusluice_fork::Mutex;
use tokio::sync::oneshot::{self, Receiver, Sender};

use crate::object::OpenGet;

/// Where each stretch's next step will find its GET, by the offset of that step.
pub(crate) type Handovers = Mutex<HashMap<u64, Receiver<OpenGet>>>;

pub(crate) struct Stretches {
    /// In order.
    ranges: Vec<Range<u64>>,
    handovers: Arc<Handovers>,
}

/// What ties one step to the others of its stretch. A range outside any stretch has none of it.
#[derive(Default)]
pub(crate) struct Link {
    /// Gives the GET of the step before.
    pub(crate) earlier: Option<Receiver<OpenGet>>,
    /// Takes the GET for the step after. The number is where the stretch ends.
    pub(crate) later: Option<(Sender<OpenGet>, u64)>,
    pub(crate) handovers: Option<Arc<Handovers>>,
}

impl Stretches {
    pub(crate) fn new(ranges: &[Range<u64>]) -> Self {
        Self { ranges: ranges.into(), handovers: Arc::default() }
    }

    /// A step that comes before its turn has no earlier one, and so makes a GET of its own.
    pub(crate) fn link(&self, range: &Range<u64>) -> Link {
        let stretch = self.ranges.get(self.ranges.partition_point(|stretch| stretch.end <= range.start));
        let Some(stretch) = stretch.filter(|stretch| stretch.start <= range.start) else { return Link::default() };
        let mut handovers = self.handovers.lock();
        let later = (range.end < stretch.end).then(|| {
            let (sender, receiver) = oneshot::channel();
            handovers.insert(range.end, receiver);
            (sender, stretch.end)
        });
        Link { earlier: handovers.remove(&range.start), later, handovers: Some(self.handovers.clone()) }
    }
}
