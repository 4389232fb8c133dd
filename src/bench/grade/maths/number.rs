//! Complex numbers with rational parts of any size, in ball arithmetic.
//!
//! Sums, products and whole powers are exact, so `2^{64}` differs from `2^{64}-1`. A root or a transcendental function
//! gives a value and a bound on its error, which later operations carry along.

use std::cmp::Ordering;

use num_bigint::BigInt;
use num_complex::{Complex, Complex64};
use num_rational::BigRational as Rational;
use num_traits::{One, Signed, ToPrimitive, Zero};

/// Bounds the time of one operation. 1000! and 2^10000 fit.
const MAX_BITS: u64 = 12_000;
/// The binary places to which an irrational root is worked out.
const ROOT_BITS: u32 = 128;
const MAX_ROOT_DEGREE: u32 = 16;
/// Allows for the rounding of a function that is computed in f64.
const FLOAT_ERROR: f64 = 4e-15;

#[derive(Clone)]
pub struct Number {
    value: Complex<Rational>,
    /// The true value is no further away than this.
    error: Rational,
    /// Whether it was computed from a variable. Variables are real, so no root or logarithm is taken of a negative one.
    varies: bool,
}

impl Number {
    pub fn whole(value: impl Into<BigInt>) -> Self {
        Self::exact(Rational::from_integer(value.into()))
    }

    pub fn exact(value: Rational) -> Self {
        Self { value: value.into(), error: Rational::zero(), varies: false }
    }

    pub fn variable(value: Rational) -> Self {
        Self { varies: true, ..Self::exact(value) }
    }

    pub fn imaginary_unit() -> Self {
        Self { value: Complex::i(), ..Self::whole(0) }
    }

    /// Whether the two may be the same number. Exact ones must be.
    pub fn equals(&self, other: &Self) -> bool {
        let gap = &self.value - &other.value;
        gap.re.abs().max(gap.im.abs()) <= &self.error + &other.error
    }

    /// By their real parts.
    pub fn order(&self, other: &Self) -> Ordering {
        if self.equals(other) { Ordering::Equal } else { self.value.re.cmp(&other.value.re) }
    }

    pub fn is_zero(&self) -> bool {
        self.equals(&Self::whole(0))
    }

    pub fn is_real_constant(&self) -> bool {
        !self.varies && self.is_real()
    }

    /// False where the error has swallowed the value, as in `\tan(\pi/2)`, which would otherwise equal every number.
    pub fn is_precise(&self) -> bool {
        &self.error * BigInt::from(1_000_000_000) <= self.size().max(Rational::one())
    }

    pub fn add(&self, other: &Self) -> Option<Self> {
        let (value, error) = (&self.value + &other.value, &self.error + &other.error);
        Self { value, error, varies: self.varies || other.varies }.bounded()
    }

    pub fn negate(self) -> Self {
        Self { value: -self.value, ..self }
    }

    pub fn subtract(&self, other: &Self) -> Option<Self> {
        self.add(&other.clone().negate())
    }

    pub fn multiply(&self, other: &Self) -> Option<Self> {
        let mut error = Rational::zero();
        if !(self.error.is_zero() && other.error.is_zero()) {
            error = (self.size() + &self.error) * &other.error + other.size() * &self.error;
        }
        Self { value: &self.value * &other.value, error, varies: self.varies || other.varies }.bounded()
    }

    pub fn divide(&self, other: &Self) -> Option<Self> {
        let size = other.size();
        if size <= &other.error * BigInt::from(4) {
            return None;
        }
        let error = &other.error * BigInt::from(4) / (&size * &size);
        self.multiply(&Self { value: other.value.inv(), error, varies: other.varies }.bounded()?)
    }

    pub fn absolute(&self) -> Option<Self> {
        if self.is_real() {
            return Some(Self { value: self.value.re.abs().into(), ..self.clone() });
        }
        self.multiply(&Self { value: self.value.conj(), ..self.clone() })?.root(2)
    }

    pub fn floor(&self) -> Option<Self> {
        let floor = (&self.value.re + &self.error).floor();
        self.is_real().then(|| Self { varies: self.varies, ..Self::exact(floor) })
    }

    pub fn power(&self, exponent: &Self) -> Option<Self> {
        let fraction = &exponent.value.re;
        let degree = fraction.denom().to_u32().filter(|&degree| degree <= MAX_ROOT_DEGREE);
        let result = match degree.filter(|_| exponent.error.is_zero() && exponent.is_real()) {
            Some(degree) => self.root(degree)?.whole_power(fraction.numer().to_i64()?)?,
            None if exponent.varies && self.is_negative() => return None,
            None => self.logarithm()?.multiply(exponent)?.apply(Complex64::exp)?,
        };
        Some(Self { varies: self.varies || exponent.varies, ..result })
    }

