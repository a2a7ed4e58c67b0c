//! Object storage, by calls that wait. A task that reads lends its permit meanwhile.

use std::fs::File;
use std::io;
use std::path::Path;

use parking_lot::Mutex;
use tidemill_cloud::{Body, Object, Version};
use tidemill_spill::Lease;

use super::Keys;
use crate::Error;
use crate::engine::{Seat, wait_for_io, wait_to_the_end};
use crate::input::State;

/// A request is for at least this much, and for more the longer a reader has gone on in order.
const REQUEST_BYTES: std::ops::Range<u64> = 64 << 10..64 << 20;
/// A reader may skip this far ahead, or go back this far, within one request.
const SKIP_BYTES_MAX: u64 = 128 << 10;
const KEPT_BYTES: usize = 16 << 10;
/// One for each of a table's columns that are read side by side.
const CURSORS_MAX: usize = 16;
/// What the HTTP client buffers for one response.
const RESPONSE_BYTES: u64 = 512 << 10;

fn object(path: &Path) -> io::Result<Object> {
    let url = path.to_str().ok_or_else(|| io::Error::other("a URL must be UTF-8"))?;
    Object::at(url, Keys::of(url).as_deref())
}

fn wait<T>(request: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    wait_for_io(request).map_err(io::Error::other)?
}

fn charge(name: &'static str, bytes: u64) -> Option<Lease> {
    Seat::current().map(|seat| seat.job.account.charge(name, bytes))
}

fn state(Version { len, modified, tag }: Version) -> State {
    State::of_object(len, modified, xxhash_rust::xxh3::xxh3_64(tag.unwrap_or_default().as_bytes()))
}

/// An object that is read by ranges, as it was when it was first looked at.
pub struct Download {
    object: Object,
    state: State,
    /// The latest come last.
    cursors: Mutex<Vec<Cursor>>,
}

/// A response that has been read up to some place.
struct Cursor {
    body: Body,
    /// The last bytes that came, and where they end.
    seen: Vec<u8>,
    at: u64,
    /// Where the reader began to go in order, and where the response ends.
    span: std::ops::Range<u64>,
    _lease: Option<Lease>,
}

impl Cursor {
    fn has(&self, offset: u64) -> bool {
        (self.at - self.seen.len() as u64..=(self.at + SKIP_BYTES_MAX).min(self.span.end))
            .contains(&offset)
    }

    /// Fills as much of `bytes` as the response has.
    async fn read(&mut self, bytes: &mut [u8], offset: u64) -> io::Result<usize> {
        let (end, mut done) = (self.span.end.min(offset + bytes.len() as u64), 0);
        loop {
            if let Some(ahead) = self.at.checked_sub(offset + done as u64) {
                let part = &self.seen[self.seen.len() - ahead as usize..];
                let len = part.len().min(bytes.len() - done);
                bytes[done..][..len].copy_from_slice(&part[..len]);
                done += len;
            }
            if offset + done as u64 == end {
                return Ok(done);
            }
            let piece = self.body.next().await?.ok_or(io::ErrorKind::ConnectionAborted)?;
            self.seen.drain(..self.seen.len().saturating_sub(KEPT_BYTES));
            self.seen.extend_from_slice(&piece);
            self.at += piece.len() as u64;
            // A connection is used again only if its response was seen to end.
            if self.at >= self.span.end {
                self.body.next().await?;
            }
        }
    }
}

impl Download {
    pub fn new(path: &Path, state: State) -> io::Result<Self> {
        Ok(Self { object: object(path)?, state, cursors: Mutex::default() })
    }

    async fn request(&self, offset: u64, len: usize, began: u64) -> io::Result<Cursor> {
        let ahead = (2 * (offset - began)).clamp(REQUEST_BYTES.start, REQUEST_BYTES.end);
        let end = self.state.len().min(offset + ahead.max(len as u64));
        let (version, body) = self.object.get(offset..end).await?;
        if state(version) != self.state {
            return Err(io::Error::other("it has changed since it was opened; open it again"));
        }
        let _lease = charge("download", RESPONSE_BYTES.min(2 * (end - offset)));
        Ok(Cursor { body, seen: Vec::new(), at: offset, span: began..end, _lease })
    }

    /// Reads at least one byte, unless it is at the end.
    pub fn read_at(&self, bytes: &mut [u8], offset: u64) -> io::Result<usize> {
        if offset >= self.state.len() || bytes.is_empty() {
            return Ok(0);
        }
        let mut cursors = self.cursors.lock();
        let near =
            cursors.iter().rposition(|cursor| cursor.has(offset)).map(|at| cursors.remove(at));
        drop(cursors);
        let (cursor, len) = wait(async {
            let mut began = offset;
            if let Some(mut cursor) = near {
                // One that has waited too long for its reader has been closed, which is no failure.
                match cursor.read(bytes, offset).await {
                    Ok(len @ 1..) => return Ok((cursor, len)),
                    _ => began = cursor.span.start.min(offset),
                }
            }
            let mut cursor = self.request(offset, bytes.len(), began).await?;
            cursor.read(bytes, offset).await.map(|len| (cursor, len))
        })
        // Readers tell a file's damage from the failure to read it by this type.
        .map_err(|cause| io::Error::other(Error::from(cause)))?;
        let mut cursors = self.cursors.lock();
        if cursors.len() == CURSORS_MAX {
            cursors.remove(0);
        }
        cursors.push(cursor);
        Ok(len)
    }
}

impl std::fmt::Debug for Download {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Download({} bytes)", self.state.len())
    }
}

pub fn head(path: &Path) -> io::Result<Option<State>> {
    match wait(object(path)?.head()) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(None),
        found => found.map(state).map(Some),
    }
}

pub fn list(dir: &Path) -> io::Result<Vec<(String, bool)>> {
    wait(object(dir)?.list())
}

pub fn list_all(dir: &Path, count_max: usize) -> io::Result<Vec<(String, State)>> {
    let found = wait(object(dir)?.list_all(count_max))?;
    Ok(found.into_iter().map(|(name, version)| (name, state(version))).collect())
}

/// Fills `bytes` by one request, from an object that never changes.
pub fn read_at(path: &Path, mut bytes: &mut [u8], offset: u64) -> io::Result<()> {
    if bytes.is_empty() {
        return Ok(());
    }
    wait(async {
        let mut body = object(path)?.get(offset..offset + bytes.len() as u64).await?.1;
        while let Some(piece) = body.next().await? {
            io::Write::write_all(&mut bytes, &piece)?;
        }
        if bytes.is_empty() { Ok(()) } else { Err(io::ErrorKind::UnexpectedEof.into()) }
    })
}

pub fn upload(path: &Path, file: &File, overwrite: bool) -> io::Result<()> {
    let _lease = charge("upload", Object::upload_bytes(file.metadata()?.len()));
    wait(object(path)?.upload(file, overwrite))
}

// What follows finishes or tidies up, so a job's cancellation does not stop it.

pub fn copy_below(from: &Path, to: &Path, names: &[String]) -> io::Result<()> {
    wait_to_the_end(object(from)?.copy_below(&object(to)?, names))
}

pub fn remove_below(dir: &Path, names: &[String]) -> io::Result<()> {
    wait_to_the_end(object(dir)?.remove_below(names))
}

pub fn remove(path: &Path) -> io::Result<()> {
    wait_to_the_end(object(path)?.remove())
}

pub fn remove_all(dir: &Path) -> io::Result<()> {
    let found = wait_to_the_end(object(dir)?.list_all(usize::MAX))?;
    remove_below(dir, &Vec::from_iter(found.into_iter().map(|(name, _)| name)))
}
