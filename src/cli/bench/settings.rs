//! Writes down the conditions of a run, and brings back those that an earlier run chose for itself.

use anyhow::Result;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::Arguments;
use crate::backend::Arithmetic;
use crate::backend::cuda::cards;
use crate::bench::row::Mode;
use crate::bench::sets::Shard;
use crate::bench::settings::Settings;
use crate::decode::Request;
use crate::draft::Draft;
use crate::engine::{DeviceName, Pair, Plan, Setup, fingerprint};

/// The settings that only a run on our own engine has.
pub fn describe_engine(
    arguments: &Arguments,
    request: &Request,
    modes: &[Mode],
    pair: &Pair,
    plan: &Plan,
) -> Result<Value> {
    let (Pair { setup, placement, files, models, .. }, answer) = (pair, &arguments.answer);
    let (draft, entries) = (models.draft.as_ref(), &placement.entries);
    let card =
        entries.iter().any(|entry| entry.name.is_gpu()).then(cards).transpose()?.and_then(|mut cards| cards.pop());
    Ok(json!({
        "model": setup.model,
        "model_id": fingerprint(&files.model)?,
        "draft": files.draft_name,
        "draft_id": files.draft.as_deref().map(fingerprint).transpose()?,
        "draft_kind": draft.map_or("none", Draft::kind),
        "draft_set": setup.draft_set.iter().cloned().collect::<std::collections::BTreeMap<_, _>>(),
        "hardware": pair.hardware(),
        "driver": card.map(|card| format!("CUDA {}.{}", card.driver_version / 1000, card.driver_version % 1000 / 10)),
        "device": placement.target_entries().iter().map(|entry| entry.name.to_string()).collect::<Vec<_>>(),
        "draft_device": draft.filter(|draft| draft.has_weights()).map(|_| entries[placement.draft_site.0].name.to_string()),
        "split": plan.split,
        "threads": entries.iter().any(|entry| !entry.name.is_gpu()).then_some(placement.threads),
        "max_memory": setup.max_memory,
        "expert_cache": setup.expert_cache,
        "kv_type": setup.cache_type.to_string(),
        // Results that were stored without this had f16, so that is null.
        "prefill": (plan.prefill == Arithmetic::Int8).then_some(plan.prefill),
        "ctx": arguments.models.ctx,
        "budget": answer.budget.to_string().parse::<u8>().map_or(json!("auto"), Into::into),
        "max_nodes": plan.budget,
        "lookup": pair.uses_lookup(request, false) && modes.contains(&Mode::Tree),
        "chain_lookup": pair.uses_lookup(request, true) && modes.contains(&Mode::Chain),
        "chat_template": setup.chat_template.as_ref().map(|source| format!("{:.16x}", Sha256::digest(source))),
        "baseline_limit": arguments.baseline_limit,
    }))
}

/// Adds to what is known of the `machine` all that a run asks of it.
pub fn describe(machine: Value, arguments: &Arguments, request: &Request, modes: &[Mode]) -> Settings {
    let (answer, sampling) = (&arguments.answer, request.sampling);
    let work = json!({
        "max_tokens": request.max_tokens,
        "temperature": short(sampling.map_or(0.0, |sampling| sampling.temperature)),
        "top_k": sampling.map_or(0, |sampling| sampling.top_k),
        "top_p": short(sampling.map_or(1.0, |sampling| sampling.top_p)),
        "min_p": short(sampling.map_or(0.0, |sampling| sampling.min_p)),
        "seed": sampling.map(|sampling| sampling.seed),
        "presence_penalty": short(request.penalties.presence),
        "frequency_penalty": short(request.penalties.frequency),
        "repeat_penalty": short(request.penalties.repeat),
        "repeat_last_n": request.penalties.repeat_last_n,
        "json_schema": answer.sampling.json_schema,
        "raw": answer.raw,
        "system": answer.system,
        "think": answer.thinks(),
        "effort": answer.reasoning.effort,
        "think_budget": request.think_budget,
        "chat_template_kwargs": answer.reasoning.chat_template_kwargs,
        "prompt_style": arguments.sets.prompt_style.unwrap_or_default(),
        "modes": modes,
        "samples": arguments.samples,
        "parallel": arguments.parallel,
        "limit": arguments.sets.limit,
        "shuffle": arguments.sets.shuffle,
        "shard": arguments.shard.unwrap_or(Shard::WHOLE).to_string(),
        "run_code": arguments.run_code,
    });
    let parts = [json!({"version": env!("CARGO_PKG_VERSION")}), machine, work];
    Settings(parts.iter().filter_map(|part| part.as_object().cloned()).flatten().collect())
}

/// The number as it was typed. Widening an f32 would turn 0.7 into 0.699999988.
pub fn short(value: f32) -> Value {
    value.to_string().parse::<f64>().ok().into()
}

/// Fills in the placement where the flags leave it open, since free memory could change it.
pub fn restore_placement(stored: &Settings, setup: &mut Setup) {
    let devices: Vec<DeviceName> = stored.list("device").iter().filter_map(|name| name.parse().ok()).collect();
    if setup.devices == [DeviceName::Auto] && !devices.is_empty() {
        setup.devices.clone_from(&devices);
    }
    if setup.devices != devices {
        return;
    }
    if setup.split.is_empty() && devices.len() > 1 {
        setup.split = stored.list("split").iter().filter_map(|layers| layers.parse().ok()).collect();
    }
    if setup.draft_device == DeviceName::Auto {
        setup.draft_device = stored.get("draft_device").as_str().and_then(|name| name.parse().ok()).unwrap_or_default();
    }
    setup.threads = setup.threads.or(stored.get("threads").as_u64().map(|threads| threads as usize));
}
