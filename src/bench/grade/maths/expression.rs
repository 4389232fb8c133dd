//! The value of a formula. Variables take unrelated values at a number of points, so equal formulas are equal at all of them.

use std::f64::consts::{E, PI};

use num_bigint::BigInt;
use num_complex::Complex64;
use num_rational::BigRational as Rational;
use sha2::{Digest, Sha256};

use super::number::Number;
use super::tokens::{FUNCTIONS, Token};

const VARIABLES: [&str; 8] = ["alpha", "beta", "gamma", "theta", "phi", "lambda", "mu", "omega"];
/// A formula that nests more deeply has no value, since each level takes kilobytes of the stack.
const MAX_DEPTH: usize = 32;

#[derive(Clone, Copy)]
enum Sign {
    Positive,
    Negative,
    /// Depends on the variable.
    Either,
}

/// Where formulas are tried: the variables' sign, their largest size, and their denominator. Large values tell `|x-5|`
/// from `5-x`, and whole ones give `n!` and `(-1)^n` a value.
#[rustfmt::skip]
const POINTS: [(Sign, u32, u32); 16] = [
    (Sign::Positive, 1, 1009), (Sign::Negative, 1, 1009), (Sign::Positive, 3, 1013), (Sign::Negative, 3, 1013),
    (Sign::Positive, 30, 1019), (Sign::Negative, 30, 1019), (Sign::Positive, 1000, 101), (Sign::Negative, 1000, 101),
    (Sign::Either, 2, 1021), (Sign::Either, 2, 1031), (Sign::Either, 9, 1033), (Sign::Either, 9, 1039),
    (Sign::Positive, 20, 1), (Sign::Positive, 21, 1), (Sign::Positive, 40, 1), (Sign::Positive, 41, 1),
];

/// A formula's value at each point where it has one. A formula with no variables is worked out at the first only.
#[derive(Clone)]
pub struct Values(Vec<Option<Number>>);

impl Values {
    pub fn of(tokens: &[Token]) -> Option<Self> {
        let has_variables = tokens.iter().any(|token| is_variable(token) && !matches!(token, Token::Char('e' | 'i')));
        let values = (0..if has_variables { POINTS.len() } else { 1 }).map(|point| {
            let mut parser = Parser { rest: tokens, point, open_bars: 0, depth: 0 };
            parser.sum().filter(|value| parser.rest.is_empty() && value.is_precise())
        });
        Some(Self(values.collect())).filter(|values| values.0.iter().any(Option::is_some))
    }

    pub fn real_constant(&self) -> Option<&Number> {
        self.0[0].as_ref().filter(|value| value.is_real_constant())
    }

    pub fn subtract(&self, other: &Self) -> Self {
        Self(self.beside(other).map(|pair| pair.and_then(|(left, right)| left.subtract(right))).collect())
    }

    pub fn divided_by(&self, divisor: u32) -> Self {
        Self(self.0.iter().map(|value| value.as_ref()?.divide(&Number::whole(divisor))).collect())
    }

    /// Equal wherever both have a value, and there is such a point.
    pub fn equals(&self, other: &Self) -> bool {
        let mut pairs = self.beside(other).flatten().peekable();
        pairs.peek().is_some() && pairs.all(|(left, right)| left.equals(right))
    }

    /// Whether one is a fixed multiple of the other, and not by zero.
    pub fn is_proportional_to(&self, other: &Self) -> bool {
        let pairs = self.beside(other).flatten().filter(|(left, right)| !(left.is_zero() && right.is_zero()));
        let ratios: Option<Vec<Number>> = pairs.map(|(left, right)| left.divide(right)).collect();
        ratios.is_some_and(|all| all.len() > 1 && !all[0].is_zero() && all.iter().all(|ratio| ratio.equals(&all[0])))
    }

    fn beside<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = Option<(&'a Number, &'a Number)>> {
        let at = |values: &'a Self, point: usize| values.0[point % values.0.len()].as_ref();
        (0..self.0.len().max(other.0.len())).map(move |point| at(self, point).zip(at(other, point)))
    }
}

pub fn is_variable(token: &Token) -> bool {
    matches!(token, Token::Char(letter) if letter.is_alphabetic()) || VARIABLES.iter().any(|name| token.is(name))
}

struct Parser<'a> {
    rest: &'a [Token],
    point: usize,
    /// Inside an absolute value, a bar closes it. Outside, a bar opens one.
    open_bars: usize,
    depth: usize,
}

