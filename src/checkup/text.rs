//! Whether the model predicts a text of our own as a sound model does. Most faults in a file raise no error, and show
//! only here.

use std::f64::consts::LN_2;
use std::ops::Range;

use anyhow::Result;

use super::{Check, generate};
use crate::decode::{Budget, Request};
use crate::engine::Engine;
use crate::text::Tokenizer;

pub const CODE: &str = include_str!("texts/code.txt");
const PROSE: &str = include_str!("texts/prose.txt");
/// Nothing predicts these words but their first telling, so the second tests attention and positions, not knowledge.
const LIST: &str = "\nThe list: table north seven glass river open paper green stone under music second window \
                    light field number small winter road early metal\n\n";

/// The most bits for a byte of code and prose. They are counted by the byte so that the tokenizer does not matter.
/// docs/doctor.md has the figures of sound and of damaged models.
const MOST_BITS: f64 = 1.0;
/// The most that the list may cost again, as a share of its first cost.
const MOST_COPY_COST: f64 = 0.35;
/// A model with fewer parameters is a toy, which may need more bits and is not expected to repeat a list.
const TOY_PARAMETERS: f64 = 1e8;
const MOST_BITS_OF_TOY: f64 = 3.0;

/// The built-in text as one prompt.
pub struct Text {
    pub tokens: Vec<u32>,
    /// The tokens of the code, the list, the prose, and the list again.
    parts: [Range<usize>; 4],
}

impl Text {
    pub fn encode(tokenizer: &Tokenizer) -> Result<Self> {
        let mut tokens = tokenizer.encode_raw(CODE)?;
        // Nothing predicts the first token.
        let code = 1..tokens.len();
        let [list, prose, again] = [LIST, PROSE, LIST].map(|text| {
            let start = tokens.len();
            tokens.extend(tokenizer.encode_text(text));
            start..tokens.len()
        });
        Ok(Self { tokens, parts: [code, list, prose, again] })
    }

    /// `suspect` is a cause that another check has found, which explains a failure better than a guess would.
    pub fn check(&self, engine: &mut Engine, suspect: Option<&str>) -> Result<Check> {
        let (length, context) = (self.tokens.len(), engine.context());
        if length >= context {
            return Ok(Check::skipped(
                "prediction",
                &format!("the text has {length} tokens, and the context only {context}"),
            ));
        }
        let request =
            Request { max_tokens: 1, budget: Some(Budget::Nodes(0)), prompt_logprobs: true, ..Request::default() };
        let scores = generate(engine, &self.tokens, &request)?.prompt_logprobs;
        let bits = |part: &Range<usize>| -> f64 {
            scores[part.start - 1..part.end - 1].iter().map(|choice| -f64::from(choice.logprob) / LN_2).sum()
        };
        let [code, list, prose, again] = self.parts.each_ref().map(bits);
        let (bits_per_byte, copy_cost) = ((code + prose) / (CODE.len() + PROSE.len()) as f64, again / list);
        let is_toy = super::file::active_parameters(&engine.models().target) < TOY_PARAMETERS;
        let most = if is_toy { MOST_BITS_OF_TOY } else { MOST_BITS };
        let (predicts, copies) = (bits_per_byte <= most, copy_cost <= MOST_COPY_COST);
        let cause = match (predicts, copies || is_toy) {
            (true, true) => None,
            _ if suspect.is_some() => suspect,
            (false, _) if copies => Some(
                "the model repeats tokens but does not know the words that they stand for, so the tokenizer in the file \
                 is likely another model's; get the file from another source",
            ),
            (true, false) => Some(
                "the model knows words but loses their order, so the RoPE settings in the file are likely wrong; get \
                 the file from another source",
            ),
            (false, _) => Some(
                "the file likely holds the tokenizer of another model, wrong RoPE settings or damaged weights; get it \
                 again, or from another source",
            ),
        };
        let finding = format!(
            "{bits_per_byte:.2} bits a byte, where a sound model of its size needs at most {most:.1}; a repeated list \
             costs {:.0}% of its first telling",
            100.0 * copy_cost
        );
        Ok(Check::new("prediction", finding, cause).with("bits_per_byte", bits_per_byte).with("copy_cost", copy_cost))
    }
}
