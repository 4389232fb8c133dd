//! The models that Ollama has downloaded. Their weights are GGUF files, which we read where they lie and never change.
//!
//! ```text
//! manifests-v2/HOST/NAMESPACE/MODEL/TAG   a link to a blob: a manifest, or a list of them with one for each runner
//! manifests/HOST/NAMESPACE/MODEL/TAG      the manifest itself, where earlier releases keep it
//! blobs/sha256-HASH                       a layer's bytes
//! ```

use std::env;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::checksum::is_hash;
use super::conversion::merge_commands;
use super::modelfile::Modelfile;
use super::sampling::SamplingSettings;
use crate::support::{Refusal, dirs, disk, plain_text};

/// Where Ollama's system service keeps its models, as its own installer and as distributions set it up.
const SERVICE_STORES: [&str; 3] =
    ["/usr/share/ollama/.ollama/models", "/var/lib/ollama/.ollama/models", "/var/lib/ollama"];
/// The newer folder comes first, because the older one keeps stale manifests for a downgrade.
const MANIFEST_FOLDERS: [&str; 2] = ["manifests-v2", "manifests"];
const DEFAULT_HOSTS: [&str; 2] = ["ollama.com/", "registry.ollama.ai/"];
const LAYER_PREFIX: &str = "application/vnd.ollama.image.";
/// The limit for a manifest, and for each layer of a Modelfile.
const MOST_TEXT_BYTES: u64 = 1 << 20;

pub struct OllamaModel {
    /// As `ollama list` shows it.
    pub name: String,
    store: PathBuf,
    manifest: PathBuf,
}

#[derive(Deserialize)]
struct Manifest {
    layers: Option<Vec<Layer>>,
    /// A list of manifests has these in place of layers.
    manifests: Option<Vec<Variant>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Layer {
    media_type: String,
    digest: String,
}

#[derive(Deserialize)]
struct Variant {
    digest: String,
    runner: Option<String>,
    format: Option<String>,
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
        let mut models: Vec<Self> = Vec::new();
        for model in stores.iter().flat_map(|store| MANIFEST_FOLDERS.map(|folder| Self::under(store, folder))).flatten()
        {
            if !models.iter().any(|earlier| earlier.name.eq_ignore_ascii_case(&model.name)) {
                models.push(model);
            }
        }
        models
    }

    fn under(store: &Path, folder: &str) -> Vec<Self> {
        let folder = store.join(folder);
        let model = |manifest: PathBuf| {
            let name = manifest.strip_prefix(&folder).ok()?.to_str()?;
            let (model, tag) = name.rsplit_once('/').filter(|_| name.matches('/').count() == 3)?;
            Some(Self { name: short_name(&format!("{model}:{tag}")), store: store.to_owned(), manifest })
        };
        disk::files_under(&folder).into_iter().filter_map(model).collect()
    }

    /// As in Ollama, case does not matter, and a name with no tag means `latest`.
    pub fn find(name: &str) -> Option<Self> {
        let has_tag = name.rsplit('/').next().is_some_and(|last| last.contains(':'));
        let wanted = short_name(&if has_tag { name.to_owned() } else { format!("{name}:latest") });
        Self::all().into_iter().find(|model| model.name.eq_ignore_ascii_case(&wanted))
    }

    /// The file of its weights, whether or not the model can be run.
    pub fn weights(&self) -> Result<PathBuf> {
        self.weights_in(&self.layers()?)
    }

    /// Its weights, and all else that its Modelfile sets. A model that would answer as another one is refused.
    pub fn open(&self) -> Result<(PathBuf, Modelfile, SamplingSettings)> {
        let open = || {
            let layers = self.layers()?;
            let weights = self.weights_in(&layers)?;
            let adapters = self.blobs(&layers, "adapter")?;
            if !adapters.is_empty() {
                bail!("it has a LoRA adapter, which draftree does not apply. {}", merge_commands(&weights, &adapters));
            }
            // As in Ollama, the last layer of a kind counts.
            let last = |kind| anyhow::Ok(self.blobs(&layers, kind)?.pop());
            let system = last("system")?.map(|blob| plain_text::read(&blob, MOST_TEXT_BYTES)).transpose()?;
            let parameters = last("params")?.map(|blob| read_json(&blob)).transpose()?;
            let messages = last("messages")?.map(|blob| read_json(&blob)).transpose()?;
            let (modelfile, sampling) = Modelfile::new(system, messages, parameters)
                .with_context(|| format!("its weights alone are {}, but its Modelfile", weights.display()))?;
            Ok((weights, modelfile, sampling))
        };
        open().map_err(|cause| Refusal(format!("Ollama's {} cannot be used: {cause:#}", self.name)).into())
    }

    fn layers(&self) -> Result<Vec<Layer>> {
        let Manifest { layers, manifests } = read_json(&self.manifest)?;
        let Some(mut variants) = manifests.filter(|_| layers.is_none()) else { return Ok(layers.unwrap_or_default()) };
        // Only the variants that Ollama has pulled are here. That for llama.cpp has the usual names and keys.
        variants.retain(|variant| variant.format.as_ref().is_none_or(|format| format == "gguf"));
        variants.sort_by_key(|variant| variant.runner.as_deref() != Some("llamacpp"));
        for manifest in variants.iter().filter_map(|variant| self.blob(&variant.digest).ok()) {
            let layers = read_json::<Manifest>(&manifest)?.layers.unwrap_or_default();
            if self.weights_in(&layers).is_ok() {
                return Ok(layers);
            }
        }
        Ok(Vec::new())
    }

    fn weights_in(&self, layers: &[Layer]) -> Result<PathBuf> {
        let mut files = self.blobs(layers, "model")?;
        ensure!(files.len() < 2, "its weights are in {} blobs, and only a single one can be read", files.len());
        files.pop().context("it has no GGUF weights on this machine")
    }

    fn blobs(&self, layers: &[Layer], kind: &str) -> Result<Vec<PathBuf>> {
        let of_kind = layers.iter().filter(|layer| layer.media_type.strip_prefix(LAYER_PREFIX) == Some(kind));
        of_kind.map(|layer| self.blob(&layer.digest)).collect()
    }

    fn blob(&self, digest: &str) -> Result<PathBuf> {
        let hash = digest.strip_prefix("sha256:").filter(|hash| is_hash(hash, 64));
        let blob = self.store.join(format!("blobs/sha256-{}", hash.context("its manifest names no valid blob")?));
        blob.metadata().with_context(|| format!("cannot open {}", blob.display()))?;
        Ok(blob)
    }
}

fn short_name(name: &str) -> String {
    let name = DEFAULT_HOSTS.iter().find_map(|host| name.strip_prefix(host)).unwrap_or(name);
    name.strip_prefix("library/").unwrap_or(name).to_owned()
}

fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let text = plain_text::read(path, MOST_TEXT_BYTES)?;
    serde_json::from_str(&text).with_context(|| format!("{} is damaged", path.display()))
}
