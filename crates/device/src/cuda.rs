//! Starting the CUDA driver, and the primary context of each GPU.

use std::collections::HashMap;
use std::ops::Range;
use std::ptr::null_mut;

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};
use gpusluice_fork::{Mutex, OnceLock, RwLock};

use crate::libcuda::{self, call, status};
use crate::{Error, Info, Kernel, Process, Program, Result};

/// The oldest driver that takes the built-in kernels' PTX: release 535.
const OLDEST_DRIVER: i32 = 12020;

struct Driver {
    process: Process,
    version: i32,
    contexts: Vec<RwLock<Option<Gpu>>>,
}

static DRIVER: OnceLock<Result<Driver>> = OnceLock::new();

/// The driver, of whatever release.
fn started() -> Result<&'static Driver> {
    let driver = DRIVER.get_or_init_unless_interrupted(start, || Err(Error::Forked)).as_ref().map_err(Error::clone)?;
    if driver.process.is_current() { Ok(driver) } else { Err(Error::Forked) }
}

/// The driver, if it can run our kernels.
fn driver() -> Result<&'static Driver> {
    let driver = started()?;
    if driver.version < OLDEST_DRIVER {
        let offered = version_text(driver.version);
        return Err(Error::NoCuda(format!("the driver offers CUDA {offered}, and 12.2 is needed")));
    }
    Ok(driver)
}

fn start() -> Result<Driver> {
    if !libcuda::is_installed() {
        return Err(Error::NoCuda("NVIDIA's driver (libcuda.so.1) was not found".into()));
    }
    let (mut version, mut count) = (0, 0);
    // SAFETY: the pointers are to locals.
    let started = unsafe {
        call!(cuDriverGetVersion(&mut version))
            .and_then(|()| call!(cuInit(0)))
            .and_then(|()| call!(cuDeviceGetCount(&mut count)))
    };
    started.map_err(|error| Error::NoCuda(error.to_string()))?;
    Ok(Driver { process: Process::current(), version, contexts: (0..count).map(|_| RwLock::default()).collect() })
}

fn version_text(version: i32) -> String {
    format!("{}.{}", version / 1000, version % 1000 / 10)
}

/// How many GPUs the driver sees.
pub(crate) fn count() -> Result<u32> {
    Ok(driver()?.contexts.len() as u32)
}

/// The GPUs that this process has opened. Loads and starts nothing.
pub(crate) fn opened() -> impl Iterator<Item = Gpu> {
    let driver = DRIVER.get().into_iter().flatten().filter(|driver| driver.process.is_current());
    driver.flat_map(|driver| &driver.contexts).filter_map(|known| *known.read()).filter(|gpu| gpu.is_alive())
}

/// The GPU whose context is current on this thread. Loads and starts nothing that the program has not.
pub(crate) fn current() -> Option<u32> {
    let (mut context, mut device) = (null_mut(), 0);
    if !libcuda::is_loaded() {
        return None;
    }
    // SAFETY: the pointers are to locals. The driver answers an error until it has been started.
    unsafe {
        // Asking for the device of no context is an error, which compute-sanitizer would count against the program.
        let has_context = status!(cuCtxGetCurrent(&mut context)) == CUresult::CUDA_SUCCESS && !context.is_null();
        (has_context && status!(cuCtxGetDevice(&mut device)) == CUresult::CUDA_SUCCESS).then_some(device as u32)
    }
}

