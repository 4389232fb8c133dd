//! Turns what a model writes for JSON into JSON, letter by letter.
//!
//! It mends the slips that have one meaning: Python's quotes and constants, a comma before a closing bracket, plain
//! line breaks in a string, and a backslash that escapes nothing. Whether the brackets and commas then make sense is
//! left to a JSON parser.

use std::mem::take;

use serde_json::Value;

/// Each constant as it may be written, and in JSON.
pub const CONSTANTS: [(&str, &str); 6] =
    [("null", "null"), ("None", "null"), ("true", "true"), ("True", "true"), ("false", "false"), ("False", "false")];

#[derive(Default)]
pub struct Mender {
    pub json: String,
    /// How many brackets are open.
    pub depth: usize,
    /// The quote that opened the current string.
    quote: Option<char>,
    /// An escape that is not complete, from its backslash on.
    escape: String,
    /// Whether the string has a backslash that escapes nothing, and whether it has `\b` or `\f`.
    has_stray_backslash: bool,
    has_rare_escape: bool,
    /// The beginning of a constant.
    constant: String,
    /// A comma and the white space after it, which are dropped before a closing bracket.
    comma: String,
}

impl Mender {
    /// The JSON for a whole text, if it has any.
    pub fn mend(text: &str) -> Option<String> {
        let mut mender = Self::default();
        let is_whole = text.trim().chars().all(|letter| mender.push(letter));
        (is_whole && mender.constant.is_empty() && mender.comma.is_empty()).then_some(mender.json)
    }

    pub fn is_in_string(&self) -> bool {
        self.quote.is_some()
    }

    /// Returns false for a letter that no JSON could have here.
    pub fn push(&mut self, letter: char) -> bool {
        match self.quote {
            Some(quote) => self.push_quoted(letter, quote),
            None => self.push_bare(letter),
        }
    }

    fn push_bare(&mut self, letter: char) -> bool {
        let is_exponent = "eE".contains(letter) && self.json.ends_with(|last: char| last.is_ascii_digit());
        if !self.constant.is_empty() || letter.is_ascii_alphabetic() && !is_exponent {
            self.constant.push(letter);
            if let Some((_, json)) = CONSTANTS.iter().find(|(written, _)| *written == self.constant) {
                self.json += &(take(&mut self.comma) + json);
                self.constant.clear();
            }
            return CONSTANTS.iter().any(|(written, _)| written.starts_with(&self.constant));
        }
        match letter {
            ',' if self.comma.is_empty() => self.comma.push(letter),
            ' ' | '\t' | '\r' | '\n' if !self.comma.is_empty() => self.comma.push(letter),
            '}' | ']' if self.depth > 0 => {
                self.depth -= 1;
                self.comma.clear();
                self.json.push(letter);
            }
            '"' | '\'' => {
                (self.quote, self.has_stray_backslash, self.has_rare_escape) = (Some(letter), false, false);
                self.json += &(take(&mut self.comma) + "\"");
            }
            '{' | '[' | ':' | '+' | '-' | '.' | '0'..='9' | 'e' | 'E' | ' ' | '\t' | '\r' | '\n' => {
                self.depth += usize::from("{[".contains(letter));
                self.json += &take(&mut self.comma);
                self.json.push(letter);
            }
            _ => return false,
        }
        true
    }

    fn push_quoted(&mut self, letter: char, quote: char) -> bool {
        match (self.escape.len(), letter) {
            (0, '\\') | (1, 'u') => self.escape.push(letter),
            (0, _) if letter == quote => {
                self.quote = None;
                self.json.push('"');
            }
            (0, ..' ' | '"') => {
                let quoted = Value::from(letter.to_string()).to_string();
                self.json += &quoted[1..quoted.len() - 1];
            }
            (0, _) | (1, '\'') => {
                self.escape.clear();
                self.json.push(letter);
            }
            (2..5, _) if letter.is_ascii_hexdigit() => self.escape.push(letter),
            (1, '"' | '\\' | '/' | 'b' | 'f' | 'n' | 'r' | 't') | (5, '0'..='9' | 'a'..='f' | 'A'..='F') => {
                self.has_rare_escape |= self.escape.len() == 1 && "bf".contains(letter);
                self.json += &take(&mut self.escape);
                self.json.push(letter);
            }
            _ => {
                self.has_stray_backslash = true;
                self.json += &format!("\\{}", take(&mut self.escape));
                return self.push_quoted(letter, quote);
            }
        }
        // In `\bword\d`, the first escape was never meant as a backspace, but it may have been passed on as one.
        !(self.has_stray_backslash && self.has_rare_escape)
    }
}
