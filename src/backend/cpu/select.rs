//! Picks a token from a row of logits, by the rule of [`Sampling`], without sorting the vocabulary.

use std::cmp::Ordering;

use super::math;
use super::simd::{Simd, Variant, dispatch};
use crate::backend::{BANNED, Choice, MAX_TOP, Masks, Occurrences, Pass, RESCORED, Rows, Rule, Selection, Steering};
use crate::format::Tensor;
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

/// The choice of one row of a pass. `masks` are those that its steering made.
pub fn choose(variant: Variant, logits: &mut [f32], pass: &Pass<'_>, row: usize, masks: Option<&Masks>) -> Choice {
    let Selection { rule, top, lead } = pass.selection;
    let position = pass.position(row) + lead;
    if let Rule::SharedNoise(sampling) = rule {
        let noise = Noise::new(sampling.seed, position);
        dispatch!(variant, |_simd| {
            for (id, logit) in logits.iter_mut().enumerate() {
                *logit = *logit / sampling.temperature + noise.approximate_gumbel(id as u32);
            }
        });
    }
    let not_finite = Choice { token: 0, logprob: f32::NAN, top: Vec::new(), range: None };
    let Some(plain) = Row::new(variant, logits) else { return not_finite };
    let (listed, lowest, highest) = (top.min(MAX_TOP), plain.lowest, plain.highest);
    let best = plain.best(listed.max(1));
    let log_total = if listed > 0 { plain.total_weight(1.0).ln() as f32 } else { 0.0 };

    let picked = match (pass.given.get(row), &pass.steering) {
        (Some(&id), _) => Token { id, logit: logits[id as usize] },
        (None, None) => plain.pick(rule, position, best[0]),
        (None, Some(steering)) => {
            let originals = penalise(steering, pass, row, logits);
            if let Some(masks) = masks {
                ban(&masks.words[masks.starts[row] as usize..], logits);
            }
            let Some(steered) = Row::new(variant, logits).map(Row::without_banned) else { return not_finite };
            let Some(&best) = steered.best(1).first() else { return not_finite };
            let picked = steered.pick(rule, position, best);
            let penalised = steering.occurrences.iter().position(|entry| entry.token == picked.id);
            Token { logit: penalised.map_or(picked.logit, |index| originals[index]), ..picked }
        }
    };
    let logprob = |token: &Token| token.logit - highest - log_total;
    let top = best.iter().take(listed).map(|token| (token.id, logprob(token))).collect();
    Choice { token: picked.id, logprob: logprob(&picked), top, range: Some((lowest, highest)) }
}

/// The same, with the best tokens' logits worked out again from their rows of a matrix and its operand.
pub fn rescored(
    variant: Variant,
    logits: &mut [f32],
    pass: &Pass<'_>,
    row: usize,
    matrix: &Tensor,
    operand: &[f32],
) -> Choice {
    let Selection { rule, top, lead } = pass.selection;
    let selection = Selection { top: top.max(RESCORED), ..pass.selection };
    let (mut choice, mut weights) =
        (choose(variant, logits, &Pass { selection, ..*pass }, row, None), vec![0.0; matrix.columns]);
    let logprobs = Vec::from_iter(choice.top.iter().take(RESCORED).map(|&(token, logprob)| {
        matrix.decode_row(token as usize, &mut weights);
        weights.iter_mut().zip(operand).for_each(|(weight, value)| *weight *= value);
        let mut logit = math::reduce(&weights, 0.0, |a, b| a + b);
        if let Rule::SharedNoise(sampling) = rule {
            logit = logit / sampling.temperature + Noise::new(sampling.seed, pass.position(row) + lead).gumbel(token);
        }
        logprob + (logit - logits[token as usize])
    }));
    choice.rescore(logprobs, top);
    choice
}

/// Applies the penalties to one row. Returns the logits that the tokens of the occurrences had before.
fn penalise(steering: &Steering<'_>, pass: &Pass<'_>, row: usize, logits: &mut [f32]) -> Vec<f32> {
    // The occurrences already count the root.
    let guesses = if let Rows::Nodes { tree, first } = pass.rows { tree.guesses(first + row) } else { Vec::new() };
    let (position, recent) =
        (pass.position(row), &guesses[guesses.len().saturating_sub(steering.penalties.window())..]);
    let penalise = |&Occurrences { token, count, window_end }| {
        let count = count + guesses.iter().filter(|&&guess| guess == token).count() as u32;
        let is_in_window = position < window_end as usize || recent.contains(&token);
        let logit = &mut logits[token as usize];
        std::mem::replace(logit, steering.penalties.apply(*logit, count, is_in_window))
    };
    steering.occurrences.iter().map(penalise).collect()
}

fn ban(mask: &[u32], logits: &mut [f32]) {
    for (logits, &word) in logits.chunks_mut(32).zip(mask).filter(|(_, word)| **word != u32::MAX) {
        for (bit, logit) in logits.iter_mut().enumerate() {
            *logit = if word & 1 << bit == 0 { BANNED } else { *logit };
        }
    }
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

    /// Tokens below the lowest logit are never looked at.
    fn without_banned(self) -> Self {
        Self { lowest: self.lowest.max(BANNED.next_up()), ..self }
    }

    /// `position` is that of the token to be picked.
    fn pick(&self, rule: Rule, position: usize, best: Token) -> Token {
        match rule {
            Rule::Sample(sampling) => self.sample(&sampling, Noise::new(sampling.seed, position), best),
            Rule::Greedy | Rule::SharedNoise(_) => best,
        }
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
        let mut best: Vec<Token> = self.tokens(|logit| logit >= floor.max(self.lowest)).collect();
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
                if scaled(token.logit) + noise.gumbel_bound(token.id) < record {
                    continue;
                }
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
