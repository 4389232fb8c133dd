//! How figures and names are written, in every form of a report.

use crate::support::layout::Grid;

pub const NONE: &str = "-";

pub fn speedup(ratio: Option<f64>, interval: Option<[f64; 2]>) -> Option<String> {
    let interval = interval.map(|[low, high]| format!(" ({low:.2}–{high:.2})"));
    Some(format!("{:.2}×{}", ratio?, interval.unwrap_or_default()))
}

pub fn percent_range([low, high]: [f64; 2]) -> String {
    format!("{:.1}–{:.1}", 100.0 * low, 100.0 * high)
}

/// A table without those of the `optional` columns in which no row has anything.
pub fn grid<const N: usize>(header: [&str; N], optional: &[&str], rows: impl Iterator<Item = [String; N]>) -> Grid {
    let rows: Vec<[String; N]> = rows.collect();
    let is_shown = |&column: &usize| !optional.contains(&header[column]) || rows.iter().any(|row| row[column] != NONE);
    let columns: Vec<usize> = (0..N).filter(is_shown).collect();
    let header = header.map(String::from);
    std::iter::once(&header).chain(&rows).map(|row| columns.iter().map(|&at| row[at].clone()).collect()).collect()
}

pub fn number(value: Option<f64>, decimals: usize) -> String {
    value.map_or(NONE.into(), |value| format!("{value:.decimals$}"))
}

pub fn count(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Spells out what would break a line, drive a terminal, or be illegal in XML.
pub fn one_line(text: &str) -> String {
    let is_unsafe = |character: char| character.is_control() || matches!(character, '\u{fffe}' | '\u{ffff}');
    text.chars()
        .map(
            |character| if is_unsafe(character) { character.escape_default().collect() } else { character.to_string() },
        )
        .collect()
}
