//! JSON Lines as people really save it. Whatever is wrong is refused with the file's name and the line's number.

use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use flate2::read::MultiGzDecoder;
use serde_json::{Map, Value};

use crate::support::{Refusal, plain_text};

pub const MAX_PROMPT_BYTES: u64 = 64 << 20;
pub const MAX_RESULT_BYTES: u64 = 1 << 30;

pub type Object = Map<String, Value>;

/// The bytes of a file, unpacked if they are gzipped. `-` is standard input.
pub fn read(path: &Path, limit: u64) -> Result<Vec<u8>> {
    let unpacked = unpack(plain_text::read_bytes(path, limit)?, limit);
    unpacked.map_err(|cause| Refusal(format!("{} cannot be read: {cause:#}", plain_text::name(path))).into())
}

pub fn unpack(bytes: Vec<u8>, limit: u64) -> Result<Vec<u8>> {
    match bytes[..] {
        [0x1f, 0x8b, ..] => {
            plain_text::take(MultiGzDecoder::new(&bytes[..]), Vec::new(), limit).context("it does not unpack")
        }
        _ => Ok(bytes),
    }
}

/// Hands the object on each line that is not blank to `convert`.
pub fn parse<T>(name: &str, bytes: &[u8], mut convert: impl FnMut(Object) -> Result<T>) -> Result<Vec<T>> {
    let text = plain_text::decode_keeping_line_endings(bytes).map_err(|cause| Refusal(format!("{name} {cause}")))?;
    // Files that were joined with `cat` have byte-order marks inside, and old DOS tools end one with Ctrl-Z.
    let is_padding = |character: char| character.is_whitespace() || matches!(character, '\u{feff}' | '\u{1a}');
    let lines = text.split(if text.contains('\n') { '\n' } else { '\r' }).map(|line| line.trim_matches(is_padding));
    let items = (1..).zip(lines).filter(|(_, line)| !line.is_empty()).map(|(number, line)| {
        let item = object(line).and_then(&mut convert);
        item.map_err(|cause| Refusal(format!("{name} line {number}: {cause:#}")).into())
    });
    items.collect()
}

fn object(line: &str) -> Result<Object> {
    const FORM: &str = "each line must be one JSON object";
    match serde_json::from_str(line) {
        Ok(Value::Object(object)) => Ok(object),
        Ok(_) => bail!(FORM),
        Err(error) => bail!("{FORM} ({})", error.to_string().replace("line 1 ", "")),
    }
}

pub fn text<'a>(object: &'a Object, field: &str) -> Result<&'a str> {
    let value = object.get(field).ok_or_else(|| anyhow!("there is no \"{field}\" field"))?;
    value.as_str().ok_or_else(|| anyhow!("\"{field}\" must be a string"))
}

/// A field that may be missing or null, and is otherwise a string or a number.
pub fn scalar<'a>(object: &'a Object, field: &str) -> Result<Option<&'a Value>> {
    let value = object.get(field).filter(|value| !value.is_null());
    ensure!(
        value.is_none_or(|value| value.is_string() || value.is_number()),
        "\"{field}\" must be a string or a number"
    );
    Ok(value)
}

/// A value as people write it: a string has no quotes.
pub fn spelled(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}
