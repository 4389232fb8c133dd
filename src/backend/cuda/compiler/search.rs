//! Chooses a copy of NVRTC.
//!
//! Searching loads libraries of 100 MB and may start Python, so the choice is remembered for as long as its file is
//! unchanged.

use std::collections::HashSet;
use std::env;
use std::fmt::Write;
use std::iter;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, anyhow};
use serde::{Deserialize, Serialize};

use super::nvrtc::Nvrtc;
use super::store::{Key, Store};
use super::target::{Need, OLDEST_MAJOR};
use super::wheel;
use crate::support::disk::entries_starting;
use crate::support::{Monitor, dirs, refuse};

const OVERRIDE: &str = "DRAFTREE_NVRTC";
const LIBRARY_NAMES: [&str; 2] = ["libnvrtc.so.13", "libnvrtc.so.12"];

/// What the user can do to get a suitable copy.
fn remedy(need: Need) -> String {
    let package = match need.driver() {
        Some((..OLDEST_MAJOR, _)) => return "Update the NVIDIA driver to version 525 or later.".to_owned(),
        _ if wheel::suits(need).is_ok() => wheel::REQUIREMENT.to_owned(),
        Some((12, minor)) => format!("'nvidia-cuda-nvrtc-cu12==12.{minor}.*'"),
        Some((major, minor)) => format!("'nvidia-cuda-nvrtc=={major}.{minor}.*'"),
        None => "nvidia-cuda-nvrtc".to_owned(),
    };
    format!(
        "Install it with `python3 -m pip install {package}` (in a virtual environment, if pip asks for one), \
         or set {OVERRIDE} to the libnvrtc.so of a CUDA toolkit. `--device cpu` needs neither."
    )
}

/// Tells whether a file has been replaced.
#[derive(PartialEq, Serialize, Deserialize)]
pub struct Stamp {
    pub bytes: u64,
    modified: i64,
}

impl Stamp {
    fn of(path: &Path) -> Result<Self> {
        let metadata = path.metadata()?;
        Ok(Self { bytes: metadata.len(), modified: metadata.mtime() })
    }
}

/// A copy that has been seen to work.
#[derive(Serialize, Deserialize)]
pub struct Installation {
    pub path: PathBuf,
    pub version: (u32, u32),
    pub stamp: Stamp,
}

pub fn find(need: Need, store: &Store, monitor: &dyn Monitor) -> Result<Installation> {
    let chosen = dirs::env_path(OVERRIDE).map(std::path::absolute).transpose()?;
    let resolved = chosen.as_deref().map(|path| path.canonicalize().unwrap_or_else(|_| path.to_owned()));
    let key = Key::new("nvrtc", &[&format!("{need:?} {resolved:?}")]);
    if let Some(installation) = recall(store, &key) {
        return Ok(installation);
    }
    let installation = match chosen {
        Some(path) => match examine(&path, need) {
            Ok(installation) => installation,
            Err(error) => refuse!(
                "{OVERRIDE} names {}, which will not do: {error:#}\nWith `unset {OVERRIDE}`, a copy that suits is looked for, or fetched.",
                path.display()
            ),
        },
        None => search(need, monitor)?,
    };
    if let Ok(record) = serde_json::to_vec(&installation) {
        // A cache that cannot be written is reported when the kernels are.
        let _ = store.write(&key, &record);
    }
    Ok(installation)
}

fn recall(store: &Store, key: &Key) -> Option<Installation> {
    let installation: Installation = serde_json::from_slice(&store.read(key).ok()??).ok()?;
    (Stamp::of(&installation.path).ok()? == installation.stamp).then_some(installation)
}

