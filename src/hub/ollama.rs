//! The models that Ollama has downloaded. Their weights are GGUF files, which we read where they lie and never change.
//!
//! ```text
//! manifests/HOST/NAMESPACE/MODEL/TAG    JSON that lists the model's layers
//! blobs/sha256-HASH                     a layer's bytes
//! ```

use std::env;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::Deserialize;

use super::checksum::is_hash;
use crate::support::{Refusal, dirs, disk, plain_text};

/// Where Ollama's system service keeps its models, as its own installer and as distributions set it up.
const SERVICE_STORES: [&str; 3] =
    ["/usr/share/ollama/.ollama/models", "/var/lib/ollama/.ollama/models", "/var/lib/ollama"];
const WEIGHTS_LAYER: &str = "application/vnd.ollama.image.model";
const MOST_MANIFEST_BYTES: u64 = 1 << 20;

pub struct OllamaModel {
    /// As `ollama list` shows it.
    pub name: String,
    store: PathBuf,
    manifest: PathBuf,
}

#[derive(Deserialize)]
struct Manifest {
    layers: Option<Vec<Layer>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Layer {
    media_type: String,
    digest: String,
}

impl OllamaModel {
    pub fn all() -> Vec<Self> {
        let stores = match dirs::env_path("OLLAMA_MODELS") {
            Some(store) => vec![store],
            None => {
                let own = env::home_dir().map(|home| home.join(".ollama/models"));
                own.into_iter().chain(SERVICE_STORES.map(PathBuf::from)).collect()
            }
        };
        let in_store = |store: PathBuf| {
            let manifests = store.join("manifests");
            disk::files_under(&manifests).into_iter().filter_map(move |manifest| {
                let name = manifest.strip_prefix(&manifests).ok()?.to_str()?;
                let (model, tag) = name.rsplit_once('/').filter(|_| name.matches('/').count() == 3)?;
                Some(Self { name: short_name(&format!("{model}:{tag}")), store: store.clone(), manifest })
            })
        };
        stores.into_iter().flat_map(in_store).collect()
    }

    /// As in Ollama, case does not matter, and a name with no tag means `latest`.
    pub fn find(name: &str) -> Option<Self> {
        let has_tag = name.rsplit('/').next().is_some_and(|last| last.contains(':'));
        let wanted = short_name(&if has_tag { name.to_owned() } else { format!("{name}:latest") });
        Self::all().into_iter().find(|model| model.name.eq_ignore_ascii_case(&wanted))
    }

    pub fn weights(&self) -> Result<PathBuf> {
        let found = weights_of(&self.manifest, &self.store);
        found.map_err(|cause| Refusal(format!("Ollama's {} cannot be used: {cause:#}", self.name)).into())
    }
}

fn short_name(name: &str) -> String {
    let name = name.strip_prefix("registry.ollama.ai/").unwrap_or(name);
    name.strip_prefix("library/").unwrap_or(name).to_owned()
}

fn weights_of(manifest: &Path, store: &Path) -> Result<PathBuf> {
    let text = plain_text::read(manifest, MOST_MANIFEST_BYTES)?;
    let Manifest { layers } =
        serde_json::from_str(&text).with_context(|| format!("{} is damaged", manifest.display()))?;
    let layer = layers.into_iter().flatten().find(|layer| layer.media_type == WEIGHTS_LAYER);
    let digest = layer.context("it has no GGUF weights on this machine")?.digest;
    let hash = digest.strip_prefix("sha256:").filter(|hash| is_hash(hash, 64));
    let blob = store.join(format!("blobs/sha256-{}", hash.context("its manifest names no valid blob")?));
    blob.metadata().with_context(|| format!("cannot open {}", blob.display()))?;
    Ok(blob)
}
