//! Every request field that clients of OpenAI, Anthropic, vLLM, llama.cpp, Ollama and OpenRouter are known to send, and
//! what becomes of it on any endpoint: it is obeyed, it is harmless, or it gets a 400.
//!
//! A protocol's reader asks for the fields that it obeys. [`check_unread`] then judges the rest, so a field that one
//! endpoint obeys cannot be dropped in silence by another.

use serde_json::{Map, Value};

use super::fields::{Fields, Names};
use crate::format::quoted;
use crate::serve::error::Result;

// Where a request has several spellings of one setting, the first of them counts.
pub const MAX_TOKENS: Names =
    &["max_completion_tokens", "max_output_tokens", "max_tokens", "max_new_tokens", "n_predict", "num_predict"];
pub const MIN_TOKENS: Names = &["min_tokens", "min_new_tokens"];
pub const STOP: Names = &["stop_sequences", "stop"];
pub const SEED: Names = &["seed", "random_seed"];
pub const REPEAT_PENALTY: Names = &["repeat_penalty", "repetition_penalty"];
pub const CHOICES: Names = &["n", "n_cmpl"];
pub const FORMAT: Names = &["response_format", "text.format", "output_config.format", "output_format"];
pub const THINK: Names = &["enable_thinking", "thinking.type", "reasoning.enabled", "think", "thinking", "reasoning"];
pub const EFFORT: Names = &["reasoning_effort", "reasoning.effort", "output_config.effort"];
pub const THINK_BUDGET: Names = &[
    "thinking.budget_tokens",
    "thinking_budget_tokens",
    "budget_tokens",
    "reasoning.max_tokens",
    "thinking_token_budget",
    "thinking_budget",
    "reasoning_budget_tokens",
    "reasoning_budget",
];
/// These have no meaning for a raw prompt, which goes through no template.
pub const FOR_TEMPLATE: [Names; 3] = [THINK, EFFORT, &["chat_template_kwargs", "add_generation_prompt"]];

/// The fields of these objects have rows of their own, such as `reasoning.effort`.
pub const GROUPS: Names = &["reasoning", "thinking", "text", "output_config"];
/// The fields of these objects count as the request's own. Ollama's clients put their settings into `options`.
const WRAPPERS: Names = &["options", "extra_body"];

