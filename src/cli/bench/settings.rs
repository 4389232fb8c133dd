//! Writes down the conditions of a run, and brings back those that an earlier run chose for itself.

use anyhow::Result;
use serde_json::json;
use sha2::{Digest, Sha256};

use super::Arguments;
use crate::backend::cuda::cards;
use crate::bench::row::Mode;
use crate::bench::sets::Shard;
use crate::bench::settings::Settings;
use crate::decode::Request;
use crate::draft::Draft;
use crate::engine::{DeviceName, Pair, Plan, Setup, fingerprint};

pub fn describe(
    arguments: &Arguments,
    request: &Request,
    modes: &[Mode],
    pair: &Pair,
    plan: &Plan,
) -> Result<Settings> {
    let (Pair { setup, placement, files, models, .. }, answer, sampling) = (pair, &arguments.answer, request.sampling);
    let (draft, entries) = (models.draft.as_ref(), &placement.entries);
    let card =
        entries.iter().any(|entry| entry.name.is_gpu()).then(cards).transpose()?.and_then(|mut cards| cards.pop());
    // Widening an f32 would turn 0.7 into 0.699999988.
    let short = |value: f32| value.to_string().parse::<f64>().ok();
    let machine = json!({
        "version": env!("CARGO_PKG_VERSION"),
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
        "ctx": arguments.models.ctx,
    });
    let work = json!({
        "budget": answer.budget.to_string().parse::<u8>().map_or(json!("auto"), Into::into),
        "max_nodes": plan.budget,
        "lookup": pair.uses_lookup(request, false) && modes.contains(&Mode::Tree),
        "chain_lookup": pair.uses_lookup(request, true) && modes.contains(&Mode::Chain),
        "max_tokens": request.max_tokens,
        "temperature": sampling.map_or(Some(0.0), |sampling| short(sampling.temperature)),
        "top_k": sampling.map_or(0, |sampling| sampling.top_k),
        "top_p": sampling.map_or(Some(1.0), |sampling| short(sampling.top_p)),
        "min_p": sampling.map_or(Some(0.0), |sampling| short(sampling.min_p)),
        "seed": sampling.map(|sampling| sampling.seed),
        "presence_penalty": short(request.penalties.presence),
        "frequency_penalty": short(request.penalties.frequency),
        "repeat_penalty": short(request.penalties.repeat),
        "repeat_last_n": request.penalties.repeat_last_n,
        "json_schema": answer.sampling.json_schema,
        "chat_template": setup.chat_template.as_ref().map(|source| format!("{:.16x}", Sha256::digest(source))),
        "raw": answer.raw,
        "system": answer.system,
        "think": answer.thinks(),
        "effort": answer.reasoning.effort,
        "think_budget": request.think_budget,
        "chat_template_kwargs": answer.reasoning.chat_template_kwargs,
        "prompt_style": arguments.sets.prompt_style.unwrap_or_default(),
        "modes": modes,
        "limit": arguments.sets.limit,
        "shuffle": arguments.sets.shuffle,
        "shard": arguments.shard.unwrap_or(Shard::WHOLE).to_string(),
        "run_code": arguments.run_code,
    });
    Ok(Settings([machine, work].iter().filter_map(|part| part.as_object().cloned()).flatten().collect()))
}

/// Fills in the seed and the placement where the flags leave them open. Free memory or a new draw could change them.
pub fn restore(stored: &Settings, setup: &mut Setup, request: &mut Request, seed_is_given: bool) {
    if let (Some(sampling), Some(seed), false) = (&mut request.sampling, stored.get("seed").as_u64(), seed_is_given) {
        sampling.seed = seed;
    }
    // A file from before there was the choice goes on as it began.
    if !stored.0.contains_key("lookup") {
        request.lookup = request.lookup.or(Some(false));
    }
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
