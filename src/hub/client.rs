//! Speaks to the Hugging Face hub, or to a mirror of it.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use ureq::Agent;
use ureq::http::{Method, Request, Uri};

use super::address::{Repository, escape};
use super::checksum::{Blob, is_hash};
use super::http::{self, Response, Transient};
use crate::format::quoted;
use crate::support::{Monitor, dirs, plain_text, refuse};

const DEFAULT_ENDPOINT: &str = "https://huggingface.co";
const DEFAULT_PATIENCE_SECONDS: f64 = 30.0;
const MOST_REDIRECTS: usize = 10;
const MOST_TOKEN_FILE_BYTES: u64 = 1 << 20;

/// What the hub says of a file before it is downloaded. Both names are hashes, so neither can leave the cache.
pub struct Listing {
    pub commit: String,
    pub blob: Blob,
}

pub struct Client {
    endpoint: Uri,
    token: Option<String>,
    for_listings: Agent,
    for_downloads: Agent,
}

impl Client {
    pub fn from_environment() -> Result<Self> {
        let endpoint = dirs::env_text("HF_ENDPOINT").unwrap_or_else(|| DEFAULT_ENDPOINT.to_owned());
        let Some(endpoint) = web_address(&endpoint) else {
            refuse!("HF_ENDPOINT should be an address that starts with https:// or http://");
        };
        Ok(Self {
            endpoint,
            token: token()?,
            for_listings: http::agent(patience("HF_HUB_ETAG_TIMEOUT")?),
            for_downloads: http::agent(patience("HF_HUB_DOWNLOAD_TIMEOUT")?),
        })
    }

    pub fn list(&self, repository: &Repository, file: &str, monitor: &dyn Monitor) -> Result<Listing> {
        let responses = self.follow(Method::HEAD, self.url(repository, file)?, 0, monitor)?;
        let last = responses.last().expect("there is at least one response");
        // The hub speaks for the file in its redirect; the storage behind it has tags of its own.
        let earliest = |name| responses.iter().find_map(|response| response.header(name));
        let commit = earliest("x-repo-commit").filter(|commit| is_hash(commit, 40));
        let commit =
            commit.context("the server named no valid commit; is HF_ENDPOINT a Hugging Face hub or mirror?")?;
        let bytes =
            last.number("x-linked-size").or(last.number("content-length")).context("the server gave no size")?;
        let tag = earliest("x-linked-etag").or(last.header("etag")).unwrap_or_default();
        let blob = Blob::new(tag.trim_start_matches("W/").trim_matches('"'), bytes)
            .with_context(|| format!("the server gave no checksum, only the tag {}", quoted(tag)))?;
        Ok(Listing { commit: commit.to_owned(), blob })
    }

    /// Asks for a file's bytes from `offset` on. The server may send all of them instead.
    pub fn get(&self, repository: &Repository, file: &str, offset: u64, monitor: &dyn Monitor) -> Result<Response> {
        let mut responses = self.follow(Method::GET, self.url(repository, file)?, offset, monitor)?;
        Ok(responses.pop().expect("there is at least one response"))
    }

    /// Asks for the file at a web address, or at a path on the hub if `address` starts with a slash.
    pub fn get_address(&self, address: &str, monitor: &dyn Monitor) -> Result<Response> {
        let hub = if address.starts_with('/') { self.endpoint.to_string() } else { String::new() };
        let url = format!("{}{address}", hub.trim_end_matches('/')).parse()?;
        Ok(self.follow(Method::GET, url, 0, monitor)?.pop().expect("there is at least one response"))
    }

    fn url(&self, repository: &Repository, file: &str) -> Result<Uri> {
        let (endpoint, Repository { owner, name, revision }) = (self.endpoint.to_string(), repository);
        Ok(format!("{}/{owner}/{name}/resolve/{revision}/{}", endpoint.trim_end_matches('/'), escape(file)).parse()?)
    }

