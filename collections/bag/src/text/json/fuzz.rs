//! Whatever the quick parser accepts, `serde_json` must read as the same value.

use std::collections::BTreeMap;
use std::fmt::Debug;

use serde::{Deserialize, de::DeserializeOwned};
use serde_json::Value;

use super::quickly;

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
fn agrees<T: DeserializeOwned + Debug>(line: &str) -> bool {
    let Ok(quick) = quickly::<T>(line) else { return false };
    let careful = serde_json::from_str::<T>(line).unwrap_or_else(|error| panic!("{line}: {error}"));
    assert_eq!(format!("{quick:?}"), format!("{careful:?}"), "{line}");
    true
}

#[test]
fn the_quick_parser_never_differs_from_serde_json() {
    assert!(agrees::<Event>(SEEDS[0]) && agrees::<Value>(SEEDS[1]) && agrees::<Event>(SEEDS[2]));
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
        taken += u32::from(agrees::<Value>(&line)) + u32::from(agrees::<Event>(&line));
    }
    assert!(taken > 20_000, "{taken}");
}

#[test]
fn nesting_without_end_is_an_error() {
    assert!(
        super::parse_line::<Value>(&"[".repeat(1 << 20)).unwrap_err().contains("recursion limit")
    );
}
