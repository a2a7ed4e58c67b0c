//! What a task costs: `cargo bench --bench tasks [-- CASE]`.

use std::sync::OnceLock;
use std::time::Instant;

use serde::{Deserialize, Serialize};
use tidemill::runtime::spill::Content;
use tidemill::runtime::{Graph, Kernel, Link, Result, Runtime, Stage, Task, Wiring};

static FIRST_TASK: OnceLock<Instant> = OnceLock::new();

/// Sends on one more than the sum of its inputs.
#[derive(Serialize, Deserialize)]
struct Count {
    inputs: usize,
}

impl Kernel for Count {
    async fn run(&self, task: &mut Task) -> Result<()> {
        FIRST_TASK.get_or_init(Instant::now);
        let mut count = task.buffer("count", 8)?;
        count.typed_mut()[0] = 1u64;
        for chunk in (0..self.inputs).flat_map(|input| task.input(input)) {
            count.typed_mut::<u64>()[0] +=
                bytemuck::cast_slice::<_, u64>(task.pin(chunk)?.bytes())[0];
        }
        task.emit(0, Content::Bytes(count));
        Ok(())
    }
}

/// Counts `leaves` tasks, and the tree above them, through chunk messages.
fn tree(name: &str, leaves: u32, fan_in: u32) -> Result<()> {
    let runtime = Runtime::builder().memory_limit("256MiB").build()?;
    let began = Instant::now();
    let mut graph = Graph::new();
    let mut level = graph.add(Stage::new("leaf", leaves, Count { inputs: 0 }))?;
    while let tasks @ 2.. = graph.stage(level).tasks() {
        let next = Stage::new("sum", tasks.div_ceil(fan_in), Count { inputs: 1 });
        level = graph.add(next.input(level, Wiring::Row(Link::Groups(fan_in))))?;
    }
    let output = graph.keep(level);
    let results = runtime.start(graph).wait()?;
    let seconds = began.elapsed().as_secs_f64();

    let stats = runtime.stats();
    assert_eq!(results.pin(&results.get(output).chunks()[0])?.bytes(), stats.actors.to_ne_bytes());
    let (actors, messages) = (stats.actors, stats.chunk_messages);
    let each = seconds * 1e6 / actors as f64;
    println!("{name}: {actors} actors, {messages} messages, {seconds:.3} s, {each:.2} µs a task");
    if let Some(first) = FIRST_TASK.get().and_then(|first| first.checked_duration_since(began)) {
        println!("{name}: the first task started after {first:.2?}");
    }
    Ok(())
}

fn main() -> Result<()> {
    let wanted = std::env::args().skip(1).find(|word| !word.starts_with('-'));
    let cases =
        [("ten-million", 10_000_000, 16), ("million", 1_000_000, 16), ("pairs", 500_000, 2)];
    for (name, leaves, fan_in) in cases {
        if wanted.as_deref().is_none_or(|wanted| wanted == name) {
            tree(name, leaves, fan_in)?;
        }
    }
    Ok(())
}
