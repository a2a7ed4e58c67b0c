//! Stands in for object storage in a build without it.

use std::fs::File;
use std::io;
use std::path::Path;

use crate::input::State;

fn absent<T>() -> io::Result<T> {
    Err(io::Error::new(io::ErrorKind::Unsupported, "a URL needs Tidemill's feature `cloud`"))
}

#[derive(Debug)]
pub enum Download {}

impl Download {
    pub fn new(_: &Path, _: State) -> io::Result<Self> {
        absent()
    }

    pub fn read_at(&self, _: &mut [u8], _: u64) -> io::Result<usize> {
        match *self {}
    }
}

pub fn head(_: &Path) -> io::Result<Option<State>> {
    absent()
}

pub fn list(_: &Path) -> io::Result<Vec<(String, bool)>> {
    absent()
}

pub fn list_all(_: &Path, _: usize) -> io::Result<Vec<(String, State)>> {
    absent()
}

pub fn read_at(_: &Path, _: &mut [u8], _: u64) -> io::Result<()> {
    absent()
}

pub fn upload(_: &Path, _: &File, _: bool) -> io::Result<()> {
    absent()
}

pub fn copy_below(_: &Path, _: &Path, _: &[String]) -> io::Result<()> {
    absent()
}

pub fn remove_below(_: &Path, _: &[String]) -> io::Result<()> {
    absent()
}

pub fn remove(_: &Path) -> io::Result<()> {
    absent()
}

pub fn remove_all(_: &Path) -> io::Result<()> {
    absent()
}