enum Treatment {
    /// An endpoint that cannot obey it refuses it.
    Obeyed,
    /// It changes nothing in the answer, or is only a hint.
    Harmless,
    /// With the reason.
    Refused(&'static str),
}

use Treatment::{Harmless, Obeyed, Refused};

const SAMPLER: Treatment = Refused("this server samples by temperature, top_k, top_p, min_p and penalties");
const GRAMMAR: Treatment = Refused("give a JSON schema in the protocol's own field");
const STATELESS: Treatment = Refused("this server stores nothing, so send the whole history with each request");
const TEXT_ONLY: Treatment = Refused("this server reads and writes only text");
const HOSTED: Treatment = Refused("this server runs no tools of its own");
const TEMPLATE: Treatment = Refused("a template comes from the model's file, or from --chat-template");

/// The names, their treatment, and the values that ask for nothing and so are never refused, as JSON. Null and empty
/// strings, arrays and objects always ask for nothing.
#[rustfmt::skip]
const TABLE: &[(Names, Treatment, &[&str])] = &[
    (MAX_TOKENS, Obeyed, &[]),
    (MIN_TOKENS, Obeyed, &["0"]),
    (STOP, Obeyed, &[]),
    (&["stop_token_ids", "ignore_eos", "stream"], Obeyed, &["false"]),
    (&["temperature", "top_k", "top_p", "min_p", "presence_penalty", "frequency_penalty", "repeat_last_n"], Obeyed, &[]),
    (REPEAT_PENALTY, Obeyed, &["1"]),
    (SEED, Obeyed, &[]),
    (CHOICES, Obeyed, &["1"]),
    (&["best_of"], Obeyed, &["1"]),
    (&["logprobs", "top_logprobs", "echo"], Obeyed, &["false", "0"]),
    (FORMAT, Obeyed, &[]),
    (&["prompt", "system", "instructions", "tools", "chat_template_kwargs"], Obeyed, &[]),
    (&["tool_choice"], Obeyed, &["\"auto\"", "\"none\""]),
    (&["parallel_tool_calls"], Obeyed, &["true"]),
    (&["continue_final_message", "reasoning.exclude"], Obeyed, &["false"]),
    (&["include_reasoning"], Obeyed, &["true"]),
    (THINK, Obeyed, &[]),
    (EFFORT, Obeyed, &[]),
    (THINK_BUDGET, Obeyed, &["-1"]),

    // Accounts, routing and storage at a provider.
    (&["model", "models", "user", "metadata", "store", "service_tier", "safety_identifier", "session_id", "request_id",
       "provider", "route", "usage", "priority", "inference_geo", "speed", "betas", "client_metadata"], Harmless, &[]),
    // Caches, and the resources of another engine. A prompt that is too long is refused, and never cut.
    (&["cache_control", "cache_prompt", "cache_salt", "prompt_cache_key", "prompt_cache_retention",
       "prompt_cache_options", "prediction", "id_slot", "keep_alive", "n_keep", "num_keep", "num_ctx", "num_batch",
       "num_gpu", "num_thread", "truncation", "transforms", "context_management", "max_tool_calls"], Harmless, &[]),
    // What is reported beside the answer, and hints at its style.
    (&["draftree", "stream_options", "include", "timings_per_token", "return_progress", "verbosity", "text.verbosity",
       "reasoning.summary", "reasoning.generate_summary", "reasoning.context", "thinking.display",
       "spaces_between_special_tokens"], Harmless, &[]),
    // The settings of samplers that are refused below when they are switched on.
    (&["mirostat_tau", "mirostat_eta", "dry_base", "dry_allowed_length", "dry_penalty_last_n", "dry_sequence_breakers",
       "xtc_threshold", "dynatemp_exponent", "adaptive_decay", "length_penalty", "early_stopping"], Harmless, &[]),

    (&["typical_p", "typ_p", "tfs_z", "tfs", "num_beams", "guidance_scale"], SAMPLER, &["1"]),
    (&["mirostat", "mirostat_mode", "dry_multiplier", "xtc_probability", "dynatemp_range", "top_a", "smoothing_factor",
       "epsilon_cutoff", "eta_cutoff", "no_repeat_ngram_size", "use_beam_search", "samplers", "logits_processors"],
        SAMPLER, &["0", "false"]),
    (&["top_n_sigma", "adaptive_target", "min_keep"], SAMPLER, &["0", "-1"]),
    (&["logit_bias", "bad_words", "allowed_token_ids"], Refused("this server cannot bias or ban tokens"), &[]),
    (&["grammar", "json_schema", "format", "guided_json", "guided_regex", "guided_choice", "guided_grammar",
       "structured_outputs"], GRAMMAR, &[]),
    (&["n_indent", "t_max_predict_ms"], Refused("limit the answer with `max_tokens` or `stop`"), &["0", "-1"]),
    (&["truncate_prompt_tokens"], Refused("this server never cuts a prompt"), &[]),
    (&["include_stop_str_in_output"], Refused("the text ends before its stop string"), &["false"]),
    (&["skip_special_tokens"], Refused("control tokens are never printed"), &["true"]),
    (&["n_probs", "prompt_logprobs"], Refused("ask with `logprobs`, and with `echo` for the prompt"), &["0", "false"]),
    (&["reasoning_format"], Refused("reasoning comes apart from the text"), &["\"auto\"", "\"deepseek\"", "\"parsed\""]),
    (&["suffix"], Refused("write the model's fill-in tokens into the prompt"), &[]),
    (&["chat_template", "template", "raw"], TEMPLATE, &["false"]),
    (&["add_generation_prompt"], Refused("go on with a message by `continue_final_message`"), &["true"]),
    (&["documents"], Refused("put their text into a message"), &[]),
    (&["functions", "function_call"], Refused("give them as `tools` and `tool_choice`"), &["\"auto\"", "\"none\""]),
    (&["lora"], Refused("this server loads no adapters"), &[]),
    (&["previous_response_id", "conversation", "background", "context"], STATELESS, &["false"]),
    (&["audio", "images", "modalities"], TEXT_ONLY, &["[\"text\"]"]),
    (&["mcp_servers", "container", "plugins", "web_search_options"], HOSTED, &[]),
];

/// Moves the fields of each wrapper to the top, where the request's own come first.
pub fn unwrap_settings(request: &mut Map<String, Value>) {
    for wrapper in WRAPPERS {
        let settings = request.get_mut(*wrapper).and_then(Value::as_object_mut).map(std::mem::take);
        for (name, value) in settings.into_iter().flatten() {
            let own = request.entry(name).or_insert(Value::Null);
            if own.is_null() {
                *own = value;
            }
        }
    }
}

/// Refuses a field that asks for something and that the reader has not asked for. Returns the fields that the table
/// does not know, for the log.
pub fn check_unread(fields: &Fields<'_>) -> Result<Vec<String>> {
    let mut unknown = Vec::new();
    for (name, value) in fields.unread() {
        let row = TABLE.iter().find(|(names, ..)| names.contains(&&*name));
        match row {
            _ if is_empty(value) => {}
            None => unknown.push(format!("the field {}", quoted(&name))),
            Some((_, Harmless, _)) => {}
            Some((_, _, neutral)) if neutral.iter().any(|neutral| equals(value, neutral)) => {}
            Some((_, Obeyed, _)) => return Err(fields.error(&name, "is not supported on this endpoint")),
            Some((_, Refused(reason), _)) => {
                return Err(fields.error(&name, format_args!("is not supported: {reason}")));
            }
        }
    }
    Ok(unknown)
}

fn is_empty(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::String(text) => text.is_empty(),
        Value::Array(items) => items.is_empty(),
        Value::Object(map) => map.is_empty(),
        Value::Bool(_) | Value::Number(_) => false,
    }
}

/// Numbers are compared by their value, since clients write 1.0 for 1.
fn equals(value: &Value, json: &str) -> bool {
    let other: Value = serde_json::from_str(json).expect("the table holds JSON");
    *value == other || value.as_f64().is_some_and(|number| other.as_f64() == Some(number))
}
