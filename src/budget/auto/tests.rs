use std::time::Duration;

use super::Policy;
use super::simulation::{Machine, Run, Talent, Text, Trial};
use crate::decode::{Profile, Sizing, StepContext, Walk};
use crate::draft::DraftTraits;

const HONEST: Talent = Talent { sureness: 0.8, truth: |_, claimed| claimed };
const STRONG: Talent = Talent { sureness: 2.5, ..HONEST };
const WEAK: Talent = Talent { sureness: -1.5, ..HONEST };
/// A greedy target takes the best candidate more often than its probability says.
const MODEST: Talent = Talent { sureness: -0.5, truth: |_, claimed| claimed.sqrt() };
const BOASTFUL: Talent = Talent { sureness: 3.0, truth: |_, claimed| 0.45 * claimed };
const CONFIDENT_AND_WRONG: Talent = Talent { sureness: 8.0, truth: |_, _| 0.0 };
const CLUELESS: Talent = Talent { sureness: -9.0, ..CONFIDENT_AND_WRONG };

const fn block(step: fn(usize) -> f64, first_pass: f64) -> Machine {
    Machine { step, first_pass, further_pass: None }
}

/// The 27B on an H100, as docs/performance.md has it up to 64 rows.
const STAIRS: Machine =
    block(|rows| [6.95, 8.4, 9.7, 12.5, 19.0, 33.0][rows.next_power_of_two().max(8).ilog2() as usize - 3], 1.2);
const FLAT: Machine = block(|_| 10.0, 1.0);
const GENTLE: Machine = block(|rows| 10.0 + 0.1 * rows as f64, 1.0);
const SLOPED: Machine = block(|rows| 10.0 + 0.5 * rows as f64, 1.0);
const STEEP: Machine = block(|rows| 10.0 + 3.0 * rows as f64, 2.0);
/// Each row costs as much as the first, so no tree can pay.
const SHEER: Machine = block(|rows| 10.0 * rows as f64, 2.0);
/// Bound by memory at first and then by arithmetic, with a small model as the draft.
const CPU: Machine = Machine {
    step: |rows| (58.0 + 2.5 * rows as f64).max(9.0 * rows as f64),
    first_pass: 6.0,
    further_pass: Some(5.5),
};
const HEAD: Machine = Machine { first_pass: 0.7, further_pass: Some(0.6), ..STAIRS };
const MACHINES: [(&str, Machine); 8] = [
    ("flat", FLAT),
    ("gentle", GENTLE),
    ("stairs", STAIRS),
    ("sloped", SLOPED),
    ("steep", STEEP),
    ("sheer", SHEER),
    ("cpu", CPU),
    ("head", HEAD),
];

fn mean_nodes(run: &Run) -> f64 {
    run.steps.iter().map(|step| step.1.unwrap_or(0)).sum::<usize>() as f64 / run.steps.len() as f64
}

/// `auto` must have 95% of the speed of the best fixed budget, which is chosen with hindsight.
#[track_caller]
fn expect_near_best(name: &str, trial: &Trial<'_>, chain: bool) -> Run {
    let (run, (budget, best)) = (trial.auto(chain), trial.best_fixed(chain));
    let share = best / run.milliseconds;
    println!("{name}: {share:.3} of budget {budget}, with {:.1} nodes", mean_nodes(&run));
    assert!(share >= 0.95, "{name}");
    run
}

#[test]
fn it_keeps_up_with_the_best_fixed_budget_on_every_curve() {
    let talents = [("honest", HONEST), ("strong", STRONG), ("weak", WEAK), ("modest", MODEST), ("boastful", BOASTFUL)];
    for (seed, (kind, talent)) in (0..).zip(talents) {
        let text = Text::new(1500, talent, seed);
        for (curve, machine) in MACHINES {
            expect_near_best(&format!("{kind}, {curve}"), &Trial { seed, ..Trial::new(&text, machine) }, false);
        }
    }
}

#[test]
fn it_shares_one_budget_as_well_as_the_best_fixed_one_or_none() {
    for (seed, (kind, talent)) in (0..).zip([("honest", HONEST), ("weak", WEAK), ("modest", MODEST)]) {
        for runs in [2, 4, 8, 32] {
            let text = Text::new(runs * 400, talent, seed);
            for (curve, machine) in [("stairs", STAIRS), ("head", HEAD), ("sloped", SLOPED), ("cpu", CPU)] {
                let trial = Trial { seed, runs, ..Trial::new(&text, machine) };
                expect_near_best(&format!("{runs} runs, {kind}, {curve}"), &trial, false);
            }
        }
    }
}

#[test]
fn its_trees_are_about_as_large_as_the_best_fixed_ones() {
    let text = Text::new(2000, HONEST, 5);
    let mut flatter = f64::MAX;
    for machine in [FLAT, GENTLE, SLOPED, STEEP, SHEER] {
        let trial = Trial::new(&text, machine);
        let (nodes, best) = (mean_nodes(&trial.auto(false)), trial.best_fixed(false).0 as f64);
        assert!((0.6..1.6).contains(&((nodes + 1.0) / (best + 1.0))) && nodes < flatter, "{nodes} against {best}");
        flatter = nodes;
    }
}

