//! Graphs that are built by hand: ports, attempts, growth, continuations, and stages as bytes.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, mpsc};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tidemill::runtime::spill::{ChunkRef, Content};
use tidemill::runtime::{
    Demand, Graph, Intake, Kernel, Link, Lists, Local, Outputs, Port, ProgressBar, Stage, Status,
    Task, Wiring,
};
use tidemill::{Error, ErrorKind, Result, Runtime};

use crate::support::*;

type Body = dyn Fn(&Task) -> Result<()> + Send + Sync;

#[derive(Serialize, Deserialize)]
struct Closure(Local<Box<Body>>);

impl Kernel for Closure {
    async fn run(&self, task: &mut Task) -> Result<()> {
        (self.0.0)(task)
    }
}

pub fn stage(
    name: &'static str,
    tasks: u32,
    body: impl Fn(&Task) -> Result<()> + Send + Sync + 'static,
) -> Stage {
    Stage::new(name, tasks, Closure(Local(Box::new(body))))
}

pub fn graph_of(stage: Stage) -> Graph {
    let mut graph = Graph::new();
    graph.add(stage).unwrap();
    graph
}

/// Sends `bytes` that start with `number`.
fn send(task: &Task, port: u32, number: u64, bytes: usize) -> Result<()> {
    let mut buffer = task.buffer("number", bytes)?;
    buffer.typed_mut().fill(number);
    task.emit(port, Content::Bytes(buffer));
    Ok(())
}

fn read(task: &Task, chunk: &ChunkRef) -> Result<u64> {
    Ok(bytemuck::cast_slice(task.pin(chunk)?.bytes())[0])
}

fn sum_of_inputs(task: &Task) -> Result<()> {
    send(task, 0, task.input(0).iter().map(|chunk| read(task, chunk)).sum::<Result<u64>>()?, 8)
}

fn numbers(runtime: &Runtime, mut graph: Graph, port: impl Into<Port>) -> Result<Vec<u64>> {
    let output = graph.keep(port);
    let results = runtime.start(graph).wait()?;
    let chunks = results.get(output).chunks().iter();
    chunks.map(|chunk| Ok(bytemuck::cast_slice(results.pin(chunk)?.bytes())[0])).collect()
}

#[test]
fn a_failed_attempt_leaves_no_output_on_any_port() {
    let flaky = stage("flaky", 3, |task| {
        let number = u64::from(task.index() * 10 + u32::from(task.attempt()));
        send(task, 1, number, 8)?;
        send(task, 0, 7, 8)?;
        send(task, 1, number + 100, 8)?;
        if task.attempt() < 2 { Err(Error::invalid("not yet")) } else { Ok(()) }
    });
    for runtime in every_runtime("1MiB") {
        let retried = |retries| {
            let mut graph = Graph::new();
            let stage = graph
                .add(flaky.clone().ports(2).demand(Demand { retries, ..Demand::default() }))?;
            numbers(&runtime, graph, stage.port(1))
        };
        assert_eq!(retried(2).unwrap(), [2, 102, 12, 112, 22, 122]);
        assert_mentions(&retried(1).unwrap_err(), &["of `flaky` failed 2 times: not yet"]);
    }
}

#[test]
fn a_task_may_send_more_than_fits_in_memory() {
    for runtime in every_runtime("8MiB") {
        let mut graph = Graph::new();
        let many = stage("many", 3, |task| (0..20).try_for_each(|n| send(task, 0, n, 2 << 20)));
        let many = graph.add(many.memory(2 << 20)).unwrap();
        let sums = stage("sum", 3, sum_of_inputs).input(many, Wiring::SAME).intake(Intake::InTurn);
        let sums = graph.add(sums).unwrap();
        assert_eq!(numbers(&runtime, graph, sums).unwrap(), [190; 3]);
        let stats = runtime.stats();
        assert_eq!(stats.spill.written_bytes > 0, runtime.memory_limit() == 8 << 20);
        assert!(stats.peak_leased_bytes <= runtime.memory_limit() + (64 << 10));
        assert_eq!((stats.leased_bytes, stats.spill.bytes), (0, 0));
    }
}

