//! `bench --url`, against our own server and against a stand-in that misbehaves on cue.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Child, Stdio};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use super::*;
use crate::harness::Finish;

const KEY: &str = "sk-test-0123456789";
const STREAM: &str = "HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\nconnection: close\r\n\r\n";

/// A server on the loopback interface. It keeps the head and the body of each request.
struct StandIn {
    url: String,
    requests: Arc<Mutex<Vec<(String, Value)>>>,
}

impl StandIn {
    /// `answer` gives the pieces of the response to a body, which are sent a little apart.
    fn start(answer: impl Fn(&Value) -> Vec<String> + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let server = Self { url: format!("http://{}/v1", listener.local_addr().unwrap()), requests: Arc::default() };
        let (requests, answer) = (Arc::clone(&server.requests), Arc::new(answer));
        thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let (requests, answer) = (Arc::clone(&requests), Arc::clone(&answer));
                thread::spawn(move || {
                    let (head, body) = read_request(&stream);
                    requests.lock().unwrap().push((head, body.clone()));
                    let models = || vec![response(200, json!({"data": [{"id": "/srv/models/theirs.gguf"}]}))];
                    for piece in if body.is_null() { models() } else { answer(&body) } {
                        let _ = stream.write_all(piece.as_bytes());
                        thread::sleep(Duration::from_millis(15));
                    }
                });
            }
        });
        server
    }

    fn bench(&self, sandbox: &Sandbox, words: &str) -> Command {
        let mut command = draftree(sandbox, &format!("bench p.jsonl --url {} {words}", self.url));
        command.env("OPENAI_API_KEY", format!("{KEY}\n"));
        command
    }

    fn last_body(&self) -> Value {
        self.requests.lock().unwrap().last().unwrap().1.clone()
    }
}

fn read_request(stream: &TcpStream) -> (String, Value) {
    let (mut reader, mut head) = (BufReader::new(stream), String::new());
    while !head.ends_with("\r\n\r\n") && reader.read_line(&mut head).unwrap() > 0 {}
    let length = head.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
    let mut body = vec![0; length.unwrap_or(0)];
    reader.read_exact(&mut body).unwrap();
    (head, serde_json::from_slice(&body).unwrap_or_default())
}

fn response(status: u16, body: Value) -> String {
    format!("HTTP/1.1 {status} Status\r\nconnection: close\r\n\r\n{body}")
}

fn chunk(delta: Value, finish_reason: Option<&str>) -> String {
    format!("data: {}\r\n\r\n", json!({"choices": [{"delta": delta, "finish_reason": finish_reason}]}))
}

/// Nine tokens in two chunks, of which the first is reasoning.
fn good_answer() -> Vec<String> {
    let usage = json!({"completion_tokens": 9, "prompt_tokens": 30, "prompt_tokens_details": {"cached_tokens": 10}});
    vec![
        format!("{STREAM}: alive\n\n{}", chunk(json!({"role": "assistant", "content": ""}), None)),
        chunk(json!({"reasoning_content": r"Not \boxed{1}."}), None),
        chunk(json!({"content": r"\boxed{0}"}), Some("stop")),
        format!("data:{}\n\ndata: [DONE]\n\n", json!({"choices": [], "usage": usage})),
    ]
}

fn prompt(body: &Value) -> &str {
    body["messages"].as_array().unwrap().last().unwrap()["content"].as_str().unwrap()
}