/// The GPU that holds `address` and the allocation around it, or none for host memory.
pub(crate) fn owner_of(address: u64) -> Result<Option<(Gpu, Range<u64>)>> {
    use sys::CUpointer_attribute::*;
    let version = started()?.version;
    let mut asked = [
        CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
        CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
        CU_POINTER_ATTRIBUTE_CONTEXT,
        CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
        CU_POINTER_ATTRIBUTE_RANGE_SIZE,
    ];
    let (mut kind, mut ordinal, mut context) = (0_u32, 0_u32, 0_usize);
    let (mut start, mut len) = (0_u64, 0_usize);
    let mut answers = [
        (&raw mut kind).cast(),
        (&raw mut ordinal).cast(),
        (&raw mut context).cast(),
        (&raw mut start).cast(),
        (&raw mut len).cast(),
    ];
    // SAFETY: each answer has the type of its attribute.
    unsafe { call!(cuPointerGetAttributes(5, asked.as_mut_ptr(), answers.as_mut_ptr(), address)) }?;
    if kind == 0 || kind == sys::CUmemorytype::CU_MEMORYTYPE_HOST as u32 {
        return Ok(None);
    }
    if version < OLDEST_DRIVER {
        return Err(Error::DriverTooOld(version_text(version)));
    }
    let gpu = Gpu::open(ordinal)?;
    // Memory from a pool or from the virtual memory calls has no context.
    if context == 0 || context == gpu.0.handle {
        Ok(Some((gpu, start..start + len as u64)))
    } else {
        Err(Error::ForeignContext(ordinal))
    }
}

/// What the driver says of a GPU. It needs no context.
pub(crate) fn describe(ordinal: u32) -> Result<Info> {
    let driver = driver()?;
    let device = ordinal as i32;
    let attribute = |which| {
        let mut value = 0;
        // SAFETY: the pointer is to a local.
        unsafe { call!(cuDeviceGetAttribute(&mut value, which, device)) }.map(|()| value as u32)
    };
    let (mut name, mut bus) = ([0_u8; 256], [0_u8; 32]);
    let (mut uuid, mut memory) = (sys::CUuuid { bytes: [0; 16] }, 0);
    // SAFETY: the pointers are to locals, and the lengths leave room for a final zero.
    unsafe {
        call!(cuDeviceGetName(name.as_mut_ptr().cast(), 255, device))?;
        call!(cuDeviceGetPCIBusId(bus.as_mut_ptr().cast(), 31, device))?;
        call!(cuDeviceGetUuid_v2(&mut uuid, device))?;
        call!(cuDeviceTotalMem_v2(&mut memory, device))?;
    }
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).trim_end_matches('\0').to_owned();
    let hex = |range: std::ops::Range<usize>| uuid.bytes[range].iter().map(|byte| format!("{byte:02x}")).collect();
    let groups: [String; 5] = [0..4, 4..6, 6..8, 8..10, 10..16].map(hex);
    Ok(Info {
        ordinal,
        name: text(&name),
        uuid: format!("GPU-{}", groups.join("-")),
        pci_address: text(&bus).to_lowercase(),
        numa_node: crate::NumaNode::of_device("/sys".as_ref(), &text(&bus).to_lowercase()),
        memory_bytes: memory as u64,
        compute_capability: (
            attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
            attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
        ),
        processors: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
        registers_read_only: attribute(Attribute::CU_DEVICE_ATTRIBUTE_READ_ONLY_HOST_REGISTER_SUPPORTED)? != 0,
        uses_host_page_tables: attribute(Attribute::CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES)?
            != 0,
        cuda_version: version_text(driver.version),
    })
}

/// One GPU's primary context, from its creation until a reset. The context that follows a reset is another `Gpu`.
#[derive(Clone, Copy)]
pub struct Gpu(&'static Context);

struct Context {
    handle: usize,
    /// A reset keeps the handle and changes the id.
    id: u64,
    process: Process,
    info: Info,
    /// Modules and functions, by the address of their `Program` or `Kernel`.
    loaded: Mutex<HashMap<usize, usize>>,
}

impl PartialEq for Gpu {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self.0, other.0)
    }
}

impl Eq for Gpu {}

impl std::hash::Hash for Gpu {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.0.id.hash(state);
    }
}

impl std::fmt::Debug for Gpu {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "cuda:{}", self.0.info.ordinal)
    }
}

