//! Finds the end of a value in Qwen's tags.
//!
//! A value may hold any of the tags, and even whole calls, while a model may leave out the closing tag, misspell it or
//! double it. So a tag counts by its place on the line, by what follows it, and by what the value itself has opened.

use super::prose::{FUNCTION, OPENERS};
use super::scan::{Input, Miss, decided};

pub const PARAMETER: &str = "<parameter=";
const END_OF_PARAMETER: &str = "</parameter>";
const END_OF_FUNCTION: &str = "</function>";
const END_OF_CALL: &str = "</tool_call>";
/// What may follow a function's name or a parameter.
pub const NEXT: [&str; 3] = [PARAMETER, END_OF_FUNCTION, END_OF_CALL];
/// A longer tag is no misspelling of the closing one.
const MAX_MISSPELT_BYTES: usize = 48;

pub struct BareValue {
    pub name: String,
    pub text: String,
    /// It began on a line of its own, as templates write it, so tags in the middle of its lines are text.
    is_block: bool,
    /// The calls and, outside them, the parameters that its text has opened and not closed.
    open_calls: usize,
    open_parameters: usize,
}

impl BareValue {
    /// Takes what follows `<parameter=`, with the one line break that belongs to the tag.
    pub fn open(input: &mut Input<'_>) -> Result<Self, Miss> {
        let name = input.name()?.to_owned();
        let is_block = decided(input.exactly(&["\n"]))?.is_some();
        Ok(Self { name, text: String::new(), is_block, open_calls: 0, open_parameters: 0 })
    }

    /// Takes text up to the end of the value, and its closing tags. `is_awaited` says whether the call may yet have a
    /// parameter of some name.
    pub fn read(&mut self, input: &mut Input<'_>, is_awaited: &dyn Fn(&str) -> bool) -> Result<(), Miss> {
        loop {
            self.text += input.take(input.text.find(['\n', '<']).unwrap_or(input.text.len()));
            if input.text.is_empty() {
                return Err(input.ran_out());
            }
            let mut tag = *input;
            let starts_line = tag.exactly(&["\n"]).is_ok() || self.text.is_empty();
            tag.text = tag.text.trim_start_matches([' ', '\t']);
            let is_other = |name: &str| name != self.name && is_awaited(name);
            if self.open_calls == 0
                && let Some(rest) = decided(self.ending(tag, starts_line, &is_other))?
            {
                *input = rest;
                return Ok(());
            }
            let length = self.count_tag(tag, starts_line)?.map_or(1, |rest| input.text.len() - rest.text.len());
            self.text += input.take(length);
        }
    }

    /// What follows the value, if it ends at this tag.
    fn ending<'a>(
        &self,
        mut input: Input<'a>,
        starts_line: bool,
        is_awaited: &dyn Fn(&str) -> bool,
    ) -> Result<Input<'a>, Miss> {
        let start = input.text;
        { input }.exactly(&["<"])?;
        let mut closings = 0;
        while input.optional(&[END_OF_PARAMETER])?.is_some() {
            closings += 1;
        }
        let is_misspelt = closings == 0 && decided(self.misspelt_closing(&mut input))?.is_some();
        if closings > 0 && input.is_cut_within(&NEXT) {
            return Ok(input);
        }
        let mut ahead = input;
        let next = ahead.word(&NEXT)?;
        let breaks_line = start[..start.len() - ahead.text.len()].contains('\n') || starts_line && !is_misspelt;
        let is_certain = closings > 0 && self.open_parameters == 0;
        let ends = (breaks_line || !self.is_block)
            && match next {
                _ if is_certain => true,
                _ if closings > 1 => false,
                PARAMETER => is_awaited(ahead.name()?),
                _ if closings == 1 => true,
                END_OF_FUNCTION => {
                    ahead.optional(&[END_OF_CALL])?;
                    ahead.is_at_end_of_turn() || ahead.optional(&[OPENERS[0], FUNCTION])?.is_some()
                }
                _ => false,
            };
        if ends { Ok(input) } else { Err(Miss::No) }
    }

    /// Takes a tag such as `</paramter>`, `</param`, `<parameter>` or `</NAME>`, unless it closes one of the value's own.
    fn misspelt_closing(&self, input: &mut Input<'_>) -> Result<(), Miss> {
        let end = input.text.bytes().take(MAX_MISSPELT_BYTES).position(|byte| b">\n".contains(&byte));
        let end = end.ok_or(if input.text.len() < MAX_MISSPELT_BYTES { input.ran_out() } else { Miss::No })?;
        let inside = &input.text[1..end];
        let word = inside.split('=').next().unwrap_or_default().trim_matches(['/', '\\', ' ']);
        let is_alike = || word.starts_with("param") || strsim::osa_distance(&word.to_lowercase(), "parameter") <= 2;
        let is_closing = inside == "parameter" || inside.starts_with(['/', '\\']) && (word == self.name || is_alike());
        if !is_closing || self.text.contains(&format!("<{word}")) {
            return Err(Miss::No);
        }
        input.take(end + usize::from(input.text[end..].starts_with('>')));
        Ok(())
    }

    /// Notes a tag that is part of the value, and gives what follows it.
    fn count_tag<'a>(&mut self, mut input: Input<'a>, starts_line: bool) -> Result<Option<Input<'a>>, Miss> {
        let Some(tag) = decided(input.exactly(&[FUNCTION, END_OF_FUNCTION, PARAMETER, END_OF_PARAMETER]))? else {
            return Ok(None);
        };
        match tag {
            FUNCTION => {
                let mut ahead = input;
                let is_named = decided(ahead.name())?.is_some();
                let is_laid_out = ahead.space().contains('\n') || !self.is_block || self.open_calls > 0;
                match ahead.optional(&NEXT[..2])?.filter(|_| is_named) {
                    Some(END_OF_FUNCTION) => return Ok(Some(ahead)),
                    next => self.open_calls += usize::from(next.is_some() && is_laid_out),
                }
            }
            END_OF_FUNCTION if self.open_calls > 0 => {
                let follows_value = self.text.trim_ascii_end().ends_with(END_OF_PARAMETER);
                self.open_calls -= usize::from(follows_value || { input }.optional(&[END_OF_CALL])?.is_some());
            }
            END_OF_FUNCTION => {}
            _ if self.open_calls > 0 => {}
            PARAMETER => self.open_parameters += usize::from(starts_line),
            _ => self.open_parameters = self.open_parameters.saturating_sub(1),
        }
        Ok(Some(input))
    }
}
