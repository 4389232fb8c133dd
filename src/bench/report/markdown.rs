//! Markdown in which names and messages stay text.

use crate::support::layout::Grid;

pub fn paragraphs(mut parts: Vec<String>) -> String {
    parts.retain(|part| !part.is_empty());
    parts.join("\n\n")
}

pub fn list(lines: &[String]) -> String {
    Vec::from_iter(lines.iter().map(|line| format!("- {}", escaped(line)))).join("\n")
}

/// The first `names` columns hold names, and the rest numbers.
pub fn table(grid: &Grid, names: usize) -> String {
    let line = |cells: Vec<String>| format!("| {} |", cells.join(" | "));
    let rule = (0..grid[0].len()).map(|index| if index < names { "---" } else { "---:" }.to_owned());
    let mut lines: Vec<_> = grid.iter().map(|row| line(row.iter().map(|cell| escaped(cell)).collect())).collect();
    lines.insert(1, line(rule.collect()));
    lines.join("\n")
}

/// Markdown that shows as the text itself.
fn escaped(text: &str) -> String {
    let escape = |character: char| match character {
        '<' => "&lt;".to_owned(),
        '>' => "&gt;".to_owned(),
        '&' => "&amp;".to_owned(),
        '\\' | '`' | '*' | '_' | '[' | ']' | '|' | '#' | '~' | '$' | '!' | '@' => format!("\\{character}"),
        _ => character.to_string(),
    };
    text.chars().map(escape).collect::<String>().replace("://", "\\://")
}
