//! `bench --url`: the flags of a run become the fields of its requests.

use std::sync::Arc;

use anyhow::Result;
use clap::Arg;
use clap::builder::ArgPredicate;
use serde_json::{Value, json};

use super::settings::{self, short};
use super::{Arguments, Session};
use crate::bench::jsonl::Object;
use crate::bench::remote::{Remote, Server, Wording, only_model};
use crate::bench::row::Mode;
use crate::cli::Terminal;
use crate::cli::flags::AnswerFlags;
use crate::constraint::Penalties;
use crate::decode::Request;
use crate::hub::SamplingSettings;

/// How we speculate is no more a server's business than where our models lie.
const DECODING_FLAGS: [&str; 5] = ["budget", "chain", "lookup", "modes", "baseline_limit"];

/// Has `--url` refuse each flag that a server could not obey, and take away the default of `--model`.
pub fn beside_url(flag: Arg) -> Arg {
    let is_local = matches!(flag.get_help_heading(), Some("Models" | "Devices")) || flag.is_hide_set();
    match flag.get_id().as_str() {
        "url" => flag,
        "model" => flag.default_value_if("url", ArgPredicate::IsPresent, ""),
        name if is_local || DECODING_FLAGS.contains(&name) => flag.conflicts_with("url"),
        _ => flag,
    }
}

pub fn run(arguments: &Arguments, address: &str, terminal: &Terminal) -> Result<()> {
    let server = Arc::new(Server::new(address)?);
    let mut request = arguments.answer.request()?;
    // Models loop if they reason greedily, and only the server knows what this one's card advises.
    let own = SamplingSettings { temperature: leaves_sampling(&arguments.answer).then_some(1.0), ..Default::default() };
    arguments.answer.settle(&mut request, own, arguments.answer.sampling.seed, terminal);
    request.check()?;
    arguments.check_sampling(&request)?;
    let sets = arguments.sets.load(terminal)?;
    let session = Session::open(arguments, &sets, terminal)?;
    session.restore_seed(&mut request);
    let model = match arguments.models.setup(Default::default(), false).model {
        named if named.is_empty() => only_model(&server, terminal)?,
        named => named,
    };
    let cases = arguments.cases(&sets, |_| Ok(Vec::new()), terminal)?;
    let machine = json!({
        "url": server.address(),
        "model": model,
        "model_id": model,
        "hardware": ["a server"],
    });
    let mut settings = settings::describe(machine, arguments, &request, &[Mode::Remote]);
    let mut wording = wording(&arguments.answer, &request, &model);
    for name in left_to_server(&arguments.answer) {
        settings.0.get_mut(name).map(Value::take);
        wording.fields.shift_remove(name);
        wording.neutral_fields.shift_remove(name);
    }
    session.run(&cases, &settings, || Ok(Remote::new(server, wording, terminal)))
}

fn leaves_sampling(answer: &AnswerFlags) -> bool {
    answer.thinks() && answer.sampling.given().temperature.is_none()
}

/// The settings that are not sent, and are null in the rows.
fn left_to_server(answer: &AnswerFlags) -> impl Iterator<Item = &'static str> {
    let flags = answer.sampling.given();
    let given = [
        ("temperature", false),
        ("top_k", flags.top_k.is_some()),
        ("top_p", flags.top_p.is_some()),
        ("min_p", flags.min_p.is_some()),
        ("presence_penalty", flags.presence_penalty.is_some()),
        ("frequency_penalty", flags.frequency_penalty.is_some()),
        ("repeat_penalty", flags.repeat_penalty.is_some()),
        ("repetition_penalty", flags.repeat_penalty.is_some()),
    ];
    given.into_iter().filter(|(_, is_given)| leaves_sampling(answer) && !is_given).map(|(name, _)| name)
}

fn wording(answer: &AnswerFlags, request: &Request, model: &str) -> Wording {
    let (thinks, sampling, penalties) = (answer.thinks(), request.sampling, request.penalties);
    let (mut fields, mut neutral_fields) = (Object::new(), Object::new());
    let mut set = |name: &str, value: Value, is_neutral: bool| {
        if is_neutral { &mut neutral_fields } else { &mut fields }.insert(name.to_owned(), value);
    };
    set("model", model.into(), false);
    set("max_tokens", request.max_tokens.into(), false);
    set("temperature", short(sampling.map_or(0.0, |sampling| sampling.temperature)), false);
    set("presence_penalty", short(penalties.presence), false);
    set("frequency_penalty", short(penalties.frequency), false);
    if let Some(sampling) = sampling {
        set("top_p", short(sampling.top_p), false);
        set("top_k", sampling.top_k.into(), sampling.top_k == 0);
        set("min_p", short(sampling.min_p), sampling.min_p == 0.0);
    }
    // llama.cpp knows this penalty by the first name, and vLLM by the second.
    let repeats_freely = penalties.repeat == Penalties::default().repeat;
    set("repeat_penalty", short(penalties.repeat), repeats_freely);
    set("repetition_penalty", short(penalties.repeat), repeats_freely);
    if !repeats_freely {
        set("repeat_last_n", penalties.repeat_last_n.into(), false);
    }
    if let Some(schema) = &answer.sampling.json_schema {
        let format = json!({"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}});
        set("response_format", format, false);
    }
    if !answer.raw {
        let mut variables = answer.reasoning.chat_template_kwargs.clone().unwrap_or_default();
        let is_neutral = variables.is_empty() && (!thinks || answer.reasoning.effort.is_some());
        variables.insert("enable_thinking".to_owned(), thinks.into());
        set("chat_template_kwargs", variables.into(), is_neutral);
    }
    if let Some(effort) = &answer.reasoning.effort {
        set("reasoning_effort", effort.as_str().into(), false);
    }
    if let Some(budget) = request.think_budget {
        set("thinking_budget_tokens", budget.into(), false);
    }
    let seed = sampling.map(|sampling| sampling.seed);
    Wording { raw: answer.raw, system: answer.system.clone(), thinks, seed, fields, neutral_fields }
}