impl Gpu {
    pub(crate) fn open(ordinal: u32) -> Result<Self> {
        let contexts = &driver()?.contexts;
        let known = contexts.get(ordinal as usize).ok_or(Error::NoSuchGpu { ordinal, count: contexts.len() as u32 })?;
        if let Some(gpu) = known.read().filter(|gpu| gpu.is_alive()) {
            return Ok(gpu);
        }
        let mut known = known.write();
        if let Some(gpu) = known.filter(|gpu| gpu.is_alive()) {
            return Ok(gpu);
        }
        let (mut handle, mut id) = (null_mut(), 0);
        // SAFETY: the pointers are to locals. The context is never released: that is left to the process's end.
        unsafe {
            call!(cuDevicePrimaryCtxRetain(&mut handle, ordinal as i32))?;
            call!(cuCtxGetId(handle, &mut id))?;
        }
        let (process, info) = (Process::current(), describe(ordinal)?);
        let context = Context { handle: handle as usize, id, process, info, loaded: Mutex::default() };
        Ok(*known.insert(Self(Box::leak(Box::new(context)))))
    }

    /// What the driver says of this GPU.
    pub fn info(self) -> &'static Info {
        &self.0.info
    }

    pub(crate) fn is_alive(self) -> bool {
        let mut id = 0;
        // SAFETY: a primary context's handle outlives a reset.
        self.0.process.is_current()
            && unsafe { status!(cuCtxGetId(self.0.handle as _, &mut id)) } == CUresult::CUDA_SUCCESS
            && id == self.0.id
    }

    /// Runs `calls` with this context current, and then restores the thread's own.
    pub(crate) fn with<T>(self, calls: impl FnOnce() -> Result<T>) -> Result<T> {
        if !self.is_alive() {
            return Err(if self.0.process.is_current() {
                Error::ContextGone(self.0.info.ordinal)
            } else {
                Error::Forked
            });
        }
        // In the default mode, our calls would spoil a graph that another thread is capturing.
        let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the context is alive, and the pointers are to locals.
        unsafe {
            call!(cuCtxPushCurrent_v2(self.0.handle as _))?;
            let _ = status!(cuThreadExchangeStreamCaptureMode(&mut mode));
            let result = calls();
            let _ = status!(cuThreadExchangeStreamCaptureMode(&mut mode));
            let _ = status!(cuCtxPopCurrent_v2(&mut null_mut()));
            result
        }
    }

    /// The kernel's function, loaded on first use. Call it inside [`Gpu::with`].
    pub(crate) fn function(self, kernel: &'static Kernel) -> Result<sys::CUfunction> {
        let function = self.load_once(std::ptr::from_ref(kernel) as usize, || {
            let (module, mut function) = (self.module(kernel.program)?, null_mut());
            // SAFETY: a loaded module, and a name that ends in a zero. Asking for the function also loads its code.
            unsafe { call!(cuModuleGetFunction(&mut function, module, kernel.name.as_ptr())) }?;
            Ok(function as usize)
        })?;
        Ok(function as _)
    }

    fn module(self, program: &'static Program) -> Result<sys::CUmodule> {
        let module = self.load_once(std::ptr::from_ref(program) as usize, || {
            let mut module = null_mut();
            // SAFETY: PTX that ends in a zero.
            unsafe { call!(cuModuleLoadData(&mut module, program.ptx.as_ptr().cast())) }?;
            Ok(module as usize)
        })?;
        Ok(module as _)
    }

    /// Loading can wait for running kernels, so no lock is held meanwhile. Two threads may then both load; one wins.
    fn load_once(self, key: usize, load: impl FnOnce() -> Result<usize>) -> Result<usize> {
        if let Some(&handle) = self.0.loaded.lock().get(&key) {
            return Ok(handle);
        }
        let handle = load()?;
        Ok(*self.0.loaded.lock().entry(key).or_insert(handle))
    }
}
