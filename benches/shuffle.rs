//! Keyed operations on 2 GB of lines with 20 million keys, under a limit of 256 MiB:
//! `cargo bench --bench shuffle [-- CASE]`.

use std::time::Instant;

use tidemill::Result;
use tidemill::prelude::*;
use tidemill::runtime::spill::Bytes;

const KEYS: u64 = 20_000_000;

fn key(line: &str) -> String {
    line[..16].to_owned()
}

fn main() -> Result<()> {
    let runtime = Runtime::builder().memory_limit("256MiB").build()?;
    let wanted = std::env::args().skip(1).find(|word| !word.starts_with('-')).unwrap_or_default();
    let run = |name: &str, total: Delayed<u64>, expected: u64| {
        if !name.starts_with(&wanted) {
            return Ok(());
        }
        let (began, before) = (Instant::now(), runtime.stats().spill.written_bytes);
        assert_eq!(runtime.compute(total)?, expected);
        println!(
            "{name}: {:.1?}, {} spilled",
            began.elapsed(),
            Bytes(runtime.stats().spill.written_bytes - before)
        );
        Result::Ok(())
    };

    // Each key is on two lines of 50 bytes, far apart.
    let dir = tempfile::tempdir()?;
    let (path, began) = (dir.path().join("lines.txt"), Instant::now());
    let line = |n: u64| format!("{:016x} {n:032}", (n % KEYS).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    runtime.compute(Bag::range(0..2 * KEYS).map(line).to_text(&path))?;
    println!("to_text: {:.1?}", began.elapsed());

    let lines = Bag::read_text(&path)?;
    run("count", lines.count(), 2 * KEYS)?;
    let counts = lines.fold_by(|line| key(line), || 0u64, |count, _| count + 1, |a, b| a + b);
    run("fold_by", counts.filter(|(_, count)| *count == 2).count(), KEYS)?;
    run(
        "group_by",
        lines.group_by(|line| key(line)).to_bag().filter(|(_, group)| group.len() == 2).count(),
        KEYS,
    )?;
    let one_group = lines.group_by(|_| 0).map_groups(|_, lines| lines.count() as u64);
    run("group_by, all in one group", one_group.map(|(_, count)| count).sum(), 2 * KEYS)?;
    run("sort_by_key", lines.sort_by_key(|line| key(line)).count(), 2 * KEYS)
}
