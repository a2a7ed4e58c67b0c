//! Pictures of computed results.

mod map;

use std::path::Path;
use std::sync::Once;

use plotters::prelude::*;
use tidemill_dataset::{Attr, Field};
use tidemill_runtime::{Error, ErrorKind, OutputFile, Result};

/// The font is built in, so that a picture is the same on a machine that has none.
const FONT: &str = "Tidemill DejaVu Sans";

/// A result that can be drawn.
pub trait Plot {
    /// Draws it to a `.png` file, replacing any that is there.
    ///
    /// A field of two dimensions is drawn as a map with a colour bar, north at the top, and missing
    /// values in grey. Dimensions of length one do not count.
    ///
    /// # Errors
    /// If it has another number of dimensions, or the file cannot be written.
    fn plot(&self, path: impl AsRef<Path>) -> Result<()>;
}

impl Plot for Field {
    fn plot(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        if !path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("png")) {
            return Err(Error::invalid(format_args!(
                "cannot draw to {}: it must end in .png",
                path.display()
            )));
        }
        static FONT_LOADED: Once = Once::new();
        FONT_LOADED.call_once(|| {
            let loaded =
                plotters::style::register_font(FONT, FontStyle::Normal, dejavu::sans::regular());
            assert!(loaded.is_ok(), "the built-in font is valid");
        });

        let map = map::Map::of(self)?;
        let (width, height) = map.size();
        let mut pixels = vec![0; width as usize * height as usize * 3];
        map.draw(&BitMapBackend::with_buffer(&mut pixels, (width, height)).into_drawing_area())
            .map_err(|error| {
                Error::invalid(format_args!("cannot draw `{}`: {error}", self.name))
            })?;

        let mut file = Vec::new();
        let mut encoder = png::Encoder::new(&mut file, width, height);
        encoder.set_color(png::ColorType::Rgb);
        let encoded =
            encoder.write_header().and_then(|mut writer| writer.write_image_data(&pixels));
        encoded.map_err(|error| Error::wrap(ErrorKind::Io, error))?;
        OutputFile::write(path, true, &file)
    }
}

/// What a field is called in words.
fn title(field: &Field) -> &str {
    let text = |key| field.attrs.get(key).and_then(Attr::text);
    text("long_name").or_else(|| text("standard_name")).unwrap_or(&field.name)
}

/// A name with the field's units, as `t2m [K]`.
fn with_units(name: &str, field: &Field) -> String {
    field.attrs.get("units").map_or_else(|| name.into(), |units| format!("{name} [{units}]"))
}

/// A tick's label, without the noise of binary fractions.
fn tick(value: &f64) -> String {
    let rounded: f64 = format!("{value:.9e}").parse().unwrap_or(*value);
    if rounded == 0.0 || (1e-3..1e7).contains(&rounded.abs()) {
        format!("{}", rounded + 0.0)
    } else {
        format!("{rounded:e}")
    }
}
