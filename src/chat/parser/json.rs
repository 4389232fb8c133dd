//! Calls that are a JSON object with `name` and `arguments`.
//!
//! If the name comes first, as it nearly always does, the arguments stream. Otherwise the call is given when it is whole.

use serde_json::{Map, Value};

use super::arguments::Parameters;
use super::mend::Mender;
use super::scan::{Found, Input, Miss, Offer, Outcome};

const ARGUMENTS: [&str; 2] = ["arguments", "parameters"];
/// Models also use these for the arguments, where the tool has no parameter of that name.
const OTHER_NAMES: [&str; 3] = ["args", "params", "input"];
/// These say something of the call, unless the tool has such a parameter.
const LABELS: [&str; 2] = ["type", "id"];

type Object = Map<String, Value>;

#[derive(Clone, Copy, Default)]
enum Place {
    #[default]
    Head,
    Arguments,
    /// The arguments have closed at this byte of the object. Their brace is held back until the call is whole.
    Tail(usize),
}

/// Reads an object from its opening brace on.
#[derive(Default)]
pub struct JsonCall {
    object: Mender,
    place: Place,
    /// The bytes of the object before this one have been passed on, or need not be.
    sent: usize,
    /// Whether a comma has followed the arguments.
    has_more_members: bool,
}

impl JsonCall {
    pub fn read(&mut self, input: &mut Input<'_>, offer: &Offer, found: &mut Vec<Found>) -> Outcome {
        let mut has_ended = false;
        while let Some(letter) = input.text.chars().next().filter(|_| !has_ended) {
            // Text that only begins like a call is given up at once, so that it does not swallow the rest of the answer.
            if self.lacks_last_brace(letter) || !self.object.push(letter) {
                has_ended = true;
                break;
            }
            input.take(letter.len_utf8());
            match (self.place, letter, self.object.depth) {
                _ if self.object.is_in_string() => {}
                (_, '}' | ']', 0) => has_ended = true,
                (Place::Head, '{', 2) => {
                    if let Some(name) = self.name_before_arguments().filter(|name| offer.admits(name)) {
                        (self.place, self.sent) = (Place::Arguments, self.object.json.len() - 1);
                        found.push(Found::Name(name));
                    }
                }
                (Place::Arguments, _, 1) => self.place = Place::Tail(self.object.json.len() - 1),
                _ => {}
            }
        }
        let known = match self.place {
            Place::Head => self.sent,
            Place::Arguments => self.object.json.len(),
            Place::Tail(brace) => brace,
        };
        found.push(Found::Arguments(self.object.json[self.sent..known].to_owned()));
        self.sent = known;
        if !has_ended && !input.is_last {
            return Outcome::Waiting;
        }
        let rest = self.rest(offer, has_ended || input.ended_by_model);
        rest.map_or(Outcome::Broken, |rest| {
            found.extend(rest);
            Outcome::Done
        })
    }

    /// Models often forget the last brace, and the call is whole without it.
    fn lacks_last_brace(&mut self, letter: char) -> bool {
        let is_tail = matches!(self.place, Place::Tail(_));
        self.has_more_members |= is_tail && letter == ',';
        is_tail && !self.has_more_members && letter != '}' && !letter.is_ascii_whitespace()
    }

    /// The call's name, if the brace that was just read opens its arguments.
    fn name_before_arguments(&self) -> Option<String> {
        let head: Object = serde_json::from_str(&format!("{}}}}}", self.object.json)).ok()?;
        let is_arguments = head.keys().next_back().is_some_and(|key| ARGUMENTS.contains(&&**key));
        head.get("name")?.as_str().filter(|_| is_arguments).map(str::to_owned)
    }

    /// What is left to say of a call that has ended, if it is whole. `is_finished` is false if a limit ended it.
    fn rest(&self, offer: &Offer, is_finished: bool) -> Option<Vec<Found>> {
        let lacks_brace = matches!(self.place, Place::Tail(_)) && self.object.depth == 1;
        let lacks_brace = lacks_brace && (is_finished || !self.has_more_members);
        let mut call: Object =
            serde_json::from_str(&[&*self.object.json, if lacks_brace { "}" } else { "" }].concat()).ok()?;
        if let (None, Some(Value::Object(inner))) = (call.get("name"), call.get("function")) {
            call = inner.clone();
        }
        let name = call.shift_remove("name")?.as_str().filter(|name| offer.admits(name))?.to_owned();
        let parameters = Parameters::of(offer.tool(&name));
        let other_names = OTHER_NAMES.iter().filter(|&&key| call.get(key).is_some_and(Value::is_object));
        let mut keys = ARGUMENTS.iter().chain(other_names.filter(|key| !parameters.lists(key)));
        let key = keys.find(|&&key| call.contains_key(key));
        let given = key.map(|&key| call.shift_remove(key).unwrap_or_default());
        // Arguments also stand beside the name, in place of their object or after a brace that closed it too early.
        call.retain(|key, _| parameters.lists(key) || given.is_none() && !LABELS.contains(&&**key));
        let mut arguments = match given {
            None | Some(Value::Null) => Object::new(),
            Some(Value::Object(arguments)) => arguments,
            Some(Value::String(encoded)) if encoded.is_empty() => Object::new(),
            Some(Value::String(encoded)) => serde_json::from_str(&Mender::mend(&encoded)?).ok()?,
            Some(_) => return None,
        };
        call.retain(|key, _| !arguments.contains_key(key));
        if let Place::Head = self.place {
            arguments.append(&mut call);
            return Some(vec![Found::Name(name), Found::Arguments(Value::from(arguments).to_string()), Found::End]);
        }
        let comma = if arguments.is_empty() || call.is_empty() { "" } else { ", " };
        Some(vec![Found::Arguments(format!("{comma}{}", &Value::from(call).to_string()[1..])), Found::End])
    }
}

/// The calls of an answer that is nothing but bare objects, as Llama 3 writes them. No marker tells them from an answer
/// in JSON or from an example, so each must name a tool and have its arguments, and they are given only at the end.
pub fn bare_calls(mut input: Input<'_>, offer: &Offer) -> Result<Vec<Found>, Miss> {
    let mut found = Vec::new();
    while found.is_empty() || !input.text.trim_ascii().is_empty() {
        let mut head = input;
        head.word(&["{"])?;
        if head.optional(&[r#""type""#])?.is_some() {
            [":", r#""function""#, ","].iter().try_for_each(|word| head.word(&[word]).map(drop))?;
        }
        [r#""name""#, ":", "\""].iter().try_for_each(|word| head.word(&[word]).map(drop))?;
        let name = &head.text[..head.text.find('"').ok_or(head.ran_out())?];
        offer.tool(head.take(name.len())).ok_or(Miss::No)?;
        ["\"", ",", "\""].iter().try_for_each(|word| head.word(&[word]).map(drop))?;
        head.exactly(&ARGUMENTS)?;
        if !input.is_last {
            return Err(Miss::Wait);
        }
        let Outcome::Done = JsonCall::default().read(&mut input, offer, &mut found) else { return Err(Miss::No) };
        input.optional(&[";", ","])?;
    }
    Ok(found)
}
