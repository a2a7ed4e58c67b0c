//! A field of two dimensions, as coloured cells.

use std::ops::Range;

use plotters::coord::Shift;
use plotters::prelude::*;
use tidemill_array::ndarray::Array2;
use tidemill_dataset::{AxisKind, Field};
use tidemill_runtime::{Error, Result};

use super::{FONT, tick, title, with_units};

const MISSING: RGBColor = RGBColor(210, 210, 210);
const BAR_WIDTH: u32 = 150;

pub(super) struct Map<'a> {
    field: &'a Field,
    /// Rows along `y`, and columns along `x`.
    values: Array2<f64>,
    x: Axis,
    y: Axis,
    /// Whether both axes are in degrees, so that the picture keeps their proportions.
    geographic: bool,
}

struct Axis {
    label: String,
    /// Each cell's centre, with its position in the data, ascending.
    centres: Vec<(f64, usize)>,
}

impl Axis {
    fn new(field: &Field, dim: &str, len: usize) -> Self {
        let labels = field.coord(dim).filter(|coord| coord.values.shape() == [len]);
        let labels = labels.map(|coord| (coord, coord.values.cast::<f64>()));
        let (label, mut centres): (_, Vec<_>) =
            match labels.filter(|(_, values)| values.iter().all(|at| at.is_finite())) {
                Some((coord, values)) => {
                    (with_units(title(coord), coord), values.into_iter().zip(0..).collect())
                }
                None => (dim.into(), (0..len).map(|at| (at as f64, at)).collect()),
            };
        centres.sort_by(|a, b| a.0.total_cmp(&b.0));
        Self { label, centres }
    }

    fn range(&self) -> Range<f64> {
        let centre = |at: usize| self.centres[at].0;
        let last = self.centres.len() - 1;
        spread(1.5 * centre(0) - 0.5 * centre(1)..1.5 * centre(last) - 0.5 * centre(last - 1))
    }

    /// For each of `pixels` along the axis, the position of the nearest cell.
    fn cells(&self, pixels: u32) -> Vec<usize> {
        let range = self.range();
        let nearest = |pixel| {
            let at = range.start
                + (range.end - range.start) * (f64::from(pixel) + 0.5) / f64::from(pixels);
            let above = self
                .centres
                .partition_point(|(centre, _)| *centre < at)
                .clamp(1, self.centres.len() - 1);
            let (low, high) = (self.centres[above - 1], self.centres[above]);
            if at - low.0 < high.0 - at { low.1 } else { high.1 }
        };
        (0..pixels).map(nearest).collect()
    }
}

/// `range`, widened if it is too narrow to put ticks on.
fn spread(range: Range<f64>) -> Range<f64> {
    let (start, end) = (range.start.clamp(-1e300, 1e300), range.end.clamp(-1e300, 1e300));
    match end - start {
        width if width > 1e-9 * start.abs() && width > 1e-300 => start..end,
        width if width >= 0.0 => {
            let margin = if start.abs() > 1e-290 { start.abs() * 0.01 } else { 1.0 };
            start - margin..end + margin
        }
        _ => 0.0..1.0,
    }
}

impl<'a> Map<'a> {
    pub fn of(field: &'a Field) -> Result<Self> {
        let sizes: Vec<_> =
            field.dims.iter().zip(field.values.shape()).filter(|(_, len)| **len != 1).collect();
        let [(rows, &height @ 2..), (columns, &width @ 2..)] = sizes[..] else {
            return Err(Error::invalid(format_args!(
                "a map needs two dimensions that are longer than one, but `{}` has {sizes:?}",
                field.name
            )));
        };
        let mut values = field
            .values
            .cast::<f64>()
            .into_shape_with_order((height, width))
            .expect("the others are 1 long");
        let (mut y, mut x) = ((rows, height), (columns, width));
        if field.is_axis(rows, AxisKind::Longitude) || field.is_axis(columns, AxisKind::Latitude) {
            (x, y, values) = (y, x, values.reversed_axes());
        }
        let geographic =
            field.is_axis(x.0, AxisKind::Longitude) && field.is_axis(y.0, AxisKind::Latitude);
        Ok(Self {
            field,
            values,
            x: Axis::new(field, x.0, x.1),
            y: Axis::new(field, y.0, y.1),
            geographic,
        })
    }

    pub fn size(&self) -> (u32, u32) {
        let extent = |axis: &Axis| axis.range().end - axis.range().start;
        let aspect = if self.geographic { extent(&self.y) / extent(&self.x) } else { 0.65 };
        (1000, 130 + (750.0 * aspect.clamp(0.3, 1.2)) as u32)
    }

    pub fn draw<B: DrawingBackend>(&self, picture: &DrawingArea<B, Shift>) -> DrawResult<(), B> {
        let finite = || self.values.iter().copied().filter(|value| value.is_finite());
        let range = spread(
            finite().fold(f64::INFINITY, f64::min)..finite().fold(f64::NEG_INFINITY, f64::max),
        );
        picture.fill(&WHITE)?;
        let picture = picture.margin(12, 0, 0, 0).titled(title(self.field), (FONT, 24))?;
        let (left, right) = picture.split_horizontally(picture.dim_in_pixel().0 - BAR_WIDTH);

        let mut chart = ChartBuilder::on(&left)
            .margin(14)
            .x_label_area_size(52)
            .y_label_area_size(72)
            .build_cartesian_2d(self.x.range(), self.y.range())?;
        let area = chart.plotting_area().strip_coord_spec();
        let (columns, rows) =
            (self.x.cells(area.dim_in_pixel().0), self.y.cells(area.dim_in_pixel().1));
        for (y, &row) in (0..).zip(rows.iter().rev()) {
            for (x, &column) in (0..).zip(&columns) {
                let value = self.values[(row, column)];
                let colour = if value.is_nan() {
                    MISSING
                } else {
                    colour((value - range.start) / (range.end - range.start))
                };
                area.draw_pixel((x, y), &colour)?;
            }
        }
        let mut mesh = chart.configure_mesh();
        mesh.disable_mesh()
            .label_style((FONT, 16))
            .x_label_formatter(&tick)
            .y_label_formatter(&tick);
        mesh.x_desc(&self.x.label).y_desc(&self.y.label).draw()?;

        let mut bar = ChartBuilder::on(&right)
            .margin(14)
            .margin_bottom(66)
            .right_y_label_area_size(98)
            .build_cartesian_2d(0.0..1.0, range)?;
        let area = bar.plotting_area().strip_coord_spec();
        let (width, height) = area.dim_in_pixel();
        for y in 0..height as i32 {
            let style = colour(1.0 - (f64::from(y) + 0.5) / f64::from(height)).filled();
            area.draw(&Rectangle::new([(0, y), (width as i32, y + 1)], style))?;
        }
        let mut mesh = bar.configure_mesh();
        mesh.disable_mesh().label_style((FONT, 16)).y_label_formatter(&tick);
        mesh.y_desc(with_units(&self.field.name, self.field)).draw()?;
        picture.present()
    }
}

fn colour(fraction: f64) -> RGBColor {
    let colorous::Color { r, g, b } = colorous::VIRIDIS.eval_continuous(fraction.clamp(0.0, 1.0));
    RGBColor(r, g, b)
}
