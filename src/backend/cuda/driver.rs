//! Owned handles of the CUDA driver. All of the back end's `unsafe` is here.
//!
//! The calls are sound once [`cards`] has found the driver, which is the only way to a [`Card`] and so to a [`Gpu`].
//! Device addresses are plain numbers: a wrong one spoils a result or fails on the card, but cannot touch host memory.

use std::cell::Cell;
use std::ffi::{CStr, CString, c_void};
use std::ptr::null_mut;
use std::rc::Rc;

use anyhow::{Context, Result, anyhow, bail};
use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUfunction_attribute as FunctionAttribute};

pub type Address = u64;

const OLDEST_DRIVER: u32 = 12_000;
const OLDEST_ARCHITECTURE: u32 = 70;

/// Calls the driver, and turns its status into an error that names the call.
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {
        // SAFETY: the driver is loaded (see above), and each caller passes live handles, and pointers to memory of the
        // size that it states.
        checked(stringify!($function), unsafe { sys::$function($($argument),*) })
    };
}

fn checked(function: &str, status: sys::CUresult) -> Result<()> {
    status.result().map_err(|error| {
        let reason = error.error_string().map_or_else(|_| format!("{status:?}").into(), CStr::to_string_lossy);
        anyhow!("CUDA: {reason} (in {function})")
    })
}

/// A GPU, as the driver describes it.
#[derive(Clone, Debug)]
pub struct Card {
    pub ordinal: usize,
    pub name: String,
    pub capability: (u32, u32),
    pub memory_bytes: u64,
    /// The CUDA version that the driver supports: 13000 for 13.0.
    pub driver_version: u32,
    pub(super) multiprocessors: usize,
    pub(super) l2_bytes: usize,
    handle: sys::CUdevice,
}

impl Card {
    /// The compute capability without its dot.
    pub fn architecture(&self) -> u32 {
        self.capability.0 * 10 + self.capability.1
    }

    fn describe(ordinal: i32, driver_version: u32) -> Result<Self> {
        let (mut handle, mut name, mut memory_bytes) = (0, [0u8; 256], 0);
        call!(cuDeviceGet(&mut handle, ordinal))?;
        call!(cuDeviceGetName(name.as_mut_ptr().cast(), 255, handle))?;
        call!(cuDeviceTotalMem_v2(&mut memory_bytes, handle))?;
        let attribute = |which| {
            let mut value = 0;
            call!(cuDeviceGetAttribute(&mut value, which, handle)).map(|()| value as u32)
        };
        Ok(Self {
            ordinal: ordinal as usize,
            name: CStr::from_bytes_until_nul(&name)?.to_string_lossy().into_owned(),
            capability: (
                attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
                attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
            ),
            memory_bytes: memory_bytes as u64,
            driver_version,
            multiprocessors: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,
            l2_bytes: attribute(Attribute::CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)? as usize,
            handle,
        })
    }
}

/// The cards that we can use: at least one, or an error that says why there is none.
pub fn cards() -> Result<Vec<Card>> {
    // SAFETY: loading the driver's library runs its initialisers, which need nothing from us.
    if !unsafe { sys::is_culib_present() } {
        bail!("no NVIDIA driver was found");
    }
    let (mut version, mut count) = (0, 0);
    call!(cuInit(0)).context("the NVIDIA driver did not start")?;
    call!(cuDriverGetVersion(&mut version))?;
    let version = version as u32;
    if version < OLDEST_DRIVER {
        bail!(
            "the NVIDIA driver supports CUDA {}.{}; install driver 525 or later",
            version / 1000,
            version % 1000 / 10
        );
    }
    call!(cuDeviceGetCount(&mut count))?;
    let all = (0..count).map(|ordinal| Card::describe(ordinal, version)).collect::<Result<Vec<_>>>()?;
    let (usable, too_old): (Vec<_>, Vec<_>) =
        all.into_iter().partition(|card| card.architecture() >= OLDEST_ARCHITECTURE);
    match (usable.is_empty(), too_old.first()) {
        (false, _) => Ok(usable),
        (true, Some(card)) => {
            bail!("{} is too old: compute capability 7.0 (V100, RTX 20) or later is needed", card.name)
        }
        (true, None) => bail!("the NVIDIA driver sees no GPU"),
    }
}

/// A hold on a card's primary context. It may cross threads, unlike the [`Gpu`] made from it.
pub struct Connection {
    device: sys::CUdevice,
    context: usize,
}

impl Connection {
    pub fn open(card: &Card) -> Result<Self> {
        Self::retain(card.handle).with_context(|| format!("cannot open {}", card.name))
    }

