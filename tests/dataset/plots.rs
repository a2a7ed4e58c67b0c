//! Lines and histograms, by the text and the shapes in their SVG.

use tidemill::dataset::Labels;
use tidemill::prelude::*;

use super::series;
use crate::support::*;

#[test]
fn lines_have_dates_units_and_a_legend_and_bars_their_bins() {
    let dir = tempfile::tempdir().unwrap();
    let (path, days) = (dir.path().join("x.svg"), Vec::from_iter(0..1500));
    let waves = Vec::from_iter(
        days.iter()
            .map(|&day| if day / 100 == 7 { f64::NAN } else { (f64::from(day) / 58.0).sin() }),
    );
    let places = DataArray::from_labels("place", Labels::Text(vec!["Oslo".into(), "Köln".into()]));
    let scales = super::row("w", "place", vec![10.0, 7.0]).with_coord(places).unwrap();
    let x =
        (series("days since 2000-01-01", days, waves) * scales).unwrap().with_attr("units", "K");
    let (field, svg) = (x.compute().unwrap(), || std::fs::read_to_string(&path).unwrap());

    field.plot_lines("time", &path).unwrap();
    assert!(["\n2003\n", "t2m [K]", "Köln"].iter().all(|text| svg().contains(text)), "{}", svg());
    assert_eq!(svg().matches(r##"stroke="#1F77B4""##).count(), 2, "the gap breaks the line");
    field.plot_histogram(7, &path).unwrap();
    assert_eq!(svg().matches(r##"fill="#1F77B4""##).count(), 7);
    x.histogram([-10.0, 0.0, 1.0, 10.0]).unwrap().compute().unwrap().plot(&path).unwrap();
    assert_eq!(svg().matches(r##"fill="#1F77B4""##).count(), 3);
    assert_mentions(&field.plot_lines("place", &path).unwrap_err(), &["up to 20"]);
}
