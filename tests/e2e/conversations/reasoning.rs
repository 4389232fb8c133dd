//! The control of reasoning: its budget, its effort, and the stop strings that wait for its end.

use std::process::Command;

use serde_json::{Value, json};

use crate::batch::{Line, SAMPLED, count, expect_plain, run_batch, with};
use crate::harness::{DFLASH, Finish, Sandbox, TARGET, device, integers};

const TEMPLATE: &str = "tests/clients/templates/xml.jinja";
const QUESTION: &str = "Write a function.";
const TELLING: &str = "tests/clients/templates/telling.jinja";

fn run(sandbox: &Sandbox) -> Command {
    let mut command = sandbox.run(TARGET, DFLASH);
    command.args(["--chat-template", TEMPLATE, "--budget", "15"]);
    command
}

fn asking(flags: &str) -> Line {
    with(&vec![QUESTION.to_owned()], flags)
}

fn spelled(document: &Value) -> Vec<&str> {
    document["token_texts"].as_array().unwrap().iter().map(|text| text.as_str().unwrap()).collect()
}

#[test]
fn the_budget_closes_the_reasoning_at_the_same_token_whatever_is_drafted() {
    let (sandbox, budgets) = (Sandbox::new(), [0, 1, 6, 7, 8, 19]);
    let schema = sandbox.write("schema.json", json!({"enum": ["yes", "no"]}).to_string());
    let styles = [
        "--ignore-eos".to_owned(),
        format!("--ignore-eos {SAMPLED} --presence-penalty 1"),
        format!("--json-schema {}", schema.display()),
    ];
    for style in styles {
        let lines = budgets.map(|budget| asking(&format!("-n 32 --think-budget {budget} {style}")));
        let runs = expect_plain(&sandbox, || run(&sandbox), &lines, &["", "--chain", "--script 9/9x2+"]);
        let free = &run_batch(&sandbox, &mut run(&sandbox), &[asking(&format!("-n 20 --think {style}"))])[0];
        for (budget, ways) in budgets.into_iter().zip(&runs) {
            let (tokens, answer) = (spelled(&ways[0]), ways[0]["content"].as_str().unwrap());
            assert_eq!(tokens[..budget], spelled(free)[..budget], "the reasoning is the model's own until then");
            assert!(tokens[budget..].concat().starts_with("\n</think>"), "{budget}: {tokens:?}");
            assert!(!answer.is_empty() && (!style.contains("json") || ["\"yes\"", "\"no\""].contains(&answer.trim())));
            assert!(count(&ways[2], "steps") <= 6, "the end of the budget must fall inside a step");
        }
    }
}

#[test]
fn a_budget_that_ends_inside_a_code_fence_closes_that_first() {
    let sandbox = Sandbox::new();
    let template = sandbox.write("fenced.jinja", "{{ messages[-1].content }}<think>\n</think>\n\n<think>");
    let lines = [asking("-n 24 --think-budget 9")];
    let command = || {
        let mut command = run(&sandbox);
        command.arg("--chat-template").arg(&template);
        command
    };
    let answer = &expect_plain(&sandbox, command, &lines, &["", "--script 9/9"])[0][0];
    let reasoning = answer["reasoning"].as_str().unwrap();
    assert!(reasoning.starts_with("```") && reasoning.ends_with("\n```"), "{}", answer["text"]);
}

#[test]
fn a_stop_string_counts_only_after_the_reasoning_and_in_raw_text_everywhere() {
    let sandbox = Sandbox::new();
    let flags = "-n 60 --ignore-eos --think-budget 24";
    let free = &run_batch(&sandbox, &mut run(&sandbox), &[asking(flags)])[0];
    let [reasoning, content] = ["reasoning", "content"].map(|part| free[part].as_str().unwrap());
    let stops = ["\n", " ", "e", "think"];
    let lines = stops.map(|stop| [asking(flags), vec!["--stop".to_owned(), stop.to_owned()]].concat());
    for (stop, ways) in stops.into_iter().zip(expect_plain(&sandbox, || run(&sandbox), &lines, &["", "--script 9/9"])) {
        assert!(free["text"].as_str().unwrap().split_inclusive("</think>").next().unwrap().contains(stop));
        assert_eq!(ways[0]["reasoning"], reasoning, "{stop:?}");
        assert_eq!(ways[0]["content"].as_str().unwrap().trim(), content.trim().split(stop).next().unwrap().trim());
    }
    let raw =
        |flags: &[&str]| sandbox.run(TARGET, "none").args(["--raw", "-n", "8", "<think>\ndef f("]).args(flags).json();
    // The text differs between devices, so the stop string is taken from it.
    let text = raw(&[])["text"].as_str().unwrap().to_owned();
    assert_eq!(raw(&[&format!("--stop={}", text.chars().nth(3).unwrap())])["finish_reason"], "stop");
}

