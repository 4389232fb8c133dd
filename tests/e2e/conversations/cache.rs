//! Whatever is cached, an answer is that of plain decoding from a cold start. These go through the library, which can
//! give up a request at an exact step. `tests/clients` does the same through the server.

use std::ops::ControlFlow;
use std::sync::Arc;

use draftree::{
    Arithmetic, Budget, CacheType, Conversation, Engine, Generation, Message, Miss, Prompt, Request, Role, Sampling,
    Setup, Silent,
};
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng, rngs::StdRng};

use crate::batch::CODE;
use crate::exact::shallow_target;
use crate::harness::{DFLASH, Sandbox, TARGET, device};
use crate::patch::Patch;

const CONTEXT: usize = 1024;
/// One of the tiny pair's checkpoints takes about 1.7 MB.
const ROOMY: u64 = 64 << 20;
const TIGHT: u64 = 6 << 20;

fn setup(model: &str, draft: &str) -> Setup {
    let mut setup = Setup::default();
    (setup.model, setup.draft, setup.budget) = (model.into(), Some(draft.into()), Budget::Nodes(7));
    (setup.devices, setup.threads) = (vec![device().parse().unwrap()], Some(1));
    setup
}

fn load(setup: &Setup, cache_memory: u64) -> Engine {
    let mut engine = Engine::load(setup, CONTEXT, Arc::new(Silent)).unwrap();
    engine.set_cache_memory(cache_memory);
    engine
}

fn request(max_tokens: usize) -> Request {
    let mut request = Request::default();
    (request.max_tokens, request.logprobs, request.ignore_eos) = (max_tokens, 3, true);
    request
}

fn answer(engine: &mut Engine, prompt: &[u32], request: &Request) -> Generation {
    engine.generate(prompt, request, |_| ControlFlow::Continue(())).unwrap()
}

fn bits(answer: &Generation) -> Vec<(u32, u32)> {
    answer.logprobs.iter().flatten().map(|&(token, logprob)| (token, logprob.to_bits())).collect()
}

/// Extends, forks, shortens, repeats and gives up conversations, with little room for them.
fn check_random_requests(setup: Setup, limit: u64, seed: u64) {
    let mut plain = setup.clone();
    plain.draft = Some("none".into());
    let (mut warm, mut cold, mut rng) = (load(&setup, limit), load(&plain, 0), StdRng::seed_from_u64(seed));
    let words = warm.encode(Prompt::Raw(CODE)).unwrap();
    let (mut texts, mut resumed, mut evicted) = (vec![Vec::new()], 0, 0);
    for number in 0..32 {
        let mut prompt: Vec<u32> = texts[texts.len().saturating_sub(4)..].choose(&mut rng).unwrap().clone();
        let (kept, added) = match rng.random_range(0..8) {
            0 => (0, 150),
            1 => (rng.random_range(0..=prompt.len()), 90),
            2 => (prompt.len() * 3 / 4, 0),
            3 => (prompt.len().saturating_sub(8), 0),
            _ => (prompt.len(), rng.random_range(1..140)),
        };
        prompt.truncate(kept.min(450));
        prompt.extend((0..added.max(usize::from(prompt.is_empty()))).map(|_| words.choose(&mut rng).unwrap()));
        let mut request = request(8);
        request.sampling = rng.random_bool(0.5).then_some(Sampling {
            temperature: 0.9,
            top_k: 40,
            top_p: 1.0,
            min_p: 0.0,
            seed: number,
        });
        request.budget = Some(Budget::Nodes(*[0, 3, 7, 7].choose(&mut rng).unwrap()));
        if rng.random_bool(0.25) {
            let mut run = warm.start(&prompt, &request).unwrap();
            (0..rng.random_range(0..4)).for_each(|_| _ = warm.step(&mut run));
            rng.random_bool(0.7).then(|| warm.finish(run));
            texts.push(prompt);
            continue;
        }
        let got = answer(&mut warm, &prompt, &request);
        request.budget = None;
        let expected = answer(&mut cold, &prompt, &request);
        assert_eq!((&got.tokens, bits(&got)), (&expected.tokens, bits(&expected)), "request {number}: {:?}", got.stats);
        assert!(got.tokens.len() == 8 && warm.cache_bytes() <= limit);
        resumed += usize::from(got.stats.cached_tokens > 0);
        evicted += usize::from(matches!(got.stats.cache_miss, Some(Miss::Evicted { .. })));
        texts.push([prompt, got.tokens].concat());
    }
    // The pages may hold all of the latest texts, but not the first ones too.
    let is_lost =
        |text: &Vec<u32>| matches!(answer(&mut warm, text, &request(1)).stats.cache_miss, Some(Miss::Evicted { .. }));
    assert!(resumed >= 5, "{resumed} resumed");
    assert!(limit == ROOMY || evicted > 0 || texts[1..].iter().any(is_lost), "nothing was evicted");
}

#[test]
fn random_requests_get_their_cold_answers_with_dflash() {
    check_random_requests(setup(TARGET, DFLASH), TIGHT, 1);
}

/// The CPU has no int8, so that part counts only on a card.
#[test]
fn random_requests_get_their_cold_answers_with_the_mtp_head_q8_0_and_int8() {
    let mut setup = setup(TARGET, "mtp");
    (setup.cache_type, setup.prefill) = (CacheType::Q8_0, Some(Arithmetic::Int8));
    check_random_requests(setup, TIGHT, 2);
}

#[test]
fn random_requests_get_their_cold_answers_with_a_small_model_across_a_split() {
    let sandbox = Sandbox::new();
    let mut setup = setup(TARGET, shallow_target(&sandbox).to_str().unwrap());
    (setup.devices, setup.split) = (vec![setup.devices[0], "cpu".parse().unwrap()], vec![5, 3]);
    setup.draft_device = setup.devices[0];
    check_random_requests(setup, ROOMY, 3);
}

