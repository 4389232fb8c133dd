//! The report for a terminal, as Markdown and as a chart.

use std::collections::HashSet;
use std::ops::Range;

use super::cells::{NONE, count, grid, number, one_line};
use super::figures::Figures;
use super::markdown::{self, paragraphs};
use super::summary::{Fault, Report, SetReport};
use super::svg::{Bar, Canvas, HEADING, NOTE, WARNING, mode_colour};
use crate::bench::jsonl::spelled;
use crate::bench::row::Mode;
use crate::support::layout::{self, Grid};

#[rustfmt::skip]
const COLUMNS: [&str; 15] = [
    "set", "mode", "prompts", "tokens/s", "total tokens/s", "speed-up (95%)", "first token ms", "tokens/step", "tree size",
    "score", "score (95%)", "pass@k", "cut off", "as plain", "draft + lookup",
];
/// These are left out of a table that has nothing for them.
#[rustfmt::skip]
const OPTIONAL: [&str; 9] = [
    "total tokens/s", "speed-up (95%)", "first token ms", "tokens/step", "tree size", "score (95%)", "pass@k", "as plain",
    "draft + lookup",
];
/// The columns before these hold names, and the rest numbers.
const NAME_COLUMNS: usize = 2;
const BAR_WIDTH: usize = 40;
/// Longer runs share the histogram's last bar.
const LONGEST_BAR: u16 = 17;
const MOST_FAULTS_LISTED: usize = 10;

