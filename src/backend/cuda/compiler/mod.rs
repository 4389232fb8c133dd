//! Compiles CUDA source at run time with NVRTC, and keeps the results on disk.

mod nvrtc;
mod search;
mod store;
mod target;
#[cfg(test)]
mod tests;
mod wheel;

use std::iter;
use std::path::Path;
use std::sync::{Mutex, mpsc};
use std::thread;

use anyhow::{Context, Result};

pub use self::nvrtc::Rejected;
use self::nvrtc::{Compiled, Nvrtc};
use self::search::Installation;
pub use self::store::Key;
use self::store::Store;
use self::target::Need;
pub use self::target::{TURING, Target};
use crate::support::{Monitor, dirs, waiting, workers};

/// NVRTC recurses deeply on unrolled templates, and expects a main thread's stack.
pub const WORKER_STACK_BYTES: usize = 32 << 20;
/// A copy of NVRTC that suits a card and its driver. The library is loaded only when something must be compiled.
pub struct Compiler {
    installation: Installation,
    pub store: Store,
}

impl Compiler {
    /// Finds a suitable NVRTC, or fetches one. `driver_version` is as the driver reports it (13000 for 13.0), and
    /// `None` when the code will not be run.
    pub fn find(target: Target, driver_version: Option<u32>, monitor: &dyn Monitor) -> Result<Self> {
        let store = Store::new(dirs::cache().ok().map(|cache| cache.join("kernels")));
        let installation = search::find(Need { target, driver_version }, &store, monitor)?;
        Ok(Self { installation, store })
    }

    /// Major and minor version.
    pub fn version(&self) -> (u32, u32) {
        self.installation.version
    }

    pub fn path(&self) -> &Path {
        &self.installation.path
    }

    /// Compiles one module, without the cache. A failure carries the compiler's messages.
    pub fn compile(&self, name: &str, source: &str, target: Target) -> Result<Compiled> {
        Nvrtc::load(self.path())?.compile(name, source, target)
    }

    /// The image of each `(name, source)`, in order: from the cache, or else compiled in parallel and cached.
    pub fn build_cached(
        &self,
        modules: &[(String, String)],
        target: Target,
        monitor: &dyn Monitor,
    ) -> Result<Vec<Vec<u8>>> {
        let keys: Vec<Key> = modules.iter().map(|(_, source)| self.key(source, target)).collect();
        let cached: Vec<_> = keys.iter().map(|key| self.store.read(key)).collect();
        if let Some(Err(damage)) = cached.iter().find(|entry| entry.is_err()) {
            monitor.notice(&format!("the kernel cache is damaged, so kernels are compiled again: {damage:#}"));
        }
        let mut images: Vec<_> = cached.into_iter().map(|entry| entry.ok().flatten()).collect();
        let _turn = if images.contains(&None) { self.store.take_turn(monitor)? } else { None };
        for (image, key) in images.iter_mut().zip(&keys).filter(|(image, _)| image.is_none()) {
            *image = self.store.read(key).ok().flatten();
        }
        let missing: Vec<_> = modules.iter().enumerate().filter(|(at, _)| images[*at].is_none()).collect();
        if !missing.is_empty() {
            let (count, (major, minor)) = (missing.len(), self.version());
            let noun = if count == 1 { "module" } else { "modules" };
            monitor.notice(&format!("compiling {count} kernel {noun} for {target} with NVRTC {major}.{minor}"));
            let mut warned = false;
            compile_in_parallel(Nvrtc::load(self.path())?, missing, target, monitor, |at, image| {
                if let Err(error) = self.store.write(&keys[at], &image)
                    && !std::mem::replace(&mut warned, true)
                {
                    monitor.notice(&format!("kernels cannot be cached, so each start will compile them: {error:#}"));
                }
                images[at] = Some(image);
            })?;
        }
        Ok(images.into_iter().map(|image| image.expect("each module was cached or compiled")).collect())
    }

    /// NVRTC does not report its patch level, but the library's size tells patch releases apart.
    pub fn identity(&self) -> String {
        format!("{:?} {}", self.version(), self.installation.stamp.bytes)
    }

    pub fn key(&self, source: &str, target: Target) -> Key {
        Key::new("kernel", &[&self.identity(), &target.options().join(" "), source])
    }
}

/// Hands each image to `finished` as it is ready. After a failure or an interruption no module is started, but those
/// under way are waited for: NVRTC cannot be cancelled, nor be left running while the process runs its destructors.
fn compile_in_parallel(
    nvrtc: Nvrtc,
    mut modules: Vec<(usize, &(String, String))>,
    target: Target,
    monitor: &dyn Monitor,
    mut finished: impl FnMut(usize, Vec<u8>),
) -> Result<()> {
    let workers = workers::count().min(modules.len());
    // The longest goes first, so that it is not left to run alone at the end.
    modules.sort_by_key(|(_, (_, source))| source.len());
    let queue = Mutex::new(modules);
    let take = || queue.lock().ok()?.pop();
    thread::scope(|scope| {
        let (sender, results) = mpsc::channel();
        for sender in iter::repeat_n(sender, workers) {
            let work = move || {
                while let Some((at, (name, source))) = take()
                    && sender.send((at, nvrtc.compile(name, source, target))).is_ok()
                {}
            };
            let builder = thread::Builder::new().stack_size(WORKER_STACK_BYTES);
            builder.spawn_scoped(scope, work).context("cannot start a compiler thread")?;
        }
        while let Some((at, compiled)) = waiting::receive(&results, monitor)? {
            finished(at, compiled?.image);
        }
        Ok(())
    })
}
