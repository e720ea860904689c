//! The codes that fallbacks, ruled-out routes and the doctor's findings share.

/// The kernel lacks io_uring, or this process may not use it.
pub const IO_URING_UNAVAILABLE: &str = "io-uring-unavailable";
/// The file cannot be opened with O_DIRECT, or O_DIRECT would not bypass the page cache there.
pub const ODIRECT_UNSUPPORTED: &str = "odirect-unsupported";
/// The budget for pinned pages is used up.
pub const PINNED_BUDGET: &str = "pinned-budget";
/// The device would not register the mapping.
pub const REGISTRATION_REFUSED: &str = "registration-refused";
/// The file cannot be mapped.
pub const MAPPING_REFUSED: &str = "mapping-refused";
/// The route only reads, and this was a write.
pub const READ_ONLY_ROUTE: &str = "read-only-route";
/// The data is not in the page cache.
pub const NOT_RESIDENT: &str = "not-resident";
/// The file changed while it was in use.
pub const FILE_CHANGED: &str = "file-changed";
/// The program under `gpusluice run` made no cuFile call.
pub const CUFILE_NEVER_CALLED: &str = "cufile-never-called";
