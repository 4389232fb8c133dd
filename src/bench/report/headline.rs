//! The short form of a report, for publishing: one row for each set, with the figures of its last mode.

use std::path::Path;

use serde_json::Value;

use super::cells::{NONE, grid, number, one_line};
use super::markdown::{self, paragraphs};
use super::summary::{Report, SetReport};

#[rustfmt::skip]
const COLUMNS: [&str; 13] = [
    "set", "hardware", "model", "draft", "prompts", "score", "score (95%)", "pass@k", "prefill tokens/s",
    "decoding tokens/s", "total tokens/s", "speed-up (95%)", "answer tokens",
];
/// These are left out of a table that has nothing for them.
const OPTIONAL: [&str; 3] = ["score (95%)", "pass@k", "total tokens/s"];
const NAME_COLUMNS: usize = 4;

impl Report<'_> {
    pub fn markdown(&self) -> String {
        let table = grid(COLUMNS, &OPTIONAL, self.sets.iter().filter_map(SetReport::headline));
        let mut notes = self.some_conditions(1..3);
        for set in &self.sets {
            let cut_off = set.modes.last().filter(|figures| figures.cut_off > 0 && figures.graded > 0);
            notes.extend(cut_off.map(|figures| {
                one_line(&format!("Cut off: {} of the {} answers to {}.", figures.cut_off, figures.answers, set.set))
            }));
        }
        notes.extend(self.remarks());
        paragraphs(vec![markdown::table(&table, NAME_COLUMNS), markdown::list(&notes)])
    }
}

impl SetReport<'_> {
    fn headline(&self) -> Option<[String; COLUMNS.len()]> {
        let figures = self.modes.last()?;
        let no_draft = if self.settings.is_remote() { NONE } else { "none" };
        Some([
            one_line(self.set),
            one_line(&Vec::from_iter(self.hardware.iter().map(String::as_str)).join("; ")),
            short_name(self.settings.get("model")).unwrap_or_default(),
            short_name(self.settings.get("draft")).unwrap_or(no_draft.into()),
            figures.prompts_text(),
            figures.score_text(),
            figures.score_interval_text(),
            figures.pass_at_text(),
            number(figures.prefill_tokens_per_second, 0),
            number(figures.tokens_per_second, 1),
            number(figures.total_tokens_per_second.filter(|_| self.is_shared()), 1),
            figures.speedup_text().unwrap_or(NONE.into()),
            number(figures.answer_tokens, 0),
        ])
    }
}

fn short_name(name: &Value) -> Option<String> {
    name.as_str().map(|name| one_line(without_folders(name)))
}

/// A model's name, fit to be published. The folders of a file are nobody else's business, but an address stays whole.
pub fn without_folders(name: &str) -> &str {
    let is_path = !name.starts_with("hf:")
        && (name.starts_with(['/', '.', '~']) || name.ends_with(".gguf") || Path::new(name).exists());
    Path::new(name).file_name().and_then(|file| file.to_str()).filter(|_| is_path).unwrap_or(name)
}
