//! A race shows as an answer that differs from its own repeat. A rare one needs millions of tokens, so this runs several
//! engines of a tiny model side by side. `DRAFTREE_TEST_RUNS` makes it longer.

use std::thread;

use draftree::{CacheType, Sampling};

use super::*;
use crate::harness::{DFLASH, TARGET, on_gpu, variable};

const TOKENS: usize = 170;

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
fn keep_card_busy(is_done: impl Fn() -> bool) {
    let mut rig = Rig::new(&setup(TARGET, DFLASH, 33), 384, 0);
    while !is_done() {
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
    let repeat = |cache_type: CacheType, runs: usize| {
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
    // Engines that start together would each check the kernels for itself.
    let cache_types = [CacheType::Q4_0, CacheType::F16];
    cache_types.into_iter().for_each(|cache_type| repeat(cache_type, 0));
    thread::scope(|threads| {
        let engines = cache_types.into_iter().cycle().take(if on_gpu() { 8 } else { 2 });
        let engines = Vec::from_iter(engines.map(|cache_type| threads.spawn(move || repeat(cache_type, runs))));
        if on_gpu() {
            keep_card_busy(|| engines.iter().all(|engine| engine.is_finished()));
        }
    });
}
