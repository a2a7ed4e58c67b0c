//! Pictures of computed results.

mod axis;
mod bars;
mod lines;
mod map;
#[cfg(feature = "frame")]
mod table;

use std::path::Path;
use std::sync::Once;

use base64::Engine;
use plotters::coord::Shift;
use plotters::prelude::*;
use tidemill_dataset::{Attr, Field};
use tidemill_runtime::{Error, ErrorKind, OutputFile, Result};

/// The font is built in, so that a picture is the same on a machine that has none.
const FONT: &str = "Tidemill DejaVu Sans";

/// A result that can be drawn, to a `.png` or a `.svg` file. Any file that is there is replaced. Dimensions of
/// length one do not count.
pub trait Plot {
    /// Draws one dimension as a line, a [histogram](tidemill_dataset::DataArray::histogram) as bars, and two
    /// dimensions as a map with a colour bar, north at the top, and missing values in grey.
    ///
    /// # Errors
    /// If it has another number of dimensions, or the file cannot be written.
    fn plot(&self, path: impl AsRef<Path>) -> Result<()>;

    /// What [`plot`](Self::plot) draws, in memory, for a [notebook](crate::Notebook) or a service.
    ///
    /// # Errors
    /// If it has another number of dimensions.
    fn figure(&self) -> Result<Figure>;

    /// Draws lines along a dimension, one for each label of the other.
    ///
    /// # Errors
    /// If there are more dimensions or more than 20 lines, or the file cannot be written.
    fn plot_lines(&self, along: &str, path: impl AsRef<Path>) -> Result<()>;

    /// Draws how the values are spread over so many even bins.
    ///
    /// # Errors
    /// Unless there are 1 to 10,000 bins and some finite values, or if the file cannot be written.
    fn plot_histogram(&self, bins: usize, path: impl AsRef<Path>) -> Result<()>;
}

/// A picture in memory.
#[derive(Clone)]
pub struct Figure(Vec<u8>);

impl Figure {
    /// The bytes of a PNG file.
    pub fn png(&self) -> &[u8] {
        &self.0
    }
}

impl std::fmt::Debug for Figure {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Figure({} bytes of PNG)", self.0.len())
    }
}

#[derive(Clone, Copy)]
enum Format {
    Png,
    Svg,
}

/// Pixels that go beneath the axes.
struct Raster {
    corner: (i32, i32),
    size: (u32, u32),
    rgb: Vec<u8>,
}

trait Picture {
    fn size(&self) -> (u32, u32) {
        (1000, 560)
    }

    fn title(&self) -> &str;

    fn draw<B: DrawingBackend>(&self, area: &DrawingArea<B, Shift>) -> DrawResult<Vec<Raster>, B>;
}

impl Plot for Field {
    fn plot(&self, path: impl AsRef<Path>) -> Result<()> {
        save(path.as_ref(), |format| render_field(self, format))
    }

    fn figure(&self) -> Result<Figure> {
        render_field(self, Format::Png).map(Figure)
    }

    fn plot_lines(&self, along: &str, path: impl AsRef<Path>) -> Result<()> {
        save(path.as_ref(), |format| render(&lines::Lines::of(self, along)?, format))
    }

    fn plot_histogram(&self, bins: usize, path: impl AsRef<Path>) -> Result<()> {
        save(path.as_ref(), |format| render(&bars::Bars::of_values(self, bins)?, format))
    }
}

fn render_field(field: &Field, format: Format) -> Result<Vec<u8>> {
    match (&long_dims(field)[..], bars::Bars::of_counts(field)) {
        (_, Some(bars)) => render(&bars, format),
        ([(along, _)], _) => render(&lines::Lines::of(field, along)?, format),
        _ => render(&map::Map::of(field)?, format),
    }
}

fn png((width, height): (u32, u32), rgb: &[u8]) -> Result<Vec<u8>> {
    let mut file = Vec::new();
    let mut encoder = png::Encoder::new(&mut file, width, height);
    encoder.set_color(png::ColorType::Rgb);
    encoder
        .write_header()
        .and_then(|mut writer| writer.write_image_data(rgb))
        .map_err(|error| Error::wrap(ErrorKind::Io, error))?;
    Ok(file)
}

