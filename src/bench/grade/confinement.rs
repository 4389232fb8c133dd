//! What Linux can forbid a child, with no privileges and so also inside a container.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use landlock::{ABI, Access, AccessFs, Ruleset, RulesetAttr, RulesetCreatedAttr, RulesetStatus, path_beneath_rules};
use seccompiler::{
    BpfProgram, BpfProgramRef, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};

pub const CPU_SECONDS: u64 = 3;
pub const MEMORY_BYTES: u64 = 1 << 30;
/// For each file, the one that takes what the program prints included.
pub const FILE_BYTES: u64 = 1 << 20;
/// A file that is deleted while open escapes the count of the folder's size, so this bounds those.
const OPEN_FILES: u64 = 64;

#[rustfmt::skip]
const FORBIDDEN: &[libc::c_long] = &[
    // The network. A ring can open sockets too.
    libc::SYS_socket, libc::SYS_io_uring_setup,
    // Other processes. The flags of `clone3` are out of a filter's sight, and libc falls back on `clone`.
    libc::SYS_clone3, libc::SYS_kill, libc::SYS_tkill, libc::SYS_tgkill, libc::SYS_rt_sigqueueinfo,
    libc::SYS_rt_tgsigqueueinfo, libc::SYS_pidfd_send_signal, libc::SYS_ptrace, libc::SYS_process_vm_writev,
    // Changes to files that Landlock lets through.
    libc::SYS_fchmod, libc::SYS_fchmodat, libc::SYS_fchown, libc::SYS_fchownat, libc::SYS_truncate, libc::SYS_utimensat,
];
#[cfg(target_arch = "x86_64")]
const OLDER_FORMS: &[libc::c_long] =
    &[libc::SYS_fork, libc::SYS_vfork, libc::SYS_chmod, libc::SYS_chown, libc::SYS_lchown];
#[cfg(not(target_arch = "x86_64"))]
const OLDER_FORMS: &[libc::c_long] = &[];

/// Makes the forbidden calls fail, and `clone` unless it starts a thread.
pub fn system_call_filter() -> Result<BpfProgram> {
    let mut rules: BTreeMap<_, _> = FORBIDDEN.iter().chain(OLDER_FORMS).map(|&call| (call, Vec::new())).collect();
    let thread_bit = SeccompCmpOp::MaskedEq(libc::CLONE_THREAD as u64);
    let no_thread = SeccompCondition::new(0, SeccompCmpArgLen::Dword, thread_bit, 0)?;
    rules.insert(libc::SYS_clone, vec![SeccompRule::new(vec![no_thread])?]);
    let (fail, processor) = (SeccompAction::Errno(libc::ENOSYS as u32), std::env::consts::ARCH.try_into()?);
    Ok(SeccompFilter::new(rules, SeccompAction::Allow, fail, processor)?.try_into()?)
}

/// From now on, this thread and its children can write only in `folder`, and read only there and in `readable`.
pub fn confine_files(folder: &Path, readable: &[PathBuf]) -> Result<()> {
    let (reads, all) = (AccessFs::from_read(ABI::V3), AccessFs::from_all(ABI::V3));
    let allowed = path_beneath_rules([folder, Path::new("/dev/null")], all).chain(path_beneath_rules(readable, reads));
    let status = Ruleset::default().handle_access(all)?.create()?.add_rules(allowed)?.restrict_self()?;
    ensure!(status.ruleset != RulesetStatus::NotEnforced, "this system has no Landlock");
    Ok(())
}

/// Runs in the child, between fork and exec. It leaves our terminal, and dies if we do.
pub fn enter(filter: Option<BpfProgramRef<'_>>) -> io::Result<()> {
    let checked = |status: libc::c_int| if status < 0 { Err(io::Error::last_os_error()) } else { Ok(()) };
    let limits = [
        (libc::RLIMIT_CPU, CPU_SECONDS),
        (libc::RLIMIT_AS, MEMORY_BYTES),
        (libc::RLIMIT_FSIZE, FILE_BYTES),
        (libc::RLIMIT_NOFILE, OPEN_FILES),
        (libc::RLIMIT_CORE, 0),
    ];
    // SAFETY: the only pointers are to a valid `rlimit`.
    unsafe {
        checked(libc::setsid())?;
        checked(libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL as libc::c_ulong))?;
        for (resource, most) in limits {
            let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
            checked(libc::getrlimit(resource, &mut limit))?;
            let most = most.min(limit.rlim_max);
            checked(libc::setrlimit(resource, &libc::rlimit { rlim_cur: most, rlim_max: most }))?;
        }
    }
    filter.map_or(Ok(()), |filter| seccompiler::apply_filter(filter).map_err(|_| io::Error::last_os_error()))
}
