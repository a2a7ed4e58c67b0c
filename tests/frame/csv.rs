//! CSV as people save it.

use tidemill::prelude::*;

use super::{csv_with, refusal, shown, text};
use crate::support::{assert_mentions, roomy, shared_data};

fn read(text: impl AsRef<[u8]>, options: CsvOptions) -> tidemill::Result<String> {
    let dir = tempfile::tempdir().unwrap();
    let rows = roomy().compute(csv_with(dir.path(), "a.csv", text, options)?)?;
    Ok(super::text(&rows))
}

#[test]
fn other_spellings_give_the_same_table() {
    let clean = "name,day,amount\nAnn,2020-03-25,1234.5\n\"B, b\",2020-04-03,-2\n";
    let utf16 =
        Vec::from_iter(format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes));
    let texts = [
        clean.replace('\n', "\r\n"),
        clean.replace('\n', "\r"),
        clean.replace('\n', "\n\n"),
        clean.replace('\n', ",\n") + ",,,\n",
        format!("\u{feff}{}", clean.trim_end()),
        format!("Sales of 2020\n\n{clean}"),
        format!("Sales,,\n,,\n{clean}"),
        format!("sep=,\n{clean}"),
        format!(",When,\n{clean}"),
        "name;day;amount\nAnn;25.03.2020;1.234,5\nB, b;03.04.2020;-2\n".into(),
        "name\tday\tamount\nAnn\t3/25/20\t1,234.50\nB, b\t4/3/20\t-2\n".into(),
        "name, day, amount\nAnn, 25 Mar 2020, 1.2345e3\n\"B, b\", \"April 3, 2020\", \"-2\"\n"
            .into(),
    ];
    for text in texts.map(String::into_bytes).into_iter().chain([clean.into(), utf16]) {
        assert_eq!(
            read(&text, CsvOptions::new()).unwrap(),
            "Ann,2020-03-25,1234.5 B, b,2020-04-03,-2.0",
            "{}",
            text.escape_ascii()
        );
    }
}

#[test]
fn what_is_ambiguous_names_its_option() {
    let options = CsvOptions::new;
    let cases: [(&[u8], _, _, _); 4] = [
        (b"d,n\n03/04/2020,1\n", "`day_first`", options().day_first(true), "2020-04-03,1"),
        (b"x;n\n1,234;1\n", "`decimal_comma`", options().decimal_comma(true), "1.234,1"),
        (b"s,n\ncaf\xe9,1\n", "`encoding`", options().encoding("latin1"), "café,1"),
        (b"1.5,2\n2.5,3\n", "`header`", options().header(false), "1.5,2 2.5,3"),
    ];
    for (text, option, settled, expected) in cases {
        assert_mentions(&read(text, options()).unwrap_err(), &[option]);
        assert_eq!(read(text, settled).unwrap(), expected);
    }
    assert_eq!(read("a,b\r\n\"x\r\ny\",1\r\n", options()).unwrap(), "x\r\ny,1");
    let late = format!("d,n\n{}04/13/2020,1\n", "03/04/2020,1\n".repeat(9000));
    assert!(read(late, options()).unwrap().starts_with("2020-03-04,1 "));
}

#[test]
fn no_value_is_changed_by_its_type() {
    let text =
        "zip,long,mixed,country\n01234,123456789012345678901,9007199254740993,NA\n20001,1,0.5,US\n";
    assert_eq!(
        read(text, CsvOptions::new()).unwrap(),
        "01234,123456789012345678901,9007199254740993,NA 20001,1,0.5,US"
    );
    let options = CsvOptions::new()
        .dtype("zip", DataType::Int32)
        .date_format("day", "%Y%m%d")
        .null_values(["-200"]);
    assert_eq!(read("zip,day,x\n01234,20200304,-200\n", options).unwrap(), "1234,2020-03-04,_");
}

#[test]
fn a_malformed_row_is_named_or_listed() {
    let dir = tempfile::tempdir().unwrap();
    let text = format!("a,b\n{}3,\"x\ny\"\n4\n5,\"a\"b\nsix,z\n7,z\n", "1,z\n".repeat(3000));
    let open =
        |options: CsvOptions| csv_with(dir.path(), "a.csv", &text, options.partition_bytes(1000));
    assert_mentions(
        &refusal(open(CsvOptions::new())),
        &["a.csv, line 3004, column 2 (`b`)", "1 fields", "`rejects`"],
    );
    assert_eq!(shown(open(CsvOptions::new()).unwrap().head(1)), "1,z");
    let options =
        || CsvOptions::new().dtype("a", DataType::Int64).rejects(dir.path().join("bad.csv"), false);
    assert_eq!(shown(open(options()).unwrap().select([count()])), "3002");
    let listed =
        DataFrame::read_csv(dir.path().join("bad.csv")).unwrap().select(["line", "column", "text"]);
    assert_eq!(shown(listed), "3004,2,4 3005,2,5,\"a\"b 3006,1,six,z");
    assert_mentions(&open(options()).unwrap_err(), &["exists already"]);
    let numbers = "1,2\n3,4\n5,6\n";
    let [units, totals] = [format!("a,b\nkm,kg\n{numbers}"), format!("a,b\n{numbers}Total,12\n")];
    assert_mentions(&read(units, CsvOptions::new()).unwrap_err(), &["line 2", "units"]);
    assert_mentions(&read(totals, CsvOptions::new()).unwrap_err(), &["line 5", "totals"]);
    let declared = read("a,b\n1,2\nx,3\n", CsvOptions::new().dtype("a", DataType::Int64));
    assert_mentions(&declared.unwrap_err(), &["line 3, column 1", "`dtype`"]);
}

