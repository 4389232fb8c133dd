//! LaTeX or plain text as tokens, without what has no bearing on the value: spacing, fonts, units and currency.

use super::units::Unit;

/// Bounds the parser's time. No final answer is this long.
pub const MAX_ANSWER_BYTES: usize = 600;

/// In order: an earlier spelling may contain a later one.
#[rustfmt::skip]
const RESPELLINGS: &[(&str, &str)] = &[
    (",\\! ", ""), (",\\!", ""), ("{,}", ""), ("^{\\circ}", ""), ("^\\circ", ""), ("°", ""), ("\\$", ""), ("$", ""),
    ("\\mathbb{R}", "(-\\infty,\\infty)"), ("−", "-"), ("×", "*"), ("·", "*"), ("π", "\\pi "), ("√", "\\sqrt "),
    ("∞", "\\infty "), ("∪", "\\cup "), ("±", "\\pm "), ("≤", "\\le "), ("≥", "\\ge "), ("<=", "\\le "), (">=", "\\ge "),
    ("²", "^2"), ("³", "^3"), ("≈", "\\approx "), ("**", "^"),
];
#[rustfmt::skip]
const IGNORED: &[&str] = &[
    "left", "right", "big", "Big", "bigl", "bigr", "displaystyle", "quad", "qquad", "degree", "mathbf", "boldsymbol",
    "(", ")", "[", "]",
];
const TEXT_COMMANDS: [&str; 6] = ["text", "textbf", "textit", "textrm", "mbox", "mathrm"];
pub const FUNCTIONS: [&str; 12] =
    ["sin", "cos", "tan", "cot", "sec", "csc", "arcsin", "arccos", "arctan", "ln", "log", "exp"];
/// Outside `\text`, any other run of under four letters is a product of variables.
const SHORT_WORDS: [&str; 17] =
    ["and", "or", "cm", "mm", "km", "kg", "mg", "ml", "ft", "in", "lb", "lbs", "oz", "mph", "min", "per", "sq"];

#[derive(Clone, Debug, PartialEq)]
pub enum Token {
    /// A digit, a letter or a sign. A space stands only between two digits.
    Char(char),
    /// Without its backslash.
    Command(String),
    /// In lower case.
    Word(String),
}

impl Token {
    pub fn is(&self, command: &str) -> bool {
        matches!(self, Self::Command(name) if name == command)
    }

    pub fn digit(&self) -> Option<char> {
        if let Self::Char(digit @ '0'..='9') = self { Some(*digit) } else { None }
    }

    /// 1 for what opens a group of any kind, and -1 for what closes one.
    pub fn nesting(&self) -> i32 {
        i32::from(matches!(self, Self::Char('(' | '[' | '{')) || self.is("{") || self.is("begin"))
            - i32::from(matches!(self, Self::Char(')' | ']' | '}')) || self.is("}") || self.is("end"))
    }
}

#[derive(Clone, Default)]
pub struct Spelling {
    pub tokens: Vec<Token>,
    pub percent: bool,
    /// The 8 of `52_8`.
    pub base: Option<u32>,
    pub unit: Unit,
}

impl Spelling {
    pub fn read(text: &str) -> Self {
        let plain = RESPELLINGS.iter().fold(text.to_owned(), |text, (from, to)| text.replace(from, to));
        let mut spelling = Self::default();
        spelling.scan(&without_thousands_commas(plain.trim().trim_end_matches('.')), false);
        spelling.unit = Unit::read(text, &spelling.split_off_units());
        spelling.drop_base();
        spelling
    }

    fn scan(&mut self, mut rest: &str, in_text: bool) {
        while let Some(first) = rest.chars().next() {
            let (letters, after_letters) = split_letters(rest);
            rest = if letters.is_empty() { &rest[first.len_utf8()..] } else { after_letters };
            let after_digit = self.tokens.last().is_some_and(|last| last.digit().is_some());
            match first {
                'e' | 'E'
                    if after_digit
                        && letters.len() == 1
                        && let Some((exponent, after)) = split_exponent(rest) =>
                {
                    self.scan(&format!("*10^{{{exponent}}}"), false);
                    rest = after;
                }
                _ if !letters.is_empty() => self.letters(letters, in_text),
                '\\' => rest = self.command(rest),
                '%' => self.percent = true,
                ' ' if after_digit && rest.starts_with(|next: char| next.is_ascii_digit()) => {
                    self.tokens.push(Token::Char(' '))
                }
                _ if first.is_whitespace() || "~€£¢".contains(first) => {}
                _ => self.tokens.push(Token::Char(first)),
            }
        }
    }

    fn letters(&mut self, letters: &str, in_text: bool) {
        let word = letters.to_lowercase();
        let magnitude = ["thousand", "million", "billion", "trillion"].iter().position(|known| *known == word);
        if let Some(magnitude) = magnitude {
            self.scan(&format!("*1{}", "000".repeat(magnitude + 1)), false);
        } else if FUNCTIONS.contains(&letters) || ["sqrt", "pi"].contains(&letters) {
            self.tokens.push(Token::Command(word));
        } else if word == "and" || word == "or" {
            if self.tokens.last() != Some(&Token::Char(',')) {
                self.tokens.push(Token::Char(','));
            }
        } else if word.len() > 3 || SHORT_WORDS.contains(&letters) || in_text && letters != "i" && letters != "e" {
            self.percent |= word == "percent";
            self.tokens.push(Token::Word(word));
        } else {
            self.tokens.extend(letters.chars().map(Token::Char));
        }
    }

