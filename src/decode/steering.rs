//! Gives each run of a batch its own penalties and masks.

use anyhow::{Error, Result};

use crate::backend::{Choice, Pass};
use crate::constraint::Rules;
use crate::tree::Tree;

/// Runs the passes as one batch, each steered by its own rules over its own tree. Returns each pass's choices, or else the
/// failure of its own grammar. A failure of the batch is the outer error.
pub fn run_steered(
    batch: Vec<Pass<'_>>,
    rules: &mut [(&mut Rules, &Tree)],
    run: &mut dyn FnMut(&[Pass<'_>]) -> Result<Vec<Choice>>,
) -> Result<Vec<Result<Vec<Choice>>>> {
    let rows = Vec::from_iter(batch.iter().map(Pass::row_count));
    let mut failures = Vec::from_iter(rows.iter().map(|_| None));
    let mut choices = steer_last(batch, rules, &mut failures, run)?.into_iter();
    let own = |(rows, failure): (usize, Option<Error>)| {
        let own = Vec::from_iter(choices.by_ref().take(rows));
        failure.map_or(Ok(own), Err)
    };
    Ok(rows.into_iter().zip(failures).map(own).collect())
}

/// A steering lives only inside its rules' call, so the calls nest, and the batch runs in the innermost.
fn steer_last(
    batch: Vec<Pass<'_>>,
    rules: &mut [(&mut Rules, &Tree)],
    failures: &mut [Option<Error>],
    run: &mut dyn FnMut(&[Pass<'_>]) -> Result<Vec<Choice>>,
) -> Result<Vec<Choice>> {
    let Some(((own, tree), earlier)) = rules.split_last_mut() else { return run(&batch) };
    let (index, mut outcome) = (earlier.len(), None);
    let steered = own.steer(tree, |steering| {
        let mut batch: Vec<Pass<'_>> = batch;
        batch[index].steering = steering;
        outcome = Some(steer_last(batch, earlier, failures, run));
        Ok(())
    });
    failures[index] = steered.err();
    outcome.expect("rules always run their pass")
}
