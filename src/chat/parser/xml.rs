//! Qwen's XML-like calls. Values are neither typed nor escaped, so an XML parser would be wrong for them.

use serde_json::Value;

use super::arguments::{Parameters, is_surely_string};
use super::prose::FUNCTION;
use super::scan::{Found, Input, Miss, Offer, Outcome};
use super::value::{BareValue, NEXT, PARAMETER};
use crate::chat::schema::Kinds;

/// A parameter whose value is being read.
struct Parameter {
    value: BareValue,
    kinds: Kinds,
    /// How much of the value has been passed on, once it is known to be a string.
    sent: Option<usize>,
}

/// Reads what follows `<function=NAME>`, and gives the arguments as JSON text.
pub struct XmlCall {
    name: String,
    /// The parameters so far, with their values as they were written.
    written: Vec<(String, String)>,
    current: Option<Box<Parameter>>,
    /// The types depend on all the arguments, so none is passed on before the end.
    waits_for_all: bool,
}

impl XmlCall {
    /// Takes `<function=NAME>` where a call's next tag follows it. With no opener before it, it must name a tool.
    pub fn open<'a>(input: &mut Input<'a>, has_opener: bool, offer: &Offer) -> Result<(&'a str, Self), Miss> {
        input.word(&[FUNCTION])?;
        let name = input.name()?;
        let goes_on = { *input }.optional(&NEXT)?.is_some() || has_opener && input.is_cut_within(&NEXT);
        if !goes_on || !offer.admits(name) || !has_opener && offer.tool(name).is_none() {
            return Err(Miss::No);
        }
        let waits_for_all = Parameters::of(offer.tool(name)).has_several_forms();
        Ok((name, Self { name: name.to_owned(), written: Vec::new(), current: None, waits_for_all }))
    }

    pub fn read(&mut self, input: &mut Input<'_>, offer: &Offer, found: &mut Vec<Found>) -> Outcome {
        let mut json = String::new();
        let outcome = match self.read_parameters(input, offer, &mut json) {
            Ok(()) => Outcome::Done,
            Err(Miss::Wait) => Outcome::Waiting,
            Err(Miss::No) => Outcome::Broken,
        };
        found.push(Found::Arguments(json));
        found.extend(matches!(outcome, Outcome::Done).then_some(Found::End));
        outcome
    }

    fn read_parameters(&mut self, input: &mut Input<'_>, offer: &Offer, json: &mut String) -> Result<(), Miss> {
        let parameters = || Parameters::of(offer.tool(&self.name));
        loop {
            if let Some(current) = &mut self.current {
                let is_new = |name: &str| self.written.iter().all(|(given, _)| given != name);
                let ended = current.value.read(input, &|name| is_new(name) && parameters().expects(name));
                if !self.waits_for_all {
                    *json += &current.more(ended.is_ok(), parameters);
                }
                ended?;
                self.written.extend(self.current.take().map(|current| (current.value.name, current.value.text)));
            }
            // A model that ends its turn after a whole parameter has only left out the closing tags.
            let mut ahead = *input;
            if input.is_at_end_of_turn() || ahead.word(&NEXT)? != PARAMETER {
                *input = ahead;
                break;
            }
            let value = BareValue::open(&mut ahead)?;
            if !self.waits_for_all {
                *json += &key(self.written.len(), &value.name);
            }
            let kinds = parameters().kinds(&value.name);
            (self.current, *input) = (Some(Box::new(Parameter { value, kinds, sent: None })), ahead);
        }
        if self.waits_for_all {
            for (index, value) in parameters().all_typed(&self.written).iter().enumerate() {
                *json += &(key(index, &self.written[index].0) + value);
            }
        }
        *json += if self.written.is_empty() { "{}" } else { "}" };
        Ok(())
    }
}

impl Parameter {
    /// The JSON text that can be passed on now.
    fn more<'a>(&mut self, has_ended: bool, parameters: impl Fn() -> Parameters<'a>) -> String {
        let BareValue { name, text, .. } = &self.value;
        if self.sent.is_none() && !is_surely_string(self.kinds, text) {
            return if has_ended { parameters().typed(name, text) } else { String::new() };
        }
        let sent = self.sent.replace(text.len());
        let quoted = Value::from(&text[sent.unwrap_or(0)..]).to_string();
        quoted[usize::from(sent.is_some())..quoted.len() - usize::from(!has_ended)].to_owned()
    }
}

fn key(index: usize, name: &str) -> String {
    format!("{}{}: ", if index == 0 { "{" } else { ", " }, Value::from(name))
}
