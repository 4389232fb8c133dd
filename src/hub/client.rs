//! Speaks to the Hugging Face hub, or to a mirror of it.

use std::cell::Cell;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use ureq::Agent;
use ureq::http::{Method, Request};
use url::Url;

use super::address::Repository;
use super::checksum::{Blob, is_hash};
use super::http::{self, Response};
use super::retry::{Transient, retry};
use crate::format::quoted;
use crate::support::{Monitor, dirs, plain_text, refuse};

const DEFAULT_ENDPOINT: &str = "https://huggingface.co";
const DEFAULT_PATIENCE_SECONDS: f64 = 30.0;
const MOST_REDIRECTS: usize = 10;
const MOST_TOKEN_FILE_BYTES: u64 = 1 << 20;
/// The hub lists a thousand files a page.
const MOST_PAGES: usize = 50;
const MOST_PAGE_BYTES: u64 = 8 << 20;
const NO_IMPLICIT_TOKEN: &str = "HF_HUB_DISABLE_IMPLICIT_TOKEN";

/// What the hub says of a file before it is downloaded. Both names are hashes, so neither can leave the cache.
pub struct Listing {
    pub commit: String,
    pub blob: Blob,
}

pub struct Client {
    endpoint: Url,
    token: Option<String>,
    /// The hub has answered the token with HTTP 401, so requests go without it.
    token_was_rejected: Cell<bool>,
    for_listings: Agent,
    for_downloads: Agent,
}

impl Client {
    pub fn from_environment() -> Result<Self> {
        let endpoint = dirs::env_text("HF_ENDPOINT").unwrap_or_else(|| DEFAULT_ENDPOINT.to_owned());
        let Some(endpoint) = Url::parse(&endpoint).ok().filter(is_web_address) else {
            refuse!("HF_ENDPOINT should be an address that starts with https:// or http://");
        };
        Ok(Self {
            endpoint,
            token: token()?,
            token_was_rejected: Cell::new(false),
            for_listings: http::agent(patience("HF_HUB_ETAG_TIMEOUT")?),
            for_downloads: http::agent(patience("HF_HUB_DOWNLOAD_TIMEOUT")?),
        })
    }

    pub fn list(&self, repository: &Repository, file: &str, monitor: &dyn Monitor) -> Result<Listing> {
        let responses = self.follow(Method::HEAD, self.file_url(repository, file), 0, monitor)?;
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
        self.get_url(self.file_url(repository, file), offset, monitor)
    }

    /// Asks for the file at a web address, or at a path on the hub if `address` starts with a slash.
    pub fn get_address(&self, address: &str, monitor: &dyn Monitor) -> Result<Response> {
        let url = match address.strip_prefix('/') {
            Some(path) => self.hub_url(path.split('/')),
            None => address.parse()?,
        };
        self.get_url(url, 0, monitor)
    }

    /// The paths of all files in a repository.
    pub fn files(
        &self,
        Repository { owner, name, revision }: &Repository,
        monitor: &dyn Monitor,
    ) -> Result<Vec<String>> {
        #[derive(Deserialize)]
        struct Item {
            path: String,
        }
        let (mut url, mut files) = (self.hub_url(["api", "models", owner, name, "tree", revision]), Vec::new());
        url.set_query(Some("recursive=true"));
        for _ in 0..MOST_PAGES {
            let (page, response) = retry(monitor, |_| {
                let response = self.get_url(url.clone(), 0, monitor)?;
                Ok((response.bytes(MOST_PAGE_BYTES, monitor)?, response))
            })?;
            let items: Vec<Item> = serde_json::from_slice(&page)
                .context("the server's list of files cannot be read; name the file as hf:owner/repo/file.gguf")?;
            files.extend(items.into_iter().map(|item| item.path));
            let Some(next) = response.header("link").and_then(next_page) else { return Ok(files) };
            // A mirror passes on the hub's own link, so only the query is taken from it.
            let next = url.join(next)?;
            url.set_query(next.query());
        }
        bail!("the repository has more than {MOST_PAGES} pages of files; name the file as hf:owner/repo/file.gguf")
    }

    fn get_url(&self, url: Url, offset: u64, monitor: &dyn Monitor) -> Result<Response> {
        Ok(self.follow(Method::GET, url, offset, monitor)?.pop().expect("there is at least one response"))
    }

    fn file_url(&self, Repository { owner, name, revision }: &Repository, file: &str) -> Url {
        self.hub_url([owner, name, "resolve", revision].into_iter().chain(file.split('/')))
    }

