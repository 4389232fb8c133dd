//! Ollama's store, in both of its layouts, and what a Modelfile sets.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;

use serde_json::{Value, json};

use crate::harness::{Finish, Outcome, Sandbox, TARGET, device};
use crate::hub_server::sha256;
use crate::steps::Server;

const OLD_PLACE: &str = "manifests/registry.ollama.ai/library";
const NEW_PLACE: &str = "manifests-v2/ollama.com/library";

struct Store(Sandbox);

impl Store {
    fn new() -> Self {
        Self(Sandbox::new())
    }

    fn blob_path(&self, bytes: &[u8]) -> PathBuf {
        self.0.path(&format!("ollama/blobs/sha256-{}", sha256(bytes)))
    }

    /// Returns the digest.
    fn blob(&self, bytes: &[u8]) -> String {
        self.0.write(&format!("ollama/blobs/sha256-{}", sha256(bytes)), bytes);
        format!("sha256:{}", sha256(bytes))
    }

    fn manifest(&self, layers: &[(&str, &[u8])]) -> Value {
        let layer = |&(kind, bytes): &(&str, &[u8])| json!({"mediaType": format!("application/vnd.ollama.image.{kind}"), "digest": self.blob(bytes)});
        json!({"schemaVersion": 2, "layers": Vec::from_iter(layers.iter().map(layer))})
    }

    fn add(&self, place: &str, layers: &[(&str, &[u8])]) {
        self.0.write(&format!("ollama/{place}"), self.manifest(layers).to_string());
    }

    /// The tiny target as `mine`, with these further layers.
    fn add_mine(&self, layers: &[(&str, &str)]) {
        let weights = fs::read(TARGET).unwrap();
        let layers = layers.iter().map(|&(kind, text)| (kind, text.as_bytes()));
        self.add(
            &format!("{OLD_PLACE}/mine/latest"),
            &Vec::from_iter([("model", &weights[..])].into_iter().chain(layers)),
        );
    }

    fn link(&self, name: &str, document: &Value) {
        let (digest, path) =
            (self.blob(document.to_string().as_bytes()), self.0.path(&format!("ollama/{NEW_PLACE}/{name}")));
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        symlink(format!("../../../../blobs/{}", digest.replace(':', "-")), path).unwrap();
    }

    fn variant(&self, runner: &str, format: &str, layers: &[(&str, &[u8])]) -> Value {
        json!({"digest": self.blob(self.manifest(layers).to_string().as_bytes()), "runner": runner, "format": format})
    }

    fn draftree(&self, words: &str) -> Outcome {
        self.0.command().args(words.split(' ')).finish()
    }

    #[track_caller]
    fn weights(&self, name: &str) -> String {
        fs::read_to_string(self.draftree(&format!("pull {name}")).expect_code(0).stdout.trim_end()).unwrap()
    }

    #[track_caller]
    fn answer(&self, model: &str, flags: &[&str]) -> [Value; 2] {
        let mut document = self.0.run(model, "none").args(["-t", "1", "Count."]).args(flags).json();
        ["prompt_tokens", "text"].map(|field| document[field].take())
    }
}

#[test]
fn a_model_runs_by_its_name_and_is_never_removed() {
    let store = Store::new();
    store.add_mine(&[("template", "{{ .Prompt }}"), ("license", "None"), ("projector", "eyes")]);
    assert_eq!(store.answer("mine", &["-n", "4"]), store.answer(TARGET, &["-n", "4"]));
    for (place, name) in [
        ("manifests/registry.ollama.ai/someone/model/q8_0", "Someone/Model:Q8_0"),
        ("manifests/hf.co/owner/repo/Q4_K_M", "hf.co/owner/repo:Q4_K_M"),
    ] {
        store.add(place, &[("model", name.as_bytes())]);
        assert_eq!(store.weights(name), name);
    }
    store.draftree("pull mine:2b").expect_refusal(&["Ollama has not downloaded it", "Did you mean mine:latest"]);
    store.draftree("rm mine").expect_refusal(&["ollama rm"]);
    let weights = store.blob_path(&fs::read(TARGET).unwrap());
    store.0.command().arg("rm").arg(&weights).finish().expect_refusal(&["never removes"]);
    assert!(store.draftree("list").expect_code(0).stdout.contains("mine:latest"));

    fs::remove_file(weights).unwrap();
    store.draftree("pull mine").expect_refusal(&["Ollama's mine:latest", "cannot open"]);
    for (manifest, cause) in [("{", "damaged"), ("{\"layers\": null}", "no GGUF weights")] {
        store.0.write(&format!("ollama/{OLD_PLACE}/mine/latest"), manifest);
        store.draftree("pull mine").expect_refusal(&[cause]);
    }
}

