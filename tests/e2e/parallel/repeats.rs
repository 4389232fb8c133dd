//! A race shows as an answer that differs from its own repeat. It shows far more often on a crowded card, so this runs
//! engines of a tiny model beside busy ones. `DRAFTREE_TEST_RUNS` makes it longer.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc;
use std::thread;

use draftree::{CacheType, Sampling};

use super::*;
use crate::harness::{DFLASH, TARGET, on_gpu, variable};

const TOKENS: usize = 170;
/// A ring that lacks its proxy fence spoils many answers beside this many busy engines, and hardly any beside one.
const BUSY_ENGINES: usize = 4;

/// Greedy and sampled requests, with and without penalties, whose prompts end in different tiles.
fn cases(words: &[u32]) -> Vec<(Vec<u32>, Request)> {
    Vec::from_iter((0..6).map(|case| {
        let (prompt, mut request) =
            ((0..70 + 17 * case).map(|at| words[(at * at + case) % words.len()]), request(TOKENS));
        request.sampling =
            (case % 2 == 0).then_some(Sampling { temperature: 0.9, top_k: 0, top_p: 0.95, min_p: 0.0, seed: 5 });
        if case % 3 == 0 {
            (request.penalties.presence, request.penalties.repeat) = (1.5, 1.2);
        }
        (prompt.collect(), request)
    }))
}

/// Runs prompts and forests of another model. Their kernels share multiprocessors with those under test, and delay their loads.
/// Another process cannot do that, since processes take turns on a card.
fn keep_card_busy(loading: mpsc::Sender<()>, is_done: &AtomicBool) {
    let mut rig = Rig::new(&setup(TARGET, DFLASH, 33), 384, 0);
    drop(loading);
    while !is_done.load(Relaxed) {
        let mut runs = Vec::from_iter((0..33).map(|run| rig.ask(10 + 3 * run, 4 + run)));
        while !runs.is_empty() {
            rig.engine.advance();
            runs.retain_mut(|started| !rig.collect(started));
        }
    }
}

#[test]
fn engines_side_by_side_repeat_their_own_bits() {
    let runs = variable("DRAFTREE_TEST_RUNS").map_or(if on_gpu() { 120 } else { 12 }, |runs| runs.parse().unwrap());
    let repeat = |cache_type: CacheType| {
        let mut setup = setup("tests/fixtures/qwen3.gguf", "none", 1);
        setup.cache_type = cache_type;
        let mut engine = Engine::load(&setup, 384, Arc::new(Silent)).unwrap();
        let (cases, mut firsts) = (cases(&engine.encode(Prompt::Raw(CODE)).unwrap()), Vec::new());
        for (run, (prompt, request)) in cases.iter().cycle().take(runs).enumerate() {
            let answer = engine.generate(prompt, request, |_| ControlFlow::Continue(())).unwrap();
            assert_eq!(answer.tokens.len(), TOKENS, "{cache_type:?}, run {run}: {:?}", answer.finish);
            firsts.extend((run < cases.len()).then(|| essence(&answer)));
            assert!(essence(&answer) == firsts[run % cases.len()], "{cache_type:?}, run {run}");
        }
    };
    let (is_done, (loading, loads)) = (AtomicBool::new(false), mpsc::channel());
    thread::scope(|threads| {
        for loading in std::iter::repeat_n(loading, if on_gpu() { BUSY_ENGINES } else { 0 }) {
            threads.spawn(|| keep_card_busy(loading, &is_done));
        }
        // The repeats wait until every sender is gone, or they could end while the busy engines still compile their kernels.
        loads.iter().for_each(drop);
        let engines = [CacheType::Q4_0, CacheType::F16].map(|cache_type| threads.spawn(move || repeat(cache_type)));
        let ends = engines.map(|engine| engine.join());
        is_done.store(true, Relaxed);
        assert!(ends.iter().all(Result::is_ok), "an engine did not repeat its answers");
    });
}
