//! JavaScript cuts strings in the middle of a character, and then writes half a surrogate pair into its JSON.

use std::borrow::Cow;

/// The length of an escape such as `\ud83d`.
const ESCAPE: usize = 6;

/// The JSON with U+FFFD in place of each lone surrogate, which a parser would refuse.
pub fn mend_surrogates(json: &[u8]) -> Cow<'_, [u8]> {
    let unit = |at: usize| {
        let digits = json.get(at..at + ESCAPE)?.strip_prefix(b"\\u")?;
        u16::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()
    };
    let (mut mended, mut at) = (Cow::Borrowed(json), 0);
    while let Some(distance) = json.get(at..).and_then(|rest| rest.iter().position(|&byte| byte == b'\\')) {
        at += distance;
        at += match unit(at) {
            Some(0xd800..0xdc00) if matches!(unit(at + ESCAPE), Some(0xdc00..0xe000)) => 2 * ESCAPE,
            Some(0xd800..0xe000) => {
                mended.to_mut()[at..at + ESCAPE].copy_from_slice(b"\\ufffd");
                ESCAPE
            }
            // The byte after a backslash may be another backslash, which then begins no escape.
            _ => 2,
        };
    }
    mended
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    #[test]
    fn any_escaped_utf16_reads_as_its_lossy_text() {
        let mut random = StdRng::seed_from_u64(1);
        let units = [0xd83d, 0xde42, 0xdbff, 0xdc00, 0xe9, 0x5c, 0x75, 0x64, 0x38];
        for _ in 0..3000 {
            let text = Vec::from_iter((0..random.random_range(0..9)).map(|_| *units.choose(&mut random).unwrap()));
            let spell = |&unit: &u16| match unit {
                0x5c => "\\\\".to_owned(),
                0..0x80 => char::from(unit as u8).to_string(),
                _ => format!("\\u{unit:04X}"),
            };
            let json = format!("\"{}\"", String::from_iter(text.iter().map(spell)));
            let read: String = serde_json::from_slice(&super::mend_surrogates(json.as_bytes())).unwrap();
            assert_eq!(read, String::from_utf16_lossy(&text), "{json}");
        }
    }
}
