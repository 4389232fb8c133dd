//! Calls to the driver, and their errors.

use std::ffi::CStr;
use std::fmt;

use anyhow::Result;
pub use cudarc::driver::sys::CUresult as Status;

/// Calls the driver, and turns its status into an error that names the call. It is private to this folder, and is only
/// for calls whose pointers come with their lengths.
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {
        // SAFETY: a `Card` proves that the driver is loaded, each handle is owned by a value that the caller borrows, and
        // each pointer is passed with the length of the memory behind it.
        $crate::backend::cuda::driver::status::checked(stringify!($function), unsafe { sys::$function($($argument),*) })
    };
}

/// The same, on a `Gpu`'s own card, whichever card this thread spoke to last.
macro_rules! call_on {
    ($gpu:expr, $($call:tt)*) => {
        $gpu.connection.bind().and_then(|()| call!($($call)*))
    };
}

/// The same, for a call that needs memory of any kind. A check can make one of them find none.
macro_rules! acquire {
    ($gpu:expr, $function:ident $arguments:tt) => {
        match $gpu.allocation.trips() {
            true => $crate::backend::cuda::driver::status::no_memory(stringify!($function)),
            false => call_on!($gpu, $function $arguments),
        }
    };
}

pub(super) use {acquire, call, call_on};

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

pub fn checked(function: &'static str, status: Status) -> Result<()> {
    if status == Status::CUDA_SUCCESS { Ok(()) } else { Err(Failure { function, status }.into()) }
}

pub fn has_status(error: &anyhow::Error, status: Status) -> bool {
    error.downcast_ref::<Failure>().is_some_and(|failure| failure.status == status)
}

pub fn is_out_of_memory(error: &anyhow::Error) -> bool {
    has_status(error, Status::CUDA_ERROR_OUT_OF_MEMORY)
}

pub fn no_memory(function: &'static str) -> Result<()> {
    checked(function, Status::CUDA_ERROR_OUT_OF_MEMORY)
}
