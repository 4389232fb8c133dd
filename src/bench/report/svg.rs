//! The report as a bar chart of tokens a second. It needs no script, style sheet or font of its own.

use super::text::one_line;
use super::{Figures, Report};
use crate::bench::row::Mode;

const WIDTH: f64 = 800.0;
const MARGIN: f64 = 20.0;
const BARS_LEFT: f64 = 80.0;
/// Leaves room for the label of the longest bar.
const BARS_WIDTH: f64 = 480.0;
const LINE: f64 = 18.0;
const BAR: f64 = 20.0;
/// Characters that fit across the chart. A longer text is wrapped.
const COLUMNS: usize = 105;

const HEADING: &str = r#"font-size="15" font-weight="bold""#;
const NOTE: &str = r##"font-size="12" fill="#555""##;
const WARNING: &str = r##"font-size="12" fill="#b00020""##;

/// The elements so far, and how far down they reach.
struct Canvas {
    elements: Vec<String>,
    y: f64,
}

impl Report<'_> {
    pub fn svg(&self) -> String {
        let mut canvas = Canvas { elements: Vec::new(), y: MARGIN / 2.0 };
        canvas.paragraph("Decoding speed in tokens a second, with the speed-up and its 95% interval", HEADING);
        self.conditions().iter().for_each(|line| canvas.paragraph(line, NOTE));
        let fastest =
            self.lines().filter_map(|(_, figures)| figures.tokens_per_second).fold(f64::MIN_POSITIVE, f64::max);
        for set in &self.sets {
            canvas.y += LINE / 2.0;
            canvas.paragraph(&one_line(set.set), HEADING);
            canvas.y += LINE / 2.0;
            set.modes.iter().for_each(|figures| canvas.bar(figures, fastest));
        }
        self.remarks().iter().for_each(|line| canvas.paragraph(line, WARNING));
        let (height, elements) = (canvas.y + MARGIN, canvas.elements.join("\n"));
        format!(
            r##"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}" role="img" font-family="sans-serif" font-size="13" fill="#222">
<title>Decoding speed by set and mode</title>
<rect width="{WIDTH}" height="{height}" fill="#fff"/>
{elements}
</svg>
"##
        )
    }
}

impl Canvas {
    fn text(&mut self, x: f64, y: f64, text: &str, style: &str) {
        let text = text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
        self.elements.push(format!(r#"<text x="{x:.1}" y="{y:.1}" {style}>{text}</text>"#));
    }

    fn paragraph(&mut self, text: &str, style: &str) {
        let mut rest = text;
        while !rest.is_empty() {
            let overflow = rest.char_indices().nth(COLUMNS).map(|(at, _)| at);
            let end = overflow.map_or(rest.len(), |at| rest[..at].rfind(' ').map_or(at, |space| space + 1));
            self.y += LINE;
            self.text(MARGIN, self.y, &rest[..end], style);
            rest = &rest[end..];
        }
    }

    fn bar(&mut self, figures: &Figures, fastest: f64) {
        // From Okabe and Ito's palette, which people with any colour vision can tell apart.
        let colour = match figures.mode {
            Mode::Plain => "#999999",
            Mode::Chain => "#56b4e9",
            Mode::Tree => "#0072b2",
        };
        let (y, baseline) = (self.y, self.y + BAR * 0.72);
        let width = figures.tokens_per_second.unwrap_or(0.0).max(0.0) / fastest * BARS_WIDTH;
        let speed = figures.tokens_per_second.map_or("not measured".to_owned(), |speed| format!("{speed:.1}"));
        let label = figures.speedup_text().map_or(speed.clone(), |speedup| format!("{speed} · {speedup}"));
        self.text(BARS_LEFT - 8.0, baseline, &figures.mode.to_string(), r#"text-anchor="end""#);
        self.elements
            .push(format!(r#"<rect x="{BARS_LEFT}" y="{y}" width="{width:.1}" height="{BAR}" fill="{colour}"/>"#));
        self.text(BARS_LEFT + width + 8.0, baseline, &label, "");
        self.y += BAR + 4.0;
    }
}
