//! The shapes that an answer takes, and when two are the same.

use super::expression::{Values, is_variable};
use super::interval::{Bound, Interval};
use super::tokens::Spelling;
use super::tokens::Token::{self, Char};

pub fn same_value(given: &Spelling, expected: &Spelling) -> bool {
    let bases_differ = given.base.zip(expected.base).is_some_and(|(left, right)| left != right);
    if given.tokens.is_empty() || bases_differ || given.unit.contradicts(&expected.unit) {
        return false;
    }
    if given.tokens == expected.tokens || given.words().is_some_and(|words| Some(words) == expected.words()) {
        return true;
    }
    let (Some(left), Some(right)) = (Answer::parse(&given.tokens), Answer::parse(&expected.tokens)) else {
        return false;
    };
    left.equals(&right)
        || given.percent && !expected.percent && left.is_percentage_for(&right)
        || expected.percent && !given.percent && right.is_percentage_for(&left)
}

#[derive(Clone)]
enum Answer {
    Formula(Values),
    /// One side less the other. Two equations say the same if one is a multiple of the other.
    Equation(Values),
    /// `x = 5`, which also stands for its right side alone.
    Assignment(Token, Box<Answer>, Option<Values>),
    /// In order, with whether each end is a square bracket. Two items may also be an interval.
    Tuple(Vec<Answer>, [bool; 2]),
    /// In any order. An item that is listed twice counts twice.
    List(Vec<Answer>),
    Reals(Vec<Interval>),
    /// What has no value is compared as it is written.
    Written(Vec<Token>),
}

impl Answer {
    fn parse(tokens: &[Token]) -> Option<Self> {
        let mut items = Self::items(tokens)?;
        if items.len() == 1 {
            return items.pop();
        }
        // `x < 2 or x > 3`
        let ranges = items.iter().map(|item| if let Self::Reals(reals) = item { Some(&reals[..]) } else { None });
        Some(ranges.collect::<Option<Vec<_>>>().map(|ranges| ranges.concat()).map_or(Self::List(items), Self::Reals))
    }

    /// What commas part. An item with `\pm` counts as two.
    fn items(tokens: &[Token]) -> Option<Vec<Self>> {
        let mut items = Vec::new();
        for item in split(tokens, |token| *token == Char(',')) {
            if item.iter().any(|token| token.is("pm")) && !item[0].is("{") {
                for sign in ['+', '-'] {
                    let signed = item.iter().map(|token| if token.is("pm") { Char(sign) } else { token.clone() });
                    items.push(Self::item(&signed.collect::<Vec<_>>())?);
                }
            } else {
                items.push(Self::item(item)?);
            }
        }
        Some(items)
    }

    fn item(tokens: &[Token]) -> Option<Self> {
        let sides = split(tokens, |token| *token == Char('=') || token.is("in"));
        let difference = |left, right| Some(Values::of(left)?.subtract(&Values::of(right)?));
        Some(match sides[..] {
            [[]] => return None,
            [_] => Self::value(tokens).unwrap_or_else(|| Self::Written(tokens.to_vec())),
            [left @ [name], .., right] if is_variable(name) => {
                Self::Assignment(name.clone(), Box::new(Self::item(right)?), difference(left, right))
            }
            // A sum that is worked out, as in `2 + 3 = 5`, means its result.
            [.., right] if !tokens.iter().any(is_variable) => Self::item(right)?,
            [left, right] => difference(left, right).map_or_else(|| Self::Written(tokens.to_vec()), Self::Equation),
            _ => Self::Written(tokens.to_vec()),
        })
    }

    fn value(tokens: &[Token]) -> Option<Self> {
        if let Some(values) = Values::of(tokens) {
            return Some(Self::Formula(values));
        }
        if let [whole, removed] = split(tokens, |token| token.is("setminus"))[..] {
            let Self::List(points) = Self::value(removed)? else { return None };
            let without = |reals: Vec<Interval>, point: &Self| {
                let point = point.real()?;
                Some(reals.into_iter().flat_map(|interval| interval.without(&point)).collect())
            };
            return points.iter().try_fold(Self::value(whole)?.reals()?, without).map(Self::Reals);
        }
        if let parts @ [_, _, ..] = &split(tokens, |token| token.is("cup"))[..] {
            let parts = parts.iter().map(|part| Self::value(part)?.reals());
            return Some(Self::Reals(parts.collect::<Option<Vec<_>>>()?.concat()));
        }
        if let Some(interval) = inequality(tokens) {
            return Some(Self::Reals(vec![interval]));
        }
        match tokens {
            [Char('{'), inside @ .., Char('}')] => Self::parse(inside),
            [first, inside @ .., last] if first.is("{") && last.is("}") => Self::items(inside).map(Self::List),
            [first, inside @ .., last] if first.is("begin") && last.is("end") => Self::matrix(inside),
            [Char(first @ ('(' | '[')), inside @ .., Char(last @ (')' | ']'))] => {
                Some(Self::Tuple(Self::items(inside)?, [*first == '[', *last == ']']))
            }
            _ => None,
        }
    }

