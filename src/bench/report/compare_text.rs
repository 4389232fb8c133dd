//! A comparison of runs for a terminal, as Markdown and as a chart.

use super::cells::{NONE, count, grid, number, one_line, speedup};
use super::compare::{ComparedRun, ComparedSet, Comparison, Line};
use super::markdown;
use super::svg::{Bar, Canvas, HEADING, NOTE, RUN_COLOURS, WARNING};
use crate::bench::jsonl::spelled;
use crate::bench::row::Mode;
use crate::bench::score::Difference;
use crate::bench::settings::label;
use crate::support::layout::{self, Grid};

#[rustfmt::skip]
const COLUMNS: [&str; 14] = [
    "run", "mode", "tokens/s", "total tokens/s", "vs first (95%)", "first token ms", "tokens/step", "score", "score (95%)",
    "pass@k", "score vs first (95%)", "beyond chance", "cut off", "same output",
];
/// These are left out of a table that has nothing for them.
const OPTIONAL: [&str; 6] =
    ["total tokens/s", "tokens/step", "score (95%)", "pass@k", "score vs first (95%)", "beyond chance"];
const NAME_COLUMNS: usize = 2;

/// A chart's title, and for one line the length of its bar and the text beside it.
type Panel = (&'static str, fn(&Line) -> Option<(f64, String)>);

/// This panel is drawn only where requests ran at once.
const TOTAL_SPEED: &str = "tokens a second in total";
const PANELS: [Panel; 4] = [
    ("tokens a second", |line| {
        let speed = line.figures.tokens_per_second?;
        Some((speed, line.speedup_text().map_or(format!("{speed:.1}"), |speedup| format!("{speed:.1} · {speedup}"))))
    }),
    (TOTAL_SPEED, |line| line.figures.total_tokens_per_second.map(|speed| (speed, format!("{speed:.1}")))),
    ("tokens per step", |line| line.figures.tokens_per_step.map(|tokens| (tokens, format!("{tokens:.2}")))),
    ("score", |Line { figures, .. }| {
        Some((figures.score?, format!("{} · {}", figures.score_text(), figures.score_interval_text())))
    }),
];

impl Comparison<'_> {
    pub fn table(&self, width: usize) -> String {
        let lines = |lines: Vec<String>| layout::wrap(&lines.join("\n"), width, "   ");
        let mut parts = vec![lines(self.legend())];
        for set in &self.sets {
            parts.push(format!(
                "{}\n{}",
                lines(vec![set.title()]),
                layout::split_table(&set.grid(), NAME_COLUMNS, width)
            ));
        }
        parts.push(lines(self.remarks()));
        markdown::paragraphs(parts)
    }

    pub fn markdown(&self) -> String {
        let mut parts = vec![markdown::list(&self.legend())];
        for set in &self.sets {
            parts.extend([markdown::list(&[set.title()]), markdown::table(&set.grid(), NAME_COLUMNS)]);
        }
        parts.push(markdown::list(&self.remarks()));
        markdown::paragraphs(parts)
    }

    pub fn svg(&self) -> String {
        let mut canvas = Canvas::new();
        canvas.paragraph("Runs compared, with the speed against the first run and its 95% interval", HEADING);
        self.legend().iter().for_each(|line| canvas.paragraph(line, NOTE));
        for (set, (title, measure)) in self.sets.iter().flat_map(|set| PANELS.map(|panel| (set, panel))) {
            let most = set.lines().filter_map(|(_, line)| Some(measure(line)?.0)).reduce(f64::max);
            let Some(most) = most.filter(|_| title != TOTAL_SPEED || set.is_shared()) else { continue };
            let bars = set.lines().map(|(run, line)| {
                let (value, text) = measure(line).unwrap_or((0.0, "not measured".to_owned()));
                let (name, colour) =
                    (format!("{} {}", letter(run), line.figures.mode), RUN_COLOURS[run % RUN_COLOURS.len()]);
                // A score's bar is a share of all answers, and not of the best score.
                Bar { name, colour, share: if title == "score" { value } else { value / most }, text }
            });
            canvas.bars(&format!("{}: {title}", set.title()), bars);
        }
        self.remarks().iter().for_each(|line| canvas.paragraph(line, WARNING));
        canvas.finish("Speed, tokens per step and score of each run")
    }

    /// Each run's letter and file, with the settings in which it stands apart. Sets are named only where they differ.
    fn legend(&self) -> Vec<String> {
        let describe = |(place, run): (usize, &super::compare::Run<'_>)| {
            let own = self.sets.iter().filter_map(|set| Some((set.set, set.runs.iter().find(|it| it.run == place)?)));
            let mut own: Vec<_> = own.map(|(set, run)| (set, run.differences_text())).collect();
            own.retain(|(_, text)| !text.is_empty());
            let settings = match &own[..] {
                [] => String::new(),
                [(_, first), ..] if own.iter().all(|(_, text)| text == first) => format!(": {first}"),
                _ => format!(
                    ": {}",
                    Vec::from_iter(own.iter().map(|(set, text)| format!("in {set}, {text}"))).join("; ")
                ),
            };
            one_line(&format!("{}  {}{settings}", letter(place), run.file))
        };
        self.runs.iter().enumerate().map(describe).collect()
    }

    fn remarks(&self) -> Vec<String> {
        let mut lines = Vec::new();
        for ComparedSet { set, common_prompts, other_prompts, reworded_prompts, runs } in &self.sets {
            if runs.len() < self.runs.len() {
                let letters = Vec::from_iter(runs.iter().map(|run| letter(run.run))).join(", ");
                lines.push(format!("Not in every run: {set} is only in {letters}."));
            }
            if *common_prompts == 0 {
                lines.push(format!("No common prompts: each run's figures for {set} are of its own prompts."));
            } else if *other_prompts > 0 {
                lines.push(format!(
                    "Left out: {} of {set} that not every run answered.",
                    count(*other_prompts, "prompt")
                ));
            }
            if *reworded_prompts > 0 {
                lines.push(format!(
                    "Different wording: the runs differ in {} of {set}.",
                    count(*reworded_prompts, "prompt")
                ));
            }
            for (run, line) in runs.iter().flat_map(|run| run.modes.iter().map(move |line| (run.run, line))) {
                // A first run with one mode leaves no doubt about what a server is held against.
                let is_plain_to_see = line.figures.mode == Mode::Remote && runs[0].modes.len() == 1;
                let base = line.against_first.as_ref().map(|first| first.mode);
                if let Some(base) = base.filter(|&base| base != line.figures.mode && !is_plain_to_see) {
                    let (own, first) = (letter(run), letter(runs[0].run));
                    lines.push(format!(
                        "Other mode: in {set}, {own} {} is held against {first} {base}.",
                        line.figures.mode
                    ));
                }
            }
        }
        let mut lines: Vec<_> = lines.iter().map(|line| one_line(line)).collect();
        for (place, run) in self.runs.iter().enumerate() {
            lines.extend(run.report.remarks().iter().map(|remark| format!("{}: {remark}", letter(place))));
        }
        lines
    }
}

