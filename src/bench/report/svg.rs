//! Bar charts that need no script, style sheet or font of their own.

use crate::bench::row::Mode;

const WIDTH: f64 = 800.0;
const MARGIN: f64 = 20.0;
const BARS_LEFT: f64 = 90.0;
/// Leaves room for the label of the longest bar.
const BARS_WIDTH: f64 = 480.0;
const LINE: f64 = 18.0;
const BAR: f64 = 20.0;
/// Characters that fit across the chart. A longer text is wrapped.
const COLUMNS: usize = 105;

pub const HEADING: &str = r#"font-size="15" font-weight="bold""#;
pub const NOTE: &str = r##"font-size="12" fill="#555""##;
pub const WARNING: &str = r##"font-size="12" fill="#b00020""##;

/// From Okabe and Ito's palette, which people with any colour vision can tell apart.
pub const RUN_COLOURS: [&str; 6] = ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00"];

pub fn mode_colour(mode: Mode) -> &'static str {
    match mode {
        Mode::Plain => "#999999",
        Mode::Chain => "#56b4e9",
        Mode::Tree => "#0072b2",
        Mode::Remote => "#e69f00",
    }
}

pub struct Bar {
    pub name: String,
    pub colour: &'static str,
    /// Of the longest bar that there is room for.
    pub share: f64,
    pub text: String,
}

/// The elements so far, and how far down they reach.
pub struct Canvas {
    elements: Vec<String>,
    y: f64,
}

impl Canvas {
    pub fn new() -> Self {
        Self { elements: Vec::new(), y: MARGIN / 2.0 }
    }

    pub fn finish(self, title: &'static str) -> String {
        let (height, elements) = (self.y + MARGIN, self.elements.join("\n"));
        format!(
            r##"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}" role="img" font-family="sans-serif" font-size="13" fill="#222">
<title>{title}</title>
<rect width="{WIDTH}" height="{height}" fill="#fff"/>
{elements}
</svg>
"##
        )
    }

    fn text(&mut self, x: f64, y: f64, text: &str, style: &str) {
        let text = text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
        self.elements.push(format!(r#"<text x="{x:.1}" y="{y:.1}" {style}>{text}</text>"#));
    }

    pub fn paragraph(&mut self, text: &str, style: &str) {
        let mut rest = text;
        while !rest.is_empty() {
            let overflow = rest.char_indices().nth(COLUMNS).map(|(at, _)| at);
            let end = overflow.map_or(rest.len(), |at| rest[..at].rfind(' ').map_or(at, |space| space + 1));
            self.y += LINE;
            self.text(MARGIN, self.y, &rest[..end], style);
            rest = &rest[end..];
        }
    }

    pub fn bars(&mut self, heading: &str, bars: impl Iterator<Item = Bar>) {
        self.y += LINE / 2.0;
        self.paragraph(heading, HEADING);
        self.y += LINE / 2.0;
        for Bar { name, colour, share, text } in bars {
            let (y, baseline) = (self.y, self.y + BAR * 0.72);
            // Where nothing was measured the share is NaN, which `max` turns into zero.
            let width = share.max(0.0) * BARS_WIDTH;
            self.text(BARS_LEFT - 8.0, baseline, &name, r#"text-anchor="end""#);
            self.elements
                .push(format!(r#"<rect x="{BARS_LEFT}" y="{y}" width="{width:.1}" height="{BAR}" fill="{colour}"/>"#));
            self.text(BARS_LEFT + width + 8.0, baseline, &text, "");
            self.y += BAR + 4.0;
        }
    }
}