#[test]
fn a_task_that_is_refused_memory_runs_again_with_more() {
    let runtime = limited("8MiB").build().unwrap();
    let both_started = std::sync::Barrier::new(2);
    let greedy = stage("greedy", 2, move |task| {
        let _some = task.lease("some", 3 << 20)?;
        if task.attempt() == 0 {
            both_started.wait();
        }
        let more = task.lease("more", 4 << 20);
        if task.attempt() == 0 {
            both_started.wait();
        }
        more.and_then(|_| send(task, 0, task.attempt().into(), 8))
    });
    let mut graph = Graph::new();
    let greedy = graph.add(greedy.memory(3 << 20)).unwrap();
    assert_eq!(numbers(&runtime, graph, greedy).unwrap(), [1, 1]);
}

#[test]
fn a_graph_grows_by_what_its_data_turns_out_to_be() {
    // As many tasks as the first stage's numbers add up to, each sending 1, summed in two halves.
    let planner = stage("plan", 1, |task| {
        let count =
            task.input(0).iter().map(|chunk| read(task, chunk)).sum::<Result<u64>>()? as u32;
        let mut graph = Graph::new();
        let ones = graph.add(stage("ones", count, |task| send(task, 0, 1, 8)))?;
        let halves = Wiring::Row(Link::Groups(count.div_ceil(2)));
        let halves = graph.add(stage("halves", 2, sum_of_inputs).input(ones, halves))?;
        graph.keep(halves);
        let first_two = (0..).zip(task.input(0).iter().take(2).cloned()).collect();
        let given = graph.given("first two", Outputs::new(2, first_two));
        graph.keep(given);
        task.continue_with(graph)
    });
    for runtime in every_runtime("1MiB") {
        let mut graph = Graph::new();
        let counts = graph
            .add(stage("counts", 10, |task| send(task, 0, u64::from(task.index()) + 1, 8)))
            .unwrap();
        let grown = graph.continuation(planner.clone().input(counts, Wiring::All), 2, 2).unwrap();
        let joined = stage("join", 2, |task| {
            send(task, 0, 100 * read(task, &task.input(0)[0])? + read(task, &task.input(1)[0])?, 8)
        });
        let joined = graph
            .add(joined.input(grown.port(0), Wiring::SAME).input(grown.port(1), Wiring::SAME))
            .unwrap();
        assert_eq!(numbers(&runtime, graph, joined).unwrap(), [2801, 2702]);
    }
}

#[test]
fn tasks_that_no_result_reads_do_not_run() {
    let runtime = roomy();
    let mut graph = Graph::new();
    let all = graph.add(stage("all", 1000, |task| send(task, 0, task.index().into(), 8))).unwrap();
    let lists: Lists = [[3, 900]].into_iter().collect();
    let picked = stage("pick", 1, sum_of_inputs).input(all, Wiring::Row(Link::Lists(lists.into())));
    let picked = graph.add(picked).unwrap();
    assert_eq!(numbers(&runtime, graph, picked).unwrap(), [903]);
    assert_eq!(runtime.stats().actors, 3);
}

#[derive(Serialize, Deserialize)]
struct Multiples(u64);

impl Kernel for Multiples {
    async fn run(&self, task: &mut Task) -> Result<()> {
        send(task, 0, self.0 * u64::from(task.index()), 8)
    }
}

#[test]
#[allow(unsafe_code)]
fn a_stage_runs_in_another_process() {
    let multiples = |of| Stage::new("multiples", 4, Multiples(of));
    let Some(path) = child_argument() else {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, multiples(7).encode().unwrap()).unwrap();
        let local = stage("closure", 1, |_| Ok(())).encode().unwrap_err();
        assert_mentions(&local, &["cannot send `closure`", "cannot leave this process"]);
        return assert_passes(child(file.path()));
    };
    let mut bytes = std::fs::read(path).unwrap();
    // SAFETY: the parent test encoded them.
    let sent = unsafe { Stage::decode(&bytes) }.unwrap();
    let fingerprint = |stage: &Stage| tidemill::runtime::fingerprint::of(stage).unwrap();
    assert_eq!(fingerprint(&sent), fingerprint(&multiples(7)));
    assert_ne!(fingerprint(&sent), fingerprint(&multiples(8)));
    let mut graph = Graph::new();
    let sent = graph.add(sent).unwrap();
    assert_eq!(numbers(&roomy(), graph, sent).unwrap(), [0, 7, 14, 21]);

    bytes[20] ^= 1;
    // SAFETY: damage is detected before anything is decoded.
    assert_mentions(&unsafe { Stage::decode(&bytes) }.unwrap_err(), &["damaged"]);
}

