//! The value of a formula. Variables take unrelated values at a few points, so equal formulas are equal at all of them.

use std::f64::consts::{E, LN_10, PI};

use num_complex::Complex64 as Complex;

use super::tokens::{FUNCTIONS, Token};

const POINTS: usize = 3;
const VARIABLES: [&str; 8] = ["alpha", "beta", "gamma", "theta", "phi", "lambda", "mu", "omega"];

/// A formula's value at each point.
pub type Values = [Complex; POINTS];

pub fn evaluate(tokens: &[Token]) -> Option<Values> {
    let mut values = Values::default();
    for (point, value) in values.iter_mut().enumerate() {
        let mut parser = Parser { rest: tokens, point };
        *value = parser.sum().filter(|value| parser.rest.is_empty() && value.is_finite())?;
    }
    Some(values)
}

/// Allows for the rounding of a few dozen operations, and no more: 0.333 is not a third.
pub fn close(left: Complex, right: Complex) -> bool {
    let size = left.norm().max(right.norm());
    (left - right).norm() <= 1e-13 * size || size < 1e-14 && left.norm().min(right.norm()) == 0.0
}

pub fn is_variable(token: &Token) -> bool {
    matches!(token, Token::Char(letter) if letter.is_alphabetic()) || VARIABLES.iter().any(|name| token.is(name))
}

struct Parser<'a> {
    rest: &'a [Token],
    point: usize,
}

