//! What the targets in `fuzz/` run: all that reads a model's files before a weight is loaded. No normal build has it.

use std::fs::{self, File};
use std::path::Path;

use anyhow::Result;

use crate::draft::Draft;
use crate::format::Gguf;
use crate::hub;
use crate::model::{Model, Source};
pub use crate::serve::fuzzing::Server;
use crate::support::{Refusal, Silent};
use crate::text::Tokenizer;

/// Zeros after a header, in which its tensors can lie. So an input need not carry weights to get past the first checks.
const HOLE_BYTES: u64 = 16 << 20;
const TEXT: &str = "def a(1234):\n\n  größe 长🙂 <|im_end|><think></s>";
const CHECKPOINT_FILES: [&str; 4] = ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"];

/// The tiny target, for which each input is also tried as a draft.
pub struct Readers {
    target: Model,
    target_file: Gguf,
    scratch: tempfile::TempDir,
}

/// What an input was accepted as.
#[derive(Debug, Default, PartialEq)]
pub struct Accepted {
    pub target: bool,
    pub tokenizer: bool,
    pub draft: bool,
}

impl Readers {
    pub fn new() -> Result<Self> {
        let target_file = Gguf::open(&Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/target-q4_k_m.gguf"))?;
        Ok(Self { target: Model::read(&Source::new(&target_file, &[]))?, target_file, scratch: tempfile::tempdir()? })
    }

    /// Reads the bytes as a whole GGUF file, and then as the header of a longer one.
    pub fn gguf(&self, bytes: &[u8]) -> Result<Accepted> {
        let path = self.scratch.path().join("input.gguf");
        fs::write(&path, bytes)?;
        self.read(&path);
        File::options().write(true).open(&path)?.set_len(bytes.len() as u64 + HOLE_BYTES)?;
        Ok(self.read(&path))
    }

    /// Imports a checkpoint, and reads the result. The bytes are its three JSON files, a line each, then its weights.
    pub fn checkpoint(&self, bytes: &[u8]) -> Result<Accepted> {
        let (folder, mut parts) = (self.scratch.path(), bytes.splitn(CHECKPOINT_FILES.len(), |&byte| byte == b'\n'));
        for name in CHECKPOINT_FILES {
            fs::write(folder.join(name), parts.next().unwrap_or_default())?;
        }
        let import = folder.join("import.gguf");
        Ok(hub::convert(folder, &import, &Silent).map(|()| self.read(&import)).unwrap_or_default())
    }

    fn read(&self, path: &Path) -> Accepted {
        let Some(file) = unless_refused(Gguf::open(path)) else { return Accepted::default() };
        let target = unless_refused(Model::read(&Source::new(&file, &[])));
        if let Some(target) = &target {
            target.describe();
            unless_refused(Draft::built_in(target, &file, &[], &Silent)).as_ref().map(Draft::describe);
        }
        let tokenizer = unless_refused(Tokenizer::from_gguf(&file, &Silent));
        let draft = unless_refused(Draft::read(&file, &[], (&self.target, &self.target_file), &Silent));
        Accepted {
            target: target.is_some(),
            tokenizer: tokenizer.and_then(|tokenizer| unless_refused(tokenizer.encode_raw(TEXT))).is_some(),
            draft: draft.as_ref().map(Draft::describe).is_some(),
        }
    }
}

/// A bad file is the user's to mend, so any other kind of error is a finding.
#[track_caller]
fn unless_refused<T>(outcome: Result<T>) -> Option<T> {
    outcome.map_err(|error| assert!(error.is::<Refusal>(), "not a refusal: {error:#}")).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_header_without_weights_reaches_every_reader() {
        let readers = Readers::new().unwrap();
        let read = |name: &str| readers.gguf(&fs::read(format!("tests/fixtures/{name}.gguf")).unwrap()[..200_000]);
        assert_eq!(read("target-q4_k_m").unwrap(), Accepted { target: true, tokenizer: true, draft: true });
        assert_eq!(read("dflash-q8_0").unwrap(), Accepted { target: false, tokenizer: true, draft: true });
        assert_eq!(read("llama").unwrap(), Accepted { target: true, tokenizer: true, draft: false });
        assert_eq!(readers.gguf(b"GGUF").unwrap(), Accepted::default());
    }
}
