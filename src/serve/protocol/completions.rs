//! OpenAI's completions: prompts are continued as they are, with no template.

use serde::Serialize;
use serde_json::{Map, Value, json};

use super::fields::Fields;
use super::lazy::{Each, With};
use super::openai::{self, Envelope, finite};
use super::options::{self, MAX_CHOICES, MAX_TOP_LOGPROBS};
use super::table::{CHOICES, FOR_TEMPLATE, THINK_BUDGET};
use super::writer::{Events, Identity, Writer};
use crate::serve::answer::{Answer, Change, Scored};
use crate::serve::error::Result;
use crate::serve::query::{Input, Query, RawPrompt};

/// Prompts times `n`.
const MAX_ANSWERS: usize = 1024;

pub fn read(fields: &Fields<'_>, identity: Identity) -> Result<(Query, Box<dyn Writer>)> {
    FOR_TEMPLATE.into_iter().for_each(|names| fields.pass_over(names));
    let prompts = fields.required("prompt", |fields, key| {
        fields.typed(key, "a string, an array of token ids, or an array of either", prompts)
    })?;
    let choices = fields.count(fields.spelling(CHOICES), 1..=MAX_CHOICES)?.unwrap_or(1);
    if prompts.len() * choices > MAX_ANSWERS {
        return Err(
            fields.error("prompt", format_args!("and `n` ask for more than the limit of {MAX_ANSWERS} answers"))
        );
    }
    if fields.count("best_of", 1..=usize::MAX)?.is_some_and(|best_of| best_of > choices) {
        return Err(fields.error("best_of", "is not supported above `n`"));
    }
    let query = Query {
        logprobs: fields.count("logprobs", 0..=MAX_TOP_LOGPROBS)?,
        echo: fields.flag("echo")?.unwrap_or(false),
        choices,
        ..options::query(fields, Input::Raw(prompts), 0)?
    };
    if query.max_tokens == Some(0) && !query.echo {
        return Err(fields.error("max_tokens", "must be at least 1, unless `echo` is true"));
    }
    if query.think_budget.is_some_and(|tokens| tokens != usize::MAX) {
        return Err(fields.error(fields.spelling(THINK_BUDGET), "is for messages: a raw prompt has no reasoning"));
    }
    let envelope = Envelope::new(fields, identity, "cmpl-", ["text_completion"; 2])?;
    let writer = CompletionWriter { envelope, has_logprobs: query.logprobs.is_some(), scored_sent: 0, offset: 0 };
    Ok((query, Box::new(writer)))
}

fn prompts(value: &Value) -> Option<Vec<RawPrompt>> {
    let prompt = |value: &Value| match value {
        Value::String(text) => Some(RawPrompt::Text(text.clone())),
        other => other.as_array()?.iter().map(options::token_id).collect::<Option<_>>().map(RawPrompt::Tokens),
    };
    prompt(value).map(|prompt| vec![prompt]).or_else(|| value.as_array()?.iter().map(prompt).collect())
}

struct CompletionWriter {
    envelope: Envelope,
    has_logprobs: bool,
    /// The tokens of the streamed choice that have been listed, and the characters that they print.
    scored_sent: usize,
    offset: usize,
}

impl CompletionWriter {
    /// Tokens are keys of an object here, so one that is part of a character is spelled in bytes, as OpenAI does.
    fn spell(&self, token: u32) -> String {
        let bytes = self.envelope.identity.tokenizer.spelling(token);
        str::from_utf8(bytes).map_or_else(|_| format!("bytes:{}", bytes.escape_ascii()), str::to_owned)
    }

    fn logprobs<'a>(&'a self, scored: &'a [Scored], offset: &mut usize) -> Option<impl Serialize + use<'a>> {
        if !self.has_logprobs {
            return None;
        }
        let top = |scored: &Scored| {
            let mut top = Map::new();
            for &(token, logprob) in scored.top.iter().chain([&(scored.token, scored.logprob?)]) {
                top.entry(self.spell(token)).or_insert(finite(logprob).into());
            }
            Some(top)
        };
        let advance = |scored: &Scored| {
            let bytes = self.envelope.identity.tokenizer.token_bytes(scored.token);
            let characters = bytes.iter().filter(|byte| !(0x80..0xc0).contains(*byte)).count();
            std::mem::replace(offset, *offset + characters)
        };
        let lists = json!({
            "tokens": Value::from_iter(scored.iter().map(|scored| self.spell(scored.token))),
            "token_logprobs": Value::from_iter(scored.iter().map(|scored| scored.logprob.map(finite))),
            "text_offset": Value::from_iter(scored.iter().map(advance)),
        });
        Some(With(lists, "top_logprobs", Some(Each(scored.iter().map(top)))))
    }
}

impl Writer for CompletionWriter {
    fn whole(&self, answer: &Answer) -> String {
        let choices = answer.choices.iter().enumerate().map(|(index, choice)| {
            let (text, reason) = (choice.text(), choice.ending.reason.name());
            let whole = json!({ "index": index, "text": text, "logprobs": null, "finish_reason": reason });
            With(whole, "logprobs", self.logprobs(&choice.scored, &mut 0))
        });
        self.envelope.whole(Each(choices), answer)
    }

    fn change(&mut self, change: Change<'_>, answer: &Answer, events: &mut Events) {
        let text = match change {
            Change::Begin => return (self.scored_sent, self.offset) = (0, 0),
            Change::Step(step) => return self.envelope.add_step(step),
            Change::Open | Change::Close => return,
            Change::Delta(text) => text,
            Change::End => "",
            Change::Done => return self.envelope.done(answer, events),
            Change::Failed(error) => return events.data(&openai::error(error)),
        };
        let (scored, mut offset) = (&answer.choice().scored, self.offset);
        let logprobs = self.logprobs(&scored[self.scored_sent..], &mut offset);
        self.envelope.chunk(
            With(json!({ "text": text, "logprobs": null }), "logprobs", logprobs),
            change,
            answer,
            events,
        );
        (self.scored_sent, self.offset) = (scored.len(), offset);
    }
}
