//! Picks the rule for a reduction and a type, and turns its states into results.

use serde::{Deserialize, Serialize};
use tidemill_runtime::{Error, Result};

use super::engine::{Engine, engine, load};
use super::rules::{Counted, Exact, Extreme, Moments, NOWHERE, Place, Sum, centred, exact};
use super::{Reduction, Statistic};
use crate::DType;
use crate::expr::kernels;

/// A reduction of one type of elements.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(super) struct Method {
    pub reduction: Reduction,
    pub input: DType,
    /// How many elements are folded into each result, unless that differs among them.
    pub folded: Option<usize>,
}

impl Method {
    fn skips(&self) -> bool {
        self.reduction.skip_nan && self.input.is_float()
    }

    /// The type that the rule runs on.
    pub fn wide(&self) -> DType {
        match (self.reduction.statistic, self.input.kind()) {
            (_, 'f') => self.input,
            (Statistic::Mean | Statistic::Var { .. } | Statistic::Std { .. }, _) => DType::F64,
            (_, 'u') => DType::U64,
            _ => DType::I64,
        }
    }

    pub fn output(&self) -> DType {
        match self.reduction.statistic {
            Statistic::Min | Statistic::Max => self.input,
            Statistic::ArgMin | Statistic::ArgMax | Statistic::Count => DType::I64,
            _ => self.wide(),
        }
    }

    pub fn has_positions(&self) -> bool {
        matches!(self.reduction.statistic, Statistic::ArgMin | Statistic::ArgMax)
    }

    pub fn engine(&self) -> Box<dyn Engine> {
        use Statistic as S;
        macro_rules! floats {
            ($T:ty) => {
                match (self.reduction.statistic, self.skips()) {
                    (S::Sum | S::Mean, false) if self.folded.is_some() => engine::<Sum, $T, 1>(),
                    (S::Sum | S::Mean, false) => engine::<Counted<false, false>, $T, 2>(),
                    (S::Sum | S::Mean, true) | (S::Count, _) => {
                        engine::<Counted<false, true>, $T, 2>()
                    }
                    (S::Prod, false) => engine::<Counted<true, false>, $T, 2>(),
                    (S::Prod, true) => engine::<Counted<true, true>, $T, 2>(),
                    (S::Var { .. } | S::Std { .. }, false) => engine::<Moments<false>, $T, 4>(),
                    (S::Var { .. } | S::Std { .. }, true) => engine::<Moments<true>, $T, 4>(),
                    (_, false) => extremes!($T, false),
                    (_, true) => extremes!($T, true),
                }
            };
        }
        macro_rules! integers {
            ($T:ty) => {
                match self.reduction.statistic {
                    S::Sum => engine::<Exact<false>, $T, 2>(),
                    S::Prod => engine::<Exact<true>, $T, 2>(),
                    _ => extremes!($T, false),
                }
            };
        }
        macro_rules! extremes {
            ($T:ty, $skip:literal) => {
                match self.reduction.statistic {
                    S::Min => engine::<Extreme<false, $skip>, $T, 1>(),
                    S::Max => engine::<Extreme<true, $skip>, $T, 1>(),
                    S::ArgMin => engine::<Place<false, $skip>, $T, 2>(),
                    S::ArgMax => engine::<Place<true, $skip>, $T, 2>(),
                    other => unreachable!("{other:?} is made of other reductions"),
                }
            };
        }
        match self.wide() {
            DType::F32 => floats!(f32),
            DType::F64 => floats!(f64),
            DType::U64 => integers!(u64),
            _ => integers!(i64),
        }
    }

    /// Writes the result of each state to `out`. The states are used up.
    pub fn finish(&self, states: &mut [f64], out: &mut [u8]) -> Result<()> {
        let len = out.len() / self.output().size();
        let Reduction { statistic, min_count, .. } = self.reduction;
        let (floats, two_words) = (self.wide().is_float(), states.len() == 2 * len);
        for at in 0..len {
            let count = if two_words { states[len + at] } else { self.folded.unwrap_or(0) as f64 };
            states[at] = match statistic {
                Statistic::Sum | Statistic::Prod if !floats => {
                    self.integer(exact(load(states, at)))?
                }
                Statistic::Sum | Statistic::Prod if count < min_count as f64 => f64::NAN,
                Statistic::Mean => states[at] / count,
                Statistic::Count => count,
                Statistic::Var { ddof } => variance(load(states, at), ddof),
                Statistic::Std { ddof } => variance(load(states, at), ddof).sqrt(),
                Statistic::ArgMin | Statistic::ArgMax if count.to_bits() == NOWHERE => {
                    return Err(Error::invalid(format_args!(
                        "`{}` found only NaN",
                        self.reduction
                    )));
                }
                Statistic::ArgMin | Statistic::ArgMax => count,
                _ => states[at],
            };
        }
        let words = match self.wide() {
            _ if self.has_positions() => DType::I64,
            DType::F32 => DType::F64,
            wide => wide,
        };
        kernels::cast(words, self.output())(&[bytemuck::cast_slice(&states[..len])], out);
        Ok(())
    }

    fn integer(&self, value: i128) -> Result<f64> {
        let bits = match self.wide() {
            DType::U64 => u64::try_from(value).ok(),
            _ => i64::try_from(value).ok().map(|value| value as u64),
        };
        bits.map(f64::from_bits).ok_or_else(|| {
            let (name, dtype) = (self.reduction, self.wide());
            Error::invalid(format_args!(
                "the `{name}` is too large for {dtype}; convert to f64 first"
            ))
        })
    }
}

#[inline(always)]
pub(super) fn variance(state: [f64; 4], ddof: usize) -> f64 {
    let (freedom, (_, spread)) = (state[0] - ddof as f64, centred(state));
    // Rounding may leave the spread just below zero. A NaN stays.
    if freedom <= 0.0 {
        f64::NAN
    } else if spread < 0.0 {
        0.0
    } else {
        spread / freedom
    }
}
