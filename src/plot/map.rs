//! A field of two dimensions, as coloured cells.

use plotters::coord::Shift;
use plotters::prelude::*;
use tidemill_array::ndarray::Array2;
use tidemill_dataset::{AxisKind, Field};
use tidemill_runtime::{Error, Result};

use super::axis::{Axis, Scale};
use super::{FONT, Picture, Raster, long_dims, title, with_units};

const MISSING: [u8; 3] = [210; 3];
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

impl<'a> Map<'a> {
    pub fn of(field: &'a Field) -> Result<Self> {
        let sizes = long_dims(field);
        let [mut y @ (_, 2..), mut x @ (_, 2..)] = sizes[..] else {
            return Err(Error::invalid(format_args!(
                "a plot needs one or two dimensions that are longer than one, but `{}` has {sizes:?}",
                field.name
            )));
        };
        let mut values = field
            .values
            .cast::<f64>()
            .into_shape_with_order((y.1, x.1))
            .expect("the others are 1 long");
        if field.is_axis(y.0, AxisKind::Longitude)
            || field.is_axis(x.0, AxisKind::Latitude)
            || field.is_axis(y.0, AxisKind::Time)
        {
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
}

fn raster<B: DrawingBackend>(
    area: DrawingArea<B, Shift>,
    colour: impl Fn(usize, usize) -> [u8; 3],
) -> Raster {
    let (width, height) = area.dim_in_pixel();
    let rgb = (0..(width * height) as usize)
        .flat_map(|at| colour(at % width as usize, height as usize - 1 - at / width as usize))
        .collect();
    Raster { corner: area.get_base_pixel(), size: (width, height), rgb }
}

impl Picture for Map<'_> {
    fn size(&self) -> (u32, u32) {
        let extent = |axis: &Axis| axis.scale().range.end - axis.scale().range.start;
        let aspect = if self.geographic { extent(&self.y) / extent(&self.x) } else { 0.65 };
        (1000, 130 + (750.0 * aspect.clamp(0.3, 1.2)) as u32)
    }

    fn title(&self) -> &str {
        title(self.field)
    }

    fn draw<B: DrawingBackend>(&self, area: &DrawingArea<B, Shift>) -> DrawResult<Vec<Raster>, B> {
        let mut scale = Scale::around(self.values.iter().copied(), 0.0);
        // Values well on both sides of zero get a scale that shows their signs.
        let reach = scale.range.end.max(-scale.range.start);
        let is_signed = scale.range.end.min(-scale.range.start) > reach / 8.0;
        if is_signed {
            scale = Scale::new(-reach..reach);
        }
        let colour = |share: f64| match share.clamp(0.0, 1.0) {
            share if share.is_nan() => MISSING,
            share if is_signed => colorous::RED_BLUE.eval_continuous(1.0 - share).into_array(),
            share => colorous::VIRIDIS.eval_continuous(share).into_array(),
        };
        let (left, right) = area.split_horizontally(area.dim_in_pixel().0 - BAR_WIDTH);
        let mut chart = ChartBuilder::on(&left)
            .margin(14)
            .x_label_area_size(52)
            .y_label_area_size(self.y.width())
            .build_cartesian_2d(self.x.scale(), self.y.scale())?;
        chart
            .configure_mesh()
            .disable_mesh()
            .label_style((FONT, 16))
            .x_desc(&self.x.label)
            .y_desc(&self.y.label)
            .draw()?;
        let (cells, range) = (chart.plotting_area().strip_coord_spec(), scale.range.clone());
        let (columns, rows) =
            (self.x.cells(cells.dim_in_pixel().0), self.y.cells(cells.dim_in_pixel().1));
        let cells = raster(cells, |x, y| {
            colour((self.values[(rows[y], columns[x])] - range.start) / (range.end - range.start))
        });

        let mut bar = ChartBuilder::on(&right)
            .margin(14)
            .margin_bottom(66)
            .right_y_label_area_size(98)
            .build_cartesian_2d(Scale::new(0.0..1.0), scale)?;
        bar.configure_mesh()
            .disable_mesh()
            .label_style((FONT, 16))
            .y_desc(with_units(&self.field.name, self.field))
            .draw()?;
        let bar = bar.plotting_area().strip_coord_spec();
        let height = f64::from(bar.dim_in_pixel().1);
        Ok(vec![cells, raster(bar, |_, y| colour((y as f64 + 0.5) / height))])
    }
}
