//! Which of the target's layers a draft's file asks for.

use anyhow::Result;

use super::dialect::Dialect;
use super::warnings::{MetadataWarning, usual_taps};
use crate::model::Source;

const MAX_TAPS: usize = 64;
/// The lists of taps, and the number that each gives the first layer.
pub const TAP_KEYS: [(&str, usize); 2] = [("target_layers", 1), ("target_layer_ids", 0)];

/// The taps, counted from zero, and a warning if they had to be guessed.
pub fn read_taps(
    dialect: Dialect,
    source: &Source<'_>,
    width: usize,
    depth: usize,
) -> Result<(Vec<usize>, Option<MetadataWarning>)> {
    let mut lists = Vec::new();
    for (key, first) in TAP_KEYS {
        lists.extend(source.get::<Vec<usize>>(key)?.map(|listed| (key, first, listed)));
    }
    let Some((key, mut first, listed)) = lists.into_iter().min_by_key(|(key, ..)| !source.is_overridden(key)) else {
        let count = source.tensor(&format!("{}.weight", dialect.context_tensors().0))?.columns / width;
        let taps = usual_taps(count.clamp(1, MAX_TAPS), depth);
        let cause = "it does not list its taps, so the usual ones are assumed. \
                         If its config.json has others, put them in place of these";
        let warning = MetadataWarning::about_taps(cause, &taps);
        return Ok((check_taps(source, "target_layer_ids", 0, &taps, depth)?, Some(warning)));
    };
    // llama.cpp once used the other dialects' key, perhaps with its own way of counting.
    let mut warning = None;
    if dialect == Dialect::LlamaCpp && first == 0 && !source.is_overridden(key) && listed.first() == Some(&2) {
        let cause = "its taps begin at 2, so they are taken to be counted from 1. To count them from 0";
        (first, warning) = (1, Some(MetadataWarning::about_taps(cause, &listed)));
    }
    Ok((check_taps(source, key, first, &listed, depth)?, warning))
}

fn check_taps(source: &Source<'_>, key: &str, first: usize, listed: &[usize], depth: usize) -> Result<Vec<usize>> {
    if !(1..=MAX_TAPS).contains(&listed.len()) {
        return Err(source.refusal(format_args!("{key} lists {} taps, not 1 to {MAX_TAPS}", listed.len())));
    }
    let last = first + depth - 1;
    if let Some(tap) = listed.iter().find(|tap| !(first..=last).contains(tap)) {
        let cause = format!("this draft taps layer {tap} ({key}), but the target has layers {first} to {last}");
        return Err(source.refusal(cause));
    }
    Ok(listed.iter().map(|tap| tap - first).collect())
}
