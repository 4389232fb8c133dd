//! Finds the driver's library.

use std::ffi::c_void;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use cudarc::driver::sys;
use libloading::Library;

use crate::support::system;

/// Where Windows puts its driver's libraries. The loader knows of it only if WSL has been allowed to run `ldconfig`.
const WSL_DIRECTORY: &str = "/usr/lib/wsl/lib";

/// Says whether there is a driver.
pub fn load() -> bool {
    // The loader finds a library by its bare name once it is loaded, and the driver asks for libdxcore by that name.
    for path in ["libdxcore.so", "libcuda.so.1"].map(|name| Path::new(WSL_DIRECTORY).join(name)) {
        // SAFETY: loading the driver's libraries runs their initialisers, which need nothing from us.
        std::mem::forget(unsafe { Library::new(path.as_os_str()) });
    }
    // SAFETY: as above.
    unsafe { sys::is_culib_present() }
}

/// The file in use. On Linux its name ends in the driver's release.
pub fn path() -> Result<PathBuf> {
    ensure!(load(), "there is no driver");
    // SAFETY: the library is there, and the symbol is only taken for its address.
    let symbol = unsafe { sys::culib().get::<*const c_void>(c"cuInit") };
    system::library_holding(*symbol.context("the driver has no cuInit")?)
}
