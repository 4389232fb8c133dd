//! The prompt: an argument, a file or standard input, read as people really save text.

use std::fs::File;
use std::io::{self, IsTerminal, Read};
use std::os::fd::AsFd;
use std::os::unix::fs::FileTypeExt;
use std::path::Path;

use anyhow::Result;

use crate::support::{Monitor, Refusal, refuse};

const MAX_BYTES: usize = 16 << 20;

/// The argument, the file, or both with a blank line between. With neither, piped input.
pub fn read_prompt(argument: Option<&str>, file: Option<&Path>, monitor: &dyn Monitor) -> Result<String> {
    let standard_input = Path::new("-");
    if argument.is_none() && file.is_none() && io::stdin().is_terminal() {
        refuse!("no prompt: give one as an argument, with --file, or through a pipe");
    }
    let file = file.or(argument.is_none().then_some(standard_input));
    let from_file = file.map(read_text).transpose()?;
    if !file.is_some_and(|file| file == standard_input || file == "/dev/stdin") && has_unread_input() {
        monitor.notice("standard input is not read; add --file - to make it part of the prompt");
    }
    match (argument.filter(|argument| !argument.is_empty()), from_file) {
        (Some(argument), Some(text)) => Ok(format!("{argument}\n\n{text}")),
        (Some(argument), None) => Ok(argument.to_owned()),
        (None, Some(text)) => Ok(text),
        (None, None) => refuse!("the prompt is empty"),
    }
}

/// `-` is standard input.
pub fn read_text(path: &Path) -> Result<String> {
    let name = if path == "-" { "standard input".into() } else { path.to_string_lossy() };
    let read = || {
        let source: Box<dyn Read> = if path == "-" { Box::new(io::stdin()) } else { Box::new(File::open(path)?) };
        let mut bytes = Vec::new();
        source.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes)?;
        io::Result::Ok(bytes)
    };
    let text = read().map_err(|error| format!("cannot be read: {error}")).and_then(|bytes| decode(&bytes));
    text.map_err(|cause| Refusal(format!("{name} {cause}")).into())
}

/// An error completes a sentence that begins with the file's name.
fn decode(bytes: &[u8]) -> Result<String, String> {
    if bytes.len() > MAX_BYTES {
        return Err(format!("is larger than the limit of {} MiB", MAX_BYTES >> 20));
    }
    let text = match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes)?,
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes)?,
        _ if bytes.contains(&0) => return Err(NOT_TEXT.to_owned()),
        _ => String::from_utf8(bytes.to_vec()).map_err(|error| {
            let line = 1 + bytes[..error.utf8_error().valid_up_to()].iter().filter(|&&byte| byte == b'\n').count();
            format!("is not text in UTF-8 (see line {line}); save it as UTF-8")
        })?,
    };
    // A lone CR ends a line only in a file that has no other line endings.
    let line_end = if text.contains('\n') { "\r\n" } else { "\r" };
    let text = text.trim_start_matches('\u{feff}').replace(line_end, "\n");
    if text.contains('\0') {
        Err(NOT_TEXT.to_owned())
    } else if text.is_empty() {
        Err("is empty".to_owned())
    } else {
        Ok(text)
    }
}

const NOT_TEXT: &str = "is not text: it holds NUL bytes. If it is UTF-16 with no byte-order mark, save it as UTF-8";

fn utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Result<String, String> {
    let (pairs, odd) = bytes.as_chunks();
    let text = char::decode_utf16(pairs.iter().copied().map(unit)).collect::<Result<String, _>>();
    text.ok().filter(|_| odd.is_empty()).ok_or_else(|| "is not text: it begins as UTF-16, but is damaged".to_owned())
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
