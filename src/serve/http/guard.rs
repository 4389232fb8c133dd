//! Who may use the server: the key, and the checks that keep web pages out.

use std::net::IpAddr;

use axum::http::{HeaderMap, StatusCode, header};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;
use url::{Host, Url};

use crate::format::quoted;
use crate::serve::error::{ApiError, Result};

pub struct Access {
    pub key: Option<String>,
    /// Beyond loopback's. `*` allows all.
    pub origins: Vec<String>,
    pub hosts: Vec<String>,
}

pub struct Guard {
    /// Digests have one length, so comparing them does not give away the key's.
    key_digest: Option<[u8; 32]>,
    origins: Vec<String>,
    hosts: Vec<String>,
    on_loopback: bool,
}

impl Guard {
    pub fn new(Access { key, origins, hosts }: Access, address: IpAddr) -> Self {
        let key_digest = key.map(|key| Sha256::digest(key).into());
        Self { key_digest, origins, hosts, on_loopback: address.to_canonical().is_loopback() }
    }

    /// A page can point its own name at this machine (DNS rebinding), and the browser then sends that name.
    pub fn check_host(&self, headers: &HeaderMap) -> Result<()> {
        let Some(given) = headers.get(header::HOST) else { return Ok(()) };
        let given = String::from_utf8_lossy(given.as_bytes());
        let is_allowed = |host: Host<&str>| {
            let is_address = !matches!(host, Host::Domain(_));
            is_loopback(&host) || is_address && !self.on_loopback || lists(&self.hosts, &host.to_string())
        };
        let url = Url::parse(&format!("http://{given}")).ok().filter(|_| !given.contains(['@', '/', '\\', '?', '#']));
        if url.as_ref().and_then(Url::host).is_some_and(is_allowed) {
            return Ok(());
        }
        let message = format!("the host {} is not allowed: add its name with --allow-host", quoted(&given));
        Err(ApiError::new(StatusCode::FORBIDDEN, "host_not_allowed", message))
    }

    pub fn check_origin(&self, headers: &HeaderMap) -> Result<()> {
        let Some(given) = headers.get(header::ORIGIN) else { return Ok(()) };
        let given = String::from_utf8_lossy(given.as_bytes());
        let is_local =
            |url: Url| matches!(url.scheme(), "http" | "https") && url.host().as_ref().is_some_and(is_loopback);
        // Our own page, as another machine opens it. A name that only `*` allows could be any site's.
        let is_own = |url: Url| {
            let is_named = |name: &str| self.hosts.iter().any(|host| host.eq_ignore_ascii_case(name));
            let is_same = headers.get(header::HOST).is_some_and(|host| host == url.authority());
            is_same && url.domain().is_none_or(is_named)
        };
        if Url::parse(&given).is_ok_and(|url| is_local(url.clone()) || is_own(url)) || lists(&self.origins, &given) {
            return Ok(());
        }
        let message = format!("the origin {} is not allowed: add it with --allow-origin", quoted(&given));
        Err(ApiError::new(StatusCode::FORBIDDEN, "origin_not_allowed", message))
    }

    pub fn check_key(&self, headers: &HeaderMap) -> Result<()> {
        let Some(expected) = &self.key_digest else { return Ok(()) };
        let text = |name| headers.get(name).and_then(|value| value.to_str().ok());
        let bearer = text("authorization").and_then(|value| value.split_once(' '));
        let bearer = bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, key)| key);
        let is_right = |key: &str| bool::from(Sha256::digest(key.trim()).ct_eq(expected));
        if bearer.into_iter().chain(text("x-api-key")).any(is_right) {
            return Ok(());
        }
        let message = "the API key is missing or wrong: send it as `Authorization: Bearer KEY` or `x-api-key: KEY`";
        Err(ApiError::new(StatusCode::UNAUTHORIZED, "invalid_api_key", message))
    }
}

fn lists(allowed: &[String], name: &str) -> bool {
    allowed.iter().any(|allowed| allowed == "*" || allowed.eq_ignore_ascii_case(name))
}

fn is_loopback(host: &Host<&str>) -> bool {
    match host {
        Host::Domain(name) => *name == "localhost",
        Host::Ipv4(address) => address.is_loopback(),
        Host::Ipv6(address) => address.to_canonical().is_loopback(),
    }
}
