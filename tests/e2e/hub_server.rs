//! A stand-in for the Hugging Face hub on the loopback interface, which misbehaves on cue.
//!
//! Like the real one, it redirects a large file to storage on another origin, and a small one to a path of its own.

use std::collections::{HashMap, VecDeque};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;

use sha1::Sha1;
use sha2::{Digest, Sha256};

use crate::harness::Sandbox;

pub const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

/// What happens to a request for a file's bytes.
#[derive(Clone, Copy, Debug)]
pub enum Fault {
    /// The connection closes after this many bytes of the body.
    Cut(usize),
    /// The same, but no length was announced, so the end looks proper.
    EndEarly(usize),
    /// Nothing more comes after this many bytes, until the client hangs up.
    Stall(usize),
    Status(u16),
    /// HTTP 429 with these headers.
    Busy(&'static [(&'static str, &'static str)]),
    /// The last byte is wrong.
    Corrupt,
    IgnoreRange,
    /// The body starts one byte later than was asked.
    WrongRange,
    /// A proxy's page, with status 200.
    LoginPage,
}

#[derive(Clone, Debug)]
pub struct Request {
    pub method: String,
    pub path: String,
    pub at_storage: bool,
    pub offset: usize,
    pub authorization: Option<String>,
}

#[derive(Default)]
pub struct State {
    /// By `owner/repo/file`, spelled as in a URL.
    files: HashMap<String, Arc<Vec<u8>>>,
    /// Each is used once, and then `lasting_fault` for ever.
    pub faults: VecDeque<Fault>,
    pub lasting_fault: Option<Fault>,
    /// Statuses by `owner/repo`.
    pub refusals: HashMap<&'static str, u16>,
    /// Headers sent in place of the true ones.
    pub false_headers: HashMap<&'static str, String>,
    /// Answer any token with HTTP 401, as the hub does once it has expired.
    pub rejects_tokens: bool,
    /// Serve every file at once, as a mirror does.
    pub no_redirects: bool,
    pub requests: Vec<Request>,
}

#[derive(Clone)]
pub struct Hub {
    endpoint: String,
    storage: String,
    state: Arc<Mutex<State>>,
}

impl Hub {
    pub fn start() -> Self {
        let listeners = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let [endpoint, storage] = listeners.each_ref().map(|port| format!("http://{}", port.local_addr().unwrap()));
        let hub = Self { endpoint, storage, state: Arc::default() };
        for (listener, at_storage) in listeners.into_iter().zip([false, true]) {
            let hub = hub.clone();
            thread::spawn(move || {
                for stream in listener.incoming().flatten() {
                    let hub = hub.clone();
                    thread::spawn(move || hub.serve(stream, at_storage));
                }
            });
        }
        hub
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub fn publish(&self, file: &str, bytes: impl Into<Vec<u8>>) {
        self.state().files.insert(file.to_owned(), Arc::new(bytes.into()));
    }

    /// Where each download of a file ending in `name` began.
    pub fn offsets(&self, name: &str) -> Vec<usize> {
        let is_download = |request: &&Request| request.method == "GET" && request.path.starts_with("/bytes/");
        let state = self.state();
        state.requests.iter().filter(is_download).filter(|get| get.path.ends_with(name)).map(|get| get.offset).collect()
    }

    /// The binary, online and pointed at this server.
    pub fn command(&self, sandbox: &Sandbox) -> Command {
        let mut command = sandbox.command();
        command.env_remove("HF_HUB_OFFLINE").env("HF_ENDPOINT", &self.endpoint);
        for proxy in ["ALL_PROXY", "HTTPS_PROXY", "HTTP_PROXY"] {
            command.env_remove(proxy).env_remove(proxy.to_lowercase());
        }
        command
    }

    pub fn pull(&self, sandbox: &Sandbox, name: &str) -> Command {
        let mut command = self.command(sandbox);
        command.args(["pull", name]);
        command
    }

    fn serve(&self, mut stream: TcpStream, at_storage: bool) -> io::Result<()> {
        let request = read_request(&stream, at_storage)?;
        self.state().requests.push(request.clone());
        if request.authorization.is_some() && self.state().rejects_tokens {
            return self.reply(&mut stream, 401, &[("content-length", "0".to_owned())]);
        }
        if let Some((repository, rest)) =
            request.path.strip_prefix("/api/models/").and_then(|path| path.split_once("/tree/"))
        {
            return self.list(stream, repository, rest.split_once("cursor=").map_or(0, |(_, at)| at.parse().unwrap()));
        }
        let (file, redirected) = match request.path.strip_prefix("/bytes/") {
            Some(file) => (file.to_owned(), true),
            None => (request.path[1..].replace(&format!("/resolve/{COMMIT}"), "").replace("/resolve/main", ""), false),
        };
        let refusal =
            self.state().refusals.iter().find(|(repo, _)| file.starts_with(&format!("{repo}/"))).map(|r| *r.1);
        let bytes = self.state().files.get(&file).cloned();
        let (None, Some(bytes)) = (refusal, bytes) else {
            return self.reply(&mut stream, refusal.unwrap_or(404), &[("content-length", "0".to_owned())]);
        };
        let large = file.ends_with(".gguf") || file.ends_with(".safetensors");
        let tag = format!("\"{}\"", if large { sha256(&bytes) } else { git_blob_id(&bytes) });
        let mut headers = vec![("x-repo-commit", COMMIT.to_owned())];
        if redirected {
            headers = vec![("etag", "\"a-tag-of-the-storage\"".to_owned())];
        } else if self.state().no_redirects {
            headers.push(("etag", format!("W/{tag}")));
        } else {
            let location = format!("{}/bytes/{file}", if large { &self.storage } else { "" });
            headers.extend([("location", location), ("x-linked-etag", tag), ("content-length", "0".to_owned())]);
            headers.extend(large.then(|| ("x-linked-size", bytes.len().to_string())));
            return self.reply(&mut stream, if large { 302 } else { 307 }, &headers);
        }
        if request.method == "HEAD" {
            headers.push(("content-length", bytes.len().to_string()));
            return self.reply(&mut stream, 200, &headers);
        }
        self.send_bytes(stream, &bytes, request.offset)
    }

    /// One page of a repository's files. As through a mirror, the link to the next names another host.
    fn list(&self, mut stream: TcpStream, repository: &str, cursor: usize) -> io::Result<()> {
        const PAGE: usize = 5;
        let prefix = format!("{repository}/");
        let mut files =
            Vec::from_iter(self.state().files.keys().filter_map(|file| Some(file.strip_prefix(&prefix)?.to_owned())));
        files.sort();
        let page = files.iter().skip(cursor).take(PAGE).map(|file| serde_json::json!({"type": "file", "path": file}));
        let body = serde_json::Value::from_iter(page).to_string();
        let next = format!("<{}/elsewhere?recursive=true&cursor={}>; rel=\"next\"", self.storage, cursor + PAGE);
        let mut headers = vec![("content-length", body.len().to_string())];
        headers.extend((cursor + PAGE < files.len()).then_some(("link", next)));
        self.reply(&mut stream, if files.is_empty() { 404 } else { 200 }, &headers)?;
        stream.write_all(body.as_bytes())
    }

    fn send_bytes(&self, mut stream: TcpStream, bytes: &[u8], offset: usize) -> io::Result<()> {
        let next = self.state().faults.pop_front();
        let fault = next.or(self.state().lasting_fault);
        let (start, mut body) = match fault {
            Some(Fault::Status(status)) => {
                return self.reply(&mut stream, status, &[("content-length", "0".to_owned())]);
            }
            Some(Fault::Busy(headers)) => {
                let headers = headers.iter().chain(&[("content-length", "0")]);
                return self.reply(
                    &mut stream,
                    429,
                    &Vec::from_iter(headers.map(|&(name, value)| (name, value.to_owned()))),
                );
            }
            Some(Fault::LoginPage) => (0, b"<html>Please log in</html>".to_vec()),
            Some(Fault::IgnoreRange) => (0, bytes.to_vec()),
            Some(Fault::WrongRange) => (offset + 1, bytes[offset + 1..].to_vec()),
            _ => (offset, bytes[offset..].to_vec()),
        };
        let mut headers = Vec::new();
        headers
            .extend((!matches!(fault, Some(Fault::EndEarly(_)))).then(|| ("content-length", body.len().to_string())));
        headers.extend(
            (start > 0).then(|| ("content-range", format!("bytes {start}-{}/{}", bytes.len() - 1, bytes.len()))),
        );
        self.reply(&mut stream, if start > 0 { 206 } else { 200 }, &headers)?;
        match fault {
            Some(Fault::Cut(count) | Fault::EndEarly(count) | Fault::Stall(count)) => body.truncate(count),
            Some(Fault::Corrupt) => *body.last_mut().unwrap() ^= 1,
            _ => {}
        }
        stream.write_all(&body)?;
        if let Some(Fault::Stall(_)) = fault {
            stream.read_to_end(&mut Vec::new())?;
        }
        Ok(())
    }

    fn reply(&self, stream: &mut TcpStream, status: u16, headers: &[(&str, String)]) -> io::Result<()> {
        let mut head = format!("HTTP/1.1 {status} Reply\r\nconnection: close\r\n");
        for (name, value) in headers {
            head += &format!("{name}: {}\r\n", self.state().false_headers.get(name).unwrap_or(value));
        }
        stream.write_all((head + "\r\n").as_bytes())
    }
}

fn read_request(stream: &TcpStream, at_storage: bool) -> io::Result<Request> {
    let lines = BufReader::new(stream).lines().take_while(|line| !matches!(line.as_deref(), Ok("")));
    let lines: Vec<String> = lines.collect::<io::Result<_>>()?;
    let header = |name: &str| {
        let mut fields = lines.iter().filter_map(|line| line.split_once(": "));
        fields.find(|(field, _)| field.eq_ignore_ascii_case(name)).map(|(_, value)| value.to_owned())
    };
    let words: Vec<_> = lines.first().ok_or(io::ErrorKind::UnexpectedEof)?.split(' ').collect();
    let offset = header("range").map_or(0, |range| range["bytes=".len()..range.len() - 1].parse().unwrap());
    let (method, path) = (words[0].to_owned(), words[1].to_owned());
    Ok(Request { method, path, at_storage, offset, authorization: header("authorization") })
}

pub fn sha256(bytes: &[u8]) -> String {
    format!("{:x}", Sha256::digest(bytes))
}

fn git_blob_id(bytes: &[u8]) -> String {
    format!("{:x}", Sha1::digest([format!("blob {}\0", bytes.len()).as_bytes(), bytes].concat()))
}
