//! Runs under `auto`.

use std::path::{Path, PathBuf};

use crate::batch::{CODE, SAMPLED, count, counting, expect_plain, line, run_batch};
use crate::exact::shallow_target;
use crate::harness::{DFLASH, Finish, Sandbox, TARGET, device, integers, variable};
use crate::patch::{Patch, Tensor};

fn drafts_with_weights(sandbox: &Sandbox) -> Vec<PathBuf> {
    let dflash2 = variable("DRAFTREE_TEST_TINY").map(|folder| Path::new(&folder).join("dflash2-q8_0.gguf"));
    [DFLASH.into(), "mtp".into(), shallow_target(sandbox)].into_iter().chain(dflash2).collect()
}

#[test]
fn each_draft_gives_plain_bits_in_the_run_that_measures_and_after_it() {
    let sandbox = Sandbox::new();
    let lines = [line(CODE, "-n 32"), line(&counting(40), &format!("-n 32 --ignore-eos {SAMPLED}"))];
    for draft in drafts_with_weights(&sandbox).into_iter().chain(["ngram".into()]) {
        let documents = expect_plain(&sandbox, || sandbox.run(TARGET, &draft), &lines, &["", "--chain"]).concat();
        assert!(documents.iter().all(|document| document["settings"]["budget"] == "auto"));
        assert!(documents.iter().any(|document| count(document, "drafted") > 0), "{draft:?}");
    }
}

#[test]
fn the_measurement_fits_the_smallest_context_and_any_loaded_budget() {
    let sandbox = Sandbox::new();
    for draft in drafts_with_weights(&sandbox) {
        for (flags, tokens) in [("--ctx 2", 1), ("--ctx 4 --budget 2", 3)] {
            let mut command = sandbox.run(TARGET, &draft);
            let lines = [line("1", "--budget auto --ignore-eos")];
            let outcome = crate::batch::add_batch(&sandbox, command.args(flags.split(' ')), &lines).finish();
            assert!(!outcome.stderr.contains("cannot measure"), "{}", outcome.stderr);
            assert_eq!(count(&outcome.expect_code(0).document(), "generated"), tokens);
        }
    }
}

#[test]
fn a_script_that_is_confident_and_wrong_is_soon_dropped() {
    let sandbox = Sandbox::new();
    // Lookup's nodes would count as drafted too, and on a card they cost next to nothing.
    let lines = [line(CODE, "-n 192 --ignore-eos --lookup off")];
    let document = &expect_plain(&sandbox, || sandbox.run(TARGET, DFLASH), &lines, &["--script 0/12"])[0][0];
    // Each of its guesses claims to be certain, so a fixed budget would verify all 12 in every step.
    let nodes = integers(&document["stats"]["step_nodes"]);
    assert!(nodes[0] > 0 && count(document, "drafted") < 191, "{nodes:?}");
}

#[test]
fn a_useless_draft_earns_its_warning_though_it_is_seldom_verified() {
    let sandbox = Sandbox::new();
    let negate = |norm: &mut Tensor| norm.bytes.iter_mut().skip(3).step_by(4).for_each(|sign| *sign ^= 0x80);
    let useless = Patch::of(DFLASH).edit("output_norm.weight", negate).save(&sandbox, "useless.gguf");
    let outcome = sandbox.run(TARGET, useless).args(line(CODE, "-n 700 --ignore-eos --lookup off")).finish();
    outcome.expect_code(0).expect_says(&["accepted almost nothing"]);
    let sound = sandbox.run(TARGET, TARGET).args(line(CODE, "-n 80")).finish().expect_code(0);
    assert!(!sound.stderr.contains("almost nothing"), "{}", sound.stderr);
}

/// A draft takes in plain steps late, 256 at a time and then the rest. Only if that leaves its state right does it then
/// guess as one that has run in every step.
#[test]
fn a_draft_guesses_alike_after_plain_steps() {
    let (sandbox, one) = (Sandbox::new(), device());
    let apart = format!("--device {one},{one} --split 3,5");
    let together = drafts_with_weights(&sandbox).into_iter().chain(["ngram".into()]).map(|draft| (draft, ""));
    for (draft, placement) in together.chain([(DFLASH.into(), &*apart), ("mtp".into(), &*apart)]) {
        let cues =
            |idle: &str| [1, 2, 258, 1, 5].map(|steps| "d,d,".to_owned() + &vec![idle; steps].join(",")).join(",");
        let lines =
            ["p", "0/0"].map(|idle| line(CODE, &format!("-n 350 --ignore-eos {SAMPLED} --script {}", cues(idle))));
        let mut command = sandbox.run(TARGET, &draft);
        let documents = run_batch(&sandbox, command.args(["--budget", "3"]).args(placement.split_whitespace()), &lines);
        assert_eq!(documents[0]["tokens"], documents[1]["tokens"]);
        let [resting, running] = [0, 1].map(|run| integers(&documents[run]["stats"]["step_tokens"]));
        assert_eq!(resting, running, "{draft:?} {placement}");
        assert!(resting[265..].iter().any(|&kept| kept > 1), "{draft:?}: {resting:?}");
    }
}

/// A draft that may be run with a longer block has room for one, unless its block is given.
#[test]
fn auto_lengthens_only_a_short_block() {
    let sandbox = Sandbox::new();
    for (block, is_lengthened) in [(16u32, false), (8, true)] {
        let draft = Patch::of(DFLASH).set("dflash.block_size", block).save(&sandbox, &format!("{block}.gguf"));
        let [free, given] = [String::new(), format!("--draft-set block_size={block}")].map(|flags| {
            let mut command = sandbox.run(TARGET, &draft);
            command.args(["--dry-run", "--ctx", "256"]).args(flags.split_whitespace()).json()["memory"].clone()
        });
        assert_eq!(free != given, is_lengthened, "{block}");
    }
}
