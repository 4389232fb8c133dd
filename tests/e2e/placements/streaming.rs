//! Weights that stream from host memory give the bits of weights that stay on the card.
//!
//! These tests run on the card under test. Without one they run on the emulator, with fewer cases since it is slow.

use std::ops::ControlFlow;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use draftree::{Budget, Engine, Finish as End, Monitor, Request, Setup};
use serde_json::{Value, json};

use super::emulator::{Emulator, counted};
use super::{bytes, command, large_pair, shapes};
use crate::batch::{CODE, Line, SAMPLED, assert_same, count, counting, line, run_batch};
use crate::exact::shallow_target;
use crate::harness::{DFLASH, Finish, Outcome, Sandbox, TARGET, on_gpu, skip};

/// `draftree run` on two cards of the emulator, or on the card under test.
fn on_a_card(sandbox: &Sandbox, pair: [&str; 2], flags: &str) -> Option<Command> {
    if on_gpu() {
        return Some(command(sandbox, pair, flags));
    }
    Some(Emulator::get()?.run(sandbox, "8192,8192", pair, &format!("--kernels hopper --device cuda:0 {flags}")))
}

fn lines() -> Vec<Line> {
    match on_gpu() {
        true => vec![line(CODE, "-n 24"), line(&counting(1100), &format!("-n 12 --ignore-eos {SAMPLED}"))],
        false => vec![line("def", "-n 3")],
    }
}

#[track_caller]
fn expect_streamed_as(documents: &[Value], whole: &[Value], what: &str) {
    for (document, whole) in documents.iter().zip(whole) {
        assert_same(document, whole, what);
        assert!(bytes(document, "streamed_bytes").iter().all(|&bytes| bytes > 0), "{what}");
        assert_eq!(bytes(document, "peak_bytes"), bytes(document, "planned_bytes"), "{what}");
    }
}

#[test]
fn any_share_streamed_from_pinned_memory_or_the_file_gives_the_bits_of_the_whole_model() {
    let sandbox = Sandbox::new();
    let run = |draft: &str, flags: &str, uploads: &str| {
        let mut command = on_a_card(&sandbox, [TARGET, draft], &format!("--logprobs 2 --budget 3 {flags}"))?;
        Some(run_batch(&sandbox, command.env("EMULATED_UPLOADS", uploads), &lines()))
    };
    let Some(whole) = run("none", "", "") else { return };
    assert_eq!(bytes(&whole[0], "streamed_bytes"), [0]);
    let limit = bytes(&run("none", "--prefill-rows 256", "").unwrap()[0], "planned_bytes")[0] - 1;
    let second = if on_gpu() { "cuda:0" } else { "cuda:1" };
    // Uploads that run as late as they may show a matmul that does not wait, and early ones an upload that does not.
    let mut cases = vec![
        ("none", format!("--max-memory {limit}"), "early"),
        ("mtp", "--resident-weights 0".to_owned(), "late"),
        ("none", "--resident-weights 1MiB --host-memory 2MiB".to_owned(), "early"),
        ("mtp", format!("--resident-weights 0 --no-pinning --device cuda:0,{second} --split 4,4"), "late"),
    ];
    let shallow = shallow_target(&sandbox).display().to_string();
    if on_gpu() {
        cases.extend(
            [DFLASH, &shallow, "ngram"].map(|draft| (draft, "--resident-weights 2MiB --budget 255".to_owned(), "")),
        );
        cases.extend(
            ["0", "300KiB", "3MiB"].map(|size| (DFLASH, format!("--resident-weights {size} --budget auto"), "")),
        );
        cases.push((DFLASH, "--resident-weights 1MiB --no-pinning --budget 63".to_owned(), ""));
    }
    for (draft, flags, uploads) in cases {
        expect_streamed_as(&run(draft, &flags, uploads).unwrap(), &whole, &flags);
        assert!(on_gpu() || counted(&sandbox, "held") == 0);
    }
}

#[test]
fn a_host_that_cannot_pin_the_weights_says_so() {
    let sandbox = Sandbox::new();
    for (flags, cause) in [("--no-pinning", "pinning was refused"), ("--host-memory 1MiB", "host memory is short")] {
        let flags = format!("--resident-weights 0 -n 1 --raw {flags} a");
        let Some(mut command) = on_a_card(&sandbox, [TARGET, "none"], &flags) else { return };
        command.finish().expect_code(0).expect_says(&["cuda:0 streams", "from the file in each pass", cause]);
    }
}

/// Interrupts at one of the times that it is asked, counted from one.
#[derive(Default)]
struct Interrupter {
    asked: AtomicUsize,
    at: AtomicUsize,
}

impl Monitor for Interrupter {
    fn interrupted(&self) -> bool {
        self.asked.fetch_add(1, Relaxed) + 1 == self.at.load(Relaxed)
    }
}