    fn retain(device: sys::CUdevice) -> Result<Self> {
        let mut context = null_mut();
        call!(cuDevicePrimaryCtxRetain(&mut context, device))?;
        Ok(Self { device, context: context as usize })
    }

    /// Directs this thread's calls to this card.
    pub fn bind(&self) -> Result<()> {
        call!(cuCtxSetCurrent(self.context as sys::CUcontext))
    }

    pub fn free_bytes(&self) -> Result<u64> {
        let (mut free, mut total) = (0, 0);
        self.bind()?;
        call!(cuMemGetInfo_v2(&mut free, &mut total))?;
        Ok(free as u64)
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        let _ = call!(cuDevicePrimaryCtxRelease_v2(self.device));
    }
}

/// One stream on one card, and the count of the memory allocated through it.
pub struct Gpu {
    pub connection: Connection,
    stream: sys::CUstream,
    held_bytes: Cell<u64>,
    peak_bytes: Cell<u64>,
}

/// Releases a handle when dropped, on its own card and after the work that may use it.
struct Release {
    gpu: Rc<Gpu>,
    action: Box<Action>,
}

type Action = dyn Fn(&Gpu) -> Result<()>;

impl Drop for Release {
    fn drop(&mut self) {
        // After a device error these fail too, and the context's release frees everything.
        let _ = self.gpu.connection.bind().and_then(|()| self.gpu.synchronize());
        let _ = (self.action)(&self.gpu);
    }
}

pub struct Memory {
    pub address: Address,
    _release: Release,
}

pub struct Module {
    handle: sys::CUmodule,
    _release: Release,
}

/// Valid while its [`Module`] lives.
#[derive(Clone, Copy)]
pub struct Function(sys::CUfunction);

pub struct Graph {
    handle: sys::CUgraphExec,
    _release: Release,
}

/// Page-locked host memory, which the card reads at full speed while the host goes on.
pub struct Staging {
    bytes: *mut u8,
    length: usize,
    /// Reached when the last copy out of it has ended.
    copied: sys::CUevent,
    _releases: [Release; 2],
}

impl Staging {
    /// Waits until the card has read what was there.
    pub fn bytes_mut(&mut self) -> Result<&mut [u8]> {
        call!(cuEventSynchronize(self.copied))?;
        // SAFETY: the allocation has this length, was initialised, lives as long as `self`, and is no longer being read.
        Ok(unsafe { std::slice::from_raw_parts_mut(self.bytes, self.length) })
    }
}

/// The shape of one launch.
#[derive(Clone, Default)]
pub struct Geometry {
    pub grid: [usize; 3],
    pub threads: usize,
    pub shared_bytes: usize,
}

impl Gpu {
    pub fn new(connection: &Connection) -> Result<Rc<Self>> {
        let connection = Connection::retain(connection.device)?;
        connection.bind()?;
        let mut stream = null_mut();
        call!(cuStreamCreate(&mut stream, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32))?;
        Ok(Rc::new(Self { connection, stream, held_bytes: Cell::new(0), peak_bytes: Cell::new(0) }))
    }

    fn on_drop(self: &Rc<Self>, action: impl Fn(&Gpu) -> Result<()> + 'static) -> Release {
        Release { gpu: Rc::clone(self), action: Box::new(action) }
    }

    pub fn peak_bytes(&self) -> u64 {
        self.peak_bytes.get()
    }

    pub fn allocate(self: &Rc<Self>, bytes: usize) -> Result<Memory> {
        let mut address = 0;
        call!(cuMemAlloc_v2(&mut address, bytes)).with_context(|| format!("cannot get {bytes} bytes on the GPU"))?;
        self.held_bytes.set(self.held_bytes.get() + bytes as u64);
        self.peak_bytes.set(self.peak_bytes.get().max(self.held_bytes.get()));
        let _release = self.on_drop(move |gpu| {
            gpu.held_bytes.set(gpu.held_bytes.get() - bytes as u64);
            call!(cuMemFree_v2(address))
        });
        Ok(Memory { address, _release })
    }

    pub fn staging(self: &Rc<Self>, length: usize) -> Result<Staging> {
        let (mut bytes, mut copied) = (null_mut(), null_mut());
        call!(cuMemHostAlloc(&mut bytes, length, 0))?;
        let free = self.on_drop(move |_| call!(cuMemFreeHost(bytes)));
        // SAFETY: the driver has just given us `length` writable bytes.
        unsafe { bytes.cast::<u8>().write_bytes(0, length) };
        call!(cuEventCreate(&mut copied, sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32))?;
        let destroy = self.on_drop(move |_| call!(cuEventDestroy_v2(copied)));
        Ok(Staging { bytes: bytes.cast(), length, copied, _releases: [free, destroy] })
    }

