//! Finds the Python that runs generated code, and the files that it needs to read.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::Result;

use crate::support::refuse;

const LOCATE: &str = include_str!("locate.py");
/// The system's shared libraries, and what the loader and `random` open. Those that do not exist are passed over.
#[rustfmt::skip]
const SYSTEM: [&str; 9] = [
    "/lib", "/lib64", "/usr/lib", "/usr/lib64", "/usr/local/lib", "/nix/store", "/gnu/store",
    "/etc/ld.so.cache", "/dev/urandom",
];

pub struct Python {
    /// The interpreter itself. `python3` may be a script, which could not start it from inside the sandbox.
    pub executable: PathBuf,
    /// The files and folders that generated code may read.
    pub readable: Vec<PathBuf>,
}

impl Python {
    pub fn find() -> Result<Self> {
        let output = match Command::new("python3").args(["-I", "-c", LOCATE]).stdin(Stdio::null()).output() {
            Ok(output) if output.status.success() => output.stdout,
            Ok(output) => {
                refuse!("--run-code needs python3, which fails: {}", String::from_utf8_lossy(&output.stderr).trim())
            }
            Err(error) => refuse!("--run-code needs python3 on the PATH: {error}"),
        };
        let own = output.split(|&byte| byte == 0).map(|path| PathBuf::from(OsStr::from_bytes(path)));
        let readable: Vec<PathBuf> = own.chain(SYSTEM.map(PathBuf::from)).collect();
        Ok(Self { executable: readable[0].clone(), readable })
    }
}
