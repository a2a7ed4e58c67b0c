//! The cases of `on_bags.py`.

use std::path::Path;

use tidemill::Result;
use tidemill::prelude::*;

use crate::{Case, Sweep};

fn words(line: String) -> Vec<String> {
    line.split(' ').map(String::from).collect()
}

pub fn run(sweep: &Sweep, dir: &Path) -> Result<()> {
    let lines = Bag::read_text(dir.join("lines.txt"))?;
    let numbers = lines.map(|line| line.len() as u64);
    let cases: &[Case<Delayed<u64>>] = &[
        ("count", &|| Ok(lines.count())),
        ("filter", &|| Ok(lines.filter(|line| line.contains("77")).count())),
        ("sum", &|| Ok(numbers.sum())),
        ("flat-map", &|| Ok(lines.flat_map(words).count())),
        ("distinct", &|| Ok(lines.distinct().count())),
        ("frequencies", &|| Ok(lines.flat_map(words).frequencies().map(|(_, n)| n * n).sum())),
        ("group-by", &|| {
            Ok(lines.group_by(String::len).map_groups(|_, all| all.count() as u64).count())
        }),
        ("join", &|| Ok(lines.join(&Bag::range(0..20), |line| line.len() as u64, |n| *n).count())),
    ];
    sweep.time(cases, |number| Ok(number as f64))?;
    let sum = |lines: Vec<String>| Ok(lines.iter().map(String::len).sum::<usize>() as f64);
    sweep.time(&[("top-k", &|| Ok(lines.top_k(10, String::len)))], sum)?;
    sweep.time(&[("sort", &|| Ok(lines.sort_by_key(String::clone).collect()))], sum)
}