/// A stage whose one task says that it has started, and then yields until it is cancelled.
fn endless(started: mpsc::Sender<()>) -> Stage {
    stage("endless", 1, move |task| {
        started.send(()).unwrap();
        loop {
            task.yield_now()?;
        }
    })
}

#[test]
fn a_kernel_that_yields_lets_a_small_job_pass_and_stops_when_cancelled() {
    let runtime = limited("16MiB").threads(1).build().unwrap();
    let (started, has_started) = mpsc::channel();
    let long = runtime.start(graph_of(endless(started)));
    has_started.recv().unwrap();

    let mut small = Graph::new();
    let answer = small.add(stage("small", 1, |task| send(task, 0, 42, 8))).unwrap();
    assert_eq!(numbers(&runtime, small, answer).unwrap(), [42]);
    assert_eq!(long.status(), Status::Running);
    long.cancel();
    assert_eq!(long.wait().unwrap_err().kind(), ErrorKind::Cancelled);
    assert_eq!(runtime.stats().leased_bytes, 0);
}

#[derive(Serialize, Deserialize)]
struct Never;

impl Kernel for Never {
    async fn run(&self, _: &mut Task) -> Result<()> {
        std::future::pending().await
    }
}

#[test]
fn a_kernel_that_waits_holds_no_permit_and_dropping_the_runtime_stops_it() {
    let runtime = limited("16MiB").threads(1).build().unwrap();
    runtime.start(graph_of(Stage::new("never", 2, Never))).detach();
    let (started, has_started) = mpsc::channel();
    runtime.start(graph_of(endless(started))).detach();
    has_started.recv().unwrap();
    drop(runtime);
    assert!(has_started.recv().is_err(), "the kernel, and its sender, are gone");
}

#[test]
fn ten_million_tasks_come_into_being_as_they_are_admitted() {
    // The code of this program takes half of that, so three bytes for each task would not fit.
    within_limit(limited("48MiB"), |runtime| {
        let ran = Arc::new(AtomicU64::new(0));
        let counter = ran.clone();
        let many = stage("many", 10_000_000, move |task| match counter.fetch_add(1, Relaxed) {
            300_000 => Err(Error::invalid("enough")),
            _ => send(task, 0, 1, 8),
        });
        let mut graph = Graph::new();
        let mut level = graph.add(many).unwrap();
        while let tasks @ 2.. = graph.stage(level).tasks() {
            let sums = stage("sum", tasks.div_ceil(16), sum_of_inputs);
            level = graph.add(sums.input(level, Wiring::Row(Link::Groups(16)))).unwrap();
        }
        assert_mentions(&numbers(runtime, graph, level).unwrap_err(), &["enough"]);
        assert!(ran.load(Relaxed) < 10_000_000);
    });
}

#[derive(Debug)]
struct Terminal(Mutex<mpsc::Sender<String>>);

impl indicatif::TermLike for Terminal {
    fn width(&self) -> u16 {
        100
    }
    fn move_cursor_up(&self, _: usize) -> std::io::Result<()> {
        Ok(())
    }
    fn move_cursor_down(&self, _: usize) -> std::io::Result<()> {
        Ok(())
    }
    fn move_cursor_right(&self, _: usize) -> std::io::Result<()> {
        Ok(())
    }
    fn move_cursor_left(&self, _: usize) -> std::io::Result<()> {
        Ok(())
    }
    fn write_line(&self, line: &str) -> std::io::Result<()> {
        self.write_str(line)
    }
    fn write_str(&self, text: &str) -> std::io::Result<()> {
        self.0.lock().send(text.into()).map_err(std::io::Error::other)
    }
    fn clear_line(&self) -> std::io::Result<()> {
        Ok(())
    }
    fn flush(&self) -> std::io::Result<()> {
        Ok(())
    }
}

#[test]
fn the_progress_bar_shows_time_left_memory_and_spill() {
    let (screen, drawn) = mpsc::channel();
    let runtime =
        limited("16MiB").observer(ProgressBar::on(Terminal(screen.into()))).build().unwrap();
    let (started, _has_started) = mpsc::channel();
    let mut graph = graph_of(stage("quick", 3, |_| Ok(())));
    graph.add(endless(started)).unwrap();
    let _job = runtime.start(graph);
    let line = drawn.iter().find(|line| line.contains("75%") && line.contains("memory")).unwrap();
    assert!(line.contains(" left, memory ") && line.contains("of 16 MiB, 0 B spilled"), "{line}");
}
