//! Frames from and to the other collections, and their results.

use serde::{Deserialize, Serialize};
use tidemill::array::ndarray::array;
use tidemill::dataset::Labels;
use tidemill::prelude::*;

use super::{refusal, shown, table};
use crate::support::{assert_mentions, roomy};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct Row {
    n: u64,
    word: Option<String>,
}

fn row(n: u64) -> Row {
    Row { n, word: (n % 2 == 1).then(|| format!("word {n}")) }
}

#[test]
fn rows_pass_through_bags_and_delayed_values() {
    let odd =
        DataFrame::from_bag(&Bag::range(0..50_000).map(row)).unwrap().drop_nulls(["word"]).unwrap();
    let again = DataFrame::from_bag(&odd.to_bag::<Row>().filter(|row| row.n < 4)).unwrap();
    let (count, rows) = roomy().compute((odd.len(), again)).unwrap();
    assert_eq!((count, rows.rows::<Row>().unwrap()), (25_000, vec![row(1), row(3)]));
    let parts = [2, 3].map(|n| delayed(|n: u64| vec![row(n)]).call((n,)));
    assert_eq!(shown(DataFrame::from_delayed(parts)), "2,_ 3,word 3");
    assert_eq!(shown(DataFrame::from_rows(&[row(1)])), "1,word 1");
    assert_eq!(
        shown(DataFrame::from_rows::<Row>(&[]).unwrap().select([tidemill::frame::count()])),
        "0"
    );
}

#[test]
fn arrays_become_columns_and_back() {
    let matrix = Array::from_ndarray(array![[1.0, f64::NAN], [3.0, 4.0]]);
    let frame = DataFrame::from_array(&matrix, ["a", "b"]).unwrap();
    assert_eq!(shown(Ok(frame.clone())), "1.0,_ 3.0,4.0");
    roomy().scope(|| {
        let back = frame.to_array(DType::F64).unwrap().compute().unwrap();
        assert_eq!(
            format!("{:?}", back.view::<f64>().unwrap().as_slice().unwrap()),
            "[1.0, NaN, 3.0, 4.0]"
        );
        assert_eq!(
            frame
                .col("a")
                .unwrap()
                .to_array(DType::I32)
                .unwrap()
                .sum(..)
                .unwrap()
                .compute()
                .unwrap()
                .item::<i64>()
                .unwrap(),
            4
        );
        assert_mentions(
            &frame.to_array(DType::I32).unwrap().compute().unwrap_err(),
            &["`b` has 1 nulls"],
        );
    });
}

#[test]
fn a_dataset_gives_a_row_for_each_cell_and_reads_only_what_is_used() {
    let values = Array::from_ndarray(array![[1.0, 2.0], [3.0, 4.0]]);
    let broken = Array::from_delayed(
        &delayed(|| -> Vec<f64> { panic!("it was read") }).call(()),
        [2],
        DType::F64,
    )
    .unwrap();
    let places = DataArray::from_labels("place", Labels::Text(vec!["a".into(), "b".into()]));
    let t = DataArray::new("t", ["step", "place"], values).unwrap().with_coord(places).unwrap();
    let dataset = Dataset::from(&t)
        .assign("other", &DataArray::new("other", ["place"], broken).unwrap())
        .unwrap();
    let frame = DataFrame::from_dataset(&dataset).unwrap();
    assert_eq!(shown(frame.drop(["other"])), "0,a,1.0 0,b,2.0 1,a,3.0 1,b,4.0");
    assert_mentions(&refusal(Ok(frame)), &["it was read"]);
}

#[test]
fn a_table_prints_and_plots() {
    let (dir, runtime) = (tempfile::tempdir().unwrap(), roomy());
    let rows = runtime
        .compute(table("day,n,s\n2020-01-01,1,\x1b[2J\n2020-01-02,,b\n2020-01-05,30,c\n"))
        .unwrap();
    let printed = "day          n  s\n──────────  ──  ─────────\n2020-01-01   1  \\u{1b}[2J\n…            …  …\n2020-01-05  30  c\n(3 rows)";
    assert_eq!(format!("{rows:.2}"), printed);
    runtime.scope(|| rows.plot(dir.path().join("a.svg"))).unwrap();
    assert!(std::fs::read_to_string(dir.path().join("a.svg")).unwrap().contains("2020-01-0"));
}
