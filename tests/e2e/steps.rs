//! The server's record of each step, and the page that shows it.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Command, Stdio};

use serde_json::{Value, json};

use crate::batch::CODE;
use crate::harness::{DFLASH, Sandbox, TARGET, device, integers, on_gpu, skip};

/// `draftree serve`, until it is dropped.
pub struct Server {
    child: Child,
    url: String,
}

impl Server {
    pub fn start(sandbox: &Sandbox, draft: impl AsRef<Path>, flags: &str) -> Self {
        Self::of(sandbox, TARGET, draft, &format!("--ctx 512 {flags}"))
    }

    pub fn of(sandbox: &Sandbox, model: &str, draft: impl AsRef<Path>, flags: &str) -> Self {
        let mut command = sandbox.command();
        command.args(["serve", "--device", &device(), "--port", "0", "-t", "1", "-m", model, "-d"]);
        let mut child = command.arg(draft.as_ref()).args(flags.split(' ')).stderr(Stdio::null()).spawn().unwrap();
        let line = BufReader::new(child.stdout.take().unwrap()).lines().next().expect("the server did not start");
        Self { child, url: line.unwrap().replace("listening on ", "") }
    }

    pub fn post(&self, path: &str, request: &Value) -> (u16, String) {
        let agent = ureq::Agent::config_builder().proxy(None).http_status_as_error(false).build().new_agent();
        let post = agent.post(format!("{}{path}", self.url)).header("content-type", "application/json");
        let mut response = post.send(request.to_string()).unwrap();
        (response.status().as_u16(), response.body_mut().read_to_string().unwrap())
    }

    /// The chunks of a completion.
    pub fn stream(&self, prompt: &str, max_tokens: usize, options: Value) -> Vec<Value> {
        let request = json!({"prompt": prompt, "max_tokens": max_tokens, "stream": true, "draftree": options});
        let (status, events) = self.post("/v1/completions", &request);
        assert_eq!(status, 200, "{events}");
        events.lines().filter_map(|line| serde_json::from_str(line.strip_prefix("data: ")?).ok()).collect()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

pub fn steps_of(chunks: &[Value]) -> Vec<&Value> {
    chunks.iter().flat_map(|chunk| chunk["draftree"]["steps"].as_array().unwrap()).collect()
}

#[test]
fn the_steps_of_a_stream_add_up_to_its_answer() {
    let sandbox = Sandbox::new();
    let server = Server::start(&sandbox, DFLASH, "--budget 15");
    let texts = |chunks: &[Value]| Vec::from_iter(chunks.iter().map(|chunk| chunk["choices"][0]["text"].to_string()));
    let expected = server.stream(CODE, 40, Value::Null);
    assert!(expected[0].get("draftree").is_none());
    for (budget, nodes) in [(Value::Null, 15), (json!(3), 3), (json!(0), 0)] {
        let chunks = server.stream(CODE, 40, json!({"steps": true, "budget": budget}));
        assert_eq!(texts(&chunks), texts(&expected));
        let (steps, stats) = (steps_of(&chunks), &chunks[chunks.len() - 1]["draftree"]);
        let list = |step: &Value, field: &str| step[field].as_array().unwrap().clone();
        assert_eq!(json!(Vec::from_iter(steps.iter().map(|step| list(step, "tokens").len()))), stats["step_tokens"]);
        let mut anchor = steps[0]["nodes"][0]["token"].clone();
        for step in &steps {
            let (tree, path, tokens) = (list(step, "nodes"), integers(&step["path"]), list(step, "tokens"));
            assert_eq!((tree.len(), path[0], &tree[0]["token"]), (nodes + 1, 0, &anchor));
            for (pair, token) in path.windows(2).zip(&tokens) {
                let node = &tree[pair[1] as usize];
                assert_eq!(
                    json!([node["parent"], node["token"], node["source"]]),
                    json!([pair[0], token["token"], token["source"]])
                );
            }
            assert!(step["ms"].as_f64().unwrap() > 0.0);
            anchor = tokens[tokens.len() - 1]["token"].clone();
        }
        let text: String = steps
            .iter()
            .flat_map(|step| list(step, "tokens"))
            .map(|it| it["text"].as_str().unwrap().to_owned())
            .collect();
        let whole: String = chunks.iter().map(|chunk| chunk["choices"][0]["text"].as_str().unwrap()).collect();
        assert_eq!(steps[0]["nodes"][0]["text"].as_str().unwrap().to_owned() + &text, whole);
    }

    let messages = json!([{"role": "user", "content": "Hi"}]);
    for (path, stream, options, cause) in [
        ("/v1/chat/completions", false, json!({"steps": true}), "stream"),
        ("/v1/messages", true, json!({"steps": true}), "chat completions"),
        ("/v1/chat/completions", true, json!({"budget": 16}), "15"),
        ("/v1/chat/completions", true, json!({"step": true}), "draftree.step"),
    ] {
        let (status, body) =
            server.post(path, &json!({"messages": messages, "max_tokens": 1, "stream": stream, "draftree": options}));
        assert!(status == 400 && body.contains(cause), "{options}: {status} {body}");
    }
}

#[test]
fn the_page_works_in_a_browser() {
    let has_chromium = Command::new("chromium").arg("--version").output().is_ok();
    if on_gpu() || !has_chromium || !Path::new("node_modules/playwright-core").exists() {
        return skip("it runs on the CPU, and needs chromium on the PATH and `npm ci`");
    }
    let (sandbox, mut node) = (Sandbox::new(), Command::new("node"));
    let binary = sandbox.command();
    node.envs(binary.get_envs().filter_map(|(name, value)| Some((name, value?))));
    let output =
        node.env("DRAFTREE_TEST_BINARY", binary.get_program()).args(["--test", "tests/page/page.test.js"]).output();
    let output = output.unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stdout));
}
