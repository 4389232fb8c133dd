//! Compares a final answer with the right one by value.
//!
//! ```text
//! output ─► final answer ─► tokens and their unit ─► lists, tuples, intervals ─► exact numbers
//! ```

mod answer;
mod expression;
mod find;
mod interval;
mod number;
mod tokens;
mod units;

use answer::{same_value, split};
use tokens::{MAX_ANSWER_BYTES, Spelling, Token};

use super::Verdict;

pub fn grade(output: &str, expected: &str, or_last_number: bool) -> Verdict {
    let Some(given) = find::final_answer(&find::without_grouping(output), or_last_number) else {
        return Verdict::wrong("no final answer was found");
    };
    let expected = find::without_grouping(expected);
    let expected = find::boxed(&expected).unwrap_or(expected);
    match is_same(&given, &expected) {
        true => Verdict::right(&format!("{given} equals {expected}")),
        false => Verdict::wrong(&format!("{given} is not {expected}")),
    }
}

fn is_same(given: &str, expected: &str) -> bool {
    if given.len().max(expected.len()) > MAX_ANSWER_BYTES {
        return given == expected;
    }
    let expected = Spelling::read(expected);
    readings(Spelling::read(given), &expected).iter().any(|given| same_value(given, &expected))
}

/// What an answer may stand for. `\frac13 \approx 0.33` gives both its sides. `a+b = 40+17 = 57` gives its last,
/// unless an equation was asked for.
fn readings(given: Spelling, expected: &Spelling) -> Vec<Spelling> {
    let is_equals = |token: &Token| *token == Token::Char('=');
    let mut parts = split(&given.tokens, |token| token.is("approx"));
    let is_list = split(&given.tokens, |token| *token == Token::Char(',')).len() > 1;
    if is_list {
        return vec![given];
    }
    if !expected.tokens.iter().any(is_equals) {
        let sides = parts.iter().map(|part| split(part, is_equals)).filter(|sides| sides.len() > 1);
        parts.extend(Vec::from_iter(sides.filter_map(|mut sides| sides.pop())));
    }
    parts.into_iter().map(|part| Spelling { tokens: part.to_vec(), ..given.clone() }).collect()
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;

    fn same_value(given: &str, expected: &str) -> bool {
        super::same_value(&Spelling::read(given), &Spelling::read(expected))
    }

    #[test]
    fn any_text_is_graded_without_a_panic_and_in_either_order_alike() {
        let pieces: Vec<_> =
            r"1 0 25 . , - + / ^ _ ! ( ) [ ] { } \{ \} | = < \le x e é \ \frac \sqrt \pi \infty \cup \pm
            \setminus \in \text{ cm \% \begin{pmatrix} \end{pmatrix} \\ & \sin \log \binom \boxed \overline \approx
            \lfloor \rfloor #### Answer: $"
                .split_whitespace()
                .chain([" "])
                .collect();
        let mut random = StdRng::seed_from_u64(1);
        let mut text =
            || (0..random.random_range(1..8)).map(|_| *pieces.choose(&mut random).unwrap()).collect::<String>();
        for _ in 0..20_000 {
            let (left, right) = (text(), text());
            assert_eq!(same_value(&left, &right), same_value(&right, &left), "{left} and {right}");
            grade(&left, &right, true);
        }
        for opening in ["(", "{", "-", "2^", "\\sqrt", "|", "x="] {
            let closing = [("(", ")"), ("{", "}")].iter().find(|pair| pair.0 == opening).map_or("", |pair| pair.1);
            let depth = (MAX_ANSWER_BYTES - 1) / (opening.len() + closing.len());
            assert!(!same_value(&format!("{}7{}", opening.repeat(depth), closing.repeat(depth)), "3"));
        }
    }

    #[test]
    fn huge_numbers_equal_their_other_spellings_and_not_their_neighbours() {
        let mut random = StdRng::seed_from_u64(3);
        for _ in 0..100 {
            let (base, half, root) =
                (random.random_range(2..20), random.random_range(20..300), random.random_range(2..99));
            let (power, same) = (format!("{base}^{{{}}}", 2 * half), format!("{}^{{{half}}}", base * base));
            assert!(same_value(&power, &same) && !same_value(&format!("{power}+1"), &same), "{power}");
            let (left, right) = (format!("{power}+\\sqrt{{{}}}", 4 * root), format!("2\\sqrt{{{root}}}+{same}"));
            assert!(same_value(&left, &right) && !same_value(&left, &format!("{right}+10^{{-20}}")), "{left}");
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
