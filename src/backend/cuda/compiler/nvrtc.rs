//! The few functions of libnvrtc that we call, bound by path so that we choose the copy.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::fmt;
use std::path::{Path, PathBuf};
use std::ptr;

use anyhow::{Context, Result, bail};
use libloading::Library;

use super::target::Target;
use crate::support::system;

type Status = c_int;
type Program = *mut c_void;
type Strings = *const *const c_char;

const COMPILATION_FAILED: Status = 6;

/// One compiled module.
#[derive(Debug)]
pub struct Compiled {
    /// A cubin, or PTX text that ends in a NUL.
    pub image: Vec<u8>,
    /// Warnings and, for a cubin, each kernel's registers and spills.
    pub log: String,
}

/// The compiler works, but will not take this source. Holds its messages.
#[derive(Debug)]
pub struct Rejected(String);

impl fmt::Display for Rejected {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

impl std::error::Error for Rejected {}

/// The pair of functions that gives one of a program's outputs.
#[derive(Clone, Copy)]
struct Output {
    size: unsafe extern "C" fn(Program, *mut usize) -> Status,
    copy: unsafe extern "C" fn(Program, *mut c_char) -> Status,
}

/// A loaded NVRTC. Its functions may be called from many threads, on different programs.
#[derive(Clone, Copy)]
pub struct Nvrtc {
    version: unsafe extern "C" fn(*mut c_int, *mut c_int) -> Status,
    count_archs: unsafe extern "C" fn(*mut c_int) -> Status,
    list_archs: unsafe extern "C" fn(*mut c_int) -> Status,
    describe: unsafe extern "C" fn(Status) -> *const c_char,
    create: unsafe extern "C" fn(*mut Program, *const c_char, *const c_char, c_int, Strings, Strings) -> Status,
    compile: unsafe extern "C" fn(Program, c_int, Strings) -> Status,
    destroy: unsafe extern "C" fn(*mut Program) -> Status,
    log: Output,
    ptx: Output,
    cubin: Output,
}

/// Loads a library for the life of the process, so that pointers into it stay valid.
fn open(path: &Path) -> Result<&'static Library> {
    // SAFETY: loading runs the library's initialisers. NVRTC's have no preconditions.
    let library =
        unsafe { Library::new(path.as_os_str()) }.with_context(|| format!("cannot load {}", path.display()))?;
    Ok(Box::leak(Box::new(library)))
}

/// # Safety
/// `F` must be the function's type.
unsafe fn function<F: Copy>(library: &'static Library, name: &CStr) -> Result<F> {
    // SAFETY: the caller vouches for the type, and the library is never unloaded.
    let symbol = unsafe { library.get::<F>(name) };
    Ok(*symbol.ok().with_context(|| format!("it has no function {}", name.to_string_lossy()))?)
}

impl Nvrtc {
    /// Loads the library at `path`, or the one that the system's loader knows by that name. Cheap the second time.
    pub fn load(path: &Path) -> Result<Self> {
        let library = open(path)?;
        // SAFETY: each field's type is the declaration of that function in nvrtc.h.
        let nvrtc = unsafe {
            let output =
                |size, copy| anyhow::Ok(Output { size: function(library, size)?, copy: function(library, copy)? });
            Self {
                version: function(library, c"nvrtcVersion")?,
                count_archs: function(library, c"nvrtcGetNumSupportedArchs")?,
                list_archs: function(library, c"nvrtcGetSupportedArchs")?,
                describe: function(library, c"nvrtcGetErrorString")?,
                create: function(library, c"nvrtcCreateProgram")?,
                compile: function(library, c"nvrtcCompileProgram")?,
                destroy: function(library, c"nvrtcDestroyProgram")?,
                log: output(c"nvrtcGetProgramLogSize", c"nvrtcGetProgramLog")?,
                ptx: output(c"nvrtcGetPTXSize", c"nvrtcGetPTX")?,
                cubin: output(c"nvrtcGetCUBINSize", c"nvrtcGetCUBIN")?,
            }
        };
        // NVRTC asks the loader for its builtins by name, and not every build looks in its own directory.
        // A library that is already loaded answers to its name.
        let (major, minor) = nvrtc.version()?;
        let builtins = nvrtc.path()?.with_file_name(format!("libnvrtc-builtins.so.{major}.{minor}"));
        if builtins.exists() {
            open(&builtins)?;
        }
        Ok(nvrtc)
    }

    /// The file that the library came from, with links resolved.
    pub fn path(&self) -> Result<PathBuf> {
        system::library_holding(self.version as *const c_void)
    }

    pub fn version(&self) -> Result<(u32, u32)> {
        let (mut major, mut minor) = (0, 0);
        // SAFETY: both pointers are to live integers.
        self.check(unsafe { (self.version)(&mut major, &mut minor) })?;
        Ok((major.try_into()?, minor.try_into()?))
    }

    /// The architectures that it can compile for, such as 90.
    pub fn archs(&self) -> Result<Vec<u32>> {
        let mut count = 0;
        // SAFETY: the pointer is to a live integer.
        self.check(unsafe { (self.count_archs)(&mut count) })?;
        let mut archs = vec![0; count.try_into()?];
        // SAFETY: there is room for as many as it has just announced.
        self.check(unsafe { (self.list_archs)(archs.as_mut_ptr()) })?;
        Ok(archs.into_iter().map(c_int::cast_unsigned).collect())
    }

    pub fn compile(&self, name: &str, source: &str, target: Target) -> Result<Compiled> {
        let (c_name, c_source) = (CString::new(name)?, CString::new(source)?);
        let mut program = ptr::null_mut();
        // SAFETY: the strings end in NUL, and the lists of headers may be null when their count is 0.
        self.check(unsafe {
            (self.create)(&mut program, c_source.as_ptr(), c_name.as_ptr(), 0, ptr::null(), ptr::null())
        })?;
        // SAFETY: the program was just created, and is not used after it is destroyed.
        let compiled = unsafe {
            let compiled = self.build(program, target);
            (self.destroy)(&mut program);
            compiled
        };
        compiled.with_context(|| format!("cannot compile {name} for {target}"))
    }

    /// # Safety
    /// `program` must be live.
    unsafe fn build(&self, program: Program, target: Target) -> Result<Compiled> {
        let options = target.options().into_iter().map(CString::new).collect::<Result<Vec<_>, _>>()?;
        let pointers: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
        let read = |output: Output| {
            let mut size = 0;
            // SAFETY: the program is live, and the pointer is to a live integer.
            self.check(unsafe { (output.size)(program, &mut size) })?;
            let mut bytes = vec![0u8; size];
            // SAFETY: there is room for the size that it has just announced, which counts any final NUL.
            self.check(unsafe { (output.copy)(program, bytes.as_mut_ptr().cast()) })?;
            anyhow::Ok(bytes)
        };
        // SAFETY: the program is live, and the options outlive the call.
        let status = unsafe { (self.compile)(program, pointers.len() as c_int, pointers.as_ptr()) };
        let log = String::from_utf8_lossy(&read(self.log)?).trim_end_matches(['\0', '\n']).to_owned();
        match self.check(status) {
            Ok(()) => Ok(Compiled { image: read(if target.ptx { self.ptx } else { self.cubin })?, log }),
            Err(error) if status == COMPILATION_FAILED => bail!(Rejected(format!("{error}\n{log}"))),
            Err(error) => bail!("{error}\n{log}"),
        }
    }

    fn check(&self, status: Status) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: any status has a description, which is a static string.
        bail!("{}", unsafe { CStr::from_ptr((self.describe)(status)) }.to_string_lossy())
    }
}
