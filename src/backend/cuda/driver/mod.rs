//! Owned handles of the CUDA driver. All of the back end's `unsafe` is here.
//!
//! The calls are sound once [`cards`] has found the driver, which is the only way to a [`Card`] and so to a [`Gpu`].
//! Device addresses are plain numbers: a wrong one spoils a result or fails on the card, but cannot touch host memory.

use std::ffi::{CStr, CString, c_void};
use std::fmt;
use std::ptr::null_mut;
use std::rc::Rc;

use anyhow::{Context, Result, ensure};
use cudarc::driver::sys::{self, CUfunction_attribute as FunctionAttribute, CUresult as Status};

use self::absence::Absence;
pub use self::absence::remedy;
pub use self::card::{Card, cards};
pub use self::library::path as driver_path;
use crate::backend::{Charge, FaultInjector, Meter};

pub type Address = u64;

/// Calls the driver, and turns its status into an error that names the call.
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {
        // SAFETY: the driver is loaded (see above), and each caller passes live handles, and pointers to memory of the
        // size that it states.
        checked(stringify!($function), unsafe { sys::$function($($argument),*) })
    };
}

/// The same, on a [`Gpu`]'s own card, whichever card this thread spoke to last.
macro_rules! call_on {
    ($gpu:expr, $($call:tt)*) => {
        $gpu.connection.bind().and_then(|()| call!($($call)*))
    };
}

/// The same, for a call that needs memory of any kind. A check can make one of them find none.
macro_rules! acquire {
    ($gpu:expr, $function:ident $arguments:tt) => {
        match $gpu.allocation.trips() {
            true => checked(stringify!($function), Status::CUDA_ERROR_OUT_OF_MEMORY),
            false => call_on!($gpu, $function $arguments),
        }
    };
}

// They use the macros above.
mod absence;
mod card;
mod library;

#[derive(Debug)]
struct Failure {
    function: &'static str,
    status: Status,
}

impl fmt::Display for Failure {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { function, status } = *self;
        let error = cudarc::driver::DriverError(status);
        let reason = error.error_string().map_or_else(|_| format!("{status:?}").into(), CStr::to_string_lossy);
        write!(formatter, "CUDA: {reason} (in {function})")
    }
}

impl std::error::Error for Failure {}

fn checked(function: &'static str, status: Status) -> Result<()> {
    if status == Status::CUDA_SUCCESS { Ok(()) } else { Err(Failure { function, status }.into()) }
}

fn has_status(error: &anyhow::Error, status: Status) -> bool {
    error.downcast_ref::<Failure>().is_some_and(|failure| failure.status == status)
}

pub fn is_out_of_memory(error: &anyhow::Error) -> bool {
    has_status(error, Status::CUDA_ERROR_OUT_OF_MEMORY)
}

/// A hold on a card's primary context. It may cross threads, unlike the [`Gpu`] made from it.
pub struct Connection {
    pub ordinal: usize,
    device: sys::CUdevice,
    context: usize,
}

impl Connection {
    pub fn open(card: &Card) -> Result<Self> {
        Self::retain(card.ordinal, card.handle).with_context(|| format!("cannot open {}", card.name))
    }

    fn retain(ordinal: usize, device: sys::CUdevice) -> Result<Self> {
        let mut context = null_mut();
        call!(cuDevicePrimaryCtxRetain(&mut context, device))?;
        Ok(Self { ordinal, device, context: context as usize })
    }

