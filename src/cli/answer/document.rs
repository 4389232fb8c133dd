//! What `--json` prints. Scripts rely on these names.

use std::borrow::Cow;
use std::time::Duration;

use serde::Serialize;
use serde_json::{Map, Value};

use super::Question;
use crate::backend::{Arithmetic, ExpertShare};
use crate::chat::{Reply, ToolCall};
use crate::decode::{Budget, Finish, Generation, StatsDocument};
use crate::draft::Draft;
use crate::engine::{Engine, Pair, Plan};

#[derive(Serialize)]
pub struct Answered<'a> {
    text: &'a str,
    content: &'a str,
    reasoning: Option<&'a str>,
    tool_calls: &'a [ToolCall],
    tokens: &'a [u32],
    token_texts: Vec<Cow<'a, str>>,
    finish_reason: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
    logprobs: &'a [Vec<(u32, f32)>],
    #[serde(flatten)]
    planned: Planned<'a>,
    stats: StatsDocument,
}

/// The part that is known before loading.
#[derive(Serialize)]
pub struct Planned<'a> {
    prompt_tokens: &'a [u32],
    pub settings: Settings<'a>,
    memory: Vec<Memory>,
}

#[derive(Serialize)]
pub struct Settings<'a> {
    model: &'a str,
    draft: Option<&'a str>,
    draft_kind: &'static str,
    draft_set: Map<String, Value>,
    device: Vec<String>,
    draft_device: Option<String>,
    split: &'a [usize],
    budget: Value,
    /// What `auto` stands for.
    max_nodes: usize,
    chain: bool,
    lookup: bool,
    ctx: usize,
    max_tokens: usize,
    kv_type: String,
    prefill: Arithmetic,
    threads: usize,
    max_memory: Option<u64>,
    expert_cache: Option<u64>,
    temperature: f32,
    top_k: usize,
    top_p: f32,
    min_p: f32,
    seed: Option<u64>,
    presence_penalty: f32,
    frequency_penalty: f32,
    repeat_penalty: f32,
    repeat_last_n: usize,
    json_schema: Option<&'a Value>,
    raw: bool,
    system: Option<&'a str>,
    think: bool,
    effort: Option<&'a str>,
    think_budget: Option<usize>,
    chat_template_kwargs: Option<&'a Map<String, Value>>,
    stop: &'a [String],
    ignore_eos: bool,
}

#[derive(Serialize)]
struct Memory {
    device: String,
    planned_bytes: u64,
    /// Null in a dry run.
    peak_bytes: Option<u64>,
    weights_bytes: u64,
    caches_bytes: u64,
    state_bytes: u64,
    work_bytes: u64,
    /// The weights that this card uploads in each pass.
    streamed_bytes: u64,
    /// Null unless it is a card with routed experts. Their bytes on the card are part of the weights.
    experts: Option<ExpertShare>,
}

pub fn milliseconds(time: Duration) -> f64 {
    time.as_nanos() as f64 / 1e6
}

impl<'a> Answered<'a> {
    pub fn new(engine: &'a Engine, question: &Question<'a>, generation: &'a Generation, reply: &'a Reply) -> Self {
        let Generation { text, tokens, logprobs, finish, .. } = generation;
        let (finish_reason, error) = match finish {
            Finish::Eos => ("eos", None),
            Finish::Stop => ("stop", None),
            Finish::Length => ("length", None),
            Finish::Context => ("context", None),
            Finish::Interrupted => ("interrupted", None),
            Finish::Error(error) => ("error", Some(format!("{error:#}"))),
        };
        let stats = StatsDocument::new(generation.tokens.len(), &generation.stats, engine.load_time());
        let planned = Planned::new(engine.pair(), engine.plan(), question, Some(&engine.peak_bytes()));
        let spelled = |&token: &u32| String::from_utf8_lossy(engine.tokenizer().spelling(token));
        Self {
            text,
            content: &reply.content,
            reasoning: Some(&reply.reasoning[..]).filter(|reasoning| !reasoning.is_empty()),
            tool_calls: &reply.tool_calls,
            tokens,
            token_texts: tokens.iter().map(spelled).collect(),
            finish_reason,
            error,
            logprobs,
            planned,
            stats,
        }
    }
}

impl<'a> Planned<'a> {
    pub fn new(pair: &'a Pair, plan: &'a Plan, question: &Question<'a>, peaks: Option<&[u64]>) -> Self {
        let sites = pair.placement.entries.iter().zip(&plan.footprints).enumerate();
        let memory = sites.map(|(site, (entry, footprint))| Memory {
            device: entry.name.to_string(),
            planned_bytes: footprint.total(),
            peak_bytes: peaks.map(|peaks| peaks[site]),
            weights_bytes: footprint.weights,
            caches_bytes: footprint.caches,
            state_bytes: footprint.state,
            work_bytes: footprint.work,
            streamed_bytes: footprint.streamed,
            experts: plan.experts[site],
        });
        let (prompt_tokens, settings) = (&question.prompt.tokens, Settings::new(pair, plan, question));
        Self { prompt_tokens, settings, memory: memory.collect() }
    }
}

impl<'a> Settings<'a> {
    fn new(
        pair: &'a Pair,
        plan: &'a Plan,
        &Question { flags: answer, request, overrides, thinks, .. }: &Question<'a>,
    ) -> Self {
        let (Pair { setup, placement, .. }, sampling) = (pair, request.sampling);
        let (draft, max_nodes) = (pair.models.draft.as_ref(), pair.shape(answer.budget, request.chain).budget);
        Self {
            model: &setup.model,
            draft: pair.files.draft_name.as_deref(),
            draft_kind: if overrides.script.is_some() { "script" } else { draft.map_or("none", Draft::kind) },
            draft_set: setup.draft_set.iter().map(|(key, value)| (key.clone(), value.as_str().into())).collect(),
            device: placement.target_entries().iter().map(|entry| entry.name.to_string()).collect(),
            draft_device: draft
                .filter(|draft| draft.has_weights())
                .map(|_| placement.entries[placement.draft_site.0].name.to_string()),
            split: &plan.split,
            budget: if answer.budget == Budget::Auto && max_nodes > 0 { "auto".into() } else { max_nodes.into() },
            max_nodes,
            chain: request.chain,
            lookup: max_nodes > 0 && pair.uses_lookup(request, request.chain),
            ctx: plan.context,
            max_tokens: request.max_tokens,
            kv_type: setup.cache_type.to_string(),
            prefill: plan.prefill,
            threads: placement.threads,
            max_memory: setup.max_memory,
            expert_cache: setup.expert_cache,
            temperature: sampling.map_or(0.0, |sampling| sampling.temperature),
            top_k: sampling.map_or(0, |sampling| sampling.top_k),
            top_p: sampling.map_or(1.0, |sampling| sampling.top_p),
            min_p: sampling.map_or(0.0, |sampling| sampling.min_p),
            seed: sampling.map(|sampling| sampling.seed).or(answer.sampling.seed),
            presence_penalty: request.penalties.presence,
            frequency_penalty: request.penalties.frequency,
            repeat_penalty: request.penalties.repeat,
            repeat_last_n: request.penalties.repeat_last_n,
            json_schema: answer.sampling.json_schema.as_ref(),
            raw: answer.raw,
            system: answer.system.as_deref(),
            think: thinks,
            effort: answer.reasoning.effort.as_deref(),
            think_budget: request.think_budget,
            chat_template_kwargs: answer.reasoning.chat_template_kwargs.as_ref(),
            stop: &request.stop,
            ignore_eos: request.ignore_eos,
        }
    }
}
