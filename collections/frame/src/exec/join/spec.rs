//! What a join computes, whichever side is built.

use arrow::datatypes::SchemaRef;
use datafusion_common::{DFSchema, JoinType};
use datafusion_expr::Expr;
use serde::{Deserialize, Serialize};

use crate::exec::batch;
use crate::exec::eval::{Eval, narrowed};
use crate::fault::Res;
use crate::plan::column_of;

/// Which rows of one side come out by themselves.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Alone {
    None,
    Unmatched,
    Matched,
    /// All, with whether each has a match.
    Marked,
}

/// A column of the left (0) or the right (1) side.
pub type Place = (usize, usize);

/// A condition on pairs of rows, beside their keys.
#[derive(Clone, Serialize, Deserialize)]
pub struct Residual {
    pub columns: Vec<Place>,
    #[serde(with = "crate::travel::types")]
    pub schema: SchemaRef,
    pub eval: Eval,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Spec {
    pub keys: [Vec<Eval>; 2],
    /// The column that each key is, if it is no more than that.
    pub key_columns: [Option<Vec<usize>>; 2],
    pub residual: Option<Residual>,
    pub nulls_match: bool,
    /// Whether pairs of rows that match come out.
    pub pairs: bool,
    pub alone: [Alone; 2],
    /// `None` is the mark.
    pub output: Vec<Option<Place>>,
    #[serde(with = "crate::travel::types")]
    pub schema: SchemaRef,
    #[serde(with = "crate::travel::types::both")]
    pub sides: [SchemaRef; 2],
}

impl Spec {
    pub fn new(
        kind: JoinType,
        sides: [&DFSchema; 2],
        on: &[(Expr, Expr)],
        filter: Option<&Expr>,
    ) -> Res<Self> {
        use Alone::{Marked, Matched, None as Not, Unmatched};
        let (pairs, alone) = match kind {
            JoinType::Inner => (true, [Not, Not]),
            JoinType::Left => (true, [Unmatched, Not]),
            JoinType::Right => (true, [Not, Unmatched]),
            JoinType::Full => (true, [Unmatched, Unmatched]),
            JoinType::LeftSemi => (false, [Matched, Not]),
            JoinType::RightSemi => (false, [Not, Matched]),
            JoinType::LeftAnti => (false, [Unmatched, Not]),
            JoinType::RightAnti => (false, [Not, Unmatched]),
            JoinType::LeftMark => (false, [Marked, Not]),
            JoinType::RightMark => (false, [Not, Marked]),
        };
        let exprs = |side: usize| on.iter().map(move |(left, right)| [left, right][side]);
        let residual = |filter: &Expr| {
            let (columns, own) = narrowed([filter], &sides[0].join(sides[1])?)?;
            let width = sides[0].fields().len();
            let columns =
                columns.into_iter().map(|at| if at < width { (0, at) } else { (1, at - width) });
            let (schema, eval) = (batch::loose(own.as_arrow()), Eval::new(filter, &own)?);
            Res::Ok(Residual { columns: columns.collect(), schema, eval })
        };
        let shown = (0..2).filter(|&side| pairs || alone[side] != Not);
        let output =
            shown.flat_map(|side| (0..sides[side].fields().len()).map(move |at| Some((side, at))));
        let spec = Self {
            keys: [Eval::all(exprs(0), sides[0])?, Eval::all(exprs(1), sides[1])?],
            key_columns: [0, 1]
                .map(|side| exprs(side).map(|key| column_of(key, sides[side])).collect()),
            residual: filter.map(residual).transpose()?,
            nulls_match: false,
            pairs,
            alone,
            output: Vec::new(),
            schema: batch::unnamed([]),
            sides: sides.map(|side| batch::loose(side.as_arrow())),
        };
        Ok(spec.showing(output.chain(alone.contains(&Marked).then_some(None)).collect()))
    }

    pub fn showing(self, output: Vec<Option<Place>>) -> Self {
        let of = |place: &Option<Place>| match *place {
            Some((side, at)) => self.sides[side].field(at).data_type().clone(),
            None => arrow::datatypes::DataType::Boolean,
        };
        Self { schema: batch::unnamed(output.iter().map(of)), output, ..self }
    }

    pub fn key_types(&self, side: usize) -> Vec<arrow::datatypes::DataType> {
        self.keys[side].iter().map(|key| key.data_type().clone()).collect()
    }

    /// Whether the rows of a side that have no match make no difference.
    pub fn drops_unmatched(&self, side: usize) -> bool {
        matches!(self.alone[side], Alone::None | Alone::Matched)
    }

    /// The columns of a side that are read once its index is built.
    pub fn carried(&self, side: usize) -> Vec<usize> {
        let tested = self.residual.iter().flat_map(|residual| &residual.columns);
        let places = self.output.iter().flatten().chain(tested).filter(|place| place.0 == side);
        let mut columns: Vec<usize> = places.map(|place| place.1).collect();
        columns.sort_unstable();
        columns.dedup();
        columns
    }
}
