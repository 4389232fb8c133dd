//! Turns what clients send into what a template can take, so that nothing is rejected or lost on the way.

use std::collections::HashMap;

use super::conversation::{Message, Role};
use super::traits::Traits;

pub fn normalise(messages: &[Message], traits: &Traits) -> Vec<Message> {
    let mut messages = messages.to_vec();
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
                let joins = std::mem::take(&mut carries) && role == Role::User;
                push(&mut result, message, joins);
                continue;
            }
        };
        carries = message.role == Role::User && (carries || !joins);
        push(&mut result, message, joins);
    }
    result
}

fn push(messages: &mut Vec<Message>, message: Message, joins: bool) {
    match messages.last_mut() {
        Some(last) if joins => {
            let gap = if last.content.is_empty() || message.content.is_empty() { "" } else { "\n\n" };
            last.content.extend([gap, &message.content]);
        }
        _ => messages.push(message),
    }
}

/// Some clients send old reasoning back inside the content. Its opening tag is missing if the prompt held that.
fn split_reasoning(message: &mut Message) {
    if message.role != Role::Assistant || message.reasoning.is_some() {
        return;
    }
    let parts = match message.content.trim_start().strip_prefix("<think>") {
        Some(opened) => opened.split_once("</think>"),
        None => message.content.split_once("\n</think>").filter(|(before, _)| !before.contains("<think>")),
    };
    if let Some((reasoning, content)) = parts {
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
