//! A field along one dimension, as a line for each label of another.

use plotters::coord::Shift;
use plotters::prelude::*;
use tidemill_array::ndarray::Array2;
use tidemill_dataset::Field;
use tidemill_runtime::{Error, Result};

use super::axis::{Axis, Scale};
use super::{FONT, Picture, Raster, long_dims, title, with_units};

const LINES_MAX: usize = 20;
/// A longer line is drawn by the least and the greatest value of each of so many stretches.
const STRETCHES_MAX: usize = 2000;

pub(super) struct Lines<'a> {
    field: &'a Field,
    /// A row for each line.
    values: Array2<f64>,
    x: Axis,
    names: Option<Axis>,
}

impl<'a> Lines<'a> {
    pub fn of(field: &'a Field, along: &str) -> Result<Self> {
        let sizes = long_dims(field);
        let (len, other, by_rows) = match sizes[..] {
            [(dim, len @ 2..)] if dim == along => (len, None, true),
            [other @ (_, 2..=LINES_MAX), (dim, len @ 2..)] if dim == along => {
                (len, Some(other), true)
            }
            [(dim, len @ 2..), other @ (_, 2..=LINES_MAX)] if dim == along => {
                (len, Some(other), false)
            }
            _ => {
                return Err(Error::invalid(format_args!(
                    "lines need `{along}` and at most one other dimension, of up to {LINES_MAX}, but `{}` has {sizes:?}",
                    field.name
                )));
            }
        };
        let count = other.map_or(1, |(_, count)| count);
        let values = field
            .values
            .cast::<f64>()
            .into_shape_with_order(if by_rows { (count, len) } else { (len, count) })
            .expect("the others are 1 long");
        Ok(Self {
            field,
            values: if by_rows { values } else { values.reversed_axes() },
            x: Axis::new(field, along, len),
            names: other.map(|(dim, count)| Axis::new(field, dim, count)),
        })
    }

    /// The points of a line, with NaN where it breaks.
    fn points(&self, line: usize) -> Vec<(f64, f64)> {
        let ends = |stretch: &[(f64, usize)]| {
            let points = stretch
                .iter()
                .map(|&(x, at)| (x, self.values[(line, at)]))
                .filter(|(_, y)| y.is_finite());
            let mut ends = [
                points.clone().min_by(|a, b| a.1.total_cmp(&b.1)),
                points.max_by(|a, b| a.1.total_cmp(&b.1)),
            ]
            .map(|end| end.unwrap_or((0.0, f64::NAN)));
            ends.sort_by(|a, b| a.0.total_cmp(&b.0));
            ends
        };
        let mut points: Vec<_> = self
            .x
            .centres
            .chunks(self.x.centres.len().div_ceil(STRETCHES_MAX))
            .flat_map(ends)
            .collect();
        points.dedup();
        points
    }
}

impl Picture for Lines<'_> {
    fn title(&self) -> &str {
        title(self.field)
    }

    fn draw<B: DrawingBackend>(&self, area: &DrawingArea<B, Shift>) -> DrawResult<Vec<Raster>, B> {
        let (left, legend) = area.split_horizontally(
            area.dim_in_pixel().0 - if self.names.is_some() { 170 } else { 30 },
        );
        let mut chart = ChartBuilder::on(&left)
            .margin(14)
            .x_label_area_size(52)
            .y_label_area_size(90)
            .build_cartesian_2d(self.x.scale(), Scale::around(self.values.iter().copied(), 0.04))?;
        chart
            .configure_mesh()
            .bold_line_style(BLACK.mix(0.08))
            .label_style((FONT, 16))
            .x_desc(&self.x.label)
            .y_desc(with_units(&self.field.name, self.field))
            .draw()?;
        for line in 0..self.values.nrows() {
            let colorous::Color { r, g, b } =
                if line < 10 { colorous::CATEGORY10[line] } else { colorous::SET3[line - 8] };
            let (points, colour) = (self.points(line), RGBColor(r, g, b));
            let style = colour.stroke_width(if points.len() > 400 { 1 } else { 2 });
            for unbroken in points.split(|(_, y)| y.is_nan()) {
                match unbroken {
                    [] => {}
                    &[alone] => {
                        chart.plotting_area().draw(&Circle::new(alone, 2, colour.filled()))?
                    }
                    _ => chart.plotting_area().draw(&PathElement::new(unbroken, style))?,
                }
            }
            if let Some(names) = &self.names {
                let y = 44 + 22 * line as i32;
                legend.draw(&Rectangle::new([(0, y + 6), (20, y + 10)], colour.filled()))?;
                legend.draw(&Text::new(names.text(line), (28, y), (FONT, 16)))?;
            }
        }
        if let Some(names) = &self.names {
            legend.draw(&Text::new(&*names.label, (0, 16), (FONT, 16)))?;
        }
        Ok(Vec::new())
    }
}
