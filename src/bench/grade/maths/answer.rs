//! The shapes that an answer takes, and when two are the same.

use super::expression::{Values, close, evaluate, is_variable};
use super::tokens::Token::{self, Char};

#[derive(Clone)]
pub enum Answer {
    Formula(Values),
    /// One side less the other.
    Equation(Values),
    /// `x = 5`, which also stands for its right side alone.
    Assignment(Token, Box<Answer>, Option<Values>),
    /// In order, with whether each end is a square bracket. Two items may also be an interval.
    Tuple(Vec<Answer>, [bool; 2]),
    /// In any order.
    List(Vec<Answer>),
    Reals(Vec<Interval>),
    /// What has no value is compared as it is written.
    Written(Vec<Token>),
}

#[derive(Clone, Copy)]
pub struct Interval {
    ends: [f64; 2],
    closed: [bool; 2],
}

impl Answer {
    pub fn parse(tokens: &[Token]) -> Option<Self> {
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
        let difference = |left, right| {
            let (left, right): (Values, Values) = (evaluate(left)?, evaluate(right)?);
            Some(std::array::from_fn(|point| left[point] - right[point]))
        };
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
        if let Some(values) = evaluate(tokens) {
            return Some(Self::Formula(values));
        }
        if let [whole, removed] = split(tokens, |token| token.is("setminus"))[..] {
            let Self::List(points) = Self::value(removed)? else { return None };
            let without = |reals, point: &Self| Some(without_point(reals, point.real()?));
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

    fn real(&self) -> Option<f64> {
        match self {
            Self::Formula([first, second, ..]) if first == second && close(*first, first.re.into()) => Some(first.re),
            Self::Written(tokens) => match &tokens[..] {
                [last] | [Char('+'), last] if last.is("infty") => Some(f64::INFINITY),
                [Char('-'), last] if last.is("infty") => Some(f64::NEG_INFINITY),
                _ => None,
            },
            _ => None,
        }
    }

    /// As intervals, from left to right.
    fn reals(&self) -> Option<Vec<Interval>> {
        let point = |item: &Self| Some(Interval { ends: [item.real()?; 2], closed: [true; 2] });
        let mut intervals = match self {
            Self::Reals(intervals) => intervals.clone(),
            Self::List(points) => points.iter().map(point).collect::<Option<_>>()?,
            Self::Tuple(ends, closed) if ends.len() == 2 => {
                vec![Interval { ends: [ends[0].real()?, ends[1].real()?], closed: *closed }]
            }
            _ => return None,
        };
        intervals.sort_by(|left, right| left.ends[0].total_cmp(&right.ends[0]));
        Some(intervals)
    }

    pub fn equals(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Formula(left), Self::Formula(right)) => pairwise(left, right, |left, right| close(*left, *right)),
            (Self::Assignment(left_name, left, _), Self::Assignment(right_name, right, _))
                if left_name == right_name =>
            {
                left.equals(right)
            }
            (
                Self::Equation(left) | Self::Assignment(_, _, Some(left)),
                Self::Equation(right) | Self::Assignment(_, _, Some(right)),
            ) => proportional(left, right),
            (Self::Assignment(..), Self::Assignment(..)) => false,
            (Self::Assignment(_, value, _), plain) | (plain, Self::Assignment(_, value, _)) => value.equals(plain),
            (Self::Tuple(left, left_ends), Self::Tuple(right, right_ends)) => {
                (left_ends == right_ends || left.len() > 2) && pairwise(left, right, Self::equals)
            }
            (Self::List(left), Self::List(right)) => {
                let within =
                    |some: &[Self], all: &[Self]| some.iter().all(|item| all.iter().any(|known| item.equals(known)));
                left.len() == right.len() && within(left, right) && within(right, left)
            }
            (Self::List(list), single) | (single, Self::List(list)) if list.len() == 1 => list[0].equals(single),
            (Self::Reals(_), _) | (_, Self::Reals(_)) => {
                self.reals().zip(other.reals()).is_some_and(|(left, right)| pairwise(&left, &right, Interval::equals))
            }
            (Self::Written(left), Self::Written(right)) => {
                left == right || self.real().is_some() && self.real() == other.real()
            }
            _ => false,
        }
    }

    /// Whether this many percent are `share`.
    pub fn is_percentage_for(&self, share: &Self) -> bool {
        matches!(self, Self::Formula(values) if Self::Formula(values.map(|value| value / 100.0)).equals(share))
    }
}

impl Interval {
    fn equals(&self, other: &Self) -> bool {
        let same =
            |left: &f64, right: &f64| left == right || (left - right).is_finite() && close(left.into(), right.into());
        self.closed == other.closed && pairwise(&self.ends, &other.ends, same)
    }
}

/// The parts between the separators that no bracket encloses.
fn split(tokens: &[Token], is_separator: impl Fn(&Token) -> bool) -> Vec<&[Token]> {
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

/// Two equations say the same if one is a multiple of the other.
fn proportional(left: &Values, right: &Values) -> bool {
    let agree = |point: usize| (left[0] * right[point] / (right[0] * left[point]) - 1.0).norm() < 1e-9;
    (1..left.len()).all(agree)
}

/// `x > 2`, `2 < x` or `3 < x \le 4`.
fn inequality(tokens: &[Token]) -> Option<Interval> {
    let is_sign = |token: &Token| matches!(token, Char('<' | '>' | '≤' | '≥'));
    let (parts, signs) = (split(tokens, is_sign), tokens.iter().filter(|token| is_sign(token)).collect::<Vec<_>>());
    let variable = parts.iter().position(|part| matches!(part, [name] if is_variable(name)))?;
    if !matches!((parts.len(), variable), (2, _) | (3, 1)) || signs.len() + 1 != parts.len() {
        return None;
    }
    let mut interval = Interval { ends: [f64::NEG_INFINITY, f64::INFINITY], closed: [false; 2] };
    for (at, sign) in signs.into_iter().enumerate() {
        let bound_follows = at == variable;
        let end = usize::from(matches!(sign, Char('<' | '≤')) == bound_follows);
        interval.ends[end] = Answer::value(parts[at + usize::from(bound_follows)])?.real()?;
        interval.closed[end] = matches!(sign, Char('≤' | '≥'));
    }
    Some(interval)
}

fn without_point(intervals: Vec<Interval>, point: f64) -> Vec<Interval> {
    let pieces = intervals.into_iter().flat_map(|whole @ Interval { ends: [low, high], closed }| {
        if !(low..=high).contains(&point) {
            return vec![whole];
        }
        let below = Interval { ends: [low, point], closed: [closed[0], false] };
        let above = Interval { ends: [point, high], closed: [false, closed[1]] };
        [below, above].into_iter().filter(|piece| piece.ends[0] < piece.ends[1]).collect()
    });
    pieces.collect()
}
