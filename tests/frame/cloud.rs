//! Inputs and outputs in a real S3 server. Each test has a network namespace to itself, so the server's
//! ports are free, and a request for instance metadata would go nowhere.

use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::{Command, Stdio};

use tidemill::prelude::*;
use tidemill::{Result, storage, worker_entry};

use crate::schedulers::{trips, weather};
use crate::servers::*;
use crate::support::*;
use crate::text;

const ENDPOINT: &str = "http://127.0.0.1:8333";
const KEYS: [(&str, &str); 3] =
    [("endpoint", ENDPOINT), ("access_key_id", "tide"), ("secret_access_key", "mill")];

/// Has the buckets `own`, which needs the keys, and `open`, which anyone may read.
fn s3() -> Option<(Server, tempfile::TempDir, File)> {
    let dir = is_in_own_network().then(|| tempfile::tempdir().unwrap())?;
    // Its parts talk through sockets with fixed names in /tmp, so two servers would mix.
    let turn = File::create(Path::new(env!("CARGO_TARGET_TMPDIR")).join("seaweedfs.lock")).unwrap();
    turn.lock().unwrap();
    let users = r#"{"identities": [
        {"name": "tests", "credentials": [{"accessKey": "tide", "secretKey": "mill"}], "actions": ["Admin", "Read", "Write", "List"]},
        {"name": "anonymous", "actions": ["Read:open", "List:open"]}
    ]}"#;
    std::fs::write(dir.path().join("users.json"), users).unwrap();
    let flags = "server -ip=127.0.0.1 -ip.bind=127.0.0.1 -dir=. -master.telemetry=false -master.electionTimeout=1s \
        -master.volumeSizeLimitMB=256 -volume.max=100 -s3 -s3.ip.bind=127.0.0.1 -s3.config=users.json \
        -s3.localSocket=s3.sock -filer.localSocket=filer.sock";
    let mut weed = Command::new("weed");
    weed.args(flags.split(' ')).current_dir(dir.path()).stdout(Stdio::null());
    let server = Server::start(&mut weed, &dir.path().join("log"))
        .ok()
        .or_else(|| skipped("it needs SeaweedFS"))?;
    let ask = |port: u16, request: String| {
        eventually(&request, || {
            let mut server = TcpStream::connect(("127.0.0.1", port)).ok()?;
            write!(server, "{request} HTTP/1.0\r\nContent-Length: 0\r\n\r\n").ok()?;
            // Only the status, since the S3 port stays open for two minutes after its answer.
            let status = BufReader::new(server).lines().next()?.ok()?;
            status.starts_with("HTTP/1.0 20").then_some(())
        })
    };
    // A write that has to wait for the server's first volumes may wait for ever.
    for collection in ["", "own", "open"] {
        ask(9333, format!("GET /vol/grow?count=4&collection={collection}"));
    }
    for bucket in ["own", "open"] {
        ask(8888, format!("POST /buckets/{bucket}/"));
        storage::configure(&format!("s3://{bucket}"), KEYS);
    }
    ask(8333, "GET /status".into());
    Some((server, dir, turn))
}

/// The names in a prefix. This server lists one that has been emptied for a while longer.
fn names(dir: &str) -> Result<Vec<String>> {
    let found = storage::list(dir.as_ref())?
        .into_iter()
        .filter(|(path, is_dir)| !is_dir || storage::is_dir(path));
    Ok(found.map(|(path, _)| path.file_name().unwrap().to_string_lossy().into()).collect())
}

/// Writes every format below `top`, and reads it back.
fn round_trip(top: &str) -> Result<()> {
    let (url, weather, trips) = (|name| format!("{top}/{name}"), weather()?, trips(300_000)?);
    (weather.to_zarr(url("t2m.zarr"))?, weather.to_netcdf(url("t2m.nc"))?).compute()?;
    let expected = roomy().compute(weather.data())?;
    for name in ["t2m.zarr", "t2m.nc", "*.nc"] {
        assert!(Dataset::open(url(name))?.var("t2m")?.data().compute()? == expected, "{name}");
    }
    let zones = trips.to_parquet(url("zones")).partition_by(["zone"])?;
    (trips.to_csv(url("trips 1.csv")), trips.to_parquet(url("trips.parquet")), zones).compute()?;
    let summary = |trips: DataFrame| {
        sql("select zone, sum(miles), max(note) from t group by 1 order by 1", [("t", &trips)])
    };
    let expected = text(&roomy().compute(summary(trips)?)?);
    for name in ["trips*.csv", "trips.parquet", "zones", "zones/**/*.parquet"] {
        assert_eq!(
            text(&summary(DataFrame::read(url(name), CsvOptions::default())?)?.compute()?),
            expected,
            "{name}"
        );
    }
    assert_eq!(names(top)?, ["t2m.nc", "t2m.zarr", "trips 1.csv", "trips.parquet", "zones"]);
    Ok(())
}