    /// Every response on the way to a file. We follow redirects ourselves, so that only the endpoint sees the token.
    fn follow(&self, method: Method, mut url: Uri, offset: u64, monitor: &dyn Monitor) -> Result<Vec<Response>> {
        let listing = method == Method::HEAD;
        let agent = if listing { &self.for_listings } else { &self.for_downloads };
        let mut responses = Vec::new();
        for _ in 0..=MOST_REDIRECTS {
            let mut request = Request::builder().method(&method).uri(&url);
            let at_endpoint = url.scheme() == self.endpoint.scheme() && url.authority() == self.endpoint.authority();
            let token = self.token.as_ref().filter(|_| at_endpoint);
            if let Some(token) = token {
                request = request.header("authorization", format!("Bearer {token}"));
            }
            if offset > 0 {
                request = request.header("range", format!("bytes={offset}-"));
            }
            let response = http::send(agent, request.body(())?, monitor)?;
            check_status(&response, url.host().unwrap_or_default(), token.is_some())?;
            let arrived = response.status() < 300 || listing && response.number("x-linked-size").is_some();
            if !arrived {
                url = redirect(&url, response.header("location").unwrap_or_default())?;
            }
            responses.push(response);
            if arrived {
                return Ok(responses);
            }
        }
        bail!("the server redirected more than {MOST_REDIRECTS} times")
    }
}

fn web_address(text: &str) -> Option<Uri> {
    text.parse().ok().filter(|url: &Uri| matches!(url.scheme_str(), Some("https" | "http")))
}

fn redirect(from: &Uri, location: &str) -> Result<Uri> {
    let scheme = from.scheme_str().unwrap_or_default();
    let origin = format!("{scheme}://{}", from.authority().map_or("", |authority| authority.as_str()));
    let next = web_address(&match location.as_bytes() {
        [b'/', b'/', ..] => format!("{scheme}:{location}"),
        [b'/', ..] => origin + location,
        _ => location.to_owned(),
    });
    let next = next.context("the server redirected to something that is not a web address")?;
    ensure!(scheme == "http" || next.scheme() == from.scheme(), "the server redirected from https to plain http");
    Ok(next)
}

fn check_status(response: &Response, host: &str, sent_token: bool) -> Result<()> {
    let status = response.status();
    let advice = match status {
        200 | 206 | 301..=303 | 307 | 308 => return Ok(()),
        408 | 429 | 500.. => bail!(Transient(format!("{host} is busy or failing (HTTP {status})"))),
        401 if sent_token => "the token in HF_TOKEN or the token file was not accepted, or there is no such repository",
        401 => "there is no such repository, or it needs a login; if so, set HF_TOKEN",
        403 if sent_token => "access is refused; if the model is gated, accept its terms with the token's account",
        403 => "access is refused; if the model is gated, accept its terms and set HF_TOKEN",
        404 | 410 => "there is no such repository, revision or file (names are case-sensitive)",
        _ => "the request was not understood",
    };
    let reason = response.header("x-error-message").map(|text| format!(" {}", quoted(text))).unwrap_or_default();
    refuse!("{host} answered HTTP {status}{reason}: {advice}")
}

fn token() -> Result<Option<String>> {
    let path = dirs::env_path("HF_TOKEN_PATH").or_else(|| Some(dirs::huggingface_home()?.join("token")));
    let saved = || plain_text::read(&path?, MOST_TOKEN_FILE_BYTES).ok();
    let text = dirs::env_text("HF_TOKEN").or_else(saved).unwrap_or_default();
    let token = text.trim_start_matches('\u{feff}').trim();
    if !token.bytes().all(|byte| byte.is_ascii_graphic()) {
        refuse!("the token in HF_TOKEN or the token file has characters that no token has");
    }
    Ok((!token.is_empty()).then(|| token.to_owned()))
}

fn patience(variable: &str) -> Result<Duration> {
    match dirs::env_text(variable).map_or(Ok(DEFAULT_PATIENCE_SECONDS), |text| text.parse()) {
        // A day is as good as for ever, and cannot overflow a clock.
        Ok(seconds) if seconds > 0.0 => Ok(Duration::from_secs_f64(seconds.min(86_400.0))),
        _ => refuse!("{variable} should be a positive number of seconds"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn redirects_are_resolved_and_never_weaken_the_connection() {
        let from = "https://hub.test:8443/a/b?c".parse().unwrap();
        let follow = |location| redirect(&from, location).ok().map(|url| url.to_string());
        assert_eq!(follow("/x?y").as_deref(), Some("https://hub.test:8443/x?y"));
        assert_eq!(follow("//store.test/x").as_deref(), Some("https://store.test/x"));
        assert_eq!(follow("https://store.test/x").as_deref(), Some("https://store.test/x"));
        assert_eq!([follow("http://hub.test/x"), follow("ftp://hub.test/x"), follow("")], [None, None, None]);
    }
}
