//! A histogram, as bars.

use plotters::coord::Shift;
use plotters::prelude::*;
use tidemill_dataset::{Attr, Field};
use tidemill_runtime::{Error, Result};

use super::axis::Scale;
use super::{FONT, Picture, Raster, title, with_units};

const BINS_MAX: usize = 10_000;

pub(super) struct Bars<'a> {
    /// What was counted.
    of: &'a Field,
    edges: Vec<f64>,
    counts: Vec<f64>,
}

impl<'a> Bars<'a> {
    /// The bars of a field that holds counts, if it does.
    pub fn of_counts(field: &'a Field) -> Option<Self> {
        let (Attr::Numbers(edges), [dim]) = (field.attrs.get("bin_edges")?, &field.dims[..]) else {
            return None;
        };
        let (edges, counts): (Vec<f64>, Vec<f64>) =
            (edges.cast().into_iter().collect(), field.values.cast().into_iter().collect());
        (edges.len() == counts.len() + 1).then_some(Self { of: field.coord(dim)?, edges, counts })
    }

    pub fn of_values(field: &'a Field, bins: usize) -> Result<Self> {
        let values: Vec<f64> =
            field.values.cast::<f64>().into_iter().filter(|x| x.is_finite()).collect();
        if values.is_empty() || !(1..=BINS_MAX).contains(&bins) {
            return Err(Error::invalid(format_args!(
                "a histogram needs 1 to {BINS_MAX} bins and some finite values, not {bins} and {}",
                values.len()
            )));
        }
        let (range, mut counts) =
            (Scale::around(values.iter().copied(), 0.0).range, vec![0.0; bins]);
        let width = (range.end - range.start) / bins as f64;
        values
            .iter()
            .for_each(|x| counts[(((x - range.start) / width) as usize).min(bins - 1)] += 1.0);
        Ok(Self {
            of: field,
            edges: (0..=bins).map(|n| range.start + width * n as f64).collect(),
            counts,
        })
    }
}

impl Picture for Bars<'_> {
    fn title(&self) -> &str {
        title(self.of)
    }

    fn draw<B: DrawingBackend>(&self, area: &DrawingArea<B, Shift>) -> DrawResult<Vec<Raster>, B> {
        let (x, y) = (
            Scale::around(self.edges.iter().copied(), 0.02),
            Scale::new(0.0..1.04 * self.counts.iter().copied().fold(1.0, f64::max)),
        );
        let inside = |edge: f64| edge.clamp(x.range.start, x.range.end);
        let mut chart = ChartBuilder::on(area)
            .margin(14)
            .margin_right(40)
            .x_label_area_size(52)
            .y_label_area_size(90)
            .build_cartesian_2d(x.clone(), y)?;
        chart
            .configure_mesh()
            .disable_x_mesh()
            .bold_line_style(BLACK.mix(0.08))
            .label_style((FONT, 16))
            .x_desc(with_units(&self.of.name, self.of))
            .y_desc("count")
            .draw()?;
        let bar = |(pair, &count): (&[f64], &f64)| {
            Rectangle::new(
                [(inside(pair[0]), 0.0), (inside(pair[1]), count)],
                RGBColor(31, 119, 180).filled(),
            )
        };
        chart.draw_series(
            self.edges.windows(2).zip(&self.counts).filter(|(_, count)| **count > 0.0).map(bar),
        )?;
        Ok(Vec::new())
    }
}