    fn hub_url<'a>(&self, segments: impl IntoIterator<Item = &'a str>) -> Url {
        let mut url = self.endpoint.clone();
        url.path_segments_mut().expect("a web address has a path").pop_if_empty().extend(segments);
        url
    }

    /// Every response on the way to a file. We follow redirects ourselves, so that only the endpoint sees the token.
    fn follow(&self, method: Method, mut url: Url, offset: u64, monitor: &dyn Monitor) -> Result<Vec<Response>> {
        let mut responses = Vec::new();
        for _ in 0..=MOST_REDIRECTS {
            let response = self.send(&method, &url, offset, monitor)?;
            self.check_status(&response, url.host_str().unwrap_or_default())?;
            let arrived =
                response.status() < 300 || method == Method::HEAD && response.number("x-linked-size").is_some();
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

    /// The hub answers an expired token with HTTP 401 even for a public file, so that gets one more try without it.
    fn send(&self, method: &Method, url: &Url, offset: u64, monitor: &dyn Monitor) -> Result<Response> {
        let mut request = Request::builder().method(method).uri(url.as_str());
        let at_endpoint = url.origin() == self.endpoint.origin();
        let token = self.token.as_ref().filter(|_| at_endpoint && !self.token_was_rejected.get());
        if let Some(token) = token {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        if offset > 0 {
            request = request.header("range", format!("bytes={offset}-"));
        }
        let agent = if method == Method::HEAD { &self.for_listings } else { &self.for_downloads };
        let response = http::send(agent, request.body(())?, monitor)?;
        if response.status() != 401 || token.is_none() {
            return Ok(response);
        }
        monitor.notice("the token in HF_TOKEN or the token file was not accepted (HTTP 401); trying without it");
        self.token_was_rejected.set(true);
        self.send(method, url, offset, monitor)
    }

    fn check_status(&self, response: &Response, host: &str) -> Result<()> {
        let (status, has_token) = (response.status(), self.token.is_some());
        let advice = match status {
            200 | 206 | 301..=303 | 307 | 308 => return Ok(()),
            429 | 502..=504 => {
                bail!(Transient::busy(format!("{host} is busy (HTTP {status})"), response.retry_after()))
            }
            408 | 500.. => bail!(Transient::new(format!("{host} is failing (HTTP {status})"))),
            401 | 403 if dirs::env_flag(NO_IMPLICIT_TOKEN) => {
                &format!("there is no such repository, or it needs a token, which {NO_IMPLICIT_TOKEN} holds back")
            }
            401 | 403 if self.token_was_rejected.get() => {
                "the token in HF_TOKEN or the token file was not accepted, or there is no such repository"
            }
            401 => "there is no such repository, or it needs a login; if so, set HF_TOKEN",
            403 if has_token => "access is refused; if the model is gated, accept its terms with the token's account",
            403 => "access is refused; if the model is gated, accept its terms and set HF_TOKEN",
            404 | 410 => "there is no such repository, revision or file (names are case-sensitive)",
            _ => "the request was not understood",
        };
        let reason = response.header("x-error-message").map(|text| format!(" {}", quoted(text))).unwrap_or_default();
        refuse!("{host} answered HTTP {status}{reason}: {advice}")
    }
}

fn is_web_address(url: &Url) -> bool {
    matches!(url.scheme(), "https" | "http")
}

fn redirect(from: &Url, location: &str) -> Result<Url> {
    let next = from.join(location).ok().filter(|next| is_web_address(next) && !location.is_empty());
    let next = next.context("the server redirected to something that is not a web address")?;
    ensure!(from.scheme() == "http" || next.scheme() == "https", "the server redirected from https to plain http");
    Ok(next)
}

/// The address in a header such as `Link: <ADDRESS>; rel="next"`.
fn next_page(links: &str) -> Option<&str> {
    let mut links = links.split('<').filter_map(|link| link.split_once('>'));
    links.find(|(_, relation)| relation.contains("next")).map(|(address, _)| address)
}

/// As in the Python client, the variable and the file both count as an implicit token.
fn token() -> Result<Option<String>> {
    if dirs::env_flag(NO_IMPLICIT_TOKEN) {
        return Ok(None);
    }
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
        assert_eq!(follow("../x").as_deref(), Some("https://hub.test:8443/x"));
        assert_eq!(follow("//store.test/x").as_deref(), Some("https://store.test/x"));
        assert_eq!(follow("https://store.test/x").as_deref(), Some("https://store.test/x"));
        assert_eq!([follow("http://hub.test/x"), follow("ftp://hub.test/x"), follow("")], [None, None, None]);
    }
}