#[test]
fn the_flags_reach_the_template_in_every_command() {
    let sandbox = Sandbox::new();
    let set = sandbox.write("set.jsonl", r#"{"prompt": "Hi"}"#);
    let command = |name: &str, flags: &[&str]| {
        let mut command = sandbox.command();
        command.args([name, "--device", &device(), "-m", TARGET, "-d", DFLASH, "-n", "40", "--chat-template"]);
        command.arg(TELLING).args(flags).arg("--json");
        command
    };
    let flags = ["--effort", "minimal", "--think-budget", "0", "--chat-template-kwargs", r#"{"mood": "calm"}"#];
    let of_run = command("run", &flags).arg("Hi").json();
    let spelled_out = sandbox.run(TARGET, "none").args(["--raw", "--dry-run", "Hi low calm<think>"]).json();
    assert_eq!(of_run["prompt_tokens"], spelled_out["prompt_tokens"]);
    assert!(spelled(&of_run).concat().starts_with("\n</think>"));

    let of_chat = command("chat", &flags).args(["--ctx", "99"]).finish_with_input(b"Hi\n").expect_code(0).document();
    assert_eq!(of_chat["tokens"], of_run["tokens"]);
    let rows = sandbox.path("rows.jsonl");
    command("bench", &flags).arg(&set).args(["--modes", "tree", "--out"]).arg(&rows).json();
    let row: Value = serde_json::from_str(&std::fs::read_to_string(&rows).unwrap()).unwrap();
    assert_eq!(row["tokens"], of_run["tokens"]);
    for name in ["think", "effort", "think_budget", "chat_template_kwargs"] {
        assert!(!row["settings"][name].is_null() && row["settings"][name] == of_run["settings"][name], "{name}");
    }
    let tuned = command("tune", &flags).arg(&set).args(["--budgets", "3"]).json();
    assert_eq!(tuned["tokens"], integers(&of_run["tokens"]).len() - 1);

    // A conversation's own variables come before the flag's, and the other flags before the conversation.
    let own = json!({"messages": [{"role": "user", "content": "Hi"}], "enable_thinking": false, "chat_template_kwargs": {"mood": "calm"}});
    let mut stored = command("run", &["--effort", "low", "--chat-template-kwargs", r#"{"mood": "wild"}"#]);
    let stored = stored.arg("--messages").arg(sandbox.write("own.json", own.to_string())).json();
    assert_eq!(stored["prompt_tokens"], spelled_out["prompt_tokens"]);
}

#[test]
fn flags_that_contradict_each_other_are_refused() {
    let sandbox = Sandbox::new();
    let cases: [(&[&str], &str); 6] = [
        (&["--think", "--effort", "none"], "turns it off"),
        (&["--think-budget", "9", "--chat-template-kwargs", r#"{"enable_thinking": false}"#], "turns it off"),
        (&["--raw", "--think-budget", "9"], "--raw"),
        (&["--effort", "utmost"], "xhigh"),
        (&["--chat-template-kwargs", "{mood: 1}"], "a JSON object"),
        (&["--chat-template-kwargs", r#"{"messages": []}"#], "messages cannot be set"),
    ];
    for (flags, words) in cases {
        sandbox.run("absent.gguf", "none").arg("Hi").args(flags).finish().expect_refusal(&[words]);
    }
}

#[test]
fn only_the_json_reaches_a_pipe() {
    let sandbox = Sandbox::new();
    let object = json!({"properties": {"a": {"type": "boolean"}}, "required": ["a"], "type": "object", "additionalProperties": false});
    for (budget, schema) in
        [object, json!({"const": [1]}), json!({"type": "null"}), json!({"enum": ["</think>"]})].iter().enumerate()
    {
        let mut command = run(&sandbox);
        command.args([QUESTION, "--think-budget", &(5 * budget + 1).to_string(), "--json-schema"]);
        let piped = command.arg(sandbox.write("schema.json", schema.to_string())).finish().expect_code(0);
        let document = command.json();
        assert_eq!(piped.document(), serde_json::from_str::<Value>(document["content"].as_str().unwrap()).unwrap());
        assert!(document["text"].as_str().unwrap().contains("\n</think>"));
    }
}