impl ComparedSet<'_> {
    fn title(&self) -> String {
        match self.common_prompts {
            0 => one_line(self.set),
            prompts => format!("{}, {}", one_line(self.set), count(prompts, "prompt")),
        }
    }

    fn is_shared(&self) -> bool {
        self.runs.iter().any(|run| run.is_shared)
    }

    /// Each with its run. The runs of one mode are neighbours, since those are what a reader compares.
    fn lines(&self) -> impl Iterator<Item = (usize, &Line)> {
        let mut lines: Vec<_> = self.runs.iter().flat_map(|run| run.modes.iter().map(|line| (run.run, line))).collect();
        lines.sort_by_key(|(_, line)| line.figures.mode);
        lines.into_iter()
    }

    fn grid(&self) -> Grid {
        let rows = self.lines().map(|(run, line)| {
            let (figures, against_first) = (&line.figures, line.against_first.as_ref());
            let score = against_first.and_then(|first| first.score);
            let points = |Difference { difference, interval: [low, high], .. }| {
                format!("{:+.1} ({:+.1} to {:+.1})", 100.0 * difference, 100.0 * low, 100.0 * high)
            };
            [
                letter(run),
                figures.mode.to_string(),
                number(figures.tokens_per_second, 1),
                number(figures.total_tokens_per_second.filter(|_| self.is_shared()), 1),
                line.speedup_text().unwrap_or(NONE.into()),
                number(figures.first_token_ms, 0),
                number(figures.tokens_per_step, 2),
                figures.score_text(),
                figures.score_interval_text(),
                figures.pass_at_text(),
                score.map_or(NONE.into(), points),
                score.map_or(NONE, |score| if score.beyond_chance { "yes" } else { "no" }).to_owned(),
                figures.cut_off.to_string(),
                against_first.map_or(NONE.into(), |first| format!("{}/{}", first.same_output, first.compared)),
            ]
        });
        grid(COLUMNS, &OPTIONAL, rows)
    }
}

impl ComparedRun {
    fn differences_text(&self) -> String {
        let described = self.differences.iter().map(|(name, value)| {
            let text = match value.as_array() {
                Some(items) => Vec::from_iter(items.iter().map(spelled)).join(","),
                None if value.is_null() => "none".to_owned(),
                None if *name == "lookup" => if value == true { "on" } else { "off" }.to_owned(),
                None => spelled(value),
            };
            format!("{} {text}", label(name))
        });
        Vec::from_iter(described).join(", ")
    }
}

impl Line {
    fn speedup_text(&self) -> Option<String> {
        self.against_first.as_ref().and_then(|first| speedup(first.speedup, first.speedup_interval))
    }
}

/// A to Z, and then numbers.
fn letter(run: usize) -> String {
    ('A'..='Z').nth(run).map_or((run + 1).to_string(), String::from)
}