impl Report<'_> {
    pub fn table(&self, width: usize) -> String {
        let lines = |lines: Vec<String>| layout::wrap(&lines.join("\n"), width, "  ");
        let aligned = |grid| layout::split_table(&grid, NAME_COLUMNS, width);
        let mut parts = vec![lines(self.conditions()), aligned(self.main_grid())];
        parts.extend(self.phase_grid().map(|grid| format!("Milliseconds a step\n{}", aligned(grid))));
        parts.extend(self.histograms());
        parts.push(lines(self.remarks()));
        paragraphs(parts)
    }

    pub fn full_markdown(&self) -> String {
        let table = |grid| markdown::table(&grid, NAME_COLUMNS);
        let mut parts = vec![markdown::list(&self.conditions()), table(self.main_grid())];
        parts.extend(self.phase_grid().map(|grid| format!("Milliseconds a step:\n\n{}", table(grid))));
        parts.extend(self.histograms().map(|histogram| format!("```text\n{histogram}\n```")));
        parts.push(markdown::list(&self.remarks()));
        paragraphs(parts)
    }

    pub fn svg(&self) -> String {
        let mut canvas = Canvas::new();
        canvas.paragraph("Decoding speed in tokens a second, with the speed-up and its 95% interval", HEADING);
        self.conditions().iter().for_each(|line| canvas.paragraph(line, NOTE));
        let fastest = self.lines().filter_map(|(_, figures)| figures.tokens_per_second).fold(0.0, f64::max);
        for set in &self.sets {
            let bars = set.modes.iter().map(|figures| {
                let speed = figures.tokens_per_second.map_or("not measured".to_owned(), |speed| format!("{speed:.1}"));
                Bar {
                    name: figures.mode.to_string(),
                    colour: mode_colour(figures.mode),
                    share: figures.tokens_per_second.unwrap_or(0.0) / fastest,
                    text: figures.speedup_text().map_or(speed.clone(), |speedup| format!("{speed} · {speedup}")),
                }
            });
            canvas.bars(&one_line(set.set), bars);
        }
        self.remarks().iter().for_each(|line| canvas.paragraph(line, WARNING));
        canvas.finish("Decoding speed by set and mode")
    }

    fn lines(&self) -> impl Iterator<Item = (&SetReport<'_>, &Figures)> {
        self.sets.iter().flat_map(|set| set.modes.iter().map(move |figures| (set, figures)))
    }

    /// What ran, where and how. Sets are named only where they differ in that.
    fn conditions(&self) -> Vec<String> {
        self.some_conditions(0..3)
    }

    /// Part 0 is the models, 1 the machine, and 2 the settings.
    pub(super) fn some_conditions(&self, parts: Range<usize>) -> Vec<String> {
        let described: Vec<_> = self.sets.iter().map(SetReport::conditions).collect();
        let mut lines = Vec::new();
        for part in parts {
            for own in &described {
                let alike = self.sets.iter().zip(&described).filter(|(_, other)| other[part] == own[part]);
                let names: Vec<_> = alike.map(|(set, _)| set.set).collect();
                let whose = if names.len() < self.sets.len() { names.join(", ") + ": " } else { String::new() };
                lines.push(one_line(&(whose + &own[part])));
            }
        }
        let mut seen = HashSet::new();
        lines.retain(|line| seen.insert(line.clone()));
        lines
    }

    fn main_grid(&self) -> Grid {
        let body = self.lines().map(|(set, figures)| {
            let Figures { equal_to_plain, compared, .. } = figures;
            [
                one_line(set.set),
                figures.mode.to_string(),
                figures.prompts_text(),
                number(figures.tokens_per_second, 1),
                number(figures.total_tokens_per_second.filter(|_| set.is_shared()), 1),
                figures.speedup_text().unwrap_or(NONE.into()),
                number(figures.first_token_ms.filter(|_| figures.mode == Mode::Remote), 0),
                number(figures.tokens_per_step, 2),
                number(figures.tree_size.filter(|_| figures.mode != Mode::Plain), 1),
                figures.score_text(),
                figures.score_interval_text(),
                figures.pass_at_text(),
                figures.cut_off.to_string(),
                if *compared > 0 { format!("{equal_to_plain}/{compared}") } else { NONE.into() },
                figures.sources_text(),
            ]
        });
        grid(COLUMNS, &OPTIONAL, body)
    }

    fn phase_grid(&self) -> Option<Grid> {
        let timed = || self.lines().filter(|(_, figures)| figures.steps > 0);
        let phases: Vec<_> = timed().next()?.1.phases_ms.keys().collect();
        let header = ["set", "mode"].into_iter().chain(phases.iter().map(|name| name.as_str())).chain(["all"]);
        let body = timed().map(|(set, figures)| {
            let time = |name: &&String| Some(figures.phases_ms.get(*name)?.as_f64()? / figures.steps as f64);
            let times = phases.iter().map(time).chain([phases.iter().map(time).sum()]).map(|time| number(time, 3));
            [one_line(set.set), figures.mode.to_string()].into_iter().chain(times).collect()
        });
        Some(std::iter::once(header.map(one_line).collect()).chain(body).collect())
    }

    /// For each mode that speculates, over all sets.
    fn histograms(&self) -> impl Iterator<Item = String> {
        [Mode::Chain, Mode::Tree].into_iter().filter_map(|mode| {
            let mut counts = [0; LONGEST_BAR as usize];
            for (&kept, steps) in self.lines().filter(|line| line.1.mode == mode).flat_map(|line| &line.1.histogram) {
                counts[usize::from(kept.clamp(1, LONGEST_BAR)) - 1] += steps;
            }
            let counts = &counts[..=counts.iter().rposition(|&steps| steps > 0)?];
            let (most, all) = (*counts.iter().max()?, counts.iter().sum::<usize>());
            let bars = (1..).zip(counts).map(|(kept, &steps)| {
                let (more, share) = (if kept == LONGEST_BAR { '+' } else { ' ' }, 100.0 * steps as f64 / all as f64);
                let bar = "█".repeat((steps * BAR_WIDTH).div_ceil(most));
                format!("\n{kept:>3}{more}{share:>6.1}% {bar}").trim_end().to_owned()
            });
            Some(format!("Tokens kept from a step, {mode} ({all} steps){}", bars.collect::<String>()))
        })
    }

    /// All that a reader must know before trusting the figures.
    pub(super) fn remarks(&self) -> Vec<String> {
        let mut lines = Vec::new();
        for report in &self.sets {
            let SetReport { set, hardware, missing_rows, cut_short, missing_shards, grader_versions, modes, .. } =
                report;
            if !missing_shards.is_empty() {
                lines.push(format!(
                    "Incomplete: {set} lacks shard {}, and {} in all.",
                    missing_shards.join(", "),
                    count(*missing_rows, "row")
                ));
            } else if *missing_rows > 0 {
                lines.push(format!("Incomplete: {set} lacks {}.", count(*missing_rows, "row")));
            }
            if *cut_short > 0 {
                let answers = count(*cut_short, "answer");
                lines.push(format!(
                    "Incomplete: a lower --max-tokens cut off {answers} of {set}; resuming runs those again."
                ));
            }
            if report.is_shared() {
                let requests = Vec::from_iter(report.parallel.iter().map(usize::to_string)).join(" or ");
                lines.push(format!(
                    "Shared: {set} ran up to {requests} requests at once, so its speeds are not those of a lone request."
                ));
            }
            if hardware.len() > 1 {
                lines.push(format!("Mixed hardware: the speeds of {set} are those of no one machine."));
            }
            if grader_versions.len() > 1 {
                lines.push(format!("Mixed graders: several versions scored {set}; `draftree grade` scores it anew."));
            }
            let not_run: usize = modes.iter().map(|figures| figures.not_run).sum();
            if not_run > 0 && modes.iter().any(|figures| figures.graded > 0) {
                lines.push(format!("Partly graded: the code of {} of {set} was not run.", count(not_run, "row")));
            }
        }
        if self.duplicates > 0 {
            lines.push(format!("Duplicates: {} left out.", count(self.duplicates, "row")));
        }
        for (label, faults) in [("Failed", &self.failed), ("Wrong", &self.different), ("Conflict", &self.conflicts)] {
            for Fault { set, id, mode, sample, error } in faults.iter().take(MOST_FAULTS_LISTED) {
                let sample = if *sample > 0 { format!(", sample {sample}") } else { String::new() };
                lines.push(format!("{label}: {set} {}, {mode}{sample}: {error}", spelled(id)));
            }
            if faults.len() > MOST_FAULTS_LISTED {
                lines.push(format!("{label}: {} more, which --json lists.", faults.len() - MOST_FAULTS_LISTED));
            }
        }
        lines.iter().map(|line| one_line(line)).collect()
    }
}