/// The streamer asks the monitor before each streamed matrix, so most of these interruptions fall in the middle of a pass.
#[test]
fn answers_stay_the_same_warm_and_after_an_interruption_in_the_middle_of_a_pass() {
    if !on_gpu() {
        return skip("the library's first-run check is too slow on the emulator");
    }
    let (prompt, mut request) = (Vec::from_iter((0..200).map(|at| 20 + at % 37)), Request::default());
    (request.max_tokens, request.ignore_eos, request.logprobs) = (8, true, 2);
    let load = |max_memory, monitor: Arc<Interrupter>| {
        let mut setup = Setup::default();
        (setup.model, setup.draft, setup.budget) = (TARGET.into(), Some(DFLASH.into()), Budget::Nodes(7));
        (setup.devices, setup.max_memory) = (vec!["cuda:0".parse().unwrap()], max_memory);
        Engine::load(&setup, 256, monitor).unwrap()
    };
    let answer = |engine: &mut Engine| engine.generate(&prompt, &request, |_| ControlFlow::Continue(())).unwrap();
    let whole = answer(&mut load(None, Arc::default()));

    let mut dry_run = command(&Sandbox::new(), [TARGET, DFLASH], "--dry-run --ctx 256 --budget 7");
    let (limit, monitor) = (bytes(&dry_run.json(), "planned_bytes")[0] - (2 << 20), Arc::new(Interrupter::default()));
    let mut engine = load(Some(limit), monitor.clone());
    engine.set_cache_memory(1 << 30);
    let mut interrupted = 0;
    for delay in 1..30 {
        monitor.at.store(monitor.asked.load(Relaxed) + delay, Relaxed);
        interrupted += usize::from(matches!(answer(&mut engine).finish, End::Interrupted));
        monitor.at.store(0, Relaxed);
        let again = answer(&mut engine);
        assert_eq!((&again.tokens, &again.logprobs), (&whole.tokens, &whole.logprobs), "after {delay}");
        assert!(delay == 1 || again.stats.cached_tokens > 0);
    }
    assert_eq!(interrupted, 29);
}

/// A dry run of the 27B's shapes, on cards with so many MiB.
fn plan_27b(emulator: &Emulator, cards: &str, flags: &str) -> Outcome {
    let (sandbox, [target, draft]) = (Sandbox::new(), shapes::qwen_27b());
    let files = [target.save(&sandbox, "target.gguf"), draft.save(&sandbox, "draft.gguf")]
        .map(|path| path.display().to_string());
    emulator.run(&sandbox, cards, [&files[0], &files[1]], &format!("--dry-run --json {flags}")).finish()
}

#[test]
fn a_27b_fills_each_small_card_and_auto_widens_with_the_share_that_streams() {
    let Some(emulator) = Emulator::get() else { return };
    let plan = |gibibytes: u64, flags: &str| {
        plan_27b(emulator, "81920", &format!("--ctx 4200 --max-memory {gibibytes}GiB {flags}")).expect_code(0)
    };
    // In 11 GiB, over half of the layers' weights stream beside the stored draft, and under half beside the narrowed one.
    let as_stored = "--draft-set narrow=false";
    let cases = [(7, "", 255), (10, "", 255), (11, as_stored, 255), (11, "", 127), (13, "", 127), (17, "", 63)];
    for (gibibytes, flags, nodes) in cases {
        let outcome = plan(gibibytes, flags);
        let document = outcome.expect_says(&["cuda:0 streams"]).document();
        let ([planned, streamed], settings) =
            (["planned_bytes", "streamed_bytes"].map(|name| bytes(&document, name)[0]), &document["settings"]);
        assert_eq!([&settings["device"], &settings["max_nodes"]], [&json!(["cuda:0"]), &json!(nodes)]);
        assert!((gibibytes << 30) - planned < 32 << 20 && streamed > 0, "{planned} in {gibibytes} GiB");
    }
    // The draft has 1.7 billion weights, and by default each gives up half a byte.
    let [narrowed, stored] = ["", as_stored].map(|flags| bytes(&plan(13, flags).document(), "streamed_bytes")[0]);
    assert!(stored - narrowed > 800_000_000, "{narrowed} of {stored}");
    let on_two = plan_27b(emulator, "6144,8192", "--ctx 4200")
        .expect_code(0)
        .expect_says(&["cuda:0 streams", "and cuda:1 streams"]);
    assert_eq!(on_two.document()["settings"]["device"], json!(["cuda:0", "cuda:1"]));
    let beside_the_cpu = plan_27b(emulator, "12288", "--ctx 4200 --device cpu,cuda:0").expect_code(0).document();
    assert_eq!(bytes(&beside_the_cpu, "streamed_bytes"), [0, 0]);
}

