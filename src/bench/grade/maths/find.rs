//! Finds the text of the final answer in a model's output. Boxed or not, one reader then takes its value.

use std::ops::Range;
use std::sync::LazyLock;

use regex_automata::meta::Regex;

use super::answer::same_value;
use super::tokens::{MAX_ANSWER_BYTES, Spelling};

const MAX_JOINED_BOXES: usize = 32;
/// A number as prose or LaTeX writes it: with a sign, a currency, separators, a fraction, a power or a magnitude.
const NUMBER: &str = r"(?x)
    [-−]? (\\?[$€£])? [-−]?
    ( [0-9]* \\[dt]?frac (\{[^{}]+\}|[0-9]){2}
    | [0-9]* \\sqrt \{[0-9]+\}
    | ([0-9]+\ )? [0-9]+ / [0-9]+
    | ([0-9]+ ((,|\{,\}|,\\!) [0-9]{3}\b)* (\.[0-9]+)? | \.[0-9]+) (\^ (\{-?[0-9]+\}|[0-9]+) | [eE][-+]?[0-9]+)? )
    (\ (thousand|million|billion|trillion))? (\\?%)?";
/// The digits of `m^2` and `x_1` are no number of their own.
const SCRIPT: &str = r"[A-Za-z}] ?[\^_] ?\{?-?[0-9]+";

macro_rules! pattern {
    ($($text:expr),+) => {{
        static PATTERN: LazyLock<Regex> = LazyLock::new(|| Regex::new_many(&[$($text),+]).expect("the pattern is valid"));
        &*PATTERN
    }};
}

/// Joins the digits that any kind of space groups in threes, and gives a mixed number a plain space.
pub fn without_grouping(text: &str) -> String {
    let spaces =
        pattern!(r" ?(~|\\[,;: !]|\\(thin|med|thick)space|\{\\[,;: ]\}|\\text\{ \}|[\p{Zs}\u{200b}\u{2060}--[ ]]) ?| ");
    let (mut joined, mut copied) = (String::with_capacity(text.len()), 0);
    for space in spaces.find_iter(text) {
        let (before, after) = (&text[..space.start()], &text[space.end()..]);
        let lead = before.trim_end_matches(|last: char| last.is_ascii_digit());
        let rest = after.trim_start_matches(|next: char| next.is_ascii_digit());
        let (left, right) = (before.len() - lead.len(), after.len() - rest.len());
        let is_decimals =
            lead.strip_suffix('.').is_some_and(|whole| whole.ends_with(|last: char| last.is_ascii_digit()));
        let opens_number = !lead.ends_with(['^', '_', '/']) && (!is_decimals || left == 3);
        let replacement = match (left, right) {
            (1.., 1..) if pattern!(r"^/[0-9]").is_match(rest) => " ",
            (1..=3, 3) if opens_number => "",
            _ => continue,
        };
        joined.extend([&text[copied..space.start()], replacement]);
        copied = space.end();
    }
    joined + &text[copied..]
}

/// With `or_last_number`, an output that marks no answer is taken to mean its last number.
pub fn final_answer(output: &str, or_last_number: bool) -> Option<String> {
    // A model that is not stopped goes on to pose and answer questions of its own.
    let sections = || pattern!(r"\n\**(Question|Problem|Q):").split(output).map(|span| &output[span.range()]);
    let marked = |section: &str| boxed(section).or_else(|| announced(section).map(str::to_owned));
    let unmarked = || sections().find_map(|section| numbers(section).last().map(|span| section[span].to_owned()));
    sections().find_map(marked).or_else(|| or_last_number.then(unmarked)?)
}

