//! What to compile for, and which copies of NVRTC can do that.

use std::fmt;

use anyhow::{Result, ensure};

/// Of NVRTC and of the driver.
pub const OLDEST_MAJOR: u32 = 12;
/// The oldest architecture that every NVRTC compiles for: 13 has dropped Volta.
pub const TURING: u32 = 75;

/// What to compile for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Target {
    /// The compute capability without its dot, such as 90.
    pub arch: u32,
    /// Allow the instructions that only this architecture has: the `a` of `sm_90a`.
    pub specific: bool,
    /// Stop at PTX, which the driver compiles for any later card.
    pub ptx: bool,
}

impl Target {
    /// FMA contraction is off, so that two instances of one template round alike.
    pub fn options(self) -> [String; 4] {
        ["--std=c++17", "--fmad=false", "--ptxas-options=-v", &format!("--gpu-architecture={self}")].map(str::to_owned)
    }
}

impl fmt::Display for Target {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let family = if self.ptx { "compute" } else { "sm" };
        write!(formatter, "{family}_{}{}", self.arch, if self.specific { "a" } else { "" })
    }
}

/// What a copy must be able to do.
#[derive(Clone, Copy, Debug)]
pub struct Need {
    pub target: Target,
    pub driver_version: Option<u32>,
}

impl Need {
    pub fn driver(self) -> Option<(u32, u32)> {
        self.driver_version.map(|version| (version / 1000, version % 1000 / 10))
    }

    /// Fails with the reason why an NVRTC of this version, with these architectures, will not do.
    pub fn admit(self, version: (u32, u32), archs: &[u32]) -> Result<()> {
        let name = format!("NVRTC {}.{}", version.0, version.1);
        ensure!(version.0 >= OLDEST_MAJOR, "{name} is older than {OLDEST_MAJOR}.0");
        let hint = if self.target.arch < TURING && version.0 > OLDEST_MAJOR { ": Volta needs NVRTC 12" } else { "" };
        ensure!(archs.contains(&self.target.arch), "{name} cannot compile for {}{hint}", self.target);
        if let Some(driver @ (major, minor)) = self.driver() {
            // A cubin runs on any driver of its major version, but a driver reads no PTX newer than itself.
            let fits = if self.target.ptx { version <= driver } else { version.0 <= major };
            ensure!(fits, "{name} is too new for this driver, which supports CUDA {major}.{minor}");
        }
        Ok(())
    }
}