impl Parser<'_> {
    fn eat(&mut self, character: char) -> bool {
        let found = self.rest.first() == Some(&Token::Char(character));
        self.rest = &self.rest[usize::from(found)..];
        found
    }

    fn nested(&mut self, parse: impl FnOnce(&mut Self) -> Option<Number>) -> Option<Number> {
        self.depth += 1;
        let value = (self.depth <= MAX_DEPTH).then(|| parse(self));
        self.depth -= 1;
        value?
    }

    fn sum(&mut self) -> Option<Number> {
        let mut sum = self.product()?;
        while let Some(Token::Char('+' | '-')) = self.rest.first() {
            sum = sum.add(&self.product()?)?;
        }
        Some(sum)
    }

    fn product(&mut self) -> Option<Number> {
        let mut product = self.signed()?;
        loop {
            if self.eat('/') {
                product = product.divide(&self.signed()?)?;
            } else if self.eat('*') || self.at_factor() {
                product = product.multiply(&self.signed()?)?;
            } else {
                return Some(product);
            }
        }
    }

    /// Whether a factor follows with no sign before it, as in `2x` and `3\sqrt5`.
    fn at_factor(&self) -> bool {
        self.rest.first().is_some_and(|next| match next {
            Token::Char('|') => self.open_bars == 0,
            Token::Command(_) | Token::Char('(' | '{' | '⌊' | '⌈') => true,
            _ => is_variable(next),
        })
    }

    fn signed(&mut self) -> Option<Number> {
        if self.eat('-') {
            return Some(self.nested(Self::signed)?.negate());
        }
        self.eat('+');
        let mut value = self.atom()?;
        if self.eat('!') {
            value = value.factorial()?;
        }
        if self.eat('^') {
            // Plain text has `2^10` and `2^-1`.
            let exponent = match self.rest.first()? {
                Token::Char('0'..='9') => Number::exact(self.decimal()?),
                Token::Char('-') => self.nested(Self::signed)?,
                _ => self.atom()?,
            };
            value = value.power(&exponent)?;
        }
        Some(value)
    }

    /// What a command takes: a group, or a single digit as in `\frac12`.
    fn argument(&mut self) -> Option<Number> {
        self.eat(' ');
        let Some(digit) = self.rest.first()?.digit() else { return self.atom() };
        self.eat(digit);
        Some(Number::whole(digit.to_digit(10)?))
    }

    fn group(&mut self, closing: char) -> Option<Number> {
        self.nested(Self::sum).filter(|_| self.eat(closing))
    }

    fn atom(&mut self) -> Option<Number> {
        if let Token::Char('0'..='9' | '.') = self.rest.first()? {
            return Some(Number::exact(self.decimal()? + self.proper_fraction().unwrap_or_default()));
        }
        match self.rest.split_off_first()? {
            Token::Char('(') => self.group(')'),
            Token::Char('{') => self.group('}'),
            Token::Char('[') => self.group(']'),
            Token::Char('⌊') => self.group('⌋')?.floor(),
            Token::Char('⌈') => Some(self.group('⌉')?.negate().floor()?.negate()),
            Token::Char('|') => {
                self.open_bars += 1;
                let inside = self.group('|')?;
                self.open_bars -= 1;
                inside.absolute()
            }
            Token::Char('i') => Some(Number::imaginary_unit()),
            Token::Char('e') => constant(E),
            Token::Char(letter) if letter.is_alphabetic() => self.variable(&letter.to_string()),
            Token::Command(name) => self.nested(|parser| parser.command(name)),
            _ => None,
        }
    }

    fn digits(&mut self) -> String {
        let digits: String = self.rest.iter().map_while(Token::digit).collect();
        self.rest = &self.rest[digits.len()..];
        digits
    }

    /// Such as `12`, `.5` or `0.1\overline{6}`.
    fn decimal(&mut self) -> Option<Rational> {
        let ten_to = |places: &str| BigInt::from(10).pow(places.len() as u32);
        let whole = self.digits();
        if !self.eat('.') {
            return whole.parse().ok();
        }
        let places = self.digits();
        let mut value = format!("{whole}{places}").parse::<Rational>().ok();
        if self.rest.first().is_some_and(|next| next.is("overline") || next.is("bar")) {
            self.rest = &self.rest[1..];
            let period = self.digit_argument()?;
            value = Some(value.unwrap_or_default() + Rational::new(period.parse().ok()?, ten_to(&period) - 1));
        }
        Some(value? / ten_to(&places))
    }

    /// The second part of a mixed number, such as `1\frac{4}{5}` or `1 4/5`. Takes nothing unless there is one.
    fn proper_fraction(&mut self) -> Option<Rational> {
        let mut ahead = Parser { rest: self.rest.get(1..)?, ..*self };
        let (top, bottom) = if self.rest[0].is("frac") {
            (ahead.digit_argument()?, ahead.digit_argument()?)
        } else if self.rest[0] == Token::Char(' ') {
            (Some(ahead.digits()).filter(|_| ahead.eat('/'))?, ahead.digits())
        } else {
            return None;
        };
        let (top, bottom): (BigInt, BigInt) = (top.parse().ok()?, bottom.parse().ok()?);
        (top < bottom).then(|| {
            self.rest = ahead.rest;
            Rational::new(top, bottom)
        })
    }

    /// A command's argument, if it is nothing but digits.
    fn digit_argument(&mut self) -> Option<String> {
        self.eat(' ');
        if self.eat('{') {
            return Some(self.digits()).filter(|_| self.eat('}'));
        }
        self.rest.split_off_first()?.digit().map(String::from)
    }

    /// A value that depends on the name, its subscript and the point.
    fn variable(&mut self, name: &str) -> Option<Number> {
        let mut subscript: &[Token] = &[];
        if self.eat('_') {
            let braced = self.eat('{');
            let length = if braced { self.rest.iter().position(|token| *token == Token::Char('}'))? } else { 1 };
            subscript = self.rest.split_off(..length)?;
            self.rest = &self.rest[usize::from(braced)..];
        }
        let hash = Sha256::digest(format!("{name} {subscript:?} {}", self.point));
        let (sign, largest, denominator) = POINTS[self.point];
        let top = 1 + i64::from(u32::from_le_bytes([hash[0], hash[1], hash[2], hash[3]]) % (largest * denominator));
        let negative = matches!(sign, Sign::Negative) || matches!(sign, Sign::Either) && hash[4] % 2 == 1;
        Some(Number::variable(Rational::new((if negative { -top } else { top }).into(), denominator.into())))
    }

    fn command(&mut self, name: &str) -> Option<Number> {
        match name {
            "pi" => constant(PI),
            "frac" => self.argument()?.divide(&self.argument()?),
            "binom" => self.argument()?.choose(&self.argument()?),
            "sqrt" => {
                let degree = if self.eat('[') { self.group(']')? } else { Number::whole(2) };
                let bare_digits = self.rest.first()?.digit().is_some();
                let radicand = if bare_digits { Number::exact(self.decimal()?) } else { self.atom()? };
                radicand.power(&Number::whole(1).divide(&degree)?)
            }
            _ if VARIABLES.contains(&name) => self.variable(name),
            _ if FUNCTIONS.contains(&name) => self.function(name),
            _ => None,
        }
    }

    fn function(&mut self, name: &str) -> Option<Number> {
        let base = if name == "log" && self.eat('_') { self.argument()? } else { Number::whole(10) };
        let exponent = if self.eat('^') { self.argument()? } else { Number::whole(1) };
        self.eat(' ');
        let bracketed = self.rest.first()?.nesting() > 0;
        let mut input = if bracketed { self.atom()? } else { self.signed()? };
        while !bracketed && self.rest.first().is_some_and(|next| is_variable(next) || next.is("pi")) {
            input = input.multiply(&self.signed()?)?;
        }
        let inverse = exponent.equals(&Number::whole(-1));
        let function: fn(Complex64) -> Complex64 = match (name, inverse) {
            ("ln", false) => return input.logarithm()?.power(&exponent),
            ("log", false) => return input.logarithm()?.divide(&base.logarithm()?)?.power(&exponent),
            ("exp", false) => Complex64::exp,
            ("sin", false) => Complex64::sin,
            ("cos", false) => Complex64::cos,
            ("tan", false) => Complex64::tan,
            ("cot", false) => |angle| angle.tan().inv(),
            ("sec", false) => |angle| angle.cos().inv(),
            ("csc", false) => |angle| angle.sin().inv(),
            ("arcsin", false) | ("sin", true) => Complex64::asin,
            ("arccos", false) | ("cos", true) => Complex64::acos,
            ("arctan", false) | ("tan", true) => Complex64::atan,
            _ => return None,
        };
        if inverse { input.apply(function) } else { input.apply(function)?.power(&exponent) }
    }
}

fn constant(value: f64) -> Option<Number> {
    Number::whole(0).apply(|_| value.into())
}
