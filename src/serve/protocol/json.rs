//! Parses a body, within limits that keep the parsed form small.

use serde_json::Value;

use crate::chat::mend_surrogates;
use crate::serve::error::{ApiError, Result};

const MAX_DEPTH: usize = 64;
/// A parsed value takes some 100 bytes, however few it takes in the body.
const MAX_VALUES: usize = 2_000_000;

pub fn parse(body: &[u8]) -> Result<Value> {
    // PowerShell and Notepad save a request's file with a byte-order mark.
    let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
    check_shape(body)?;
    serde_json::from_slice(&mend_surrogates(body))
        .map_err(|error| ApiError::invalid(format!("the body is not valid JSON: {error}")))
}

/// Counts brackets and commas outside strings, before anything is allocated.
fn check_shape(body: &[u8]) -> Result<()> {
    let (mut depth, mut values, mut in_string) = (0_usize, 0, false);
    let mut bytes = body.iter();
    while let Some(byte) = bytes.next() {
        match (in_string, byte) {
            (_, b'"') => in_string = !in_string,
            (true, b'\\') => _ = bytes.next(),
            (false, b'[' | b'{') => (depth, values) = (depth + 1, values + 1),
            (false, b']' | b'}') => depth = depth.saturating_sub(1),
            (false, b',') => values += 1,
            _ => continue,
        }
        if depth > MAX_DEPTH {
            return Err(ApiError::invalid(format!("the body is nested deeper than the limit of {MAX_DEPTH} levels")));
        }
        if values > MAX_VALUES {
            return Err(ApiError::invalid(format!("the body holds more than the limit of {MAX_VALUES} JSON values")));
        }
    }
    Ok(())
}
