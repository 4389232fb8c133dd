//! Checks a device's kernels against the CPU reference, on seeded random data. `doctor` runs all of them, and a card's
//! first run those that it needs.
//!
//! All checks share one blueprint, so that their kernels compile together. Each is run on the reference once, and then
//! on each device.

mod bench;
mod drafts;
mod embeddings;
mod experts;
mod forests;
mod layers;
mod memory;
mod projection;
mod prompts;
pub(super) mod random;
mod scope;
mod selection;

use anyhow::{Context, Result};

pub use self::bench::Verdict;
use self::bench::{Bench, Check, Observed};
pub use self::memory::check_memory;
pub use self::scope::Scope;
use super::{Blueprint, Device};

/// The checks, with the reference's results.
pub struct Suite {
    blueprint: Blueprint,
    checks: Vec<(Check, Observed)>,
}

impl Suite {
    /// Every kernel, for every type.
    pub fn new(reference: &dyn Device) -> Result<Self> {
        let mut bench = Bench::new(None);
        projection::add_checks(&mut bench);
        prompts::add_checks(&mut bench);
        layers::add_checks(&mut bench);
        experts::add_checks(&mut bench);
        selection::add_checks(&mut bench);
        drafts::add_checks(&mut bench);
        embeddings::add_checks(&mut bench);
        Self::learn(bench, reference)
    }

    pub fn quick(scope: &Scope, reference: &dyn Device) -> Result<Self> {
        Self::learn(scope.bench(), reference)
    }

    fn learn(bench: Bench, reference: &dyn Device) -> Result<Self> {
        let mut backend = reference.load(bench.blueprint.clone())?;
        let checks = bench.checks.into_iter().map(|check| {
            let expected = (check.experiment)(&mut *backend)?;
            Ok((check, expected))
        });
        Ok(Self { checks: checks.collect::<Result<_>>()?, blueprint: bench.blueprint })
    }

    /// `rounding` bounds the relative error of one matmul, given the precision of the device's operands.
    pub fn run(&self, device: &dyn Device, rounding: f64) -> Result<Vec<Verdict>> {
        let mut backend = device.load(self.blueprint.clone())?;
        let verdicts = self.checks.iter().map(|(check, expected)| {
            let observed = (check.experiment)(&mut *backend).with_context(|| check.name.clone())?;
            Ok(judge(&check.name, &observed, expected, rounding * check.slack))
        });
        verdicts.collect()
    }
}

fn judge(name: &str, observed: &Observed, expected: &Observed, tolerance: f64) -> Verdict {
    let errors = observed.rows.iter().zip(&expected.rows).map(|(row, reference)| relative_error(row, reference));
    let error = errors.fold(0.0, f64::max);
    let fault = if observed.tokens != expected.tokens {
        Some("other tokens than the reference".to_owned())
    } else if error > tolerance {
        Some(format!("an error of {error:.1e}, where {tolerance:.1e} is allowed"))
    } else {
        (observed.inexact_rows > 0)
            .then(|| format!("{} rows differ from the same row run alone", observed.inexact_rows))
    };
    Verdict { name: name.to_owned(), error, fault }
}

/// Infinite if anything is not a number.
fn relative_error(row: &[f32], reference: &[f32]) -> f64 {
    let square = |value: f32| f64::from(value).powi(2);
    let difference: f64 = row.iter().zip(reference).map(|(value, expected)| square(value - expected)).sum();
    let error = (difference / reference.iter().copied().map(square).sum::<f64>().max(f64::MIN_POSITIVE)).sqrt();
    if error.is_nan() || row.len() != reference.len() { f64::INFINITY } else { error }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_of_mismatch_is_a_fault() {
        let observed =
            |value, token, inexact_rows| Observed { rows: vec![vec![1.0, value]], tokens: vec![token], inexact_rows };
        let is_fault = |seen| judge("", &seen, &observed(2.0, 7, 0), 1e-3).fault.is_some();
        assert!(!is_fault(observed(2.001, 7, 0)));
        assert!(is_fault(observed(2.01, 7, 0)));
        assert!(is_fault(observed(f32::NAN, 7, 0)));
        assert!(is_fault(observed(2.0, 8, 0)));
        assert!(is_fault(observed(2.0, 7, 1)));
    }
}
