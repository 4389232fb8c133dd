//! Models by their quantisation, `models --cached`, `rm`, and a dry run with nothing cached.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use crate::harness::{DFLASH, Finish, Outcome, Sandbox, TARGET, on_gpu};
use crate::hub_server::{COMMIT, Hub, sha256};

const REPOSITORY: &str = "hf/hub/models--owner--repo";
const OLD_COMMIT: &str = "ffffffffffffffffffffffffffffffffffffffff";

/// Each file holds its own name.
fn hub_with(files: &[&str]) -> Hub {
    let hub = Hub::start();
    files.iter().for_each(|file| hub.publish(&format!("owner/repo/{file}"), *file));
    hub
}

fn draftree(sandbox: &Sandbox, words: &str) -> Outcome {
    sandbox.command().args(words.split(' ')).finish()
}

/// What each path that `pull` printed holds.
#[track_caller]
fn pulled(outcome: Outcome) -> Vec<String> {
    outcome.expect_code(0).stdout.lines().map(|path| fs::read_to_string(path).unwrap()).collect()
}

fn link(sandbox: &Sandbox, name: &str, target: impl AsRef<std::path::Path>) -> PathBuf {
    let path = sandbox.path(name);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    symlink(target, &path).unwrap();
    path
}

fn blob(sandbox: &Sandbox, content: &str) -> PathBuf {
    sandbox.path(&format!("{REPOSITORY}/blobs/{}", sha256(content.as_bytes())))
}

#[test]
fn a_tag_picks_the_file_of_that_quantisation() {
    let (sandbox, hub) = (
        Sandbox::new(),
        hub_with(&[
            "README.md",
            "m-Q4_K_M.gguf",
            "m-UD-Q4_K_M.gguf",
            "m-UD-Q2_K_XL.gguf",
            "m-Q6_K_L.gguf",
            "m-BF16.gguf",
            "m.q8_0.gguf",
            "mmproj-F16.gguf",
            "dflash-m-Q8_0.gguf",
            "mtp-m-Q8_0.gguf",
            "a-Q3_K_S.gguf",
            "b-Q3_K_S.gguf",
            "Q5_K_M/m-Q5_K_M-00001-of-00002.gguf",
            "Q5_K_M/m-Q5_K_M-00002-of-00002.gguf",
        ]),
    );
    // What is cached from the earlier lines must not sway the later ones.
    for (name, file) in [
        ("hf:owner/repo:UD-Q4_K_M", "m-UD-Q4_K_M.gguf"),
        ("hf:owner/repo:q4_k_m", "m-Q4_K_M.gguf"),
        ("hf.co/owner/repo", "m-Q4_K_M.gguf"),
        ("hf:owner/repo:Q2_K_XL", "m-UD-Q2_K_XL.gguf"),
        ("hf.co/owner/repo:Q8_0", "m.q8_0.gguf"),
        ("hf:owner/repo@main:Q5_K_M", "Q5_K_M/m-Q5_K_M-00001-of-00002.gguf"),
    ] {
        assert_eq!(pulled(hub.pull(&sandbox, name).finish()), [file], "{name}");
        assert_eq!(pulled(draftree(&sandbox, &format!("pull {name}"))), [file], "{name}, offline");
    }
    assert_eq!(hub.offsets("00002-of-00002.gguf"), [0]);
    let pair = hub.pull(&sandbox, "hf:owner/repo:Q8_0").args(["-d", "hf:owner/repo:Q8_0"]).finish();
    assert_eq!(pulled(pair), ["m.q8_0.gguf", "dflash-m-Q8_0.gguf"]);
    hub.state().requests.clear();
    pulled(hub.pull(&sandbox, "hf:owner/repo:Q4_K_M").finish());
    assert!(hub.state().requests.is_empty());

    for (tag, phrase) in
        [("Q6_K", "Q5_K_M, Q6_K_L, Q8_0"), ("F16", "has no F16"), ("Q3_K_S", "a-Q3_K_S.gguf or b-Q3_K_S.gguf")]
    {
        hub.pull(&sandbox, &format!("hf:owner/repo:{tag}")).finish().expect_refusal(&[phrase]);
    }
    hub.pull(&sandbox, "hf:owner/other:Q4_K_M").finish().expect_refusal(&["hf:owner/other:Q4_K_M", "HTTP 404"]);
    draftree(&sandbox, "pull hf:owner/repo:BF16").expect_refusal(&["not cached"]);
}

