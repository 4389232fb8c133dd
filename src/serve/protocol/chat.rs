//! OpenAI's chat completions.

use serde::Serialize;
use serde_json::json;

use super::fields::Fields;
use super::lazy::{Each, With};
use super::openai::{self, Envelope};
use super::options::{self, MAX_CHOICES, MAX_TOP_LOGPROBS};
use super::reasoning;
use super::table::CHOICES;
use super::writer::{Events, Identity, Writer};
use crate::chat::{Conversation, Message, Tool};
use crate::serve::answer::{Answer, Block, Change, Choice, Scored};
use crate::serve::error::Result;
use crate::serve::query::{Input, Query};

pub fn read(fields: &Fields<'_>, identity: Identity) -> Result<(Query, Box<dyn Writer>)> {
    let (mut conversation, mut hosted) = (conversation(fields)?, Vec::new());
    let mut tool_use = openai::tool_use(fields, |choice| {
        Ok(choice.required("function", Fields::object)?.required("name", Fields::text)?.to_owned())
    })?;
    for (index, tool) in fields.list("tools")?.into_iter().flatten().enumerate() {
        if let Some(kind) = tool["type"].as_str().filter(|&kind| kind != "function") {
            hosted.push(kind);
            continue;
        }
        let wrong = |cause| fields.error(&format!("tools[{index}]"), format_args!("is wrong: {cause:#}"));
        let is_strict = tool["function"]["strict"] == true || tool["strict"] == true;
        let tool = Tool::from_json(tool).map_err(wrong)?;
        tool_use.strict.extend(is_strict.then(|| tool.name().to_owned()));
        conversation.tools.push(tool);
    }
    let top_logprobs = fields.count("top_logprobs", 0..=MAX_TOP_LOGPROBS)?.unwrap_or(0);
    let query = Query {
        ignored: options::skip_hosted_tools(fields, &hosted, &conversation, &tool_use)?,
        tool_use,
        logprobs: fields.flag("logprobs")?.unwrap_or(top_logprobs > 0).then_some(top_logprobs),
        choices: fields.count(fields.spelling(CHOICES), 1..=MAX_CHOICES)?.unwrap_or(1),
        ..options::query(fields, Input::Conversation(conversation), 1)?
    };
    let envelope = Envelope::new(fields, identity, "chatcmpl-", ["chat.completion", "chat.completion.chunk"])?;
    let writer = ChatWriter { envelope, has_logprobs: query.logprobs.is_some(), scored_sent: 0, calls_opened: 0 };
    Ok((query, Box::new(writer)))
}

fn conversation(fields: &Fields<'_>) -> Result<Conversation> {
    let message = |(index, message)| {
        let wrong = |cause| fields.error(&format!("messages[{index}]"), format_args!("is wrong: {cause:#}"));
        Message::from_json(message).map_err(wrong)
    };
    let (messages, mut conversation) = (fields.required("messages", Fields::list)?, reasoning::conversation(fields)?);
    conversation.messages = messages.iter().enumerate().map(message).collect::<Result<_>>()?;
    // The clients of Mistral and DeepSeek mark the message itself.
    conversation.continue_last |= messages.last().is_some_and(|last| last["prefix"] == true);
    Ok(conversation)
}

struct ChatWriter {
    envelope: Envelope,
    has_logprobs: bool,
    /// These two count within the choice that is being streamed.
    scored_sent: usize,
    calls_opened: usize,
}

impl ChatWriter {
    fn logprobs(&self, scored: &[Scored]) -> impl Serialize {
        let entries = openai::logprob_entries(scored, &self.envelope.identity.tokenizer);
        With(json!({ "refusal": null }), "content", Some(entries))
    }

    fn whole_choice(&self, index: usize, choice: &Choice) -> impl Serialize {
        let (mut reasoning, mut calls) = (String::new(), Vec::new());
        for block in &choice.blocks {
            match block {
                Block::Reasoning(text) => reasoning.push_str(text),
                Block::Call { call, whole: true } => calls.push(call),
                Block::Text(_) | Block::Call { whole: false, .. } => {}
            }
        }
        let content = Some(choice.text()).filter(|text| !text.is_empty() || calls.is_empty());
        let mut message = json!({ "role": "assistant", "content": content, "refusal": null });
        if !reasoning.is_empty() {
            message["reasoning_content"] = reasoning.into();
        }
        if !calls.is_empty() {
            message["tool_calls"] = json!(calls);
        }
        let reason = choice.ending.reason.name();
        let whole = json!({ "index": index, "message": message, "finish_reason": reason, "logprobs": null });
        With(whole, "logprobs", self.has_logprobs.then(|| self.logprobs(&choice.scored)))
    }
}

impl Writer for ChatWriter {
    fn whole(&self, answer: &Answer) -> String {
        let choices = answer.choices.iter().enumerate().map(|(index, choice)| self.whole_choice(index, choice));
        self.envelope.whole(Each(choices), answer)
    }

    fn change(&mut self, change: Change<'_>, answer: &Answer, events: &mut Events) {
        let delta = match change {
            Change::Begin => {
                (self.scored_sent, self.calls_opened) = (0, 0);
                json!({ "role": "assistant", "content": "" })
            }
            Change::Open => {
                let Block::Call { call, .. } = answer.block() else { return };
                let (index, function) = (self.calls_opened, json!({ "name": call.name, "arguments": "" }));
                self.calls_opened += 1;
                json!({ "tool_calls": [{ "index": index, "id": call.id, "type": "function", "function": function }] })
            }
            Change::Delta(text) => match answer.block() {
                Block::Reasoning(_) => json!({ "reasoning_content": text }),
                Block::Text(_) => json!({ "content": text }),
                Block::Call { .. } => {
                    json!({ "tool_calls": [{ "index": self.calls_opened - 1, "function": { "arguments": text } }] })
                }
            },
            Change::Step(step) => return self.envelope.add_step(step),
            Change::Close => return,
            Change::End => json!({}),
            Change::Done => return self.envelope.done(answer, events),
            Change::Failed(error) => return events.data(&openai::error(error)),
        };
        let unsent = &answer.choice().scored[self.scored_sent..];
        self.scored_sent += unsent.len();
        let logprobs = (!unsent.is_empty()).then(|| self.logprobs(unsent));
        self.envelope.chunk(
            With(json!({ "delta": delta, "logprobs": null }), "logprobs", logprobs),
            change,
            answer,
            events,
        );
    }
}