#[test]
fn it_learns_within_an_answer_of_128_tokens() {
    let texts: Vec<Text> = (0..12).map(|seed| Text::new(128, MODEST, seed)).collect();
    let whole = Text(texts.iter().flat_map(|text| text.0.clone()).collect());
    for (curve, machine) in MACHINES {
        let afresh: f64 = texts.iter().map(|text| Trial::new(text, machine).auto(false).milliseconds).sum();
        let share = Trial::new(&whole, machine).best_fixed(false).1 / afresh;
        assert!(share >= 0.95, "{curve}: {share}");
    }
}

/// That leaves 2% for following the text through the plain steps, which costs nothing here.
#[test]
fn a_draft_that_is_never_right_costs_under_3_percent_however_sure_it_is() {
    for talent in [CONFIDENT_AND_WRONG, CLUELESS, Talent { sureness: 0.0, ..CLUELESS }] {
        let text = Text::new(512, talent, 1);
        for (curve, machine) in MACHINES {
            let trial = Trial::new(&text, machine);
            let share = trial.plain() / trial.auto(false).milliseconds;
            println!("sureness {}, {curve}: {share:.3} of plain", talent.sureness);
            assert!(share >= 0.97, "{curve}");
        }
    }
}

#[test]
fn a_probe_finds_a_draft_that_has_become_good() {
    for before in [CONFIDENT_AND_WRONG, CLUELESS] {
        for (curve, machine) in [("stairs", STAIRS), ("cpu", CPU)] {
            let text = Text([Text::new(600, before, 1).0, Text::new(1000, STRONG, 2).0].concat());
            let run = Trial::new(&text, machine).auto(false);
            let plain = |range: std::ops::Range<usize>| {
                run.steps.iter().filter(|(at, nodes)| range.contains(at) && nodes.is_none()).count()
            };
            assert!(plain(100..600) > 400 && plain(600..1600) < 120, "{curve}");
        }
    }
}

#[test]
fn it_settles_on_chains_if_only_the_best_offer_is_ever_right() {
    let text = Text::new(2000, Talent { truth: |rank, claimed| if rank == 0 { claimed } else { 0.0 }, ..HONEST }, 3);
    let run = expect_near_best("sloped", &Trial::new(&text, SLOPED), false);
    assert!((run.siblings as f64) < 0.03 * mean_nodes(&run) * run.steps.len() as f64, "{}", run.siblings);
}

#[test]
fn it_sizes_chains_too() {
    let text = Text::new(1500, HONEST, 4);
    for (curve, machine) in MACHINES {
        assert_eq!(expect_near_best(curve, &Trial::new(&text, machine), true).siblings, 0);
    }
}

#[test]
fn it_corrects_costs_that_have_changed_since_they_were_measured() {
    let text = Text::new(2000, HONEST, 6);
    let long = Machine { step: |rows| 100.0 + 60.0 * rows as f64, first_pass: 25.0, further_pass: Some(22.0) };
    let cases = [
        ("attention makes rows dear", CPU, long, 8000),
        (
            "attention makes the stairs a slope",
            STAIRS,
            block(|rows| (STAIRS.step)(rows) + 0.5 * rows as f64, 2.0),
            32000,
        ),
        ("attention makes trees lose", SLOPED, block(|rows| 10.0 + 30.0 * rows as f64, 20.0), 32000),
        ("measured on a busy machine", block(|rows| 40.0 + 6.0 * rows as f64, 12.0), GENTLE, 0),
        ("a further pass was measured in a stall", Machine { further_pass: Some(90.0), ..CPU }, CPU, 0),
        ("a first pass was measured in a stall", Machine { first_pass: 40.0, ..STAIRS }, STAIRS, 0),
        ("measured on an idle machine", GENTLE, STEEP, 0),
        (
            "a size was measured in a stall",
            block(|rows| if rows == 16 { 30.0 } else { (GENTLE.step)(rows) }, 1.0),
            GENTLE,
            0,
        ),
    ];
    for (name, measured, machine, context) in cases {
        expect_near_best(name, &Trial { measured, context, ..Trial::new(&text, machine) }, false);
    }
}

#[test]
fn noisy_times_do_not_mislead_it() {
    let text = Text::new(1500, HONEST, 8);
    for (curve, machine) in MACHINES {
        expect_near_best(curve, &Trial { noise: 0.25, ..Trial::new(&text, machine) }, false);
    }
}

#[test]
fn a_long_backlog_keeps_the_draft_at_rest_until_that_has_cost_as_much_as_waking_it() {
    let plain_steps = |runs: usize, backlog: usize| {
        let (mut policy, draft) = (Policy::new(CPU.costs(), None), Some(DraftTraits::default()));
        let context =
            StepContext { runs, profiles: vec![Profile::default(); runs], backlog, draft, ..Default::default() };
        let walks = Vec::from_iter((0..runs).map(|_| Walk { choices: vec![(&[], 0)], ..Walk::default() }));
        let step = (runs, Duration::from_secs_f64((CPU.step)(runs) / 1e3));
        let mut rested = 0;
        while rested < 1000 && !policy.start_step(context.clone()) {
            policy.learn(step, None, &walks);
            rested += 1;
        }
        rested
    };
    assert_eq!([plain_steps(2, 0), plain_steps(2, 20), plain_steps(1, 1000)], [0; 3]);
    // A thousand tokens take the draft about 14 plain steps, and drafting is hoped to save a quarter of each.
    assert!((40..70).contains(&plain_steps(2, 1000)), "{}", plain_steps(2, 1000));
}
