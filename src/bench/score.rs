//! Scores over problems that have one answer or several, and how far chance could move them.

use serde::Serialize;
use serde_json::Map;

/// The 97.5th percentile of the normal distribution.
const Z: f64 = 1.959_964;

/// The graded answers to one problem.
#[derive(Clone, Copy, Default)]
pub struct Tally {
    pub right: usize,
    pub graded: usize,
}

impl Tally {
    fn share(self) -> f64 {
        self.right as f64 / self.graded as f64
    }
}

impl FromIterator<bool> for Tally {
    fn from_iter<I: IntoIterator<Item = bool>>(verdicts: I) -> Self {
        let add = |sum: Self, correct| Self { right: sum.right + usize::from(correct), graded: sum.graded + 1 };
        verdicts.into_iter().fold(Self::default(), add)
    }
}

pub struct Score {
    pub problems: usize,
    /// The mean, over problems, of the share of right answers.
    pub mean: f64,
    /// The 95% interval of that mean.
    pub interval: [f64; 2],
    /// The estimates of pass@1, pass@2 and so on, up to the fewest answers that any problem has.
    pub pass_at: Vec<f64>,
}

impl Score {
    /// Problems with no graded answer are left out. There is no score if that is all of them.
    pub fn new(tallies: impl IntoIterator<Item = Tally>) -> Option<Self> {
        let tallies: Vec<Tally> = tallies.into_iter().filter(|tally| tally.graded > 0).collect();
        let mut pass_at = vec![0.0; tallies.iter().map(|tally| tally.graded).min()?];
        for &Tally { right, graded } in &tallies {
            // Chen et al. 2021 give 1 - C(n - c, k) / C(n, k). The ratio gains one factor with each k.
            let mut all_wrong = 1.0;
            for (drawn, sum) in pass_at.iter_mut().enumerate() {
                all_wrong *= (graded - right).saturating_sub(drawn) as f64 / (graded - drawn) as f64;
                *sum += 1.0 - all_wrong;
            }
        }
        pass_at.iter_mut().for_each(|sum| *sum /= tallies.len() as f64);
        let shares: Vec<f64> = tallies.iter().map(|tally| tally.share()).collect();
        let mean = shares.iter().sum::<f64>() / shares.len() as f64;
        Some(Self { problems: shares.len(), mean, interval: interval(mean, &shares), pass_at })
    }

    /// The estimates of pass@k, each under its k as text.
    pub fn pass_at_by_name(&self) -> Map<String, serde_json::Value> {
        (1_usize..).zip(&self.pass_at).map(|(k, &estimate)| (k.to_string(), estimate.into())).collect()
    }
}

/// Wilson's interval over problems. Samples of one problem are not independent, so more of them narrow it only as far
/// as they make the problems' shares vary less than right-or-wrong verdicts would (Kish's design effect).
fn interval(mean: f64, shares: &[f64]) -> [f64; 2] {
    // Agresti and Coull's made-up problems, half of them solved, keep a few like shares from passing for certainty.
    let padded = |sum: f64| (sum + Z * Z / 2.0) / (shares.len() as f64 + Z * Z);
    let (centre, square) = (padded(shares.iter().sum()), padded(shares.iter().map(|share| share * share).sum()));
    let size = shares.len() as f64 * centre * (1.0 - centre) / (square - centre * centre);
    let margin = Z * (mean * (1.0 - mean) / size + Z * Z / (4.0 * size * size)).sqrt();
    [-margin, margin].map(|margin| ((mean + Z * Z / (2.0 * size) + margin) / (1.0 + Z * Z / size)).clamp(0.0, 1.0))
}

/// One score less another, on the problems that both have.
#[derive(Clone, Copy, Serialize)]
pub struct Difference {
    pub difference: f64,
    /// The 95% interval of the difference.
    pub interval: [f64; 2],
    /// Whether that interval leaves out zero.
    pub beyond_chance: bool,
}

