//! What kind of machine this is.

use std::ffi::{CStr, OsStr, c_void};
use std::fs::read_to_string;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

/// Whether GPUs are reached through Windows, also from inside a container.
pub fn is_wsl() -> bool {
    ["/dev/dxg", "/usr/lib/wsl/lib"].iter().any(|path| Path::new(path).exists())
}

pub fn is_container() -> bool {
    ["/.dockerenv", "/run/.containerenv"].iter().any(|path| Path::new(path).exists())
}

/// A field of the distribution's description of itself.
pub fn release(field: &str) -> Option<String> {
    let about = read_to_string("/etc/os-release").ok()?;
    Some(about.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix('='))?.trim_matches('"').to_owned())
}

pub fn kernel() -> Option<String> {
    Some(read_to_string("/proc/sys/kernel/osrelease").ok()?.trim().to_owned())
}

pub fn processor() -> String {
    let about = read_to_string("/proc/cpuinfo").unwrap_or_default();
    let name = about.lines().find_map(|line| line.strip_prefix("model name")?.split_once(':'));
    name.map_or(std::env::consts::ARCH, |(_, name)| name.trim()).to_owned()
}

/// Memory and swap, within a container's limits: beyond that the kernel would kill the process, with no word of why.
/// What other programs hold counts as room, since they may give it up.
pub fn memory_bytes() -> Option<u64> {
    let machine = read_to_string("/proc/meminfo").ok()?;
    let room = |field: &str, limit: &str| {
        let kibibytes = machine.lines().find_map(|line| line.strip_prefix(field)?.strip_suffix("kB"))?;
        let limit = read_to_string(format!("/sys/fs/cgroup/{limit}")).ok().and_then(|text| text.trim().parse().ok());
        Some((1024 * kibibytes.trim().parse::<u64>().ok()?).min(limit.unwrap_or(u64::MAX)))
    };
    Some(room("MemTotal:", "memory.max")? + room("SwapTotal:", "memory.swap.max").unwrap_or(0))
}

/// The memory that could be taken now without swapping, within a container's limit.
pub fn free_bytes() -> Option<u64> {
    let machine = read_to_string("/proc/meminfo").ok()?;
    let field = |text: &str, name: &str| {
        text.lines().find_map(|line| line.strip_prefix(name)?.trim_end_matches("kB").trim().parse::<u64>().ok())
    };
    let of_container = |file: &str, name| field(&read_to_string(format!("/sys/fs/cgroup/{file}")).ok()?, name);
    let limit = of_container("memory.max", "").unwrap_or(u64::MAX);
    Some(
        (1024 * field(&machine, "MemAvailable:")?)
            .min(limit.saturating_sub(of_container("memory.stat", "anon ").unwrap_or(0))),
    )
}

/// The file that the code at `address` was loaded from, with links resolved. It must stay loaded during the call.
pub fn library_holding(address: *const c_void) -> Result<PathBuf> {
    // SAFETY: `Dl_info` is plain pointers, which `dladdr` fills in. The name lives as long as the library.
    let name = unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        let known = libc::dladdr(address, &mut info) != 0 && !info.dli_fname.is_null();
        ensure!(known, "the loader does not say where it is");
        CStr::from_ptr(info.dli_fname)
    };
    Ok(Path::new(OsStr::from_bytes(name.to_bytes())).canonicalize()?)
}

/// The bytes that `ulimit -v` and `ulimit -d` still let this process map, if either is set.
pub fn room_within_ulimit() -> Option<u64> {
    let (limits, status) = (read_to_string("/proc/self/limits").ok()?, read_to_string("/proc/self/status").ok()?);
    let number = |text: &str, name: &str| {
        text.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse::<u64>().ok())
    };
    let room = |(limit, used)| Some(number(&limits, limit)?.saturating_sub(1024 * number(&status, used)?));
    [("Max address space", "VmSize:"), ("Max data size", "VmData:")].into_iter().filter_map(room).min()
}

/// glibc reserves 64 MiB of addresses for each thread that allocates, which would use up a `ulimit -v`.
pub fn spare_addresses_under_ulimit() {
    #[cfg(target_env = "gnu")]
    if room_within_ulimit().is_some() {
        // SAFETY: the call only sets a parameter of the allocator, and takes the allocator's own lock to do so.
        unsafe { libc::mallopt(libc::M_ARENA_MAX, 1) };
    }
}
