//! The tests that compile need `DRAFTREE_NVRTC`, but no GPU.

use std::fs;
use std::io::Write;

use super::search::examine;
use super::*;
use crate::support::{Interrupted, Silent};

const HOPPER: Target = Target { arch: 90, specific: true, ptx: false };
const TURING_PTX: Target = Target { arch: 75, specific: false, ptx: true };

#[derive(Default)]
struct Notices(Mutex<Vec<String>>);

impl Monitor for Notices {
    fn notice(&self, message: &str) {
        self.0.lock().unwrap().push(message.to_owned());
    }
}

fn compiler(cache: &Path) -> Option<Compiler> {
    let Some(path) = dirs::env_path("DRAFTREE_NVRTC") else {
        // Written to the stream itself, because the test runner hides what passing tests print.
        let test = thread::current().name().unwrap_or_default().to_owned();
        writeln!(std::io::stderr(), "SKIPPED {test}: DRAFTREE_NVRTC is not set").unwrap();
        return None;
    };
    let installation = examine(&path, Need { target: HOPPER, driver_version: None }).unwrap();
    Some(Compiler { installation, store: Store::new(Some(cache.to_owned())) })
}

fn module(name: &str) -> (String, String) {
    (format!("{name}.cu"), format!(r#"extern "C" __global__ void {name}(float* x) {{ x[0] = x[1] * x[2] + x[3]; }}"#))
}

/// Builds two modules, checks that each image is the right one, and returns the notices.
fn build(compiler: &Compiler, target: Target) -> Vec<String> {
    let (names, notices) = (["first", "the_longer_second"], Notices::default());
    let images = compiler.build_cached(&names.map(module), target, &notices).unwrap();
    assert_eq!(images.len(), 2);
    for (image, name) in images.iter().zip(names) {
        assert_eq!(image.starts_with(b"\x7fELF"), !target.ptx);
        assert!(String::from_utf8_lossy(image).contains(name));
    }
    notices.0.into_inner().unwrap()
}

#[test]
fn a_copy_must_suit_the_card_and_the_driver() {
    let admits = |target, driver_version, version| Need { target, driver_version }.admit(version, &[75, 90]).is_ok();
    assert!(admits(HOPPER, Some(12000), (12, 9)));
    assert!(admits(HOPPER, Some(13000), (13, 2)));
    assert!(admits(HOPPER, None, (13, 2)));
    assert!(!admits(HOPPER, Some(12090), (13, 0)));
    assert!(!admits(HOPPER, Some(13000), (11, 8)));
    let volta = Need { target: Target { arch: 70, ..HOPPER }, driver_version: None };
    assert!(volta.admit((13, 0), &[75, 90]).unwrap_err().to_string().ends_with("Volta needs NVRTC 12"));
    assert!(admits(TURING_PTX, Some(12090), (12, 9)));
    assert!(admits(TURING_PTX, Some(13000), (12, 9)));
    assert!(!admits(TURING_PTX, Some(13000), (13, 2)));
}

#[test]
fn compiles_without_contraction_and_reports_errors() {
    let cache = tempfile::tempdir().unwrap();
    let Some(compiler) = compiler(cache.path()) else { return };
    let (name, source) = module("kernel");
    let ptx = String::from_utf8(compiler.compile(&name, &source, TURING_PTX).unwrap().image).unwrap();
    assert!(ptx.ends_with('\0') && ptx.contains(".target sm_75") && ptx.contains("mul.rn") && !ptx.contains("fma."));
    let error = format!("{:#}", compiler.compile("bad.cu", "\nint x = missing;", HOPPER).unwrap_err());
    assert!(error.contains("bad.cu(2)") && error.contains("missing") && error.contains("sm_90a"), "{error}");
}

#[test]
fn a_second_build_compiles_only_what_changed() {
    let cache = tempfile::tempdir().unwrap();
    let Some(mut compiler) = compiler(cache.path()) else { return };
    assert!(matches!(&build(&compiler, HOPPER)[..], [only] if only.starts_with("compiling 2 ")));
    assert_eq!(build(&compiler, TURING_PTX).len(), 1);
    compiler.installation.version.1 += 1;
    assert_eq!(build(&compiler, HOPPER).len(), 1);
    let notices = Notices::default();
    compiler.build_cached(&["first", "third"].map(module), HOPPER, &notices).unwrap();
    assert!(notices.0.lock().unwrap()[0].starts_with("compiling 1 "));
    // A warm start does not so much as load the library.
    compiler.installation.path = cache.path().join("gone");
    assert!(build(&compiler, HOPPER).is_empty());
}

#[test]
fn a_damaged_cache_gives_a_notice_and_is_mended() {
    let cache = tempfile::tempdir().unwrap();
    let Some(compiler) = compiler(cache.path()) else { return };
    build(&compiler, HOPPER);
    let entries = crate::support::disk::entries_starting(cache.path(), "");
    let good = fs::read(&entries[0]).unwrap();
    let mut flipped = good.clone();
    flipped[good.len() / 2] ^= 1;
    for damaged in [Vec::new(), good[..good.len() - 1].to_vec(), flipped, fs::read(&entries[1]).unwrap()] {
        fs::write(&entries[0], damaged).unwrap();
        let notices = build(&compiler, HOPPER);
        assert!(notices[0].contains("damaged") && notices[1].starts_with("compiling 1 "), "{notices:?}");
        assert!(build(&compiler, HOPPER).is_empty());
    }
}

#[test]
fn a_cache_that_cannot_be_written_gives_one_notice() {
    // Nobody can make a directory inside a file, whereas root ignores permissions.
    let file = tempfile::NamedTempFile::new().unwrap();
    let Some(compiler) = compiler(&file.path().join("kernels")) else { return };
    assert!(matches!(&build(&compiler, HOPPER)[..], [_, last] if last.contains("cannot be cached")));
    assert!(build(&compiler, HOPPER).is_empty() && !compiler.store.is_all_saved());
}

#[test]
fn four_cold_starts_share_the_cache() {
    let cache = tempfile::tempdir().unwrap();
    let Some(compiler) = compiler(cache.path()) else { return };
    let starts = thread::scope(|scope| {
        [(); 4].map(|()| scope.spawn(|| build(&compiler, HOPPER))).map(|start| start.join().unwrap())
    });
    assert!(matches!(&starts.concat()[..], [only] if only.starts_with("compiling 2 ")), "{starts:?}");
    assert_eq!(fs::read_dir(cache.path()).unwrap().count(), 2);
    assert!(build(&compiler, HOPPER).is_empty());
}

#[test]
fn a_build_can_be_interrupted_or_fail() {
    struct Impatient;
    impl Monitor for Impatient {
        fn interrupted(&self) -> bool {
            true
        }
    }
    let cache = tempfile::tempdir().unwrap();
    let Some(compiler) = compiler(cache.path()) else { return };
    assert!(compiler.build_cached(&[module("first")], HOPPER, &Impatient).unwrap_err().is::<Interrupted>());
    let error = compiler.build_cached(&[module("not a name")], HOPPER, &Silent).unwrap_err();
    assert!(error.to_string().contains("not a name.cu"), "{error}");
}
