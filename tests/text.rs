//! Text and JSON Lines files, however they are split, saved and compressed.

use std::io::Write;
use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use tidemill::prelude::*;

use crate::support::*;

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).and_then(|()| encoder.finish()).unwrap()
}

fn saved(dir: &Path, name: &str, bytes: impl AsRef<[u8]>) -> std::path::PathBuf {
    std::fs::write(dir.join(name), bytes).unwrap();
    dir.join(name)
}

#[test]
fn every_line_is_read_once_wherever_the_splits_fall() {
    let dir = tempfile::tempdir().unwrap();
    // The limit sets the size of a block.
    let runtimes = [limited("1MiB").threads(1).build().unwrap(), roomy()];
    for seed in 0..24 {
        let random = &mut fastrand::Rng::with_seed(seed);
        let (longest, ending) =
            ([2, 60, 60_000, 3 << 20][seed as usize % 4], ["\n", "\r\n", "\r"][seed as usize % 3]);
        let (mut text, mut lines) = (String::new(), Vec::new());
        while text.len() < 2_500_000 {
            lines.push(random.choice(["a", "é", "b "]).unwrap().repeat(random.usize(..longest)));
            text.extend([&*lines[lines.len() - 1], ending]);
        }
        if random.bool() {
            lines.push("unended".into());
            text.push_str("unended");
        }
        let bytes = if seed < 16 { text.into_bytes() } else { gzip(text.as_bytes()) };
        let bag = Bag::read_text(saved(dir.path(), "lines", bytes)).unwrap();
        assert!(bag.partitions() > 1 || seed >= 16);
        let expected =
            (lines.len() as u64, lines.iter().map(|line| line.len() as u64).sum::<u64>());
        let runtime = &runtimes[usize::from(longest > 60_000)];
        assert_eq!(
            runtime.compute((bag.count(), bag.map(|line| line.len()).sum())).unwrap(),
            expected,
            "seed {seed}"
        );
        assert!(runtimes[1].compute(bag).unwrap() == lines, "seed {seed}");
    }
}

