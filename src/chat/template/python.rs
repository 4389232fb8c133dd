//! Values as Python reads them from JSON and prints them. Models were trained on these exact spellings.

use std::fmt::{self, Write};
use std::sync::{Arc, LazyLock};

use minijinja::value::{Object, ObjectRepr, ValueKind};
use minijinja::{Error, ErrorKind, Value};
use regex_automata::meta::Regex;

use crate::text::{MARK, TYPED_MARK, Tokenizer};

/// A template can nest a list in itself many times over for little fuel, so printing has limits of its own.
const MAX_DEPTH: usize = 256;
const MAX_BYTES: usize = 80 << 20;

/// What `json.loads` gives, with every string and key shielded.
pub fn from_json(value: &serde_json::Value, tokenizer: &Tokenizer) -> Value {
    use serde_json::Value as Json;
    match value {
        Json::Null => ().into(),
        Json::Bool(truth) => (*truth).into(),
        Json::Number(number) => match number.to_string() {
            text if text.contains(['.', 'e', 'E']) => text.parse().unwrap_or(f64::NAN).into(),
            text => text.parse::<i128>().map_or_else(|_| Value::from_object(LongInteger(text)), Value::from),
        },
        Json::String(text) => tokenizer.shield(text).into(),
        Json::Array(items) => Vec::from_iter(items.iter().map(|item| from_json(item, tokenizer))).into(),
        Json::Object(fields) => Value::from_pairs(fields.iter().map(|(key, item)| match item.as_str() {
            Some(name) if key == "name" => (tokenizer.shield_name(key), tokenizer.shield_name(name).into()),
            _ => (tokenizer.shield_name(key), from_json(item, tokenizer)),
        })),
    }
}

/// Python's integers have no limit. One beyond 128 bits can be printed, but not computed with.
#[derive(Debug)]
struct LongInteger(String);

