//! The figures of one set in one mode. Rows that failed count in none of them.

use std::collections::BTreeMap;

use serde::Serialize;

use super::cells::{self, NONE, number};
use crate::bench::jsonl::Object;
use crate::bench::merge::{Answer, Prompt};
use crate::bench::row::Mode;
use crate::bench::score::{Score, student_t};
use crate::decode::AcceptedBy;

#[derive(Serialize)]
pub struct Figures {
    pub mode: Mode,
    /// The prompts that have an answer.
    pub prompts: usize,
    /// The rows that did not fail: one for each prompt and sample.
    pub answers: usize,
    pub failed: usize,
    pub steps: usize,
    /// All tokens over all decoding time. Where requests ran at once, this is the speed of each.
    pub tokens_per_second: Option<f64>,
    /// All tokens over the time by the wall clock, prefills included.
    pub total_tokens_per_second: Option<f64>,
    /// The tokens of the prompts over the time to the first new tokens.
    pub prefill_tokens_per_second: Option<f64>,
    /// The mean time to an answer's first token.
    pub first_token_ms: Option<f64>,
    /// The mean length of an answer.
    pub answer_tokens: Option<f64>,
    /// The speed over that of plain decoding, on the `compared` answers.
    pub speedup: Option<f64>,
    /// The 95% interval of the speed-up.
    pub speedup_interval: Option<[f64; 2]>,
    pub tokens_per_step: Option<f64>,
    pub tree_size: Option<f64>,
    /// The accepted nodes of all steps, by who guessed them.
    pub accepted_by: AcceptedBy,
    pub correct: usize,
    pub graded: usize,
    /// The mean, over prompts, of the share of right answers.
    pub score: Option<f64>,
    /// The 95% interval of the score.
    pub score_interval: Option<[f64; 2]>,
    pub pass_at: Option<Object>,
    /// Answers whose code was not run.
    pub not_run: usize,
    pub cut_off: usize,
    pub equal_to_plain: usize,
    /// The answers that plain decoding gave too.
    pub compared: usize,
    /// The time of each phase, over all steps.
    pub phases_ms: Object,
    /// How many steps kept each number of tokens.
    pub histogram: BTreeMap<u16, usize>,
}

/// One prompt's answers, each beside the one that it is held against.
pub type Pairs<'a> = Vec<(&'a Answer, &'a Answer)>;