impl SetReport<'_> {
    fn conditions(&self) -> [String; 3] {
        let get = |name| spelled(self.settings.get(name));
        let draft =
            if self.settings.get("draft").is_null() { "no draft".into() } else { format!("draft {}", get("draft")) };
        let hardware = Vec::from_iter(self.hardware.iter().map(String::as_str)).join("; ");
        let temperature = match self.settings.get("temperature").is_null() {
            true => "the server's own sampling".into(),
            false => format!("temperature {}", get("temperature")),
        };
        let sampling = match self.settings.get("seed").is_null() {
            true => "greedy".into(),
            false if self.settings.samples() > 1 => {
                format!("{temperature}, {} samples from seed {}", get("samples"), get("seed"))
            }
            false => format!("{temperature}, seed {}", get("seed")),
        };
        let prompts = match (self.settings.get("raw") == true, self.settings.get("think") == true) {
            (true, _) => "no chat template",
            (_, true) => "thinking on",
            _ => "thinking off",
        };
        let lookup = match ["lookup", "chain_lookup"].map(|name| self.settings.get(name) == true) {
            [true, _] | [_, true] => "on",
            _ => "off",
        };
        let (budget, tokens, cache) = (get("budget"), get("max_tokens"), get("kv_type"));
        if self.settings.is_remote() {
            return [
                format!("Model {}", get("model")),
                format!("The server at {}, timed by draftree {}", get("url"), get("version")),
                format!("Up to {tokens} new tokens, {sampling}, {prompts}"),
            ];
        }
        [
            format!("Model {}, {draft}", get("model")),
            format!("draftree {} on {hardware}", get("version")),
            format!(
                "Budget {budget}, lookup {lookup}, up to {tokens} new tokens, {sampling}, {prompts}, {cache} cache"
            ),
        ]
    }
}
