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
/// Only host code can take the route, and this was a Volume.
pub const HOST_ONLY_ROUTE: &str = "host-only-route";
/// A File cannot take the route that was named.
pub const UNSUPPORTED_ROUTE: &str = "unsupported-route";
/// The data is not in the page cache.
pub const NOT_RESIDENT: &str = "not-resident";
/// The file changed while it was in use.
pub const FILE_CHANGED: &str = "file-changed";
/// The program under `gpusluice run` made no cuFile call.
pub const CUFILE_NEVER_CALLED: &str = "cufile-never-called";
/// The program under `gpusluice run` read more by other means than it moved through cuFile.
pub const READ_OUTSIDE_CUFILE: &str = "read-outside-cufile";

/// libcufile staged the bytes through the CPU, and the doctor cannot say why.
pub const CUFILE_STAGED: &str = "cufile-staged";
/// libcufile could not be loaded or opened.
pub const CUFILE_UNAVAILABLE: &str = "cufile-unavailable";
/// libcufile would not take the file, or failed on it.
pub const CUFILE_REFUSED: &str = "cufile-refused";

/// libcufile is told to stage every transfer through the CPU.
pub const COMPAT_FORCED: &str = "compat-forced";
/// libcufile is told to fail rather than stage.
pub const COMPAT_DISALLOWED: &str = "compat-disallowed";
/// CUDA offers no GPU.
pub const NO_GPU: &str = "no-gpu";
/// The GPU's compute capability is below 6.0.
pub const GPU_TOO_OLD: &str = "gpu-too-old";
/// The NVIDIA kernel module is the proprietary one.
pub const PROPRIETARY_DRIVER: &str = "proprietary-driver";
/// The nvidia-fs module is not loaded.
pub const NVIDIA_FS_NOT_LOADED: &str = "nvidia-fs-not-loaded";
/// The NVMe driver has not registered with nvidia-fs.
pub const NVME_NOT_REGISTERED: &str = "nvme-not-registered";
/// libcufile has no direct route on this kind of file system.
pub const UNSUPPORTED_FILESYSTEM: &str = "unsupported-filesystem";
/// ext4 is not mounted with a literal `data=ordered`.
pub const EXT4_NOT_ORDERED: &str = "ext4-not-ordered";
/// The file system is on LVM or another device-mapper volume.
pub const DEVICE_MAPPER: &str = "device-mapper";
/// The drive is not NVMe.
pub const NOT_NVME: &str = "not-nvme";
/// libcufile cannot look the volume up in udev's database.
pub const NO_UDEV: &str = "no-udev";
/// The machine has no NVMe controller.
pub const NO_NVME: &str = "no-nvme";
/// The data is in a file, and gpusluice's NVMe queues reach only a broker's grants.
pub const NOT_A_GRANT: &str = "not-a-grant";
/// The broker serves the grant by another route.
pub const NOT_GRANTED: &str = "not-granted";
/// The GPU may not map the drive's doorbells, so a host thread rings them.
pub const DOORBELL_NOT_MAPPED: &str = "doorbell-not-mapped";
/// The device's memory cannot be offered to a drive.
pub const PEER_NOT_MAPPABLE: &str = "peer-not-mappable";
