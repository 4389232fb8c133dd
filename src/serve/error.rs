//! Why a request gets no answer. Each protocol writes this in its own form.

use axum::http::StatusCode;

use crate::support::Refusal;

/// A message may quote the request, so it is cut to this many bytes.
const MAX_MESSAGE_BYTES: usize = 2000;

pub type Result<T, E = ApiError> = std::result::Result<T, E>;

#[derive(Clone, Debug)]
pub struct ApiError {
    pub status: StatusCode,
    /// OpenAI's `code`. The log has this and never the message, which may quote a prompt.
    pub code: &'static str,
    pub message: String,
    /// The field at fault.
    pub param: Option<String>,
    pub overflow: Option<Overflow>,
}

/// A prompt that leaves no room for an answer. Agents know each protocol's words for it, and then compact.
#[derive(Clone, Copy, Debug)]
pub struct Overflow {
    pub tokens: usize,
    /// The text was too long to be worth encoding, and has at least `tokens`.
    pub lower_bound: bool,
    pub context: usize,
}

impl ApiError {
    pub fn new(status: StatusCode, code: &'static str, message: impl Into<String>) -> Self {
        let mut message = message.into();
        if message.len() > MAX_MESSAGE_BYTES {
            message.truncate(message.floor_char_boundary(MAX_MESSAGE_BYTES));
            message.push('…');
        }
        Self { status, code, message, param: None, overflow: None }
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "invalid_request", message)
    }

    pub fn in_field(param: impl Into<String>, problem: impl std::fmt::Display) -> Self {
        let param = param.into();
        Self { param: Some(param.clone()), ..Self::invalid(format!("`{param}` {problem}")) }
    }

    pub fn overflow(overflow: Overflow) -> Self {
        let Overflow { tokens, lower_bound, context } = overflow;
        let at_least = if lower_bound { "at least " } else { "" };
        let message = format!(
            "This model's maximum context length is {context} tokens. However, the prompt has {at_least}{tokens} \
             tokens, which leaves no room for an answer. Please reduce the length of the messages."
        );
        Self { overflow: Some(overflow), ..Self::new(StatusCode::BAD_REQUEST, "context_length_exceeded", message) }
    }

    pub fn internal(message: impl Into<String>) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, "server_error", message)
    }

    pub fn unavailable(message: impl Into<String>) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, "unavailable", message)
    }

    pub fn shutting_down() -> Self {
        Self::unavailable("the server is shutting down")
    }

    pub fn busy(message: impl Into<String>) -> Self {
        Self::new(StatusCode::TOO_MANY_REQUESTS, "rate_limit_exceeded", message)
    }
}

/// Clients retry a 5xx, so what the request got wrong must be a 400.
impl From<anyhow::Error> for ApiError {
    fn from(error: anyhow::Error) -> Self {
        let message = format!("{error:#}");
        if error.is::<Refusal>() { Self::invalid(message) } else { Self::internal(message) }
    }
}
