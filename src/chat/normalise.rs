//! Turns what clients send into what a template can take, so that nothing is rejected or lost on the way.

use std::collections::HashMap;

use super::conversation::{Message, Role};
use super::traits::Traits;

const NO_QUESTION: &str = "[the user has written nothing]";

pub fn normalise(mut messages: Vec<Message>, traits: &Traits) -> Vec<Message> {
    if traits.reads_reasoning {
        messages.iter_mut().for_each(split_reasoning);
    }
    order_results(&mut messages);

    let mut result: Vec<Message> = Vec::with_capacity(messages.len());
    // Whether the last message of `result` was made to carry text for the user's next one.
    let mut carries = false;
    for mut message in messages {
        let last = result.last().map(|last| last.role);
        let joins = match message.role {
            Role::System | Role::Developer => {
                let leads = last.is_none() || result.len() == 1 && last == Some(Role::System);
                let stays = if leads { !traits.rejects_system } else { !traits.loses_late_system };
                message.role = if stays { Role::System } else { Role::User };
                // A late one is never moved to the top, which would void the whole cached conversation.
                if stays { leads && last.is_some() } else { matches!(last, Some(Role::User | Role::Tool)) }
            }
            Role::Tool if traits.drops_results => {
                message = Message::new(Role::User, format!("<tool_response>\n{}\n</tool_response>", message.content));
                last == Some(Role::User)
            }
            role => {
                let is_repeat = traits.needs_turns && last == Some(role) && role != Role::Tool;
                let joins = std::mem::take(&mut carries) && role == Role::User || is_repeat;
                push(&mut result, message, joins);
                continue;
            }
        };
        carries = message.role == Role::User && (carries || !joins);
        push(&mut result, message, joins);
    }
    supply_question(&mut result, traits);
    result
}

/// A client that has compacted its history may have dropped the user's message, which some templates insist on.
fn supply_question(messages: &mut Vec<Message>, traits: &Traits) {
    let is_question = |message: &Message| {
        let text = message.content.trim();
        message.role == Role::User && !(text.starts_with("<tool_response>") && text.ends_with("</tool_response>"))
    };
    let first = messages.iter().take_while(|message| message.role == Role::System).count();
    let is_missing = traits.needs_user && !messages.iter().any(is_question);
    match messages.get_mut(first).filter(|_| traits.needs_turns) {
        Some(first) if first.role == Role::User && is_missing => first.content.insert_str(0, NO_QUESTION),
        Some(first) if first.role == Role::User => {}
        None if !is_missing => {}
        _ => messages.insert(first, Message::new(Role::User, NO_QUESTION)),
    }
}

fn push(messages: &mut Vec<Message>, message: Message, joins: bool) {
    match messages.last_mut() {
        Some(last) if joins => {
            let gap = if last.content.is_empty() || message.content.is_empty() { "" } else { "\n\n" };
            last.content.extend([gap, &message.content]);
            last.tool_calls.extend(message.tool_calls);
        }
        _ => messages.push(message),
    }
}

/// Some clients send old reasoning back at the start of the content. A closing tag alone may be a mere mention.
pub(super) fn split_reasoning(message: &mut Message) {
    if message.role != Role::Assistant || message.reasoning.is_some() {
        return;
    }
    let opened = message.content.trim_start().strip_prefix("<think>");
    if let Some((reasoning, content)) = opened.and_then(|opened| opened.split_once("</think>")) {
        message.reasoning = Some(reasoning.trim_matches('\n').to_owned());
        message.content = content.trim_start_matches('\n').to_owned();
    }
}

/// Templates ignore ids, so a model can pair results with calls only by their order.
fn order_results(messages: &mut [Message]) {
    for turn in messages.chunk_by_mut(|_, next| next.role == Role::Tool) {
        let Some((caller, results)) = turn.split_first_mut() else { continue };
        let places: HashMap<&str, usize> = caller.tool_calls.iter().map(|call| &*call.id).zip(0..).collect();
        let place = |result: &Message| places.get(result.tool_call_id.as_deref()?).copied();
        if results.iter().all(|result| place(result).is_some()) {
            results.sort_by_key(place);
        }
    }
}
