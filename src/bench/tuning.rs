//! What `tune` reports. The structs here are its JSON, and scripts rely on their names.

use serde::Serialize;
use serde_json::Value;

use super::report::one_line;
use super::row::Mode;
use crate::budget::Outcome;
use crate::decode::{AcceptedBy, Budget};
use crate::support::layout;

const FORMAT: u64 = 1;
const BAR_WIDTH: usize = 40;
const BEST: &str = " best";
/// `auto` is recommended only if it is this many times as fast as the best fixed budget, since its estimate leaves out
/// the time that the draft needs to catch up after plain steps.
const CLEAR_LEAD: f64 = 1.05;

/// What ran, and where.
#[derive(Serialize)]
pub struct Conditions {
    pub model: String,
    pub draft: Option<String>,
    pub hardware: Vec<String>,
    /// Whether lookup joined the trees, or the chains if there are only those.
    pub lookup: bool,
    pub seed: Option<u64>,
    pub prompts: usize,
    /// Those after each prompt's first.
    pub tokens: usize,
}

#[derive(Clone, Serialize)]
struct Point {
    mode: Mode,
    /// A number, or "auto".
    budget: Value,
    steps: usize,
    drafted: usize,
    accepted_by: AcceptedBy,
    draft_ms: f64,
    target_ms: f64,
    tokens_per_step: f64,
    tokens_per_second: f64,
    speedup: f64,
}

#[derive(Serialize)]
pub struct Report {
    format: u64,
    #[serde(flatten)]
    conditions: Conditions,
    curve: Vec<Point>,
    /// The fastest that is not `auto`.
    best: Point,
}

/// The first of the fastest among fixed budgets, of which there must be one.
pub fn fastest(outcomes: &[Outcome]) -> &Outcome {
    let fixed = outcomes.iter().filter(|outcome| outcome.budget != Budget::Auto);
    fixed.min_by(|left, right| left.total_ms().total_cmp(&right.total_ms())).expect("a budget was swept")
}

impl Report {
    /// The first outcome is that of plain decoding, and there must have been a step.
    pub fn new(conditions: Conditions, outcomes: &[Outcome]) -> Self {
        let point = |outcome: &Outcome| Point {
            mode: match outcome.budget {
                Budget::Nodes(0) => Mode::Plain,
                _ if outcome.chain => Mode::Chain,
                _ => Mode::Tree,
            },
            budget: if let Budget::Nodes(nodes) = outcome.budget { nodes.into() } else { "auto".into() },
            steps: outcome.steps,
            drafted: outcome.drafted,
            accepted_by: outcome.accepted_by,
            draft_ms: outcome.draft_ms,
            target_ms: outcome.target_ms,
            tokens_per_step: conditions.tokens as f64 / outcome.steps as f64,
            tokens_per_second: 1e3 * conditions.tokens as f64 / outcome.total_ms(),
            speedup: outcomes[0].total_ms() / outcome.total_ms(),
        };
        let (curve, best) = (outcomes.iter().map(point).collect(), point(fastest(outcomes)));
        Self { format: FORMAT, conditions, curve, best }
    }

    pub fn text(&self, width: usize) -> String {
        let Conditions { model, draft, hardware, lookup, seed, prompts, tokens } = &self.conditions;
        let pair = format!("{model} with {} on {}", draft.as_deref().unwrap_or_default(), hardware.join("; "));
        let seed = seed.map(|seed| format!(", seed {seed}")).unwrap_or_default();
        let lookup = if *lookup { "on" } else { "off" };
        let work = format!(
            "{tokens} tokens after {prompts} prompt{}{seed}, lookup {lookup}",
            if *prompts == 1 { "" } else { "s" }
        );
        format!(
            "{}\n{work}\n\n{}\n\n{}",
            layout::wrap(&one_line(&pair), width, "  "),
            self.chart(width),
            layout::wrap(&self.advice(), width, "  ")
        )
    }

