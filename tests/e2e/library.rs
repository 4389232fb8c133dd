//! The crate's public surface, used as another program would.

use std::ops::ControlFlow;
use std::sync::{Arc, Mutex};

use draftree::{Budget, Engine, Finish, Monitor, Prompt, Refusal, Request, Setup, Silent};

use crate::harness::{DFLASH, TARGET, read_json};

#[test]
fn one_engine_answers_many_prompts_and_outlives_refusals_and_interruptions() {
    let mut setup = Setup::default();
    (setup.model, setup.draft) = (TARGET.into(), Some(DFLASH.into()));
    (setup.devices, setup.budget) = (vec!["cpu".parse().unwrap()], Budget::Nodes(7));
    let mut engine = Engine::load(&setup, 128, Arc::new(Silent)).unwrap();
    let reference = &read_json("tests/fixtures/expected.json")[0];
    let prompt = engine.encode(Prompt::Raw(reference["prompt"].as_str().unwrap())).unwrap();

    let mut too_large = Request::default();
    too_large.budget = Some(Budget::Nodes(8));
    for (prompt, request) in [(&prompt[..], too_large), (&[4096], Request::default()), (&[], Request::default())] {
        assert!(engine.generate(prompt, &request, |_| unreachable!()).unwrap_err().is::<Refusal>());
    }
    let mut empty = Request::default();
    empty.max_tokens = 0;
    let refusal = engine.generate(&prompt, &empty, |_| unreachable!()).unwrap_err();
    assert_eq!(refusal.to_string(), "Request::max_tokens must be at least 1");
    let cut = engine.generate(&prompt, &Request::default(), |_| ControlFlow::Break(())).unwrap();
    assert!(matches!(cut.finish, Finish::Interrupted) && cut.tokens.len() == 1);

    let mut streamed = String::new();
    let listen = |text: &str| {
        streamed += text;
        ControlFlow::Continue(())
    };
    let whole = engine.generate(&prompt, &Request::default(), listen).unwrap();
    assert!(matches!(whole.finish, Finish::Eos) && whole.stats.accepted() > 0);
    assert_eq!([&whole.text, &streamed], [&reference["text"]; 2]);
}

/// Interrupts once it has been told of so many tokens.
struct Reader {
    told: Mutex<Vec<(usize, usize)>>,
    patience: usize,
}

impl Monitor for Reader {
    fn prompt_progress(&self, done: usize, total: usize) {
        self.told.lock().unwrap().push((done, total));
    }

    fn interrupted(&self) -> bool {
        self.told.lock().unwrap().iter().any(|&(done, _)| done > self.patience)
    }
}

#[test]
fn a_long_prompt_reports_its_progress_and_its_end_even_when_interrupted() {
    let mut setup = Setup::default();
    (setup.model, setup.draft) = (TARGET.into(), Some(DFLASH.into()));
    (setup.devices, setup.budget) = (vec!["cpu".parse().unwrap()], Budget::Nodes(7));
    for (patience, expected) in [(600, &[0, 256, 512, 600][..]), (100, &[0, 256, 600])] {
        let reader = Arc::new(Reader { told: Mutex::default(), patience });
        let mut engine = Engine::load(&setup, 602, reader.clone()).unwrap();
        let answer = engine.generate(&[70; 600], &Request::default(), |_| ControlFlow::Continue(())).unwrap();
        assert_eq!(matches!(answer.finish, Finish::Interrupted), patience < 600);
        assert_eq!(*reader.told.lock().unwrap(), expected.iter().map(|&done| (done, 600)).collect::<Vec<_>>());
    }
}