    /// A tuple of rows. A single row or column is a plain tuple, as vectors are written both ways.
    fn matrix(tokens: &[Token]) -> Option<Self> {
        let tuple =
            |mut items: Vec<Self>| if items.len() == 1 { items.pop() } else { Some(Self::Tuple(items, [false; 2])) };
        let row =
            |row| tuple(split(row, |token| *token == Char('&')).into_iter().map(Self::item).collect::<Option<_>>()?);
        let rows = split(tokens, |token| token.is("\\")).into_iter().filter(|row| !row.is_empty());
        tuple(rows.map(row).collect::<Option<_>>()?)
    }

    fn real(&self) -> Option<Bound> {
        match self {
            Self::Formula(values) => Some(Bound::Finite(Box::new(values.real_constant()?.clone()))),
            Self::Written(tokens) => match &tokens[..] {
                [last] | [Char('+'), last] if last.is("infty") => Some(Bound::Infinity),
                [Char('-'), last] if last.is("infty") => Some(Bound::MinusInfinity),
                _ => None,
            },
            _ => None,
        }
    }

    fn reals(&self) -> Option<Vec<Interval>> {
        let point = |item: &Self| item.real().map(Interval::point);
        Some(match self {
            Self::Reals(intervals) => intervals.clone(),
            Self::List(points) => points.iter().map(point).collect::<Option<_>>()?,
            Self::Tuple(ends, closed) if ends.len() == 2 => {
                vec![Interval { ends: [ends[0].real()?, ends[1].real()?], closed: *closed }]
            }
            _ => return None,
        })
    }

    fn equals(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Formula(left), Self::Formula(right)) => left.equals(right),
            (Self::Assignment(left_name, left, _), Self::Assignment(right_name, right, _))
                if left_name == right_name =>
            {
                left.equals(right)
            }
            (
                Self::Equation(left) | Self::Assignment(_, _, Some(left)),
                Self::Equation(right) | Self::Assignment(_, _, Some(right)),
            ) => left.is_proportional_to(right),
            (Self::Assignment(..), Self::Assignment(..)) => false,
            (Self::Assignment(_, value, _), plain) | (plain, Self::Assignment(_, value, _)) => value.equals(plain),
            (Self::Tuple(left, left_ends), Self::Tuple(right, right_ends)) => {
                let is_vector = left.len() > 2 && left_ends[0] == left_ends[1] && right_ends[0] == right_ends[1];
                (left_ends == right_ends || is_vector) && pairwise(left, right, Self::equals)
            }
            (Self::List(left), Self::List(right)) => in_any_order(left, right, Self::equals),
            (Self::List(list), single) | (single, Self::List(list)) if list.len() == 1 => list[0].equals(single),
            (Self::Reals(_), _) | (_, Self::Reals(_)) => self
                .reals()
                .zip(other.reals())
                .is_some_and(|(left, right)| in_any_order(&left, &right, Interval::equals)),
            (Self::Written(left), Self::Written(right)) => {
                left == right || self.real().zip(other.real()).is_some_and(|(left, right)| left.order(&right).is_eq())
            }
            _ => false,
        }
    }

    /// Whether this many percent are `share`.
    fn is_percentage_for(&self, share: &Self) -> bool {
        matches!(self, Self::Formula(values) if Self::Formula(values.divided_by(100)).equals(share))
    }
}

/// The parts between the separators that no bracket encloses.
pub fn split(tokens: &[Token], is_separator: impl Fn(&Token) -> bool) -> Vec<&[Token]> {
    let mut depth = 0;
    let parts = tokens.split(|token| {
        depth += token.nesting();
        depth == 0 && is_separator(token)
    });
    parts.collect()
}

fn pairwise<T>(left: &[T], right: &[T], same: impl Fn(&T, &T) -> bool) -> bool {
    left.len() == right.len() && left.iter().zip(right).all(|(left, right)| same(left, right))
}

/// Whether each item of one has an equal of its own in the other.
fn in_any_order<T>(left: &[T], right: &[T], same: impl Fn(&T, &T) -> bool) -> bool {
    let mut unmatched: Vec<&T> = right.iter().collect();
    let take = |item| unmatched.iter().position(|other| same(item, other)).map(|at| unmatched.remove(at)).is_some();
    left.len() == right.len() && left.iter().all(take)
}

/// `x > 2`, `2 < x` or `3 < x \le 4`.
fn inequality(tokens: &[Token]) -> Option<Interval> {
    let is_sign = |token: &Token| matches!(token, Char('<' | '>' | '≤' | '≥'));
    let (parts, signs) = (split(tokens, is_sign), tokens.iter().filter(|token| is_sign(token)).collect::<Vec<_>>());
    let variable = parts.iter().position(|part| matches!(part, [name] if is_variable(name)))?;
    if !matches!((parts.len(), variable), (2, _) | (3, 1)) || signs.len() + 1 != parts.len() {
        return None;
    }
    let mut interval = Interval::ALL;
    for (at, sign) in signs.into_iter().enumerate() {
        let bound_follows = at == variable;
        let end = usize::from(matches!(sign, Char('<' | '≤')) == bound_follows);
        interval.ends[end] = Answer::value(parts[at + usize::from(bound_follows)])?.real()?;
        interval.closed[end] = matches!(sign, Char('≤' | '≥'));
    }
    Some(interval)
}