#[test]
fn a_dry_run_says_what_it_would_download_and_downloads_nothing() {
    let (sandbox, hub) = (Sandbox::new(), hub_with(&[]));
    let sizes = [("m-Q4_K_M.gguf", TARGET), ("dflash-m-Q8_0.gguf", DFLASH)].map(|(name, file)| {
        hub.publish(&format!("owner/repo/{name}"), fs::read(file).unwrap());
        json!({"source": format!("hf:owner/repo/{name}"), "bytes": fs::metadata(file).unwrap().len()})
    });
    let sources = "['hf:owner/gone/m.gguf', 'hf:owner/repo:Q4_K_M']";
    let catalog = format!("[[model]]\nname = 'mine'\ndraft = 'hf:owner/repo:Q8_0'\nsources = {sources}");
    sandbox.write("config/draftree/models.toml", catalog);
    let dry_run = |words: &str| {
        let mut command = hub.command(&sandbox);
        command.args(["run", "--dry-run", "--device", "cpu", "-m"]).args(words.split(' '));
        command
    };
    assert_eq!(dry_run("mine").json()["downloads"], json!(sizes));
    assert_eq!(dry_run("mine --budget 0").json()["downloads"], json!(sizes[..1]));
    let text = dry_run("mine -d ngram").finish().expect_code(0).stdout;
    assert!(text.contains("would download") && text.contains("m-Q4_K_M.gguf") && !text.contains("dflash"), "{text}");
    dry_run("hf:owner/repo/typo.gguf").finish().expect_refusal(&["HTTP 404"]);
    assert!(hub.offsets("").is_empty() && !sandbox.path("hf").exists());
    hub.pull(&sandbox, "mine").finish().expect_code(0);
    assert!(dry_run("mine").json()["memory"].is_array());
}

fn cached(sandbox: &Sandbox) -> Vec<(String, u64)> {
    let document = sandbox.command().args(["models", "--cached"]).json();
    let item = |item: &Value| (item["address"].as_str().unwrap().to_owned(), item["bytes"].as_u64().unwrap());
    // On a card, all tests share one cache of kernels.
    let is_own = |(address, _): &(String, u64)| !on_gpu() || Path::new(address) != sandbox.path("cache/kernels");
    document["cached"].as_array().unwrap().iter().map(item).filter(is_own).collect()
}

#[test]
fn rm_takes_all_of_a_model_and_nothing_else() {
    let parts = ["big/m-00001-of-00002.gguf", "big/m-00002-of-00002.gguf"];
    let (sandbox, hub) = (Sandbox::new(), hub_with(&[parts[0], parts[1], "d.gguf"]));
    let own = sandbox.write("config/draftree/own.gguf", "own");
    let catalog = format!(
        "[[model]]\nname = 'mine'\ndraft = 'hf:owner/repo/d.gguf'\nsources = ['hf:owner/repo/{}']\n\
         [[model]]\nname = 'local'\nsources = ['own.gguf']",
        parts[0]
    );
    sandbox.write("config/draftree/models.toml", catalog);
    hub.pull(&sandbox, "mine").finish().expect_code(0);
    let (model, draft) = ((format!("hf:owner/repo/{}", parts[0]), 50), ("hf:owner/repo/d.gguf".to_owned(), 6));
    assert_eq!(cached(&sandbox), [model.clone(), draft.clone()]);

    draftree(&sandbox, "rm local").expect_refusal(&["never removes your own files"]);
    for (name, phrase) in
        [(own.to_str().unwrap(), "never removes"), ("hf:owner/repo", "nothing of"), ("tests", "never removes")]
    {
        draftree(&sandbox, &format!("rm mine {name}")).expect_refusal(&[phrase]);
    }
    assert!(draftree(&sandbox, "rm mine --dry-run").expect_code(0).stdout.contains("would free 50 B"));
    assert_eq!(cached(&sandbox).len(), 2);
    let removed = draftree(&sandbox, "rm MINE").expect_code(0).expect_says(&["the draft hf:owner/repo/d.gguf is kept"]);
    assert!(removed.stdout.contains("freed 50 B"), "{}", removed.stdout);
    assert_eq!((cached(&sandbox), blob(&sandbox, parts[1]).exists()), (vec![draft], false));

    let unfinished = sandbox.write(&format!("{REPOSITORY}/blobs/{}.incomplete", sha256(b"x")), "half");
    let path = draftree(&sandbox, "pull hf:owner/repo/d.gguf").stdout;
    assert_eq!(sandbox.command().arg("rm").arg(unfinished).arg(path.trim_end()).json()["freed_bytes"], 10);
    assert!(!sandbox.path(REPOSITORY).exists() && own.exists() && cached(&sandbox).is_empty());
}

