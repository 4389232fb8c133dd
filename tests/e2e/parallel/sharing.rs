//! What runs read only once.

use super::*;
use crate::harness::{DFLASH, TARGET};

const ROOMY: u64 = 64 << 20;

#[test]
fn runs_that_arrive_together_read_their_common_start_once_and_hold_it_once() {
    let mut rig = Rig::new(&setup(TARGET, DFLASH, 4), 512, ROOMY);
    let start = rig.text(330);
    let runs = [70, 30, 0, 45].map(|own| {
        let prompt = [start.clone(), rig.text(own)].concat();
        rig.start(prompt, request(24))
    });
    // Four copies of the start would not fit.
    assert!((0..6).any(|_| (rig.engine.advance(), rig.engine.occupancy().running == 4).1));
    assert_eq!(runs.map(|run| rig.complete(run).stats.cached_tokens), [0, 320, 256, 320]);
}

#[test]
fn short_prompts_share_one_pass_and_their_answers_each_step() {
    let mut rig = Rig::new(&setup(TARGET, "none", 8), 512, 0);
    let mut runs = [1, 40, 7, 33, 64, 2, 65, 19].map(|length| rig.ask(length, 5));
    (0..5).for_each(|_| rig.engine.advance());
    assert!(runs.iter_mut().all(|run| rig.collect(run)));
    runs.into_iter().for_each(|run| _ = rig.complete(run));
}

#[test]
fn a_second_question_about_one_document_reuses_most_of_it() {
    let mut rig = Rig::new(&setup(TARGET, "none", 1), 1400, ROOMY);
    let document = rig.text(1200);
    let [first, second] = [(); 2].map(|()| [document.clone(), rig.text(150)].concat());
    rig.engine.generate(&first, &request(1), |_| ControlFlow::Continue(())).unwrap();
    let second = rig.start(second, request(4));
    assert_eq!(rig.complete(second).stats.cached_tokens, 1024);
}

#[test]
fn a_fixed_budget_is_each_runs_own_and_is_cut_only_to_fit_the_pass() {
    let mut setup = setup(TARGET, DFLASH, 5);
    setup.budget = Budget::Nodes(63);
    let mut rig = Rig::new(&setup, 512, 0);
    for (count, nodes) in [(4, 4 * 63), (5, 256 - 5)] {
        let runs = Vec::from_iter((0..count).map(|_| rig.ask(9, 2)));
        assert_eq!(runs.into_iter().map(|run| rig.complete(run).stats.drafted()).sum::<usize>(), nodes);
    }
}

/// The target as its own draft costs too much for a crowd, so it rests. It guesses right only if it has read the whole text.
#[test]
fn a_draft_that_rested_through_the_end_of_a_prompt_reads_it_when_it_wakes() {
    let mut setup = setup(TARGET, TARGET, 8);
    setup.budget = Budget::Auto;
    let mut rig = Rig::new(&setup, 1024, ROOMY);
    let crowd = |rig: &mut Rig| [10, 20, 30, 64, 70, 90, 127].map(|length| rig.ask(length, 6));
    crowd(&mut rig).into_iter().for_each(|run| _ = rig.complete(run));
    // Nothing has been learnt about chains, so this run verifies guesses once the crowd has left.
    let (others, prompt, mut chain) = (crowd(&mut rig), rig.text(100), request(40));
    chain.chain = true;
    let last = rig.start(prompt, chain);
    others.into_iter().for_each(|run| _ = rig.complete(run));
    let stats = rig.complete(last).stats;
    assert!(stats.drafted() > 0 && stats.accepted() == stats.drafted(), "{stats:?}");
}
