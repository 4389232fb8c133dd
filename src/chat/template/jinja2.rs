//! Sets MiniJinja up to act as the Jinja2 of transformers, wherever the two differ in ways that templates meet.

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Environment, Error, ErrorKind, State, Value, filters};
use regex_automata::meta::Regex;

use super::python::{self, Json};

pub fn environment() -> Result<Environment<'static>, Error> {
    let mut environment = Environment::new();
    environment.set_debug(false);
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_unknown_method_callback(method);
    environment.set_formatter(|output, _, value| match value.as_str() {
        Some(text) => Ok(output.write_str(text)?),
        None => Ok(output.write_str(&python::to_text(value)?)?),
    });

    environment.add_function("raise_exception", |message: String| Err::<Value, _>(invalid(message)));
    environment.add_function("strftime_now", |format: &str| {
        jiff::fmt::strtime::format(format, &jiff::ZonedDateTime::now()).map_err(|error| invalid(error.to_string()))
    });

    environment.add_filter("tojson", tojson);
    environment.add_filter("string", python::to_text);
    environment.add_filter("safe", python::to_text);
    environment.add_filter("trim", |value: &Value, letters: Option<&str>| {
        let unwanted = |letter| letters.map_or(python::is_space(letter), |letters| letters.contains(letter));
        python::to_text(value).map(|text| text.trim_matches(unwanted).to_owned())
    });
    // An undefined value is an empty collection to Jinja2, and none is no collection at all.
    for name in ["length", "count"] {
        environment.add_filter(name, |value: &Value| if value.is_undefined() { Ok(0) } else { filters::length(value) });
    }
    environment.add_filter("items", |value: &Value| match value.is_undefined() {
        true => Ok(Value::from(Vec::<Value>::new())),
        false => filters::items(value),
    });
    for name in ["iterable", "sequence"] {
        environment.add_test(name, |value: &Value| {
            !matches!(value.kind(), ValueKind::None | ValueKind::Bool | ValueKind::Number | ValueKind::Plain)
        });
    }
    environment.add_test("number", |value: &Value| matches!(value.kind(), ValueKind::Number | ValueKind::Bool));
    Ok(environment)
}

/// Jinja2 reads every line ending as a newline. And transformers has a block that marks the assistant's text for
/// training, which renders as its content in a scope of its own.
pub fn translate(source: &str) -> String {
    let source = source.replace("\r\n", "\n").replace('\r', "\n");
    let tag = Regex::new(r"\{%[-+]?[ \t\n]*(end)?generation[ \t\n]*[-+]?%\}").expect("the pattern is valid");
    let (mut translated, mut copied) = (String::new(), 0);
    for found in tag.find_iter(&source) {
        translated.extend([&source[copied..found.start()], &source[found.range()].replace("generation", "with")]);
        copied = found.end();
    }
    translated + &source[copied..]
}

fn invalid(message: String) -> Error {
    Error::new(ErrorKind::InvalidOperation, message)
}

/// The methods of Python's strings, lists and dictionaries.
fn method(state: &mut State, value: &Value, name: &str, arguments: &[Value]) -> Result<Value, Error> {
    match (value.as_str(), name, arguments) {
        (Some(text), "strip", []) => Ok(text.trim_matches(python::is_space).into()),
        (Some(text), "lstrip", []) => Ok(text.trim_start_matches(python::is_space).into()),
        (Some(text), "rstrip", []) => Ok(text.trim_end_matches(python::is_space).into()),
        _ => minijinja_contrib::pycompat::unknown_method_callback(state, value, name, arguments),
    }
}

/// transformers replaces Jinja2's filter with `json.dumps`, which escapes nothing for HTML.
fn tojson(value: &Value, ensure_ascii: Option<Value>, options: Kwargs) -> Result<String, Error> {
    let flag = |value: Option<Value>| value.is_some_and(|value| value.is_true());
    let indent = match options.get::<Option<Value>>("indent")? {
        Some(indent) if indent.is_integer() => Some(" ".repeat(indent.as_usize().unwrap_or(0).min(64))),
        other => other.and_then(|indent| indent.as_str().map(str::to_owned)),
    };
    let (comma, colon) = match options.get::<Option<Value>>("separators")? {
        Some(pair) => (pair.get_item_by_index(0)?.to_string(), pair.get_item_by_index(1)?.to_string()),
        None => (if indent.is_some() { "," } else { ", " }.to_owned(), ": ".to_owned()),
    };
    let (ascii, sorted) = (flag(ensure_ascii.or(options.get("ensure_ascii")?)), flag(options.get("sort_keys")?));
    options.assert_all_used()?;
    Json { indent, comma, colon, ascii, sorted }.dump(value)
}
