//! The flags that say how each token is picked. One that is not given is `None`, so that the model's own setting can
//! take its place.

use anyhow::Result;
use clap::Arg;
use serde_json::Value;

use crate::constraint::{Constraint, GrammarCompiler, MAX_SCHEMA_BYTES, Penalties, check_schema, parse_schema};
use crate::decode::Request;
use crate::hub::SamplingSettings;
use crate::support::{Monitor, plain_text};
use crate::tree::Sampling;

#[derive(clap::Args)]
pub struct SamplingFlags {
    /// Sample at this temperature; 0 is greedy [default: 0; with reasoning, the model's own]
    #[arg(long, visible_alias = "temp", value_name = "T", help_heading = "Sampling")]
    temperature: Option<f32>,
    /// Keep the K likeliest tokens; 0 keeps all [default: the model's own, else 0]
    #[arg(long, value_name = "K", help_heading = "Sampling")]
    top_k: Option<u32>,
    /// Keep the likeliest tokens that together have this probability [default: the model's own, else 1]
    #[arg(long, value_name = "P", help_heading = "Sampling")]
    top_p: Option<f32>,
    /// Keep the tokens with at least this share of the best one's probability [default: the model's own, else 0]
    #[arg(long, value_name = "P", help_heading = "Sampling")]
    min_p: Option<f32>,
    /// The same seed gives the same tokens [default: drawn and reported]
    #[arg(long, value_name = "N", help_heading = "Sampling")]
    pub seed: Option<u64>,
    /// Take this off the logit of each token that the answer already holds [default: 0; when sampling or reasoning, the model's own]
    #[arg(long, value_name = "X", help_heading = "Sampling")]
    presence_penalty: Option<f32>,
    /// The same, once for each time that it holds the token [default: 0; when sampling or reasoning, the model's own]
    #[arg(long, value_name = "X", help_heading = "Sampling")]
    frequency_penalty: Option<f32>,
    /// Divide the logits of recent tokens by this, or multiply those below zero [default: 1; when sampling or reasoning, the model's own]
    #[arg(long, value_name = "X", help_heading = "Sampling")]
    repeat_penalty: Option<f32>,
    /// How many tokens count as recent, the prompt's included [default: 64; when sampling or reasoning, the model's own]
    #[arg(long, value_name = "N", help_heading = "Sampling")]
    repeat_last_n: Option<u32>,
    /// Make the answer, after any reasoning, JSON that follows the schema in this file
    #[arg(long, value_name = "FILE", value_parser = read_schema, help_heading = "Sampling")]
    pub json_schema: Option<Value>,
}

/// Corrects the help of a flag for `chat` and `serve`, which always take the model's own settings.
pub fn with_models_own_default(flag: Arg) -> Arg {
    let help = flag.get_help().map(ToString::to_string).unwrap_or_default();
    let parts = help.split_once("[default: ").filter(|_| flag.get_help_heading() == Some("Sampling"));
    match parts.and_then(|(meaning, default)| Some((meaning, default.split_once(';')?.0))) {
        Some((meaning, neutral)) => flag.help(format!("{meaning}[default: the model's own, else {neutral}]")),
        None => flag,
    }
}

impl SamplingFlags {
    pub fn given(&self) -> SamplingSettings {
        SamplingSettings {
            temperature: self.temperature,
            top_k: self.top_k.map(|count| count as usize),
            top_p: self.top_p,
            min_p: self.min_p,
            presence_penalty: self.presence_penalty,
            frequency_penalty: self.frequency_penalty,
            repeat_penalty: self.repeat_penalty,
            repeat_last_n: self.repeat_last_n.map(|count| count as usize),
        }
    }

    /// Refuses a value that is out of range, even if decoding turns out to be greedy.
    pub fn check(&self) -> Result<()> {
        let temperature = self.temperature.filter(|&temperature| temperature != 0.0).unwrap_or(1.0);
        let (top_p, min_p) = (self.top_p.unwrap_or(1.0), self.min_p.unwrap_or(0.0));
        Request::check_sampling(&Sampling { temperature, top_k: 0, top_p, min_p, seed: 0 })
    }

    /// Tells of the flags that have no effect on a request whose sampling is settled.
    pub fn report_idle(&self, Request { sampling, penalties, .. }: &Request, monitor: &dyn Monitor) {
        let given = [self.top_k.is_some(), self.top_p.is_some(), self.min_p.is_some(), self.seed.is_some()];
        let flags = ["--top-k", "--top-p", "--min-p", "--seed"].iter().zip(given);
        for (flag, _) in flags.filter(|(_, given)| *given && sampling.is_none()) {
            monitor.notice(&format!("{flag} has no effect: decoding is greedy unless --temperature is above 0"));
        }
        let repeats_freely = penalties.repeat == Penalties::default().repeat;
        if self.repeat_last_n.is_some() && repeats_freely {
            monitor.notice("--repeat-last-n has no effect unless --repeat-penalty is other than 1");
        } else if self.repeat_penalty.is_some() && !repeats_freely && penalties.repeat_last_n == 0 {
            monitor.notice("--repeat-penalty has no effect with --repeat-last-n 0");
        }
    }

    /// The schema, compiled for a model's tokens.
    pub fn constraint(&self, grammars: &GrammarCompiler) -> Result<Option<Constraint>> {
        self.json_schema.as_ref().map(|schema| grammars.json_schema(schema)).transpose()
    }
}

/// Refuses what it can before any model is opened.
fn read_schema(path: &str) -> Result<Value> {
    // A file may be laid out with far more white space than the schema's own limit counts.
    let schema = parse_schema(&plain_text::read(path.as_ref(), 4 * MAX_SCHEMA_BYTES as u64)?)?;
    check_schema(&schema).map(|()| schema)
}
