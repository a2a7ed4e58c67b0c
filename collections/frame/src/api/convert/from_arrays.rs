//! Frames from arrays and datasets: a row for each element, in row-major order.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{
    ArrayRef, AsArray, BooleanArray, Float64Array, Int64Array, StringViewArray,
    TimestampMicrosecondArray, UInt32Array,
};
use arrow::datatypes::{ArrowPrimitiveType, DataType, Float32Type, Float64Type, SchemaRef};
use serde::{Deserialize, Serialize};
use tidemill_array::{Array, Cuts, DType, Grid};
use tidemill_dataset::{Calendar, DataArray, Dataset, DateTime, Labels};
use tidemill_runtime::{Plan, Port, Portable, Result};

use crate::DataFrame;
use crate::exec::store::share;
use crate::exec::{Cx, Out, Sizes, Source, batch};
use crate::fault::{Res, outward, refuse};
use crate::io::{Request, Scan};
use crate::plan::Guess;

/// A partition of a few columns stays in the cache between the task that reads it and the one that uses it.
const PARTITION_ROWS_MAX: usize = 512 << 10;

#[derive(Serialize, Deserialize)]
enum Column {
    /// Of the table's whole shape.
    /// Tasks need only its type.
    Lazy(DType, #[serde(skip)] Option<Array>),
    /// Values in memory, and how far each axis steps through them.
    Known(#[serde(with = "crate::travel")] ArrayRef, Vec<usize>),
}

impl Column {
    fn lazy(array: Array) -> Self {
        Self::Lazy(array.dtype(), Some(array))
    }
}

#[derive(Serialize, Deserialize)]
struct Gridded {
    schema: SchemaRef,
    columns: Vec<Column>,
    shape: Vec<usize>,
    grid: Grid,
    /// The rows of each chunk of the grid.
    rows: Vec<Range<usize>>,
}

/// Chunks that are each a run of rows, and follow `first` along the first axis.
fn slabs(shape: &[usize], first: Option<Cuts>) -> Grid {
    let inner = |axis: usize| shape[axis + 1..].iter().product::<usize>().max(1);
    let cut = (0..shape.len()).find(|&axis| inner(axis) <= PARTITION_ROWS_MAX).unwrap_or(0);
    let cuts =
        |(axis, &len): (usize, &usize)| {
            let step = if axis < cut {
                1
            } else if axis == cut {
                PARTITION_ROWS_MAX / inner(axis)
            } else {
                len.max(1)
            };
            let parts = first.clone().filter(|_| axis == 0).unwrap_or(Cuts::whole(len));
            Cuts::from_lens(parts.lens().flat_map(|len| {
                (0..len.max(1)).step_by(step).map(move |start| step.min(len - start))
            }))
        };
    Grid(shape.iter().enumerate().map(cuts).collect())
}

impl Gridded {
    fn new(shape: Vec<usize>, columns: Vec<(String, Column)>) -> Res<Self> {
        let of = |column: &Column| match column {
            Column::Lazy(DType::Bool, _) => Ok(DataType::Boolean),
            Column::Lazy(dtype, _) => super::storage_type(*dtype),
            Column::Known(values, _) => Ok(values.data_type().clone()),
        };
        let fields = columns
            .iter()
            .map(|(name, column)| Ok((name.clone(), of(column)?)))
            .collect::<Res<Vec<_>>>()?;
        let first = columns.iter().find_map(|(_, column)| {
            if let Column::Lazy(_, Some(array)) = column {
                array.chunks().0.into_iter().next()
            } else {
                None
            }
        });
        let (grid, mut end) = (slabs(&shape, first), 0);
        let rows = (0..grid.count()).map(|chunk| {
            let start = end;
            end += tidemill_array::region::volume(&grid.region(chunk));
            start..end
        });
        let (rows, schema) = (rows.collect(), crate::io::plain_schema(&batch::schema_of(fields))?);
        Ok(Self {
            schema,
            columns: columns.into_iter().map(|(_, column)| column).collect(),
            shape,
            grid,
            rows,
        })
    }

    /// Some rows of a column in memory. Its values repeat in runs, as long as the axes after its last.
    fn spread(&self, values: &ArrayRef, strides: &[usize], rows: Range<usize>) -> Res<ArrayRef> {
        let axes = strides.iter().rposition(|&stride| stride > 0).map_or(0, |last| last + 1);
        let (run, mut at) = (self.shape[axes..].iter().product::<usize>(), rows.start);
        let runs = std::iter::from_fn(|| {
            let steps = self.shape[..axes].iter().zip(strides).rev();
            let place = steps
                .fold((0, at / run), |(place, rest), (len, stride)| {
                    (place + rest % len * stride, rest / len)
                })
                .0;
            let len = (run - at % run).min(rows.end - at);
            at += len;
            (len > 0).then_some((place, len))
        });
        if let Some((8, bytes)) = batch::plain(values) {
            let (words, mut all) =
                (bytemuck::cast_slice::<_, u64>(bytes), Vec::with_capacity(rows.len()));
            runs.for_each(|(place, len)| all.resize(all.len() + len, words[place]));
            return batch::fixed(values.data_type(), rows.len(), all.into(), None);
        }
        batch::take(
            values,
            &UInt32Array::from_iter_values(
                runs.flat_map(|(place, len)| std::iter::repeat_n(place as u32, len)),
            ),
        )
    }
}

/// With a null for each NaN, which is how arrays say that a value is missing.
fn without_nans<T: ArrowPrimitiveType>(array: ArrayRef) -> Res<ArrayRef> {
    #[allow(clippy::eq_op, reason = "only NaN differs from itself")]
    let (floats, is_nan) = (array.as_primitive::<T>(), |x: T::Native| x != x);
    if !tidemill_array::simd::run(
        #[inline(always)]
        || floats.values().iter().fold(false, |any, &x| any | is_nan(x)),
    ) {
        return Ok(array);
    }
    Ok(arrow::compute::nullif(&array, &BooleanArray::from_unary(floats, is_nan))?)
}

impl Scan for Gridded {
    fn name(&self) -> &'static str {
        "arrays"
    }

    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn partitions(&self) -> usize {
        self.rows.len()
    }

    fn weight(&self, partition: usize) -> u64 {
        (8 * self.columns.len() * self.rows[partition].len()) as u64
    }

    fn guess(&self) -> Guess {
        let mut guess = Guess::of(&self.schema, self.shape.iter().product::<usize>() as f64);
        for (guess, column) in guess.columns.iter_mut().zip(&self.columns) {
            if let Column::Known(values, _) = column {
                guess.distinct = values.len() as f64;
            }
        }
        guess
    }

    fn source(self: Arc<Self>, request: &Request<'_>) -> Res<Portable<dyn Source>> {
        Ok(Portable::new(Read(
            Arc::new(self.schema.project(request.columns)?),
            request.columns.into(),
            self,
        )))
    }
}

#[derive(Serialize, Deserialize)]
struct Read(SchemaRef, Vec<usize>, Arc<Gridded>);

impl Source for Read {
    fn name(&self) -> String {
        "rows of arrays".into()
    }

