//! Parquet files in every encoding that the `parquet` crate writes, sound and damaged.

use std::path::Path;
use std::sync::Arc;

use arrow::array::{ArrayRef, Decimal128Array, Int64Array, RecordBatch, StringArray};
use arrow::compute::{cast, concat_batches};
use arrow::datatypes::{DataType, TimeUnit};
use fastrand::Rng;
use parquet::arrow::ArrowWriter;
use parquet::basic::{Compression, Encoding};
use parquet::file::properties::{WriterProperties, WriterVersion};
use tidemill_frame::DataFrame;
use tidemill_runtime::{ErrorKind, Lazy};

use crate::limited;
use crate::oracle::{cells, seeds};

fn table(rng: &mut Rng, rows: usize) -> RecordBatch {
    let mut numbers = || {
        let (gaps, span, stay, mut last) =
            (rng.usize(..6).saturating_sub(2), 1 << rng.u32(..24), rng.u8(1..20), None);
        let next = |_| {
            if rng.u8(..stay) == 0 {
                last = (rng.usize(..3) >= gaps).then(|| rng.i64(-span..span));
            }
            last
        };
        Int64Array::from_iter((0..rows).map(next))
    };
    let types =
        [DataType::Int64, DataType::Int32, DataType::Float64, DataType::Float32, DataType::Boolean];
    let mut columns = Vec::from_iter(types.map(|of| cast(&numbers(), &of).unwrap()));
    columns.push(cast(&numbers(), &DataType::Timestamp(TimeUnit::Microsecond, None)).unwrap());
    for digits in [9, 18, 30] {
        let values = Decimal128Array::from_iter(numbers().iter().map(|x| x.map(i128::from)));
        columns.push(Arc::new(values.with_precision_and_scale(digits, 2).unwrap()));
    }
    let text = |x: i64| {
        format!("{x}{}", "ü".repeat(x.unsigned_abs() as usize % 11 * (x % 3 == 0) as usize * 8))
    };
    columns.push(Arc::new(StringArray::from_iter(numbers().iter().map(|x| x.map(text)))));
    let named = |(at, column): (usize, ArrayRef)| (format!("c{at}"), column);
    RecordBatch::try_from_iter(columns.into_iter().enumerate().map(named)).unwrap()
}

fn write(rng: &mut Rng, rows: &RecordBatch, path: &Path) {
    let codecs = [
        Compression::UNCOMPRESSED,
        Compression::SNAPPY,
        Compression::SNAPPY,
        Compression::ZSTD(Default::default()),
    ];
    let mut properties = WriterProperties::builder()
        .set_writer_version(
            [WriterVersion::PARQUET_1_0, WriterVersion::PARQUET_2_0][rng.usize(..2)],
        )
        .set_compression(codecs[rng.usize(..4)])
        .set_dictionary_enabled(rng.u8(..4) > 0)
        .set_dictionary_page_size_limit(64 << rng.u32(..14))
        .set_write_batch_size(rng.usize(20..2000))
        .set_data_page_row_count_limit(20 << rng.u32(..11))
        .set_max_row_group_row_count(Some(rows.num_rows() / rng.usize(1..20) + 1));
    if rng.u8(..4) > 0 {
        properties = properties.set_encoding(Encoding::PLAIN);
    }
    save(rows, properties.build(), path);
}

fn save(rows: &RecordBatch, properties: WriterProperties, path: &Path) {
    let file = std::fs::File::create(path).unwrap();
    let mut writer = ArrowWriter::try_new(file, rows.schema(), Some(properties)).unwrap();
    writer.write(rows).unwrap();
    writer.close().unwrap();
}

#[test]
fn a_file_gives_the_rows_that_were_written_whatever_is_kept() {
    const KEPT: [&str; 7] = [
        "true",
        "c0 > 0 and c0 < 300",
        "c9 like '-%' and c2 is null",
        "c1 <> 0 and 1000 / c1 > 2",
        "c6 is null or c6 > 1",
        "c1 % 5000 = 17 and c4",
        "c0 in (select c1 from self where c7 > 0)",
    ];
    let dir = tempfile::tempdir().unwrap();
    for seed in seeds(40) {
        let (mut rng, path) = (Rng::with_seed(seed), dir.path().join("rows.parquet"));
        let count = [1, 100, 3000, 30_000][rng.usize(..4)];
        let rows = table(&mut rng, count);
        write(&mut rng, &rows, &path);
        let runtime = limited(["1GiB", "6MiB"][rng.usize(..2)]);
        let frames =
            [DataFrame::read_parquet(&path).unwrap(), DataFrame::from_batches([rows]).unwrap()];
        for kept in KEPT {
            let [read, known] = frames.each_ref().map(|frame| {
                let kept = runtime
                    .compute(frame.sql(&format!("select * from self where {kept}")).unwrap())
                    .unwrap();
                kept.batches()
                    .first()
                    .map(|first| concat_batches(first.schema_ref(), kept.batches()).unwrap())
            });
            let rows = |batch: Option<RecordBatch>| {
                let mut rows = cells(batch.as_slice(), |x| x.to_string());
                rows.sort_by(|a, b| {
                    if kept.contains("select") { a.cmp(b) } else { std::cmp::Ordering::Equal }
                });
                rows
            };
            assert!(read == known || rows(read) == rows(known), "seed {seed}: {kept}");
        }
    }
}