    pub fn logarithm(&self) -> Option<Self> {
        if self.varies && self.is_negative() { None } else { self.apply(Complex64::ln) }
    }

    pub fn factorial(&self) -> Option<Self> {
        let count = self.integer()?.to_u32().filter(|&count| u64::from(count) < MAX_BITS)?;
        Self { varies: self.varies, ..Self::whole((1..=count).product::<BigInt>()) }.bounded()
    }

    pub fn choose(&self, chosen: &Self) -> Option<Self> {
        let falling = (0..chosen.integer()?.to_u16().filter(|&count| count <= 1000)?)
            .try_fold(Self::whole(1), |product, taken| product.multiply(&self.subtract(&Self::whole(taken))?))?;
        falling.divide(&chosen.factorial()?)
    }

    /// Applies a function in f64. Its error is judged by how far it moves when its input moves by that input's error.
    pub fn apply(&self, function: impl Fn(Complex64) -> Complex64) -> Option<Self> {
        let imaginary = if self.is_real() { 0.0 } else { self.value.im.to_f64()? };
        let input = Complex64::new(self.value.re.to_f64()?, imaginary);
        let (output, nudge) = (function(input), self.error.to_f64()? + FLOAT_ERROR * input.norm());
        let moved = [nudge, -nudge].map(|nudge| (function(input + nudge) - output).norm());
        let error = moved[0] + moved[1] + FLOAT_ERROR * output.norm();
        let value = Complex::new(Rational::from_float(output.re)?, Rational::from_float(output.im)?);
        Some(Self { value, error: Rational::from_float(error)?, varies: self.varies })
    }

    /// An odd root of a real number is real; any other is the principal one.
    fn root(&self, degree: u32) -> Option<Self> {
        if degree == 1 {
            return Some(self.clone());
        }
        if self.is_negative() {
            let positive = self.clone().negate().root(degree)?;
            match degree {
                _ if degree % 2 == 1 => return Some(positive.negate()),
                _ if self.varies => return None,
                2 => return positive.multiply(&Self::imaginary_unit()),
                _ => {}
            }
        }
        if !self.is_real() || self.value.re <= self.error {
            return self.apply(|value| value.powf(f64::from(degree).recip()));
        }
        // The root of p / q is that of p q^(n-1), over q. Shifting first gives the integer root its binary places.
        let (top, bottom) = (self.value.re.numer(), self.value.re.denom());
        let radicand = (top * bottom.pow(degree - 1)) << (ROOT_BITS * degree);
        let (root, scale) = (radicand.nth_root(degree), bottom << ROOT_BITS);
        let cut = Rational::new(u8::from(root.pow(degree) != radicand).into(), scale.clone());
        let root = Rational::new(root, scale);
        let error = cut + &root * &self.error / &self.value.re;
        Self { value: root.into(), error, varies: self.varies }.bounded()
    }

    fn whole_power(&self, exponent: i64) -> Option<Self> {
        let mut result = Self::whole(1);
        for bit in (0..u64::BITS - exponent.unsigned_abs().leading_zeros()).rev() {
            result = result.multiply(&result)?;
            if exponent.unsigned_abs() >> bit & 1 == 1 {
                result = result.multiply(self)?;
            }
        }
        if exponent < 0 { Self::whole(1).divide(&result) } else { Some(result) }
    }

    fn integer(&self) -> Option<BigInt> {
        let nearest = self.value.re.round();
        self.equals(&Self::exact(nearest.clone())).then(|| nearest.to_integer())
    }

    fn is_real(&self) -> bool {
        self.value.im.abs() <= self.error
    }

    fn is_negative(&self) -> bool {
        self.is_real() && self.value.re < -&self.error
    }

    /// At least the modulus, and less than 1.5 times that.
    fn size(&self) -> Rational {
        self.value.re.abs() + self.value.im.abs()
    }

    /// `None` for a number that has grown too long. An inexact one first loses the digits that lie far below its error.
    fn bounded(mut self) -> Option<Self> {
        if !self.error.is_zero() {
            let magnitude = self.error.numer().bits() as i32 - self.error.denom().bits() as i32;
            let unit = Rational::from_integer(2.into()).pow(magnitude - 10);
            let rounded = |part: &Rational| (part / &unit).round() * &unit;
            self.value = Complex::new(rounded(&self.value.re), rounded(&self.value.im));
            self.error = rounded(&self.error) + &unit + &unit;
        }
        let parts = [&self.value.re, &self.value.im, &self.error];
        parts.iter().all(|part| part.numer().bits().max(part.denom().bits()) <= MAX_BITS).then_some(self)
    }
}
