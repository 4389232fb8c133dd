//! Qwen's XML-like calls. Values are neither typed nor escaped, so an XML parser would be wrong for them.

use serde_json::Value;

use super::scan::{Found, Input, Miss, Outcome};
use crate::chat::conversation::Tool;
use crate::chat::schema::allows_string;

/// What may follow a function's name or a parameter.
const NEXT: [&str; 3] = ["<parameter=", "</function>", "</tool_call>"];

enum Place {
    BetweenParameters,
    BeforeValue,
    InValue,
}

/// Reads what follows `<function=NAME>`, and gives the arguments as JSON text.
pub struct XmlCall {
    tool: Option<Tool>,
    place: Place,
    parameters: usize,
    /// The value so far, unless it is a string. A string is passed on as it comes.
    untyped: Option<String>,
}

impl XmlCall {
    pub fn new(tool: Option<Tool>) -> Self {
        Self { tool, place: Place::BetweenParameters, parameters: 0, untyped: None }
    }

    /// A model that ends its answer after a whole parameter has only left out the closing tags.
    pub fn read(&mut self, input: &mut Input<'_>, ended_by_model: bool, found: &mut Vec<Found>) -> Outcome {
        let mut json = String::new();
        let outcome = loop {
            let step = match self.place {
                Place::BetweenParameters if ended_by_model && input.text.trim().is_empty() => break Outcome::Done,
                Place::BetweenParameters => match self.next_parameter(input, &mut json) {
                    Ok(false) => break Outcome::Done,
                    other => other.map(drop),
                },
                Place::BeforeValue => match input.exactly(&["\n"]) {
                    Err(Miss::Wait) => Err(Miss::Wait),
                    _ => {
                        self.place = Place::InValue;
                        Ok(())
                    }
                },
                Place::InValue => self.value(input, &mut json),
            };
            match step {
                Ok(()) => {}
                Err(Miss::Wait) => break Outcome::Waiting,
                Err(Miss::No) => break Outcome::Broken,
            }
        };
        let is_whole = matches!(outcome, Outcome::Done);
        if is_whole {
            json += if self.parameters == 0 { "{}" } else { "}" };
        }
        found.push(Found::Arguments(json));
        found.extend(is_whole.then_some(Found::End));
        outcome
    }

    /// Whether there is another.
    fn next_parameter(&mut self, input: &mut Input<'_>, json: &mut String) -> Result<bool, Miss> {
        let mut ahead = *input;
        if ahead.word(&NEXT)? != NEXT[0] {
            *input = ahead;
            return Ok(false);
        }
        let key = ahead.name()?;
        let is_string = self.tool.as_ref().is_none_or(|tool| allows_string(tool, key));
        let separator = if self.parameters == 0 { "{" } else { ", " };
        *json += &format!("{separator}{}: {}", Value::from(key), if is_string { "\"" } else { "" });
        (self.place, self.untyped, *input) = (Place::BeforeValue, (!is_string).then(String::new), ahead);
        self.parameters += 1;
        Ok(true)
    }

    fn value(&mut self, input: &mut Input<'_>, json: &mut String) -> Result<(), Miss> {
        let ends = input
            .text
            .match_indices(['\n', '<'])
            .map(|(at, _)| (at, closing(Input { text: &input.text[at..], ..*input })));
        let (length, closing) =
            { ends }.find(|(_, closing)| *closing != Err(Miss::No)).unwrap_or((input.text.len(), Err(input.ran_out())));
        let text = input.take(length);
        match &mut self.untyped {
            Some(value) => *value += text,
            None => {
                let quoted = Value::from(text).to_string();
                *json += &quoted[1..quoted.len() - 1];
            }
        }
        input.take(closing?);
        *json += &self.untyped.take().map_or("\"".to_owned(), |value| typed(&value));
        self.place = Place::BetweenParameters;
        Ok(())
    }
}

/// The length of the closing tag at the start of `input`, with the one newline that belongs to it.
/// A value may hold that tag too, so it counts only before what can follow a parameter.
fn closing(mut input: Input<'_>) -> Result<usize, Miss> {
    let tag = input.exactly(&["\n</parameter>", "</parameter>"])?;
    match input.word(&NEXT) {
        Err(Miss::No) if input.is_last && NEXT.iter().any(|next| next.starts_with(input.text.trim_start())) => {
            Ok(tag.len())
        }
        other => other.map(|_| tag.len()),
    }
}

/// JSON text for a value that is no string. If it is not JSON it stays a string, so that the tool can report it.
fn typed(text: &str) -> String {
    match text.trim() {
        "True" => "true".to_owned(),
        "False" => "false".to_owned(),
        "None" => "null".to_owned(),
        // Inside the brackets it is as deep as it will be among the arguments.
        json if serde_json::from_str::<[Value; 1]>(&format!("[{json}]")).is_ok() => json.to_owned(),
        _ => Value::from(text).to_string(),
    }
}
