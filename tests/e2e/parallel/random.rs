//! Runs arrive, fork, leave and fail at random moments, in a pool that is too small for them. Each gets its solo answer.

use draftree::{CacheType, Constraint, Sampling};
use rand::Rng;

use super::*;
use crate::exact::shallow_target;
use crate::harness::{DFLASH, Sandbox, TARGET, on_gpu, variable};
use crate::patch::{Patch, Tensor};

const CONTEXT: usize = 384;
const SCHEMA: &str = r#"{"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}"#;

/// The target with NaN in the embedding of one token in 128, but for those of the prompts. A run that says one fails, and
/// leaves NaN in its slot and pages for the next.
fn fragile_target(sandbox: &Sandbox) -> String {
    let words = Rig::new(&setup(TARGET, "none", 1), 64, 0).words;
    let poison = |tensor: &mut Tensor| {
        let row_bytes = tensor.row_bytes();
        let rows = (0..).zip(tensor.bytes.chunks_mut(row_bytes));
        // A Q4_K block opens with its scale, and these are the bits of an f16 NaN.
        rows.filter(|(token, _)| token % 128 == 5 && !words.contains(token)).for_each(|(_, row)| row[..2].fill(0xff));
    };
    Patch::of(TARGET).edit("token_embd.weight", poison).save(sandbox, "fragile.gguf").to_str().unwrap().to_owned()
}

fn random_request(rig: &mut Rig, budgets: &[Budget], seed: u64) -> Request {
    let rng = &mut rig.rng;
    let mut request = request(if rng.random_bool(0.5) { rng.random_range(130..200) } else { rng.random_range(1..16) });
    let (temperature, top_k) = (rng.random_range(0.5..1.2), *[0, 20].choose(rng).unwrap());
    request.sampling = rng.random_bool(0.6).then_some(Sampling { temperature, top_k, top_p: 0.95, min_p: 0.0, seed });
    (request.budget, request.logprobs) = (budgets.choose(rng).copied(), rng.random_range(1..4));
    request.chain = rng.random_bool(0.1) && request.budget != Some(Budget::Nodes(0));
    if rng.random_bool(0.25) {
        (request.penalties.presence, request.penalties.repeat) = (1.5, 1.2);
    }
    request
}

/// Starts a prompt that is new, or that forks from an earlier text. The last of the schemas is for the solo engine.
fn arrive(rig: &mut Rig, texts: &mut Vec<Vec<u32>>, budgets: &[Budget], schemas: &[Constraint; 2]) -> Started {
    let mut prompt = texts[texts.len().saturating_sub(4)..].choose(&mut rig.rng).unwrap().clone();
    let (kept, added) = (rig.rng.random_bool(0.6).then(|| rig.rng.random_range(60..150)), rig.rng.random_range(1..90));
    prompt.truncate(kept.unwrap_or(0));
    prompt.extend(rig.text(added));
    texts.push(prompt.clone());
    let (mut request, has_schema) = (random_request(rig, budgets, texts.len() as u64), rig.rng.random_bool(0.1));
    (request.constraint, request.ignore_eos) = (has_schema.then(|| schemas[0].clone()), !has_schema);
    let mut started = rig.start(prompt, request);
    started.request.constraint = has_schema.then(|| schemas[1].clone());
    started
}

/// Starts runs that are admitted with one page each and grow to four, which the pool cannot hold. None of them fails.
fn crowd(rig: &mut Rig, runs: usize) -> Vec<Started> {
    loop {
        let (prompt, request) = (rig.text(5), request(220));
        if rig.solo.generate(&prompt, &request, |_| ControlFlow::Continue(())).unwrap().tokens.len() == 220 {
            return (0..runs).map(|_| rig.start(prompt.clone(), request.clone())).collect();
        }
    }
}

