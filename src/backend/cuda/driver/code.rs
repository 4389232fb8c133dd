//! Compiled kernels, their launches, and graphs of launches.

use std::ffi::{CString, c_void};
use std::ptr::{null, null_mut, without_provenance};
use std::rc::Rc;

use anyhow::Result;
use cudarc::driver::sys::{self, CUfunction_attribute as FunctionAttribute};

use super::gpu::{Gpu, Release};
use super::status::{acquire, call, call_on};

/// `CU_LAUNCH_PARAM_BUFFER_POINTER` and `CU_LAUNCH_PARAM_BUFFER_SIZE`.
const BUFFER_POINTER: usize = 1;
const BUFFER_SIZE: usize = 2;

pub struct Module {
    handle: sys::CUmodule,
    release: Release,
}

/// A kernel, which keeps its module loaded.
pub struct Function {
    handle: sys::CUfunction,
    /// The shared memory that the kernel declares, with the padding that aligns its dynamic shared memory.
    pub static_shared_bytes: usize,
    _module: Rc<Module>,
}

pub struct Graph {
    handle: sys::CUgraphExec,
    _release: Release,
}

/// The shape of one launch.
#[derive(Clone, Default)]
pub struct Geometry {
    pub grid: [usize; 3],
    pub threads: usize,
    pub shared_bytes: usize,
}

impl Gpu {
    /// # Safety
    /// `image` must be a whole cubin, or PTX that ends in a NUL. The driver is given no length, and trusts the image's own.
    pub unsafe fn load_module(self: &Rc<Self>, image: &[u8]) -> Result<Rc<Module>> {
        let mut handle = null_mut();
        acquire!(self, cuModuleLoadData(&mut handle, image.as_ptr().cast()))?;
        Ok(Rc::new(Module { handle, release: self.on_drop(move || call!(cuModuleUnload(handle))) }))
    }

    /// `arguments` lie as the fields of a C struct would. With `early`, the kernel may start before the one before it
    /// has ended (programmatic dependent launch).
    pub fn launch(&self, function: &Function, geometry: &Geometry, arguments: &[u8], early: bool) -> Result<()> {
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
        // Passed as one buffer with its length, the arguments cannot be overread, whatever the kernel declares.
        let length = arguments.len();
        let mut extra: [*const c_void; 5] = [
            without_provenance(BUFFER_POINTER),
            arguments.as_ptr().cast(),
            without_provenance(BUFFER_SIZE),
            (&raw const length).cast(),
            null(),
        ];
        call_on!(self, cuLaunchKernelEx(&config, function.handle, null_mut(), extra.as_mut_ptr().cast()))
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

impl Module {
    /// `shared_bytes` is the most dynamic shared memory that a launch will ask for.
    pub fn function(self: &Rc<Self>, name: &str, shared_bytes: usize) -> Result<Function> {
        let (mut handle, mut static_bytes, name) = (null_mut(), 0, CString::new(name)?);
        call_on!(self.release.gpu, cuModuleGetFunction(&mut handle, self.handle, name.as_ptr()))?;
        call!(cuFuncGetAttribute(&mut static_bytes, FunctionAttribute::CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, handle))?;
        let set = |attribute, value| call!(cuFuncSetAttribute(handle, attribute, value));
        set(FunctionAttribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes as i32)?;
        // Kernels can share a multiprocessor only if they agree on how much of its cache is shared memory.
        set(FunctionAttribute::CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 100)?;
        Ok(Function { handle, static_shared_bytes: static_bytes as usize, _module: Rc::clone(self) })
    }
}
