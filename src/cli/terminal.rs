//! Standard error: notices, failures and progress bars.

use std::collections::HashMap;
use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, AtomicI32, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use indicatif::{HumanDuration, MultiProgress, ProgressBar, ProgressStyle};

use crate::support::{Monitor, dirs, layout};

/// A file's name would leave the bar no room, so it has a line of its own. Sizes of files are decimal everywhere.
const BYTES_BAR: &str =
    "{wide_msg}\n{wide_bar} {decimal_bytes:>9} of {decimal_total_bytes}, {decimal_bytes_per_sec:>11}, {eta:>3} left";
const TOKENS_BAR: &str = "{msg} {wide_bar} {pos}/{len} tokens, {prefix} left";

pub struct Terminal {
    /// Draws only if standard error is a terminal.
    display: MultiProgress,
    bars: Mutex<HashMap<String, ProgressBar>>,
    prompt_began: Mutex<Instant>,
    /// Zero until one arrives.
    signal: AtomicI32,
    /// Whether Ctrl-C only calls off the work in hand, and whether it has.
    spares_ctrl_c: AtomicBool,
    called_off: AtomicBool,
    json: bool,
    /// Whether a failure is still to be printed as a JSON document.
    owes_json_failure: AtomicBool,
    owes_result: AtomicBool,
}

impl Terminal {
    pub fn new(json: bool) -> Self {
        let (display, bars, signal, spares_ctrl_c, called_off, owes_result) = Default::default();
        let (prompt_began, owes_json_failure) = (Instant::now().into(), json.into());
        Self { display, bars, prompt_began, signal, spares_ctrl_c, called_off, json, owes_json_failure, owes_result }
    }

    /// Prints on standard error. If that is closed there is nobody to tell.
    pub fn say(&self, message: &str) {
        let line = printable(message) + "\n";
        let _ = self.display.suspend(|| io::stderr().write_all(line.as_bytes()));
    }

    pub fn say_dimmed(&self, message: &str) {
        let _ = writeln!(io::stderr(), "{}", console::style(printable(message)).for_stderr().dim());
    }

    /// Draws a command's own bar, which notices then keep clear of.
    pub fn show(&self, bar: ProgressBar) -> ProgressBar {
        self.display.add(bar)
    }

    pub fn fail(&self, message: &str) {
        self.bars().drain().for_each(|(_, bar)| bar.finish_and_clear());
        self.say(&format!("error: {message}"));
        self.fail_in_json(message);
    }

    /// As [`fail`](Self::fail), when the command will never get to print the result that it promised.
    pub fn abandon(&self, message: &str) {
        self.owes_json_failure.store(self.json, Relaxed);
        self.fail(message);
    }

    pub fn fail_in_json(&self, message: &str) {
        if self.owes_json_failure.swap(false, Relaxed) {
            let _ = super::print_json(&serde_json::json!({ "error": message }));
        }
    }

    /// From here on the command prints a result of its own on every exit.
    pub fn promise_result(&self) {
        self.owes_json_failure.store(false, Relaxed);
        self.owes_result.store(true, Relaxed);
    }

    pub fn owes_result(&self) -> bool {
        self.owes_result.load(Relaxed)
    }

    /// Calls off the work. True if the process is to end too.
    pub fn interrupt(&self, signal: i32) -> bool {
        let is_spared = signal == libc::SIGINT && self.spares_ctrl_c.load(Relaxed);
        if is_spared {
            self.called_off.store(true, Relaxed);
        } else {
            self.signal.store(signal, Relaxed);
        }
        !is_spared
    }

    /// From here on Ctrl-C ends only such work, and never the process.
    pub fn with_ctrl_c_spared<T>(&self, work: impl FnOnce() -> T) -> T {
        self.spares_ctrl_c.store(true, Relaxed);
        self.called_off.store(false, Relaxed);
        work()
    }

    pub fn signal_exit_code(&self) -> Option<u8> {
        Some(self.signal.load(Relaxed) as u8).filter(|&signal| signal != 0).map(|signal| 128 + signal)
    }

    fn advance(&self, template: &str, task: &str, done: u64, total: u64) {
        let mut bars = self.bars();
        if done >= total {
            if let Some(bar) = bars.remove(task) {
                bar.finish_and_clear();
                self.display.remove(&bar);
            }
        } else if let Some(bar) = bars.get(task) {
            bar.set_length(total);
            bar.set_position(done);
        } else {
            let style = ProgressStyle::with_template(template).expect("the template is valid");
            let bar = self.display.add(ProgressBar::new(total).with_style(style).with_message(printable(task)));
            bar.set_position(done);
            // What was done before the bar, as by an earlier download, says nothing about the rate.
            bar.reset_eta();
            bars.insert(task.to_owned(), bar);
        }
    }

    fn bars(&self) -> MutexGuard<'_, HashMap<String, ProgressBar>> {
        self.bars.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Monitor for Terminal {
    fn notice(&self, message: &str) {
        self.say(&format!("note: {message}"));
    }

    fn progress(&self, task: &str, done: u64, total: u64) {
        self.advance(BYTES_BAR, task, done, total);
    }

    /// A prompt that is read in one go gets no bar.
    fn prompt_progress(&self, done: usize, total: usize) {
        const TASK: &str = "reading the prompt";
        let mut began = self.prompt_began.lock().unwrap_or_else(PoisonError::into_inner);
        if done == 0 {
            *began = Instant::now();
            return;
        }
        self.advance(TOKENS_BAR, TASK, done as u64, total as u64);
        // The bar's own estimate needs many updates, and a prompt has few passes.
        let left = began.elapsed().mul_f64(total.saturating_sub(done) as f64 / done as f64);
        self.bars().get(TASK).inspect(|bar| bar.set_prefix(format!("{:#}", HumanDuration(left))));
    }

    fn interrupted(&self) -> bool {
        self.signal.load(Relaxed) != 0 || self.called_off.load(Relaxed)
    }
}

/// The columns that tables on standard output must fit: the terminal's, else `COLUMNS`, else any number.
pub fn output_width() -> usize {
    let of_terminal = console::Term::stdout().size_checked().map(|(_rows, columns)| columns.into());
    let asked = || dirs::env_text("COLUMNS")?.parse().ok().filter(|&columns| columns > 0);
    of_terminal.or_else(asked).unwrap_or(layout::UNLIMITED)
}

/// Spells out control characters, so that text from a file or a model cannot drive the terminal.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        if character.is_control() && !matches!(character, '\n' | '\t') {
            shown.extend(character.escape_default());
        } else {
            shown.push(character);
        }
    }
    shown
}
