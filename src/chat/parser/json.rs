//! Calls that are a JSON object with `name` and `arguments`.
//!
//! If the name comes first, as it nearly always does, the arguments stream. Otherwise the call is given when it is whole.

use serde_json::{Map, Value};

use super::scan::{Found, Input, Outcome};

const ARGUMENTS: [&str; 2] = ["arguments", "parameters"];
/// All that JSON has outside its strings.
const BARE: &str = "{}[]\",:+-.0123456789Eaeflnrstu \t\r\n";

#[derive(Clone, Copy, Default)]
enum Place {
    #[default]
    Head,
    /// They begin at this byte of the object.
    Arguments(usize),
    Tail,
}

/// Reads an object from its opening brace on.
#[derive(Default)]
pub struct JsonCall {
    object: String,
    place: Place,
    depth: usize,
    in_string: bool,
    escaped: bool,
}

impl JsonCall {
    pub fn read(&mut self, input: &mut Input<'_>, found: &mut Vec<Found>) -> Outcome {
        // The bytes of the object before this one have been passed on.
        let mut sent = self.object.len();
        let mut ended = None;
        while let Some(letter) = input.text.chars().next().filter(|_| ended.is_none()) {
            if !self.accepts(letter) {
                break;
            }
            input.take(letter.len_utf8());
            self.push(letter);
            match (self.place, letter) {
                _ if self.in_string => {}
                (Place::Head, '{') if self.depth == 2 => {
                    if let Some(name) = self.name_before_arguments() {
                        sent = self.object.len() - 1;
                        self.place = Place::Arguments(sent);
                        found.push(Found::Name(name));
                    }
                }
                (Place::Head, _) if self.depth == 0 => ended = Some(self.whole(found)),
                (Place::Arguments(start), _) if self.depth == 1 => {
                    found.push(Found::Arguments(self.object[sent..].to_owned()));
                    self.place = Place::Tail;
                    match serde_json::from_str::<Value>(&self.object[start..]) {
                        Ok(_) => found.push(Found::End),
                        Err(_) => ended = Some(Outcome::Broken),
                    }
                }
                (Place::Tail, _) if self.depth == 0 => ended = Some(Outcome::Done),
                _ => {}
            }
        }
        if matches!(self.place, Place::Arguments(_)) {
            found.push(Found::Arguments(self.object[sent..].to_owned()));
        }
        ended.unwrap_or(match self.place {
            _ if input.text.is_empty() && !input.is_last => Outcome::Waiting,
            // Models often forget the last brace, and the call is whole without it.
            Place::Tail => Outcome::Done,
            _ => Outcome::Broken,
        })
    }

    /// Text that only begins like a call is given up at once, so that it does not swallow the rest of the answer.
    fn accepts(&self, letter: char) -> bool {
        if self.in_string { letter >= ' ' || matches!(self.place, Place::Arguments(_)) } else { BARE.contains(letter) }
    }

    fn push(&mut self, letter: char) {
        match (self.in_string, letter) {
            // Models write plain newlines and tabs in strings, which JSON forbids.
            (true, ..' ') => self.object += Value::from(letter.to_string()).to_string().trim_matches('"'),
            _ => self.object.push(letter),
        }
        match (self.in_string, letter) {
            (true, _) if self.escaped => self.escaped = false,
            (true, '\\') => self.escaped = true,
            (_, '"') => self.in_string = !self.in_string,
            (false, '{' | '[') => self.depth += 1,
            (false, '}' | ']') => self.depth -= 1,
            _ => {}
        }
    }

    /// The call's name, if the brace that was just read opens its arguments.
    fn name_before_arguments(&self) -> Option<String> {
        let head: Map<String, Value> = serde_json::from_str(&format!("{}}}}}", self.object)).ok()?;
        name_of(&head).filter(|_| head.keys().next_back().is_some_and(|key| ARGUMENTS.contains(&&**key)))
    }

    fn whole(&self, found: &mut Vec<Found>) -> Outcome {
        let call: Map<String, Value> = serde_json::from_str(&self.object).unwrap_or_default();
        let arguments = match ARGUMENTS.iter().find_map(|&key| call.get(key)) {
            None | Some(Value::Null) => "{}".to_owned(),
            Some(Value::String(encoded)) => encoded.clone(),
            Some(other) => other.to_string(),
        };
        match name_of(&call).filter(|_| serde_json::from_str::<Map<String, Value>>(&arguments).is_ok()) {
            Some(name) => {
                found.extend([Found::Name(name), Found::Arguments(arguments), Found::End]);
                Outcome::Done
            }
            None => Outcome::Broken,
        }
    }
}

fn name_of(call: &Map<String, Value>) -> Option<String> {
    call.get("name")?.as_str().filter(|name| !name.is_empty()).map(str::to_owned)
}