/// What the last box holds. Boxes that only a comma, "and" or "or" joins to it make a list with it.
pub fn boxed(text: &str) -> Option<String> {
    let joint = pattern!(
        r"^JOIN*(,|;|and|or)(JOIN|,|and|or)*([A-Za-z](_.|_\{.\})? *=JOIN*)?$"
            .replace("JOIN", r"([\s${}*]|\\(text|quad|qquad|[()\[\] ,;]))")
    );
    let starts: Vec<_> = pattern!(r"\\(boxed|fbox)\s*").find_iter(text).map(|found| found.range()).collect();
    let mut boxes = starts.into_iter().rev().filter_map(|command| {
        let (inside, length) = box_argument(&text[command.end..])?;
        Some((command.start..command.end + length, inside))
    });
    let (mut span, last) = boxes.next()?;
    let mut items = vec![last];
    for (earlier, inside) in boxes.take(MAX_JOINED_BOXES) {
        if !text.get(earlier.end..span.start).is_some_and(|between| joint.is_match(between)) {
            break;
        }
        items.insert(0, inside);
        span = earlier;
    }
    // The same value boxed twice, as a mixed number and a fraction say, is still one answer.
    items.dedup_by(|later, earlier| same_value(&Spelling::read(later), &Spelling::read(earlier)));
    Some(items.join(", "))
}

/// What a box holds, and the length of its argument. `None` if it is empty, cut off, or only spoken of.
fn box_argument(text: &str) -> Option<(&str, usize)> {
    let Some(inside) = text.strip_prefix('{') else {
        let bare = pattern!(r"^([-0-9\\][^$\n]{0,99}|[A-Za-z]\$)").find(text)?;
        return Some((&text[bare.range()], bare.end()));
    };
    let (mut depth, mut characters) = (0, inside.char_indices().take(MAX_ANSWER_BYTES));
    while let Some((at, character)) = characters.next() {
        match character {
            '\\' => drop(characters.next()),
            '{' => depth += 1,
            '}' if depth == 0 => return Some((inside[..at].trim(), at + 2)).filter(|found| !found.0.is_empty()),
            '}' => depth -= 1,
            _ => {}
        }
    }
    None
}

/// The answer after GSM8K's `####`, or after the last "Answer:" or "the answer is".
fn announced(text: &str) -> Option<&str> {
    // A Markdown heading such as `#### 1. Add them` is no answer.
    let hashes = pattern!(r"(?m)#### *[-−\\$]*[0-9]([^\s]*[^\s.:)] [A-Za-z]+\.?|[^\s]*) *\r?$").find(text);
    if let Some(found) = hashes {
        return Some(text[found.range()].trim_start_matches('#').trim());
    }
    let label = pattern!(r"(?i-u)\banswer(\**:| is\b:?)[\s*]*").find_iter(text).last()?;
    let rest = &text[label.end()..];
    if let Some(formula) = pattern!(r"^(\$\$[^$]+\$\$|\$[^$\n]*[^$\s]\$\B|\\\(.+?\\\)|(?s)\\\[.+?\\\])").find(rest) {
        return Some(&rest[formula.range()]);
    }
    let sentence = pattern!(r"\n|[.!] |\*\*").find(rest).map_or(rest, |end| &rest[..end.start()]).trim_end();
    if !sentence.is_empty() && pattern!(r"(^|\s)[A-Za-z]{2,}").find_iter(sentence).nth(1).is_none() {
        return Some(sentence);
    }
    // The sentence is prose. It opens with the answer, as in "26 in 4 weeks", or else it ends with it.
    let line = rest.lines().next()?;
    let mut numbers = numbers(line).peekable();
    numbers.next_if(|first| first.start == 0).or_else(|| numbers.last()).map(|span| &line[span])
}

fn numbers(text: &str) -> impl Iterator<Item = Range<usize>> {
    pattern!(NUMBER, SCRIPT).find_iter(text).filter(|found| found.pattern().as_usize() == 0).map(|found| {
        // Right after a word or a digit, a dash is no sign and a point is no decimal point.
        let follows_word = text[..found.start()].ends_with(|last: char| last.is_alphanumeric() || last == '.');
        let number = &text[found.range()];
        let number = number.strip_prefix(['-', '−', '.']).filter(|_| follows_word).unwrap_or(number);
        found.end() - number.len()..found.end()
    })
}
