//! [`File`] and [`Transfers`]: bulk transfers that the host asks for.
//!
//! A call goes down this list, and no module imports one that stands above it:
//!
//! | Module | Job |
//! |---|---|
//! | `many` | Calls on files by name. `small_files` makes one source of a drive's short ones. |
//! | `transfers`, `checked` | A call on several files, with a queue of parts for each drive and device. |
//! | `file` | A call on one file. Its ranges are checked into a `part`. |
//! | `named_jobs`, `file_jobs` | Which earlier jobs a call must follow. |
//! | `job` | A call that returns at once: stream-ordered, or in the background. |
//! | `route` | Takes a part's steps, each by its route, and falls back where one does not hold. |
//! | `run` | The workers that pass a step's tasks through storage and a mover. |
//! | `open` | What an open file's calls share: its source, its pinned chunks and what libcufile has done with it. |
//! | `plan` | Picks each byte's route, and each step's tasks and workers. It touches no file. |
//! | `context` | Whether a call blocks or holds a stream, and so whether its threads may call CUDA. |

mod checked;
mod context;
mod dropin_hooks;
mod file;
mod file_jobs;
mod file_keys;
mod job;
mod many;
mod named_jobs;
mod open;
mod options;
mod part;
mod plan;
mod precedence;
mod route;
mod run;
mod small_files;
mod transfers;

pub use file::File;
pub use job::{DeferredCall, Job};
pub(crate) use job::{filled_check, require_filled};
pub use many::ManyFiles;
pub(crate) use named_jobs::wait_for_writes;
pub use options::FileOptions;
pub(crate) use plan::thresholds::URLS_AT_ONCE;
pub(crate) use run::map_side_by_side;
pub use transfers::Transfers;
