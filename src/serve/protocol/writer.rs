//! What a protocol provides to write an answer, whole or as server-sent events.

use std::sync::Arc;
use std::time::SystemTime;

use serde::Serialize;
use serde_json::Value;

use super::lazy::{With, to_text};
use crate::serve::answer::{Answer, Change};
use crate::text::Tokenizer;

pub trait Writer: Send {
    /// The answer as one JSON document.
    fn whole(&self, answer: &Answer) -> String;

    /// The first events of a stream, sent before the request's turn has come.
    fn start(&mut self, _events: &mut Events) {}

    fn change(&mut self, change: Change<'_>, answer: &Answer, events: &mut Events);

    /// Tells a client that has heard nothing for a while that the request is alive.
    fn heartbeat(&mut self, events: &mut Events) {
        events.0.push_str(": heartbeat\n\n");
    }
}

/// What every answer says of itself.
pub struct Identity {
    pub model: String,
    pub tokenizer: Arc<Tokenizer>,
    /// Seconds since 1970.
    pub created: u64,
    unique: u128,
}

impl Identity {
    pub fn new(model: &str, tokenizer: &Arc<Tokenizer>) -> Self {
        let created = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        Self { model: model.to_owned(), tokenizer: Arc::clone(tokenizer), created, unique: rand::random() }
    }

    pub fn id(&self, prefix: &str) -> String {
        format!("{prefix}{:032x}", self.unique)
    }
}

/// Server-sent events. Compact JSON has no line breaks, so no text can end an event early.
#[derive(Default)]
pub struct Events(pub String);

impl Events {
    pub fn data(&mut self, data: &impl Serialize) {
        self.0.extend(["data: ", &to_text(data), "\n\n"]);
    }

    /// An event that is named after its `type`.
    pub fn named(&mut self, event: Value) {
        self.named_with(&With(event, "", None::<()>));
    }

    pub fn named_with(&mut self, event: &With<impl Serialize>) {
        self.0.extend(["event: ", event.0["type"].as_str().expect("an event has a type"), "\n"]);
        self.data(event);
    }
}

/// Adds the fields of one object to another.
pub fn merged(mut object: Value, more: Value) -> Value {
    if let (Some(object), Value::Object(more)) = (object.as_object_mut(), more) {
        object.extend(more);
    }
    object
}
