//! Bags against plain iterators, with ample and with scarce memory.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use serde::{Deserialize, Serialize};
use tidemill::prelude::*;

use crate::support::*;

fn sorted<T: Ord>(mut items: Vec<T>) -> Vec<T> {
    items.sort();
    items
}

fn grouped<K: Ord, T>(
    items: impl IntoIterator<Item = T>,
    key: impl Fn(&T) -> K,
) -> Vec<(K, Vec<T>)> {
    let mut groups = BTreeMap::<K, Vec<T>>::new();
    items.into_iter().for_each(|item| groups.entry(key(&item)).or_default().push(item));
    groups.into_iter().collect()
}

#[test]
fn random_bags_agree_with_iterators() {
    let runtimes = every_runtime("8MiB");
    for seed in 0..60 {
        let (runtime, random) = (&runtimes[seed as usize % 4], &mut fastrand::Rng::with_seed(seed));
        let (len, keys) =
            (random.choice([0, 1, 7, 300, 3000]).unwrap(), random.choice([1, 5, 2000]).unwrap());
        let items: Vec<(i32, String)> =
            (0..len).map(|at| (random.i32(0..keys) - 2, at.to_string())).collect();
        let bag = Bag::from_sequence_in(items.clone(), random.usize(1..40)).unwrap();
        let bag = match seed % 3 {
            0 => bag.repartition(random.usize(1..9)),
            1 => runtime.persist(&bag).unwrap(),
            _ => Bag::from_delayed(bag.to_delayed()),
        };
        runtime.scope(|| {
            let chain = bag
                .filter(|(key, _)| key % 2 == 0)
                .flat_map(|(_, text)| [text.clone(), text])
                .map_partitions(|all| all);
            let expected = items
                .iter()
                .filter(|(key, _)| key % 2 == 0)
                .flat_map(|(_, text)| [text.clone(), text.clone()]);
            assert_eq!(chain.compute().unwrap(), Vec::from_iter(expected));

            let (numbers, plain) =
                (bag.filter_map(|(key, _)| Some(key)), || items.iter().map(|(key, _)| *key));
            let sum = plain().map(i64::from).sum::<i64>();
            let got =
                (numbers.count(), numbers.sum(), numbers.min(), numbers.max(), numbers.mean())
                    .compute()
                    .unwrap();
            assert_eq!((got.0, got.1, got.2, got.3), (len, sum, plain().min(), plain().max()));
            assert_eq!(got.4.to_string(), (sum as f64 / len as f64).to_string());
            let joined = bag.fold(String::new, |all, (_, text)| all + &text, |a, b| a + &b);
            assert_eq!(
                joined.compute().unwrap(),
                String::from_iter(items.iter().map(|(_, text)| &**text))
            );

            let groups = grouped(items.clone(), |(key, _)| *key);
            assert_eq!(sorted(bag.group_by(|(key, _)| *key).to_bag().compute().unwrap()), groups);
            let push = |all: Vec<_>, item| [all, vec![item]].concat();
            let folded = bag.fold_by(|(key, _)| *key, Vec::new, push, |a, b| [a, b].concat());
            assert_eq!(sorted(folded.compute().unwrap()), groups);
            let (distinct, counts) = (numbers.distinct(), numbers.frequencies()).compute().unwrap();
            assert_eq!(sorted(distinct), Vec::from_iter(groups.iter().map(|(key, _)| *key)));
            assert_eq!(
                sorted(counts),
                Vec::from_iter(groups.iter().map(|(key, all)| (*key, all.len() as u64)))
            );

            let mut by_key = items.clone();
            by_key.sort_by_key(|(key, _)| -key);
            assert_eq!(bag.sort_by_key(|(key, _)| -key).compute().unwrap(), by_key);
            for count in [0, 3, 500] {
                let (top, first) =
                    (bag.top_k(count, |(key, _)| *key), bag.take(count)).compute().unwrap();
                assert_eq!(
                    (&*top, &*first),
                    (&by_key[..count.min(items.len())], &items[..count.min(items.len())])
                );
            }

            let others = [-2, 0, 0, 2, 9999];
            let pairs = items.iter().flat_map(|item| {
                others.iter().filter(|other| **other == item.0).map(|other| (item.clone(), *other))
            });
            let joined = bag.join(&Bag::from_sequence(others), |(key, _)| *key, |other| *other);
            assert_eq!(sorted(joined.compute().unwrap()), sorted(pairs.collect()));
        });
    }
}

#[test]
fn keyed_operations_give_the_same_answers_when_they_spill() {
    let items = Bag::range(0..300_000).map(|n| (n * 7919 % 100_000, format!("{n:030}")));
    let in_order =
        |all: &mut dyn Iterator<Item = (u64, String)>| all.map(|(_, text)| text).is_sorted();
    let ordered_digest = |bag: Bag<(u64, String)>| {
        let step = |(sum, len): (u64, u64), (key, text): (u64, String)| {
            (sum + len * (key ^ text.parse::<u64>().unwrap()), len + 1)
        };
        bag.repartition(1).fold(|| (0, 0), step, |a, _| a)
    };
    let lazy = [
        items
            .fold_by(|(key, _)| *key, String::new, |all, (_, text)| all + &text, |a, b| a + &b)
            .filter(|(_, all)| all[..30] < all[60..])
            .count(),
        items
            .group_by(|(key, _)| key % 2)
            .map_groups(move |_, all| in_order(all))
            .filter(|(_, sorted)| *sorted)
            .count(),
        ordered_digest(items.sort_by_key(|(key, _)| key / 90_000)).map(|(digest, _)| digest),
        Bag::range(0..3).join(&items, |_| 0, |_| 0).count(),
        items.join(&items, |(key, _)| *key, |(key, _)| *key).count(),
    ];
    let expected = roomy().compute(&lazy[..]).unwrap();
    assert_eq!(
        [expected[0], expected[1], expected[3], expected[4]],
        [100_000, 2, 900_000, 900_000]
    );
    for (lazy, expected) in lazy.iter().zip(expected) {
        let tight = limited("2MiB").build().unwrap();
        assert_eq!(tight.compute(lazy).unwrap(), expected);
        assert!(tight.stats().spill.written_bytes > 0 && tight.stats().spill.bytes == 0);
    }
}