#[test]
fn every_format_is_written_and_read_on_every_scheduler() {
    worker_entry();
    let Some(_s3) = s3() else { return };
    let runtime = limited("512MiB").build().unwrap();
    for scheduler in [Scheduler::Sync, Scheduler::Threads, Scheduler::Processes] {
        runtime
            .with_scheduler(scheduler.clone())
            .scope(|| round_trip(&format!("s3://own/{scheduler}")))
            .unwrap();
    }
    let Some(dask) = Dask::start(&[]) else { return };
    let runtime = dask.client().shared_dir("s3://own/shared").build().unwrap();
    runtime.scope(|| round_trip("s3://own/cluster")).unwrap();
    drop(runtime);
    assert!(!storage::is_dir("s3://own/shared".as_ref()));
}

fn outputs() -> Result<()> {
    let (ones, twos) = (Array::ones([1000], DType::F64)?.rechunk(100)?, Array::full([10], 2.0)?);
    let total = |array: Result<Array>| array?.sum(..)?.compute()?.item::<f64>();
    (ones.to_zarr("s3://own/a.zarr")?, ones.to_npy("s3://own/a.npy")).compute()?;
    assert_mentions(&twos.to_zarr("s3://own/a.zarr")?.compute().unwrap_err(), &["exists already"]);
    assert_mentions(&twos.to_npy("s3://own/a.npy").compute().unwrap_err(), &["exists already"]);
    assert_mentions(
        &twos.to_zarr("s3://own")?.overwrite(true).compute().unwrap_err(),
        &["a key in a bucket"],
    );

    let failing = ones.map(|_: f64| -> f64 { panic!("halfway") });
    failing.to_zarr("s3://own/a.zarr")?.overwrite(true).compute().unwrap_err();
    assert_eq!(
        (total(Array::from_zarr("s3://own/a.zarr"))?, names("s3://own")?.len()),
        (1000.0, 2)
    );
    let stale = Array::from_npy("s3://own/a.npy");
    (
        twos.to_zarr("s3://own/a.zarr")?.overwrite(true),
        twos.to_npy("s3://own/a.npy").overwrite(true),
    )
        .compute()?;
    assert_eq!(
        (total(Array::from_zarr("s3://own/a.zarr"))?, names("s3://own/a.zarr/c")?.len()),
        (20.0, 1)
    );
    total(stale).unwrap_err();
    assert_mentions(
        &Array::from_npy("s3://own/b.npy").unwrap_err(),
        &["s3://own/b.npy", "No such file"],
    );

    let weather = Dataset::from(weather()?);
    weather.isel("time", 0..1000)?.to_zarr("s3://own/grown.zarr")?.compute()?;
    weather.isel("time", 1000..)?.append_to_zarr("s3://own/grown.zarr")?.compute()?;
    assert!(
        Dataset::open("s3://own/grown.zarr")?.var("t2m")?.data().compute()?
            == weather.var("t2m")?.data().compute()?
    );
    Ok(())
}

fn strangers() -> Result<()> {
    let (weather, trips) = (weather()?, trips(1000)?);
    (weather.to_zarr("s3://open/t2m.zarr")?, weather.to_netcdf("s3://open/t2m.nc")?).compute()?;
    (trips.to_csv("s3://open/trips.csv"), trips.to_parquet("s3://open/trips.parquet")).compute()?;

    // It would be asked first if metadata were, and the connection would be waiting here.
    let metadata = TcpListener::bind("127.0.0.1:0")?;
    let place = format!("http://{}", metadata.local_addr()?);
    for bucket in ["s3://own", "s3://open"] {
        storage::configure(bucket, [("endpoint", ENDPOINT), ("metadata_endpoint", &place)]);
    }
    storage::configure("gs://open", [("base_url", ENDPOINT), ("skip_signature", "true")]);
    assert_mentions(
        &Array::from_npy("s3://own/a.npy").unwrap_err(),
        &["s3://own/a.npy", "no credentials were given"],
    );
    for top in ["s3://open", "gs://open", &format!("{ENDPOINT}/open")] {
        for name in ["t2m.zarr", "t2m.nc"] {
            assert!(
                Dataset::open(Path::new(top).join(name))?.var("t2m")?.data().compute()?
                    == weather.data().compute()?,
                "{top}"
            );
        }
        for name in ["trips.csv", "trips.parquet"] {
            assert_eq!(
                DataFrame::read(Path::new(top).join(name), CsvOptions::default())?
                    .len()
                    .compute()?,
                1000
            );
        }
    }
    metadata.set_nonblocking(true)?;
    assert_eq!(metadata.accept().unwrap_err().kind(), std::io::ErrorKind::WouldBlock);
    Ok(())
}

#[test]
fn outputs_appear_whole_and_strangers_read_only_what_is_open() {
    let Some(_s3) = s3() else { return };
    roomy().scope(|| outputs().and_then(|()| strangers())).unwrap();

    #[cfg(feature = "cli")]
    {
        let mut command = Command::new(env!("CARGO_BIN_EXE_tidemill"));
        command.envs(KEYS.map(|(name, value)| (format!("AWS_{}", name.to_uppercase()), value)));
        let output = command.args(["info", "s3://own/grown.zarr"]).output().unwrap();
        assert!(String::from_utf8_lossy(&output.stdout).contains("1460"), "{output:?}");
    }
}