    /// Takes the text after a backslash, and returns what is left of it.
    fn command<'a>(&mut self, text: &'a str) -> &'a str {
        let (name, rest) = match split_letters(text) {
            ("", _) => text.split_at(text.chars().next().map_or(0, char::len_utf8)),
            found => found,
        };
        let argument = rest.trim_start().strip_prefix('{').and_then(|inside| inside.split_once('}'));
        let token = match (name, argument) {
            (_, Some((inside, rest))) if TEXT_COMMANDS.contains(&name) && !inside.contains('{') => {
                self.scan(inside, true);
                return rest;
            }
            ("begin" | "end", Some((_, rest))) => {
                self.tokens.push(Token::Command(name.to_owned()));
                return rest;
            }
            ("%", _) => {
                self.percent = true;
                return rest;
            }
            ("" | " " | "," | ";" | ":" | "!", _) => return rest,
            _ if IGNORED.contains(&name) || TEXT_COMMANDS.contains(&name) => return rest,
            ("cdot" | "times", _) => Token::Char('*'),
            ("div", _) => Token::Char('/'),
            ("lt", _) => Token::Char('<'),
            ("gt", _) => Token::Char('>'),
            ("le" | "leq", _) => Token::Char('≤'),
            ("ge" | "geq", _) => Token::Char('≥'),
            ("vert" | "lvert" | "rvert", _) => Token::Char('|'),
            ("lfloor", _) => Token::Char('⌊'),
            ("rfloor", _) => Token::Char('⌋'),
            ("lceil", _) => Token::Char('⌈'),
            ("rceil", _) => Token::Char('⌉'),
            ("langle", _) => Token::Char('('),
            ("rangle", _) => Token::Char(')'),
            ("dfrac" | "tfrac" | "cfrac", _) => Token::Command("frac".to_owned()),
            ("dbinom" | "tbinom", _) => Token::Command("binom".to_owned()),
            _ => Token::Command(name.to_owned()),
        };
        self.tokens.push(token);
        rest
    }

    /// Takes off the words after a value, with any powers and slashes among them.
    fn split_off_units(&mut self) -> Vec<Token> {
        use Token::{Char, Word};
        let mut kept = &self.tokens[..];
        loop {
            let without_power = match kept {
                [before @ .., Char('^'), Char('{'), Char('-'), Char(_), Char('}')]
                | [before @ .., Char('^'), Char('{'), Char(_), Char('}')]
                | [before @ .., Char('^'), Char(_)] => before,
                all => all,
            };
            let ([before @ .., Char('/'), Word(_)] | [before @ .., Word(_)]) = without_power else { break };
            kept = before;
        }
        let has_value = kept.iter().any(|token| token.digit().is_some() || token.is("pi"));
        if has_value { self.tokens.split_off(kept.len()) } else { Vec::new() }
    }

    fn drop_base(&mut self) {
        let Some(at) = self.tokens.iter().position(|token| token.digit().is_none()) else { return };
        if at > 0 && self.tokens[at] == Token::Char('_') {
            let subscript = self.tokens[at + 1..].iter().filter(|token| token.nesting() == 0).map(Token::digit);
            self.base = subscript.collect::<Option<String>>().and_then(|digits| digits.parse().ok());
            self.tokens.truncate(self.base.map_or(usize::MAX, |_| at));
        }
    }

    /// The letters in lower case, if there is nothing else but brackets: a name, or a choice such as `(C)`.
    pub fn words(&self) -> Option<String> {
        let letters = self.tokens.iter().filter(|token| token.nesting() == 0).map(|token| match token {
            Token::Word(word) => Some(word.clone()),
            Token::Char(letter) if letter.is_alphabetic() => Some(letter.to_lowercase().collect()),
            _ => None,
        });
        letters.collect::<Option<String>>().filter(|letters| !letters.is_empty())
    }
}

fn split_letters(text: &str) -> (&str, &str) {
    text.split_at(text.find(|character: char| !character.is_ascii_alphabetic()).unwrap_or(text.len()))
}

/// The `-3` of `2e-3`, from the text after the `e`, and what follows it.
fn split_exponent(text: &str) -> Option<(&str, &str)> {
    let unsigned = text.strip_prefix(['-', '+']).unwrap_or(text);
    let after = unsigned.trim_start_matches(|next: char| next.is_ascii_digit());
    (after.len() < unsigned.len()).then(|| text.split_at(text.len() - after.len()))
}

/// `58,500` is one number. Within brackets, as in `(12,102)`, a comma always parts two.
fn without_thousands_commas(text: &str) -> String {
    let (mut kept, mut depth) = (String::new(), 0);
    for (at, character) in text.char_indices() {
        depth += i32::from("([".contains(character)) - i32::from(")]".contains(character));
        let before = text[..at].bytes().rev().take_while(u8::is_ascii_digit).count();
        let after = text[at..].bytes().skip(1).take_while(u8::is_ascii_digit).count();
        if !(character == ',' && depth == 0 && (1..=3).contains(&before) && after == 3 && !text.contains("\\{")) {
            kept.push(character);
        }
    }
    kept
}