#[test]
fn random_requests_get_their_cold_answers_with_lookup_and_a_mixed_cache() {
    let mut setup = setup(TARGET, "ngram");
    setup.cache_type = CacheType::Q8_0_Q4_0;
    check_random_requests(setup, TIGHT, 4);
}

#[test]
fn random_requests_get_their_cold_answers_from_attention_alone() {
    let sandbox = Sandbox::new();
    let model =
        Patch::of("tests/fixtures/qwen3.gguf").set("qwen3.context_length", 1024_u32).save(&sandbox, "long.gguf");
    check_random_requests(setup(model.to_str().unwrap(), model.to_str().unwrap()), 96 << 10, 5);
}

/// A draft whose caches were not restored would change no token, but it would guess worse.
/// Blocks move in runs of 16. These texts need more than one, and part inside the first.
#[test]
fn long_conversations_that_displace_each_other_come_back_whole() {
    let mut engine = Engine::load(&setup(TARGET, DFLASH), 2 * CONTEXT, Arc::new(Silent)).unwrap();
    engine.set_cache_memory(ROOMY);
    let (words, mut rng) = (engine.encode(Prompt::Raw(CODE)).unwrap(), StdRng::seed_from_u64(6));
    let mut text = |length| Vec::from_iter((0..length).map(|_| *words.choose(&mut rng).unwrap()));
    let start = text(200);
    let prompts = [1100, 1000].map(|length| [start.clone(), text(length)].concat());
    let cold = prompts.each_ref().map(|prompt| answer(&mut engine, prompt, &request(4)));
    for (prompt, cold) in prompts.iter().zip(&cold).cycle().take(4) {
        let again = answer(&mut engine, prompt, &request(4));
        assert!(cold.stats.cached_tokens == 0 && again.stats.cached_tokens > 1100, "{:?}", again.stats);
        assert_eq!((bits(&again), &again.stats.step_tokens), (bits(cold), &cold.stats.step_tokens));
    }
}

#[test]
fn after_a_resume_each_draft_takes_the_steps_of_a_cold_run() {
    let sandbox = Sandbox::new();
    for draft in [DFLASH, "mtp", shallow_target(&sandbox).to_str().unwrap()] {
        let (mut engine, mut request) = (load(&setup(TARGET, draft), ROOMY), request(48));
        request.lookup = Some(false);
        let text = format!("{}{CODE}", "def add(a, b):\n    return a + b\n\n".repeat(12));
        let prompt = engine.encode(Prompt::Raw(&text)).unwrap();
        let cold = answer(&mut engine, &prompt, &request);
        answer(&mut engine, &[70; 300], &request);
        let warm = answer(&mut engine, &prompt, &request);
        assert!(cold.stats.cached_tokens == 0 && warm.stats.cached_tokens + 80 > prompt.len(), "{:?}", warm.stats);
        assert!(cold.stats.accepted() > 8, "{draft}");
        assert_eq!(warm.stats.step_tokens, cold.stats.step_tokens, "{draft}");
    }
}

#[test]
fn a_later_turn_reads_little_again_even_where_the_template_rewrites_the_last_answer() {
    let mut setup = setup(TARGET, DFLASH);
    setup.chat_template = Some(std::fs::read_to_string("tests/clients/templates/xml.jinja").unwrap());
    let (mut engine, mut conversation) =
        (Engine::load(&setup, 4096, Arc::new(Silent)).unwrap(), Conversation::default());
    engine.set_cache_memory(ROOMY);
    conversation.think = Some(true);
    let (mut earlier, mut rewritten) = (Vec::new(), 0);
    for (turn, role) in [Role::User, Role::Tool, Role::Tool, Role::User, Role::User].into_iter().enumerate() {
        conversation.messages.push(Message::new(role, format!("{turn}, ").repeat(200)));
        let prompt = engine.encode_chat(&conversation).unwrap();
        let stats = answer(&mut engine, &prompt.tokens, &prompt.request(&request(4))).stats;
        let shared = earlier.iter().zip(&prompt.tokens).take_while(|(old, new)| old == new).count();
        assert!(shared - stats.cached_tokens <= 128, "turn {turn} shares {shared}: {stats:?}");
        rewritten += usize::from(shared + 512 < earlier.len());
        let mut reply = Message::new(Role::Assistant, "ok");
        (reply.reasoning, earlier) = (Some("because".into()), prompt.tokens);
        conversation.messages.push(reply);
    }
    assert_eq!(rewritten, 1, "the template drops the reasoning of a tool loop at the next question");
}

#[test]
fn two_hundred_conversations_stay_under_the_limit_and_keep_their_common_start() {
    let (mut engine, mut held) = (load(&setup(TARGET, "ngram"), TIGHT), Vec::new());
    for number in 0..200 {
        let mut conversation = Conversation::default();
        let (system, question) = ("1, 2, ".repeat(22), format!("{number}, {}", "3, ".repeat(26)));
        conversation.messages = vec![Message::new(Role::System, system), Message::new(Role::User, question)];
        let prompt = engine.encode_chat(&conversation).unwrap();
        let stats = answer(&mut engine, &prompt.tokens, &prompt.request(&request(1))).stats;
        assert_eq!(stats.cached_tokens, if number == 0 { 0 } else { 128 }, "conversation {number}");
        held.push(engine.cache_bytes());
    }
    assert!(held[10..].iter().all(|bytes| (TIGHT / 2..=TIGHT).contains(bytes)), "{held:?}");
}