#[test]
fn a_server_is_asked_as_the_flags_say_and_its_tokens_come_from_its_usage() {
    let (sandbox, server) = (Sandbox::new(), StandIn::start(|_| good_answer()));
    prompts(&sandbox, 1);
    let words = "--temperature 0.7 --seed 5 --samples 2 --system Brief. --think -n 50 --out r.jsonl";
    let figures = &server.bench(&sandbox, words).json()["sets"][0]["modes"][0];
    let expected = json!({
        "model": "/srv/models/theirs.gguf", "max_tokens": 50, "temperature": 0.7, "top_p": 1.0, "top_k": 0, "min_p": 0.0,
        "seed": 6, "chat_template_kwargs": {"enable_thinking": true}, "stream_options": {"include_usage": true},
        "messages": [{"role": "system", "content": "Brief."}, {"role": "user", "content": "def add_0(x):"}],
    });
    expected
        .as_object()
        .unwrap()
        .iter()
        .for_each(|(name, value)| assert_eq!(&server.last_body()[name], value, "{name}"));
    assert_eq!(
        [&figures["mode"], &figures["correct"], &figures["answer_tokens"]],
        [&json!("remote"), &json!(2), &json!(9.0)]
    );
    let all = rows(sandbox.path("r.jsonl"));
    let total = |name: &str| all.iter().map(|row| row["stats"][name].as_f64().unwrap()).sum::<f64>();
    assert_near(&figures["prefill_tokens_per_second"], 2.0 * 20.0 * 1e3 / total("prefill_ms"));
    assert_near(&figures["tokens_per_second"], 2.0 * 8.0 * 1e3 / total("decode_ms"));
    // The chunk that only names the role is no token.
    assert!(total("prefill_ms") >= 2.0 * 15.0);
    assert_eq!(all[0]["text"], r"<think>Not \boxed{1}.</think>\boxed{0}");
    let markdown = draftree(&sandbox, "report r.jsonl --markdown").finish().expect_code(0).stdout;
    assert!(markdown.contains("| theirs.gguf |") && !markdown.contains("/srv"), "{markdown}");

    let settings = &server.bench(&sandbox, "--effort low --think-budget 7 --top-k 3").json()["sets"][0]["settings"];
    let body = server.last_body();
    assert_eq!(
        [&body["reasoning_effort"], &body["thinking_budget_tokens"], &body["top_k"]],
        [&json!("low"), &json!(7), &json!(3)]
    );
    assert!(
        body.get("temperature").is_none() && settings["temperature"].is_null(),
        "a model that reasons is not made greedy"
    );

    server.bench(&sandbox, &format!("{words} -m other")).finish().expect_refusal(&["model_id"]);
    for flag in ["-d ngram", "--device cpu", "--kv-type q8_0", "--budget 3", "--modes plain", "--ctx 99"] {
        server.bench(&sandbox, flag).finish().expect_refusal(&["cannot be used with", "--url"]);
    }
    for url in ["127.0.0.1:8080", "file:///v1", "http://me:hunter2@127.0.0.1/v1"] {
        let outcome = draftree(&sandbox, &format!("bench --url {url}")).finish().expect_refusal(&["--url"]);
        assert!(!outcome.stderr.contains("hunter2"));
    }
}

#[test]
fn a_failed_request_is_a_failed_row_and_the_key_goes_nowhere_else() {
    let elsewhere = StandIn::start(|_| good_answer());
    let moved =
        format!("HTTP/1.1 307 Moved\r\nlocation: {}/chat/completions\r\nconnection: close\r\n\r\n", elsewhere.url);
    let server = StandIn::start(move |body| match prompt(body) {
        "def add_0(x):" => vec![response(401, json!({"error": {"message": format!("{KEY} is wrong")}}))],
        "def add_1(x):" => good_answer()[..2].to_vec(),
        "def add_2(x):" => vec![format!("{STREAM}data: {}\n\n", json!({"error": {"message": "out of memory"}}))],
        "def add_3(x):" => vec![format!("{STREAM}data: {{\"cut\n\n")],
        "def add_4(x):" => vec![response(200, json!({"choices": []}))],
        "def add_5(x):" => vec![moved.clone()],
        "def add_6(x):" => Vec::new(),
        _ => good_answer(),
    });
    let sandbox = Sandbox::new();
    prompts(&sandbox, 8);
    let mut command = server.bench(&sandbox, "-v --json --out r.jsonl");
    command.env("ALL_PROXY", elsewhere.url.trim_end_matches("/v1")).env_remove("NO_PROXY").env_remove("no_proxy");
    let outcome = command.finish().expect_code(1).expect_says(&["7 rows failed"]);
    let causes =
        ["401: … is wrong", "ended before", "out of memory", "not JSON", "did not stream", "redirects", "cannot reach"];
    for (place, cause) in causes.iter().enumerate() {
        assert!(outcome.document()["failed"][place]["error"].as_str().unwrap().contains(cause), "{}", outcome.stdout);
    }
    let stored = fs::read_to_string(sandbox.path("r.jsonl")).unwrap();
    assert!([&stored, &outcome.stdout, &outcome.stderr].iter().all(|text| !text.contains(KEY)));
    assert!(server.requests.lock().unwrap().iter().all(|(head, _)| head.contains(&format!("Bearer {KEY}\r\n"))));
    assert!(elsewhere.requests.lock().unwrap().is_empty());
    // A stand-in key, as local servers are given, spoils no message.
    command.env("OPENAI_API_KEY", "o").finish().expect_code(1).expect_says(&["1 of 8 rows are done", "out of memory"]);
}

