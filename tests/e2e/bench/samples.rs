//! Several answers to each prompt, runs that are taken further, and baselines on a part of a set.

use super::*;
use crate::harness::Finish;

/// The seed is drawn, so the temperature is one at which two samples are all but sure to differ.
const SAMPLED: &str = "p.jsonl --temperature 5 --modes plain,tree";

#[test]
fn samples_have_seeds_in_a_row_and_resuming_adds_more() {
    let sandbox = Sandbox::new();
    prompts(&sandbox, 2);
    bench(&sandbox, "p.jsonl --samples 2").finish().expect_refusal(&["--samples", "--temperature"]);
    bench(&sandbox, &format!("{SAMPLED} --out r.jsonl")).finish().expect_code(0);
    for (samples, stored, done) in [(3, 12, "4 of 12"), (2, 12, "8 of 8"), (4, 16, "12 of 16")] {
        let mut command = bench(&sandbox, &format!("{SAMPLED} --samples {samples} --out r.jsonl --json"));
        let set = &command.finish().expect_code(0).expect_says(&[done]).document()["sets"][0];
        let tree = &set["modes"][1];
        assert_eq!([&tree["prompts"], &tree["answers"], &tree["equal_to_plain"]], [2, 2 * samples, 2 * samples]);
        assert_eq!((&set["missing_rows"], rows(sandbox.path("r.jsonl")).len()), (&json!(0), stored));
    }
    let report = draftree(&sandbox, "report r.jsonl").json();
    assert_eq!(
        [&report["duplicates"], &report["sets"][0]["missing_rows"], &report["sets"][0]["settings"]["samples"]],
        [0, 0, 4]
    );

    let all = rows(sandbox.path("r.jsonl"));
    let seed = all[0]["settings"]["seed"].as_u64().unwrap() + 3;
    bench(&sandbox, &format!("{SAMPLED} --seed {seed} --out alone.jsonl")).finish().expect_code(0);
    let sample = |number: u32| Vec::from_iter(all.iter().filter(|row| row["sample"] == number).cloned());
    let tokens = |rows: &[Value]| Vec::from_iter(answers(rows).into_values());
    assert_eq!(tokens(&sample(3)), tokens(&rows(sandbox.path("alone.jsonl"))));
    assert_ne!(tokens(&sample(3)), tokens(&sample(2)));
    // A reader of format 1 would take a later sample for a duplicate.
    assert_eq!([&all[0]["format"], &all[15]["format"]], [1, 2]);
}

/// Writes a file in which each prompt has `samples` answers, of which the first `right[prompt]` are right.
fn write_scores(sandbox: &Sandbox, name: &str, right: &[u32], samples: u32) {
    let mut row = stored_rows().remove(0);
    (row["settings"]["modes"], row["settings"]["samples"]) = (json!(["plain"]), json!(samples));
    let places = (0..right.len()).flat_map(|index| (0..samples).map(move |sample| (index, sample)));
    let rows = places.map(|(index, sample)| {
        (row["id"], row["index"], row["set_size"]) = (json!(index), json!(index), json!(right.len()));
        (row["sample"], row["correct"]) = (json!(sample), json!(sample < right[index]));
        row.clone()
    });
    sandbox.write(name, lines(rows));
}

#[test]
fn pass_at_k_is_the_share_of_all_draws_of_k_that_hold_a_right_answer() {
    const RIGHT: [u32; 6] = [0, 1, 2, 5, 9, 10];
    let sandbox = Sandbox::new();
    write_scores(&sandbox, "r.jsonl", &RIGHT, 10);
    let figures = &draftree(&sandbox, "report r.jsonl").json()["sets"][0]["modes"][0];
    for k in 1..=10 {
        // Each set bit of a draw is a sample that it takes.
        let draws: Vec<u32> = (0..1 << 10).filter(|draw: &u32| draw.count_ones() == k).collect();
        let passing = RIGHT.map(|right| draws.iter().filter(|draw| draw.trailing_zeros() < right).count());
        let expected = passing.iter().sum::<usize>() as f64 / (6 * draws.len()) as f64;
        assert!((figures["pass_at"][k.to_string()].as_f64().unwrap() - expected).abs() < 1e-12, "pass@{k}");
    }
    assert_near(&figures["score"], 0.45);
    // Wilson's interval for 27 of 60 independent answers would be 0.33 to 0.58.
    let [low, high] = [0, 1].map(|end| figures["score_interval"][end].as_f64().unwrap());
    assert!(low < 0.25 && high > 0.7, "{low} to {high}");
    let markdown = draftree(&sandbox, "report r.jsonl --markdown").finish().expect_code(0).stdout;
    assert!(markdown.contains("| 45.0% (27/60) |") && markdown.contains("| 83.3% \\@10 |"), "{markdown}");
}