impl Parser<'_> {
    fn eat(&mut self, character: char) -> bool {
        let found = self.rest.first() == Some(&Token::Char(character));
        self.rest = &self.rest[usize::from(found)..];
        found
    }

    fn sum(&mut self) -> Option<Complex> {
        let mut sum = self.product()?;
        while let Some(Token::Char('+' | '-')) = self.rest.first() {
            sum += self.product()?;
        }
        Some(sum)
    }

    fn product(&mut self) -> Option<Complex> {
        let mut product = self.signed()?;
        loop {
            if self.eat('/') {
                product /= self.signed()?;
            } else if self.eat('*') || self.at_factor() {
                product *= self.signed()?;
            } else {
                return Some(product);
            }
        }
    }

    /// Whether a factor follows with no sign before it, as in `2x` and `3\sqrt5`.
    fn at_factor(&self) -> bool {
        self.rest
            .first()
            .is_some_and(|next| is_variable(next) || matches!(next, Token::Command(_) | Token::Char('(' | '{')))
    }

    fn signed(&mut self) -> Option<Complex> {
        if self.eat('-') {
            // Plain negation would give an imaginary part of -0, and so the other square root.
            return Some(Complex::ZERO - self.signed()?);
        }
        self.eat('+');
        let mut value = self.atom()?;
        if self.eat('!') {
            value = factorial(value)?;
        }
        if self.eat('^') {
            // Plain text has `2^10` and `2^-1`.
            let exponent = match self.rest.first()? {
                Token::Char('0'..='9') => self.decimal()?.into(),
                Token::Char('-') => self.signed()?,
                _ => self.atom()?,
            };
            value = power(value, exponent);
        }
        Some(value)
    }

    /// What a command takes: a group, or a single digit as in `\frac12`.
    fn argument(&mut self) -> Option<Complex> {
        self.eat(' ');
        let Some(digit) = self.rest.first()?.digit() else { return self.atom() };
        self.eat(digit);
        Some(f64::from(digit.to_digit(10)?).into())
    }

    fn group(&mut self, closing: char) -> Option<Complex> {
        self.sum().filter(|_| self.eat(closing))
    }

    fn atom(&mut self) -> Option<Complex> {
        if let Token::Char('0'..='9' | '.') = self.rest.first()? {
            let number = self.decimal()?;
            return Some((number + self.proper_fraction().unwrap_or(0.0)).into());
        }
        match self.rest.split_off_first()? {
            Token::Char('(') => self.group(')'),
            Token::Char('{') => self.group('}'),
            Token::Char('[') => self.group(']'),
            Token::Char('|') => Some(self.group('|')?.norm().into()),
            Token::Char('i') => Some(Complex::I),
            Token::Char('e') => Some(E.into()),
            Token::Char(letter) if letter.is_alphabetic() => self.variable(&letter.to_string()),
            Token::Command(name) => self.command(name),
            _ => None,
        }
    }

    fn decimal(&mut self) -> Option<f64> {
        let mut text = String::new();
        while let Some(&Token::Char(next @ ('0'..='9' | '.'))) = self.rest.first() {
            text.push(next);
            self.eat(next);
        }
        text.parse().ok()
    }

    /// The second part of a mixed number, such as `1\frac{4}{5}` or `1 4/5`. Takes nothing unless there is one.
    fn proper_fraction(&mut self) -> Option<f64> {
        let mut ahead = Parser { rest: self.rest.get(1..)?, point: self.point };
        let (top, bottom) = if self.rest[0].is("frac") {
            (ahead.whole_argument()?, ahead.whole_argument()?)
        } else if self.rest[0] == Token::Char(' ') {
            (ahead.decimal().filter(|_| ahead.eat('/'))?, ahead.decimal()?)
        } else {
            return None;
        };
        (top < bottom).then(|| {
            self.rest = ahead.rest;
            top / bottom
        })
    }

    fn whole_argument(&mut self) -> Option<f64> {
        if self.eat('{') {
            return self.decimal().filter(|_| self.eat('}'));
        }
        self.rest.first().filter(|next| matches!(next, Token::Char(' ' | '0'..='9')))?;
        Some(self.argument()?.re)
    }

    /// A value from 0.5 to 1.5 that depends on the name, its subscript and the point.
    fn variable(&mut self, name: &str) -> Option<Complex> {
        let subscript = if self.eat('_') { self.argument()?.re + 0.5 } else { 0.0 };
        let seed = name.bytes().fold(subscript, |seed, byte| seed * 1.7 + f64::from(byte));
        Some((0.5 + ((seed * (self.point as f64 + E)).sin() * 1e4).abs().fract()).into())
    }

    fn command(&mut self, name: &str) -> Option<Complex> {
        match name {
            "pi" => Some(PI.into()),
            "frac" => Some(self.argument()? / self.argument()?),
            "binom" => {
                let (all, chosen) = (self.argument()?, self.argument()?);
                Some((factorial(all)?.re / factorial(chosen)?.re / factorial(all - chosen)?.re).into())
            }
            "sqrt" => {
                let degree = if self.eat('[') { self.group(']')?.re } else { 2.0 };
                let value = if self.rest.first()?.digit().is_some() { self.decimal()?.into() } else { self.atom()? };
                let real_root = value.im == 0.0 && degree % 2.0 == 1.0;
                Some(if real_root {
                    value.re.abs().powf(degree.recip()).copysign(value.re).into()
                } else {
                    value.powf(degree.recip())
                })
            }
            _ if VARIABLES.contains(&name) => self.variable(name),
            _ if FUNCTIONS.contains(&name) => self.function(name),
            _ => None,
        }
    }

    fn function(&mut self, name: &str) -> Option<Complex> {
        let log_of_base = if name == "log" && self.eat('_') { self.argument()?.ln() } else { LN_10.into() };
        let exponent = if self.eat('^') { self.argument().filter(|exponent| exponent.re > 0.0)? } else { Complex::ONE };
        self.eat(' ');
        let bracketed = self.rest.first()?.nesting() > 0;
        let mut input = if bracketed { self.atom()? } else { self.signed()? };
        while !bracketed && self.rest.first().is_some_and(|next| is_variable(next) || next.is("pi")) {
            input *= self.signed()?;
        }
        let value = match name {
            "sin" => input.sin(),
            "cos" => input.cos(),
            "tan" => input.tan(),
            "cot" => input.tan().inv(),
            "sec" => input.cos().inv(),
            "csc" => input.sin().inv(),
            "arcsin" => input.asin(),
            "arccos" => input.acos(),
            "arctan" => input.atan(),
            "ln" => input.ln(),
            "log" => input.ln() / log_of_base,
            _ => input.exp(),
        };
        Some(power(value, exponent))
    }
}

fn power(base: Complex, exponent: Complex) -> Complex {
    let whole = exponent.im == 0.0 && exponent.re.fract() == 0.0 && exponent.re.abs() < 1e6;
    if whole { base.powi(exponent.re as i32) } else { base.powc(exponent) }
}

fn factorial(value: Complex) -> Option<Complex> {
    let fits = value.im == 0.0 && value.re.fract() == 0.0 && (0.0..=170.0).contains(&value.re);
    fits.then(|| (1..=value.re as u32).map(f64::from).product::<f64>().into())
}
