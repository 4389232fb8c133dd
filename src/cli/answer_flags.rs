//! The flags that say how `run`, `chat`, `bench` and `tune` answer a prompt, and the defaults behind them.

use anyhow::Result;
use clap::builder::{PossibleValuesParser, TypedValueParser};

use super::model_defaults::ModelDefaults;
use super::reasoning_flags::{ReasoningFlags, check_wishes};
use super::sampling_flags::SamplingFlags;
use crate::chat::{ChatPrompt, Conversation, Message, Role};
use crate::decode::{Budget, Request};
use crate::engine::{Pair, Prompt};
use crate::hub::SamplingSettings;
use crate::support::Monitor;

/// The default limit of new tokens, without reasoning and with it. The second is what Qwen's model cards advise.
const ANSWER_TOKENS: usize = 2048;
const REASONING_TOKENS: usize = 32768;

#[derive(clap::Args)]
pub struct AnswerFlags {
    /// Continue the prompt as it is, with no chat template
    #[arg(long, help_heading = "Prompt")]
    #[arg(conflicts_with_all = ["system", "think", "effort", "think_budget", "chat_template_kwargs"])]
    pub raw: bool,
    /// A system message
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, help_heading = "Prompt")]
    pub system: Option<String>,
    /// Let the model reason before it answers
    #[arg(long, help_heading = "Reasoning")]
    think: bool,
    #[command(flatten)]
    pub reasoning: ReasoningFlags,

    /// New tokens at most [default: 2048; with reasoning, 32768 or what fits]
    #[arg(short = 'n', long, value_name = "N", help_heading = "Decoding")]
    pub max_tokens: Option<usize>,
    /// Draft nodes per step: auto, or 0 (plain decoding) to 255
    #[arg(long, value_name = "N", default_value = "auto", help_heading = "Decoding")]
    pub budget: Budget,
    /// No siblings: verify only the draft's own best sequence
    #[arg(long, help_heading = "Decoding")]
    chain: bool,
    /// Whether guesses from earlier in the text join the draft's tree [default: on; off with --chain]
    #[arg(long, value_name = "on|off", value_parser = switch(), ignore_case = true, hide_possible_values = true)]
    #[arg(help_heading = "Decoding")]
    pub lookup: Option<bool>,

    #[command(flatten)]
    pub sampling: SamplingFlags,
}

impl AnswerFlags {
    fn wishes(&self) -> impl Iterator<Item = (&'static str, bool)> {
        let own = [("--think", self.think), ("--think-budget", self.reasoning.think_budget.is_some())];
        own.into_iter().filter(|(_, is_given)| *is_given).chain(self.reasoning.wishes())
    }

    /// Whether a flag asks for reasoning.
    pub fn thinks(&self) -> bool {
        self.wishes().any(|(_, wish)| wish)
    }

    /// Adds the system message and the template's settings. A conversation's own variables come before those of
    /// `--chat-template-kwargs`, but the other flags are obeyed whatever it says.
    pub fn apply(&self, conversation: &mut Conversation) {
        conversation.messages.splice(..0, self.system.iter().map(|text| Message::new(Role::System, text)));
        conversation.inherit(&Conversation { think: Some(self.thinks()), ..self.reasoning.template_settings() });
        match &self.reasoning.effort {
            Some(effort) => conversation.set_effort(effort),
            None if self.think || self.reasoning.think_budget.is_some() => conversation.set_thinking(true),
            None => {}
        }
    }

    /// The prompt for a text: as it is under `--raw`, and otherwise as a user's message.
    pub fn prompt(&self, pair: &Pair, text: &str) -> Result<ChatPrompt> {
        if self.raw {
            return Ok(ChatPrompt { tokens: pair.encode(Prompt::Raw(text))?, ..ChatPrompt::default() });
        }
        let mut conversation = Conversation { messages: vec![Message::new(Role::User, text)], ..Default::default() };
        self.apply(&mut conversation);
        pair.encode_chat(&conversation)
    }

    pub fn encode(&self, pair: &Pair, text: &str) -> Result<Vec<u32>> {
        Ok(self.prompt(pair, text)?.tokens)
    }