    pub fn fill(&self, address: Address, bytes: usize, value: u8) -> Result<()> {
        call!(cuMemsetD8Async(address, value, bytes, self.stream))
    }

    /// The driver copies ordinary memory aside before it returns, so `bytes` need not outlive the call.
    pub fn upload(&self, address: Address, bytes: &[u8]) -> Result<()> {
        call!(cuMemcpyHtoDAsync_v2(address, bytes.as_ptr().cast(), bytes.len(), self.stream))
    }

    pub fn upload_staged(&self, address: Address, staging: &Staging, length: usize) -> Result<()> {
        assert!(length <= staging.length);
        call!(cuMemcpyHtoDAsync_v2(address, staging.bytes.cast(), length, self.stream))?;
        call!(cuEventRecord(staging.copied, self.stream))
    }

    pub fn copy(&self, to: Address, from: Address, bytes: usize) -> Result<()> {
        call!(cuMemcpyDtoDAsync_v2(to, from, bytes, self.stream))
    }

    pub fn download(&self, address: Address, bytes: &mut [u8]) -> Result<()> {
        call!(cuMemcpyDtoHAsync_v2(bytes.as_mut_ptr().cast(), address, bytes.len(), self.stream))?;
        self.synchronize()
    }

    pub fn synchronize(&self) -> Result<()> {
        call!(cuStreamSynchronize(self.stream))
    }

    /// `image` is the compiler's output, whose header gives its length.
    pub fn load_module(self: &Rc<Self>, image: &[u8]) -> Result<Module> {
        let mut handle = null_mut();
        call!(cuModuleLoadData(&mut handle, image.as_ptr().cast()))?;
        Ok(Module { handle, _release: self.on_drop(move |_| call!(cuModuleUnload(handle))) })
    }

    /// With `early`, the kernel may start before the one before it has ended.
    pub fn launch(&self, function: Function, geometry: &Geometry, arguments: &[Vec<u8>], early: bool) -> Result<()> {
        let mut attribute = sys::CUlaunchAttribute {
            id: sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
            pad: [0; 4],
            value: sys::CUlaunchAttributeValue { programmaticStreamSerializationAllowed: 1 },
        };
        let config = sys::CUlaunchConfig {
            gridDimX: geometry.grid[0] as u32,
            gridDimY: geometry.grid[1] as u32,
            gridDimZ: geometry.grid[2] as u32,
            blockDimX: geometry.threads as u32,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: geometry.shared_bytes as u32,
            hStream: self.stream,
            attrs: &mut attribute,
            numAttrs: early.into(),
        };
        // The driver reads as many bytes from each as the kernel declares, which `arguments.rs` mirrors.
        let mut pointers: Vec<*mut c_void> = arguments.iter().map(|bytes| bytes.as_ptr().cast_mut().cast()).collect();
        pointers.push(null_mut());
        call!(cuLaunchKernelEx(&config, function.0, pointers.as_mut_ptr(), null_mut()))
    }

    /// Records the launches that `work` makes, without running them.
    pub fn capture(self: &Rc<Self>, work: impl FnOnce() -> Result<()>) -> Result<Graph> {
        let (mut recorded, mut handle) = (null_mut(), null_mut());
        call!(cuStreamBeginCapture_v2(self.stream, sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL))?;
        let worked = work();
        call!(cuStreamEndCapture(self.stream, &mut recorded))?;
        let built = worked.and_then(|()| call!(cuGraphInstantiateWithFlags(&mut handle, recorded, 0)));
        call!(cuGraphDestroy(recorded))?;
        built?;
        let graph = Graph { handle, _release: self.on_drop(move |_| call!(cuGraphExecDestroy(handle))) };
        call!(cuGraphUpload(handle, self.stream))?;
        Ok(graph)
    }

    pub fn replay(&self, graph: &Graph) -> Result<()> {
        call!(cuGraphLaunch(graph.handle, self.stream))
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        let _ = self.connection.bind().and_then(|()| call!(cuStreamDestroy_v2(self.stream)));
    }
}

impl Module {
    /// `shared_bytes` is the most dynamic shared memory that a launch will ask for.
    pub fn function(&self, name: &str, shared_bytes: usize) -> Result<Function> {
        let (mut function, name) = (null_mut(), CString::new(name)?);
        call!(cuModuleGetFunction(&mut function, self.handle, name.as_ptr()))?;
        let set = |attribute, value| call!(cuFuncSetAttribute(function, attribute, value));
        set(FunctionAttribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes as i32)?;
        // Kernels can share a multiprocessor only if they agree on how much of its cache is shared memory.
        set(FunctionAttribute::CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 100)?;
        Ok(Function(function))
    }
}
