//! One HTTP exchange, on a thread of its own so that the caller can give up on a silent socket at any time.

use std::io::{self, Read};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use jiff::fmt::rfc2822::DateTimeParser;
use ureq::Agent;
use ureq::http::{Request, response};
use ureq::tls::{RootCerts, TlsConfig};

use super::retry::Transient;
use crate::support::{Monitor, waiting};

const CHUNK_BYTES: usize = 256 << 10;
const CHUNKS_IN_FLIGHT: usize = 32;

/// An agent that trusts what the system trusts, follows no redirect, and bears `patience` of silence.
pub fn agent(patience: Duration) -> Agent {
    #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but is far lighter to build than aws-lc")]
    let cryptography = Arc::new(rustls::crypto::ring::default_provider());
    let tls =
        TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).unversioned_rustls_crypto_provider(cryptography);
    Agent::config_builder()
        .tls_config(tls.build())
        .user_agent(concat!("draftree/", env!("CARGO_PKG_VERSION")))
        .accept_encoding("identity")
        .http_status_as_error(false)
        .max_redirects(0)
        .timeout_resolve(Some(patience))
        .timeout_connect(Some(patience))
        .timeout_per_read(Some(patience))
        .timeout_per_write(Some(patience))
        .build()
        .new_agent()
}

pub struct Response {
    head: response::Parts,
    body: Receiver<io::Result<Vec<u8>>>,
}

impl Response {
    pub fn status(&self) -> u16 {
        self.head.status.as_u16()
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.head.headers.get(name)?.to_str().ok()
    }

    pub fn number(&self, header: &str) -> Option<u64> {
        self.header(header)?.parse().ok()
    }

    /// How long the server asks us to wait: by `Retry-After`, in seconds or as a date, or by the hub's `RateLimit`.
    pub fn retry_after(&self) -> Option<Duration> {
        let date = |header| DateTimeParser::new().parse_timestamp(self.header(header)?).ok();
        // The server's own clock is the one that its dates go by.
        let until_date = || Some(date("retry-after")?.duration_since(date("date").unwrap_or_else(Timestamp::now)));
        let until_reset = || {
            let fields = self.header("ratelimit").filter(|_| self.status() == 429)?.split([';', ',']);
            fields.filter_map(|field| field.trim().strip_prefix("t=")?.parse().ok()).next()
        };
        let seconds = self.number("retry-after").or_else(|| until_date()?.as_secs().try_into().ok());
        seconds.or_else(until_reset).map(Duration::from_secs)
    }

    /// The whole body, which may have `limit` bytes at most.
    pub fn bytes(&self, limit: u64, monitor: &dyn Monitor) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        while let Some(chunk) = self.chunk(monitor)? {
            bytes.extend(chunk);
            ensure!(bytes.len() as u64 <= limit, "the server sent more than {limit} bytes");
        }
        Ok(bytes)
    }

    /// The next bytes of the body, or `None` at its end.
    pub fn chunk(&self, monitor: &dyn Monitor) -> Result<Option<Vec<u8>>> {
        let chunk = waiting::receive(&self.body, monitor)?.transpose();
        Ok(chunk.map_err(|error| match ureq::Error::from(error) {
            ureq::Error::Timeout(_) => Transient::new("the server stopped sending".to_owned()),
            error => Transient::new(format!("the connection was cut ({error})")),
        })?)
    }
}

pub fn send(agent: &Agent, request: Request<()>, monitor: &dyn Monitor) -> Result<Response> {
    // Only the host is ever shown, since the rest of a URL may hold a password or a signature.
    let host = request.uri().host().unwrap_or_default().to_owned();
    let (head_sender, head) = mpsc::channel();
    let (body_sender, body) = mpsc::sync_channel(CHUNKS_IN_FLIGHT);
    let agent = agent.clone();
    // A send fails once the caller has lost interest, which ends the thread.
    let exchange = move || {
        let (parts, body) = match agent.run(request) {
            Ok(response) => response.into_parts(),
            Err(error) => return head_sender.send(Err(error)).ok(),
        };
        head_sender.send(Ok(parts)).ok()?;
        let (mut reader, mut buffer) = (body.into_reader(), vec![0; CHUNK_BYTES]);
        loop {
            match reader.read(&mut buffer) {
                Ok(0) => return Some(()),
                Ok(count) => body_sender.send(Ok(buffer[..count].to_vec())).ok()?,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return body_sender.send(Err(error)).ok(),
            }
        }
    };
    thread::Builder::new().spawn(exchange).context("cannot start a thread")?;
    let head = waiting::receive(&head, monitor)?.with_context(|| format!("the request to {host} was dropped"))?;
    let head = head.map_err(|error| match error {
        ureq::Error::Timeout(_) => Transient::new(format!("{host} did not answer in time")),
        error => Transient::new(format!("cannot reach {host} ({error})")),
    })?;
    Ok(Response { head, body })
}
