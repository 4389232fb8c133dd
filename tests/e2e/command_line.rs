//! What a user of llama.cpp or Ollama types first, narrow terminals, completions, and a model that changes under a run.

use std::fs;
use std::io::{BufRead, BufReader, Read};
use std::process::{Child, Command};

use serde_json::json;

use crate::harness::{Finish, Outcome, Sandbox, TARGET};

fn draftree(sandbox: &Sandbox, words: &str) -> Command {
    let mut command = sandbox.command();
    command.args(words.split(' '));
    command
}

#[test]
fn the_short_flags_of_llama_cpp_mean_the_same_here() {
    let sandbox = Sandbox::new();
    let run = |words: &str| sandbox.run(TARGET, "none").args(["-n", "6", "--seed", "1"]).args(words.split(' ')).json();
    let (ours, theirs) = (run("Hello --ctx 99 --threads 1 --temperature 0.5"), run("-p Hello -c 99 -t 1 --temp 0.5"));
    for field in ["prompt_tokens", "tokens", "settings"] {
        assert_eq!(ours[field], theirs[field], "{field}");
    }
    let as_text = sandbox.run(TARGET, "none").args("-n 1 --json --system -hf --stop -md -- -ngl".split(' ')).finish();
    assert_eq!(as_text.expect_code(0).document()["settings"]["stop"], json!(["-md"]));
    sandbox.run(TARGET, "none").args(["-p", "one", "two"]).finish().expect_refusal(&["cannot be used with"]);
}

#[test]
fn other_flags_of_llama_cpp_are_refused_with_ours() {
    let sandbox = Sandbox::new();
    for (words, advice) in [
        ("run -hf owner/repo:Q4_K_M hi", "-m hf:owner/repo:Q4_K_M"),
        ("pull -hf owner/repo", "hf:owner/repo:Q4_K_M"),
        ("-hf owner/repo", "hf:owner/repo:Q4_K_M"),
        ("run hi -ngl 99", "--split"),
        ("bench --n-gpu-layers=99", "--split"),
        ("run -md draft.gguf hi", "--draft FILE"),
        ("tune -ctk q8_0", "--kv-type"),
        ("run -fa on hi", "leave it out"),
        ("run -dev CUDA0 hi", "--device"),
        ("run -hft secret hi", "-hft is not a flag"),
    ] {
        assert_eq!(draftree(&sandbox, words).finish().expect_refusal(&[advice]).stdout, "");
    }
    let error = draftree(&sandbox, "run --json -ngl 99 hi").finish().expect_code(2).document();
    assert!(error["error"].as_str().unwrap().contains("-ngl"));
}

#[test]
fn an_unknown_model_gets_the_nearest_name_or_its_address() {
    let sandbox = Sandbox::new();
    for (model, advice) in [
        ("qwen3:8b", "Did you mean qwen3-8b?"),
        ("Qwen3.6_27B", "Did you mean qwen3.6-27b?"),
        ("smolm2-360m", "Did you mean smollm2-360m"),
        ("zebra", "known model. `draftree models`"),
        ("owner/repo", "hf:owner/repo:Q4_K_M for a GGUF file, or hf:owner/repo for"),
        ("owner/repo:Q8_0", "write hf:owner/repo:Q8_0"),
        ("owner/repo/m.gguf", "write hf:owner/repo/m.gguf"),
        ("https://huggingface.co/owner/repo/blob/v2/m.gguf?download=true", "write hf:owner/repo@v2/m.gguf"),
        ("tests/absent", "cannot open the file"),
    ] {
        sandbox.run(model, "none").arg("hi").finish().expect_refusal(&[advice]);
    }
}

#[test]
fn tables_and_help_fit_eighty_columns_and_lose_nothing() {
    let (sandbox, results) = (Sandbox::new(), "tests/fixtures/released/0.1.0/results.jsonl");
    let tables = ["models".to_owned(), format!("report {results}"), format!("report --compare {results} {results}")];
    let commands =
        ["run", "chat", "serve", "bench", "tune", "report", "grade", "models", "pull", "rm", "doctor", "completions"];
    for words in tables.into_iter().chain(commands.map(|command| format!("{command} --help"))) {
        let wide = draftree(&sandbox, &words).finish().expect_code(0).stdout;
        let narrow = draftree(&sandbox, &words).env("COLUMNS", "80").finish().expect_code(0).stdout;
        assert!(narrow.lines().all(|line| line.chars().count() <= 80), "{narrow}");
        let figures = wide.split_whitespace().filter(|word| word.contains(|letter: char| letter.is_ascii_digit()));
        figures.for_each(|figure| assert!(narrow.contains(figure), "{figure} is not in\n{narrow}"));
    }
}

#[test]
fn bash_completes_commands_and_flags() {
    let sandbox = Sandbox::new();
    let script = sandbox.write("completions", draftree(&sandbox, "completions bash").finish().expect_code(0).stdout);
    let complete = r#"source "$0"; COMP_WORDS=(draftree "$@"); COMP_CWORD=$#; _draftree draftree "${@: -1}" ""; echo "${COMPREPLY[@]}""#;
    for (words, expected) in [(&["rep"][..], "report\n"), (&["report", "--com"], "--compare\n")] {
        assert_eq!(Command::new("bash").args(["-c", complete]).arg(&script).args(words).finish().stdout, expected);
    }
    assert!(draftree(&sandbox, "completions fish").finish().expect_code(0).stdout.contains("-l kv-type"));
    draftree(&sandbox, "completions csh").finish().expect_refusal(&["zsh"]);
}

/// A run on a copy of the model that has begun to answer, and would go on for a long time.
fn answering(sandbox: &Sandbox) -> Child {
    let mut command = sandbox.run(sandbox.write("copy.gguf", fs::read(TARGET).unwrap()), "none");
    let mut child = command.args(["--raw", "def", "-t", "1", "-n", "30000", "--ignore-eos"]).spawn().unwrap();
    child.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    child
}

#[test]
fn a_model_that_is_overwritten_during_a_run_is_named() {
    let sandbox = Sandbox::new();
    let child = answering(&sandbox);
    fs::write(sandbox.path("copy.gguf"), "").unwrap();
    let mut output = child.wait_with_output().unwrap();
    output.stdout.clear();
    Outcome::new(output, " run").expect_code(1).expect_says(&["copy.gguf was overwritten or cut short"]);

    let mut child = answering(&sandbox);
    let file = fs::File::options().write(true).open(sandbox.path("copy.gguf")).unwrap();
    std::os::unix::fs::FileExt::write_all_at(&file, b"GGUF", 0).unwrap();
    let mut notices = BufReader::new(child.stderr.take().unwrap()).lines();
    let is_named = notices.any(|line| line.unwrap().contains("copy.gguf was changed while in use"));
    child.kill().and_then(|()| child.wait()).unwrap();
    assert!(is_named);
}