#[test]
fn the_newer_layout_is_found_and_wins() {
    let store = Store::new();
    store.link("linked/1b", &store.manifest(&[("model", b"linked")]));
    // Where the file system has no links, Ollama keeps a copy.
    store.add("manifests-v2/ollama.com/someone/copied/latest", &[("model", b"copied")]);
    store.add("manifests-v2/hf.co/owner/repo/Q8_0", &[("model", b"hub")]);
    store.add(&format!("{OLD_PLACE}/both/latest"), &[("model", b"stale")]);
    store.link("both/latest", &store.manifest(&[("model", b"fresh")]));
    let [mlx, ggml, llamacpp] = [("mlx", "safetensors"), ("ggml", "gguf"), ("llamacpp", "gguf")]
        .map(|(runner, format)| store.variant(runner, format, &[("model", runner.as_bytes())]));
    let not_pulled = json!({"digest": format!("sha256:{}", "0".repeat(64)), "runner": "llamacpp", "format": "gguf"});
    store.link("listed/all", &json!({"manifests": [mlx, ggml, llamacpp]}));
    store.link("listed/some", &json!({"manifests": [not_pulled, mlx, ggml]}));
    store.link("listed/none", &json!({"manifests": [not_pulled, mlx]}));
    for (name, weights) in [
        ("linked:1b", "linked"),
        ("ollama.com/library/linked:1b", "linked"),
        ("registry.ollama.ai/library/linked:1b", "linked"),
        ("someone/copied", "copied"),
        ("hf.co/owner/repo:Q8_0", "hub"),
        ("both", "fresh"),
        ("listed:all", "llamacpp"),
        ("listed:some", "ggml"),
    ] {
        assert_eq!(store.weights(name), weights, "{name}");
    }
    store.draftree("pull listed:none").expect_refusal(&["no GGUF weights"]);
    assert_eq!(store.draftree("list").stdout.matches("both:latest").count(), 1);
}

#[test]
fn a_model_with_an_adapter_is_refused_with_the_command_that_merges_it() {
    let store = Store::new();
    store.add_mine(&[("adapter", "one")]);
    let [base, one, two] = [&fs::read(TARGET).unwrap()[..], b"one", b"two"].map(|it| store.blob_path(it));
    let command = format!("llama-export-lora -m {} --lora {}", base.display(), one.display());
    for words in ["run -m mine Hi", "chat -m mine", "serve -m mine --port 0", &format!("run -m {TARGET} -d mine Hi")] {
        store.draftree(words).expect_refusal(&["Ollama's mine:latest", "LoRA adapter", &format!("{command} -o")]);
    }
    store.add_mine(&[("adapter", "one"), ("system", "Be brief."), ("adapter", "two")]);
    store.draftree("pull mine").expect_refusal(&[&format!("{command},{} -o", two.display())]);
    let variant = store.variant("llamacpp", "gguf", &[("adapter", b"one"), ("model", b"base")]);
    store.link("listed/latest", &json!({"manifests": [variant]}));
    store.draftree("pull listed").expect_refusal(&["LoRA adapter"]);
    // Its weights still take up the disk.
    assert!(store.draftree("list").stdout.contains("mine:latest"));
}

