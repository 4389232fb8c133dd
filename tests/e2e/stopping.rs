//! However a run ends, it ends at the right token, with its text and true figures.

use std::io::{BufRead, BufReader, Read};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use serde_json::Value;

use crate::batch::{CODE, FIBONACCI, Line, add_batch, check_sums, count, counting, expect_plain, line, run_batch};
use crate::harness::{DFLASH, Finish, Outcome, Sandbox, TARGET, integers, read_json};
use crate::patch::Patch;

/// With these, the end falls at each place in an accepted run.
const RUNS: [&str; 7] =
    ["", "--script 1/1", "--script 2/2", "--script 3/5x2", "--script 5/5", "--script 6/6", "--script 45/45"];

fn roomy(sandbox: &Sandbox) -> Command {
    let mut command = sandbox.run(TARGET, DFLASH);
    command.args(["--budget", "45", "--ctx", "128", "-n", "48"]);
    command
}

fn stopped_by(stops: &[&str], flags: &str) -> Line {
    line(FIBONACCI, flags).into_iter().chain(stops.iter().map(|stop| format!("--stop={stop}"))).collect()
}

#[test]
fn the_earliest_cause_ends_the_run_wherever_it_falls_in_a_step() {
    let reference = read_json("tests/fixtures/expected.json")[0].clone();
    let (tokens, text) = (integers(&reference["tokens"]), reference["text"].as_str().unwrap());
    // The text begins "  # noqa: F841\n        return", as " ", " #", " no", "q", "a", ":", " F", "8", "4", "1", "\n".
    let mut cases = vec![
        (line(FIBONACCI, ""), "eos", 41, text),
        (line(FIBONACCI, "-n 41"), "eos", 41, text),
        (line(FIBONACCI, "-n 40"), "length", 40, text),
        (stopped_by(&["oqa: F84"], ""), "stop", 9, "  # n"),
        (stopped_by(&["oqa: F84"], "-n 9"), "stop", 9, "  # n"),
        (stopped_by(&["oqa: F84"], "-n 8"), "length", 8, "  # noqa: F8"),
        (stopped_by(&["return", "41", "a: F842"], ""), "stop", 10, "  # noqa: F8"),
        (stopped_by(&["F", ": F"], ""), "stop", 7, "  # noqa"),
        (stopped_by(&[" "], ""), "stop", 1, ""),
        (stopped_by(&["else:\n        r"], ""), "stop", 29, &text[..text.find("else").unwrap()]),
        (stopped_by(&["1\nnever"], ""), "eos", 41, text),
    ];
    let ends = [1, 3, 6, 7, 8, 9, 11, 12];
    cases.extend((1..).zip(ends).map(|(n, end)| (line(FIBONACCI, &format!("-n {n}")), "length", n, &text[..end])));

    let sandbox = Sandbox::new();
    let lines: Vec<Line> = cases.iter().map(|case| case.0.clone()).collect();
    for (documents, (line, reason, length, text)) in
        expect_plain(&sandbox, || roomy(&sandbox), &lines, &RUNS).iter().zip(cases)
    {
        let document = &documents[0];
        assert_eq!((&document["finish_reason"], &document["text"]), (&reason.into(), &text.into()), "{line:?}");
        assert_eq!(integers(&document["tokens"]), tokens[..length], "{line:?}");
    }
}

#[test]
fn ignored_stop_tokens_are_kept() {
    let sandbox = Sandbox::new();
    let document = &expect_plain(&sandbox, || roomy(&sandbox), &[line(FIBONACCI, "--ignore-eos")], &RUNS)[0][0];
    assert_eq!((&document["finish_reason"], &document["tokens"][40]), (&"length".into(), &4064.into()));
    assert_eq!(count(document, "generated"), 48);
}

#[test]
fn streamed_text_equals_the_documents_even_inside_a_character_or_a_stop_string() {
    let sandbox = Sandbox::new();
    // The answer is " grße(wert)\n", and its third and fourth tokens are the two bytes of the "ß".
    let prompt = "def größe(wert):\n    # naïve 长度 🙂\n    return";
    let cases = [
        (line(prompt, "--script 1/1"), " grße(wert)\n"),
        (line(prompt, "-n 3"), " gr\u{fffd}"),
        (line(prompt, "--script 1/1 --stop ße("), " gr"),
        (stopped_by(&["oqa: F84"], "--script 2/2"), "  # n"),
    ];
    let lines: Vec<Line> = cases.iter().map(|case| case.0.clone()).collect();
    for (document, (line, text)) in run_batch(&sandbox, &mut roomy(&sandbox), &lines).iter().zip(cases) {
        assert_eq!(document["text"], text);
        assert_eq!(roomy(&sandbox).args(line).finish().expect_code(0).stdout, text);
    }
}