impl Difference {
    /// This is Bonett and Price's interval for paired proportions, with Student's t. Pairing takes out how hard each
    /// problem is, so it can tell two scores apart whose own intervals overlap.
    pub fn new(pairs: impl IntoIterator<Item = (Tally, Tally)>) -> Option<Self> {
        let graded = pairs.into_iter().filter(|(own, other)| own.graded > 0 && other.graded > 0);
        let gaps: Vec<f64> = graded.map(|(own, other)| own.share() - other.share()).collect();
        if gaps.is_empty() {
            return None;
        }
        // Each side is given one made-up problem that it alone solves.
        let (sum, size) = (gaps.iter().sum::<f64>(), gaps.len() as f64 + 2.0);
        let (centre, square) = (sum / size, (gaps.iter().map(|gap| gap * gap).sum::<f64>() + 2.0) / size);
        let margin = student_t(gaps.len()) * ((square - centre * centre) / size).sqrt();
        let interval = [centre - margin, centre + margin].map(|end| end.clamp(-1.0, 1.0));
        Some(Self { difference: sum / gaps.len() as f64, interval, beyond_chance: centre.abs() > margin })
    }
}

/// The 97.5th percentile of Student's t. Beyond the table, the Cornish-Fisher series is within 0.2%.
pub fn student_t(degrees: usize) -> f64 {
    let x = 1.0 / degrees as f64;
    [12.706, 4.303, 3.182, 2.776].get(degrees - 1).copied().unwrap_or(1.96 + x * (2.372 + x * (2.822 + x * 2.556)))
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;

    /// A problem's chance is a uniform number to this power, whose mean is 1 / (power + 1).
    fn problem(random: &mut StdRng, power: f64) -> f64 {
        random.random::<f64>().powf(power)
    }

    fn answers(random: &mut StdRng, chance: f64, samples: usize) -> Tally {
        (0..samples).map(|_| random.random_bool(chance)).collect()
    }

    #[test]
    fn a_score_interval_holds_the_true_score_nineteen_times_in_twenty() {
        let mut random = StdRng::seed_from_u64(1);
        for (problems, samples, power) in
            [(20, 1, 1.0), (20, 8, 3.0), (30, 16, 0.25), (164, 1, 0.1), (164, 10, 1.0), (500, 4, 9.0)]
        {
            let mut covers = || {
                let tally = |_| {
                    let chance = problem(&mut random, power);
                    answers(&mut random, chance, samples)
                };
                let [low, high] = Score::new((0..problems).map(tally)).unwrap().interval;
                (low..high).contains(&(1.0 / (power + 1.0)))
            };
            let covered = (0..2000).filter(|_| covers()).count();
            println!("{problems} problems with {samples} samples: {covered} of 2000");
            // With few problems it errs on the wide side.
            let most = if problems < 100 { 1998 } else { 1950 };
            assert!((1860..most).contains(&covered), "{covered} of 2000 with {problems} problems, {samples} samples");
        }
    }

    #[test]
    fn equal_runs_seldom_differ_beyond_chance_and_unequal_ones_mostly_do() {
        let mut random = StdRng::seed_from_u64(2);
        let mut alarms = |problems: usize, samples: usize, handicap: f64| {
            let mut differs = || {
                let pair = |_| {
                    let chance = problem(&mut random, 1.0);
                    (answers(&mut random, chance, samples), answers(&mut random, chance * handicap, samples))
                };
                Difference::new((0..problems).map(pair)).unwrap().beyond_chance
            };
            (0..2000).filter(|_| differs()).count()
        };
        for (problems, samples) in [(5, 1), (20, 1), (20, 8), (164, 1), (164, 4)] {
            let count = alarms(problems, samples, 1.0);
            println!("{problems} problems with {samples} samples: {count} false alarms in 2000");
            assert!(count <= 125, "{count} false alarms in 2000 with {problems} problems, {samples} samples");
        }
        assert!(alarms(164, 4, 0.8) > 1800);
    }
}
