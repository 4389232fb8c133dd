//! What [`Op::Rescore`](super::Op::Rescore) makes of a row's choice.

use super::Choice;

/// So many of the best tokens are scored again, however few a pass wants listed.
pub const RESCORED: usize = 32;

impl Choice {
    /// Gives the first tokens other log-probabilities, on the old terms. All are then scaled to add up to one again, and the
    /// best `top` stay listed.
    pub fn rescore(&mut self, logprobs: impl IntoIterator<Item = f32>, top: usize) {
        let (mut rest, mut rescored) = (1.0, 0.0);
        for ((_, old), new) in self.top.iter_mut().zip(logprobs) {
            (rest, rescored) = (rest - f64::from(*old).exp(), rescored + f64::from(new).exp());
            *old = new;
        }
        let log_total = (rescored + rest.max(0.0)).ln() as f32;
        self.top.iter_mut().for_each(|(_, logprob)| *logprob -= log_total);
        self.top.sort_by(|a, b| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0)));
        (self.token, self.logprob) = self.top.first().copied().unwrap_or((self.token, self.logprob));
        self.top.truncate(top);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tokens_are_sorted_anew_and_the_rest_keep_their_weight() {
        let top = [(7, 0.5f32), (3, 0.2), (9, 0.1)].map(|(token, share)| (token, share.ln())).to_vec();
        let mut choice = Choice { token: 7, logprob: top[0].1, top, range: Some((0.0, 1.0)) };
        choice.rescore([0.05f32.ln(), 1.65f32.ln()], 2);
        assert_eq!((choice.token, choice.logprob), choice.top[0]);
        let shares = Vec::from_iter(choice.top.iter().map(|&(token, logprob)| (token, (1e3 * logprob.exp()).round())));
        assert_eq!(shares, [(3, 825.0), (9, 50.0)]);
    }
}
