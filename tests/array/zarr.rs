//! Zarr stores, against zarr-python in both directions.

use std::path::Path;

use tidemill::array::zarr::{Compression, Entry, Options, Version, save_group};
use tidemill::prelude::*;

use crate::support::*;

/// Checks each store that a script listed against the `.npy` that it wrote of zarr-python's reading.
fn check_listed(dir: &Path) -> usize {
    let list = std::fs::read_to_string(dir.join("stores.txt")).unwrap();
    for (at, store) in list.lines().enumerate() {
        let (got, right) = (
            Array::from_zarr(dir.join(store)).unwrap(),
            Array::from_npy(dir.join(format!("{at}.npy"))).unwrap(),
        );
        let (got, right) = roomy().compute((got, right)).unwrap();
        assert_eq!((got.dtype(), got.shape()), (right.dtype(), right.shape()), "{store}");
        assert!(got.bytes() == right.bytes(), "{store}: {got} instead of {right}");
    }
    list.lines().count()
}

#[test]
fn real_stores_read_as_in_zarr_python() {
    let (Some(data), dir) = (shared_data(), tempfile::tempdir().unwrap()) else { return };
    std::os::unix::fs::symlink(data.join("zarr"), dir.path().join("real")).unwrap();
    if python("zarr_stores.py", dir.path()).is_some() {
        assert!(check_listed(dir.path()) > 50);
    }
}

#[test]
fn every_layout_that_zarr_python_writes_is_read() {
    let dir = tempfile::tempdir().unwrap();
    if python("zarr_stores.py", dir.path()).is_some() {
        assert!(check_listed(dir.path()) > 25);
    }
}

#[test]
fn zarr_python_reads_ours() {
    let (dir, runtime) = (tempfile::tempdir().unwrap(), limited("16MiB").build().unwrap());
    let base = Random::new(1)
        .integers(0..100, [23, 40, 7])
        .unwrap()
        .rechunk([vec![3, 0, 20], vec![40], vec![6, 1]])
        .unwrap();
    let shapes = [base.clone(), base.slice(s![0, 0, 0]).unwrap(), base.slice(s![..0]).unwrap()];
    let compressions = [Compression::None, Compression::Zstd(3), Compression::Blosc(5)];
    for at in 0..78 {
        let (x, version) = (
            shapes[[0, 0, 0, 0, 0, 1, 2][at % 7]].astype(DType::ALL[at % 13]),
            [Version::V2, Version::V3][at % 2],
        );
        let (chunks, sharded) =
            (if at % 5 == 0 { Chunk::Auto } else { 5.into() }.into(), at % 4 == 1);
        let options = Options {
            version,
            compression: compressions[at % 3],
            chunks,
            shards: sharded.then(|| vec![15; x.ndim()]),
        };
        let path = dir.path().join(format!("{at}.zarr"));
        runtime
            .compute((
                x.to_zarr_with(&path, options).unwrap(),
                x.to_npy(path.with_extension("npy")),
            ))
            .unwrap();
        assert_eq!(Array::from_zarr(&path).unwrap().compute().unwrap(), x.compute().unwrap());
    }
    for (name, version) in [("v2.group", Version::V2), ("v3.group", Version::V3)] {
        let attributes = [("title".to_owned(), "Größe \"1\"".into())].into_iter().collect();
        runtime
            .compute(
                save_group(
                    dir.path().join(name),
                    version,
                    attributes,
                    vec![Entry::new("a b", base.clone())],
                )
                .unwrap(),
            )
            .unwrap();
    }
    python("check_zarr.py", dir.path());
}

#[test]
fn a_store_appears_whole_and_replaces_only_a_store() {
    let dir = tempfile::tempdir().unwrap();
    let (path, x) =
        (dir.path().join("x.zarr"), Array::arange(0, 100, 1).unwrap().rechunk(10).unwrap());
    let read = || Array::from_zarr(&path).unwrap();
    x.to_zarr(&path).unwrap().compute().unwrap();
    assert_mentions(&x.to_zarr(&path).unwrap().compute().unwrap_err(), &["exists already"]);
    let failing = x.map(|x: i32| if x == 77 { panic!("not this one") } else { -x });
    let runtime = roomy();
    assert_mentions(
        &runtime.compute(failing.to_zarr(&path).unwrap().overwrite(true)).unwrap_err(),
        &["not this one"],
    );
    drop(runtime);
    assert_eq!(read().compute().unwrap(), x.compute().unwrap());

    let old = read();
    (old.slice(s![..5]).unwrap() * 2).to_zarr(&path).unwrap().overwrite(true).compute().unwrap();
    assert_eq!(read().compute().unwrap(), vec![0, 2, 4, 6, 8].into());
    assert_mentions(&old.compute().unwrap_err(), &["has changed"]);
    assert_eq!(dir.path().read_dir().unwrap().count(), 1);
    assert_mentions(
        &x.to_zarr(dir.path()).unwrap().overwrite(true).compute().unwrap_err(),
        &["never replaced"],
    );
    assert_mentions(&Array::from_zarr(dir.path()).unwrap_err(), &["not a Zarr store"]);
}

#[test]
fn damage_is_an_error_and_never_a_panic() {
    let (dir, runtime, random) = (
        tempfile::tempdir().unwrap(),
        limited("64MiB").build().unwrap(),
        &mut fastrand::Rng::with_seed(1),
    );
    let x = Array::arange(0, 600, 1).unwrap().reshape([20, 30]).unwrap();
    let stores = [
        (Version::V3, Compression::Zstd(1), None, ["zarr.json", "c/0/0"]),
        (Version::V3, Compression::Blosc(5), Some(vec![20, 20]), ["zarr.json", "c/0/0"]),
        (Version::V2, Compression::Blosc(5), None, [".zarray", "0.0"]),
    ];
    for (at, (version, compression, shards, files)) in stores.into_iter().enumerate() {
        let path = dir.path().join(at.to_string());
        runtime
            .compute(
                x.to_zarr_with(&path, Options { version, compression, chunks: 10.into(), shards })
                    .unwrap(),
            )
            .unwrap();
        let read =
            || Array::from_zarr(&path).and_then(|x| runtime.compute(x.slice(s![..99, ..99])?));
        for file in files.map(|file| path.join(file)) {
            let good = std::fs::read(&file).unwrap();
            for _ in 0..400 {
                let (mut bad, at) = (good.clone(), random.usize(..good.len()));
                let byte = if random.bool() { random.u8(..) } else { random.u8(b'0'..=b'9') };
                match random.u8(..3) {
                    0 => bad.insert(at, byte),
                    1 => _ = bad.remove(at),
                    _ => bad[at] = byte,
                }
                std::fs::write(&file, bad).unwrap();
                let _ = read().inspect_err(|error| {
                    assert_ne!(error.kind(), tidemill::ErrorKind::Panic, "{error}")
                });
            }
            std::fs::write(&file, &good[..good.len() / 2]).unwrap();
            assert_mentions(&read().unwrap_err(), &[file.to_str().unwrap()]);
            std::fs::write(&file, good).unwrap();
        }
    }
}
