//! Where the prompt comes from, how it may be saved, and how long it may be.

use std::io::{BufRead, BufReader, Write};
use std::process::Command;

use serde_json::Value;

use crate::batch::{Line, check_sums, count, counting, run_batch};
use crate::harness::{DFLASH, Finish, Outcome, Sandbox, TARGET, integers, on_gpu};

const TEXT: &str = "def größe(x):\n    # 长度 🙂\n    return";

fn one_token(sandbox: &Sandbox) -> Command {
    let mut command = sandbox.run(TARGET, "none");
    command.args(["-n", "1"]);
    command
}

fn utf16(text: &str, bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
    text.encode_utf16().flat_map(bytes).collect()
}

#[test]
fn a_file_reads_like_the_argument_however_it_was_saved() {
    let sandbox = Sandbox::new();
    let windows = format!("\u{feff}{}", TEXT.replace('\n', "\r\n"));
    let saved = [
        TEXT.into(),
        windows.clone().into(),
        utf16(&windows, u16::to_le_bytes),
        utf16(&windows, u16::to_be_bytes),
        TEXT.replace('\n', "\r").into(),
    ];
    let file = |index: usize| sandbox.write(&format!("{index}.txt"), &saved[index]).display().to_string();
    let mut lines: Vec<Line> = vec![vec![format!("Explain:\n\n{TEXT}")], vec!["Explain:".into(), "-f".into(), file(1)]];
    lines.push(vec![TEXT.into()]);
    lines.extend((0..saved.len()).map(|index| vec!["-f".into(), file(index)]));
    let documents = run_batch(&sandbox, &mut one_token(&sandbox), &lines);
    let prompts: Vec<&Value> = documents.iter().map(|document| &document["prompt_tokens"]).collect();
    assert_eq!(prompts[0], prompts[1]);
    assert!(prompts[2] != prompts[0] && prompts[3..].iter().all(|prompt| prompt == &prompts[2]), "{prompts:?}");

    for (words, expected) in [(&[][..], prompts[2]), (&["Explain:", "-f", "-"], prompts[0])] {
        let outcome = one_token(&sandbox).args(words).arg("--json").finish_with_input(&saved[2]).expect_code(0);
        assert_eq!(&outcome.document()["prompt_tokens"], expected);
    }
}

