//! `draftree models`, and the user's own `models.toml`.

use std::fs;

use serde_json::json;

use crate::harness::{DFLASH, Finish, Sandbox, TARGET};

const USER_FILE: &str = "config/draftree/models.toml";
const OWN_PAIR: &str = "
[[model]]
name = 'mine'
note = 'café'
draft = 'my-draft'
sources = ['files/target.gguf']

[[draft]]
name = 'my-draft'
sources = [{ file = 'files/draft.gguf' }]
";

/// The words of a model's line in the table.
fn listed(sandbox: &Sandbox, name: &str) -> Vec<String> {
    let table = sandbox.command().arg("models").finish().expect_code(0).stdout;
    let mut rows = table.lines().map(|line| line.split_whitespace().map(str::to_owned).collect::<Vec<_>>());
    rows.find(|words| words[0] == name).unwrap_or_else(|| panic!("{name} is not in\n{table}"))
}

#[test]
fn the_built_in_pairs_are_listed_with_their_sizes() {
    let sandbox = Sandbox::new();
    assert_eq!(listed(&sandbox, "smollm2-1.7b")[1..6], ["smollm2-135m", "1.20", "GB", "1.32", "GB"]);
    let document = sandbox.command().arg("models").json();
    let (first, last) = (&document["models"][0], document["models"].as_array().unwrap().last().unwrap());
    let facts = ["name", "draft", "download_bytes", "cached", "draft_only"].map(|field| &first[field]);
    assert_eq!(json!(facts), json!(["smollm2-1.7b", "smollm2-135m", 1_055_609_536 + 269_060_552, false, false]));
    assert!(first["fits"].as_array().unwrap().contains(&json!("cpu")) && last["draft_only"] == true);
    assert_eq!(sandbox.command().arg("list").json(), sandbox.command().args(["models", "--cached"]).json());
    sandbox.command().args(["pull", "smollm2"]).finish().expect_refusal(&["smollm2 is neither", "smollm2-360m"]);
    sandbox.command().args(["pull", "https://hub.test/a.gguf"]).finish().expect_refusal(&["hf:owner/repo/file.gguf"]);
    sandbox.command().args(["pull", "smollm2-1.7b", "-d", "typo.gguf"]).finish().expect_refusal(&["typo.gguf"]);
}

#[test]
fn each_size_of_card_has_a_pair_that_fits_it() {
    let (sandbox, cards) = (Sandbox::new(), [8.0, 12.0, 16.0, 24.0, 32.0, 40.0]);
    let table = sandbox.command().arg("models").finish().expect_code(0).stdout;
    for card in cards {
        let rows: Vec<_> = table.lines().filter(|line| line.contains(&format!("for {card} GB cards"))).collect();
        assert!(rows.iter().any(|row| !row.contains("is a draft")), "no pair for {card} GB");
        for row in rows {
            let gigabytes: f64 = row.split_whitespace().find_map(|word| word.parse().ok()).unwrap();
            // Cards are sold by the GiB.
            assert!(gigabytes + 1.5 <= card * 1.0737, "{row}");
        }
    }
}

#[test]
fn the_users_file_adds_pairs_however_it_was_saved() {
    let sandbox = Sandbox::new();
    let target = sandbox.write("config/draftree/files/target.gguf", fs::read(TARGET).unwrap());
    let draft = sandbox.write("config/draftree/files/draft.gguf", fs::read(DFLASH).unwrap());
    let from_windows = format!("\u{feff}{}", OWN_PAIR.replace('\n', "\r\n"));
    let wide = from_windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for saved in [OWN_PAIR.into(), from_windows.into_bytes(), wide] {
        sandbox.write(USER_FILE, saved);
        let paths = sandbox.command().args(["pull", "Mine"]).finish().expect_code(0).stdout;
        assert_eq!(paths, format!("{}\n{}\n", target.display(), draft.display()));
        let words = listed(&sandbox, "mine");
        assert_eq!([&words[1], &words[4], &words[words.len() - 1]], ["my-draft", "cached", "café"]);
    }
}

#[test]
fn the_users_entry_replaces_ours_and_its_text_stays_text() {
    let sandbox = Sandbox::new();
    let huge = "{ file = 'hf:a/b/c.gguf', bytes = 9_000_000_000_000_000 }";
    sandbox.write(USER_FILE, format!("[[model]]\nname = 'smollm2-1.7b'\nnote = \"\\u001b[2J\"\nsources = [{huge}]"));
    assert_eq!(
        listed(&sandbox, "smollm2-1.7b")[1..],
        ["-", "9000000.00", "GB", "9000000.00", "GB", "no", "\\u{1b}[2J"]
    );
}

#[test]
fn a_mistake_in_the_users_file_is_named_and_does_not_stop_a_path() {
    let sandbox = Sandbox::new();
    for (text, phrase) in [
        (OWN_PAIR.replace("note", "nose"), "line 4"),
        (OWN_PAIR.replace("draft = 'my-draft'", "draft = 'other'"), "no entry has that name"),
        (OWN_PAIR.replace("name = 'my-draft'", "name = 'MINE'"), "listed twice"),
        (OWN_PAIR.replace("'mine'", "'my/model'"), "only letters"),
        (OWN_PAIR.replace("'mine'", "'ngram'"), "meaning of its own"),
        (OWN_PAIR.replace("['files/target.gguf']", "[]"), "no sources"),
        (OWN_PAIR.replace("files/target.gguf", "hf:target.gguf"), "hf:owner/repo/file.gguf"),
        (OWN_PAIR.replace("file =", "path ="), "unknown field `path`"),
        ("version = 2\n[[pair]]".to_owned(), "version is 2"),
        ("#".repeat(2 << 20), "1 MiB"),
    ] {
        sandbox.write(USER_FILE, text);
        sandbox.command().arg("models").finish().expect_refusal(&[USER_FILE, phrase]);
        sandbox.command().args(["pull", TARGET]).finish().expect_code(0);
    }
}
