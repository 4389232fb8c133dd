//! Several runs in one engine. These go through the library, which can start and give up a run at an exact pass.

mod cards;
mod faults;
mod random;
mod repeats;
mod sharing;

use std::ops::ControlFlow;
use std::sync::Arc;

use draftree::{Budget, Engine, Finish, Generation, Prompt, Request, Run, Setup, Silent};
use rand::seq::IndexedRandom;
use rand::{SeedableRng, rngs::StdRng};

use crate::batch::CODE;
use crate::harness::device;

fn setup(model: &str, draft: &str, parallel: usize) -> Setup {
    let mut setup = Setup::default();
    (setup.model, setup.draft, setup.budget) = (model.into(), Some(draft.into()), Budget::Nodes(7));
    (setup.devices, setup.threads, setup.parallel) = (vec![device().parse().unwrap()], Some(1), parallel);
    setup
}

fn request(max_tokens: usize) -> Request {
    let mut request = Request::default();
    (request.max_tokens, request.logprobs, request.ignore_eos) = (max_tokens, 2, true);
    request
}

/// An engine under test, and one that answers alone, plainly and from a cold start.
struct Rig {
    engine: Engine,
    solo: Engine,
    words: Vec<u32>,
    rng: StdRng,
}

impl Rig {
    fn new(setup: &Setup, context: usize, cache_memory: u64) -> Self {
        let mut plain = setup.clone();
        (plain.draft, plain.parallel) = (Some("none".into()), 1);
        let [mut engine, solo] = [setup, &plain].map(|setup| Engine::load(setup, context, Arc::new(Silent)).unwrap());
        engine.set_cache_memory(cache_memory);
        let words = engine.encode(Prompt::Raw(CODE)).unwrap();
        Self { engine, solo, words, rng: StdRng::seed_from_u64(context as u64) }
    }

    fn text(&mut self, length: usize) -> Vec<u32> {
        (0..length).map(|_| *self.words.choose(&mut self.rng).unwrap()).collect()
    }

    fn start(&mut self, prompt: Vec<u32>, request: Request) -> Started {
        Started { run: self.engine.start(&prompt, &request).unwrap(), prompt, request, streamed: String::new() }
    }

    /// Starts to answer a new text of that length.
    fn ask(&mut self, length: usize, max_tokens: usize) -> Started {
        let prompt = self.text(length);
        self.start(prompt, request(max_tokens))
    }

    fn collect(&mut self, started: &mut Started) -> bool {
        started.streamed += &self.engine.collect(&mut started.run).text;
        started.run.finish().is_some()
    }

    /// Advances all runs until this one has ended, and returns its answer, which must be its solo one.
    #[track_caller]
    fn complete(&mut self, mut started: Started) -> Generation {
        for _ in 0..20_000 {
            if self.collect(&mut started) {
                let Started { run, prompt, mut request, streamed } = started;
                request.budget = None;
                let (got, solo) =
                    (self.engine.finish(run), self.solo.generate(&prompt, &request, |_| ControlFlow::Continue(())));
                assert_eq!(essence(&got), essence(&solo.unwrap()), "a prompt of {}: {:?}", prompt.len(), got.stats);
                assert_eq!(streamed, got.text);
                return got;
            }
            self.engine.advance();
        }
        panic!("a run hangs: {:?}", self.engine.occupancy())
    }

    #[track_caller]
    fn expect_all_free(&mut self) {
        let (slots, now) = (self.engine.parallel(), self.engine.occupancy());
        assert_eq!([now.running, now.waiting, now.swapped, now.used_pages, now.free_slots], [0, 0, 0, 0, slots]);
    }
}

struct Started {
    run: Run,
    prompt: Vec<u32>,
    request: Request,
    streamed: String,
}

/// An answer's tokens, the bits of its log-probabilities, and its end.
fn essence(answer: &Generation) -> (Vec<u32>, Vec<(u32, u32)>, String) {
    let bits = answer.logprobs.iter().flatten().map(|&(token, logprob)| (token, logprob.to_bits()));
    let finish =
        if let Finish::Error(error) = &answer.finish { error.to_string() } else { format!("{:?}", answer.finish) };
    (answer.tokens.clone(), bits.collect(), finish)
}
