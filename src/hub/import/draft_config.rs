//! A draft's `config.json`, in any trainer's layout, as the keys of llama.cpp's dialect.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;
use serde_json::Value as Json;

use super::files::{CONFIG, Metadata, keyed, read_json};
use crate::format::{Value, quoted};

/// Keys of the configuration, and of the file. The draft's reader checks the values, and the tensors' shapes.
const COUNTS: [(&str, &str); 14] = [
    ("num_hidden_layers", "dflash.block_count"),
    ("max_position_embeddings", "dflash.context_length"),
    ("hidden_size", "dflash.embedding_length"),
    ("intermediate_size", "dflash.feed_forward_length"),
    ("num_attention_heads", "dflash.attention.head_count"),
    ("num_key_value_heads", "dflash.attention.head_count_kv"),
    ("head_dim", "dflash.attention.key_length"),
    ("original_max_position_embeddings", "dflash.rope.scaling.original_context_length"),
    ("block_size", "dflash.block_size"),
    ("mask_token_id", "tokenizer.ggml.mask_token_id"),
    ("conv_kernel_size", "dflash.conv_kernel_size"),
    ("conv_group_size", "dflash.conv_group_size"),
    ("selector_rank", "dflash.selector_rank"),
    ("selector_top_k", "dflash.selector_top_k"),
];
const NUMBERS: [(&str, &str); 6] = [
    ("rms_norm_eps", "dflash.attention.layer_norm_rms_epsilon"),
    ("rope_theta", "dflash.rope.freq_base"),
    ("factor", "dflash.rope.scaling.factor"),
    ("input_embedding_scale", "dflash.embedding_scale"),
    ("output_multiplier", "dflash.logit_scale"),
    ("final_logit_softcapping", "dflash.final_logit_softcapping"),
];
const DEEPSPEC: &str = "Qwen3DSparkModel";
const ARCHITECTURES: [&str; 7] = [
    "DFlashDraftModel",
    "DFlash2DraftModel",
    "DSparkDraftModel",
    "DFlashSpeculator",
    "DFlash2Speculator",
    "DSparkSpeculator",
    DEEPSPEC,
];
/// These words mark an architecture as a draft's, whether or not we can run it.
const DRAFT_WORDS: [&str; 5] = ["DFlash", "DSpark", "DraftModel", "Speculator", "Eagle"];

/// Whether the folder's configuration is that of a draft, supported or not.
pub fn is_in(folder: &Path) -> Result<bool> {
    let names = read_json::<Json>(folder, CONFIG)?["architectures"].to_string();
    Ok(DRAFT_WORDS.iter().any(|word| names.contains(word)))
}

pub struct DraftConfig {
    /// As written, apart from white space.
    pub text: String,
    pub metadata: Metadata,
    /// Whether an embedding, or an output matrix for all tokens, is only a frozen copy of the target's.
    pub copies_target: bool,
}

impl DraftConfig {
    pub fn read(folder: &Path) -> Result<Self> {
        let config = Config(read_json(folder, CONFIG)?);
        let layout = config.layout().context(CONFIG)?;
        let metadata = config.metadata(layout).context(CONFIG)?;
        let copies_target = layout != Layout::Nested || config.architecture()?.contains("DSpark");
        Ok(Self { text: config.0.to_string(), metadata, copies_target })
    }
}

/// Who wrote the configuration. Each has its own defaults.
#[derive(Clone, Copy, PartialEq)]
enum Layout {
    /// z-lab and SpecForge keep a draft's own keys under `dflash_config`.
    Nested,
    DeepSpec,
    Speculators,
}

struct Config(Json);

