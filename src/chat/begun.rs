//! A last message of the assistant's that the model is to go on with.

use anyhow::Result;

use super::conversation::{Message, Role};
use super::normalise::split_reasoning;
use crate::support::refuse;
use crate::text::Tokenizer;

/// Where the model takes over.
pub(super) enum Begun {
    /// Inside this reasoning.
    Reasoning(String),
    /// At the start of the answer, after this reasoning.
    AfterReasoning(String),
    /// Inside this answer.
    Answer(String),
}

impl Begun {
    /// Looks at the last message, and removes it unless the template is to write it.
    pub fn take(messages: &mut Vec<Message>) -> Option<Self> {
        let mut last = messages.last().filter(|last| last.role == Role::Assistant)?.clone();
        let opened = last.content.trim_start().strip_prefix("<think>").filter(|_| last.reasoning.is_none());
        let begun = match opened {
            Some(open) if !open.contains("</think>") => Some(Self::Reasoning(open.to_owned())),
            _ => {
                let is_closed = opened.is_some();
                split_reasoning(&mut last);
                match last.reasoning {
                    _ if !last.content.trim().is_empty() => return Some(Self::Answer(last.content)),
                    reasoning if is_closed => reasoning.map(Self::AfterReasoning),
                    reasoning => reasoning.filter(|reasoning| !reasoning.trim().is_empty()).map(Self::Reasoning),
                }
            }
        };
        messages.pop();
        begun
    }

    /// Makes the template's `text` end where the model takes over.
    pub fn end_prompt(&self, text: &mut String, tokenizer: &Tokenizer) -> Result<()> {
        let (reasoning, closing) = match self {
            Self::Answer(content) => return cut_after(text, &super::prompt::shield_answer(content, tokenizer)),
            Self::Reasoning(reasoning) => (reasoning, ""),
            Self::AfterReasoning(reasoning) => (reasoning, "\n</think>\n\n"),
        };
        let opened = text.trim_end().strip_suffix("<think>").map(str::len);
        text.truncate(opened.unwrap_or(text.len()));
        text.extend(["<think>\n", &tokenizer.shield(reasoning.trim_start_matches('\n')), closing]);
        Ok(())
    }
}

/// Ends the prompt where the assistant's unfinished `content` ends. The template may have trimmed it.
fn cut_after(text: &mut String, content: &str) -> Result<()> {
    let found = [content.trim_start(), content.trim()].into_iter().find_map(|part| {
        let start = text.rfind(content.trim())?;
        text[start..].starts_with(part).then_some(start + part.len())
    });
    let Some(end) = found else { refuse!("the chat template changes the last message, so it cannot be continued") };
    text.truncate(end);
    Ok(())
}
