//! Faults that other engines have shipped with their batching.

use super::*;
use crate::harness::{DFLASH, TARGET, on_gpu};

#[test]
fn short_runs_that_come_and_go_never_take_a_long_ones_slot() {
    let mut rig = Rig::new(&setup(TARGET, DFLASH, 2), 512, 0);
    let mut long = rig.ask(20, 120);
    for _ in 0..4 {
        let short = rig.ask(9, 4);
        rig.complete(short);
        assert!(!rig.collect(&mut long));
    }
    rig.complete(long);
}

#[test]
fn when_the_first_of_three_drafted_runs_ends_the_others_keep_their_own_paths_and_guesses() {
    for draft in [DFLASH, "mtp"] {
        let mut rig = Rig::new(&setup(TARGET, draft, 3), 512, 0);
        let prompts =
            ["import os", CODE, "def __init__(self"].map(|text| rig.engine.encode(Prompt::Raw(text)).unwrap());
        let runs = Vec::from_iter(
            prompts.iter().zip([3, 40, 40]).map(|(prompt, tokens)| rig.start(prompt.clone(), request(tokens))),
        );
        let together = Vec::from_iter(runs.into_iter().map(|run| rig.complete(run).stats));
        // A draft that mixed its runs up would change no token, but it would guess worse.
        for (prompt, together) in prompts.into_iter().zip(together).skip(1) {
            let alone = rig.start(prompt, request(40));
            let alone = rig.complete(alone).stats;
            assert!(alone.accepted_by.draft > 0, "{draft}: {alone:?}");
            assert!(
                together.steps().abs_diff(alone.steps()) <= usize::from(on_gpu()),
                "{draft}: {together:?}, {alone:?}"
            );
        }
    }
}

#[test]
fn a_slot_keeps_nothing_of_its_last_run() {
    for draft in [DFLASH, "mtp"] {
        let mut rig = Rig::new(&setup(TARGET, draft, 1), 256, 0);
        for run in [rig.ask(100, 30), rig.ask(1, 12)] {
            rig.complete(run);
        }
    }
}

#[test]
fn two_runs_that_outgrow_the_pool_together_take_turns() {
    let mut rig = Rig::new(&setup(TARGET, DFLASH, 2), 512, 0);
    let runs = [rig.ask(200, 200), rig.ask(200, 200)];
    assert_eq!(rig.engine.occupancy().running, 2);
    assert_eq!(runs.map(|run| rig.complete(run).stats.swaps), [0, 1]);
    rig.expect_all_free();
}

#[test]
fn a_short_prompt_is_answered_while_a_long_one_is_read_and_many_cannot_starve_that() {
    let mut rig = Rig::new(&setup(TARGET, "none", 2), 20 * 256 + 64, 0);
    let mut long = rig.ask(20 * 256, 1);
    rig.engine.advance();
    let short = rig.ask(10, 3);
    rig.complete(short);
    assert!(!rig.collect(&mut long) && long.run.is_prefilling());
    drop(long);

    let mut long = rig.ask(3 * 256, 1);
    let has_ended = (0..16).any(|_| {
        let short = rig.ask(10, 1);
        rig.complete(short);
        rig.collect(&mut long)
    });
    assert!(has_ended);
}

#[test]
fn a_run_that_needs_the_whole_pool_is_not_starved_by_small_ones() {
    let mut rig = Rig::new(&setup(TARGET, "none", 3), 640, 0);
    let (mut small, mut large) = (vec![rig.ask(130, 99), rig.ask(130, 99)], rig.ask(630, 1));
    // Two small runs are always in progress, as long as new ones are admitted.
    let rounds = (0..20).position(|_| {
        small.push(rig.ask(130, 99));
        small.remove(0);
        rig.engine.advance();
        rig.collect(&mut large) || !large.run.is_waiting()
    });
    assert!(rounds.is_some_and(|rounds| (8..=10).contains(&rounds)), "{rounds:?}");
    drop(small);
    rig.complete(large);
}

#[test]
fn runs_that_are_dropped_in_any_state_leave_full_capacity() {
    let mut rig = Rig::new(&setup(TARGET, DFLASH, 2), 512, 64 << 20);
    for passes in [0, 1, 2, 6] {
        let runs = [300, 20, 20].map(|length| rig.ask(length, 100));
        (0..passes).for_each(|_| rig.engine.advance());
        assert_eq!(rig.engine.occupancy().waiting, 1);
        drop(runs);
        rig.expect_all_free();
    }
    let whole = rig.ask(508, 10);
    assert!(matches!(rig.complete(whole).finish, Finish::Context));
}
