//! A model of the user's own: a checkpoint in a folder, an adapter, and a fine-tune that has no partner.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::json;

use crate::harness::{DFLASH, Finish, Outcome, Sandbox, TARGET};
use crate::hub_server::Hub;
use crate::imports::Checkpoint;
use crate::patch::Patch;

fn pull(sandbox: &Sandbox, name: impl AsRef<Path>) -> Outcome {
    sandbox.command().arg("pull").arg(name.as_ref()).finish()
}

fn path_of(pulled: Outcome) -> PathBuf {
    pulled.expect_code(0).stdout.trim_end().into()
}

#[test]
fn a_folder_is_imported_as_the_hub_is_and_again_when_it_changes() {
    let (mut checkpoint, sandbox) = (Checkpoint::new(), Sandbox::new());
    let folder = checkpoint.save(&sandbox, "my fine-tune");
    let answer = |model: &Path, draft: &Path| {
        let outcome = sandbox.run(model, draft).args(["ab ab", "-n", "6", "--logprobs", "3", "--json"]).finish();
        (outcome.stderr.contains("importing"), outcome.expect_code(0).document()["logprobs"].take())
    };
    let from_hub = path_of(checkpoint.publish().pull(&sandbox, "smollm2-135m").finish());
    let (_, expected) = answer(&from_hub, "none".as_ref());
    assert_eq!(answer(&folder, "none".as_ref()), (true, expected.clone()));
    assert_eq!(answer(&folder, &folder), (false, expected.clone()));

    let first = path_of(pull(&sandbox, &folder));
    checkpoint.config["rope_theta"] = json!(10);
    sandbox.write("my fine-tune/config.json", format!("\u{feff}{:#}\r\n", checkpoint.config));
    let (imported, changed) = answer(&folder, "none".as_ref());
    assert!(imported && changed != expected && !first.exists());
    let second = path_of(pull(&sandbox, &folder));
    sandbox.command().arg("rm").arg(&folder).finish().expect_code(0);
    assert!(!second.exists() && folder.join("model.safetensors").exists());
    pull(&sandbox, folder.join("model.safetensors")).expect_refusal(&["name its folder", "my fine-tune/"]);
}

#[test]
fn pull_makes_a_damaged_import_again() {
    let (checkpoint, sandbox) = (Checkpoint::new(), Sandbox::new());
    checkpoint.publish().pull(&sandbox, "smollm2-135m").finish().expect_code(0);
    let damages: [fn(&mut Vec<u8>); 4] = [
        |file| file[20_000..90_000].fill(0),
        |file| *file.last_mut().unwrap() ^= 1,
        |file| file.extend([0; 64]),
        |file| {
            let template = file.windows(8).position(|bytes| bytes == b"messages").unwrap();
            file[template] = b'M';
        },
    ];
    for name in ["smollm2-135m".into(), checkpoint.save(&sandbox, "folder")] {
        let path = path_of(pull(&sandbox, &name));
        let whole = fs::read(&path).unwrap();
        assert_eq!(pull(&sandbox, &name).expect_code(0).stderr, "");
        for damage in damages {
            let mut file = whole.clone();
            damage(&mut file);
            fs::write(&path, file).unwrap();
            pull(&sandbox, &name).expect_code(0).expect_says(&["does not match its checksum"]);
            assert!(fs::read(&path).unwrap() == whole);
        }
    }
}

#[test]
fn an_import_of_an_earlier_release_still_runs_and_is_checked_if_it_can_be() {
    let sandbox = Sandbox::new();
    let path = path_of(Checkpoint::new().publish().pull(&sandbox, "smollm2-135m").finish());
    let (whole, earlier) = (fs::read(&path).unwrap(), Patch::of(&path).remove("draftree.import.sha256").to_bytes());
    fs::write(&path, &earlier).unwrap();
    sandbox.run("smollm2-135m", "none").args(["ab", "-n", "2"]).finish().expect_code(0);
    pull(&sandbox, "smollm2-135m").expect_code(0).expect_says(&["made again"]);
    assert!(fs::read(&path).unwrap() == whole);

    fs::write(&path, &earlier).unwrap();
    fs::remove_dir_all(sandbox.path("hf")).unwrap();
    pull(&sandbox, "smollm2-135m").expect_code(0).expect_says(&["not checked"]);
    assert!(fs::read(&path).unwrap() == earlier);
}

