//! Picks a token from a row of logits, by the rule of [`Sampling`], without sorting the vocabulary.

use std::cmp::Ordering;

use super::math;
use super::simd::{Simd, Variant, dispatch};
use crate::backend::{Choice, MAX_TOP, Rule, Selection};
use crate::tree::{Noise, Sampling};

/// Logits that are weighed, or passed over, together.
const RUN: usize = 256;
/// Above any [`Noise::gumbel`].
const NOISE_LIMIT: f32 = 23.0;

#[derive(Clone, Copy, PartialEq)]
struct Token {
    id: u32,
    logit: f32,
}

impl Token {
    /// Best first.
    fn rank(&self, other: &Self) -> Ordering {
        other.logit.partial_cmp(&self.logit).unwrap_or(Ordering::Equal).then(self.id.cmp(&other.id))
    }
}

/// `position` is that of the token to be picked.
pub fn choose(variant: Variant, logits: &mut [f32], selection: &Selection, position: usize) -> Choice {
    if let Rule::SharedNoise(sampling) = selection.rule {
        let noise = Noise::new(sampling.seed, position);
        for (id, logit) in logits.iter_mut().enumerate() {
            *logit = *logit / sampling.temperature + noise.gumbel(id as u32);
        }
    }
    let Some(row) = Row::new(variant, logits) else {
        return Choice { token: 0, top: Vec::new(), range: None };
    };
    let listed = selection.top.min(MAX_TOP);
    let best = row.best(listed.max(1));
    let token = match selection.rule {
        Rule::Sample(sampling) => row.sample(&sampling, Noise::new(sampling.seed, position), best[0]),
        Rule::Greedy | Rule::SharedNoise(_) => best[0],
    };
    let log_total = if listed > 0 { row.total_weight(1.0).ln() as f32 } else { 0.0 };
    let top = best.iter().take(listed).map(|token| (token.id, token.logit - row.highest - log_total)).collect();
    Choice { token: token.id, top, range: Some((row.lowest, row.highest)) }
}

/// Finite logits.
struct Row<'a> {
    variant: Variant,
    logits: &'a [f32],
    /// The highest logit of each run.
    peaks: Vec<f32>,
    lowest: f32,
    highest: f32,
}

impl<'a> Row<'a> {
    fn new(variant: Variant, logits: &'a [f32]) -> Option<Self> {
        let mut peaks = vec![0.0; logits.len().div_ceil(RUN)];
        let lowest = dispatch!(variant, |_simd| {
            for (peak, run) in peaks.iter_mut().zip(logits.chunks(RUN)) {
                *peak = math::reduce(run, f32::MIN, math::larger);
            }
            let lowest = math::reduce(logits, f32::MAX, |a, b| if b < a { b } else { a });
            math::magnitude(logits).is_finite().then_some(lowest)
        })?;
        let highest = peaks.iter().copied().fold(f32::MIN, f32::max);
        Some(Self { variant, logits, peaks, lowest, highest })
    }

    /// The tokens whose logits pass a test, by id. If a logit passes, so must all higher ones.
    fn tokens(&self, passes: impl Fn(f32) -> bool + Copy) -> impl Iterator<Item = Token> {
        let runs = self.logits.chunks(RUN).zip(&self.peaks).zip((0..).step_by(RUN));
        runs.filter(move |&((_, &peak), _)| passes(peak))
            .flat_map(|((run, _), first)| run.iter().zip(first..).map(|(&logit, id)| Token { id, logit }))
            .filter(move |token| passes(token.logit))
    }

    /// The best `count` tokens, in order.
    fn best(&self, count: usize) -> Vec<Token> {
        // If `count` runs reach some height, the tokens that we want do too.
        let floor = match self.peaks.clone() {
            mut peaks if count <= peaks.len() => *peaks.select_nth_unstable_by(count - 1, |a, b| b.total_cmp(a)).1,
            _ => self.lowest,
        };
        let mut best: Vec<Token> = self.tokens(|logit| logit >= floor).collect();
        if count < best.len() {
            best.select_nth_unstable_by(count, Token::rank);
            best.truncate(count);
        }
        best.sort_unstable_by(Token::rank);
        best
    }

    fn total_weight(&self, temperature: f32) -> f64 {
        dispatch!(self.variant, |simd| total_weight(simd, self.logits, self.highest, temperature))
    }

    /// Draws as if there were no top-p. If top-p rejects the winner, it rejects all that rank below it too, so the draw
    /// is repeated among those above. That takes about 1 + ln(1 / p) draws.
    fn sample(&self, sampling: &Sampling, noise: Noise, best: Token) -> Token {
        let scaled = |logit: f32| (logit - self.highest) / sampling.temperature;
        let weight = |token: Token| f64::from(scaled(token.logit).exp());
        let top_k = (1..self.logits.len()).contains(&sampling.top_k).then(|| self.best(sampling.top_k));
        let mass = (sampling.top_p < 1.0).then(|| match &top_k {
            Some(kept) => kept.iter().copied().map(weight).sum(),
            None => self.total_weight(sampling.temperature),
        });
        // The best token that is known to be out, or one that ranks just behind the last that is in.
        let last = top_k.and_then(|kept| kept.last().copied()).unwrap_or(Token { id: u32::MAX, logit: self.lowest });
        let mut bound = Token { id: last.id.saturating_add(1), ..last };
        let ahead_of = |bound: Token| move |token: &Token| token.rank(&bound).is_lt();
        loop {
            let (mut winner, mut record) = (best, noise.gumbel(best.id));
            let (floor, hopeless) = (bound.logit, record - NOISE_LIMIT);
            for token in self.tokens(|logit| logit >= floor && scaled(logit) > hopeless).filter(ahead_of(bound)) {
                let score = scaled(token.logit) + noise.gumbel(token.id);
                let leads = score > record || (score == record && token.id < winner.id);
                if leads && weight(token) >= sampling.min_p.into() {
                    (winner, record) = (token, score);
                }
            }
            let Some(mass) = mass.filter(|_| winner != best) else { return winner };
            let before: f64 = self.tokens(|logit| logit >= winner.logit).filter(ahead_of(winner)).map(weight).sum();
            if before < f64::from(sampling.top_p) * mass {
                return winner;
            }
            bound = winner;
        }
    }
}

/// Runs are added in f64, so that a long tail of small weights is not lost beside a large one.
#[inline(always)]
fn total_weight<S: Simd>(simd: S, logits: &[f32], highest: f32, temperature: f32) -> f64 {
    let (mut total, mut weights) = (0.0, [0.0; RUN]);
    for run in logits.chunks(RUN) {
        for (weight, logit) in weights.iter_mut().zip(run) {
            *weight = math::exp(simd, (logit - highest) / temperature);
        }
        total += f64::from(math::reduce(&weights[..run.len()], 0.0, |a, b| a + b));
    }
    total
}
