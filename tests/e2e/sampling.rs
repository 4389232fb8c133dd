//! Samples follow the target's own distribution, and no draft moves them.

use std::collections::HashSet;

use crate::batch::{FIBONACCI, Line, count, expect_plain, line, run_batch};
use crate::harness::{DFLASH, Finish, Sandbox, TARGET, integers, logprobs};

/// The tiny target is unsure how to go on from here.
const OPEN: &str = "def to_dict(self):\n    return {";

#[test]
fn each_seed_gives_the_plain_sample_and_the_draft_anticipates_it() {
    let sandbox = Sandbox::new();
    let lines: Vec<Line> =
        (0..24).map(|seed| line(FIBONACCI, &format!("-n 24 --temperature 1 --seed {seed}"))).collect();
    let command = || {
        let mut command = sandbox.run(TARGET, DFLASH);
        command.args(["--budget", "15"]);
        command
    };
    let documents = expect_plain(&sandbox, command, &lines, &[""]).concat();
    let texts: HashSet<String> = documents.iter().map(|document| document["text"].to_string()).collect();
    assert!(texts.len() > 20, "{texts:?}");
    let total = |name| documents.iter().map(|document| count(document, name)).sum::<u64>();
    assert!(2 * total("accepted") > total("steps"));
}

#[test]
fn first_tokens_pass_a_chi_square_test_against_the_softmax() {
    const DRAWS: usize = 800;
    let sandbox = Sandbox::new();
    // Flags, temperature, top-k, top-p and min-p.
    let settings = [
        ("--temperature 1", 1.0, 4096, 1.0, 0.0),
        ("--temperature 0.7 --top-k 12 --top-p 0.9", 0.7, 12, 0.9, 0.0),
        ("--temperature 1.5 --min-p 0.25", 1.5, 4096, 1.0, 0.25),
    ];
    let mut lines = vec![line(OPEN, "-n 1 --logprobs 256")];
    for (flags, ..) in settings {
        lines.extend((0..DRAWS).map(|seed| line(OPEN, &format!("-n 1 --seed {seed} {flags}"))));
    }
    let documents = run_batch(&sandbox, &mut sandbox.run(TARGET, "none"), &lines);
    let best = logprobs(&documents[0]["logprobs"]).remove(0);

    for ((flags, temperature, top_k, top_p, min_p), documents) in settings.into_iter().zip(documents[1..].chunks(DRAWS))
    {
        let mut odds: Vec<f64> = best.iter().take(top_k).map(|(_, logprob)| (logprob / temperature).exp()).collect();
        let filtered = flags != "--temperature 1";
        if filtered {
            let (floor, mut room) = (min_p * odds[0], top_p * odds.iter().sum::<f64>());
            odds.retain(|&weight| {
                let kept = room > 0.0 && weight >= floor;
                room -= weight;
                kept
            });
            let total: f64 = odds.iter().sum();
            odds.iter_mut().for_each(|weight| *weight /= total);
        }
        let draws: Vec<u64> = documents.iter().map(|document| integers(&document["tokens"])[0]).collect();
        let seen = |rank: usize| draws.iter().filter(|&&token| token == best[rank].0).count() as f64;
        let mut cells: Vec<(f64, f64)> =
            odds.iter().enumerate().map(|(rank, odds)| (seen(rank), odds * DRAWS as f64)).collect();
        if filtered {
            assert_eq!(cells.iter().map(|cell| cell.0).sum::<f64>(), DRAWS as f64, "{flags} let a token through");
        } else {
            cells.retain(|cell| cell.1 >= 8.0);
            cells
                .push(cells.iter().fold((DRAWS as f64, DRAWS as f64), |rest, cell| (rest.0 - cell.0, rest.1 - cell.1)));
        }
        let statistic: f64 = cells.iter().map(|(seen, expected)| (seen - expected).powi(2) / expected).sum();
        // Wilson and Hilferty's form of the 99.9th percentile.
        let freedom = cells.len() as f64 - 1.0;
        let critical = freedom * (1.0 - 2.0 / (9.0 * freedom) + 3.09 * (2.0 / (9.0 * freedom)).sqrt()).powi(3);
        assert!(freedom >= 2.0 && statistic < critical, "{flags}: {statistic} against {critical}, {cells:?}");
    }
}

#[test]
fn a_drawn_seed_is_reported_and_repeats_the_run() {
    let sandbox = Sandbox::new();
    let arguments = line(FIBONACCI, "-n 20 --temperature 1.2");
    let outcome = sandbox.run(TARGET, DFLASH).args(&arguments).arg("--json").finish().expect_code(0);
    let first = outcome.document();
    let seed = first["settings"]["seed"].as_u64().unwrap();
    outcome.expect_says(&[&format!("seed {seed}")]);
    assert!(seed < 1 << 53);
    let later =
        run_batch(&sandbox, sandbox.run(TARGET, "none").args(&arguments), &[vec![format!("--seed={seed}")], vec![]]);
    assert_eq!(later[0]["tokens"], first["tokens"]);
    assert_ne!(later[1]["settings"]["seed"], seed);
}
