//! Short lists of small ranges, such as cuFile's batches.
//!
//! Asking the page cache about each range and reading it by a system call costs several times the copy. So once such
//! lists have been found resident for a while, they are copied out of a mapping unasked, until one waits for the drive.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::request::{Request, bytes_of};

const FEWEST_PIECES: usize = 8;
const LARGEST_MEAN_PIECE: u64 = 16 << 10;
/// Above this, more threads are worth starting.
const MOST_BYTES: u64 = 1 << 20;
/// A wrong guess costs a wait for each missing page in turn, so it must be rare.
const TRUSTED_FROM: usize = 1024;

/// The pieces of such lists that were resident, since the last that was not.
#[derive(Debug, Default)]
pub(super) struct Streak(AtomicUsize);

impl Streak {
    pub(super) fn concerns(request: &Request) -> bool {
        let count = request.pieces.len();
        count >= FEWEST_PIECES && bytes_of(&request.pieces) <= MOST_BYTES.min(count as u64 * LARGEST_MEAN_PIECE)
    }

    pub(super) fn is_trusted(&self) -> bool {
        self.0.load(Relaxed) >= TRUSTED_FROM
    }

    /// `share` is how much of `request` the page cache supplied.
    pub(super) fn note(&self, request: &Request, share: Option<f64>) {
        if share != Some(1.0) {
            self.0.store(0, Relaxed);
        } else if !self.is_trusted() {
            self.0.fetch_add(request.pieces.len(), Relaxed);
        }
    }
}