#[test]
fn a_known_prompt_takes_no_work_space_for_longer_ones_and_so_less_streams() {
    let Some(emulator) = Emulator::get() else { return };
    let plan =
        |flags: &str| plan_27b(emulator, "81920", &format!("--ctx 4200 --card rtx3090 --raw {flags}")).expect_code(0);
    let figure = |name: &str, flags: &str| bytes(&plan(flags).document(), name)[0];
    let [short, middling, long] = [20, 1000, 4000].map(|tokens| "7".repeat(tokens));

    let planned = [&short, &middling, &long, ""].map(|prompt| figure("planned_bytes", prompt));
    assert!(planned[..3].is_sorted_by(|less, more| less < more) && planned[2] == planned[3], "{planned:?}");
    assert!(planned[2] - planned[0] > 1 << 30, "{planned:?}");
    let in_11 = |prompt: &str| figure("streamed_bytes", &format!("--max-memory 11GiB {prompt}"));
    assert!(in_11(&short) + 400_000_000 < in_11(&long));

    let tight = |prompt: &str| plan(&format!("--draft-set scan=false --max-memory {} {prompt}", planned[0]));
    assert_eq!(tight(&short).stderr, "");
    tight(&long).expect_says(&["memory is short, so prompts are read"]);
}

#[test]
fn a_draft_gets_a_copy_to_scan_only_where_that_gains_and_pushes_nothing_off_the_card() {
    let Some(emulator) = Emulator::get() else { return };
    let on_card = |card: &str, flags: &str| {
        let outcome = plan_27b(emulator, "81920", &format!("--ctx 4200 --card {card} {flags}"));
        let document = outcome.expect_code(0).document();
        ["planned_bytes", "streamed_bytes"].map(|name| bytes(&document, name)[0])
    };
    assert_eq!(on_card("h100", ""), on_card("h100", "--draft-set scan=false"));
    let planned = |flags: String| on_card("rtx3090", &flags);
    let [without, _] = planned("--draft-set scan=false".into());
    let [with, _] = planned(String::new());
    assert!((500_000_000..600_000_000).contains(&(with - without)), "{with} and {without}");
    assert_eq!(planned(format!("--max-memory {}", without + 100_000_000)), [without, 0]);
    let in_13 = |flags: &str| planned(format!("--max-memory 13GiB {flags}"));
    assert_eq!(in_13(""), in_13("--draft-set scan=false"));
}

#[test]
fn each_flag_that_the_notice_names_does_make_less_stream_and_the_mixed_cache_comes_first() {
    let Some(emulator) = Emulator::get() else { return };
    let streamed = |outcome: &Outcome| bytes(&outcome.document(), "streamed_bytes")[0];
    let first = plan_27b(emulator, "12288", "--ctx 32768").expect_code(0);
    let flags = Vec::from_iter(first.stderr.split(" less with ").skip(1).filter_map(|way| way.split(", or ").next()));
    assert_eq!(flags[..3], ["--kv-type q8_0,q4_0", "--ctx 16384", "--budget 63"], "{}", first.stderr);
    for flag in &flags[..3] {
        let changed = plan_27b(emulator, "12288", &format!("--ctx 32768 {flag}")).expect_code(0);
        assert!(streamed(&changed) < streamed(&first), "{flag}");
    }
}

#[test]
fn the_list_of_models_says_what_to_run_on_this_size_of_card_and_its_sizes_agree() {
    let (Some(emulator), sandbox) = (Emulator::get(), Sandbox::new()) else { return };
    let said =
        emulator.command(&sandbox, "8000,12040").arg("models").env("COLUMNS", "200").finish().expect_code(0).stderr;
    assert!(said.contains("12 GB, qwen3.5-9b fits whole") && !said.contains("of 8 GB"), "{said}");
    let listed = sandbox.command().arg("models").json();
    for row in listed["advice"].as_array().unwrap() {
        let card = (row["gigabytes"].as_u64().unwrap() << 30).div_ceil(1 << 20).to_string();
        let models = emulator.command(&sandbox, &card).arg("models").json()["models"].take();
        let fits = ["whole", "larger"].map(|kind| {
            let model = models.as_array().unwrap().iter().find(|model| model["name"] == row[kind]).unwrap();
            model["fits"].as_array().unwrap().contains(&json!("cuda:0"))
        });
        assert_eq!(fits, [true, false], "{row}");
    }
}

#[test]
fn the_27b_shaped_pair_gives_the_bits_of_the_whole_model_under_each_limit() {
    let (Some([target, draft]), sandbox) = (large_pair(), Sandbox::new()) else { return };
    if !on_gpu() {
        return skip("only a card streams");
    }
    let lines = [line(&counting(2100), "-n 6 --ignore-eos"), line("def", "-n 6 --ignore-eos --script 3/4x3")];
    let run = |flags: &str| {
        let flags = format!("--logprobs 4 --ctx 4200 --budget 127 {flags}");
        run_batch(&sandbox, &mut command(&sandbox, [&target, &draft], &flags), &lines)
    };
    let whole = run("");
    assert!(count(&whole[1], "accepted") > 0);
    for flags in ["--max-memory 7GiB", "--max-memory 15GiB --no-pinning"] {
        expect_streamed_as(&run(flags), &whole, flags);
    }
}