impl Object for LongInteger {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Plain
    }

    fn render(self: &Arc<Self>, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

/// `str.isspace`, which also counts the four ASCII separators.
pub fn is_space(letter: char) -> bool {
    letter.is_whitespace() || ('\x1c'..='\x1f').contains(&letter)
}

/// `str(value)`.
pub fn to_text(value: &Value) -> Result<String, Error> {
    let mut text = String::new();
    match value.as_str() {
        Some(string) => text.push_str(string),
        None if value.is_undefined() => {}
        None => write(value, None, 0, &mut text)?,
    }
    Ok(text)
}

/// `json.dumps(value, ensure_ascii=False)`.
pub fn to_json(value: &Value) -> Result<String, Error> {
    Json { indent: None, comma: ", ".into(), colon: ": ".into(), ascii: false, sorted: false }.dump(value)
}

/// The options of `json.dumps`.
pub struct Json {
    pub indent: Option<String>,
    pub comma: String,
    pub colon: String,
    pub ascii: bool,
    pub sorted: bool,
}

impl Json {
    pub fn dump(&self, value: &Value) -> Result<String, Error> {
        let mut text = String::new();
        write(value, Some(self), 0, &mut text)?;
        Ok(text)
    }
}

/// As JSON, or without `json` as `repr` does.
fn write(value: &Value, json: Option<&Json>, depth: usize, out: &mut String) -> Result<(), Error> {
    if depth > MAX_DEPTH || out.len() > MAX_BYTES {
        return Err(ErrorKind::OutOfFuel.into());
    }
    match (value.kind(), json) {
        (ValueKind::Undefined | ValueKind::None, Some(_)) => out.push_str("null"),
        (ValueKind::Bool, Some(_)) => write!(out, "{}", value.is_true())?,
        (ValueKind::Number, _) if !value.is_integer() => {
            out.push_str(&float(value.clone().try_into()?, json.is_some()))
        }
        (ValueKind::String, _) => write_string(value.as_str().unwrap_or_default(), json, out)?,
        (ValueKind::Seq | ValueKind::Iterable | ValueKind::Map, _) => write_collection(value, json, depth, out)?,
        _ => write!(out, "{value}")?,
    }
    Ok(())
}

fn write_collection(value: &Value, json: Option<&Json>, depth: usize, out: &mut String) -> Result<(), Error> {
    let (is_map, is_tuple) = (value.kind() == ValueKind::Map, json.is_none() && value.is_tuple());
    let mut items: Vec<Value> = value.try_iter()?.collect();
    if is_map && json.is_some_and(|json| json.sorted) {
        items.sort();
    }
    let (comma, colon) = json.map_or((", ", ": "), |json| (&json.comma, &json.colon));
    let indent = json.and_then(|json| json.indent.as_deref()).filter(|_| !items.is_empty());
    let new_line = |depth| indent.map_or(String::new(), |indent| format!("\n{}", indent.repeat(depth)));
    let (open, close) = match (is_map, is_tuple) {
        (true, _) => ("{", "}"),
        (_, true) => ("(", if items.len() == 1 { ",)" } else { ")" }),
        _ => ("[", "]"),
    };
    out.push_str(open);
    for (index, item) in items.iter().enumerate() {
        out.extend([if index > 0 { comma } else { "" }, &new_line(depth + 1)]);
        match json {
            // JSON has only strings for keys.
            Some(json) if is_map && item.as_str().is_none() => write_string(&json.dump(item)?, Some(json), out)?,
            _ => write(item, json, depth + 1, out)?,
        }
        if is_map {
            out.push_str(colon);
            write(&value.get_item(item)?, json, depth + 1, out)?;
        }
    }
    out.extend([&new_line(depth), close]);
    Ok(())
}

/// The shortest digits that read back the same. An exponent has a sign and at least two digits.
fn float(number: f64, json: bool) -> String {
    // Rust's debug form changes to an exponent at the same sizes as Python.
    let text = format!("{number:?}");
    match text.split_once('e') {
        Some((digits, exponent)) => format!("{digits}e{:+03}", exponent.parse::<i32>().unwrap_or(0)),
        None if json => text.replace("inf", "Infinity"),
        None => text.to_lowercase(),
    }
}

fn write_string(text: &str, json: Option<&Json>, out: &mut String) -> fmt::Result {
    static UNPRINTABLE: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"[\p{C}\p{Z}]").expect("the pattern is valid"));
    let quote = if json.is_some() || text.contains('\'') && !text.contains('"') { '"' } else { '\'' };
    let is_escaped = |letter: char, spelled: &str| match json {
        Some(json) => letter < ' ' || json.ascii && letter > '~',
        None if letter.is_ascii() => letter.is_ascii_control(),
        None => UNPRINTABLE.is_match(spelled),
    };
    out.push(quote);
    let mut rest = text;
    while let Some(letter) = rest.chars().next() {
        // The shield's marks pass through untouched. One that the user typed is one character of the text.
        let typed = rest.starts_with(TYPED_MARK);
        let spelled;
        (spelled, rest) = rest.split_at(if typed { TYPED_MARK.len() } else { letter.len_utf8() });
        match (letter, u32::from(letter)) {
            _ if letter == quote || letter == '\\' => out.extend(['\\', letter]),
            _ if spelled == MARK || !is_escaped(letter, spelled) => out.push_str(spelled),
            ('\n', _) => out.push_str("\\n"),
            ('\r', _) => out.push_str("\\r"),
            ('\t', _) => out.push_str("\\t"),
            ('\x08', _) if json.is_some() => out.push_str("\\b"),
            ('\x0c', _) if json.is_some() => out.push_str("\\f"),
            _ if json.is_some() => {
                letter.encode_utf16(&mut [0; 2]).iter().try_for_each(|unit| write!(out, "\\u{unit:04x}"))?
            }
            (_, code @ ..0x100) => write!(out, "\\x{code:02x}")?,
            (_, code @ ..0x10000) => write!(out, "\\u{code:04x}")?,
            (_, code) => write!(out, "\\U{code:08x}")?,
        }
    }
    out.push(quote);
    Ok(())
}