#[test]
fn a_file_as_people_save_it_reads_as_a_clean_one() {
    let (runtime, dir, clean) = (roomy(), tempfile::tempdir().unwrap(), "{\"a\": \"é\"}\n[1]\n");
    let utf16 = |bytes: fn(u16) -> [u8; 2]| {
        Vec::from_iter(format!("\u{feff}{clean}").encode_utf16().flat_map(bytes))
    };
    let forms = [
        format!("\u{feff}{clean}").into_bytes(),
        clean.replace('\n', "\r\n\r\n  \r\n").into_bytes(),
        clean.replace('\n', "\n\u{feff}").into_bytes(),
        clean.trim().into(),
        utf16(u16::to_le_bytes),
        gzip(&utf16(u16::to_be_bytes)),
        [gzip(&clean.as_bytes()[..5]), gzip(&clean.as_bytes()[5..])].concat(),
    ];
    for form in forms {
        let values = runtime
            .compute(Bag::<Value>::read_json_lines(saved(dir.path(), "x.jsonl", &form)).unwrap());
        assert_eq!(
            values.unwrap(),
            [serde_json::json!({"a": "é"}), serde_json::json!([1])],
            "{form:?}"
        );
    }
    assert!(
        runtime
            .compute(Bag::read_text(saved(dir.path(), "empty", "")).unwrap())
            .unwrap()
            .is_empty()
    );
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Reading {
    id: u64,
    note: String,
}

fn readings() -> Bag<Reading> {
    Bag::range(0..200_000).map(|id| Reading {
        id,
        note: format!("\"{:x}\"\n", id.wrapping_mul(0x9e37_79b9_7f4a_7c15)),
    })
}

#[test]
fn what_is_written_reads_back_in_order_and_one_large_file_is_split() {
    let (dir, expected) = (tempfile::tempdir().unwrap(), roomy().compute(readings()).unwrap());
    for (runtime, name) in
        every_runtime("12MiB").iter().zip(["a.jsonl", "b.jsonl.gz", "c.jsonl.zst", "d.jsonl.zst"])
    {
        let (path, readings) = (dir.path().join(name), readings());
        assert_eq!(
            runtime.compute((readings.to_json_lines(&path), readings.count())).unwrap(),
            ((), 200_000)
        );
        let again = Bag::<Reading>::read_json_lines(&path).unwrap();
        assert!(again.partitions() > 4, "{again}");
        assert_eq!(
            runtime.compute(again.map(|reading| reading.id).sum()).unwrap(),
            199_999 * 100_000
        );
        assert!(roomy().compute(again).unwrap() == expected);
        assert_mentions(
            &runtime.compute(readings.to_json_lines(&path)).unwrap_err(),
            &["exists already"],
        );
    }
    assert_eq!(
        roomy().compute(Bag::read_text(dir.path().join("*.jsonl*")).unwrap().count()).unwrap(),
        800_000
    );

    let (runtime, path) = (roomy(), dir.path().join("a.jsonl"));
    runtime.compute(Bag::range(1..4).to_text(&path).overwrite(true)).unwrap();
    runtime
        .compute(Bag::range(0..9000).try_map(u8::try_from).to_text(&path).overwrite(true))
        .unwrap_err();
    assert_eq!(std::fs::read_to_string(path).unwrap(), "1\n2\n3\n");
    assert_eq!(dir.path().read_dir().unwrap().count(), 4);
}

#[test]
fn a_bad_line_is_named_by_its_file_and_number() {
    let (runtime, dir) = (roomy(), tempfile::tempdir().unwrap());
    let fault = |bytes: &[u8]| {
        Bag::<Reading>::read_json_lines(saved(dir.path(), "bad.jsonl", bytes))
            .and_then(|bag| runtime.compute(bag.count()))
            .unwrap_err()
    };
    let good = String::from_iter((0..150_000u64).map(|id| {
        format!("{{\"id\":{},\"note\":\"\"}}\r\n", id.wrapping_mul(0x9e37_79b9_7f4a_7c15))
    }));
    let bad: [(&[u8], _); 3] = [
        (b"{\"id\":\"7\"}", "invalid type: string \"7\", expected u64 at column 9"),
        (b"{\"id\":7,", "EOF while parsing"),
        (b"{\"note\":\"caf\xe9\"}", "it is not UTF-8"),
    ];
    for (line, why) in bad {
        let text = [good.as_bytes(), line, b"\r\n", &good.as_bytes()[..20]].concat();
        assert_mentions(&fault(&text), &["bad.jsonl, line 150001: ", why]);
        assert_mentions(&fault(&gzip(&text)), &["bad.jsonl, line 150001: ", why]);
    }
    assert_mentions(
        &fault(&gzip(good.as_bytes())[..100_000]),
        &["bad.jsonl is truncated or damaged"],
    );
    assert_mentions(&fault(b"[\n  {\"id\": 1}\n]"), &["line 1: ", "one whole value on each line"]);
    assert_mentions(&fault(b"PK\x03\x04"), &["is a ZIP archive"]);
    assert_mentions(
        &Bag::read_text(dir.path().join("*.txt")).unwrap_err(),
        &["no file matches", "*.txt"],
    );
}

#[test]
fn real_nested_records_read_as_serde_json_reads_them_and_survive_a_shuffle() {
    let Some(data) = shared_data() else { return };
    let path = data.join("jsonl/stac_naip_items.ndjson");
    let text = std::fs::read_to_string(&path).unwrap();
    let mut expected: Vec<Value> =
        text.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let id = |item: &Value| item["id"].to_string();
    expected.sort_by_key(id);
    assert!(
        roomy().compute(Bag::read_json_lines(path).unwrap().sort_by_key(id)).unwrap() == expected
    );
}
