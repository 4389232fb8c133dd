//! The protocols. Each reads its JSON into a [`Query`], and has a [`Writer`] for the answer.

mod chat;
mod completions;
mod fields;
mod json;
mod lazy;
mod messages;
mod openai;
mod options;
mod reasoning;
mod responses;
mod speculation;
mod table;
mod writer;

use serde_json::Value;

use self::fields::Fields;
pub use self::speculation::Speculation;
pub use self::writer::{Events, Identity, Writer};
use super::error::{ApiError, Result};
use super::query::Query;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Protocol {
    Chat,
    Completions,
    Responses,
    Messages,
}

impl Protocol {
    pub const ALL: [Self; 4] = [Self::Chat, Self::Completions, Self::Responses, Self::Messages];

    pub fn path(self) -> &'static str {
        match self {
            Self::Chat => "/v1/chat/completions",
            Self::Completions => "/v1/completions",
            Self::Responses => "/v1/responses",
            Self::Messages => "/v1/messages",
        }
    }

    /// The protocol whose errors a client expects from a path, which need not exist.
    pub fn of_path(path: &str) -> Self {
        Self::ALL.into_iter().find(|protocol| path.starts_with(protocol.path())).unwrap_or(Self::Chat)
    }

    pub fn read(self, body: &[u8], identity: Identity) -> Result<(Query, Box<dyn Writer>)> {
        let Value::Object(mut request) = json::parse(body)? else {
            return Err(ApiError::invalid("the body must be a JSON object"));
        };
        table::unwrap_settings(&mut request);
        let fields = Fields::of_request(&request);
        let (mut query, writer) = match self {
            Self::Chat => chat::read(&fields, identity),
            Self::Completions => completions::read(&fields, identity),
            Self::Responses => responses::read(&fields, identity),
            Self::Messages => messages::read(&fields, identity),
        }?;
        if query.speculation.steps && !(query.stream && matches!(self, Self::Chat | Self::Completions)) {
            return Err(ApiError::in_field("draftree.steps", "needs a stream of chat completions or of completions"));
        }
        query.ignored.extend(table::check_unread(&fields)?);
        Ok((query, writer))
    }

    pub fn error(self, error: &ApiError) -> Value {
        if self == Self::Messages { messages::error(error) } else { openai::error(error) }
    }
}