#[test]
fn a_stop_token_in_the_first_step_or_before_it_gives_true_figures() {
    let sandbox = Sandbox::new();
    let answered = format!("{FIBONACCI}{}", read_json("tests/fixtures/expected.json")[0]["text"].as_str().unwrap());
    let outcome = roomy(&sandbox).args(line(&answered, "--json")).finish().expect_code(0);
    let at_once = outcome.expect_says(&["no speed to report", "no step", "the draft was not used"]).document();
    check_sums(&at_once);
    assert_eq!((integers(&at_once["tokens"]), &at_once["text"]), (vec![4064], &"".into()));

    let in_first = roomy(&sandbox).args(line(FIBONACCI, "--script 45/45")).json();
    check_sums(&in_first);
    assert_eq!(["steps", "accepted", "drafted"].map(|name| count(&in_first, name)), [1, 40, 45]);
}

#[test]
fn the_targets_own_token_is_not_counted_as_accepted() {
    let sandbox = Sandbox::new();
    let outcome = roomy(&sandbox).args(line(CODE, "-n 31 --script 2/4 --json")).finish().expect_code(0);
    let document = outcome.expect_says(&["3.00 tokens per step", "20 of 40", "(50%)"]).document();
    assert_eq!(["steps", "accepted", "drafted"].map(|name| count(&document, name)), [10, 20, 40]);
}

#[test]
fn the_context_ends_a_run_or_refuses_a_prompt() {
    let sandbox = Sandbox::new();
    let command = || {
        let mut command = sandbox.run(TARGET, DFLASH);
        command.args(["--ctx", "64", "--budget", "31"]);
        command
    };
    let lines = [line(&counting(60), ""), line(&counting(63), ""), line(&counting(60), "-n 4")];
    let documents = expect_plain(&sandbox, command, &lines, &["", "--script 1/20", "--script 9/9x2"]);
    for (documents, ending) in documents.iter().zip([("context", 4), ("context", 1), ("length", 4)]) {
        assert_eq!((documents[0]["finish_reason"].as_str().unwrap(), count(&documents[0], "generated")), ending);
    }
    for length in [64, 65] {
        let both = [&format!("has {length} tokens"), "context of 64"];
        command().args(line(&counting(length), "")).finish().expect_refusal(&both);
    }
    let short = Patch::of(TARGET).set("qwen35.context_length", 64_u32).save(&sandbox, "short.gguf");
    let document = sandbox.run(&short, DFLASH).args(&lines[0]).json();
    assert_eq!((&document["finish_reason"], &document["settings"]["ctx"]), (&"context".into(), &64.into()));
}

#[test]
fn a_device_error_keeps_the_text_and_the_steps_before_it() {
    let sandbox = Sandbox::new();
    let arguments = line(FIBONACCI, "--script 2/2 --fail-at-step 3");
    let document = roomy(&sandbox).args(&arguments).arg("--json").finish().expect_code(1).document();
    check_sums(&document);
    assert_eq!((&document["finish_reason"], &document["text"]), (&"error".into(), &"  # noqa: F".into()));
    assert!(document["error"].as_str().unwrap().contains("step 3"));
    assert_eq!(integers(&document["stats"]["step_tokens"]), [3, 3]);
    let outcome = roomy(&sandbox).args(&arguments).finish().expect_code(1);
    assert_eq!(outcome.expect_says(&["7 tokens at", "error: the device failed"]).stdout, "  # noqa: F");
}

#[test]
fn logits_that_are_not_finite_are_an_error_in_a_target_and_no_proposal_in_a_draft() {
    let sandbox = Sandbox::new();
    let spoil = |file, norm| {
        let nan = |tensor: &mut crate::patch::Tensor| tensor.bytes[..4].copy_from_slice(&f32::NAN.to_le_bytes());
        Patch::of(file).edit(norm, nan).save(&sandbox, "nan.gguf")
    };
    for (norm, flags) in [("output_norm.weight", ""), ("blk.2.attn_norm.weight", "--temperature 1 --top-p 0.9")] {
        let outcome = sandbox.run(spoil(TARGET, norm), DFLASH).args(line(FIBONACCI, flags)).arg("--json").finish();
        let document = outcome.expect_code(1).expect_says(&["logits are not finite"]).document();
        check_sums(&document);
        assert_eq!((&document["finish_reason"], &document["text"]), (&"error".into(), &"".into()));
    }
    let flags = line(FIBONACCI, "--json --lookup off");
    let outcome = sandbox.run(TARGET, spoil(DFLASH, "blk.1.ffn_norm.weight")).args(flags).finish();
    let document = outcome.expect_code(0).expect_says(&["the draft proposed nothing"]).document();
    assert_eq!(["generated", "drafted"].map(|name| count(&document, name)), [41, 0]);
}