    /// The bars stand beside the figures, or below them in a narrow terminal.
    fn chart(&self, width: usize) -> String {
        let header = ["mode", "budget", "tree size", "tokens/step", "by lookup", "ms/step", "tokens/s", "speed-up"];
        let rows = self.curve.iter().map(|point| {
            let steps = point.steps as f64;
            vec![
                point.mode.to_string(),
                super::jsonl::spelled(&point.budget),
                format!("{:.1}", point.drafted as f64 / steps),
                format!("{:.2}", point.tokens_per_step),
                format!("{:.2}", point.accepted_by.lookup as f64 / steps),
                format!("{:.2}", (point.draft_ms + point.target_ms) / steps),
                format!("{:.1}", point.tokens_per_second),
                format!("{:.2}", point.speedup),
            ]
        });
        let grid = Vec::from_iter(std::iter::once(header.map(String::from).to_vec()).chain(rows));
        let most = self.curve.iter().map(|point| point.speedup).fold(0.0, f64::max);
        let bars = self.curve.iter().map(|point| {
            let is_best = (point.mode, &point.budget) == (self.best.mode, &self.best.budget);
            let length = (BAR_WIDTH as f64 * point.speedup / most).round().max(1.0) as usize;
            format!("  {}{}", "█".repeat(length), if is_best { BEST } else { "" })
        });
        let beside = |table: &str| {
            let column = table.lines().map(str::len).max().unwrap_or(0);
            let lines = table.lines().zip(std::iter::once(String::new()).chain(bars));
            Vec::from_iter(lines.map(|(line, bar)| format!("{line:column$}{bar}").trim_end().to_owned())).join("\n")
        };
        let figures = layout::split_table(&grid, 2, width);
        if layout::fits(&figures, width.saturating_sub(2 + BAR_WIDTH + BEST.len())) {
            return beside(&figures);
        }
        let names = layout::table(grid.iter().map(|row| row[..2].to_vec()).collect(), |_| false);
        format!("{figures}\n\n{}", beside(&names))
    }

    fn advice(&self) -> String {
        let Point { mode, budget, speedup, .. } = &self.best;
        let gain = format!("{speedup:.2} times as fast as plain decoding");
        let auto = self.curve.iter().find(|point| point.budget == "auto" && point.speedup > CLEAR_LEAD * speedup);
        let fixed = match mode {
            Mode::Plain if auto.is_some() => "No fixed budget beats plain decoding here.".to_owned(),
            Mode::Plain => "No fixed budget beats plain decoding here. Use no draft: --draft none".to_owned(),
            Mode::Chain => format!("The best fixed budget is a chain, {gain}.\nUse it: --chain --budget {budget}"),
            _ => format!("The best fixed budget is a tree, {gain}.\nUse it: --budget {budget}"),
        };
        match auto {
            Some(auto) => {
                format!("{fixed}\nThe default, --budget auto, does better: {:.2} times as fast", auto.speedup)
            }
            None => fixed,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The advice where plain decoding takes 100 ms.
    fn advice(tree_ms: f64, auto_ms: f64) -> String {
        let outcomes = [(Budget::Nodes(0), 100.0), (Budget::Nodes(3), tree_ms), (Budget::Auto, auto_ms)];
        let outcomes = outcomes.map(|(budget, target_ms)| Outcome {
            budget,
            chain: false,
            steps: 1,
            drafted: 0,
            accepted_by: AcceptedBy::default(),
            draft_ms: 0.0,
            target_ms,
        });
        let (model, hardware) = (String::new(), Vec::new());
        let conditions = Conditions { model, draft: None, hardware, lookup: true, seed: None, prompts: 1, tokens: 1 };
        Report::new(conditions, &outcomes).advice()
    }

    #[test]
    fn the_advice_keeps_auto_where_it_is_clearly_the_fastest() {
        assert!(advice(200.0, 99.0).ends_with("Use no draft: --draft none"));
        assert!(advice(200.0, 80.0).ends_with("here.\nThe default, --budget auto, does better: 1.25 times as fast"));
        assert!(advice(50.0, 50.0).ends_with("--budget 3"));
        assert!(
            advice(50.0, 40.0).ends_with("--budget 3\nThe default, --budget auto, does better: 2.50 times as fast")
        );
    }
}
