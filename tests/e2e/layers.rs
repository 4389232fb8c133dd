//! The table of layers in `docs/architecture.md` is true: imports point down it.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

fn sources(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let files = entries.flat_map(|path| if path.is_dir() { sources(&path) } else { vec![path] });
    files.filter(|path| path.extension().is_some_and(|extension| extension == "rs")).collect()
}

/// The names that follow `prefix` in a file's code. Comments may link to anything.
fn imports(file: &Path, prefix: &str) -> BTreeSet<String> {
    let text = fs::read_to_string(file).unwrap();
    let code = text.lines().filter(|line| !line.trim_start().starts_with("//"));
    let name = |rest: &str| rest.chars().take_while(|&letter| letter.is_alphanumeric() || letter == '_').collect();
    code.flat_map(|line| line.split(prefix).skip(1).map(name)).collect()
}

#[test]
fn imports_point_down_the_table() {
    let page = fs::read_to_string("docs/architecture.md").unwrap();
    let layers = Vec::from_iter(page.lines().filter_map(|line| line.strip_prefix("| `src/")?.split('`').next()));
    let folders = fs::read_dir("src").unwrap().map(|entry| entry.unwrap().path()).filter(|path| path.is_dir());
    for folder in folders {
        let own = layers.iter().position(|layer| folder.ends_with(layer));
        let allowed = &layers[own.unwrap_or_else(|| panic!("the table lacks {}", folder.display()))..];
        for file in sources(&folder) {
            for name in imports(&file, "crate::") {
                assert!(allowed.contains(&&*name), "{} imports crate::{name}, which is not below it", file.display());
            }
        }
    }
}