#[test]
fn a_checkpoint_that_cannot_be_imported_is_refused_with_the_command_that_converts_it() {
    let refused = |change: fn(&mut Checkpoint), cause| {
        let (mut checkpoint, sandbox) = (Checkpoint::new(), Sandbox::new());
        change(&mut checkpoint);
        let command = format!("convert_hf_to_gguf.py '{}' --outtype", sandbox.path("a; b").display());
        let download = "hf download HuggingFaceTB/SmolLM2-135M-Instruct";
        checkpoint.publish().pull(&sandbox, "smollm2-135m").finish().expect_refusal(&[cause, download, "convert_hf"]);
        pull(&sandbox, checkpoint.save(&sandbox, "a; b")).expect_refusal(&[cause, &command]).stderr
    };
    assert!(!refused(|it| it.config["model_type"] = json!("qwen3_5_moe_text"), "qwen3_5").contains("may not run"));
    refused(|it| it.config["model_type"] = json!("gemma3"), "may not run");
    refused(|it| it.config["quantization_config"] = json!({"quant_method": "fp8"}), "quantised");
    refused(|it| it.config["rope_scaling"] = json!({"rope_type": "llama3"}), "rotary");
    refused(|it| it.tokenizer["normalizer"] = json!({"type": "NFC"}), "tokenizer");

    let sandbox = Sandbox::new();
    let folder = Checkpoint::new().save(&sandbox, "folder");
    fs::remove_file(folder.join("model.safetensors")).unwrap();
    assert!(!pull(&sandbox, &folder).expect_refusal(&["model.safetensors"]).stderr.contains("llama.cpp"));
    sandbox.write("folder/pytorch_model.bin", "");
    pull(&sandbox, &folder).expect_refusal(&["pickles", "convert_hf_to_gguf.py"]);
}

#[test]
fn an_adapter_is_refused_with_the_commands_that_merge_it() {
    let (sandbox, commands) = (Sandbox::new(), ["LoRA adapter", "convert_lora_to_gguf.py", "llama-export-lora -m"]);
    let beside_its_base = Checkpoint::new().save(&sandbox, "both");
    sandbox.write("both/adapter_config.json", "{}");
    // A merged model may be left with the adapter's configuration alone.
    pull(&sandbox, &beside_its_base).expect_code(0);
    for file in ["both/adapter_model.safetensors", "lora/adapter_config.json", "lora/adapter_model.safetensors"] {
        let folder = sandbox.write(file, "{}").parent().unwrap().to_owned();
        sandbox.run(folder, "none").arg("Hi").finish().expect_refusal(&commands);
    }
    let hub = Hub::start();
    hub.publish("owner/lora/adapter_config.json", "{}");
    hub.pull(&sandbox, "hf:owner/lora").finish().expect_refusal(&commands).expect_says(&["hf download owner/lora"]);

    let mut adapter = Patch::default();
    adapter.set("general.architecture", "qwen35").set("general.type", "adapter").set("adapter.type", "lora");
    let adapter = adapter.save(&sandbox, "lora.gguf");
    let merge = format!("--lora {} -o merged.gguf", adapter.display());
    sandbox.run(&adapter, "none").arg("Hi").finish().expect_refusal(&[&merge]);
    sandbox.run(TARGET, &adapter).arg("Hi").finish().expect_refusal(&[&merge]);
    sandbox.run(TARGET, "none").args(["--lora", "a.gguf", "Hi"]).finish().expect_refusal(&["llama-export-lora"]);
}

#[test]
fn a_model_with_no_partner_is_told_of_the_drafts_for_its_shape() {
    let (sandbox, draft) = (Sandbox::new(), std::path::absolute(DFLASH).unwrap());
    let entry = |name, layers| {
        let shape = format!("architecture = 'qwen35', width = 256, layers = {layers}, vocabulary = 4096");
        format!("[[draft]]\nname = '{name}'\nfits = [{{ {shape} }}]\nsources = [{draft:?}]\n")
    };
    sandbox.write("config/draftree/models.toml", [entry("one", 8), entry("deeper", 9), entry("two", 8)].concat());
    let said = |flags: &[&str]| {
        let mut command = sandbox.command();
        command.args(["run", "--dry-run", "--device", "cpu", "-m", TARGET]).args(flags).finish().expect_code(0).stderr
    };
    assert!(said(&[]).contains("its shape: one, two. Try that of its base model, as in --draft one"), "{}", said(&[]));
    for flags in [["-d", "one"], ["-d", "ngram"], ["-d", "none"], ["--budget", "0"]] {
        assert!(!said(&flags).contains("its shape"), "{flags:?}");
    }
}
