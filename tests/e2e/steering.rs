//! Penalties and schemas: each equals its definition, and no draft changes a bit under them.

use serde_json::{Value, json};

use crate::batch::{CODE, SAMPLED, count, counting, expect_plain, line, run_batch, with};
use crate::exact::shallow_target;
use crate::harness::{DFLASH, Finish, Sandbox, TARGET, integers, logprobs};
use crate::patch::Patch;

const PENALTIES: &str = "--presence-penalty 0.7 --frequency-penalty 0.4 --repeat-penalty 1.3 --repeat-last-n 12";

fn schema(sandbox: &Sandbox) -> String {
    let (id, tags) = (json!({"type": "integer", "minimum": 10, "maximum": 99}), json!({"enum": ["red", "green", "é"]}));
    let properties = json!({"identifier": id, "tags": {"type": "array", "items": tags, "minItems": 2, "maxItems": 3}});
    let schema = json!({"type": "object", "properties": properties, "required": ["identifier", "tags"], "additionalProperties": false});
    format!("--json-schema {}", sandbox.write("schema.json", schema.to_string()).display())
}

#[track_caller]
fn expect_valid(text: &str) {
    let value: Value = serde_json::from_str(text).unwrap_or_else(|error| panic!("{error}: {text}"));
    assert!(
        (10..=99).contains(&value["identifier"].as_u64().unwrap()) && value.as_object().unwrap().len() == 2,
        "{text}"
    );
    let tags = value["tags"].as_array().unwrap();
    assert!(
        (2..=3).contains(&tags.len()) && tags.iter().all(|tag| ["red", "green", "é"].contains(&tag.as_str().unwrap()))
    );
}

/// Log-probabilities are logits less a constant, so the additive penalties can be applied to them here.
#[test]
fn presence_and_frequency_penalties_equal_their_definitions() {
    let sandbox = Sandbox::new();
    for (presence, frequency) in [(1.5, 0.0), (0.0, 0.6), (-0.5, 1.1)] {
        let flags =
            format!("-n 48 --ignore-eos --logprobs 256 --presence-penalty {presence} --frequency-penalty {frequency}");
        let run = &run_batch(&sandbox, &mut sandbox.run(TARGET, DFLASH), &[line(&counting(40), &flags)])[0];
        let (tokens, listed) = (integers(&run["tokens"]), logprobs(&run["logprobs"]));
        for (at, listed) in listed.iter().enumerate() {
            let score = |&&(token, logprob): &&(u64, f64)| {
                let times = tokens[..at].iter().filter(|&&earlier| earlier == token).count() as f64;
                logprob - frequency * times - presence * times.min(1.0)
            };
            assert_eq!(listed.iter().max_by(|a, b| score(a).total_cmp(&score(b))).unwrap().0, tokens[at], "token {at}");
        }
        assert!(listed.iter().zip(&tokens).any(|(listed, &token)| listed[0].0 != token), "no pick was changed");
    }
}

/// This one needs the logits themselves, so each prefix is run by itself, and `--verbose` gives its highest.
#[test]
fn the_repeat_penalty_equals_its_definition() {
    let (sandbox, prompt) = (Sandbox::new(), counting(40));
    let flags = "--ignore-eos --logprobs 256 --repeat-penalty 1.6 --repeat-last-n 9 --presence-penalty 0.25";
    let lines = Vec::from_iter((0..12).map(|more| line(&counting(prompt.len() + more), &format!("-n 1 -v {flags}"))));
    let mut command = sandbox.run(TARGET, "none");
    let outcome = crate::batch::add_batch(&sandbox, &mut command, &lines).finish().expect_code(0);
    let highest = outcome.stderr.lines().filter_map(|line| line.strip_prefix("first logits: ")?.split_once(" to "));
    let mut changed = 0;
    for (run, (_, highest)) in outcome.stdout.lines().zip(highest) {
        let run: Value = serde_json::from_str(run).unwrap();
        let (text, listed) = (integers(&run["prompt_tokens"]), logprobs(&run["logprobs"]).remove(0));
        let score = |&&(token, logprob): &&(u64, f64)| {
            let logit = logprob - listed[0].1 + highest.parse::<f64>().unwrap();
            if text[text.len() - 9..].contains(&token) { (logit / 1.6).min(logit * 1.6) } else { logit }
        };
        let best = listed.iter().max_by(|a, b| score(a).total_cmp(&score(b))).unwrap().0;
        assert_eq!(run["tokens"][0], best);
        changed += usize::from(best != listed[0].0);
    }
    assert!(changed > 0, "no pick was changed");
}

