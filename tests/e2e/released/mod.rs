//! What the releases offered and stored must go on working. Their files are in `tests/fixtures/released`, unchanged.

#[rustfmt::skip]
mod program;

use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use crate::harness::{DFLASH, Finish, Sandbox, TARGET, read_json};

const FOLDER: &str = "tests/fixtures/released";
/// Each release, and the `-n` that its results were made with.
const RELEASES: [(&str, &str); 2] = [("0.1.0", "12"), ("0.2.0", "16")];

#[test]
fn its_program_compiles_and_runs() {
    program::main([TARGET, DFLASH].map(String::from).into_iter());
}

/// `new` may have more fields than `old`, at any depth.
#[track_caller]
fn assert_holds(new: &Value, old: &Value, path: &str) {
    match (new, old) {
        (Value::Object(new), Value::Object(old)) => {
            for (name, old) in old {
                assert_holds(
                    new.get(name).unwrap_or_else(|| panic!("{path}/{name} is gone")),
                    old,
                    &format!("{path}/{name}"),
                );
            }
        }
        (Value::Array(new), Value::Array(old)) if new.len() == old.len() => {
            new.iter()
                .zip(old)
                .enumerate()
                .for_each(|(at, (new, old))| assert_holds(new, old, &format!("{path}/{at}")));
        }
        (Value::Number(new), Value::Number(old)) => assert_eq!(new.as_f64(), old.as_f64(), "{path}"),
        _ => assert_eq!(new, old, "{path}"),
    }
}

#[test]
fn its_results_give_its_report() {
    for (release, _) in RELEASES {
        let report = Sandbox::new().command().args(["report", &format!("{FOLDER}/{release}/results.jsonl")]).json();
        assert_holds(&report, &read_json(&format!("{FOLDER}/{release}/report.json")), "");
    }
}

#[test]
fn its_set_gives_the_same_problems_and_its_rows_have_all_their_fields() {
    for (release, tokens) in RELEASES {
        let sandbox = Sandbox::new();
        let mut bench = sandbox.command();
        bench
            .args(["bench", &format!("{FOLDER}/{release}/set.jsonl"), "-m", TARGET, "-d", DFLASH, "--out"])
            .arg(sandbox.path("r.jsonl"));
        bench.args("--device cpu --threads 1 --budget 3 -n".split(' ')).arg(tokens).finish().expect_code(0);
        let [new, old] = [sandbox.path("r.jsonl"), format!("{FOLDER}/{release}/results.jsonl").into()].map(|path| {
            let text = fs::read_to_string(path).unwrap();
            text.lines().map(|line| serde_json::from_str(line).unwrap()).collect::<Vec<Value>>()
        });
        assert_eq!(new.len(), old.len());
        for (new, old) in new.iter().zip(&old) {
            for name in
                ["format", "set", "id", "mode", "index", "set_size", "problem_digest", "tokens", "text", "correct"]
            {
                assert_eq!(new[name], old[name], "{name}");
            }
            for part in ["", "/stats", "/stats/phases_ms", "/settings"] {
                for name in old.pointer(part).unwrap().as_object().unwrap().keys() {
                    assert!(new.pointer(&format!("{part}/{name}")).is_some(), "{part}/{name} is gone");
                }
            }
        }
    }
}

#[test]
fn its_tuning_is_read_and_is_never_called_damaged() {
    for (release, _) in RELEASES {
        let (sandbox, mut tuning) = (Sandbox::new(), read_json(&format!("{FOLDER}/{release}/tuning.json")));
        let run = || {
            let flags = ["--device", "cpu", "--threads", "1", "-n", "6", "--raw", "def mean("];
            let said = sandbox.run(TARGET, DFLASH).args(flags).finish().expect_code(0).stderr;
            assert!(!said.contains("damaged"), "{said}");
        };
        run();
        let path = fs::read_dir(sandbox.path("cache/tuning")).unwrap().next().unwrap().unwrap().path();
        // A file is named for its conditions, which hold the processor's name, so it gets those of this machine.
        tuning["conditions"] = read_json(path.to_str().unwrap())["conditions"].clone();
        assert_eq!(tuning["format"], json!(1));
        fs::write(&path, tuning.to_string()).unwrap();
        run();
        assert_eq!(read_json(path.to_str().unwrap()), tuning, "it was measured again");
    }
}

#[test]
fn its_models_toml_names_a_pair_that_runs() {
    let sandbox = Sandbox::new();
    sandbox.write("config/draftree/models.toml", fs::read(format!("{FOLDER}/0.1.0/models.toml")).unwrap());
    sandbox.write("config/tiny/target-q4_k_m.gguf", fs::read(TARGET).unwrap());
    sandbox.write("config/tiny/dflash-q8_0.gguf", fs::read(DFLASH).unwrap());
    let words = "run -m my-tiny --device cpu --threads 1 --budget 3 -n 4 Hello".split(' ');
    let settings = &sandbox.command().args(words).json()["settings"];
    assert_eq!([&settings["draft"], &settings["draft_kind"]], ["my-draft", "dflash"]);
}

#[test]
fn each_command_still_offers_each_of_its_flags() {
    let sandbox = Sandbox::new();
    for (command, flags) in read_json(&format!("{FOLDER}/flags.json")).as_object().unwrap() {
        let help = sandbox.command().args([command, "--help"]).finish().expect_code(0).stdout;
        // A flag's own line begins with its spellings, and descriptions are indented further.
        let lines = help.lines().filter(|line| line.starts_with("  -") || line.starts_with("      --"));
        let offered: Vec<Vec<&str>> =
            lines.map(|line| line.split([' ', ',']).filter(|word| !word.is_empty()).take(2).collect()).collect();
        for flag in flags.as_array().unwrap() {
            assert!(offered.iter().flatten().any(|spelling| flag == spelling), "{command} lacks {flag}");
        }
    }
}

#[test]
fn a_saved_conversation_gives_all_its_turns() {
    let (sandbox, saved) = (Sandbox::new(), format!("{FOLDER}/0.2.0/conversation.json"));
    let messages = read_json(&saved)["messages"].clone();
    let answer = |file: &Path| sandbox.run(TARGET, "none").args(["-n", "1", "--messages"]).arg(file).json();
    let plain = answer(&sandbox.write("messages.json", messages.to_string()));
    assert_eq!(answer(Path::new(&saved))["prompt_tokens"], plain["prompt_tokens"]);
}
