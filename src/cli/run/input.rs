//! The prompt: an argument, files and standard input, read as people really save text.

use std::fs::{self, File};
use std::io::{self, IsTerminal};
use std::iter::successors;
use std::os::fd::AsFd;
use std::os::unix::fs::FileTypeExt;
use std::os::unix::process::parent_id;
use std::path::{Path, PathBuf};
use std::process;

use anyhow::Result;

use crate::support::{Monitor, plain_text, refuse};

const MAX_BYTES: u64 = 16 << 20;
/// After so many milliseconds of silence, the user hears what the program is waiting for.
const PATIENCE: i32 = 1000;

/// The argument, each file, and then what is `piped` in, with blank lines between.
pub fn read_prompt(argument: Option<&str>, files: &[PathBuf], piped: Option<String>) -> Result<String> {
    if argument.is_none() && files.is_empty() && piped.is_none() {
        match io::stdin().is_terminal() {
            true => refuse!("no prompt: give one as an argument, with --file, or through a pipe"),
            false => return read_text("-".as_ref()),
        }
    }
    let argument = argument.filter(|argument| !argument.is_empty()).map(|argument| Ok(argument.to_owned()));
    let parts = argument.into_iter().chain(files.iter().map(|file| read_text(file))).chain(piped.map(Ok));
    match parts.collect::<Result<Vec<_>>>()? {
        parts if parts.is_empty() => refuse!("the prompt is empty"),
        parts => Ok(parts.join("\n\n")),
    }
}

/// `-` is standard input.
pub fn read_text(path: &Path) -> Result<String> {
    let text = plain_text::read(path, MAX_BYTES)?;
    if text.is_empty() {
        refuse!("{} is empty", plain_text::name(path));
    }
    Ok(text)
}

pub fn names_standard_input(path: &Path) -> bool {
    ["-", "/dev/stdin", "/dev/fd/0"].iter().any(|name| path == *name)
}

/// What a pipe or a redirected file holds, unless that is only white space.
pub fn read_piped(monitor: &dyn Monitor) -> Result<Option<String>> {
    let Ok(about) = io::stdin().as_fd().try_clone_to_owned().and_then(|copy| File::from(copy).metadata()) else {
        return Ok(None);
    };
    let kind = about.file_type();
    if !(kind.is_file() || kind.is_fifo() || kind.is_socket()) {
        return Ok(None);
    }
    let mut watched = libc::pollfd { fd: libc::STDIN_FILENO, events: libc::POLLIN, revents: 0 };
    // SAFETY: the pointer is to one valid `pollfd`, and the count says so.
    if unsafe { libc::poll(&mut watched, 1, PATIENCE) } == 0 {
        // Node.js gives every child a socket, and leaves it open whether or not it has anything to send.
        if kind.is_socket() || is_session_input() {
            monitor.notice("going on without standard input, which is silent; --file - waits for it");
            return Ok(None);
        }
        monitor.notice("waiting for standard input, which is part of the prompt; add </dev/null to do without it");
    }
    Ok(Some(plain_text::read("-".as_ref(), MAX_BYTES)?).filter(|text| !text.trim().is_empty()))
}

/// Whether standard input is that of a whole session, which ssh or a job's runner holds open and may never write to. In a
/// pipeline, the shell that has made the pipe keeps no end of it.
fn is_session_input() -> bool {
    let input_of = |process: u32| fs::read_link(format!("/proc/{process}/fd/0")).ok();
    let parent_of = |process: &u32| {
        let status = fs::read_to_string(format!("/proc/{process}/status")).ok()?;
        status.lines().find_map(|line| line.strip_prefix("PPid:")?.trim().parse().ok())
    };
    let (pipe, parent) = (input_of(process::id()), parent_id());
    let Some(maker) = successors(Some(parent), parent_of).find(|&ancestor| input_of(ancestor) != pipe) else {
        return pipe.is_some();
    };
    // A maker whose files cannot be listed is another user's process, or lies outside the container.
    let keeps_an_end = fs::read_dir(format!("/proc/{maker}/fd"))
        .map_or(true, |files| files.flatten().any(|file| fs::read_link(file.path()).ok() == pipe));
    maker != parent && keeps_an_end
}
