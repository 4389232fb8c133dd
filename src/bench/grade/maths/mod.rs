//! Compares a final answer with the right one by value.
//!
//! ```text
//! output ─► last \boxed{…} ─► tokens, without units and spacing ─► lists, tuples, intervals ─► complex numbers
//! ```

mod answer;
mod expression;
mod tokens;

use answer::Answer;
use tokens::Spelling;

/// Bounds the parser's depth and time. No final answer is this long.
const MAX_ANSWER_BYTES: usize = 600;

pub fn is_correct(output: &str, expected: &str, or_last_number: bool) -> bool {
    let given = last_box(output).or_else(|| last_number(output).filter(|_| or_last_number));
    given.is_some_and(|given| same_value(given, last_box(expected).unwrap_or(expected)))
}

/// What the last box holds. One that never closes was cut off, and holds nothing.
fn last_box(text: &str) -> Option<&str> {
    let start = ["\\boxed", "\\fbox"].iter().filter_map(|command| Some(text.rfind(command)? + command.len())).max()?;
    let rest = text[start..].trim_start();
    let Some(inside) = rest.strip_prefix('{') else { return rest.split(['$', '\n']).next() };
    let (mut depth, mut characters) = (0, inside.char_indices());
    while let Some((at, character)) = characters.next() {
        match character {
            '\\' => drop(characters.next()),
            '{' => depth += 1,
            '}' if depth == 0 => return Some(&inside[..at]),
            '}' => depth -= 1,
            _ => {}
        }
    }
    Some("")
}

fn last_number(text: &str) -> Option<&str> {
    let text = &text[..=text.rfind(|character: char| character.is_ascii_digit())?];
    let before = text.trim_end_matches(|character: char| character.is_ascii_digit() || ",./".contains(character));
    let number = &text[before.len()..];
    Some(match before.strip_suffix('-') {
        // After a word or a digit, a dash is no sign.
        Some(earlier) if !earlier.ends_with(char::is_alphanumeric) => &text[earlier.len()..],
        _ if before.ends_with(char::is_alphabetic) => number.trim_start_matches([',', '.', '/']),
        _ => number.trim_start_matches([',', '/']),
    })
}

fn same_value(given: &str, expected: &str) -> bool {
    if given.len().max(expected.len()) > MAX_ANSWER_BYTES {
        return given == expected;
    }
    let (given, expected) = (Spelling::read(given), Spelling::read(expected));
    if given.tokens.is_empty() || given.base.zip(expected.base).is_some_and(|(left, right)| left != right) {
        return false;
    }
    if given.tokens == expected.tokens || given.words().is_some_and(|words| Some(words) == expected.words()) {
        return true;
    }
    // Long whole numbers can differ by less than floating point shows.
    if let (Some(given), Some(expected)) = (given.digits(), expected.digits())
        && given.len().min(expected.len()) > 10
    {
        return given == expected;
    }
    let (Some(left), Some(right)) = (Answer::parse(&given.tokens), Answer::parse(&expected.tokens)) else {
        return false;
    };
    left.equals(&right)
        || given.percent && !expected.percent && left.is_percentage_for(&right)
        || expected.percent && !given.percent && right.is_percentage_for(&left)
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;

    #[test]
    fn any_text_is_graded_without_a_panic_and_in_either_order_alike() {
        let pieces: Vec<_> =
            r"1 0 25 . , - + / ^ _ ! ( ) [ ] { } \{ \} | = < \le x e é \ \frac \sqrt \pi \infty \cup \pm
            \setminus \in \text{ cm \% \begin{pmatrix} \end{pmatrix} \\ & \sin \log \binom \boxed"
                .split_whitespace()
                .chain([" "])
                .collect();
        let mut random = StdRng::seed_from_u64(1);
        let mut text =
            || (0..random.random_range(1..8)).map(|_| *pieces.choose(&mut random).unwrap()).collect::<String>();
        for _ in 0..20_000 {
            let (left, right) = (text(), text());
            assert_eq!(same_value(&left, &right), same_value(&right, &left), "{left} and {right}");
            is_correct(&left, &right, true);
        }
        for opening in ["(", "{", "-", "2^", "\\sqrt", "|", "x="] {
            let closing = [("(", ")"), ("{", "}")].iter().find(|pair| pair.0 == opening).map_or("", |pair| pair.1);
            let depth = (MAX_ANSWER_BYTES - 1) / (opening.len() + closing.len());
            assert!(!same_value(&format!("{}7{}", opening.repeat(depth), closing.repeat(depth)), "3"));
        }
    }

    #[test]
    fn a_fraction_equals_its_multiples_and_not_its_neighbours() {
        let mut random = StdRng::seed_from_u64(2);
        for _ in 0..2000 {
            let [top, bottom, factor] = [(); 3].map(|()| random.random_range(1..100_000_u64));
            let expected = format!("\\frac{{{top}}}{{{bottom}}}");
            assert!(same_value(&format!("{}/{}", top * factor, bottom * factor), &expected));
            assert!(!same_value(&format!("{}/{}", top * factor + 1, bottom * factor), &expected));
        }
    }
}