/// Loads a copy and tries it, since only a compilation shows that its builtins are in place.
pub fn examine(path: &Path, need: Need) -> Result<Installation> {
    let nvrtc = Nvrtc::load(path)?;
    let version = nvrtc.version()?;
    need.admit(version, &nvrtc.archs()?)?;
    nvrtc.compile("an empty kernel", r#"extern "C" __global__ void empty() {}"#, need.target)?;
    let path = nvrtc.path()?;
    Ok(Installation { stamp: Stamp::of(&path)?, path, version })
}

fn search(need: Need, monitor: &dyn Monitor) -> Result<Installation> {
    let mut passed_over = String::new();
    let mut seen = HashSet::new();
    for path in candidates().filter(|path| seen.insert(path.clone())) {
        monitor.check()?;
        match examine(&path, need) {
            Ok(installation) => return Ok(installation),
            Err(error) => write!(passed_over, "\n  {}: {error:#}", path.display())?,
        }
    }
    let fetched = wheel::suits(need).and_then(|()| examine(&wheel::fetch(monitor)?, need));
    monitor.check()?;
    fetched.map_err(|error| {
        anyhow!(
            "compiling kernels for {} needs NVIDIA's NVRTC library, and no suitable copy was found{passed_over}\n  \
             none could be fetched: {error:#}\n{}",
            need.target,
            remedy(need)
        )
    })
}

/// The copies on this machine, in the order that we prefer. The slower ways of looking come last, and are lazy.
fn candidates() -> impl Iterator<Item = PathBuf> {
    let packages = package_directories().into_iter().chain(iter::once_with(python_path).flatten().flatten());
    let wheels =
        packages.flat_map(|packages| ["nvidia/cu13/lib", "nvidia/cuda_nvrtc/lib"].map(|lib| packages.join(lib)));
    let files =
        toolkit_directories().into_iter().chain(wheels).flat_map(|lib| LIBRARY_NAMES.map(|name| lib.join(name)));
    let from_loader = LIBRARY_NAMES.into_iter().filter_map(|name| Nvrtc::load(Path::new(name)).ok()?.path().ok());
    wheel::installed().into_iter().chain(files).filter_map(|path| path.canonicalize().ok()).chain(from_loader)
}

fn toolkit_directories() -> Vec<PathBuf> {
    let mut roots: Vec<_> = ["CUDA_HOME", "CUDA_PATH"].into_iter().filter_map(dirs::env_path).collect();
    roots.extend(entries_starting(Path::new("/usr/local"), "cuda"));
    roots.push("/opt/cuda".into());
    roots.extend(dirs::env_path("CONDA_PREFIX"));
    roots.iter().flat_map(|root| ["lib64", "lib"].map(|lib| root.join(lib))).collect()
}

/// Where pip installs, as far as can be told without running Python.
fn package_directories() -> Vec<PathBuf> {
    // uv and pipx install our wheel with its dependencies into an environment that is neither active nor on the PATH.
    let mut prefixes = Vec::from_iter(env::current_exe().ok().and_then(|own| Some(own.parent()?.parent()?.to_owned())));
    prefixes.extend(["VIRTUAL_ENV", "CONDA_PREFIX"].into_iter().filter_map(dirs::env_path));
    prefixes.extend(env::home_dir().map(|home| home.join(".local")));
    let path = env::var_os("PATH").unwrap_or_default();
    // A relative entry would have us load code from wherever we happen to be run.
    prefixes
        .extend(env::split_paths(&path).filter(|bin| bin.is_absolute()).filter_map(|bin| bin.parent().map(Into::into)));
    let pythons = prefixes.iter().flat_map(|prefix| entries_starting(&prefix.join("lib"), "python3"));
    pythons.flat_map(|python| ["site-packages", "dist-packages"].map(|packages| python.join(packages))).collect()
}

/// Python's own search path, which knows about shims and `PYTHONPATH`.
fn python_path() -> Result<Vec<PathBuf>> {
    let mut python = Command::new("python3");
    let output = python.args(["-c", r"import sys; print('\n'.join(sys.path))"]).stdin(Stdio::null()).output()?;
    let lines = String::from_utf8(output.stdout).context("Python's path is not UTF-8")?;
    Ok(lines.lines().map(PathBuf::from).filter(|path| path.is_absolute()).collect())
}
