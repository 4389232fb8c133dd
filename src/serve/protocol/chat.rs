//! OpenAI's chat completions.

use serde_json::{Value, json};

use super::fields::Fields;
use super::openai::{self, Envelope};
use super::options::{self, MAX_CHOICES, MAX_TOP_LOGPROBS};
use super::writer::{Events, Identity, Writer};
use crate::chat::{Conversation, Message, Tool};
use crate::serve::answer::{Answer, Block, Change, Choice, Scored};
use crate::serve::error::Result;
use crate::serve::query::{Input, Query, ToolUse};

pub fn read(fields: &Fields<'_>, identity: Identity) -> Result<(Query, Box<dyn Writer>)> {
    fields.refuse("functions", "give them as `tools`")?;
    fields.refuse("audio", "this server writes only text")?;
    let (mut conversation, mut ignored) = (conversation(fields)?, Vec::new());
    let mut tool_use = ToolUse {
        choice: openai::tool_choice(fields, |choice| {
            Ok(choice.required("function", Fields::object)?.required("name", Fields::text)?.to_owned())
        })?,
        single_call: fields.flag("parallel_tool_calls")? == Some(false),
        strict: false,
    };
    for (index, tool) in fields.list("tools")?.into_iter().flatten().enumerate() {
        if let Some(kind) = tool["type"].as_str().filter(|&kind| kind != "function") {
            ignored.push(options::skipped_tool(kind));
            continue;
        }
        let wrong = |cause| fields.error(&format!("tools[{index}]"), format_args!("is wrong: {cause:#}"));
        conversation.tools.push(Tool::from_json(tool).map_err(wrong)?);
        tool_use.strict |= tool["function"]["strict"] == true;
    }
    let top_logprobs = fields.count("top_logprobs", 0..=MAX_TOP_LOGPROBS)?.unwrap_or(0);
    let query = Query {
        tool_use,
        schema: fields.object("response_format")?.as_ref().map_or(Ok(None), openai::format_schema)?,
        stop: options::stop_strings(fields, "stop")?,
        logprobs: fields.flag("logprobs")?.unwrap_or(top_logprobs > 0).then_some(top_logprobs),
        choices: fields.count("n", 1..=MAX_CHOICES)?.unwrap_or(1),
        ignored,
        ..options::query(fields, Input::Conversation(conversation), &["max_completion_tokens", "max_tokens"])?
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
    let nested_effort = fields.object("reasoning")?.map(|reasoning| reasoning.text("effort")).transpose()?.flatten();
    Ok(Conversation {
        messages: fields.required("messages", Fields::list)?.iter().enumerate().map(message).collect::<Result<_>>()?,
        effort: fields.text("reasoning_effort")?.or(nested_effort).map(str::to_owned),
        continue_last: fields.flag("continue_final_message")?.unwrap_or(false),
        ..options::conversation(fields)?
    })
}

struct ChatWriter {
    envelope: Envelope,
    has_logprobs: bool,
    /// These two count within the choice that is being streamed.
    scored_sent: usize,
    calls_opened: usize,
}

impl ChatWriter {
    fn logprobs(&self, scored: &[Scored]) -> Value {
        json!({ "content": openai::logprob_entries(scored, &self.envelope.identity.tokenizer), "refusal": null })
    }

    fn whole_choice(&self, index: usize, choice: &Choice) -> Value {
        let (mut reasoning, mut calls) = (String::new(), Vec::new());
        for block in &choice.blocks {
            match block {
                Block::Reasoning(text) => reasoning.push_str(text),
                Block::Call { call, whole: true } => calls.push(call),
                Block::Text(_) | Block::Call { whole: false, .. } => {}
            }
        }
        let content = Some(choice.text()).filter(|text| !text.is_empty() || calls.is_empty());
        let mut message = json!({ "role": "assistant", "content": content });
        if !reasoning.is_empty() {
            message["reasoning_content"] = reasoning.into();
        }
        if !calls.is_empty() {
            message["tool_calls"] = json!(calls);
        }
        let mut whole = json!({ "index": index, "message": message, "finish_reason": choice.ending.reason.name() });
        whole["logprobs"] = self.has_logprobs.then(|| self.logprobs(&choice.scored)).into();
        whole
    }
}

impl Writer for ChatWriter {
    fn whole(&self, answer: &Answer) -> Value {
        let choices = answer.choices.iter().enumerate().map(|(index, choice)| self.whole_choice(index, choice));
        self.envelope.whole(choices.collect(), answer)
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
            Change::Close => return,
            Change::End => json!({}),
            Change::Done => return self.envelope.done(answer, events),
            Change::Failed(error) => return events.data(&openai::error(error)),
        };
        let unsent = &answer.choice().scored[self.scored_sent..];
        self.scored_sent += unsent.len();
        let logprobs = (!unsent.is_empty()).then(|| self.logprobs(unsent));
        self.envelope.chunk(json!({ "delta": delta, "logprobs": logprobs }), change, answer, events);
    }
}