    /// Directs this thread's calls to this card.
    fn bind(&self) -> Result<()> {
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
    pub meter: Meter,
    allocation: FaultInjector,
}

/// Releases a handle when dropped, on its own card and after the work that may use it.
struct Release {
    gpu: Rc<Gpu>,
    action: Box<dyn Fn() -> Result<()>>,
}

impl Drop for Release {
    fn drop(&mut self) {
        // After a device error these fail too, and the context's release frees everything.
        let _ = self.gpu.synchronize();
        let _ = (self.action)();
    }
}

pub struct Memory {
    pub address: Address,
    _release: Release,
    _charge: Charge,
}

pub struct Module {
    handle: sys::CUmodule,
    release: Release,
}

/// Valid while its [`Module`] lives.
#[derive(Clone, Copy)]
pub struct Function(sys::CUfunction);

pub struct Graph {
    handle: sys::CUgraphExec,
    _release: Release,
}

/// A moment in the work of the stream that made it. Any stream may wait for it, on any card.
pub struct Event {
    handle: sys::CUevent,
    release: Release,
}

/// Page-locked host memory, which every card reads and writes at full speed while the host goes on.
pub struct Staging {
    bytes: *mut u8,
    length: usize,
    /// Reached when the last copy into or out of it has ended.
    copied: Event,
    _release: Release,
}

impl Staging {
    /// Waits until the cards have done with it.
    pub fn bytes_mut(&mut self) -> Result<&mut [u8]> {
        call_on!(self.copied.release.gpu, cuEventSynchronize(self.copied.handle))?;
        // SAFETY: the allocation has this length, was initialised, lives as long as `self`, and is no longer in use.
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
    pub fn new(connection: &Connection, allocation: FaultInjector) -> Result<Rc<Self>> {
        let connection = Connection::retain(connection.ordinal, connection.device)?;
        connection.bind()?;
        let mut stream = null_mut();
        call!(cuStreamCreate(&mut stream, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32))?;
        Ok(Rc::new(Self { connection, stream, meter: Meter::default(), allocation }))
    }

    fn on_drop(self: &Rc<Self>, action: impl Fn() -> Result<()> + 'static) -> Release {
        Release { gpu: Rc::clone(self), action: Box::new(action) }
    }

    pub fn allocate(self: &Rc<Self>, bytes: usize) -> Result<Memory> {
        let (mut address, ordinal) = (0, self.connection.ordinal);
        acquire!(self, cuMemAlloc_v2(&mut address, bytes))
            .with_context(|| format!("cannot get {bytes} bytes on cuda:{ordinal}"))?;
        let _release = self.on_drop(move || call!(cuMemFree_v2(address)));
        Ok(Memory { address, _release, _charge: self.meter.charge(bytes) })
    }

    pub fn event(self: &Rc<Self>) -> Result<Event> {
        let mut handle = null_mut();
        acquire!(self, cuEventCreate(&mut handle, sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32))?;
        Ok(Event { handle, release: self.on_drop(move || call!(cuEventDestroy_v2(handle))) })
    }

    /// It is never mapped into a card's addresses: under WSL2 those are wrong although every call succeeds.
    pub fn staging(self: &Rc<Self>, length: usize) -> Result<Staging> {
        let mut bytes = null_mut();
        acquire!(self, cuMemHostAlloc(&mut bytes, length, sys::CU_MEMHOSTALLOC_PORTABLE))?;
        let _release = self.on_drop(move || call!(cuMemFreeHost(bytes)));
        // SAFETY: the driver has just given us `length` writable bytes.
        unsafe { bytes.cast::<u8>().write_bytes(0, length) };
        Ok(Staging { bytes: bytes.cast(), length, copied: self.event()?, _release })
    }

    /// The event, which is this stream's own, is reached when the work asked for so far has ended.
    pub fn record(&self, event: &Event) -> Result<()> {
        call_on!(self, cuEventRecord(event.handle, self.stream))
    }

    /// Holds back later work until the event is reached. The host goes on.
    pub fn wait_for(&self, event: &Event) -> Result<()> {
        call_on!(self, cuStreamWaitEvent(self.stream, event.handle, 0))
    }

    pub fn fill(&self, address: Address, bytes: usize, value: u8) -> Result<()> {
        call_on!(self, cuMemsetD8Async(address, value, bytes, self.stream))
    }

    /// The driver copies ordinary memory aside before it returns, so `bytes` need not outlive the call.
    pub fn upload(&self, address: Address, bytes: &[u8]) -> Result<()> {
        call_on!(self, cuMemcpyHtoDAsync_v2(address, bytes.as_ptr().cast(), bytes.len(), self.stream))
    }

    pub fn upload_staged(&self, address: Address, staging: &Staging, length: usize) -> Result<()> {
        assert!(length <= staging.length);
        call_on!(self, cuMemcpyHtoDAsync_v2(address, staging.bytes.cast(), length, self.stream))?;
        self.record(&staging.copied)
    }

    pub fn download(&self, address: Address, bytes: &mut [u8]) -> Result<()> {
        call_on!(self, cuMemcpyDtoHAsync_v2(bytes.as_mut_ptr().cast(), address, bytes.len(), self.stream))?;
        self.synchronize()
    }

    pub fn download_staged(&self, address: Address, staging: &Staging, length: usize) -> Result<()> {
        self.download_for_peer(address, staging, length)?;
        self.record(&staging.copied)
    }

    /// Fills another stream's staging memory. That stream must wait for this one, and then upload it.
    pub fn download_for_peer(&self, address: Address, staging: &Staging, length: usize) -> Result<()> {
        assert!(length <= staging.length);
        call_on!(self, cuMemcpyDtoHAsync_v2(staging.bytes.cast(), address, length, self.stream))
    }

    pub fn copy(&self, to: Address, from: Address, bytes: usize) -> Result<()> {
        call_on!(self, cuMemcpyDtoDAsync_v2(to, from, bytes, self.stream))
    }

    /// Lets this card write to the memory of `peer`'s, which may be the same card.
    pub fn reach(&self, peer: &Self) -> Result<()> {
        let (own, other) = (&self.connection, &peer.connection);
        if own.device == other.device {
            return Ok(());
        }
        ensure!(card::can_reach(own.device, other.device)?, "the driver offers none between these cards");
        match acquire!(self, cuCtxEnablePeerAccess(other.context as sys::CUcontext, 0)) {
            Err(error) if has_status(&error, Status::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED) => Ok(()),
            outcome => outcome,
        }
    }

    pub fn copy_to_peer(&self, peer: &Self, to: Address, from: Address, bytes: usize) -> Result<()> {
        let [own, other] = [self, peer].map(|gpu| gpu.connection.context as sys::CUcontext);
        call_on!(self, cuMemcpyPeerAsync(to, other, from, own, bytes, self.stream))
    }

    pub fn synchronize(&self) -> Result<()> {
        call_on!(self, cuStreamSynchronize(self.stream))
    }

    /// `image` is the compiler's output, whose header gives its length.
    pub fn load_module(self: &Rc<Self>, image: &[u8]) -> Result<Module> {
        let mut handle = null_mut();
        acquire!(self, cuModuleLoadData(&mut handle, image.as_ptr().cast()))?;
        Ok(Module { handle, release: self.on_drop(move || call!(cuModuleUnload(handle))) })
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
        call_on!(self, cuLaunchKernelEx(&config, function.0, pointers.as_mut_ptr(), null_mut()))
    }

    /// Records the launches that `work` makes, without running them.
    pub fn capture(self: &Rc<Self>, work: impl FnOnce() -> Result<()>) -> Result<Graph> {
        let (mut recorded, mut handle) = (null_mut(), null_mut());
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        call_on!(self, cuStreamBeginCapture_v2(self.stream, mode))?;
        let worked = work();
        call!(cuStreamEndCapture(self.stream, &mut recorded))?;
        let built = worked.and_then(|()| acquire!(self, cuGraphInstantiateWithFlags(&mut handle, recorded, 0)));
        call!(cuGraphDestroy(recorded))?;
        built?;
        let graph = Graph { handle, _release: self.on_drop(move || call!(cuGraphExecDestroy(handle))) };
        call!(cuGraphUpload(handle, self.stream))?;
        Ok(graph)
    }

    pub fn replay(&self, graph: &Graph) -> Result<()> {
        call_on!(self, cuGraphLaunch(graph.handle, self.stream))
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        let _ = call_on!(self, cuStreamDestroy_v2(self.stream));
    }
}

impl Module {
    /// `shared_bytes` is the most dynamic shared memory that a launch will ask for.
    pub fn function(&self, name: &str, shared_bytes: usize) -> Result<Function> {
        let (mut function, name) = (null_mut(), CString::new(name)?);
        call_on!(self.release.gpu, cuModuleGetFunction(&mut function, self.handle, name.as_ptr()))?;
        let set = |attribute, value| call!(cuFuncSetAttribute(function, attribute, value));
        set(FunctionAttribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes as i32)?;
        // Kernels can share a multiprocessor only if they agree on how much of its cache is shared memory.
        set(FunctionAttribute::CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 100)?;
        Ok(Function(function))
    }
}
