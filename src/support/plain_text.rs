//! Text files as editors and shells really save them.

use anyhow::{Context, Result, ensure};

/// Decodes UTF-8, or UTF-16 that has a byte-order mark. The mark is dropped, and CRLF becomes LF.
pub fn decode(bytes: &[u8]) -> Result<String> {
    let text = match bytes {
        [0xff, 0xfe, rest @ ..] => decode_utf16(rest, u16::from_le_bytes)?,
        [0xfe, 0xff, rest @ ..] => decode_utf16(rest, u16::from_be_bytes)?,
        _ => str::from_utf8(bytes).context("it is not UTF-8 text")?.trim_start_matches('\u{feff}').to_owned(),
    };
    ensure!(!text.contains('\0'), "it has NUL bytes, so it is not text, or is UTF-16 without a byte-order mark");
    Ok(text.replace("\r\n", "\n"))
}

fn decode_utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Result<String> {
    let (pairs, odd) = bytes.as_chunks();
    let text = char::decode_utf16(pairs.iter().copied().map(unit)).collect::<Result<_, _>>();
    text.ok().filter(|_| odd.is_empty()).context("it begins as UTF-16 text, but does not go on as such")
}
