//! How much the CPU's side can hold. Beyond that the kernel would kill the process, with no word of why.

use std::fs::read_to_string;

/// Memory and swap, within a container's limits. What other programs hold counts as room, since they may give it up.
pub fn memory_bytes() -> Option<u64> {
    let machine = read_to_string("/proc/meminfo").ok()?;
    let room = |field: &str, limit: &str| {
        let kibibytes = machine.lines().find_map(|line| line.strip_prefix(field)?.strip_suffix("kB"))?;
        let limit = read_to_string(format!("/sys/fs/cgroup/{limit}")).ok().and_then(|text| text.trim().parse().ok());
        Some((1024 * kibibytes.trim().parse::<u64>().ok()?).min(limit.unwrap_or(u64::MAX)))
    };
    Some(room("MemTotal:", "memory.max")? + room("SwapTotal:", "memory.swap.max").unwrap_or(0))
}
