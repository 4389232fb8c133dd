//! Intervals of real numbers.

use std::cmp::Ordering;

use super::number::Number;

#[derive(Clone)]
pub enum Bound {
    MinusInfinity,
    Finite(Box<Number>),
    Infinity,
}

impl Bound {
    pub fn order(&self, other: &Self) -> Ordering {
        match (self, other) {
            (Self::Finite(left), Self::Finite(right)) => left.order(right),
            (Self::MinusInfinity, Self::MinusInfinity) | (Self::Infinity, Self::Infinity) => Ordering::Equal,
            (Self::MinusInfinity, _) | (_, Self::Infinity) => Ordering::Less,
            _ => Ordering::Greater,
        }
    }
}

#[derive(Clone)]
pub struct Interval {
    pub ends: [Bound; 2],
    pub closed: [bool; 2],
}

impl Interval {
    pub const ALL: Self = Self { ends: [Bound::MinusInfinity, Bound::Infinity], closed: [false; 2] };

    pub fn point(at: Bound) -> Self {
        Self { ends: [at.clone(), at], closed: [true; 2] }
    }

    pub fn equals(&self, other: &Self) -> bool {
        self.closed == other.closed && (0..2).all(|end| self.ends[end].order(&other.ends[end]).is_eq())
    }

    /// The pieces that are left when a point is taken out.
    pub fn without(self, point: &Bound) -> Vec<Self> {
        if point.order(&self.ends[0]).is_lt() || point.order(&self.ends[1]).is_gt() {
            return vec![self];
        }
        let Self { ends: [low, high], closed } = self;
        let below = Self { ends: [low, point.clone()], closed: [closed[0], false] };
        let above = Self { ends: [point.clone(), high], closed: [false, closed[1]] };
        [below, above].into_iter().filter(|piece| piece.ends[0].order(&piece.ends[1]).is_lt()).collect()
    }
}