#[test]
fn a_damaged_file_is_read_or_refused_by_name() {
    let (dir, runtime, mut refused) = (tempfile::tempdir().unwrap(), limited("1GiB"), 0);
    for seed in seeds(300) {
        let (mut rng, path) = (Rng::with_seed(seed), dir.path().join("hurt.parquet"));
        let rows = table(&mut rng, 300);
        write(&mut rng, &rows, &path);
        let mut bytes = std::fs::read(&path).unwrap();
        for _ in 0..rng.usize(1..4) {
            let at = rng.usize(..bytes.len());
            bytes[at] = rng.u8(..);
        }
        std::fs::write(&path, bytes).unwrap();
        if let Err(error) = runtime.scope(|| DataFrame::read_parquet(&path)?.compute()) {
            assert!(
                error.kind() == ErrorKind::Format && error.to_string().contains("hurt.parquet"),
                "seed {seed}: {error}"
            );
            refused += 1;
        }
    }
    assert!(refused > 20);
}

#[test]
fn pages_larger_than_memory_are_streamed() {
    let (dir, runtime) = (tempfile::tempdir().unwrap(), limited("24MiB"));
    let text = |row: i64| (row % 7 > 0).then(|| format!("{:05}é", row % 600).repeat(8000));
    let long: ArrayRef = Arc::new(StringArray::from_iter((0..700).map(text)));
    let many: ArrayRef =
        Arc::new(Int64Array::from_iter((0..4_200_000).map(|row| (row % 7 > 0).then_some(row))));
    let codecs =
        [Compression::SNAPPY, Compression::ZSTD(Default::default()), Compression::UNCOMPRESSED];
    let versions = [WriterVersion::PARQUET_1_0, WriterVersion::PARQUET_2_0];
    let cases = [
        (&long, "count(c), sum(left(c, 5)::int), sum(length(c))", ["600", "158400", "28800000"]),
        (&many, "count(c), sum(c), max(c)", ["3600000", "7560000000000", "4199999"]),
    ];
    for at in 0..6 {
        for (column, totals, expected) in cases {
            let properties = WriterProperties::builder()
                .set_compression(codecs[at % 3])
                .set_writer_version(versions[at % 2])
                .set_encoding(Encoding::PLAIN)
                .set_dictionary_enabled(at < 3 && column.len() < 1000)
                .set_dictionary_page_size_limit(1 << 30)
                .set_data_page_size_limit(1 << 30)
                .set_data_page_row_count_limit(usize::MAX)
                .set_max_row_group_row_count(None);
            let (rows, path) = (
                RecordBatch::try_from_iter([("c", column.clone())]).unwrap(),
                dir.path().join("large"),
            );
            save(&rows, properties.build(), &path);
            let totals = DataFrame::read_parquet(&path)
                .unwrap()
                .sql(&format!("select {totals} from self"))
                .unwrap();
            assert_eq!(
                cells(runtime.compute(totals).unwrap().batches(), |x| x.to_string()),
                [expected]
            );
        }
    }
}

#[test]
fn a_filter_finds_a_nan_whose_sign_is_set() {
    let (dir, runtime) = (tempfile::tempdir().unwrap(), limited("256MiB"));
    let floats = arrow::array::Float64Array::from(vec![1.0, -f64::NAN, 1.0, 7.0]);
    let rows = RecordBatch::try_from_iter([("x", Arc::new(floats) as _)]).unwrap();
    for has_dictionary in [false, true] {
        let path = dir.path().join(format!("{has_dictionary}.parquet"));
        let properties = WriterProperties::builder().set_max_row_group_row_count(Some(2));
        save(&rows, properties.set_dictionary_enabled(has_dictionary).build(), &path);
        let great = DataFrame::read_parquet(&path).unwrap().sql("select x from self where x > 5");
        let great = runtime.compute(great.unwrap()).unwrap();
        assert_eq!(cells(great.batches(), |x| x.to_string()), [["NaN"], ["7"]]);
    }
}
