//! Prints an answer while it streams. A pipe gets exactly the text. A terminal gets no control characters but our
//! colours, and a final newline.

use std::io::{self, IsTerminal, Write};

use console::Style;

use crate::chat::{Event, Parser};
use crate::cli::terminal::printable;
use crate::decode::{Finish, Generation, Source, StepOutput};

pub struct Display {
    /// Sets the reasoning apart, which then only a terminal gets.
    parser: Option<Parser>,
    on_terminal: bool,
    shows_steps: bool,
    /// What has yet to be written.
    pending: String,
    line_is_open: bool,
    follows_reasoning: bool,
}

fn style_of(source: Source) -> Style {
    match source {
        Source::Target => Style::new(),
        Source::Draft => Style::new().green(),
        Source::Lookup => Style::new().magenta(),
        Source::Grammar => Style::new().cyan(),
    }
}

impl Display {
    pub fn new(parser: Option<Parser>, shows_steps: bool) -> Self {
        let shows_steps = shows_steps && console::colors_enabled();
        let (pending, line_is_open, follows_reasoning) = Default::default();
        let on_terminal = shows_steps || io::stdout().is_terminal();
        Self { parser, on_terminal, shows_steps, pending, line_is_open, follows_reasoning }
    }

    pub fn show(&mut self, step: &StepOutput) -> io::Result<()> {
        let of_tokens: usize = step.tokens.iter().map(|token| token.text.len()).sum();
        let texts = step.tokens.iter().map(|token| (&token.text[..], token.source));
        for (text, source) in texts.chain([(&step.text[of_tokens..], Source::Target)]) {
            let events = self.parser.as_mut().map_or_else(|| vec![Event::Content(text.into())], |own| own.push(text));
            self.add(events, if self.shows_steps { style_of(source) } else { Style::new() });
        }
        self.flush()
    }

    pub fn finish(mut self, generation: &Generation) -> io::Result<()> {
        let held_back = self.parser.as_mut().map(|parser| parser.finish(matches!(generation.finish, Finish::Eos)));
        self.add(held_back.unwrap_or_default(), Style::new());
        if self.line_is_open && self.on_terminal || self.parser.is_some() && !self.on_terminal {
            self.pending.push('\n');
        }
        if self.shows_steps {
            let by = generation.stats.accepted_by;
            let own = generation.tokens.len() - generation.stats.accepted();
            let counts = [
                (Source::Draft, by.draft, "guessed by the draft"),
                (Source::Lookup, by.lookup, "by lookup"),
                (Source::Grammar, by.grammar, "forced by the schema"),
                (Source::Target, own, "from the target, one for each pass"),
            ];
            let counts = counts.into_iter().filter(|&(source, count, _)| count > 0 || source != Source::Grammar);
            let legend =
                counts.map(|(source, count, words)| style_of(source).apply_to(format!("{count} {words}")).to_string());
            self.pending += &format!("\n{}\n", Vec::from_iter(legend).join(", "));
        }
        self.flush()
    }

    fn add(&mut self, events: Vec<Event>, style: Style) {
        for event in events {
            let (text, is_reasoning) = match &event {
                Event::Content(text) if !text.is_empty() => (text, false),
                Event::Reasoning(text) if self.on_terminal => (text, true),
                _ => continue,
            };
            if std::mem::replace(&mut self.follows_reasoning, is_reasoning) && !is_reasoning {
                self.pending += "\n\n";
            }
            self.line_is_open = !text.ends_with('\n');
            if self.on_terminal {
                let style = if is_reasoning { style.clone().dim() } else { style.clone() };
                self.pending += &style.apply_to(printable(&text.replace('\r', ""))).to_string();
            } else {
                self.pending += text;
            }
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        let mut stdout = io::stdout().lock();
        stdout.write_all(std::mem::take(&mut self.pending).as_bytes()).and_then(|()| stdout.flush())
    }
}