/// Pairs the samples that both prompts have, each in its own mode.
pub fn pairs<'a>((own, mode): (&'a Prompt, Mode), (other, base): (&'a Prompt, Mode)) -> Pairs<'a> {
    own.good_answers(mode).filter_map(|answer| Some((answer, other.good_answer(base, answer.sample)?))).collect()
}

impl Figures {
    pub fn new(prompts: &[&Prompt], mode: Mode) -> Self {
        let rows: Vec<&Answer> = prompts.iter().flat_map(|prompt| prompt.good_answers(mode)).collect();
        let speculating = prompts.iter().filter(|_| mode != Mode::Plain);
        let pairs: Vec<Pairs<'_>> = speculating.map(|&prompt| pairs((prompt, mode), (prompt, Mode::Plain))).collect();
        let count = |test: fn(&Answer) -> bool| rows.iter().filter(|row| test(row)).count();
        let total = |value: fn(&Answer) -> f64| rows.iter().map(|row| value(row)).sum::<f64>();
        let (tokens, steps) = (total(|row| row.decoded.into()), total(|row| row.step_tokens.len() as f64));
        // A server that reports no usage leaves its tokens uncounted.
        let generated = (count(|row| row.generated == 0) == 0).then(|| total(|row| row.generated.into()));
        let prefilled: Option<f64> = rows.iter().map(|row| row.prefilled.map(f64::from)).sum();
        let (speedup, speedup_interval) = speed_ratio(&pairs);
        let score = Score::new(prompts.iter().map(|prompt| prompt.tally(mode)));
        let (mut phases_ms, mut histogram) = (Vec::<(&String, f64)>::new(), BTreeMap::new());
        for (name, time) in rows.iter().flat_map(|row| row.phases_ms()) {
            match phases_ms.iter_mut().find(|(known, _)| *known == name) {
                Some((_, sum)) => *sum += time,
                None => phases_ms.push((name, time)),
            }
        }
        rows.iter().flat_map(|row| &row.step_tokens).for_each(|&kept| *histogram.entry(kept).or_default() += 1);
        Self {
            mode,
            prompts: prompts.iter().filter(|prompt| prompt.good_answers(mode).next().is_some()).count(),
            answers: rows.len(),
            failed: prompts.iter().map(|prompt| prompt.answers_in(mode).len()).sum::<usize>() - rows.len(),
            steps: steps as usize,
            tokens_per_second: ratio(tokens * 1e3, total(|row| row.decode_ms)).filter(|_| tokens > 0.0),
            total_tokens_per_second: generated.and_then(|tokens| ratio(tokens * 1e3, total(|row| row.wall_ms))),
            prefill_tokens_per_second: prefilled.and_then(|tokens| ratio(tokens * 1e3, total(|row| row.prefill_ms))),
            first_token_ms: ratio(total(|row| row.prefill_ms), rows.len() as f64),
            answer_tokens: generated.and_then(|tokens| ratio(tokens, rows.len() as f64)),
            speedup,
            speedup_interval,
            tokens_per_step: ratio(tokens, steps),
            tree_size: ratio(total(|row| row.drafted as f64), steps),
            accepted_by: rows.iter().fold(AcceptedBy::default(), |sum, row| sum.plus(row.accepted_by)),
            correct: count(|row| row.correct == Some(true)),
            graded: count(|row| row.correct.is_some()),
            score: score.as_ref().map(|score| score.mean),
            score_interval: score.as_ref().map(|score| score.interval),
            pass_at: score.as_ref().map(Score::pass_at_by_name),
            not_run: count(|row| row.correct.is_none() && row.is_code),
            cut_off: count(|row| row.is_cut_off),
            equal_to_plain: pairs.iter().flatten().filter(|(row, plain)| row.first_difference(plain).is_none()).count(),
            compared: pairs.iter().map(Vec::len).sum(),
            phases_ms: phases_ms.into_iter().map(|(name, sum)| (name.clone(), sum.into())).collect(),
            histogram,
        }
    }

    pub fn prompts_text(&self) -> String {
        let Self { prompts, failed, .. } = self;
        if *failed > 0 { format!("{prompts} ({failed} failed)") } else { prompts.to_string() }
    }

    pub fn speedup_text(&self) -> Option<String> {
        cells::speedup(self.speedup, self.speedup_interval)
    }

    /// The nodes accepted in a step, as "by the draft + by lookup".
    pub fn sources_text(&self) -> String {
        let each = |nodes: usize| nodes as f64 / self.steps as f64;
        let by = Some(self.accepted_by).filter(|_| self.mode != Mode::Plain && self.steps > 0);
        by.map_or(NONE.into(), |by| format!("{:.2} + {:.2}", each(by.draft), each(by.lookup)))
    }

    pub fn score_text(&self) -> String {
        match self.score {
            None if self.not_run > 0 => "not run".into(),
            None => NONE.into(),
            Some(score) => format!("{:.1}% ({}/{})", 100.0 * score, self.correct, self.graded),
        }
    }

    pub fn score_interval_text(&self) -> String {
        self.score_interval.map_or(NONE.into(), cells::percent_range)
    }

    /// The estimate for the largest k, if there are several samples.
    pub fn pass_at_text(&self) -> String {
        let largest = self.pass_at.as_ref().filter(|all| all.len() > 1).and_then(|all| all.iter().next_back());
        largest
            .map_or(NONE.into(), |(k, estimate)| format!("{}% @{k}", number(estimate.as_f64().map(|it| 100.0 * it), 1)))
    }
}

/// The speed of the first answers of these pairs over that of the second, and its 95% interval.
pub fn speed_ratio(prompts: &[Pairs<'_>]) -> (Option<f64>, Option<[f64; 2]>) {
    let totals = |pairs: &Pairs<'_>| {
        let timed = pairs.iter().filter(|(own, base)| own.decoded > 0 && base.decoded > 0);
        let samples = timed.map(|(own, base)| [own.decoded.into(), own.decode_ms, base.decoded.into(), base.decode_ms]);
        samples.reduce(|sum: Sample, sample| std::array::from_fn(|part| sum[part] + sample[part]))
    };
    speedup(&Vec::from_iter(prompts.iter().filter_map(totals)))
}

fn ratio(top: f64, bottom: f64) -> Option<f64> {
    Some(top / bottom).filter(|ratio| ratio.is_finite())
}

/// A prompt's tokens and time in one mode, and then in the mode that it is held against.
type Sample = [f64; 4];

/// The ratio of the two speeds, and its interval: the jackknife over prompts, on the logarithm, with Student's t.
fn speedup(samples: &[Sample]) -> (Option<f64>, Option<[f64; 2]>) {
    let totals: Sample = std::array::from_fn(|part| samples.iter().map(|sample| sample[part]).sum());
    let without = |sample: &Sample| {
        let [tokens, time, plain_tokens, plain_time] = std::array::from_fn(|part| totals[part] - sample[part]);
        (tokens / time / (plain_tokens / plain_time)).ln()
    };
    let (whole, count) = (without(&[0.0; 4]), samples.len() as f64);
    let mean = samples.iter().map(without).sum::<f64>() / count;
    let squares: f64 = samples.iter().map(|sample| (without(sample) - mean).powi(2)).sum();
    let margin = (samples.len() > 1).then(|| student_t(samples.len() - 1) * (squares * (count - 1.0) / count).sqrt());
    let interval =
        margin.filter(|margin| margin.is_finite()).map(|margin| [whole - margin, whole + margin].map(f64::exp));
    (whole.is_finite().then(|| whole.exp()), interval)
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;

    #[test]
    fn the_interval_holds_the_true_speedup_nineteen_times_in_twenty() {
        let mut random = StdRng::seed_from_u64(1);
        for prompts in [3, 8, 24] {
            let mut covers = || {
                let sample = |_| {
                    let tokens = random.random_range(50.0..250.0);
                    let mut noise = || 1.0 + (0..4).map(|_| random.random_range(-0.15..0.15)).sum::<f64>();
                    [tokens, tokens * 5.0 * noise(), tokens, tokens * 10.0 * noise()]
                };
                let [low, high] = speedup(&(0..prompts).map(sample).collect::<Vec<_>>()).1.unwrap();
                (low..high).contains(&2.0)
            };
            let covered = (0..2000).filter(|_| covers()).count();
            assert!((1850..1950).contains(&covered), "{covered} of 2000 with {prompts} prompts");
        }
    }
}