    fn partitions(&self) -> usize {
        self.2.rows.len()
    }

    fn weight(&self, partition: usize) -> u64 {
        self.2.weight(partition)
    }

    fn memory(&self, _: Sizes) -> usize {
        0
    }

    fn feeds(&self, plan: &mut Plan) -> Res<Vec<Port>> {
        let lazy = |&at: &usize| {
            if let Column::Lazy(_, array) = &self.2.columns[at] { array.clone() } else { None }
        };
        let arrays = Vec::from_iter(self.1.iter().filter_map(lazy));
        let is_needed = !arrays.is_empty() && !self.2.shape.contains(&0);
        Ok(Vec::from_iter(
            is_needed.then(|| Array::lower_raw(plan, &arrays, &self.2.grid)).transpose()?,
        ))
    }

    fn read(&self, cx: Cx<'_>, partition: usize, out: Out<'_>) -> Res {
        let (Self(schema, columns, table), rows) = (self, self.2.rows[partition].clone());
        let (mut fed, mut whole) = (0.., Vec::new());
        for &at in columns.iter().filter(|_| !rows.is_empty()) {
            whole.push(match &table.columns[at] {
                Column::Lazy(dtype, _) => {
                    let bytes =
                        share(cx.task.pin(&cx.fed(0)[fed.next().expect("there is no last")])?);
                    Some(batch::fixed(&super::storage_type(*dtype)?, rows.len(), bytes, None)?)
                }
                Column::Known(..) => None,
            });
        }
        let step = cx.sizes.rows(8 * columns.len());
        rows.clone().step_by(step).try_for_each(|start| {
            let len = step.min(rows.end - start);
            let column = |(&at, whole): (&usize, &Option<ArrayRef>)| match (
                &table.columns[at],
                whole.as_ref().map(|whole| whole.slice(start - rows.start, len)),
            ) {
                (Column::Known(values, strides), _) => {
                    table.spread(values, strides, start..start + len)
                }
                (_, Some(own)) if *own.data_type() == DataType::Float32 => {
                    without_nans::<Float32Type>(own)
                }
                (_, Some(own)) if *own.data_type() == DataType::Float64 => {
                    without_nans::<Float64Type>(own)
                }
                (_, own) => Ok(own.expect("it was fed")),
            };
            out(batch::make(
                schema,
                columns.iter().zip(&whole).map(column).collect::<Res<_>>()?,
                len,
            )?)
        })
    }
}

fn labels_array(labels: Labels) -> Res<ArrayRef> {
    let is_gregorian = |calendar: Calendar, ticks: &[i64]| {
        calendar == Calendar::ProlepticGregorian
            || calendar == Calendar::Standard
                && ticks
                    .iter()
                    .min()
                    .is_none_or(|&first| calendar.time(first) >= DateTime::date(1582, 10, 15))
    };
    Ok(match labels {
        Labels::Integers(values) => Arc::new(Int64Array::from(values)),
        Labels::Floats(values, _) => {
            without_nans::<Float64Type>(Arc::new(Float64Array::from(values)))?
        }
        Labels::Times(calendar, ticks) if is_gregorian(calendar, &ticks) => {
            Arc::new(TimestampMicrosecondArray::from(ticks))
        }
        other => {
            Arc::new(StringViewArray::from_iter_values((0..other.len()).map(|at| other.text(at))))
        }
    })
}

fn column_of(
    variable: &DataArray,
    is_coordinate: bool,
    dims: &[&str],
    shape: &[usize],
) -> Res<Column> {
    let own = |dim: &&str| variable.dims().iter().position(|own| own == dim);
    if variable.holds_labels() || (is_coordinate && variable.dims().len() <= 1) {
        let stride = |dim| own(dim).map_or(0, |axis| variable.shape()[axis + 1..].iter().product());
        return Ok(Column::Known(
            labels_array(variable.labels()?)?,
            dims.iter().map(stride).collect(),
        ));
    }
    let mut array = variable
        .data()
        .transpose(Vec::from_iter(dims.iter().filter_map(own).map(|axis| axis as isize)))?;
    for (axis, _) in dims.iter().enumerate().filter(|(_, dim)| own(dim).is_none()) {
        array = array.expand_dims(axis as isize)?;
    }
    Ok(Column::lazy(array.broadcast_to(shape)?))
}

impl DataFrame {
    /// A row for each combination of the dimensions of a dataset's variables, with a column for each
    /// dimension, coordinate and variable. Chunks along the first dimension become partitions, cut further if
    /// they are large, and a job reads only the variables that it uses.
    ///
    /// NaN becomes null. Times of a calendar that is not the Gregorian become text.
    ///
    /// # Errors
    /// If a coordinate cannot be read, or a variable is complex.
    pub fn from_dataset(dataset: &Dataset) -> Result<Self> {
        outward(|| {
            let mut variables =
                dataset.data_vars().map(|name| dataset.var(name)).collect::<Result<Vec<_>>>()?;
            let named = variables.clone();
            variables.sort_by_key(|variable| std::cmp::Reverse(variable.dims().len()));
            let (mut dims, mut shape) = (Vec::<&str>::new(), Vec::new());
            for (dim, &len) in
                variables.iter().flat_map(|variable| variable.dims().iter().zip(variable.shape()))
            {
                if !dims.contains(&&**dim) {
                    dims.push(dim);
                    shape.push(len);
                }
            }
            if shape
                .iter()
                .try_fold(1usize, |rows, &len| rows.checked_mul(len))
                .is_none_or(|rows| rows > 1 << 42)
            {
                refuse!(
                    "the dimensions {dims:?} make too many rows together; drop the variables that are not wanted"
                );
            }
            let coords =
                dataset.coords().map(|name| dataset.var(name)).collect::<Result<Vec<_>>>()?;
            let mut columns = Vec::new();
            for (axis, &dim) in dims.iter().enumerate() {
                let positions = || {
                    Column::Known(
                        Arc::new(Int64Array::from_iter_values(0..shape[axis] as i64)),
                        (0..dims.len()).map(|other| usize::from(other == axis)).collect(),
                    )
                };
                let own = coords.iter().find(|coord| coord.name() == dim);
                columns.push((
                    dim.to_owned(),
                    own.map_or_else(|| Ok(positions()), |own| column_of(own, true, &dims, &shape))?,
                ));
            }
            let others = coords.iter().filter(|coord| {
                !dims.contains(&coord.name())
                    && coord.dims().iter().all(|dim| dims.contains(&&**dim))
            });
            for (variable, is_coordinate) in others
                .map(|coord| (coord, true))
                .chain(named.iter().map(|variable| (variable, false)))
            {
                columns.push((
                    variable.name().into(),
                    column_of(variable, is_coordinate, &dims, &shape)?,
                ));
            }
            Self::scan(Gridded::new(shape, columns)?)
        })
    }

    /// The columns of a matrix under these names, or an array of one axis under one. NaN becomes null.
    ///
    /// # Errors
    /// Unless there is a name for each column.
    pub fn from_array(array: &Array, names: impl IntoIterator<Item: Into<String>>) -> Result<Self> {
        outward(|| {
            let names: Vec<String> = names.into_iter().map(Into::into).collect();
            let columns = match *array.shape() {
                [_] if names.len() == 1 => vec![array.clone()],
                [_, width] if names.len() == width => (0..width)
                    .map(|at| array.slice(tidemill_array::s![.., at]))
                    .collect::<Result<_>>()?,
                _ => refuse!(
                    "an array of shape {:?} does not have {} columns",
                    array.shape(),
                    names.len()
                ),
            };
            Self::scan(Gridded::new(
                vec![array.shape()[0]],
                names.into_iter().zip(columns.into_iter().map(Column::lazy)).collect(),
            )?)
        })
    }
}
