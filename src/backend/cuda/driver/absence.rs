//! Why there is no GPU to use, and what mends that.

use std::fmt;

use super::library;
use super::status::{Status, has_status};
use crate::support::system;

#[derive(Debug)]
pub enum Absence {
    Library,
    /// The context of the driver's own error.
    Start,
    /// The CUDA version that it supports.
    OldDriver(u32),
    OldCard(String),
    NoCard,
}

impl fmt::Display for Absence {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Library => write!(formatter, "no NVIDIA driver was found"),
            Self::Start => write!(formatter, "the NVIDIA driver did not start"),
            Self::OldDriver(version) => {
                let (major, minor) = (version / 1000, version % 1000 / 10);
                write!(formatter, "the NVIDIA driver supports CUDA {major}.{minor}; install driver 525 or later")
            }
            Self::OldCard(name) => {
                write!(formatter, "{name} is too old: compute capability 7.0 (V100, RTX 20) or later is needed")
            }
            Self::NoCard => write!(formatter, "the NVIDIA driver sees no GPU"),
        }
    }
}

impl std::error::Error for Absence {}

/// What to do about an error of [`cards`](super::cards), if anything can be done.
pub fn remedy(error: &anyhow::Error) -> Option<String> {
    let is = |status| has_status(error, status);
    let hidden = std::env::var_os("CUDA_VISIBLE_DEVICES").is_some();
    let stray = || library::path().is_ok_and(|path| !path.starts_with("/usr/lib/wsl"));
    Some(match error.downcast_ref()? {
        Absence::OldCard(_) => return None,
        Absence::Library | Absence::OldDriver(_) => installation(),
        _ if is(Status::CUDA_ERROR_STUB_LIBRARY) => {
            "this is a toolkit's stub: take its folder out of LD_LIBRARY_PATH, or `unset LD_LIBRARY_PATH`".to_owned()
        }
        _ if is(Status::CUDA_ERROR_SYSTEM_DRIVER_MISMATCH) || is(Status::CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE) => {
            "the driver's library and its kernel module differ, as after an update: `sudo reboot`".to_owned()
        }
        _ if hidden => "CUDA_VISIBLE_DEVICES may hide the cards: `unset CUDA_VISIBLE_DEVICES`".to_owned(),
        _ if system::is_wsl() && stray() => {
            "a Linux driver hides that of Windows: `export LD_LIBRARY_PATH=/usr/lib/wsl/lib`, or remove it".to_owned()
        }
        _ if system::is_wsl() || system::is_container() => installation(),
        _ => {
            "`sudo modprobe nvidia_uvm` loads the kernel's modules; `nvidia-smi` should then list the cards".to_owned()
        }
    })
}

fn installation() -> String {
    if system::is_wsl() {
        return "install NVIDIA's newest driver in Windows, none in Linux, then run `wsl --update` in Windows"
            .to_owned();
    }
    if system::is_container() {
        return "with driver 525 or later on the host, start the container with `docker run --gpus all`".to_owned();
    }
    let family = ["ID", "ID_LIKE"].map(|field| system::release(field).unwrap_or_default()).join(" ");
    let commands = [
        ("ubuntu", "sudo ubuntu-drivers install"),
        ("debian", "sudo apt install nvidia-driver libcuda1"),
        ("fedora", "sudo dnf install akmod-nvidia xorg-x11-drv-nvidia-cuda"),
        ("arch", "sudo pacman -S nvidia-open"),
    ];
    match commands.iter().find(|(name, _)| family.split(' ').any(|word| word == *name)) {
        Some((_, command)) => format!("if this machine has an NVIDIA card, run `{command}` and restart"),
        None => "if this machine has an NVIDIA card, install driver 525 or later and restart".to_owned(),
    }
}