fn draw<B: DrawingBackend>(picture: &impl Picture, backend: B) -> Result<Vec<Raster>> {
    let area = backend.into_drawing_area();
    let draw = || {
        area.fill(&WHITE)?;
        let rasters = picture
            .draw(&area.margin(12, 0, 0, 0).titled(&printable(picture.title()), (FONT, 24))?)?;
        area.present().map(|()| rasters)
    };
    draw()
        .map_err(|error| Error::invalid(format_args!("cannot draw `{}`: {error}", picture.title())))
}

fn save(path: &Path, render: impl FnOnce(Format) -> Result<Vec<u8>>) -> Result<()> {
    let format = match &*path.extension().unwrap_or_default().to_string_lossy().to_lowercase() {
        "png" => Format::Png,
        "svg" => Format::Svg,
        _ => {
            let path = path.display();
            return Err(Error::invalid(format_args!(
                "cannot draw to {path}: it must end in .png or .svg"
            )));
        }
    };
    OutputFile::write(path, true, &render(format)?)
}

fn render(picture: &impl Picture, format: Format) -> Result<Vec<u8>> {
    static FONT_LOADED: Once = Once::new();
    FONT_LOADED.call_once(|| {
        let loaded =
            plotters::style::register_font(FONT, FontStyle::Normal, dejavu::sans::regular());
        assert!(loaded.is_ok(), "the built-in font is valid");
    });
    let size = picture.size();
    Ok(match format {
        Format::Png => {
            let mut pixels = vec![0; 3 * size.0 as usize * size.1 as usize];
            for Raster { corner: (x, y), size: (width, _), rgb } in
                draw(picture, BitMapBackend::with_buffer(&mut pixels, size))?
            {
                let rows = pixels
                    .chunks_exact_mut(3 * size.0 as usize)
                    .skip(y as usize)
                    .zip(rgb.chunks_exact(3 * width as usize));
                rows.for_each(|(to, from)| {
                    to[3 * x as usize..][..from.len()].copy_from_slice(from)
                });
            }
            png(size, &pixels)?
        }
        Format::Svg => {
            let (mut svg, mut images) = (String::new(), String::new());
            for Raster { corner: (x, y), size: (width, height), rgb } in
                draw(picture, SVGBackend::with_string(&mut svg, size))?
            {
                let data = base64::prelude::BASE64_STANDARD.encode(png((width, height), &rgb)?);
                images += &format!(
                    r#"<image x="{x}" y="{y}" width="{width}" height="{height}" href="data:image/png;base64,{data}"/>"#
                );
            }
            svg.insert_str(svg.rfind("</svg>").unwrap_or(svg.len()), &images);
            svg.replace(
                &format!(r#"font-family="{FONT}""#),
                r#"font-family="DejaVu Sans, sans-serif""#,
            )
            .into()
        }
    })
}

/// The dimensions that are not of length one, with their lengths.
fn long_dims(field: &Field) -> Vec<(&str, usize)> {
    field
        .dims
        .iter()
        .map(String::as_str)
        .zip(field.values.shape().iter().copied())
        .filter(|(_, len)| *len != 1)
        .collect()
}

fn printable(text: &str) -> String {
    text.chars().take(100).map(|letter| if letter.is_control() { ' ' } else { letter }).collect()
}

/// What a field is called in words.
fn title(field: &Field) -> &str {
    let text = |key| field.attrs.get(key).and_then(Attr::text);
    text("long_name").or_else(|| text("standard_name")).unwrap_or(&field.name)
}

/// A name with the field's units, as `t2m [K]`.
fn with_units(name: &str, field: &Field) -> String {
    printable(
        &field
            .attrs
            .get("units")
            .filter(|_| !field.holds_labels())
            .map_or_else(|| name.into(), |units| format!("{name} [{units}]")),
    )
}
