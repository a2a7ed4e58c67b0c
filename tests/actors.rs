//! Every collection runs as task actors that exchange chunk messages.

use tidemill::prelude::*;

use crate::support::every_runtime;

/// The actors that computing `lazy` starts, and the chunk messages that they handle.
#[track_caller]
fn assert_counts(lazy: impl Lazy, actors: u64, chunk_messages: u64) {
    for runtime in every_runtime("16MiB") {
        let before = runtime.stats();
        runtime.compute(&lazy).unwrap();
        let after = runtime.stats();
        assert_eq!(after.tasks - before.tasks, actors);
        assert_eq!(after.actors - before.actors, actors);
        assert_eq!(after.chunk_messages - before.chunk_messages, chunk_messages);
    }
}

#[test]
fn arrays() {
    let x = Array::arange(0, 320, 1).unwrap().rechunk(10).unwrap();
    // 32 scans, a tree of 2 + 1 merges, and two tasks that allocate and fill the result.
    assert_counts((&x * 2 + 1).sum(..).unwrap(), 32 + 3 + 2, 32 + 2 + 2);
    // A second reduction adds its tree and its result, but no scan.
    assert_counts((x.sum(..).unwrap(), x.max(..).unwrap()), 32 + 2 * (3 + 2), 2 * (32 + 2 + 2));
}

#[test]
fn datasets() {
    let data = Array::ones([8, 3], DType::F32).unwrap().rechunk([2, -1]).unwrap();
    let variable = DataArray::new("t2m", ["time", "cell"], data).unwrap();
    assert_counts(variable.mean("time").unwrap(), 4 + 1 + 2, 4 + 2);
    // A selection is pushed into the scan, so the chunks outside it make no task.
    assert_counts(variable.isel("time", 2..6).unwrap().mean("time").unwrap(), 2 + 1 + 2, 2 + 2);
}

#[test]
fn delayed_calls() {
    let add = delayed(|a: u32, b: u32| a + b);
    let shared = add.call((1, 2));
    // Three calls, and the task that picks out the result.
    assert_counts(add.call((add.call((&shared, 3)), &shared)), 3 + 1, 3 + 1);
}

#[test]
fn bags() {
    let bag = Bag::from_sequence_in(0..100u32, 4).unwrap();
    // The chain is one task for each partition, and then one merge.
    assert_counts(bag.map(|n| n * 2).filter(|n| n % 3 == 0).count(), 4 + 1, 4);
    // Each of the four buckets gets all the runs in one message.
    assert_counts(bag.distinct().count(), 4 + 4 + 1, 4 + 4);
}
