//! Names a model file that is overwritten while it is in use.
//!
//! Models are mapped into memory, so a read beyond the file's new end raises SIGBUS, and any other read gets the new
//! bytes. A signal handler may do very little, so ours only records the address, and a thread does the talking.

use std::ffi::{c_int, c_void};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};

use super::Terminal;
use crate::format::in_use;
use crate::support::Monitor;

const INTERVAL: Duration = Duration::from_millis(250);
/// How long the handler waits for the thread, which needs locks that the faulting code might hold.
const PATIENCE_SECONDS: u32 = 3;
const ADVICE: &str = "To replace a model that is in use, write a new file and rename it";

/// Zero until a read faults.
static FAULT_ADDRESS: AtomicUsize = AtomicUsize::new(0);

pub fn watch(terminal: &Arc<Terminal>) -> Result<()> {
    let terminal = Arc::clone(terminal);
    let watcher = move || {
        loop {
            thread::sleep(INTERVAL);
            if let address @ 1.. = FAULT_ADDRESS.load(SeqCst) {
                let file = in_use::file_at(address).map_or("a mapped file".into(), |path| path.display().to_string());
                terminal.abandon(&format!(
                    "{file} was overwritten or cut short while in use, or its disk failed (SIGBUS). {ADVICE}"
                ));
                signal_hook::low_level::exit(1);
            }
            for path in in_use::newly_changed() {
                let file = path.display();
                terminal.notice(&format!("{file} was changed while in use, so the output may be wrong. {ADVICE}"));
            }
        }
    };
    thread::Builder::new().spawn(watcher).context("cannot start a thread")?;
    // SAFETY: all zeros is a valid `sigaction`, and the handler has the form that SA_SIGINFO asks for.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        action.sa_sigaction = on_bus_error as extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void) as usize;
        action.sa_flags = libc::SA_SIGINFO;
        libc::sigaction(libc::SIGBUS, &action, std::ptr::null_mut());
    }
    Ok(())
}

/// It never returns, since the read would only fault again.
extern "C" fn on_bus_error(_signal: c_int, about: *mut libc::siginfo_t, _context: *mut c_void) {
    const MESSAGE: &str = "error: a model file was overwritten or cut short while in use (SIGBUS)\n";
    // SAFETY: the kernel passes a valid `siginfo_t`, and `sleep`, `write` and `_exit` may be called in a handler.
    unsafe {
        FAULT_ADDRESS.store((*about).si_addr().addr().max(1), SeqCst);
        libc::sleep(PATIENCE_SECONDS);
        libc::write(libc::STDERR_FILENO, MESSAGE.as_ptr().cast(), MESSAGE.len());
        libc::_exit(1);
    }
}
