//! Takes in a request's body, within limits of size and time.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::Request;
use axum::http::{StatusCode, header};
use futures_util::StreamExt;
use hyper::body::Body as _;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::serve::error::{ApiError, Result};

const MAX_BODY_BYTES: usize = 64 << 20;
/// For the bodies of all requests that are arriving or being read.
const MAX_HELD_BYTES: usize = 8 * MAX_BODY_BYTES;
const MAX_SILENCE: Duration = Duration::from_secs(30);

/// Bytes are charged as they arrive, so a client that announces a large body and sends none holds nothing.
pub struct Intake(Arc<Semaphore>);

pub struct Body {
    bytes: Vec<u8>,
    charge: OwnedSemaphorePermit,
}

impl Body {
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }
}

impl Default for Intake {
    fn default() -> Self {
        Self(Arc::new(Semaphore::new(MAX_HELD_BYTES)))
    }
}

impl Intake {
    pub async fn read(&self, request: Request) -> Result<Body> {
        require_json(&request)?;
        check_size(request.body().size_hint().lower() as usize)?;
        let (mut body, mut chunks) =
            (Body { bytes: Vec::new(), charge: self.charge(0)? }, request.into_body().into_data_stream());
        let silent = |_| ApiError::new(StatusCode::REQUEST_TIMEOUT, "timeout", "the body stopped arriving");
        while let Some(chunk) = tokio::time::timeout(MAX_SILENCE, chunks.next()).await.map_err(silent)? {
            let chunk = chunk.map_err(|error| ApiError::invalid(format!("the body cannot be read: {error}")))?;
            check_size(body.bytes.len() + chunk.len())?;
            body.charge.merge(self.charge(chunk.len())?);
            body.bytes.extend_from_slice(&chunk);
        }
        Ok(body)
    }

    fn charge(&self, bytes: usize) -> Result<OwnedSemaphorePermit> {
        let permit = Arc::clone(&self.0).try_acquire_many_owned(bytes as u32);
        permit.map_err(|_| ApiError::busy("too many large requests are arriving at once"))
    }
}

fn check_size(bytes: usize) -> Result<()> {
    if bytes <= MAX_BODY_BYTES {
        return Ok(());
    }
    let message = format!("the body is larger than the limit of {} MiB", MAX_BODY_BYTES >> 20);
    Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, "request_too_large", message))
}

/// A web page can post a form or plain text anywhere. For JSON, the browser first asks the server.
fn require_json(request: &Request) -> Result<()> {
    let given = request.headers().get(header::CONTENT_TYPE).and_then(|value| value.to_str().ok()).unwrap_or_default();
    let message = if !given.split(';').next().unwrap_or_default().trim().eq_ignore_ascii_case("application/json") {
        "the request needs the header `Content-Type: application/json`"
    } else if request.headers().get(header::CONTENT_ENCODING).is_some_and(|encoding| encoding != "identity") {
        "the body must not be compressed"
    } else {
        return Ok(());
    };
    Err(ApiError::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, "unsupported_media_type", message))
}
