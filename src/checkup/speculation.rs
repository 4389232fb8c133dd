//! Whether speculation gives the bits of plain decoding, whether the draft is accepted, and how fast it all is.

use anyhow::Result;
use serde::Serialize;

use super::text::{CODE, Text};
use super::{Check, generate};
use crate::chat::{Conversation, Message, Role};
use crate::decode::{Budget, Generation, Request};
use crate::engine::Engine;
use crate::tree::Sampling;

const TASK: &str = "Write a Python function that returns the n largest numbers in a list.";
const ANSWER_TOKENS: usize = 48;
/// A GPU has other kernels for passes of 8, 16 and 32 rows.
const BUDGETS: [u8; 3] = [7, 15, 31];
/// A draft for this target has its first guess right in most steps, and one for another target hardly ever.
const LEAST_ACCEPTANCE: f64 = 0.25;

/// Each figure is absent if it was not measured.
#[derive(Default, Serialize)]
pub struct Speeds {
    pub prefill_tokens_per_second: Option<f64>,
    pub plain_tokens_per_second: Option<f64>,
    /// The speed with the draft, at the budget of the flags.
    pub tokens_per_second: Option<f64>,
    pub tokens_per_step: Option<f64>,
    /// The weights that plain decoding reads in a second.
    pub plain_bytes_per_second: Option<f64>,
    /// That figure over the bandwidth of the card's memory, if one card holds the model.
    pub bandwidth_share: Option<f64>,
}

pub struct Trial {
    /// A prompt whose answer repeats it, so that even lookup has trees to propose.
    prompt: Vec<u32>,
    /// Plain decoding's answer to that.
    plain: Generation,
    /// An everyday request, which flatters no draft.
    task: Vec<u32>,
}

fn request(budget: Budget) -> Request {
    Request { max_tokens: ANSWER_TOKENS, ignore_eos: true, logprobs: 2, budget: Some(budget), ..Request::default() }
}

impl Trial {
    pub fn run(engine: &mut Engine) -> Result<Self> {
        let messages = vec![Message::new(Role::User, TASK)];
        let chat = engine
            .encode_chat(&Conversation { messages, think: Some(false), ..Conversation::default() })
            .map(|chat| chat.tokens);
        // A base model has no chat template.
        let task = chat.or_else(|_| engine.tokenizer().encode_raw(&format!("# {TASK}\ndef")))?;
        let prompt = engine.tokenizer().encode_raw(&format!("{CODE}\n\nclass LineCounter:\n    \"\"\"Count"))?;
        Ok(Self { plain: generate(engine, &prompt, &request(Budget::Nodes(0)))?, prompt, task })
    }

    pub fn check_exactness(&self, engine: &mut Engine) -> Result<Check> {
        let room = engine.plan().budget.min(u8::MAX.into()) as u8;
        if room == 0 {
            return Ok(Check::skipped("exactness", "there is no draft"));
        }
        let mut budgets = BUDGETS.map(|budget| budget.min(room)).to_vec();
        budgets.dedup();
        let sampling = Some(Sampling { temperature: 0.8, top_k: 20, top_p: 0.95, min_p: 0.0, seed: 1 });
        let sampled = |budget| Request { sampling, max_tokens: ANSWER_TOKENS / 2, ..request(Budget::Nodes(budget)) };
        let sampled_plain = generate(engine, &self.prompt, &sampled(0))?;
        let greedy = budgets.iter().map(|&budget| (budget, "greedy", request(Budget::Nodes(budget)), &self.plain));
        let mut nodes = 0;
        for (budget, kind, request, plain) in
            greedy.chain([(budgets[0], "sampled", sampled(budgets[0]), &sampled_plain)])
        {
            let own = generate(engine, &self.prompt, &request)?;
            nodes += own.stats.drafted();
            let differs = |&at: &usize| {
                own.tokens.get(at) != plain.tokens.get(at) || own.logprobs.get(at) != plain.logprobs.get(at)
            };
            if let Some(at) = (0..plain.tokens.len()).find(differs) {
                let finding =
                    format!("{kind} decoding with trees of {budget} leaves plain decoding at token {}", at + 1);
                return Ok(Check::new("exactness", finding, Some(super::BROKEN_KERNEL)));
            }
        }
        if nodes == 0 {
            return Ok(Check::skipped("exactness", "the draft proposed nothing"));
        }
        let finding =
            format!("trees of up to {} give plain decoding's bits, greedy and sampled", budgets[budgets.len() - 1]);
        Ok(Check::new("exactness", finding, None))
    }

    /// `suspect` is a cause that another check has found. A draft cannot foresee a target that is broken.
    pub fn check_draft(&self, engine: &mut Engine, suspect: Option<&str>) -> Result<Check> {
        if !engine.models().draft_has_weights() || engine.plan().budget == 0 {
            return Ok(Check::skipped("draft", "no draft model is loaded"));
        }
        let first_guesses = Request { chain: true, lookup: Some(false), ..request(Budget::Nodes(1)) };
        let stats = generate(engine, &self.task, &first_guesses)?.stats;
        let (right, steps) = (stats.accepted_by.draft, stats.steps());
        let acceptance = right as f64 / steps as f64;
        let cause = (acceptance < LEAST_ACCEPTANCE).then(|| {
            suspect.unwrap_or(
                "the draft was likely made for another target, or its file has a wrong setting, which --draft-set can \
                 replace; `draftree models` lists the pairs that go together",
            )
        });
        let finding = format!("its first guess was right in {right} of {steps} steps, where a quarter must be");
        Ok(Check::new("draft", finding, cause).with("acceptance", acceptance))
    }

    /// The checks have paid for first uses by now. `bandwidth` is that of the card, in bytes a second.
    pub fn time(&self, engine: &mut Engine, text: &Text, bandwidth: Option<f64>) -> Result<Speeds> {
        let prompt = &text.tokens[..text.tokens.len().min(engine.context() - 1)];
        let timed = |budget| Request { logprobs: 0, ..request(budget) };
        let prefill = generate(engine, prompt, &Request { max_tokens: 1, ..timed(Budget::Nodes(0)) })?.stats.prefill;
        let plain = generate(engine, &self.task, &timed(Budget::Nodes(0)))?.stats.tokens_per_second();
        let drafted = timed(engine.setup().budget);
        let drafted = (engine.plan().budget > 0).then(|| generate(engine, &self.task, &drafted)).transpose()?;
        let bytes = plain.map(|speed| speed * engine.models().target.pass_bytes() as f64);
        Ok(Speeds {
            prefill_tokens_per_second: Some(prompt.len() as f64 / prefill.as_secs_f64()),
            plain_tokens_per_second: plain,
            tokens_per_second: drafted.as_ref().and_then(|run| run.stats.tokens_per_second()),
            tokens_per_step: drafted.as_ref().and_then(|run| run.stats.tokens_per_step()),
            plain_bytes_per_second: bytes,
            bandwidth_share: bytes.zip(bandwidth).map(|(bytes, bandwidth)| bytes / bandwidth),
        })
    }
}