#[test]
fn limits_are_kept() {
    let unclosed = format!("a,b\n1,2\n3,4\n5,\"open\n{}", "7,8\n".repeat(100_000));
    for options in
        [CsvOptions::new(), CsvOptions::new().row_bytes_max(1000).partition_bytes(50_000)]
    {
        assert_mentions(&read(&unclosed, options).unwrap_err(), &["line 4", "not closed"]);
    }
    assert_mentions(&read("a,".repeat(20_000), CsvOptions::new()).unwrap_err(), &["16384 columns"]);
    assert_eq!(
        read(format!("a,b\n1,{}\n", "x".repeat(3 << 20)), CsvOptions::new()).unwrap().len(),
        2 + (3 << 20)
    );
}

#[test]
fn a_stream_cannot_widen_what_it_has_delivered() {
    let dir = tempfile::tempdir().unwrap();
    let text = format!("x,y\n{}0.5,b\n", "1,a\n".repeat(500_000));
    let frame =
        csv_with(dir.path(), "a.csv", text, CsvOptions::new().partition_bytes(100_000)).unwrap();
    let stream =
        || crate::support::limited("4MiB").build().unwrap().scope(|| frame.stream()).unwrap();
    let mut batches = Vec::from_iter(stream());
    assert_mentions(&batches.pop().unwrap().unwrap_err(), &["line 500002", "`dtype`"]);
    assert!(!batches.is_empty() && frame.dtypes()[0].1 == DataType::Float64);
    assert_eq!(stream().map(|batch| batch.unwrap().num_rows()).sum::<usize>(), 500_001);
}

#[test]
fn the_real_files_read_right() {
    let Some(data) = shared_data().map(|data| data.join("csv")) else { return };
    let open = |name: &str| DataFrame::read_csv(data.join(name));
    let options = CsvOptions::new().source_column("file");
    let years = DataFrame::read_csv_with(data.join("taxi/heads/*.csv"), options.clone()).unwrap();
    let distances = years.group_by(["file"]).agg([mean("trip_distance")]).unwrap();
    assert_eq!(shown(distances.select([col("trip_distance").count()])), "12");
    assert_mentions(
        &refusal(years.select([mean("total_amount")])),
        &["2009-01.csv", "`fill_missing`"],
    );
    let years = DataFrame::read_csv_with(
        data.join("taxi/heads/*.csv"),
        options.alias("Total_Amt", "total_amount"),
    );
    assert_eq!(shown(years.unwrap().select([col("total_amount").is_null().any()])), "false");
    assert_eq!(
        shown(open("taxi/taxi_zone_lookup.csv").unwrap().select([count(), col("Zone").last()])),
        "265,NA"
    );

    let air = open("messy/AirQualityUCI.csv").unwrap();
    assert_eq!(
        (air.columns().len(), shown(air.select([count(), max("Date"), col("CO(GT)").first()]))),
        (15, "9357,2005-04-04,2.6".into())
    );
    assert_eq!(
        shown(open("messy/excel_pasting.csv").unwrap().select(["Year", "2000"]).unwrap().head(2)),
        "Timber,2666 Other chemicals products,498"
    );
    assert_mentions(&open("messy/spanish_chars.csv").unwrap_err(), &["line 1", "`encoding`"]);
    assert_eq!(open("messy/utf-16le_encoded.csv").unwrap().columns()[0], "Organisation_code");
    assert_eq!(open("messy/utf8bom.csv").unwrap().columns(), ["kitten", "win"]);

    for entry in data.join("csv-spectrum/csvs").read_dir().unwrap() {
        let path = entry.unwrap().path();
        let json =
            data.join("csv-spectrum/json").join(path.with_extension("json").file_name().unwrap());
        let expected: Vec<serde_json::Map<_, _>> =
            serde_json::from_slice(&std::fs::read(json).unwrap()).unwrap();
        let cells = |row: &serde_json::Map<String, serde_json::Value>| {
            Vec::from_iter(row.values().map(|cell| cell.as_str().unwrap())).join(",")
        };
        let as_text =
            expected[0].keys().fold(CsvOptions::new(), |all, name| all.dtype(name, DataType::Utf8));
        let rows = roomy().compute(DataFrame::read_csv_with(&path, as_text).unwrap()).unwrap();
        // The copies that are named for CRLF have had their line ends changed to LF.
        let expected = Vec::from_iter(expected.iter().map(cells)).join(" ").replace('\r', "");
        assert_eq!(text(&rows), expected, "{path:?}");
    }
}