/// Runs keep arriving until every slot has been wanted, and some have been swapped, resumed and drafted, and have failed if
/// the target is fragile. If chance does not fill the pool, a crowd does.
fn check_random_runs(setup: &Setup, cache_memory: u64, seed: u64) {
    // A card is quick enough for many more.
    let least = variable("DRAFTREE_TEST_RUNS").map_or(if on_gpu() { 200 } else { 12 }, |runs| runs.parse().unwrap());
    let mut rig = Rig::new(setup, CONTEXT, cache_memory);
    rig.rng = StdRng::seed_from_u64(seed);
    let schemas = [&rig.engine, &rig.solo].map(|engine| engine.json_schema(SCHEMA).unwrap());
    let budgets = [Budget::Nodes(0), Budget::Nodes(3), setup.budget, setup.budget];
    let (mut live, mut texts) = (Vec::<Started>::new(), vec![rig.text(140)]);
    let [mut ended, mut most_live, mut failed, mut resumed, mut drafted] = [0; 5];
    loop {
        let swaps = rig.engine.occupancy().swaps;
        let counts = format!("{ended} ended, {swaps} swaps, {failed} failed, {resumed} resumed, {drafted} drafted");
        let has_seen_all = swaps > 0
            && drafted > 0
            && (resumed > 0 || cache_memory == 0)
            && (failed > 0 || !setup.model.contains("fragile"));
        let is_enough = has_seen_all && most_live >= setup.parallel && ended + live.len() >= least;
        if is_enough && live.is_empty() {
            println!("{counts}");
            return rig.expect_all_free();
        }
        assert!(ended < least + 400, "{counts}");
        if swaps == 0 && ended >= least {
            if live.is_empty() {
                live = crowd(&mut rig, setup.parallel);
            }
        } else if !is_enough && live.len() <= setup.parallel && rig.rng.random_bool(0.3) {
            for _ in 0..rig.rng.random_range(1..=setup.parallel + 1 - live.len()) {
                live.push(arrive(&mut rig, &mut texts, &budgets, &schemas));
            }
        }
        most_live = most_live.max(live.len());
        if !live.is_empty() && rig.rng.random_bool(0.01) {
            let leaving = live.remove(rig.rng.random_range(0..live.len()));
            rig.rng.random::<bool>().then(|| rig.engine.finish(leaving.run));
        }
        rig.engine.advance();
        assert!(rig.engine.cache_bytes() <= cache_memory);
        for started in Vec::from_iter(live.extract_if(.., |started| rig.collect(started))) {
            let (prompt, answer) = (started.prompt.clone(), rig.complete(started));
            ended += 1;
            failed += usize::from(matches!(answer.finish, Finish::Error(_)));
            resumed += usize::from(answer.stats.cached_tokens > 0);
            drafted += usize::from(answer.stats.accepted() > 0);
            texts.push([prompt, answer.tokens].concat());
        }
    }
}

#[test]
fn with_dflash_and_runs_that_fail() {
    let sandbox = Sandbox::new();
    // On the CPU, the test of attention alone has the 33 runs, as its model is far smaller.
    let slots = if on_gpu() || variable("DRAFTREE_TEST_RUNS").is_some() { 33 } else { 5 };
    check_random_runs(&setup(&fragile_target(&sandbox), DFLASH, slots), 16 << 20, 1);
}

#[test]
fn with_dflash_under_auto_and_little_cache_memory() {
    let mut setup = setup(TARGET, DFLASH, 4);
    setup.budget = Budget::Auto;
    check_random_runs(&setup, 4 << 20, 2);
}

#[test]
fn with_the_mtp_head_and_q8_0_and_runs_that_fail() {
    let sandbox = Sandbox::new();
    let mut setup = setup(&fragile_target(&sandbox), "mtp", 4);
    setup.cache_type = CacheType::Q8_0;
    check_random_runs(&setup, 16 << 20, 3);
}

#[test]
fn with_a_small_model_across_a_split_and_no_cache() {
    let sandbox = Sandbox::new();
    let mut setup = setup(TARGET, shallow_target(&sandbox).to_str().unwrap(), 4);
    (setup.devices, setup.split) = (vec![setup.devices[0], "cpu".parse().unwrap()], vec![5, 3]);
    setup.draft_device = setup.devices[0];
    check_random_runs(&setup, 0, 4);
}

#[test]
fn with_attention_alone_and_lookup_and_q4_0() {
    let sandbox = Sandbox::new();
    let model =
        Patch::of("tests/fixtures/qwen3.gguf").set("qwen3.context_length", 1024_u32).save(&sandbox, "long.gguf");
    let mut setup = setup(model.to_str().unwrap(), "ngram", 33);
    setup.cache_type = CacheType::Q4_0;
    check_random_runs(&setup, 200 << 10, 5);
}