    /// All of a request that needs no model, checked. [`complete`](Self::complete) adds the rest.
    pub fn request(&self) -> Result<Request> {
        check_wishes(self.wishes())?;
        let (Self { budget, chain, lookup, .. }, sampling) = (self, self.sampling.given());
        self.sampling.check()?;
        Ok(Request {
            max_tokens: self.max_tokens.unwrap_or(default_limit(self.thinks())),
            think_budget: self.reasoning.think_budget,
            budget: Some(*budget),
            chain: *chain,
            lookup: *lookup,
            sampling: sampling.sampling(self.sampling.seed),
            penalties: sampling.penalties(),
            opens_text: !self.raw,
            ..Request::default()
        })
    }

    /// Settles one request for any number of prompts, which all end as the template makes them.
    pub fn complete(&self, request: &mut Request, pair: &Pair) -> Result<()> {
        let sample = self.prompt(pair, ".")?;
        self.fit_to_pair(request, pair)?;
        self.choose_sampling(request, pair, &ModelDefaults::of(pair)?, &sample);
        (request.max_tokens, request.phase) = (self.max_tokens.unwrap_or(default_limit(sample.thinks)), sample.phase());
        Ok(())
    }

    /// Compiles the schema, and tells of flags that have no effect on this draft.
    pub fn fit_to_pair(&self, request: &mut Request, pair: &Pair) -> Result<()> {
        match (self.lookup, &pair.models.draft) {
            (Some(true), None) => {
                pair.monitor.notice("--lookup has no effect without a draft; --draft ngram is lookup alone")
            }
            (Some(false), Some(draft)) if !draft.has_weights() => pair
                .monitor
                .notice("--lookup off has no effect when n-gram lookup is the draft; --draft none decodes plainly"),
            _ => {}
        }
        request.constraint = self.sampling.constraint(&pair.models.grammars)?;
        Ok(())
    }

    /// A command that measures or is scripted stays greedy. But models loop if they reason greedily, so then, and
    /// whenever a flag asks for sampling, the model's own settings fill in what the flags leave open.
    pub fn choose_sampling(&self, request: &mut Request, pair: &Pair, defaults: &ModelDefaults, prompt: &ChatPrompt) {
        let own = match prompt.thinks || request.sampling.is_some() || defaults.are_users_own {
            true => defaults.sampling.when(prompt.thinks),
            false => SamplingSettings::default(),
        };
        self.settle(request, own, self.sampling.seed.or(defaults.seed), &*pair.monitor);
        self.report_idle_budget(prompt, &*pair.monitor);
    }

    /// Sets the sampling from the flags, and else from the model's `own` settings.
    pub fn settle(&self, request: &mut Request, own: SamplingSettings, seed: Option<u64>, monitor: &dyn Monitor) {
        let settings = self.sampling.given().or(own);
        (request.sampling, request.penalties) = (settings.sampling(seed), settings.penalties());
        self.sampling.report_idle(request, monitor);
    }

    pub fn report_idle_budget(&self, prompt: &ChatPrompt, monitor: &dyn Monitor) {
        if self.reasoning.think_budget.is_some() && !prompt.thinks {
            monitor.notice("--think-budget has no effect: the model does not reason here");
        }
    }

    /// The context for a prompt and `limit` new tokens. A limit that the user has not set gives way to what fits on the
    /// devices that a plain answer would get.
    pub fn context_for(&self, prompt: usize, limit: usize, pair: &mut Pair) -> Result<usize> {
        let within_model = |new_tokens: usize| prompt.saturating_add(new_tokens).min(pair.models.target.context_limit);
        let (least, most) = (within_model(self.max_tokens.unwrap_or(ANSWER_TOKENS)), within_model(limit));
        if least < most { pair.context_between(least, most) } else { Ok(most) }
    }
}

pub fn default_limit(thinks: bool) -> usize {
    if thinks { REASONING_TOKENS } else { ANSWER_TOKENS }
}

pub fn switch() -> impl TypedValueParser<Value = bool> {
    PossibleValuesParser::new(["on", "off"]).map(|word| word.eq_ignore_ascii_case("on"))
}
