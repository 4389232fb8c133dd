//! The flags that say how each token is picked. One that is not given is `None`, so that a server can fall back on the
//! model's own defaults.

use anyhow::Result;
use serde_json::Value;

use crate::constraint::{Constraint, GrammarCompiler, MAX_SCHEMA_BYTES, Penalties, check_schema, parse_schema};
use crate::decode::Request;
use crate::support::{Monitor, plain_text};
use crate::tree::Sampling;

#[derive(clap::Args)]
pub struct SamplingFlags {
    /// Sample at this temperature; 0 is greedy [default: 0]
    #[arg(long, visible_alias = "temp", value_name = "T", help_heading = "Sampling")]
    pub temperature: Option<f32>,
    /// Keep the K likeliest tokens; 0 keeps all
    #[arg(long, value_name = "K", help_heading = "Sampling")]
    pub top_k: Option<u32>,
    /// Keep the likeliest tokens that together have this probability
    #[arg(long, value_name = "P", help_heading = "Sampling")]
    pub top_p: Option<f32>,
    /// Keep the tokens with at least this share of the best one's probability
    #[arg(long, value_name = "P", help_heading = "Sampling")]
    pub min_p: Option<f32>,
    /// The same seed gives the same tokens [default: drawn and reported]
    #[arg(long, value_name = "N", help_heading = "Sampling")]
    pub seed: Option<u64>,
    /// Take this off the logit of each token that the answer already holds [default: 0]
    #[arg(long, value_name = "X", help_heading = "Sampling")]
    pub presence_penalty: Option<f32>,
    /// The same, once for each time that it holds the token [default: 0]
    #[arg(long, value_name = "X", help_heading = "Sampling")]
    pub frequency_penalty: Option<f32>,
    /// Divide the logits of recent tokens by this, or multiply those below zero [default: 1]
    #[arg(long, value_name = "X", help_heading = "Sampling")]
    pub repeat_penalty: Option<f32>,
    /// How many tokens count as recent, the prompt's included [default: 64]
    #[arg(long, value_name = "N", help_heading = "Sampling")]
    pub repeat_last_n: Option<u32>,
    /// Make the answer, after any reasoning, JSON that follows the schema in this file
    #[arg(long, value_name = "FILE", value_parser = read_schema, help_heading = "Sampling")]
    pub json_schema: Option<Value>,
}

impl SamplingFlags {
    /// `None` is greedy decoding.
    pub fn sampling(&self, monitor: &dyn Monitor) -> Result<Option<Sampling>> {
        let sampling = Sampling {
            temperature: self.temperature.unwrap_or(0.0),
            top_k: self.top_k.unwrap_or(0) as usize,
            top_p: self.top_p.unwrap_or(1.0),
            min_p: self.min_p.unwrap_or(0.0),
            // Below 2^53, so that every reader of JSON gets it back exactly.
            seed: self.seed.unwrap_or_else(|| rand::random::<u64>() >> 11),
        };
        if sampling.temperature != 0.0 {
            return Ok(Some(sampling));
        }
        Request::check_sampling(&Sampling { temperature: 1.0, ..sampling })?;
        let given = [self.top_k.is_some(), self.top_p.is_some(), self.min_p.is_some(), self.seed.is_some()];
        for (flag, _) in ["--top-k", "--top-p", "--min-p", "--seed"].iter().zip(given).filter(|(_, given)| *given) {
            monitor.notice(&format!("{flag} has no effect: decoding is greedy unless --temperature is above 0"));
        }
        Ok(None)
    }

    pub fn penalties(&self, monitor: &dyn Monitor) -> Penalties {
        let off = Penalties::default();
        let penalties = Penalties {
            presence: self.presence_penalty.unwrap_or(off.presence),
            frequency: self.frequency_penalty.unwrap_or(off.frequency),
            repeat: self.repeat_penalty.unwrap_or(off.repeat),
            repeat_last_n: self.repeat_last_n.map_or(off.repeat_last_n, |count| count as usize),
        };
        if self.repeat_last_n.is_some() && penalties.repeat == off.repeat {
            monitor.notice("--repeat-last-n has no effect unless --repeat-penalty is other than 1");
        } else if penalties.repeat != off.repeat && penalties.repeat_last_n == 0 {
            monitor.notice("--repeat-penalty has no effect with --repeat-last-n 0");
        }
        penalties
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
