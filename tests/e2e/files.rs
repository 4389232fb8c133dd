//! Model files that are cut, foreign, absurd or split. Each refusal names the file and the cause.

use std::ffi::CString;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::{fs, io};

use crate::harness::{DFLASH, Finish, Outcome, Sandbox, TARGET};
use crate::patch::{Encode, Patch, Tensor};

const SMALL: &str = "tests/fixtures/qwen2.gguf";

/// Files are read before any device is, so these runs spare a GPU the cost of starting.
fn load(sandbox: &Sandbox, model: impl AsRef<Path>, draft: impl AsRef<Path>) -> Command {
    let mut command = sandbox.command();
    command
        .args(["run", "--device", "cpu", "-n", "4", "import", "-m"])
        .arg(model.as_ref())
        .arg("-d")
        .arg(draft.as_ref());
    command
}

#[track_caller]
fn expect_refused(command: &mut Command, file: &Path, causes: &[&str]) -> Outcome {
    let outcome = command.finish().expect_refusal(causes).expect_says(&[file.file_name().unwrap().to_str().unwrap()]);
    assert_eq!(outcome.stdout, "");
    outcome
}

#[test]
fn a_foreign_file_is_told_for_what_it_is() {
    let sandbox = Sandbox::new();
    let files: [(&[u8], &str); 10] = [
        (b"", "empty"),
        (b"\n<!DOCTYPE html>\n<html><title>404</title></html>", "HTML"),
        (b"\xEF\xBB\xBF<html lang=en>", "HTML"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 16806250496\n", "Git LFS pointer"),
        (b"{\"error\":\"Invalid credentials\"}", "JSON"),
        (b"\x3c\x01\0\0\0\0\0\0{\"__metadata__\":{}}", "safetensors"),
        (b"Entry not found", "not a GGUF file"),
        (&[0; 4096], "not a GGUF file"),
        (b"GGUF\0\0\0\x03", "big-endian"),
        (b"GGUF\x01\0\0\0", "version 1"),
    ];
    for (bytes, cause) in files {
        let path = sandbox.write("foreign.gguf", bytes);
        expect_refused(&mut load(&sandbox, &path, "none"), &path, &[cause]);
        expect_refused(&mut load(&sandbox, TARGET, &path), &path, &[cause]);
    }
}

#[test]
fn a_folder_or_a_pipe_is_refused_without_waiting() {
    let sandbox = Sandbox::new();
    let (folder, pipe) = (sandbox.path("one.gguf"), sandbox.path("two.gguf"));
    fs::create_dir(&folder).unwrap();
    let name = CString::new(pipe.as_os_str().as_bytes()).unwrap();
    // SAFETY: the name is a valid C string.
    assert_eq!(unsafe { libc::mkfifo(name.as_ptr(), 0o600) }, 0);
    expect_refused(&mut load(&sandbox, &folder, "none"), &folder, &["folder"]);
    expect_refused(&mut load(&sandbox, &pipe, "none"), &pipe, &["pipe"]);
}

#[test]
fn a_file_cut_anywhere_is_refused() {
    let (sandbox, whole) = (Sandbox::new(), fs::read(TARGET).unwrap());
    let last_tensor = Patch::of(TARGET).tensors.pop().unwrap().name;
    let cuts = [
        (2, "four bytes"),
        (20, "header"),
        (10_000, "tokenizer.ggml.tokens"),
        (whole.len() / 2, "tensor \"blk."),
        (whole.len() - 1, &last_tensor),
    ];
    for (length, place) in cuts {
        let path = sandbox.write("cut.gguf", &whole[..length]);
        expect_refused(&mut load(&sandbox, &path, "none"), &path, &["cut short", place]);
    }
}

#[test]
fn a_tensor_that_we_cannot_read_is_named() {
    const NAME: &str = "blk.1.ffn_up.weight";
    let sandbox = Sandbox::new();
    let expect = |patch: &mut Patch, cause| {
        let path = patch.save(&sandbox, "odd.gguf");
        expect_refused(&mut load(&sandbox, &path, "none"), &path, &[NAME, cause]);
    };
    for (kind, cause) in [(34, "TQ1_0"), (40, "NVFP4"), (999, "999"), (12, "not whole Q4_K blocks")] {
        expect(Patch::of(SMALL).edit(NAME, |tensor| tensor.kind = kind), cause);
    }
    expect(Patch::of(SMALL).add(Tensor::f32(NAME, &[1], &[0.0])), "repeated");
    expect(Patch::of(SMALL).edit(NAME, |tensor| tensor.shape[1] = 123), "123");
    expect(Patch::of(SMALL).edit(NAME, |tensor| tensor.name = "other".into()), "missing");
}

#[test]
fn a_missing_key_is_named() {
    let sandbox = Sandbox::new();
    for key in ["general.architecture", "qwen2.block_count", "tokenizer.ggml.tokens", "tokenizer.ggml.merges"] {
        let path = Patch::of(SMALL).remove(key).save(&sandbox, "lacking.gguf");
        expect_refused(&mut load(&sandbox, &path, "none"), &path, &[key, "missing"]);
    }
}

#[test]
fn a_token_beyond_the_embedding_is_refused() {
    let sandbox = Sandbox::new();
    let shorten = |tensor: &mut Tensor| tensor.shape[1] = 16;
    let path = Patch::of(SMALL).edit("token_embd.weight", shorten).save(&sandbox, "short.gguf");
    load(&sandbox, &path, "none").finish().expect_refusal(&["16"]);
}

#[test]
fn an_unknown_tensor_in_a_draft_is_named_without_its_escapes() {
    let sandbox = Sandbox::new();
    let path = Patch::of(DFLASH).add(Tensor::f32("novel_head\u{1b}[2J", &[1], &[0.0])).save(&sandbox, "novel.gguf");
    let outcome = expect_refused(&mut load(&sandbox, TARGET, &path), &path, &["unknown tensor", "novel_head"]);
    assert!(!outcome.stderr.contains('\u{1b}'));
}

#[test]
fn a_split_model_runs_from_any_part_and_needs_them_all() {
    let sandbox = Sandbox::new();
    let parts = Patch::of(SMALL).save_split(&sandbox);
    let logprobs = |model: &Path| load(&sandbox, model, "none").args(["--logprobs", "3"]).json()["logprobs"].take();
    let whole = logprobs(Path::new(SMALL));
    assert_eq!(whole.as_array().unwrap().len(), 4);
    assert_eq!([logprobs(&parts[0]), logprobs(&parts[2])], [whole.clone(), whole]);

    let mut command = load(&sandbox, &parts[0], "none");
    fs::rename(&parts[2], &parts[1]).unwrap();
    expect_refused(&mut command, &parts[1], &["not part 2 of 3"]);
    fs::remove_file(&parts[1]).unwrap();
    expect_refused(&mut command, &parts[1], &["part 2 of 3 is missing"]);
    let renamed = sandbox.write("renamed.gguf", fs::read(&parts[0]).unwrap());
    expect_refused(&mut load(&sandbox, &renamed, "none"), &renamed, &["one of 3 parts"]);
}

/// Beyond this, an allocation fails and the binary aborts.
fn limit_memory(command: &mut Command, bytes: u64) -> &mut Command {
    let limit = libc::rlimit { rlim_cur: bytes, rlim_max: bytes };
    // SAFETY: `limit` is a valid `rlimit`.
    let set = move || match unsafe { libc::setrlimit(libc::RLIMIT_DATA, &limit) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    };
    // SAFETY: `setrlimit` is a bare system call, so it may be made between fork and exec.
    unsafe { command.pre_exec(set) }
}

#[test]
fn an_absurd_header_is_refused_within_200_mb() {
    let header = |tensors: u64, keys: u64, rest: &[Vec<u8>]| {
        [b"GGUF".to_vec(), 3_u32.encode(), tensors.encode(), keys.encode(), rest.concat()].concat()
    };
    let string = |bytes: u64| header(0, 1, &["k".encode(), 8_u32.encode(), bytes.encode()]);
    let array = |kind: u32, items: u64| header(0, 1, &["k".encode(), 9_u32.encode(), kind.encode(), items.encode()]);
    let tensor = |shape: &[u64], offset: u64| {
        let (rank, shape) = ((shape.len() as u32).encode(), shape.iter().flat_map(u64::encode).collect());
        header(1, 0, &["t".encode(), rank, shape, 0_u32.encode(), offset.encode()])
    };
    let headers = [
        (header(u64::MAX, 0, &[]), "number of tensors"),
        (header(0, 50_000_000, &[]), "number of metadata keys"),
        (header(0, 1, &[(1_u64 << 30).encode()]), "length of a name"),
        (string(1 << 30), "length of a string"),
        (string(u64::MAX), "length of a string"),
        (array(0, 1 << 30), "length of the array"),
        (array(8, 100_000_000), "length of the array"),
        (array(10, 1 << 61), "length of the array"),
        (array(9, 1), "arrays of arrays"),
        (tensor(&[1; 5], 0), "5 dimensions"),
        (tensor(&[1 << 31; 4], 0), "dimensions multiply"),
        (tensor(&[0, 1], 0), "dimensions multiply"),
        (tensor(&[8], u64::MAX - 31), "ends at byte"),
    ];
    let sandbox = Sandbox::new();
    for (bytes, cause) in headers {
        // A hole of zeros makes the file long enough for most of the claims to fit in it.
        let path = sandbox.write("absurd.gguf", bytes);
        fs::File::options().write(true).open(&path).unwrap().set_len(2 << 30).unwrap();
        // The header's mapped pages are not counted by the limit, so their 64 MiB are taken off it.
        expect_refused(limit_memory(&mut load(&sandbox, &path, "none"), 130_000_000), &path, &[cause]);
    }
}

#[test]
fn tensors_that_share_their_bytes_are_refused() {
    let (sandbox, mut patch) = (Sandbox::new(), Patch::of(SMALL));
    // These have no bytes of their own, so all of them begin where the first real tensor does.
    let hollow = |index| Tensor::f32(&format!("v.{index}"), &[1 << 14], &[]);
    patch.tensors.splice(0..0, (0..100).map(hollow));
    let path = patch.save(&sandbox, "overlapping.gguf");
    expect_refused(&mut load(&sandbox, &path, "none"), &path, &["tensors overlap"]);
}

#[test]
fn what_cannot_be_run_yet_is_refused_by_name_before_any_weight_is_loaded() {
    let (sandbox, llama) = (Sandbox::new(), Patch::of("tests/fixtures/llama.gguf"));
    let mut tower = Patch::default();
    tower.set("general.architecture", "clip").add(Tensor::f32("v.patch_embd.weight", &[2, 2, 3, 4], &[0.0; 48]));
    let cases = [
        (llama.clone().set("llama.expert_count", 8_u32).clone(), "routed experts"),
        (llama.clone().set("general.architecture", "qwen2moe").clone(), "not supported"),
        (llama.clone().edit("blk.0.attn_q.weight", |tensor| tensor.kind = 40).clone(), "NVFP4"),
        (tower, "vision tower"),
    ];
    // A dry run stops where a real one would begin to load.
    for (patch, cause) in cases {
        let path = patch.save(&sandbox, "unsupported.gguf");
        expect_refused(load(&sandbox, &path, "none").arg("--dry-run"), &path, &[cause]);
        expect_refused(load(&sandbox, TARGET, &path).arg("--dry-run"), &path, &[cause]);
    }
}

#[test]
fn absurd_sizes_in_a_well_formed_header_are_refused_within_200_mb() {
    let sandbox = Sandbox::new();
    for key in
        ["block_count", "embedding_length", "feed_forward_length", "attention.head_count", "attention.key_length"]
    {
        for size in [0, u32::MAX - 31] {
            let path = Patch::of(SMALL).set(&format!("qwen2.{key}"), size).save(&sandbox, "absurd.gguf");
            expect_refused(limit_memory(&mut load(&sandbox, &path, "none"), 200_000_000), &path, &[]);
        }
    }
}

#[test]
fn a_template_that_compiles_for_minutes_is_given_up() {
    let (sandbox, source) = (Sandbox::new(), format!("{{{{ a{} }}}}", "+a".repeat(65_000)));
    let path = Patch::of(SMALL).set("tokenizer.chat_template", source.as_str()).save(&sandbox, "slow.gguf");
    expect_refused(&mut load(&sandbox, &path, "none"), &path, &["chat template", "no result", "--raw"]);
    load(&sandbox, &path, "none").arg("--raw").finish().expect_code(0);
}
