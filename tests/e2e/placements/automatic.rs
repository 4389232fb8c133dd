//! `--device auto`, splits by free memory, and refusals. Plans need no kernels, so emulated cards of any size serve.

use std::process::Command;

use serde_json::{Value, json};

use super::emulator::Emulator;
use super::{LLAMA, bytes, command, large_pair};
use crate::batch::assert_same;
use crate::harness::{DFLASH, Finish, Outcome, Sandbox, TARGET, integers, on_gpu, skip};

/// What each card keeps back for its driver, in MiB.
const RESERVE: u64 = 192;

/// A dry run of the tiny pair, on cards with so many MiB of room.
fn plan(emulator: &Emulator, rooms: &[u64], flags: &str) -> Outcome {
    let cards: Vec<String> = rooms.iter().map(|room| (room + RESERVE).to_string()).collect();
    let flags = format!("--dry-run --json --budget 31 --ctx 2000 --prefill-rows 256 {flags}");
    emulator.run(&Sandbox::new(), &cards.join(","), [TARGET, DFLASH], &flags).finish()
}

/// The flags that a notice offers for the same placement.
#[track_caller]
fn printed_flags(outcome: &Outcome) -> &str {
    let said = &outcome.stderr[outcome.stderr.find("using --device ").expect("no flags are printed") + 6..];
    [": ", ", "].iter().filter_map(|end| said.split(end).next()).min_by_key(|flags| flags.len()).unwrap()
}

fn placement(document: &Value) -> [&Value; 4] {
    let settings = &document["settings"];
    [&settings["device"], &settings["split"], &settings["draft_device"], &document["memory"]]
}

#[test]
fn auto_takes_one_card_then_several_then_streams_then_takes_the_cpu_and_prints_flags_that_do_the_same() {
    let Some(emulator) = Emulator::get() else { return };
    let whole = bytes(&plan(emulator, &[500], "").document(), "planned_bytes")[0];
    let cap = format!("--max-memory {}", whole - 1);
    // Rooms are in hundredths of what the pair takes on one card.
    for (rooms, flags, devices, draft) in [
        (&[200, 400, 300][..], "", json!(["cuda:1"]), "cuda:1"),
        (&[90, 20, 90], "", json!(["cuda:0", "cuda:2"]), "cuda:2"),
        (&[500, 500], &cap, json!(["cuda:0", "cuda:1"]), "cuda:1"),
        (&[3, 95], "", json!(["cuda:1"]), "cuda:1"),
        (&[75], "", json!(["cpu", "cuda:0"]), "cuda:0"),
        (&[3, 75], "", json!(["cpu", "cuda:1"]), "cuda:1"),
        (&[40], "", json!(["cuda:0", "cpu"]), "cpu"),
        (&[3], "", json!(["cpu"]), "cpu"),
        // What the user set stays.
        (&[90, 90], "--split 8", json!(["cpu"]), "cpu"),
        (&[200, 400], "--draft-device cuda:0", json!(["cuda:1"]), "cuda:0"),
        (&[95, 95], "--draft-device cpu", json!(["cuda:0"]), "cpu"),
    ] {
        let rooms = &Vec::from_iter(rooms.iter().map(|share| (whole * share / 100) >> 20));
        let outcome = plan(emulator, rooms, flags).expect_code(0);
        let chosen = outcome.document();
        let settings = ["device", "draft_device", "ctx", "budget", "kv_type"].map(|name| &chosen["settings"][name]);
        assert_eq!(json!(settings), json!([devices, draft, 2000, 31, "f16"]), "{rooms:?} {flags}: {}", outcome.stderr);
        let again = plan(emulator, rooms, &format!("{flags} {}", printed_flags(&outcome))).expect_code(0);
        assert_eq!(placement(&again.document()), placement(&chosen));
        assert!(again.stderr.lines().all(|notice| notice.contains(" streams ")), "{}", again.stderr);
    }
    assert_eq!(plan(emulator, &[100], "").expect_code(0).stderr, "");
}

#[test]
fn a_card_that_cannot_be_opened_is_passed_over_unless_it_is_named() {
    let (Some(emulator), sandbox) = (Emulator::get(), Sandbox::new()) else { return };
    let run =
        |cards, flags| emulator.run(&sandbox, cards, [LLAMA, "none"], flags).args(["--dry-run", "--json"]).finish();
    for (cards, device) in [("0,500", "cuda:1"), ("0", "cpu")] {
        let outcome =
            run(cards, "--raw --ctx 99").expect_code(0).expect_says(&["passing over cuda:0", "out of memory"]);
        assert_eq!(outcome.document()["settings"]["device"], json!([device]));
    }
    run("0,500", "--raw --device cuda:0").expect_code(1).expect_says(&["cannot open"]);
}

/// Against every split, each priced by a run of its own.
#[test]
fn the_cpu_takes_only_the_layers_that_a_card_cannot_hold() {
    let Some(emulator) = Emulator::get() else { return };
    for (devices, card) in [("cuda:0,cpu", 0), ("cpu,cuda:0", 1)] {
        let needs = Vec::from_iter((1..8).map(|layers| {
            let split = if card == 0 { [layers, 8 - layers] } else { [8 - layers, layers] };
            let flags = format!("--device {devices} --split {},{}", split[0], split[1]);
            bytes(&plan(emulator, &[500], &flags).expect_code(0).document(), "planned_bytes")[card]
        }));
        for (layers, need) in (1..).zip(needs) {
            for (cap, expected) in [(need, layers), (need - 1, layers - 1)] {
                let outcome = plan(emulator, &[500], &format!("--device {devices} --max-memory {cap}"));
                let taken =
                    if outcome.code == 2 { 0 } else { integers(&outcome.document()["settings"]["split"])[card] };
                assert_eq!(taken, expected, "{devices} under {cap}");
            }
        }
    }
}

