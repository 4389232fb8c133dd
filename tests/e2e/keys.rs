//! Metadata that changes the arithmetic is obeyed or refused, and padding is not taken for vocabulary.

use crate::batch::{CODE, count, run_batch};
use crate::harness::{DFLASH, Finish, Outcome, Sandbox, TARGET};
use crate::patch::Patch;
use crate::reference::{Case, expect_agreement, tolerance};

const QWEN3: &str = "tests/fixtures/qwen3.gguf";

fn run(sandbox: &Sandbox, change: impl FnOnce(&mut Patch) -> &mut Patch) -> Outcome {
    let model = change(&mut Patch::of(QWEN3)).save(sandbox, "model.gguf");
    sandbox.run(model, "none").args(["--raw", "a", "-n", "1"]).finish()
}

/// `scripts/fixtures/derived.py` sets the same keys.
#[test]
fn the_attention_factor_is_obeyed_as_in_llama_cpp() {
    let (sandbox, mut model) = (Sandbox::new(), Patch::of(QWEN3));
    model.set("qwen3.rope.scaling.type", "yarn").set("qwen3.rope.scaling.factor", 4_f32);
    model.set("qwen3.rope.scaling.original_context_length", 256_u32).set("qwen3.rope.scaling.attn_factor", 0.7_f32);
    let cases = Case::read("tests/fixtures/derived/attn-factor.json");
    let lines = Vec::from_iter(cases.iter().map(|case| case.arguments(&[])));
    let runs = run_batch(&sandbox, &mut sandbox.run(model.save(&sandbox, "model.gguf"), "none"), &lines);
    expect_agreement("attn_factor", &cases, &runs, tolerance(0.03));
}

#[test]
fn arithmetic_that_we_lack_is_refused_by_its_key_unless_the_value_changes_nothing() {
    let sandbox = Sandbox::new();
    for (key, neutral, other) in [
        ("qwen3.final_logit_softcapping", 0.0, 30.0_f32),
        ("qwen3.attention.scale", 0.0, 0.5),
        ("qwen3.residual_scale", 1.0, 0.22),
        ("qwen3.rope.scaling.yarn_beta_fast", 32.0, 16.0),
    ] {
        assert!(!run(&sandbox, |it| it.set(key, neutral)).expect_code(0).stderr.contains(key));
        run(&sandbox, |it| it.set(key, other)).expect_refusal(&[key]);
    }
    run(&sandbox, |it| it.set("qwen3.attention.causal", false)).expect_refusal(&["qwen3.attention.causal"]);
    run(&sandbox, |it| it.set("qwen3.swiglu_clamp_exp", [0.0, 7.0_f32])).expect_refusal(&["swiglu_clamp_exp"]);
    run(&sandbox, |it| it.set("qwen3.hidden_activation", "gelu")).expect_refusal(&["hidden_activation"]);
    run(&sandbox, |it| it.set("prism.hadamard.version", 1_u32)).expect_refusal(&["rotated", "prism.hadamard.version"]);
}

#[test]
fn an_unknown_key_of_the_architecture_gets_a_notice() {
    let sandbox = Sandbox::new();
    run(&sandbox, |it| it.set("qwen3.novelty", 1_u32)).expect_code(0).expect_says(&["unknown keys", "qwen3.novelty"]);
    let known = run(&sandbox, |it| it.set("qwen3.vision.block_count", 1_u32).set("uploader.note", "hello"));
    assert!(!known.expect_code(0).stderr.contains("unknown"));
    let target = sandbox.run(TARGET, "none").args(["--raw", "a", "-n", "1"]).finish().expect_code(0);
    assert!(!target.stderr.contains("unknown"));
}

#[test]
fn a_draft_may_have_tokens_where_the_target_has_padding_of_any_type() {
    const TOKENS: &str = "tokenizer.ggml.tokens";
    const FIRST_PAD: usize = 4070;
    let sandbox = Sandbox::new();
    let respell = |file, spell: fn(usize) -> String, kind: i32| {
        let mut model = Patch::of(file);
        let mut tokens = model.strings(TOKENS);
        tokens[FIRST_PAD..].iter_mut().enumerate().for_each(|(index, token)| *token = spell(index));
        let types = Vec::from_iter((0..tokens.len()).map(|id| if id < FIRST_PAD { 1 } else { kind }));
        model.set(TOKENS, Vec::from_iter(tokens.iter().map(String::as_str))).set("tokenizer.ggml.token_type", types);
        model.save(&sandbox, if file == TARGET { "target.gguf" } else { "draft.gguf" })
    };
    let draft = respell(DFLASH, |index| format!("<|audio_{index}|>"), 3);
    let run = |target| sandbox.run(target, &draft).args(["--raw", CODE, "-n", "8", "--budget", "7", "--json"]).finish();
    for target in [(|index| format!("[PAD{index}]")) as fn(usize) -> String, |index| format!("<dummy{index:05}>")] {
        assert!(count(&run(respell(TARGET, target, 4)).expect_code(0).document(), "accepted") > 0);
    }
    run(respell(TARGET, |index| format!("[PADDLE{index}]"), 4)).expect_refusal(&["not the target's", "token 4070"]);
}
