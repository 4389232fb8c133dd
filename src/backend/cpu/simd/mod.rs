//! Vectors of 16 lanes, on each instruction set.
//!
//! A kernel is a function that is generic over [`Simd`], called through [`dispatch!`]. It and all that it calls must be
//! `#[inline(always)]`: only code that is inlined into the dispatcher is compiled for the instruction set.

mod lanes;
mod portable;
#[cfg(target_arch = "x86_64")]
mod x86;

pub(super) use lanes::unroll;
pub use lanes::{Float, LANES, Simd};
pub use portable::Portable;

/// A set of kernels that this CPU can run.
#[derive(Clone, Copy)]
pub enum Variant {
    #[cfg(target_arch = "x86_64")]
    Avx512(x86::Avx512),
    #[cfg(target_arch = "x86_64")]
    Avx2(x86::Avx2),
    Portable,
}

impl Variant {
    /// Fastest first.
    pub fn available() -> Vec<Self> {
        let candidates = [
            #[cfg(target_arch = "x86_64")]
            x86::Avx512::detect().map(Self::Avx512),
            #[cfg(target_arch = "x86_64")]
            x86::Avx2::detect().map(Self::Avx2),
            Some(Self::Portable),
        ];
        candidates.into_iter().flatten().collect()
    }

    pub fn name(self) -> &'static str {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(_) => "avx512",
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(_) => "avx2",
            Self::Portable => "portable",
        }
    }
}

/// Evaluates an expression with `$simd` bound to the variant's [`Simd`].
macro_rules! dispatch {
    ($variant:expr, |$simd:ident| $body:expr) => {{
        use $crate::backend::cpu::simd::{Portable, Simd, Variant};
        match $variant {
            #[cfg(target_arch = "x86_64")]
            Variant::Avx512(simd) => simd.enter(
                #[inline(always)]
                |$simd| $body,
            ),
            #[cfg(target_arch = "x86_64")]
            Variant::Avx2(simd) => simd.enter(
                #[inline(always)]
                |$simd| $body,
            ),
            Variant::Portable => Portable.enter(
                #[inline(always)]
                |$simd| $body,
            ),
        }
    }};
}
pub(super) use dispatch;
