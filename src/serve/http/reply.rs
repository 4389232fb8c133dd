//! Turns a request's updates into an HTTP response: one document, or a stream with heartbeats.

use std::convert::Infallible;
use std::time::Duration;

use axum::Json;
use axum::body::Body;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use futures_util::stream::{self, StreamExt};
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::{Instant, timeout_at};

use crate::chat::Event;
use crate::serve::answer::{Answer, Update};
use crate::serve::error::{ApiError, Result};
use crate::serve::protocol::{Events, Protocol, Writer};

/// An answer that is not streamed waits in memory until it is whole.
const MAX_WHOLE_BYTES: usize = 512 << 20;

/// A request that is in the queue or running. Dropping it calls the request off.
pub struct Pending {
    pub updates: UnboundedReceiver<Vec<Update>>,
    pub answer: Answer,
    pub writer: Box<dyn Writer>,
    pub hides_reasoning: bool,
}

impl Pending {
    async fn next(&mut self) -> Vec<Update> {
        let lost = || vec![Update::Failed(ApiError::internal("the engine stopped without an answer"))];
        let mut updates = self.updates.recv().await.unwrap_or_else(lost);
        updates.retain(|update| !(self.hides_reasoning && matches!(update, Update::Parsed(Event::Reasoning(_)))));
        updates
    }

    pub async fn whole(mut self) -> Result<Response> {
        let mut bytes = 0;
        loop {
            for update in self.next().await {
                bytes += update.bytes();
                match update {
                    _ if bytes > MAX_WHOLE_BYTES => {
                        let limit = MAX_WHOLE_BYTES >> 20;
                        let advice = "stream it, or ask for fewer choices, tokens or log-probabilities";
                        return Err(ApiError::invalid(format!(
                            "the answer is above the limit of {limit} MiB: {advice}"
                        )));
                    }
                    Update::Failed(error) => return Err(error),
                    Update::Done => {
                        let document = off_thread(move || Ok(self.writer.whole(&self.answer))).await?;
                        return Ok(([(header::CONTENT_TYPE, "application/json")], document).into_response());
                    }
                    update => self.answer.apply(update, &mut |_, _| {}),
                }
            }
        }
    }

    pub fn stream(mut self, heartbeat: Duration) -> Response {
        let mut first = Events::default();
        self.writer.start(&mut first);
        let rest = stream::unfold(Some(self), move |pending| async move {
            let mut pending = pending?;
            let (events, is_last) = pending.next_events(heartbeat).await;
            Some((events, (!is_last).then_some(pending)))
        });
        let chunks = stream::iter([first]).chain(rest).map(|events| Ok::<_, Infallible>(events.0));
        let headers = [
            ("content-type", "text/event-stream; charset=utf-8"),
            ("cache-control", "no-cache"),
            // nginx would otherwise hold events back.
            ("x-accel-buffering", "no"),
        ];
        (headers, Body::from_stream(chunks)).into_response()
    }

    /// Waits for something to send. Updates that give no event, as while text is held back, do not delay the heartbeat.
    async fn next_events(&mut self, heartbeat: Duration) -> (Events, bool) {
        let (mut events, mut is_last, deadline) = (Events::default(), false, Instant::now() + heartbeat);
        while events.0.is_empty() && !is_last {
            let Ok(updates) = timeout_at(deadline, self.next()).await else {
                self.writer.heartbeat(&mut events);
                break;
            };
            for update in updates {
                is_last |= matches!(update, Update::Done | Update::Failed(_));
                if matches!(update, Update::Begin(_)) && !self.answer.choices.is_empty() {
                    self.answer.forget_text();
                }
                self.answer.apply(update, &mut |change, answer| self.writer.change(change, answer, &mut events));
            }
        }
        (events, is_last)
    }
}

/// Runs slow work in the pool. A panic there fails only its own request.
pub async fn off_thread<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(|_| ApiError::internal("the server failed on this request"))?
}

pub fn failure(protocol: Protocol, error: &ApiError) -> Response {
    let mut response = (error.status, Json(protocol.error(error))).into_response();
    let advice = match error.status {
        StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => (header::RETRY_AFTER, "5"),
        StatusCode::UNAUTHORIZED => (header::WWW_AUTHENTICATE, "Bearer"),
        _ => return response,
    };
    response.headers_mut().insert(advice.0, HeaderValue::from_static(advice.1));
    response
}