#[test]
fn each_draft_and_budget_gives_plain_bits_under_penalties_and_a_schema() {
    let sandbox = Sandbox::new();
    let (schema, looping) = (schema(&sandbox), line(&counting(50), "-n 40"));
    let flags = [
        PENALTIES.to_owned(),
        format!("{PENALTIES} {SAMPLED}"),
        schema.clone(),
        format!("{schema} {PENALTIES} {SAMPLED}"),
    ];
    let lines =
        flags.map(|flags| with(&looping, &format!("{flags} -n {}", if flags.contains("json") { 90 } else { 32 })));
    for draft in [DFLASH.into(), "mtp".into(), "ngram".into(), shallow_target(&sandbox)] {
        let command = || {
            let mut command = sandbox.run(TARGET, &draft);
            command.args(["--budget", "40"]);
            command
        };
        let runs = expect_plain(&sandbox, command, &lines, &["--budget 40", "--budget 3 --chain", "--budget auto"]);
        for ways in &runs[2..] {
            expect_valid(ways[0]["text"].as_str().unwrap());
            assert!(count(&ways[0], "accepted") > 8, "forced tokens are free guesses: {}", ways[0]["stats"]);
        }
    }
}

/// The target's output matrix is changed so that it says `</think>` where it would have said a comma.
#[test]
fn the_schema_starts_inside_the_step_that_ends_the_reasoning() {
    let sandbox = Sandbox::new();
    let mut model = Patch::of(TARGET);
    let spellings = model.strings("tokenizer.ggml.tokens");
    let [comma, closing] = [",", "</think>"].map(|word| spellings.iter().position(|own| own == word).unwrap());
    model
        .edit("output.weight", |matrix| matrix.copy_row(comma, closing))
        .edit("output.weight", |matrix| matrix.copy_row(4090, comma));
    let model = model.save(&sandbox, "thinker.gguf");
    let lines = [line(&format!("<think>{}", counting(38)), &format!("-n 90 {}", schema(&sandbox)))];
    let command = || {
        let mut command = sandbox.run(&model, DFLASH);
        command.args(["--budget", "40"]);
        command
    };
    let run = &expect_plain(&sandbox, command, &lines, &["--script 20/20x2"])[0][0];
    expect_valid(run["text"].as_str().unwrap().split_once("</think>").unwrap().1);
    let texts = run["token_texts"].as_array().unwrap();
    let [closed, opened] =
        ["</think>", "{"].map(|word| texts.iter().position(|text| text.as_str().unwrap().contains(word)).unwrap());
    assert!(0 < closed && opened <= integers(&run["stats"]["step_tokens"])[0] as usize, "{texts:?}");
}

#[test]
fn a_schema_that_cannot_be_enforced_is_refused_by_its_keyword() {
    let sandbox = Sandbox::new();
    for (schema, phrase) in [
        (r#"{"type": "array", "uniqueItems": true}"#, "uniqueItems"),
        (r#"{"properties": {"a": {"not": {"type": "null"}}}}"#, "not"),
        (r#"{"type": "object""#, "JSON"),
    ] {
        let path = sandbox.write("bad.json", schema);
        sandbox.run(TARGET, "none").args([CODE, "--json-schema"]).arg(path).finish().expect_refusal(&[phrase]);
    }
}

#[test]
fn numbers_in_a_schema_keep_their_values() {
    let sandbox = Sandbox::new();
    let path = sandbox.write("narrow.json", r#"{"type": "number", "minimum": 1.25e2, "exclusiveMaximum": 125.5}"#);
    let run = sandbox.run(TARGET, DFLASH).args([CODE, "--raw", "-n", "12", "--json-schema"]).arg(path).json();
    let number: f64 = run["text"].as_str().unwrap().trim().trim_end_matches('.').parse().unwrap();
    assert!((125.0..125.5).contains(&number), "{number}");
}
