//! Choosing a device, and what is known about it.

use std::fmt;
use std::str::FromStr;

use crate::cuda::{self, Gpu};
use crate::libcuda::{self, call};
use crate::{Error, Kernel, Result, cpu};

/// A device as a user names it: `auto`, `cpu`, `cuda` or `cuda:N`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum DeviceChoice {
    /// A GPU if there is one, else the CPU.
    #[default]
    Auto,
    /// The CPU.
    Cpu,
    /// That GPU; without a number, the calling thread's current one, else the first.
    Cuda(Option<u32>),
}

impl DeviceChoice {
    /// Whether opening it may create a CUDA context: there is a driver, and this thread is not using that GPU already.
    pub fn may_start_cuda(self) -> bool {
        match self {
            Self::Cpu => false,
            Self::Cuda(Some(ordinal)) => cuda::current() != Some(ordinal) && libcuda::is_installed(),
            Self::Auto | Self::Cuda(None) => cuda::current().is_none() && libcuda::is_installed(),
        }
    }
}

impl FromStr for DeviceChoice {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let name = text.trim().to_lowercase();
        match (name.as_str(), name.strip_prefix("cuda:").map(str::parse)) {
            ("auto", _) => Ok(Self::Auto),
            ("cpu", _) => Ok(Self::Cpu),
            ("cuda", _) => Ok(Self::Cuda(None)),
            (_, Some(Ok(ordinal))) => Ok(Self::Cuda(Some(ordinal))),
            _ => Err(Error::BadName(text.into())),
        }
    }
}

impl From<Device> for DeviceChoice {
    fn from(device: Device) -> Self {
        device.info().map_or(Self::Cpu, |info| Self::Cuda(Some(info.ordinal)))
    }
}

/// What the driver says of a GPU.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Info {
    /// The N of `cuda:N`.
    pub ordinal: u32,
    /// The model.
    pub name: String,
    /// As `nvidia-smi -L` prints it.
    pub uuid: String,
    /// As sysfs spells it.
    pub pci_address: String,
    /// Where it is attached, on a machine of several NUMA nodes.
    pub numa_node: Option<crate::NumaNode>,
    /// All of its memory.
    pub memory_bytes: u64,
    /// Major and minor.
    pub compute_capability: (u32, u32),
    /// Streaming multiprocessors.
    pub processors: u32,
    /// Whether the driver takes the flag that registers a read-only mapping.
    pub registers_read_only: bool,
    /// Whether it reaches host memory through the CPU's page tables, as on Grace. It then registers a read-only
    /// mapping without the flag, and registering pins nothing.
    pub uses_host_page_tables: bool,
    /// The newest CUDA that the driver offers.
    pub cuda_version: String,
}

/// Where memory lives and kernels run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Device {
    /// Host memory and threads.
    Cpu,
    /// A GPU.
    Cuda(Gpu),
}

impl Device {
    /// Opens the chosen device.
    pub fn open(choice: DeviceChoice) -> Result<Self> {
        match choice {
            DeviceChoice::Cpu => Ok(Self::Cpu),
            DeviceChoice::Cuda(ordinal) => Gpu::open(ordinal.or_else(cuda::current).unwrap_or(0)).map(Self::Cuda),
            DeviceChoice::Auto => match Self::open(DeviceChoice::Cuda(None)) {
                Err(Error::NoCuda(_) | Error::NoSuchGpu { .. }) => Ok(Self::Cpu),
                opened => opened,
            },
        }
    }

    /// Describes every GPU, without creating a context on any.
    pub fn gpus() -> Result<Vec<Info>> {
        (0..cuda::count()?).map(cuda::describe).collect()
    }

    /// The GPU that this thread is already using, if any. It never loads or starts CUDA.
    pub fn current() -> Option<Self> {
        Gpu::open(cuda::current()?).ok().map(Self::Cuda)
    }

    /// Every GPU that the process has opened, and the [current](Device::current) one. It never loads or starts CUDA.
    pub fn in_use() -> impl Iterator<Item = Self> {
        // Asking for the current GPU opens it.
        _ = Self::current();
        cuda::opened().map(Self::Cuda)
    }

    /// The GPU that holds `address`, or none if CUDA takes it for host memory.
    pub fn holding(address: u64) -> Result<Option<Self>> {
        Ok(Self::allocation_at(address)?.map(|(device, _)| device))
    }

    /// Like [`Device::holding`], with the addresses of the whole allocation, or of the reserved range that it is mapped in.
    pub fn allocation_at(address: u64) -> Result<Option<(Self, std::ops::Range<u64>)>> {
        Ok(cuda::owner_of(address)?.map(|(gpu, range)| (Self::Cuda(gpu), range)))
    }

    /// What the driver says of it; none for the CPU.
    pub fn info(self) -> Option<&'static Info> {
        match self {
            Self::Cpu => None,
            Self::Cuda(gpu) => Some(gpu.info()),
        }
    }

    /// Whether registering a read-only mapping works and pins its pages. Where it does not, `auto` must not take the
    /// `mapped` route. The driver was asked when the device was opened, so this makes no call.
    ///
    /// A GPU that [uses the host's page tables](Info::uses_host_page_tables) answers false although it can register
    /// the mapping: its pages are not pinned, so a file that is cut short would fault the GPU and end its context.
    /// There `mapped` is taken only when it is named.
    pub fn can_pin_read_only(self) -> bool {
        self.info().is_none_or(|info| info.registers_read_only && !info.uses_host_page_tables)
    }

    /// Whether a read-only mapping can be registered at all, pinned or not. A named `mapped` route needs only this.
    pub fn can_register_read_only(self) -> bool {
        self.info().is_none_or(|info| info.registers_read_only || info.uses_host_page_tables)
    }

    /// Where a GPU is attached, on a machine of several NUMA nodes.
    pub fn numa_node(self) -> Option<&'static crate::NumaNode> {
        self.info()?.numa_node.as_ref()
    }

    /// Streaming multiprocessors, or the cores that this thread may use.
    pub fn processors(self) -> u32 {
        self.info().map_or_else(crate::cores::cores, |info| info.processors)
    }

    /// Waits for all work on all of its streams.
    pub fn synchronize(self) -> Result<()> {
        match self {
            Self::Cpu => {
                cpu::synchronize();
                Ok(())
            }
            // SAFETY: no arguments.
            Self::Cuda(gpu) => gpu.with(|| unsafe { call!(cuCtxSynchronize()) }),
        }
    }

    /// Runs `calls` into another CUDA library with this device's context current.
    pub fn with_context<T>(self, calls: impl FnOnce() -> T) -> Result<T> {
        match self {
            Self::Cpu => Ok(calls()),
            Self::Cuda(gpu) => gpu.with(|| Ok(calls())),
        }
    }

    /// Loads `kernel` now. Otherwise its first launch does, and waits for every running kernel.
    pub fn preload(self, kernel: &'static Kernel) -> Result<()> {
        match self {
            Self::Cpu => Ok(()),
            Self::Cuda(gpu) => gpu.with(|| gpu.function(kernel).map(drop)),
        }
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu => f.write_str("cpu"),
            Self::Cuda(gpu) => write!(f, "{gpu:?}"),
        }
    }
}
