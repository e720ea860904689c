//! Files on this machine, and the ways into and around Linux's page cache: guarded mappings, residency, O_DIRECT and
//! io_uring.

mod channel;
mod claim;
mod descriptor;
mod direct;
mod events;
mod extent;
mod file;
mod guard;
mod inode;
mod mapped_files;
mod mapping;
mod registered;
mod residency;
mod ring;
mod room;
mod stamp;
mod transfer;
pub(crate) mod watch;

pub use channel::DescriptorChannel;
pub use claim::Claim;
pub use descriptor::{check_close, length_of, link_to, read_at_least, read_exact_at, reopen, write_all_at};
pub use direct::{Direct, is_fuse};
pub use extent::{Extent, IoMode};
pub use file::LocalFile;
pub use mapped_files::{MappedFile, mapped_files};
pub use mapping::{Mapping, prefetch};
pub use residency::{Residency, Share, drive_waits, evict, is_in_memory, is_of_this_machine};
pub use ring::ring;
use ring::{Ring, RingOperation, require_fit_for_ring};
pub use room::{is_out_of_room, require_within_limit, reserve};
pub use stamp::{Inode, Stamp};
pub use watch::names_deleted_file;

/// The size of a page of the page cache, in bytes.
pub fn page_bytes() -> u64 {
    rustix::param::page_size() as u64
}