#[test]
fn a_comparison_says_whether_scores_differ_by_more_than_chance() {
    let sandbox = Sandbox::new();
    // Of 100 problems, the second run solves the first one's 50 and 10 more. The third solves 60 too, but loses 20.
    for (name, solved) in [("a", 0..50), ("b", 0..60), ("c", 20..80)] {
        write_scores(&sandbox, name, &Vec::from_iter((0..100).map(|index| solved.contains(&index).into())), 1);
    }
    let runs = &draftree(&sandbox, "report --compare a b c").json()["sets"][0]["runs"];
    let [b, c] = [1, 2].map(|run| &runs[run]["modes"][0]["against_first"]["score"]);
    // McNemar's exact test gives p = 0.002 for 10 against 0, and p = 0.20 for 30 against 20.
    assert_eq!([&b["beyond_chance"], &c["beyond_chance"]], [true, false]);
    [b, c].iter().for_each(|score| assert_near(&score["difference"], 0.1));
    let table = draftree(&sandbox, "report --compare a b c --markdown").finish().expect_code(0).stdout;
    assert!(table.contains("| +10.0 (+3.3 to +16.3) | yes |") && table.contains("(-4.1 to +23.7) | no |"), "{table}");
}

#[test]
fn a_higher_limit_on_tokens_runs_only_the_answers_that_were_cut_off() {
    let sandbox = Sandbox::new();
    prompts(&sandbox, 3);
    bench(&sandbox, "p.jsonl -n 12 --out whole.jsonl").finish().expect_code(0);
    bench(&sandbox, "p.jsonl -n 5 --out r.jsonl").finish().expect_code(0);
    let mut short = rows(sandbox.path("r.jsonl"));
    short.iter_mut().filter(|row| row["id"] == 2).for_each(|row| row["finish_reason"] = "eos".into());
    sandbox.write("r.jsonl", lines(short));
    bench(&sandbox, "p.jsonl -n 12 --out r.jsonl").finish().expect_code(0).expect_says(&["3 of 9 rows are done"]);
    let (mut all, mut whole) = (rows(sandbox.path("r.jsonl")), rows(sandbox.path("whole.jsonl")));
    whole.retain(|row| row["id"] != 2);
    assert_eq!(answers(&all[9..]), answers(&whole));
    bench(&sandbox, "p.jsonl -n 5 --out r.jsonl").finish().expect_refusal(&["--max-tokens (12, then 5)"]);

    // A run that was killed early has some long answers beside short ones, in whatever order they are merged.
    all.truncate(10);
    for _ in 0..2 {
        all.reverse();
        sandbox.write("part.jsonl", lines(all.clone()));
        let report = draftree(&sandbox, "report part.jsonl").json();
        let set = &report["sets"][0];
        assert_eq!([&report["duplicates"], &set["cut_short"], &set["settings"]["max_tokens"]], [0, 5, 12]);
        assert_near(&set["modes"][0]["answer_tokens"], (12.0 + 5.0 + 5.0) / 3.0);
    }
    all[9]["tokens"][1] = json!(99_999);
    sandbox.write("part.jsonl", lines(all));
    draftree(&sandbox, "report part.jsonl").finish().expect_code(1).expect_says(&["conflicted"]);
    // `grade` too counts only the answer that replaced another.
    let graded = draftree(&sandbox, "grade p.jsonl r.jsonl").finish().expect_code(0);
    assert!(graded.stderr.contains("/2);") && !graded.stderr.contains("pass@"), "{}", graded.stderr);
}

#[test]
fn baselines_run_on_the_first_prompts_only() {
    let sandbox = Sandbox::new();
    prompts(&sandbox, 5);
    for (flag, baselines) in [("--baseline-limit 2", 2), ("--baseline-limit 3", 3)] {
        let run = bench(&sandbox, &format!("p.jsonl {flag} --out r.jsonl")).json();
        for report in [run, draftree(&sandbox, "report r.jsonl").json()] {
            let (set, tree) = (&report["sets"][0], &report["sets"][0]["modes"][2]);
            assert_eq!([0, 1, 2].map(|mode| &set["modes"][mode]["prompts"]), [baselines, baselines, 5]);
            assert_eq!([&tree["compared"], &tree["equal_to_plain"], &set["missing_rows"]], [baselines, baselines, 0]);
        }
        assert_eq!(rows(sandbox.path("r.jsonl")).len(), 5 + 2 * baselines);
    }
    let chain = &bench(&sandbox, "p.jsonl --chain --baseline-limit 1 --out chain.jsonl").json()["sets"][0]["modes"];
    assert_eq!([&chain[0]["prompts"], &chain[1]["prompts"]], [1, 5]);
    assert_eq!(draftree(&sandbox, "report --compare r.jsonl chain.jsonl").json()["sets"][0]["common_prompts"], 5);
}