#[test]
fn rm_keeps_bytes_that_anything_else_uses() {
    let files = ["old.gguf", "twin.gguf", "foreign.gguf", "stored.gguf", "hard.gguf", "outside.gguf"];
    let (sandbox, hub) = (Sandbox::new(), hub_with(&files));
    files.iter().for_each(|file| drop(pulled(hub.pull(&sandbox, &format!("hf:owner/repo/{file}")).finish())));
    let (snapshot, relative) =
        (format!("{REPOSITORY}/snapshots/{COMMIT}"), |file: &str| format!("../../blobs/{}", sha256(file.as_bytes())));
    let others = [
        link(&sandbox, &format!("{REPOSITORY}/snapshots/{OLD_COMMIT}/old.gguf"), relative("old.gguf")),
        link(&sandbox, &format!("{snapshot}/copy.gguf"), relative("twin.gguf")),
        link(
            &sandbox,
            &format!("hf/hub/models--other--repo/snapshots/{COMMIT}/m.gguf"),
            blob(&sandbox, "foreign.gguf"),
        ),
        sandbox.write("hf/hub/blobs/ab/abcd", "stored.gguf"),
        sandbox.path("hard-link"),
        sandbox.write("documents/mine.gguf", "outside.gguf"),
    ];
    fs::remove_file(blob(&sandbox, "stored.gguf")).unwrap();
    symlink(&others[3], blob(&sandbox, "stored.gguf")).unwrap();
    fs::hard_link(blob(&sandbox, "hard.gguf"), &others[4]).unwrap();
    fs::remove_file(sandbox.path(&format!("{snapshot}/outside.gguf"))).unwrap();
    link(&sandbox, &format!("{snapshot}/outside.gguf"), &others[5]);

    for (file, other) in files.iter().zip(&others) {
        assert_eq!(sandbox.command().args(["rm", &format!("hf:owner/repo/{file}")]).json()["freed_bytes"], 0, "{file}");
        assert!(sandbox.path(&format!("{snapshot}/{file}")).symlink_metadata().is_err(), "{file}");
        assert_eq!(fs::read_to_string(other).unwrap(), *file);
    }
    // With its last link, a blob goes too.
    assert_eq!(
        sandbox.command().args(["rm", &format!("hf:owner/repo@{OLD_COMMIT}/old.gguf")]).json()["freed_bytes"],
        8
    );
}

#[test]
fn rm_takes_a_checkpoint_with_its_import() {
    let sandbox = Sandbox::new();
    sandbox.write(&format!("{REPOSITORY}/refs/main"), COMMIT);
    let [config, weights, notes] = ["config.json", "model.safetensors", "notes.txt"]
        .map(|file| sandbox.write(&format!("{REPOSITORY}/snapshots/{COMMIT}/{file}"), "12"));
    let [import, other] = ["main", "v2"]
        .map(|revision| sandbox.write(&format!("cache/imports/v1/owner--repo/{revision}/repo-Q8_0.gguf"), "123"));
    let addresses = [("hf:owner/repo", 4), ("hf:owner/repo", 3), ("hf:owner/repo@v2", 3)];
    assert_eq!(cached(&sandbox), addresses.map(|(address, bytes)| (address.to_owned(), bytes)));
    assert_eq!(sandbox.command().args(["rm", "hf:owner/repo"]).json()["freed_bytes"], 7);
    assert_eq!([config, weights, import, notes, other].map(|file| file.exists()), [false, false, false, true, true]);
}
