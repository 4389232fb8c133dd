//! SIGINT, SIGTERM and SIGHUP ask the work to stop, so that a run still reports its text and statistics.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGXFSZ};
use signal_hook::iterator::Signals;

use super::Terminal;
use crate::support::Interrupted;

/// How long work has to notice. Some cannot: a read from a terminal or a socket, or a kernel compiler.
const GRACE: Duration = Duration::from_millis(700);
/// The further wait when there is a result to lose. It runs out only if nobody reads the output.
const GRACE_FOR_RESULT: Duration = Duration::from_secs(5);

pub fn watch(terminal: &Arc<Terminal>) -> Result<()> {
    // With any handler, a write beyond `ulimit -f` fails as on a full disk, and does not kill the process.
    signal_hook::flag::register(SIGXFSZ, Arc::default()).context("cannot watch for signals")?;
    let wanted = [SIGINT, SIGTERM, SIGHUP].into_iter().filter(|&signal| signal != SIGHUP || !is_ignored(signal));
    let mut signals = Signals::new(wanted).context("cannot watch for signals")?;
    let terminal = Arc::clone(terminal);
    let watcher = move || {
        let Some(signal) = signals.forever().find(|&signal| terminal.interrupt(signal)) else { return };
        thread::sleep(GRACE);
        if terminal.owes_result() {
            thread::sleep(GRACE_FOR_RESULT);
        } else {
            terminal.fail(&Interrupted.to_string());
        }
        signal_hook::low_level::exit(128 + signal);
    };
    thread::Builder::new().spawn(watcher).context("cannot watch for signals")?;
    Ok(())
}

/// `nohup` starts us with SIGHUP ignored, and that must hold.
fn is_ignored(signal: i32) -> bool {
    // SAFETY: all zeros is a valid `sigaction`, and with a null new action the call only fills in the old one.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action) == 0 && action.sa_sigaction == libc::SIG_IGN
    }
}
