//! The prompt: an argument, a file or standard input, read as people really save text.

use std::fs::File;
use std::io::{self, IsTerminal};
use std::os::fd::AsFd;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::support::{Monitor, plain_text, refuse};

const MAX_BYTES: u64 = 16 << 20;

/// The argument and then each file, with blank lines between. With none of them, piped input.
pub fn read_prompt(argument: Option<&str>, files: &[PathBuf], monitor: &dyn Monitor) -> Result<String> {
    let piped = [PathBuf::from("-")];
    let files = if argument.is_some() || !files.is_empty() {
        files
    } else if io::stdin().is_terminal() {
        refuse!("no prompt: give one as an argument, with --file, or through a pipe");
    } else {
        &piped
    };
    let argument = argument.filter(|argument| !argument.is_empty()).map(|argument| Ok(argument.to_owned()));
    let parts = argument.into_iter().chain(files.iter().map(|file| read_text(file))).collect::<Result<Vec<_>>>()?;
    if !files.iter().any(|file| file == "-" || file == "/dev/stdin") && has_unread_input() {
        monitor.notice("standard input is not read; add --file - to make it part of the prompt");
    }
    if parts.is_empty() {
        refuse!("the prompt is empty");
    }
    Ok(parts.join("\n\n"))
}

/// `-` is standard input.
pub fn read_text(path: &Path) -> Result<String> {
    let text = plain_text::read(path, MAX_BYTES)?;
    if text.is_empty() {
        refuse!("{} is empty", plain_text::name(path));
    }
    Ok(text)
}

/// A file with something in it, or a pipe that has not been closed empty. Never waits.
pub fn has_unread_input() -> bool {
    let Ok(about) = io::stdin().as_fd().try_clone_to_owned().and_then(|copy| File::from(copy).metadata()) else {
        return false;
    };
    if !about.file_type().is_fifo() {
        return about.is_file() && about.len() > 0;
    }
    let mut watched = libc::pollfd { fd: libc::STDIN_FILENO, events: libc::POLLIN, revents: 0 };
    // SAFETY: the pointer is to one valid `pollfd`, and the count says so.
    unsafe { libc::poll(&mut watched, 1, 0) };
    watched.revents != libc::POLLHUP
}
