//! The commands of llama.cpp that turn what we cannot load into a GGUF file that we can.

use std::borrow::Cow;
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::address::Repository;
use crate::format::Gguf;
use crate::support::refuse;

/// A word that a shell reads back unchanged, and that no program takes for a flag.
fn word(path: &Path) -> String {
    let text = path.to_string_lossy();
    let text = if text.starts_with('-') { Cow::Owned(format!("./{text}")) } else { text };
    // Only a NUL cannot be quoted, and no path holds one.
    shlex::try_quote(&text).unwrap_or_default().into_owned()
}

/// Where a checkpoint is.
#[derive(Clone, Copy)]
pub enum Origin<'a> {
    Folder(&'a Path),
    Hub(&'a Repository),
}

impl Origin<'_> {
    /// The commands that bring the checkpoint onto this machine, and its folder there.
    fn local_copy(self) -> (String, String) {
        match self {
            Self::Folder(folder) => (String::new(), word(folder)),
            Self::Hub(Repository { owner, name, revision }) => {
                let folder = word(name.as_ref());
                (format!("\n    hf download {owner}/{name} --revision {revision} --local-dir {folder}"), folder)
            }
        }
    }

    pub fn convert_commands(self) -> String {
        let (download, folder) = self.local_copy();
        format!(
            "Convert it with llama.cpp, and run model-Q8_0.gguf:{download}\n    \
             python convert_hf_to_gguf.py {folder} --outtype q8_0 --outfile model-Q8_0.gguf"
        )
    }

    /// For a LoRA adapter as PEFT saves it.
    pub fn adapter_advice(self) -> String {
        let (download, folder) = self.local_copy();
        format!(
            "it is a LoRA adapter, which draftree does not apply. Merge it into a GGUF file of its base model with \
             llama.cpp, and run merged.gguf:{download}\n    \
             python convert_lora_to_gguf.py {folder} --outfile adapter.gguf{}",
            export_lora("BASE.gguf".as_ref(), &["adapter.gguf".into()])
        )
    }
}

fn export_lora(base: &Path, adapters: &[PathBuf]) -> String {
    let adapters = Vec::from_iter(adapters.iter().map(|adapter| word(adapter))).join(",");
    format!("\n    llama-export-lora -m {} --lora {adapters} -o merged.gguf", word(base))
}

/// For adapters that are GGUF files already.
pub fn merge_commands(base: &Path, adapters: &[PathBuf]) -> String {
    format!("Merge it into its base model with llama.cpp, and run merged.gguf:{}", export_lora(base, adapters))
}

/// An adapter has its base model's architecture, and would otherwise be refused for some key that it lacks.
pub fn refuse_adapter(file: &Gguf) -> Result<()> {
    if file.has_key("adapter.type") {
        let commands = merge_commands("BASE.gguf".as_ref(), &[file.path().to_owned()]);
        refuse!("{} is a LoRA adapter, which draftree does not apply. {commands}", file.path().display());
    }
    Ok(())
}
