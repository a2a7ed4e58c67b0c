//! Operations that put elements in order. NaN is greater than any number, as in NumPy.

mod bracket;
mod keys;
mod merge;
mod quantile;
mod radix;
mod sort;
mod top;