#[test]
fn keys_whose_hashes_collide_stay_apart() {
    #[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
    struct Careless(u64);
    impl std::hash::Hash for Careless {
        fn hash<H: std::hash::Hasher>(&self, _: &mut H) {}
    }
    let groups = Bag::range(0..30).group_by(|n| Careless(n % 4)).to_bag();
    assert_eq!(sorted(roomy().compute(groups).unwrap()), grouped(0..30, |n| Careless(n % 4)));
}

#[test]
fn take_looks_through_partitions_until_it_has_enough_and_no_further() {
    for runtime in every_runtime("1MiB") {
        let sevens = Bag::from_sequence_in(1..=30, 10).unwrap().filter(|n| n % 7 == 0);
        assert_eq!(runtime.compute(sevens.take(3)).unwrap(), [7, 14, 21]);

        let seen = Arc::new(AtomicU64::new(0));
        let counter = seen.clone();
        let endless = Bag::range(0..1 << 32).map(move |_| counter.fetch_add(1, SeqCst));
        assert_eq!((runtime.compute(endless.take(5)).unwrap().len(), seen.load(SeqCst)), (5, 5));
    }
}

#[test]
fn a_bag_that_several_read_runs_once() {
    let calls = Arc::new(AtomicU64::new(0));
    let counter = calls.clone();
    let numbered = Bag::range(0..1000).map(move |_| counter.fetch_add(1, SeqCst));
    let groups = numbered.group_by(|n| n % 2);
    let sizes = groups.map_groups(|_, all| all.count());
    let (all, sum, sizes, count) =
        roomy().compute((&numbered, numbered.sum(), sizes, groups.to_bag().count())).unwrap();
    assert_eq!(
        (calls.load(SeqCst), all.len(), sum, sorted(sizes), count),
        (1000, 1000, 499_500, vec![(0, 500), (1, 500)], 2)
    );
}

#[test]
fn numbers_are_added_wide_and_nan_comes_last() {
    roomy().scope(|| {
        assert_eq!(Bag::from_sequence([100i8; 3]).sum().compute().unwrap(), 300);
        assert_mentions(
            &Bag::from_sequence([u64::MAX; 2]).sum().compute().unwrap_err(),
            &["does not fit in 64 bits"],
        );
        let floats = Bag::from_sequence([f64::NAN, 2.0, -1.0]);
        let got = (floats.min(), floats.max(), floats.top_k(2, |x| *x), floats.sort_by_key(|x| *x))
            .compute()
            .unwrap();
        assert_eq!(format!("{got:?}"), "(Some(-1.0), Some(2.0), [2.0, -1.0], [-1.0, 2.0, NaN])");
    });
}

#[test]
fn a_sample_is_about_its_fraction_and_repeats() {
    let sample = |seed| Bag::range(0..100_000).sample(0.1, seed);
    let samples = every_runtime("8MiB").map(|runtime| runtime.compute(sample(1)).unwrap());
    assert!(
        samples.iter().all(|other| *other == samples[0])
            && (9_600..10_400).contains(&samples[0].len())
    );
    assert_ne!(roomy().compute(sample(2)).unwrap(), samples[0]);
}

#[test]
fn what_cannot_be_done_is_an_error_that_says_why() {
    let (runtime, bag) = (limited("4MiB").build().unwrap(), Bag::range(0..2_000_000));
    assert_mentions(
        &runtime.compute(&bag).unwrap_err(),
        &["the result needs", "write it to a file"],
    );
    assert_mentions(
        &runtime.compute(bag.group_by(|_| 0).to_bag().count()).unwrap_err(),
        &["needs", "of memory"],
    );
    assert_mentions(&runtime.compute(bag.repartition(0)).unwrap_err(), &["partitions, not 0"]);
    assert_mentions(&runtime.compute(bag.sample(1.5, 0)).unwrap_err(), &["a fraction of 1.5"]);
    assert_mentions(
        &runtime.compute(bag.map(Local).sort_by_key(|n| n.0).count()).unwrap_err(),
        &["cannot serialize"],
    );
    assert_mentions(
        &runtime.compute(bag.try_map(u8::try_from).count()).unwrap_err(),
        &["try_map", "out of range"],
    );

    let chain = |len| (0..len).fold(Bag::range(0..1), |bag, _| bag.map(|n| n + 1));
    assert_eq!(runtime.compute(chain(400)).unwrap(), [400]);
    assert_mentions(&runtime.compute(chain(100_000)).unwrap_err(), &["400 operations in a row"]);
}