/// A broken embedding poisons each row that holds its token, and only a row on the accepted path may end the run.
#[test]
fn only_a_walked_row_can_raise_the_error() {
    let sandbox = Sandbox::new();
    let answer = integers(&read_json("tests/fixtures/expected.json")[0]["tokens"]);
    let prompt = integers(&read_json("tests/fixtures/expected.json")[0]["prompt_tokens"]);
    let break_the_rest = |tensor: &mut crate::patch::Tensor| {
        let row_bytes = tensor.row_bytes();
        for (token, row) in (0..).zip(tensor.bytes.chunks_mut(row_bytes)) {
            if !prompt.contains(&token) && !answer[..8].contains(&token) {
                // A Q4_K block opens with its scale, and these are the bits of an f16 NaN.
                row[..2].fill(0xff);
            }
        }
    };
    let model = Patch::of(TARGET).edit("token_embd.weight", break_the_rest).save(&sandbox, "holes.gguf");
    let run = |flags| {
        let outcome = sandbox.run(&model, "none").args(line(FIBONACCI, flags)).arg("--json").finish().expect_code(1);
        outcome.expect_says(&["not finite at new token 10"]).document()
    };
    let (plain, scripted) = (run("--logprobs 2"), run("--logprobs 2 --budget 31 --script 2/3x3+"));
    crate::batch::assert_same(&scripted, &plain, "a tree with poisoned branches");
    check_sums(&scripted);
    assert_eq!(integers(&plain["tokens"]), answer[..9]);
}

const ENDLESS: &str = "--ignore-eos -n 30000";

fn start(command: &mut Command) -> Child {
    let hear_hangups = || {
        // SAFETY: restoring a default action has no preconditions.
        unsafe { libc::signal(libc::SIGHUP, libc::SIG_DFL) };
        Ok(())
    };
    // SAFETY: `signal` is one of the calls allowed between fork and exec.
    unsafe { command.pre_exec(hear_hangups) }.spawn().unwrap()
}

fn end_with(signal: i32, child: Child) -> Outcome {
    // SAFETY: the child has not been waited for, so the id is still its own.
    unsafe { libc::kill(child.id() as i32, signal) };
    Outcome::new(child.wait_with_output().unwrap(), " run, with a signal").expect_code(128 + signal)
}

#[test]
fn signals_end_a_run_with_its_text_and_statistics() {
    let sandbox = Sandbox::new();
    for signal in [libc::SIGINT, libc::SIGTERM, libc::SIGHUP] {
        let mut child = start(sandbox.run(TARGET, DFLASH).args(line(CODE, ENDLESS)));
        child.stdout.as_mut().unwrap().read_exact(&mut [0; 20]).unwrap();
        end_with(signal, child).expect_says(&["tokens/s", "tokens per step", "stopped: interrupted"]);
    }
}

#[test]
fn an_interrupted_prompt_or_answer_still_prints_its_document() {
    let sandbox = Sandbox::new();
    for second in [line(CODE, ENDLESS), line(&counting(30_000), "-n 2000 --ignore-eos")] {
        // The first line's document shows that the models have loaded.
        let mut child = start(add_batch(&sandbox, &mut sandbox.run(TARGET, DFLASH), &[line(CODE, "-n 1"), second]));
        BufReader::with_capacity(1, child.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
        std::thread::sleep(Duration::from_millis(100));
        let document: Value = end_with(libc::SIGINT, child).document();
        check_sums(&document);
        assert_eq!(document["finish_reason"], "interrupted");
    }
}

#[test]
fn a_signal_ends_the_wait_for_a_prompt() {
    let sandbox = Sandbox::new();
    let mut child = start(sandbox.run(TARGET, DFLASH).args(["--json", "--show-steps"]).stdin(Stdio::piped()));
    let _held_open = child.stdin.take();
    // The notice about --show-steps shows that the handlers are in place.
    child.stderr.as_mut().unwrap().read_exact(&mut [0; 5]).unwrap();
    assert_eq!(end_with(libc::SIGTERM, child).document()["error"], "interrupted");
}

#[test]
fn a_closed_pipe_ends_the_run_quietly_and_a_full_disk_does_not() {
    let sandbox = Sandbox::new();
    let mut child = start(sandbox.run(TARGET, DFLASH).args(line(CODE, ENDLESS)));
    child.stdout.take().unwrap().read_exact(&mut [0; 20]).unwrap();
    let outcome = Outcome::new(child.wait_with_output().unwrap(), " run | head").expect_code(0);
    assert!(!outcome.expect_says(&["tokens/s", "tokens per step", "(interrupted)"]).stderr.contains("error"));

    let full = std::fs::File::create("/dev/full").unwrap();
    let outcome = sandbox.run(TARGET, DFLASH).args(line(CODE, ENDLESS)).stdout(full).finish();
    outcome.expect_code(1).expect_says(&["cannot write to standard output"]);
}

#[test]
fn a_stop_string_may_spell_a_control_token() {
    let sandbox = Sandbox::new();
    let lines = [stopped_by(&["<|endoftext|>"], "--ignore-eos")];
    let document = &expect_plain(&sandbox, || roomy(&sandbox), &lines, &RUNS)[0][0];
    assert_eq!((&document["finish_reason"], count(document, "generated")), (&"stop".into(), 41));
    assert_eq!(document["text"], read_json("tests/fixtures/expected.json")[0]["text"]);
}
