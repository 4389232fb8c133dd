//! The endpoints.

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::extract::{Request, State};
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use serde_json::{Value, json};
use tokio::sync::mpsc;

use super::body::Intake;
use super::guard::Guard;
use super::reply::{Pending, failure, off_thread};
use crate::serve::answer::{Answer, Update};
use crate::serve::error::{ApiError, Result};
use crate::serve::journal::Journal;
use crate::serve::page;
use crate::serve::prepare::Preparer;
use crate::serve::protocol::{Identity, Protocol};
use crate::serve::queue::{Job, Queue};

const COUNT_TOKENS: &str = "/v1/messages/count_tokens";
/// Probes and balancers reach this without the key.
const HEALTH: &str = "/health";

pub struct Shared {
    pub model: String,
    pub guard: Guard,
    pub preparer: Preparer,
    pub queue: Arc<Queue>,
    pub journal: Arc<Journal>,
    pub heartbeat: Duration,
}

struct Server {
    shared: Shared,
    intake: Intake,
    /// What `/v1/models` lists.
    card: Value,
}

type App = State<Arc<Server>>;

pub fn router(shared: Shared) -> Router {
    let (created, context) = (shared.identity().created, shared.preparer.context);
    let card = json!({
        "id": shared.model,
        "object": "model",
        "created": created,
        "owned_by": "draftree",
        "max_model_len": context,
        // Anthropic's names.
        "type": "model",
        "display_name": shared.model,
        "lifecycle": "active",
        "max_input_tokens": context,
        "created_at": jiff::Timestamp::from_second(created as i64).unwrap_or_default().to_string(),
    });
    let server = Arc::new(Server { shared, intake: Intake::default(), card });
    let mut router = Router::new();
    for protocol in Protocol::ALL {
        let handler = move |State(server): App, request: Request| async move {
            answer(&server, protocol, request).await.unwrap_or_else(|error| server.refuse(protocol.path(), &error))
        };
        router = router.route(protocol.path(), post(handler));
    }
    router
        .route(COUNT_TOKENS, post(count_tokens))
        .route("/v1/models", get(models))
        .route("/v1/models/{*name}", get(|State(server): App| async move { Json(server.card.clone()) }))
        .route(HEALTH, get(health))
        .route("/metrics", get(metrics))
        .merge(page::router())
        .fallback(not_found)
        .method_not_allowed_fallback(wrong_method)
        .layer(middleware::from_fn_with_state(Arc::clone(&server), admit))
        .with_state(server)
}

impl Shared {
    fn identity(&self) -> Identity {
        Identity::new(&self.model, self.preparer.tokenizer())
    }
}

impl Server {
    fn refuse(&self, path: &str, error: &ApiError) -> Response {
        // A path is the client's text, and only ours become labels of metrics.
        let ours = Protocol::ALL.map(Protocol::path).into_iter().chain([COUNT_TOKENS]).find(|ours| *ours == path);
        self.shared.journal.refused(ours.unwrap_or("other"), error);
        failure(Protocol::of_path(path), error)
    }
}

/// Checks who is asking, and tells a browser that an allowed page may read the answer.
async fn admit(State(server): App, request: Request, next: Next) -> Response {
    let (guard, path, headers) = (&server.shared.guard, request.uri().path(), request.headers());
    if let Err(error) = guard.check_host(headers).and_then(|()| guard.check_origin(headers)) {
        return server.refuse(path, &error);
    }
    let origin = headers.get(header::ORIGIN).cloned();
    let mut response = match guard.check_key(headers) {
        _ if request.method() == Method::OPTIONS => preflight(headers),
        Err(error) if path != HEALTH && !page::has(path) => server.refuse(path, &error),
        _ => next.run(request).await,
    };
    if let Some(origin) = origin {
        response.headers_mut().insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin);
        response.headers_mut().insert(header::VARY, HeaderValue::from_static("origin"));
    }
    response
}

