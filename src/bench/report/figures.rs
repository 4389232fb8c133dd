//! The figures of one set in one mode. Rows that failed count in none of them.

use std::collections::BTreeMap;

use serde::Serialize;

use super::cells::{self, NONE};
use crate::bench::jsonl::Object;
use crate::bench::merge::{Answer, Prompt};
use crate::bench::row::Mode;
use crate::bench::score::student_t;
use crate::decode::AcceptedBy;

#[derive(Serialize)]
pub struct Figures {
    pub mode: Mode,
    /// Those that did not fail.
    pub prompts: usize,
    pub failed: usize,
    pub steps: usize,
    /// All tokens over all decoding time.
    pub tokens_per_second: Option<f64>,
    /// Over the `compared` prompts.
    pub speedup: Option<f64>,
    /// At 95% confidence.
    pub speedup_interval: Option<[f64; 2]>,
    pub tokens_per_step: Option<f64>,
    pub tree_size: Option<f64>,
    /// Totals. Null if a row does not say.
    pub accepted_by: AcceptedBy,
    pub correct: usize,
    pub graded: usize,
    /// Answers whose code was not run.
    pub not_run: usize,
    pub cut_off: usize,
    pub equal_to_plain: usize,
    /// The prompts that plain decoding answered too.
    pub compared: usize,
    /// Totals.
    pub phases_ms: Object,
    /// How many steps kept each number of tokens.
    pub histogram: BTreeMap<u16, usize>,
}

impl Figures {
    pub fn new(prompts: &[&Prompt], mode: Mode) -> Self {
        let rows: Vec<&Answer> = prompts.iter().filter_map(|prompt| prompt.good_answer(mode)).collect();
        let pairs = prompts.iter().filter_map(|prompt| prompt.good_answer(mode).zip(prompt.good_answer(Mode::Plain)));
        let pairs: Vec<_> = pairs.filter(|_| mode != Mode::Plain).collect();
        let count = |test: fn(&Answer) -> bool| rows.iter().filter(|row| test(row)).count();
        let total = |value: fn(&Answer) -> f64| rows.iter().map(|row| value(row)).sum::<f64>();
        let (tokens, steps) = (total(Answer::decoded), total(|row| row.step_tokens.len() as f64));
        let (speedup, speedup_interval) = speed_ratio(&pairs);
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
            prompts: rows.len(),
            failed: prompts.iter().filter(|prompt| prompt.answer(mode).is_some()).count() - rows.len(),
            steps: steps as usize,
            tokens_per_second: ratio(tokens * 1e3, total(|row| row.decode_ms)).filter(|_| steps > 0.0),
            speedup,
            speedup_interval,
            tokens_per_step: ratio(tokens, steps),
            tree_size: ratio(total(|row| row.drafted as f64), steps),
            accepted_by: rows.iter().fold(AcceptedBy::default(), |sum, row| sum.plus(row.accepted_by)),
            correct: count(|row| row.correct == Some(true)),
            graded: count(|row| row.correct.is_some()),
            not_run: count(|row| row.correct.is_none() && row.is_code),
            cut_off: count(|row| row.is_cut_off),
            equal_to_plain: pairs.iter().filter(|(row, plain)| row.tokens == plain.tokens).count(),
            compared: pairs.len(),
            phases_ms: phases_ms.into_iter().map(|(name, sum)| (name.clone(), sum.into())).collect(),
            histogram,
        }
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
        match (self.correct, self.graded) {
            (_, 0) if self.not_run > 0 => "not run".into(),
            (_, 0) => NONE.into(),
            (correct, graded) => format!("{:.1}% ({correct}/{graded})", 100.0 * correct as f64 / graded as f64),
        }
    }
}

/// The speed of the first answers of these pairs over that of the second, and its 95% interval.
pub fn speed_ratio(pairs: &[(&Answer, &Answer)]) -> (Option<f64>, Option<[f64; 2]>) {
    let timed = pairs.iter().filter(|(own, base)| own.decoded() > 0.0 && base.decoded() > 0.0);
    speedup(&Vec::from_iter(timed.map(|(own, base)| [own.decoded(), own.decode_ms, base.decoded(), base.decode_ms])))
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
