//! Where the user's turns come from: a line editor, or a pipe.

use std::io::{self, BufRead, BufReader, Read};
use std::path::PathBuf;

use anyhow::{Context, Result};
use rustyline::error::ReadlineError;
use rustyline::{Behavior, Cmd, Config, DefaultEditor, KeyCode, KeyEvent, Modifiers};

use super::history;
use crate::cli::Terminal;
use crate::support::{Monitor, Refusal, dirs, plain_text, refuse};

const MAX_LINE_BYTES: u64 = 16 << 20;
const HISTORY_LINES: usize = 1000;

pub struct LineEditor {
    editor: DefaultEditor,
    config: Config,
    history: Option<PathBuf>,
}

impl LineEditor {
    pub fn new(keeps_history: bool, monitor: &dyn Monitor) -> Result<Self> {
        // Editing goes to the terminal itself, so that the answers can be redirected.
        let config = Config::builder().max_history_size(HISTORY_LINES)?.behavior(Behavior::PreferTerm).build();
        let mut editor = DefaultEditor::with_config(config.clone()).context("cannot set up the terminal")?;
        for key in [KeyEvent(KeyCode::Enter, Modifiers::ALT), KeyEvent::ctrl('J')] {
            editor.bind_sequence(key, Cmd::Newline);
        }
        let history = dirs::cache().ok().filter(|_| keeps_history).map(|cache| cache.join("chat-history"));
        if let Some(Err(error)) = history.as_ref().filter(|path| path.exists()).map(|path| editor.load_history(path)) {
            monitor.notice(&format!("going on without the earlier lines: {error}"));
        }
        Ok(Self { editor, config, history })
    }

    /// The next message that is not blank. `None` at Ctrl-D.
    pub fn read(&mut self, terminal: &Terminal) -> Result<Option<String>> {
        loop {
            match self.editor.readline("> ") {
                Ok(line) if line.trim().is_empty() => {}
                Ok(line) => {
                    self.remember(&line, terminal);
                    return Ok(Some(line));
                }
                Err(ReadlineError::Interrupted) => terminal.say_dimmed("Ctrl-D or /quit leaves"),
                Err(ReadlineError::Eof) => return Ok(None),
                Err(ReadlineError::Io(error)) if error.kind() == io::ErrorKind::InvalidData => {
                    terminal.say("error: that was not UTF-8")
                }
                Err(error) => return Err(error).context("cannot read from the terminal"),
            }
        }
    }

    fn remember(&mut self, line: &str, monitor: &dyn Monitor) {
        let added = self.editor.add_history_entry(line).map_err(Into::into);
        let stored = added
            .and_then(|_| self.history.iter().try_for_each(|path| history::append(path, line, &self.config, monitor)));
        if let (Err(error), Some(path)) = (&stored, &self.history) {
            monitor.notice(&format!("typed lines will not be kept in {}: {error:#}", path.display()));
            self.history = None;
        }
    }
}

/// The lines of standard input that are not blank, each as soon as it has come.
pub fn piped_lines() -> impl Iterator<Item = Result<String>> {
    let mut input = BufReader::new(plain_text::transcoded(io::stdin()));
    let lines = (1..).map_while(move |number| {
        let mut line = Vec::new();
        match input.by_ref().take(MAX_LINE_BYTES + 1).read_until(b'\n', &mut line) {
            Ok(0) => None,
            Ok(_) => Some(text_of(line, number)),
            Err(error) => Some(Err(error).context("cannot read standard input")),
        }
    });
    lines.filter(|line| !line.as_ref().is_ok_and(|line| line.trim().is_empty()))
}

fn text_of(line: Vec<u8>, number: usize) -> Result<String> {
    if line.len() as u64 > MAX_LINE_BYTES {
        refuse!("line {number} of standard input is longer than the limit of {} MiB", MAX_LINE_BYTES >> 20);
    }
    let text = String::from_utf8(line).map_err(|_| Refusal(format!("line {number} of standard input is not UTF-8")))?;
    Ok(text.trim_end_matches(['\r', '\n']).to_owned())
}
