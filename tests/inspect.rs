//! Seeing a graph without running it.

use tidemill::prelude::*;

use crate::support::*;

#[delayed]
fn double(n: u64) -> u64 {
    2 * n
}

#[delayed]
fn total(all: Vec<u64>) -> u64 {
    all.iter().sum()
}

#[test]
fn a_graph_lists_its_tasks_with_their_dependencies() {
    let runtime = roomy();
    let graph = runtime.scope(|| total(vec![double(1), double(double(2))]).graph()).unwrap();
    let tasks: Vec<_> = graph
        .tasks()
        .map(|task| (task.name(), Vec::from_iter(task.dependencies().map(|key| key.index))))
        .collect();
    let expected = [
        ("double", vec![]),
        ("double", vec![]),
        ("double", vec![1]),
        ("total", vec![0, 2]),
        ("result", vec![3]),
    ];
    assert_eq!((tasks, runtime.stats().tasks), (expected.into(), 0));
}

#[test]
fn a_picture_is_by_task_when_small_and_by_stage_when_large() {
    let dir = tempfile::tempdir().unwrap();
    let drawn = |calls: u64, name: &str| {
        let odd = delayed(|n: u64| n).name("<b> & \"quotes\"").call((0,));
        let lazy = total(Vec::from_iter((0..calls).map(|_| double(&odd))));
        roomy().scope(|| lazy.visualize(dir.path().join(name)))?;
        tidemill::Result::Ok(std::fs::read_to_string(dir.path().join(name))?)
    };
    let small = drawn(3, "small.dot").unwrap();
    assert!(
        small.matches("\"double\"").count() == 3 && small.matches("->").count() == 7,
        "{small}"
    );
    assert!(small.contains(r#""<b> & \"quotes\"""#));
    let large = drawn(5000, "large.dot").unwrap();
    assert!(large.contains("double\\n5000 tasks") && large.matches("->").count() == 3, "{large}");
    for calls in [3, 5000] {
        let svg = drawn(calls, "graph.svg").unwrap();
        assert!(
            svg.contains("<svg") && svg.contains(">double<") && svg.contains("&lt;b&gt; &amp; "),
            "{svg}"
        );
    }
    assert_mentions(&drawn(1, "graph.png").unwrap_err(), &["must end in .svg or .dot"]);
}

#[test]
fn everything_prints_a_summary_without_computing() {
    let runtime = limited("64MiB").build().unwrap();
    let bag = Bag::range(0..1000).map(|n| n.to_string());
    let explained = runtime
        .scope(|| (bag.frequencies().count(), Array::ones([9], DType::F32)?.sum(..)?).explain())
        .unwrap();
    for expected in
        ["memory a task", "MiB+", "range, map, frequencies", "merge by key, count", "sum"]
    {
        assert!(explained.contains(expected), "{explained}");
    }
    assert_eq!(bag.to_string(), "Bag<String>(`map`, 64 partitions)");
    assert_eq!(bag.take(1).to_string(), "Delayed<Vec<String>>(`take`)");
    assert!(
        double(1).to_string().starts_with("Delayed<u64>(`double` (created at tests/inspect.rs:")
    );
    assert_eq!(
        runtime.to_string(),
        "Runtime(threads scheduler, 2 threads, 0 B of 64 MiB leased, 0 B spilled, 0 jobs running)"
    );
    assert_eq!(runtime.stats().tasks, 0);
}

#[test]
fn a_notebook_gets_text_as_text_and_pictures_as_pictures() {
    let name = "<b>&\nEVCXR_END_CONTENT\n";
    let array = DataArray::new(name, ["x"], Array::arange(0.0, 9.0, 1.0).unwrap()).unwrap();
    let (kind, html) = array.to_mime();
    assert!(
        kind == "text/html" && html.contains("&#60;b&#62;&#38;") && !html.contains('\n'),
        "{html}"
    );
    let (kind, svg) = delayed(|| 1).name(name).call(()).graph().unwrap().to_mime();
    assert!(kind == "image/svg+xml" && !svg.contains("<b>") && !svg.contains('\n'), "{svg}");
    let (kind, png) = array.compute().unwrap().figure().unwrap().to_mime();
    assert!(kind == "image/png" && png.starts_with("iVBORw0KGgo"));
}
