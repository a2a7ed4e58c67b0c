//! Whatever the quick parser accepts, `serde_json` must read as the same value.

use std::collections::BTreeMap;
use std::fmt::Debug;

use serde::{Deserialize, de::DeserializeOwned};
use serde_json::Value;

use super::{Keys, quickly};

#[derive(Debug, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Kind {
    Push,
    Fork,
}

#[derive(Debug, Deserialize)]
#[allow(dead_code, reason = "it is compared by how it prints")]
struct Event {
    kind: Kind,
    size: i32,
    score: Option<f32>,
    #[serde(default)]
    tags: Vec<(String, bool)>,
    #[serde(default)]
    more: BTreeMap<String, f64>,
}

const SEEDS: [&str; 4] = [
    r#"{"kind":"push","size":12,"score":0.1,"tags":[["aé\n",true],["crème brûlée, too!",false]],"x":null}"#,
    r#" { "skip" : [ {"a":[1,-2.5e-3,"\"\\"]}, [], {} ] , "size" : -0 , "kind" : "fork" } "#,
    r#"{"size":7,"kind":"fork","more":{"a":1,"b":1e300,"\ud83d\ude00":9007199254740993},"score":null}"#,
    r#"[18446744073709551615,9999999999999999999,-9223372036854775808,0,1E+2,"0123456789abcdef"]"#,
];

/// Returns whether the quick parser took the line.
fn agrees<T: DeserializeOwned + Debug>(keys: &mut Keys, line: &str) -> bool {
    let Ok(quick) = quickly::<T>(keys, line) else { return false };
    let careful = match serde_json::from_str::<T>(line) {
        Err(error) if error.to_string().contains(".0`, expected i32") => return true,
        careful => careful.unwrap_or_else(|error| panic!("{line}: {error}")),
    };
    assert_eq!(format!("{quick:?}"), format!("{careful:?}"), "{line}");
    true
}

#[test]
fn the_quick_parser_never_differs_from_serde_json() {
    let keys = &mut Keys::default();
    assert!(
        agrees::<Event>(keys, SEEDS[0])
            && agrees::<Value>(keys, SEEDS[1])
            && agrees::<Event>(keys, SEEDS[2])
    );
    let alphabet: Vec<char> =
        "{}[]\",:\\/ \t\0\u{1f}!#]-+.0019eEutfné\u{7f}\u{a2}\u{dc}".chars().collect();
    let (mut random, mut taken) = (fastrand::Rng::with_seed(1), 0);
    for _ in 0..300_000 {
        let mut line: Vec<char> = random.choice(SEEDS).unwrap().chars().collect();
        for _ in 0..random.u8(1..4) {
            let (at, new) = (random.usize(..line.len()), *random.choice(&alphabet).unwrap());
            match random.u8(..4) {
                0 => line.insert(at, new),
                1 if line.len() > 9 => _ = line.drain(at..line.len().min(at + random.usize(1..9))),
                _ => line[at] = new,
            }
        }
        let line = String::from_iter(line);
        taken += u32::from(agrees::<Value>(keys, &line)) + u32::from(agrees::<Event>(keys, &line));
    }
    assert!(taken > 20_000, "{taken}");
}

#[test]
fn nesting_without_end_is_an_error() {
    assert!(
        super::parse_line::<Value>(&mut Keys::default(), &"[".repeat(1 << 20))
            .unwrap_err()
            .contains("recursion limit")
    );
}

#[test]
fn numbers_as_python_writes_them_are_read() {
    let read = |line| super::parse_line::<Event>(&mut Keys::default(), line).map(Option::unwrap);
    let event =
        read(r#"{"kind": "push", "size": -20.00, "score": NaN, "x": [-Infinity], "y": Infinity}"#)
            .unwrap();
    assert!(event.size == -20 && event.score.unwrap().is_nan());
    assert!(
        read(r#"{"kind": "push", "size": 20.5}"#).unwrap_err().contains("`20.5`, expected i32")
    );
    assert!(read("# a comment").unwrap_err().contains("starts with \"# a comment\""));
}