#[test]
fn a_strict_server_gets_only_the_fields_that_matter_and_no_usage_gives_no_speed() {
    let server = StandIn::start(|body| match body.get("top_k").or(body.get("chat_template_kwargs")) {
        Some(_) => vec![response(400, json!({"error": {"message": "unknown field"}}))],
        None => good_answer()[..3].to_vec(),
    });
    let sandbox = Sandbox::new();
    prompts(&sandbox, 1);
    let outcome = server.bench(&sandbox, "--temperature 1 --json").finish().expect_code(0);
    let figures = &outcome.expect_says(&["its own defaults", "no usage"]).document()["sets"][0]["modes"][0];
    assert!(figures["correct"] == 1 && figures["tokens_per_second"].is_null() && figures["answer_tokens"].is_null());
    server.bench(&sandbox, "--temperature 1 --top-k 5").finish().expect_code(1).expect_says(&["1 row failed"]);
}

struct Serving(Child);

impl Drop for Serving {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

#[test]
fn our_own_server_gives_the_texts_of_a_local_run() {
    let sandbox = Sandbox::new();
    prompts(&sandbox, 3);
    let mut serve = draftree(&sandbox, "serve --port 0 --ctx 512");
    serve.stderr(Stdio::null());
    let flags = tiny_pair();
    let length = flags.iter().position(|flag| flag == "-n").unwrap();
    let mut server = Serving(serve.args(&flags[..length]).args(&flags[length + 2..]).spawn().unwrap());
    let (mut printed, mut line) = (BufReader::new(server.0.stdout.take().unwrap()), String::new());
    printed.read_line(&mut line).unwrap();
    let url = line.strip_prefix("listening on ").expect("the server did not start");
    for (name, words) in [
        ("greedy", ""),
        ("raw", "--raw"),
        ("sampled", "--temperature 0.8 --top-k 20 --seed 3 --samples 2 --parallel 3"),
    ] {
        bench(&sandbox, &format!("p.jsonl -n 16 --modes tree {words} --out {name}-local")).finish().expect_code(0);
        draftree(&sandbox, &format!("bench p.jsonl -n 16 --url {url} {words} --out {name}")).finish().expect_code(0);
        let compared = draftree(&sandbox, &format!("report --compare {name}-local {name} --svg c.svg")).json();
        let (run, answers) = (&compared["sets"][0]["runs"][1], if name == "sampled" { 6 } else { 3 });
        let against = &run["modes"][0]["against_first"];
        assert_eq!([&against["compared"], &against["same_output"]], [answers; 2], "{name}");
        assert!(run["differences"]["url"].is_string() && run["differences"].get("kv_type").is_none(), "{run}");
        let counts = |file: &str| {
            let counts = |row: &Value| [row["prompt_length"].clone(), row["stats"]["generated"].clone()];
            Vec::from_iter(rows(sandbox.path(file)).iter().map(counts))
        };
        assert_eq!(counts(name), counts(&format!("{name}-local")));
    }
    assert!(fs::read_to_string(sandbox.path("c.svg")).unwrap().contains("B remote"));
}