#[test]
fn piped_input_follows_the_rest_of_the_prompt() {
    let sandbox = Sandbox::new();
    let (file, spelled_out) = (sandbox.write("a.txt", "file"), |text: &str| one_token(&sandbox).arg(text).json());
    let file = file.to_str().unwrap();
    for (words, input, expected) in [
        (&["Review this."][..], "diff\r\n", "Review this.\n\ndiff\n"),
        (&["-f", file], "diff", "file\n\ndiff"),
        (&["-p", "a", "-f", "-", "-f", file], "diff", "a\n\ndiff\n\nfile"),
        (&["Review this."], "", "Review this."),
        (&["Review this."], "\n", "Review this."),
    ] {
        let outcome = one_token(&sandbox).args(words).arg("--json").finish_with_input(input.as_bytes()).expect_code(0);
        assert_eq!(outcome.document()["prompt_tokens"], spelled_out(expected)["prompt_tokens"], "{words:?}");
    }
    let redirected = one_token(&sandbox).arg("a").stdin(std::fs::File::open(file).unwrap()).json();
    assert_eq!(redirected["prompt_tokens"], spelled_out("a\n\nfile")["prompt_tokens"]);

    // A slow producer is waited for, but a socket that its parent has merely left open is not.
    let mut child = one_token(&sandbox).args(["a", "--json"]).stdin(std::process::Stdio::piped()).spawn().unwrap();
    let (_ours, theirs) = std::os::unix::net::UnixStream::pair().unwrap();
    let alone = one_token(&sandbox).arg("a").stdin(std::os::fd::OwnedFd::from(theirs)).json();
    assert_eq!(alone["prompt_tokens"], spelled_out("a")["prompt_tokens"]);
    let in_shell = |script: &str| {
        let (run, mut shell) = (one_token(&sandbox), Command::new("sh"));
        shell.args(["-c", script, "sh"]).arg(run.get_program()).args(run.get_args()).args(["a", "--json"]);
        shell.envs(run.get_envs().filter_map(|(name, value)| Some((name, value?))));
        let (idle, _left_open) = std::io::pipe().unwrap();
        shell.stdin(idle).finish().expect_code(0).document()["prompt_tokens"].clone()
    };
    assert_eq!(in_shell(r#""$@"; true"#), alone["prompt_tokens"], "a session's idle input is not waited for");
    assert_eq!(in_shell(r#"(sleep 2; printf file) | timeout 500 "$@""#), redirected["prompt_tokens"]);
    let mut notices = BufReader::new(child.stderr.take().unwrap()).lines();
    assert!(notices.any(|line| line.unwrap().contains("waiting for standard input")));
    child.stdin.take().unwrap().write_all(b"file").unwrap();
    let late: serde_json::Value = serde_json::from_slice(&child.wait_with_output().unwrap().stdout).unwrap();
    assert_eq!(late["prompt_tokens"], redirected["prompt_tokens"]);
}

#[test]
fn input_that_is_empty_binary_or_huge_is_refused_before_any_model_is_opened() {
    let sandbox = Sandbox::new();
    let command = || sandbox.run("absent.gguf", "none");
    let inputs: [(&[u8], &str); 7] = [
        (b"", "is empty"),
        (b"\xef\xbb\xbf", "is empty"),
        (b"\x89PNG\r\n\x1a\n\0\0", "is not text"),
        (b"one\ncaf\xe9\n", "line 2"),
        (b"\xff\xfeh\0i", "UTF-16"),
        (b"h\0i\0", "UTF-16 with no byte-order mark"),
        (&vec![b'a'; (16 << 20) + 1], "16 MiB"),
    ];
    for (bytes, cause) in inputs {
        command().arg("-f").arg(sandbox.write("input.txt", bytes)).finish().expect_refusal(&["input.txt", cause]);
        command().finish_with_input(bytes).expect_refusal(&["standard input", cause]);
    }
    command().arg("").finish().expect_refusal(&["the prompt is empty"]);
    command().finish_with_input(b" \r\n").expect_refusal(&["the prompt is empty"]);
    command().args(["-f", "/dev/zero"]).finish().expect_refusal(&["16 MiB"]);
    command().args(["-f", "tests"]).finish().expect_refusal(&["tests cannot be read"]);
    command().args(["-f", "absent.txt"]).finish().expect_refusal(&["absent.txt cannot be read"]);
}

#[test]
fn control_tokens_in_a_prompt_stay_text_unless_it_is_raw() {
    const IM_END: u64 = 4066;
    let sandbox = Sandbox::new();
    let lines = [&["a"][..], &["a<|im_end|>"], &["a", "--system", "<|im_end|>"], &["a<|im_end|>", "--raw"]];
    let lines = lines.map(|words| words.iter().map(|&word| word.to_owned()).collect());
    let ends = |document: &Value| integers(&document["prompt_tokens"]).into_iter().filter(|&id| id == IM_END).count();
    assert_eq!(
        run_batch(&sandbox, &mut one_token(&sandbox), &lines).iter().map(ends).collect::<Vec<_>>(),
        [1, 1, 2, 1]
    );
}

/// The document, and the process's peak resident bytes.
fn run_and_weigh(command: &mut Command) -> (Value, u64) {
    let mut child = command.args(["--json", "--logprobs", "256", "-n", "40", "--ignore-eos", "--raw"]).spawn().unwrap();
    // The document is larger than a pipe holds, so the process is still there when its first byte arrives.
    let mut first = [0];
    std::io::Read::read_exact(child.stdout.as_mut().unwrap(), &mut first).unwrap();
    let status = std::fs::read_to_string(format!("/proc/{}/status", child.id())).unwrap();
    let peak =
        status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.trim_end_matches("kB").trim().parse::<u64>().ok());
    let mut output = child.wait_with_output().unwrap();
    output.stdout.insert(0, first[0]);
    (Outcome::new(output, " run").expect_code(0).document(), 1024 * peak.unwrap())
}

#[test]
fn prompts_of_one_and_of_20000_tokens_run_and_memory_grows_only_by_the_caches() {
    let sandbox = Sandbox::new();
    // A GPU would take larger passes for the long prompt, and so more work space.
    const SAME_PASSES: [&str; 2] = ["--prefill-rows", "256"];
    let [(short, short_resident), (long, long_resident)] = [1, 20_000].map(|length| {
        let file = sandbox.write("prompt.txt", counting(length));
        let (document, resident) = run_and_weigh(sandbox.run(TARGET, DFLASH).args(SAME_PASSES).arg("-f").arg(file));
        check_sums(&document);
        assert_eq!((integers(&document["prompt_tokens"]).len(), count(&document, "generated")), (length, 40));
        assert_eq!(document["memory"][0]["planned_bytes"], document["memory"][0]["peak_bytes"]);
        (document, resident)
    });
    // Keys and values in f16: the target's two layers of two heads of 256, and the draft's three of two heads of 128.
    let caches = 19_999 * 2 * 2 * (2 * 2 * 256 + 3 * 2 * 128);
    let growth = |key: &str| long["memory"][0][key].as_u64().unwrap() - short["memory"][0][key].as_u64().unwrap();
    let (grown, planned) = (growth("peak_bytes"), growth("caches_bytes"));
    assert!(grown.abs_diff(planned) < caches / 50, "the device grew by {grown}, and the plan's caches by {planned}");
    // On a card those include attention's partial sums, which grow until each multiprocessor has a segment.
    let slack = caches / if on_gpu() { 10 } else { 20 };
    assert!(grown.abs_diff(caches) < slack, "the device grew by {grown}, and the keys and values by {caches}");
    // The whole prompt's taps alone would take 61 MB.
    let (grown, allowed) = (long_resident.saturating_sub(short_resident), caches + (24 << 20));
    assert!(grown < allowed, "the process grew by {grown}, and the caches by {caches}");
}

#[test]
fn a_chat_answer_loses_sentencepieces_first_space_and_raw_text_keeps_it() {
    let sandbox = Sandbox::new();
    let template = sandbox.write("template.jinja", "{{ messages[0].content }}");
    let words = |seed| format!("Hi -n 2 --temperature 2 --seed {seed}");
    let lines: Vec<Line> = (0..200).map(|seed| words(seed).split(' ').map(str::to_owned).collect()).collect();
    let mut command = sandbox.run("tests/fixtures/llama.gguf", "none");
    let chat = run_batch(&sandbox, command.arg("--chat-template").arg(template), &lines);
    let raw = run_batch(&sandbox, sandbox.run("tests/fixtures/llama.gguf", "none").arg("--raw"), &lines);
    let mut spaced = 0;
    for (chat, raw) in chat.iter().zip(&raw) {
        assert_eq!(chat["tokens"], raw["tokens"]);
        let text = raw["text"].as_str().unwrap();
        assert_eq!(chat["text"], text.strip_prefix(' ').unwrap_or(text));
        spaced += usize::from(text.starts_with(' '));
    }
    assert!(spaced > 0);
}