impl Config {
    /// Trainers, and releases of each, differ in which keys they nest.
    fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let layers = self.0.get("transformer_layer_config").unwrap_or(&self.0);
        let nests = [&self.0["dflash_config"], &layers["rope_parameters"], &layers["rope_scaling"], &self.0, layers];
        let value = nests.into_iter().map(|nest| &nest[key]).find(|value| !value.is_null());
        value.map(|value| T::deserialize(value).with_context(|| key.to_owned())).transpose()
    }

    fn architecture(&self) -> Result<String> {
        Ok(self.get::<Vec<String>>("architectures")?.unwrap_or_default().join(", "))
    }

    /// Also refuses what would load, but guess badly for a part that we do not have.
    fn layout(&self) -> Result<Layout> {
        let kind = self.architecture()?;
        let is_known = ARCHITECTURES.contains(&&*kind);
        ensure!(
            is_known,
            "its architecture is {}, but only DFlash, DFlash2 and DSpark drafts can be run",
            quoted(&kind)
        );
        ensure!(self.get::<Json>("selected_prefix_code_bridge")?.is_none(), "DSpine drafts are not supported");
        for (key, usual) in [("hidden_act", "silu"), ("markov_head_type", "vanilla"), ("projector_type", "dspark")] {
            let value = self.get::<String>(key)?.unwrap_or_else(|| usual.to_owned());
            ensure!(value == usual, "{key} is {}, and only {usual} is supported", quoted(&value));
        }
        ensure!(self.get("rope_is_neox_style")? != Some(false), "rope_is_neox_style is false, which is not supported");
        Ok(match () {
            () if self.0.get("transformer_layer_config").is_some() => Layout::Speculators,
            () if kind == DEEPSPEC => Layout::DeepSpec,
            () => Layout::Nested,
        })
    }

    fn metadata(&self, layout: Layout) -> Result<Metadata> {
        let mut metadata = vec![("general.architecture", Value::Text("dflash".to_owned()))];
        for (from, to) in COUNTS {
            metadata.extend(self.get(from)?.map(|count| (to, Value::U32(count))));
        }
        for (from, to) in NUMBERS {
            metadata.extend(self.get(from)?.map(|number| (to, Value::F32(number))));
        }
        metadata.extend(self.taps()?.map(|taps| ("dflash.target_layers", Value::I32s(taps))));
        // speculators had only DFlash's alignment before it had the key.
        let usual = layout != Layout::Speculators && self.architecture()?.contains("DSpark");
        metadata.push(("dflash.sample_from_anchor", Value::Bool(self.get("sample_from_anchor")?.unwrap_or(usual))));
        let scaling = self.get::<String>("rope_type")?.or(self.get("type")?).filter(|kind| kind != "default");
        metadata.extend(scaling.map(|kind| ("dflash.rope.scaling.type", Value::Text(kind))));

        let window = self.get("sliding_window")?.filter(|_| self.get("use_sliding_window").ok() != Some(Some(false)));
        let kinds = self.get::<Vec<String>>("layer_types")?.unwrap_or_default();
        let pattern = Vec::from_iter(kinds.iter().map(|kind| i32::from(kind == "sliding_attention")));
        // With no key, the reader makes the sliding layers causal, except in DFlash2.
        let causal = match (layout, self.get("sliding_window_non_causal")?) {
            (Layout::DeepSpec, _) | (Layout::Speculators, Some(true)) => Some(false),
            (Layout::Speculators, _) => (!pattern.is_empty() && !pattern.contains(&0)).then_some(true),
            (Layout::Nested, _) => self.get("is_causal")?.or(self.get("causal")?),
        };
        metadata.extend(causal.map(|causal| ("dflash.attention.causal", Value::Bool(causal))));
        if let Some(window) = window.filter(|_| !pattern.is_empty()) {
            metadata.push(("dflash.attention.sliding_window", Value::U32(window)));
            metadata.push(("dflash.attention.sliding_window_pattern", Value::I32s(pattern)));
        }
        Ok(keyed(metadata))
    }

    /// Counted as llama.cpp and speculators do, where the first layer is 1.
    fn taps(&self) -> Result<Option<Vec<i32>>> {
        for (key, offset) in [("aux_hidden_state_layer_ids", 0), ("target_layer_ids", 1)] {
            let Some(listed) = self.get::<Vec<i16>>(key)? else { continue };
            let taps = Vec::from_iter(listed.iter().map(|&tap| i32::from(tap) + offset));
            ensure!(taps.iter().all(|&tap| tap > 0), "{key} taps the embedding, and only layers can be tapped");
            return Ok(Some(taps));
        }
        Ok(None)
    }
}