#[test]
fn the_system_text_and_messages_of_a_modelfile_open_each_conversation() {
    let (store, short) = (Store::new(), ["-n", "4"]);
    store.add_mine(&[("system", "Be brief, café.")]);
    let expected = store.answer(TARGET, &["-n", "4", "--system", "Be brief, café."]);
    assert_ne!(expected[0], store.answer(TARGET, &short)[0]);
    assert_eq!(store.answer("mine", &short), expected);
    let mut chat = store.0.command();
    chat.args(["chat", "-m", "mine", "--device", "cpu", "-d", "none", "-n", "4", "-c", "256", "--json"]);
    assert_eq!(chat.finish_with_input(b"Count.\n").expect_code(0).document()["prompt_tokens"], expected[0]);
    for flags in [&["-n", "4", "--system", "Other."][..], &["-n", "4", "--raw"]] {
        assert_eq!(store.answer("mine", flags), store.answer(TARGET, flags), "{flags:?}");
    }

    let said = |role, content| json!({"role": role, "content": content});
    let example = [said("user", "One?"), said("assistant", "Two.")];
    store.add_mine(&[("system", "Be brief."), ("messages", &json!(example).to_string())]);
    let whole = json!([said("system", "Be brief."), example[0], example[1], said("user", "Count.")]);
    let whole = store.0.write("whole.json", whole.to_string());
    let expected = store.0.run(TARGET, "none").args(short).arg("--messages").arg(whole).json();
    assert_eq!(store.answer("mine", &short)[0], expected["prompt_tokens"]);
}

#[test]
fn the_parameters_of_a_modelfile_are_defaults_in_every_command() {
    let store = Store::new();
    let sampled = json!({"temperature": 0.9, "top_k": 20, "seed": 5, "num_predict": 12, "num_gpu": 3});
    let as_flags = "--temperature 0.9 --top-k 20 --seed 5 -n 12";
    for (parameters, given, same_as) in [
        (sampled.clone(), "", as_flags),
        (sampled.clone(), "--temperature 0 -n 5", "-n 5"),
        (
            json!({"repeat_penalty": 3, "repeat_last_n": -1, "num_predict": 12}),
            "",
            "--repeat-penalty 3 --repeat-last-n 99 -n 12",
        ),
        (json!({"stop": ["<|im_end|>", "("], "num_predict": -1, "seed": -1}), "", "--stop ("),
        (json!({"stop": ["("]}), "--stop zzz -n 12", "-n 12"),
        (json!({"num_ctx": 30}), "--ignore-eos", "--ignore-eos --ctx 30"),
        (json!({"num_ctx": 1 << 30}), "-n 2", "-n 2"),
    ] {
        store.add_mine(&[("params", &parameters.to_string())]);
        let [given, same_as] = [given, same_as].map(|flags| Vec::from_iter(flags.split_whitespace()));
        assert_eq!(store.answer("mine", &given), store.answer(TARGET, &same_as), "{parameters} {given:?}");
    }

    let mut parameters = sampled;
    parameters["num_ctx"] = json!(200);
    store.add_mine(&[("params", &parameters.to_string()), ("system", "Be brief.")]);
    let mut run = store.0.run(TARGET, "none");
    let expected = run.args(as_flags.split(' ')).args(["--system", "Be brief.", "Count."]).json();
    let mut chat = store.0.command();
    chat.args(["chat", "mine", "--device", &device(), "-d", "none", "--json"]);
    let turn = chat.finish_with_input(b"Count.\n").expect_code(0).document();
    assert_eq!([&turn["tokens"], &turn["settings"]["ctx"]], [&expected["tokens"], &json!(200)]);
    let server = Server::of(&store.0, "mine", "none", "--effort none");
    let ask =
        |text: &str| server.post("/v1/chat/completions", &json!({"messages": [{"role": "user", "content": text}]}));
    let answer: Value = serde_json::from_str(&ask("Count.").1).unwrap();
    assert_eq!(answer["choices"][0]["message"]["content"], expected["content"]);
    assert_eq!(ask(&"1, ".repeat(100)).0, 400);
}

#[test]
fn parameters_that_cannot_be_obeyed_are_refused() {
    let store = Store::new();
    for (parameters, cause) in [
        (r#"{"typical_p": 0.5}"#, "typical_p"),
        (r#"{"temperature": -1}"#, "temperature"),
        (r#"{"top_k": "many"}"#, "damaged"),
        ("{", "damaged"),
    ] {
        store.add_mine(&[("params", parameters)]);
        store.draftree("run -m mine Hi").expect_refusal(&["Ollama's mine:latest", cause]);
    }
}