fn preflight(request: &HeaderMap) -> Response {
    let allowed = [(header::ACCESS_CONTROL_ALLOW_METHODS, "GET, POST"), (header::ACCESS_CONTROL_MAX_AGE, "600")];
    let wanted = request.get(header::ACCESS_CONTROL_REQUEST_HEADERS).cloned();
    let wanted = wanted.map(|names| [(header::ACCESS_CONTROL_ALLOW_HEADERS, names)]);
    (StatusCode::NO_CONTENT, allowed, wanted, ()).into_response()
}

/// All that can be wrong with a request is found before it joins the queue, and so before a stream's 200.
async fn answer(server: &Arc<Server>, protocol: Protocol, request: Request) -> Result<Response> {
    let Shared { queue, heartbeat, .. } = &server.shared;
    queue.check_room()?;
    let (body, arrived, reader) = (server.intake.read(request).await?, Instant::now(), Arc::clone(server));
    let (work, writer, (choices, stream, hides_reasoning)) = off_thread(move || {
        let Shared { preparer, journal, .. } = &reader.shared;
        let (query, writer) = protocol.read(body.bytes(), reader.shared.identity())?;
        let form = (query.choices, query.stream, query.hides_reasoning);
        Ok((preparer.prepare(query, journal), writer, form))
    })
    .await?;

    let (sender, updates) = mpsc::unbounded_channel();
    match work {
        Ok(work) => queue.push(Job { route: protocol.path(), arrived, work: work.into(), updates: sender })?,
        // Codex compacts its history only if the overflow comes as an event.
        Err(error) if protocol == Protocol::Responses && stream && error.overflow.is_some() => {
            server.shared.journal.refused(protocol.path(), &error);
            let _ = sender.send(vec![Update::Failed(error)]);
        }
        Err(error) => return Err(error),
    }
    let pending = Pending { updates, answer: Answer::new(choices), writer, hides_reasoning };
    // The engine's thread has already logged a failure that comes after the queue.
    Ok(if stream {
        pending.stream(*heartbeat)
    } else {
        pending.whole().await.unwrap_or_else(|error| failure(protocol, &error))
    })
}

async fn count_tokens(State(server): App, request: Request) -> Response {
    let count = async {
        let (body, reader) = (server.intake.read(request).await?, Arc::clone(&server));
        off_thread(move || {
            let (query, _) = Protocol::Messages.read(body.bytes(), reader.shared.identity())?;
            reader.shared.preparer.count_tokens(query)
        })
        .await
    };
    match count.await {
        Ok(tokens) => Json(json!({ "input_tokens": tokens })).into_response(),
        Err(error) => server.refuse(COUNT_TOKENS, &error),
    }
}

async fn models(State(server): App) -> Json<Value> {
    let id = &server.card["id"];
    Json(json!({ "object": "list", "data": [server.card], "has_more": false, "first_id": id, "last_id": id }))
}

async fn health(State(server): App) -> Response {
    match server.shared.queue.closed() {
        None => Json(json!({ "status": "ok" })).into_response(),
        Some(error) => failure(Protocol::Chat, &ApiError::unavailable(error.message)),
    }
}

async fn metrics(State(server): App) -> impl IntoResponse {
    let text = server.shared.journal.metrics(server.shared.queue.load());
    ([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text)
}

async fn not_found(State(server): App, request: Request) -> Response {
    let paths = Protocol::ALL.map(Protocol::path).join(", ");
    let message =
        format!("there is no such endpoint; there are {paths}, {COUNT_TOKENS}, /v1/models, /health and /metrics");
    server.refuse(request.uri().path(), &ApiError::new(StatusCode::NOT_FOUND, "not_found", message))
}

async fn wrong_method(State(server): App, request: Request) -> Response {
    let message = format!("this endpoint does not take {}", request.method());
    server.refuse(request.uri().path(), &ApiError::new(StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed", message))
}
