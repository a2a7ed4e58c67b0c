//! The command, killed or interrupted.

use std::os::unix::process::ExitStatusExt;
use std::process::Command;

use tidemill::prelude::*;

use crate::support::*;

#[test]
fn a_command_that_is_killed_again_and_again_gives_the_same_result() {
    let dir = tempfile::tempdir().unwrap();
    let x = DataArray::new("x", ["time", "place"], Random::new(1).normal([2000, 8000]).unwrap())
        .unwrap();
    roomy().scope(|| x.export(dir.path().join("in.nc"), false)).unwrap();
    for (words, ending) in [
        ("reduce in.nc --op p90 --dim time --out", "npy"),
        ("convert --chunks time=-1,place=50 in.nc", "zarr"),
    ] {
        let command = |out: &str| {
            let mut command = Command::new(env!("CARGO_BIN_EXE_tidemill"));
            command
                .args(words.split(' '))
                .arg(format!("{out}.{ending}"))
                .args(["--memory-limit", "160MiB"]);
            command.current_dir(&dir);
            command
        };
        assert!(command("unbroken").status().unwrap().success());
        let (saved, out) = (dir.path().join("saved"), dir.path().join(format!("resumed.{ending}")));
        let mut resumed = command("resumed");
        resumed.arg("--checkpoint").arg(&saved);
        for (signal, number) in [("KILL", 9), ("INT", 2), ("KILL", 9), ("TERM", 15)] {
            let status = stop_after_saving(&mut resumed, &saved, signal);
            assert!(status.signal() == Some(number) || status.success(), "{status}");
            if out.exists() {
                break;
            }
        }
        assert!(out.exists() || resumed.status().unwrap().success());
        assert_same_files(&dir.path().join(format!("unbroken.{ending}")), &out);
    }
}
