//! The receipt of a run that is made of many calls on files.

use crate::judging::Judge;
use crate::provenance::Operation;
use crate::{Error, ErrorKind, FileOptions, Receipt, Result, RouteRequest};

#[derive(Clone, Debug)]
pub(crate) struct Total {
    operation: Operation,
    route: RouteRequest,
    judge: Judge,
    sum: Option<Receipt>,
}

impl Total {
    /// `operation` is what a run of no calls is said to be.
    pub(crate) fn new(operation: Operation, options: &FileOptions) -> Self {
        Self { operation, route: options.route, judge: options.judge.clone(), sum: None }
    }

    /// How the run's files are opened, so that the policy judges the sum and not each call.
    pub(crate) fn for_parts(options: &FileOptions) -> FileOptions {
        options.clone().judged_by(options.judge.for_parts())
    }

    pub(crate) fn add(&mut self, receipt: &Receipt) {
        match &mut self.sum {
            Some(sum) => sum.merge_call(receipt),
            None => self.sum = Some(receipt.clone()),
        }
    }

    /// Adds a call that has failed, if it was the policy that failed it.
    pub(crate) fn add_excluded(&mut self, error: &Error) {
        if let ErrorKind::Excluded(receipt) = error.kind() {
            self.add(receipt);
        }
    }

    /// The sum, with the policy's verdict.
    pub(crate) fn receipt(&self) -> Receipt {
        self.judge
            .marked(self.sum.clone().unwrap_or_else(|| Receipt::new(self.operation, self.route, Default::default())))
    }

    /// The sum, unless the policy excludes it.
    pub(crate) fn conclude(&self) -> Result<Receipt> {
        self.judge.pass(self.receipt())
    }
}
