//! Operations by name. Each is written for a [`Dataset`](crate::Dataset), where it passes over variables that
//! lack its dimension; a [`DataArray`](crate::DataArray) is a dataset of one variable.

mod along;
mod arithmetic;
mod combine;
mod group;
mod isel;
mod reduce;
mod sel;

pub use along::{Rolling, Trend};
pub use arithmetic::{Number, Operand};
pub use group::GroupBy;
pub use isel::Pick;
pub use reduce::DimNames;
pub use sel::{Season, Select};
