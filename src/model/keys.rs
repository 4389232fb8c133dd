//! The metadata keys that no reader asked for. One that would change the arithmetic is refused, and others get a notice.

use anyhow::Result;

use super::source::Source;
use crate::format::quoted;

/// Keys for arithmetic that we do not have, each with the values under which it changes nothing.
const UNSUPPORTED: [(&str, &[f32]); 29] = [
    ("attention.causal", &[1.0]),
    ("attention.clamp_kqv", &[0.0]),
    ("attention.max_alibi_bias", &[0.0]),
    ("attention.output_scale", &[1.0]),
    ("attention.scale", &[0.0]),
    ("attention.shared_kv_layers", &[0.0]),
    ("attention.temperature_scale", &[0.0]),
    ("attention.value_scale", &[1.0]),
    ("attn_logit_softcapping", &[0.0]),
    ("embedding_scale", &[0.0, 1.0]),
    ("expert_gating_func", &[0.0, 1.0]),
    ("expert_group_count", &[0.0, 1.0]),
    ("expert_weights_norm", &[1.0]),
    ("expert_weights_scale", &[0.0, 1.0]),
    ("final_logit_softcapping", &[0.0]),
    ("hyper_connection.count", &[0.0, 1.0]),
    ("logit_scale", &[0.0, 1.0]),
    ("num_loops", &[0.0, 1.0]),
    ("residual_scale", &[0.0, 1.0]),
    ("rope.scaling.alpha", &[0.0, 1.0]),
    ("rope.scaling.yarn_attn_factor", &[1.0]),
    ("rope.scaling.yarn_beta_fast", &[32.0]),
    ("rope.scaling.yarn_beta_slow", &[1.0]),
    ("rope.scaling.yarn_ext_factor", &[-1.0, 1.0]),
    ("rope.scaling.yarn_log_multiplier", &[0.0]),
    ("router_logit_softcapping", &[0.0]),
    ("swiglu_clamp_exp", &[0.0]),
    ("swiglu_clamp_shexp", &[0.0]),
    ("use_parallel_residual", &[0.0]),
];

/// Words in any key that mark weights as stored in a rotated basis, which the activations would have to follow.
const ROTATIONS: [&str; 3] = ["hadamard", "quarot", "spinquant"];

/// The beginnings of keys that repeat what the tensors say, or that concern only images.
const HARMLESS: [&str; 15] = [
    "expert_count",
    "expert_group_used_count",
    "expert_shared_count",
    "expert_shared_feed_forward_length",
    "expert_used_count",
    "feed_forward_length",
    "image_token_id",
    "mrope_section",
    "rope.dimension_sections",
    "rope.mrope_",
    "rope.scaling.finetuned",
    "rope.scaling.original_context_length",
    "ssm.v_head_reordered",
    "vision",
    "vocab_size",
];
const MOST_LISTED: usize = 5;

/// Call it once the model has been read. Returns the notice, if there are keys that we do not know.
pub fn check_unread_keys(source: &Source<'_>) -> Result<Option<String>> {
    if let Some(key) = source.file.keys().find(|key| is_rotation(key)) {
        return Err(source.refusal(format_args!("rotated weights are not supported: key {}", quoted(key))));
    }
    let mut unknown = Vec::new();
    for (full, key) in source.unread_keys() {
        let changes_arithmetic = match UNSUPPORTED.iter().find(|(name, _)| *name == key) {
            Some((_, neutral)) => !numbers(source, full).is_some_and(|all| all.iter().all(|it| neutral.contains(it))),
            None if key == "hidden_activation" => !matches!(source.text(key)?, Some("silu" | "swiglu")),
            None => {
                unknown.extend((!HARMLESS.iter().any(|start| key.starts_with(start))).then(|| quoted(full)));
                false
            }
        };
        if changes_arithmetic {
            return Err(
                source.refusal(format_args!("key {full} changes the arithmetic in a way that is not supported"))
            );
        }
    }
    let more = unknown.len().saturating_sub(MOST_LISTED);
    unknown.truncate(MOST_LISTED);
    unknown.extend((more > 0).then(|| format!("and {more} more")));
    let path = source.file.path().display();
    Ok((!unknown.is_empty()).then(|| format!("{path}: unknown keys are ignored: {}", unknown.join(", "))))
}

fn is_rotation(key: &str) -> bool {
    !key.starts_with("general.") && ROTATIONS.iter().any(|word| key.to_lowercase().contains(word))
}

/// A key's value as numbers, whether it is one number, a flag, or a number for each layer.
fn numbers(source: &Source<'_>, key: &str) -> Option<Vec<f32>> {
    let number = source.file.require::<f32>(key).or_else(|_| source.file.require::<bool>(key).map(f32::from));
    number.map(|number| vec![number]).or_else(|_| source.file.require(key)).ok()
}
