//! The address of an OpenAI-compatible server, and the key that goes to it and nowhere else.

use std::io::Read;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use serde_json::Value;
use ureq::http::{HeaderValue, Method, Request, Response, header};
use ureq::{Agent, Body};
use url::Url;

use crate::hub;
use crate::support::refuse;

const KEY_VARIABLE: &str = "OPENAI_API_KEY";
/// A server may be silent for this long, as while it reads a long prompt or holds the request in its queue.
const PATIENCE: Duration = Duration::from_secs(900);
/// The most that is read of a list of models, or of a refusal.
const MAX_DOCUMENT_BYTES: u64 = 16 << 20;
const MAX_MESSAGE_CHARACTERS: usize = 400;

/// The server answered, with another status than 200.
#[derive(Debug)]
pub struct Status {
    pub code: u16,
    message: String,
}

impl std::fmt::Display for Status {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "the server answered {}: {}", self.code, self.message)
    }
}

impl std::error::Error for Status {}

pub struct Server {
    /// The address that `chat/completions` and `models` lie under.
    base: Url,
    key: Option<String>,
    agent: Agent,
}

impl Server {
    /// No refusal repeats the address, which may hold a password.
    pub fn new(address: &str) -> Result<Self> {
        let parsed = Url::parse(address.trim()).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let Some(mut base) = parsed else { refuse!("--url takes an address such as http://127.0.0.1:8080/v1") };
        if !base.username().is_empty() || base.password().is_some() {
            refuse!("--url may not hold a name or a password; put the key in {KEY_VARIABLE}");
        }
        let path = base.path().trim_end_matches('/');
        let path = ["/chat/completions", "/completions"].iter().find_map(|end| path.strip_suffix(end)).unwrap_or(path);
        let path = if path.is_empty() { "/v1".to_owned() } else { path.to_owned() };
        base.set_path(&path);
        base.set_fragment(None);
        let key = std::env::var_os(KEY_VARIABLE).map(|key| key.to_string_lossy().trim().to_owned());
        if key.as_ref().is_some_and(|key| !key.is_ascii() || HeaderValue::from_str(key).is_err()) {
            refuse!("{KEY_VARIABLE} holds characters that no key has");
        }
        Ok(Self { base, key: key.filter(|key| !key.is_empty()), agent: hub::agent(PATIENCE) })
    }

    /// The address as it is stored and shown. A query is left out, since some services take a key there.
    pub fn address(&self) -> String {
        format!("{}{}", self.base.origin().ascii_serialization(), self.base.path())
    }

    /// The names of the models that it offers.
    pub fn models(&self) -> Result<Vec<String>> {
        let body = self.send(Method::GET, "models", Vec::new())?.into_body().into_reader();
        let list: Value = serde_json::from_reader(body.take(MAX_DOCUMENT_BYTES)).context("the answer is not JSON")?;
        let models = list["data"].as_array().context("the answer is no list of models")?;
        Ok(models.iter().filter_map(|model| Some(model["id"].as_str()?.to_owned())).collect())
    }

    pub fn post(&self, endpoint: &str, body: &Value) -> Result<impl Read + use<>> {
        Ok(self.send(Method::POST, endpoint, serde_json::to_vec(body)?)?.into_body().into_reader())
    }

    /// The text of an error, fit to be stored. Servers like to quote a key that they refuse.
    pub fn describe(&self, error: &anyhow::Error) -> String {
        let text = format!("{error:#}");
        let secrets = self.key.as_deref().into_iter().chain(self.base.query().filter(|query| !query.is_empty()));
        secrets.fold(text, |text, secret| without(&text, secret)).chars().take(MAX_MESSAGE_CHARACTERS).collect()
    }

    fn send(&self, method: Method, endpoint: &str, body: Vec<u8>) -> Result<Response<Body>> {
        let mut url = self.base.clone();
        url.set_path(&format!("{}/{endpoint}", self.base.path()));
        let mut request = Request::builder().method(&method).uri(url.as_str());
        if let Some(key) = &self.key {
            request = request.header(header::AUTHORIZATION, format!("Bearer {key}"));
        }
        let sent = match method {
            Method::GET => self.run(request.body(())?),
            _ => self.run(request.header(header::CONTENT_TYPE, "application/json").body(body)?),
        };
        let response = sent.map_err(|error| anyhow!("cannot reach {}: {error}", self.address()))?;
        let code = response.status().as_u16();
        if code == 200 {
            return Ok(response);
        }
        let mut bytes = Vec::new();
        // The status is worth telling even if the rest is lost.
        let _ = response.into_body().into_reader().take(MAX_DOCUMENT_BYTES).read_to_end(&mut bytes);
        let message = match serde_json::from_slice(&bytes) {
            _ if (300..400).contains(&code) => "redirects are not followed, so give --url the final address".to_owned(),
            Ok(document) => complaint(&document),
            Err(_) => String::from_utf8_lossy(&bytes).trim().to_owned(),
        };
        bail!(Status { code, message })
    }

    fn run(&self, request: Request<impl ureq::AsSendBody>) -> Result<Response<Body>, ureq::Error> {
        match self.base.scheme() {
            "https" => self.agent.run(request),
            // A proxy from the environment could read the key of a plain request.
            _ => self.agent.run(self.agent.configure_request(request).proxy(None).build()),
        }
    }
}

/// Hides a secret. A stand-in key such as `x` is hidden only as a word, or it would spoil every message.
fn without(text: &str, secret: &str) -> String {
    const LEAST_REAL_KEY: usize = 8;
    let (mut kept, mut copied) = (String::new(), 0);
    for (start, _) in text.match_indices(secret) {
        let end = start + secret.len();
        let is_word =
            !text[..start].ends_with(char::is_alphanumeric) && !text[end..].starts_with(char::is_alphanumeric);
        if is_word || secret.len() >= LEAST_REAL_KEY {
            kept.extend([&text[copied..start], "…"]);
            copied = end;
        }
    }
    kept + &text[copied..]
}

/// The message in a document that reports an error.
pub fn complaint(document: &Value) -> String {
    let places = [&document["error"]["message"], &document["error"], &document["message"], &document["detail"]];
    places.into_iter().find_map(Value::as_str).map_or_else(|| document.to_string(), str::to_owned)
}