#[test]
fn cards_are_filled_alike_and_entries_of_one_card_share_its_room() {
    let Some(emulator) = Emulator::get() else { return };
    let split = |rooms: &[u64]| {
        let outcome = plan(emulator, rooms, "--device cuda:0,cuda:1 -d none").expect_code(0).expect_says(&["--split"]);
        integers(&outcome.document()["settings"]["split"])[0]
    };
    assert!(split(&[40, 80]) < split(&[60, 60]) && split(&[60, 60]) < split(&[80, 40]));

    let uneven = "--device cuda:0,cuda:0 --split 1,7";
    let sites = bytes(&plan(emulator, &[500], uneven).document(), "planned_bytes");
    let together = sites.iter().sum::<u64>().div_ceil(1 << 20);
    assert!(sites[1] > together << 19);
    assert_eq!(plan(emulator, &[together], uneven).expect_code(0).stderr, "");
    plan(emulator, &[together - 1], uneven).expect_code(0).expect_says(&["cuda:0 streams"]);
    // The layers' matrices take less than 7 MiB, so streaming cannot make up for this.
    plan(emulator, &[together - 8], uneven).expect_refusal(&["cuda:0 needs", "has room for"]);
}

/// Follows each piece of advice, and returns how many there were.
#[track_caller]
fn follow_advice(refusal: &Outcome, run: impl Fn(&str) -> Outcome) -> usize {
    let advice = refusal.stderr.split_once("would fit with ").expect("no advice").1.split(". ").next().unwrap();
    let flags = advice.split(", or with ").filter(|way| way.starts_with("--"));
    flags.inspect(|flags| drop(run(flags).expect_code(0))).count()
}

#[test]
fn each_flag_that_a_refusal_names_does_fit() {
    let Some(emulator) = Emulator::get() else { return };
    for flags in ["--device cuda:0", "--device cuda:0,cuda:1", "--host-memory 1MiB"] {
        let widest = if flags.contains("--device") { flags } else { "--device cuda:0,cuda:1" };
        let needs = bytes(
            &plan(emulator, &[500, 500], &format!("--ctx 4000 --resident-weights 0 {widest}")).document(),
            "planned_bytes",
        );
        let cap = needs.iter().max().unwrap() * 97 / 100;
        let run =
            |advice: &str| plan(emulator, &[500, 500], &format!("--ctx 4000 --max-memory {cap} {flags} {advice}"));
        let refusal = run("").expect_refusal(&["needs", "--ctx ", "--kv-type q8_0,q4_0"]);
        assert_eq!(refusal.stderr.contains("no placement fits"), !flags.contains("--device"));
        assert!(follow_advice(&refusal, run) >= 3, "{}", refusal.stderr);
    }
}

#[test]
fn an_automatic_placement_gives_the_bits_of_the_flags_that_it_prints() {
    let sandbox = Sandbox::new();
    let start: Box<dyn Fn(&str) -> Command> = match on_gpu() {
        true => Box::new(|flags| command(&sandbox, [LLAMA, "none"], flags)),
        false => {
            let (Some(emulator), sandbox) = (Emulator::get(), &sandbox) else { return };
            Box::new(move |flags| emulator.run(sandbox, "8192", [LLAMA, "none"], &format!("--kernels hopper {flags}")))
        }
    };
    let run = |flags: &str| start(&format!("--raw import -n 4 --logprobs 2 --json {flags}")).finish().expect_code(0);
    let one_layer = bytes(&run("--device cpu,cuda:0 --split 1,1 --dry-run").document(), "planned_bytes")[1];
    let chosen = run(&format!("--device auto --max-memory {one_layer}"));
    assert_eq!(integers(&chosen.document()["settings"]["split"]), [1, 1]);
    assert_same(&chosen.document(), &run(printed_flags(&chosen)).document(), "auto");
}

/// `scripts/measure/placements.py` runs the first two after a prompt that fills the context.
#[test]
fn the_27b_shaped_pair_runs_under_each_cap_with_a_context_of_32k() {
    let (Some([target, draft]), sandbox) = (large_pair(), Sandbox::new()) else { return };
    if !on_gpu() {
        return skip("caps are for GPUs");
    }
    let run = |flags: &str| {
        command(&sandbox, [&target, &draft], &format!("--raw a -n 4 --ignore-eos --ctx 32800 --json {flags}")).finish()
    };
    for (devices, cap, sites) in [("cuda:0", 22.0, 1), ("cuda:0,cuda:0", 11.5, 2), ("auto", 7.5, 1)] {
        let document = run(&format!("--device {devices} --max-memory {cap}GiB")).expect_code(0).document();
        let (peaks, limit) = (bytes(&document, "peak_bytes"), (cap * f64::from(1 << 30)) as u64);
        assert_eq!((peaks.len(), integers(&document["tokens"]).len()), (sites, 4));
        assert!(peaks.iter().all(|&peak| peak <= limit && peak > limit * 3 / 4));
    }
    let capped = |advice: &str| run(&format!("--dry-run --max-memory 5GiB {advice}"));
    assert!(follow_advice(&capped("").expect_refusal(&["are streamed"]), capped) > 0);
}
