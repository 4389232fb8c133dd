//! Gets NVRTC from NVIDIA's Python wheel, through the user's own pip, which knows their index and proxy.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::thread;

use anyhow::{Context, Result, bail, ensure};
use sha2::{Digest, Sha256};

use super::target::Need;
use crate::support::disk::{Lock, entries_starting};
use crate::support::waiting::POLL;
use crate::support::{Monitor, dirs};

/// The last release that compiles for Volta, and whose cubins run on every driver from 525 on.
pub const REQUIREMENT: &str = "nvidia-cuda-nvrtc-cu12==12.9.86";
const VERSION: (u32, u32) = (12, 9);
const ARCHS: [u32; 19] = [50, 52, 53, 60, 61, 62, 70, 72, 75, 80, 86, 87, 89, 90, 100, 101, 103, 120, 121];
const DIRECTORY: &str = "nvrtc-12.9.86";
const LIBRARY: &str = "libnvrtc.so.12";
const BUILTINS: &str = "libnvrtc-builtins.so.12.9";

struct Wheel {
    processor: &'static str,
    megabytes: u32,
    sha256: &'static str,
    /// Names and sizes. The library comes last, so that it is never there without its builtins.
    files: [(&'static str, u64); 2],
}

const WHEELS: [Wheel; 2] = [
    Wheel {
        processor: "x86_64",
        megabytes: 90,
        sha256: "210cf05005a447e29214e9ce50851e83fc5f4358df8b453155d5e1918094dcb4",
        files: [(BUILTINS, 7_202_760), (LIBRARY, 106_244_480)],
    },
    Wheel {
        processor: "aarch64",
        megabytes: 45,
        sha256: "096d4de6bda726415dfaf3198d4f5c522b8e70139c97feef5cd2ca6d4cd9cead",
        files: [(BUILTINS, 7_202_600), (LIBRARY, 101_718_688)],
    },
];

fn wheel() -> Result<&'static Wheel> {
    let processor = std::env::consts::ARCH;
    WHEELS
        .iter()
        .find(|wheel| wheel.processor == processor)
        .with_context(|| format!("there is no wheel for {processor}"))
}

/// Fails with the reason why fetching the wheel would not help.
pub fn suits(need: Need) -> Result<()> {
    need.admit(VERSION, &ARCHS)
}

/// The library, if it was fetched earlier and is still whole. Loading one that is cut short would crash.
pub fn installed() -> Option<PathBuf> {
    let directory = dirs::cache().ok()?.join(DIRECTORY);
    let whole = |(name, bytes): &(&str, u64)| directory.join(name).metadata().is_ok_and(|file| file.len() == *bytes);
    wheel().ok()?.files.iter().all(whole).then(|| directory.join(LIBRARY))
}

/// Downloads the wheel, checks it, and unpacks the two libraries into our cache.
pub fn fetch(monitor: &dyn Monitor) -> Result<PathBuf> {
    ensure!(!dirs::offline(), "HF_HUB_OFFLINE forbids downloads");
    let wheel = wheel()?;
    let directory = std::path::absolute(dirs::cache()?.join(DIRECTORY))?;
    let _lock = Lock::acquire(&directory.join("lock"), "fetching NVRTC", monitor)?;
    if let Some(library) = installed() {
        return Ok(library);
    }
    let pip = find_pip().context("pip is not installed (the package is python3-pip on most systems)")?;
    monitor.notice(&format!(
        "no suitable NVRTC (NVIDIA's kernel compiler) is installed; fetching {REQUIREMENT} ({} MB) with pip, into {}",
        wheel.megabytes,
        directory.display()
    ));
    for abandoned in entries_starting(&directory, "download") {
        let _ = fs::remove_dir_all(abandoned);
    }
    let scratch = tempfile::Builder::new().prefix("download").tempdir_in(&directory)?;
    let archive = download(pip, scratch.path(), monitor)?;
    unpack(wheel, &archive, &directory)?;
    Ok(directory.join(LIBRARY))
}

fn pip_command(words: &[&str], directory: &Path) -> Command {
    let mut command = Command::new(words[0]);
    // `python -m` imports from the current directory, which should not be one that strangers can write to.
    command.args(&words[1..]).current_dir(directory).stdin(Stdio::null());
    command
}

fn find_pip() -> Option<&'static [&'static str]> {
    let spellings: [&[&str]; 3] = [&["python3", "-m", "pip"], &["pip3"], &["pip"]];
    let runs =
        |words| pip_command(words, Path::new("/")).arg("--version").output().is_ok_and(|run| run.status.success());
    spellings.into_iter().find(|words| runs(words))
}

fn download(pip: &[&str], scratch: &Path, monitor: &dyn Monitor) -> Result<PathBuf> {
    let log = scratch.join("pip.log");
    let mut child = pip_command(pip, scratch)
        .args(["download", "--no-deps", "--only-binary=:all:", "--dest", ".", REQUIREMENT])
        .env("TMPDIR", scratch)
        .env("PIP_NO_INPUT", "1")
        .env("PIP_DISABLE_PIP_VERSION_CHECK", "1")
        .stdout(Stdio::null())
        .stderr(File::create(&log)?)
        .spawn()
        .context("cannot run pip")?;
    let status = loop {
        if monitor.interrupted() {
            child.kill()?;
        }
        match child.try_wait()? {
            Some(status) => break status,
            None => thread::sleep(POLL),
        }
    };
    if !status.success() {
        let complaints = String::from_utf8_lossy(&fs::read(&log)?).into_owned();
        bail!("pip failed ({status}): {}", complaints.trim_end().lines().last().unwrap_or("it gave no reason"));
    }
    entries_starting(scratch, "nvidia_cuda_nvrtc").pop().context("pip saved no wheel")
}

fn unpack(wheel: &Wheel, archive: &Path, directory: &Path) -> Result<()> {
    let mut hash = Sha256::new();
    io::copy(&mut File::open(archive)?, &mut hash)?;
    let found = format!("{:x}", hash.finalize());
    ensure!(found == wheel.sha256, "the wheel that pip gave has SHA-256 {found}, not {}", wheel.sha256);
    let mut zip = zip::ZipArchive::new(File::open(archive)?)?;
    for (name, _) in wheel.files {
        let unpacked = archive.with_file_name(name);
        let mut file = File::create(&unpacked)?;
        io::copy(&mut zip.by_name(&format!("nvidia/cuda_nvrtc/lib/{name}"))?, &mut file)
            .and_then(|_| file.sync_all())
            .with_context(|| format!("cannot write {}", unpacked.display()))?;
        fs::rename(unpacked, directory.join(name))?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn another_wheel_than_the_pinned_one_is_not_unpacked() {
        let (scratch, directory) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let archive = scratch.path().join("other.whl");
        let mut zip = zip::ZipWriter::new(File::create(&archive).unwrap());
        for name in [BUILTINS, LIBRARY] {
            zip.start_file(format!("nvidia/cuda_nvrtc/lib/{name}"), zip::write::SimpleFileOptions::default()).unwrap();
        }
        zip.finish().unwrap();
        let error = unpack(&WHEELS[0], &archive, directory.path()).unwrap_err();
        assert!(error.to_string().contains("SHA-256"), "{error}");
        assert!(entries_starting(directory.path(), "").is_empty());
    }
}
