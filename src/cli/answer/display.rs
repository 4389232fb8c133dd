//! Prints an answer while it streams. A pipe gets exactly the text. A terminal gets no control characters but our
//! colours, and a final newline.

use std::io::{self, IsTerminal, Write};

use console::Style;

use super::wrap::Wrapper;
use crate::chat::{ChatPrompt, Event, Parser};
use crate::cli::terminal::{output_width, printable};
use crate::decode::{Finish, Generation, Source, StepOutput};

#[derive(Clone, Copy, PartialEq)]
pub enum Layout {
    /// The text as the model wrote it.
    AsWritten,
    /// The answer, with its reasoning only on a terminal.
    Split,
    /// The same, wrapped at words on a terminal, and with a newline after each answer.
    Chat,
}

pub struct Display {
    layout: Layout,
    /// Sets the reasoning apart, which then only a terminal gets.
    parser: Option<Parser>,
    wrapper: Option<Wrapper>,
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
    pub fn new(prompt: &ChatPrompt, layout: Layout, shows_steps: bool) -> Self {
        let shows_steps = shows_steps && console::colors_enabled();
        let (pending, line_is_open, follows_reasoning) = Default::default();
        let on_terminal = shows_steps || io::stdout().is_terminal();
        let parser = (layout != Layout::AsWritten).then(|| prompt.parser());
        let wrapper = (layout == Layout::Chat && io::stdout().is_terminal()).then(Wrapper::default);
        Self { layout, parser, wrapper, on_terminal, shows_steps, pending, line_is_open, follows_reasoning }
    }

    pub fn show(&mut self, step: &StepOutput) -> io::Result<()> {
        self.wrapper.iter_mut().for_each(|wrapper| wrapper.width = output_width());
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
        self.wrapper.iter_mut().for_each(|wrapper| wrapper.flush(&mut self.pending));
        if self.line_is_open && self.on_terminal || self.layout == Layout::Chat && !self.on_terminal {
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
                self.put("\n\n", &Style::new());
                // A fence that the reasoning has left open is none of the answer's.
                self.wrapper.iter_mut().for_each(Wrapper::begin_anew);
            }
            self.line_is_open = !text.ends_with('\n');
            if self.on_terminal {
                let style = if is_reasoning { style.clone().dim() } else { style.clone() };
                self.put(&printable(&text.replace('\r', "")), &style);
            } else {
                self.pending += text;
            }
        }
    }

    fn put(&mut self, text: &str, style: &Style) {
        match &mut self.wrapper {
            Some(wrapper) => wrapper.push(text, style, &mut self.pending),
            None => self.pending += &style.apply_to(text).to_string(),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        let mut stdout = io::stdout().lock();
        stdout.write_all(std::mem::take(&mut self.pending).as_bytes()).and_then(|()| stdout.flush())
    }
}
