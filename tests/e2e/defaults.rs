//! What a command does where no flag says: how it samples, and how long an answer may be.

use std::path::Path;

use serde_json::{Value, json};

use crate::batch::counting;
use crate::harness::{Finish, Sandbox, TARGET, device, integers};
use crate::patch::Patch;

const TEMPLATE: &str = "tests/clients/templates/xml.jinja";

/// The temperature, top-k, top-p and presence penalty of a command's first answer.
fn sampling(sandbox: &Sandbox, words: &str) -> [f64; 4] {
    let (set, rows) = (sandbox.write("set.jsonl", r#"{"prompt": "Hi"}"#), sandbox.write("rows.jsonl", ""));
    let mut command = sandbox.command();
    command.args(words.split(' ')).args(["--device", &device(), "-d", "none", "-n", "2", "-c", "64"]);
    command.args(["--chat-template", TEMPLATE, "--json"]);
    let document: Value = match words.starts_with("bench") {
        true => {
            command.arg(set).arg("--out").arg(&rows).finish().expect_code(0);
            serde_json::from_str(&std::fs::read_to_string(rows).unwrap()).unwrap()
        }
        false => command.finish_with_input(b"Hi\n").expect_code(0).document(),
    };
    ["temperature", "top_k", "top_p", "presence_penalty"].map(|name| document["settings"][name].as_f64().unwrap())
}

#[test]
fn sampling_comes_from_the_flags_then_the_entry_then_the_file() {
    let sandbox = Sandbox::new();
    let mut patch = Patch::of(TARGET);
    patch.set("general.sampling.temp", 0.25_f32).set("general.sampling.top_p", 0.5_f32);
    let file = patch.save(&sandbox, "config/draftree/model.gguf");
    let catalog = "[sampling.card]\ndefault = { temperature = 0.75, top_k = 20, presence_penalty = 1.5 }\n\
                   thinking = { temperature = 1, presence_penalty = 0 }\n\
                   [[model]]\nname = 'mine'\nsampling = 'card'\nsources = ['model.gguf']\n";
    sandbox.write("config/draftree/models.toml", catalog);
    let (greedy, plain, thinking) = ([0.0, 0.0, 1.0, 0.0], [0.75, 20.0, 0.5, 1.5], [1.0, 20.0, 0.5, 0.0]);
    for (words, expected) in [
        ("chat mine", plain),
        ("chat -m mine --think", thinking),
        ("chat mine --top-k 3 --temperature 2", [2.0, 3.0, 0.5, 1.5]),
        (&format!("chat {}", file.display()), [0.25, 0.0, 0.5, 0.0]),
        ("run -m mine", greedy),
        ("run -m mine --effort none", greedy),
        ("run -m mine --effort low", thinking),
        ("run -m mine --temperature 2", [2.0, 20.0, 0.5, 1.5]),
        ("run -m mine --think --temperature 0", greedy),
        ("bench -m mine", greedy),
        ("bench -m mine --think", thinking),
    ] {
        assert_eq!(sampling(&sandbox, words), expected, "{words}");
    }
}

/// Puts the tiny target into the cache, where a built-in entry's file would be.
fn pretend_downloaded(sandbox: &Sandbox, repository: &str, name: &str, file: &str) {
    let (folder, commit) = (format!("hf/hub/models--{}", repository.replace('/', "--")), "a".repeat(40));
    sandbox.write(&format!("{folder}/refs/main"), &commit);
    sandbox.write(&format!("{folder}/snapshots/{commit}/{name}"), std::fs::read(Path::new(file)).unwrap());
}

#[test]
fn a_built_in_model_has_its_cards_sampling_and_its_draft_under_any_name() {
    let sandbox = Sandbox::new();
    pretend_downloaded(&sandbox, "ggml-org/Qwen3-8B-GGUF", "Qwen3-8B-Q8_0.gguf", TARGET);
    pretend_downloaded(&sandbox, "ggml-org/Qwen3-8B-GGUF", "dflash-Qwen3-8B-Q8_0.gguf", crate::harness::DFLASH);
    let coder = "Qwen3-Coder-30B-A3B-Instruct";
    pretend_downloaded(&sandbox, &format!("unsloth/{coder}-GGUF"), &format!("{coder}-Q4_K_M.gguf"), TARGET);
    assert_eq!(sampling(&sandbox, "chat qwen3-coder-30b-a3b"), [0.7, 20.0, 0.8, 0.0]);
    for name in ["qwen3-8b", "hf:ggml-org/Qwen3-8B-GGUF/Qwen3-8B-Q8_0.gguf", "hf:ggml-org/Qwen3-8B-GGUF:Q8_0"] {
        assert_eq!(sampling(&sandbox, &format!("chat {name} --think")), [0.6, 20.0, 0.95, 0.0], "{name}");
        let planned = sandbox.command().args(["run", "--device", "cpu", "--dry-run", "-m", name]).json();
        assert_eq!(planned["settings"]["draft"], "qwen3-8b-dflash", "{name}");
    }
}

#[test]
fn the_default_limit_has_room_to_repeat_the_prompt_and_to_reason() {
    let sandbox = Sandbox::new();
    let long = Patch::of(TARGET).set("qwen35.context_length", 262_144_u32).save(&sandbox, "long.gguf");
    for (length, flags, more) in [(5, "", 2048), (3000, "", 2048), (5, "--think", 32768), (3000, "--effort low", 32768)]
    {
        let mut command = sandbox.run(&long, "none");
        command.args(["--dry-run", "--chat-template", TEMPLATE, &counting(length)]).args(flags.split_whitespace());
        let planned = command.json();
        let (prompt, settings) = (integers(&planned["prompt_tokens"]).len(), &planned["settings"]);
        assert_eq!([&settings["max_tokens"], &settings["ctx"]], [prompt + more, 2 * prompt + more], "{flags}");
    }
    // Where that much does not fit, the answer gets what does.
    let mut command = sandbox.command();
    command.args(["run", "--device", "cpu", "-d", "none", "--dry-run", "--think", "--chat-template", TEMPLATE, "-m"]);
    let planned = command.arg(&long).args(["-c", "9000"]).json();
    let room = planned["memory"][0]["planned_bytes"].to_string();
    let mut command = sandbox.command();
    command.args(["run", "--device", "cpu", "-d", "none", "--dry-run", "--think", "--chat-template", TEMPLATE, "-m"]);
    let fitted = command.arg(&long).args(["--host-memory", &room]).json()["settings"]["ctx"].as_u64().unwrap();
    assert!((4096..32768).contains(&fitted), "{fitted}");

    let (set, rows) = (sandbox.write("set.jsonl", json!({"prompt": "Hi"}).to_string()), sandbox.path("rows.jsonl"));
    let mut command = sandbox.command();
    command.args(["bench", "--device", &device(), "-m", TARGET, "-d", "none", "--think", "-c", "24"]).arg(set);
    command.args(["--chat-template", TEMPLATE, "--out"]).arg(&rows).json();
    assert_eq!(crate::harness::read_json(rows.to_str().unwrap())["settings"]["max_tokens"], 32768);
    let mut command = sandbox.command();
    command.args(["chat", TARGET, "--device", &device(), "-d", "none", "-c", "24", "--json"]);
    assert_eq!(command.finish_with_input(b"Hi\n").expect_code(0).document()["settings"]["max_tokens"], 24);
}

#[test]
fn a_cut_by_a_limit_that_the_user_did_not_set_is_told_even_when_quiet() {
    let sandbox = Sandbox::new();
    let short = Patch::of(TARGET).set("qwen35.context_length", 64_u32).save(&sandbox, "short.gguf");
    let told = |model: &Path, flags: &str| {
        let mut command = sandbox.run(model, "ngram");
        command.args(["-q", "--raw", "--ignore-eos", "--budget", "15", "0, 0, 0, 0, "]).args(flags.split_whitespace());
        command.finish().expect_code(0).stderr
    };
    assert!(told(TARGET.as_ref(), "").contains("cut by the default limit of 2060 tokens"));
    assert!(told(&short, "").contains("cut by the context of 64 tokens"));
    assert!(told(&short, "-n 999 --json").contains("cut by the context of 64 tokens"));
    assert_eq!([told(&short, "-n 5"), told(&short, "-c 30")], ["", ""]);
}
