//! Tidemill's inputs and outputs in object storage: `s3://`, `gs://`, `https://` and `http://`.
//!
//! This is a thin layer over `object_store`, which Tidemill's runtime uses if it has the feature `cloud`.
//! Its futures run on any executor, since they bring their own reactor along.

mod stores;

use std::fs::File;
use std::future::poll_fn;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::pin::pin;
use std::sync::{Arc, LazyLock};

use bytes::Bytes;
use futures::stream::{self, BoxStream, StreamExt, TryStreamExt};
use object_store::path::Path;
use object_store::{GetOptions, ObjectMeta, ObjectStore, ObjectStoreExt, PutMode};

/// An upload sends so many parts of this size at once. A file has at most 10,000.
const PART_BYTES: u64 = 8 << 20;
const PARTS_AT_ONCE: usize = 2;
const COPIES_AT_ONCE: usize = 32;

/// An object, or a prefix of objects.
#[derive(Debug, Clone)]
pub struct Object {
    store: Arc<dyn ObjectStore>,
    key: Path,
    /// Whether the store is one that takes credentials, and has none.
    is_anonymous: bool,
}

/// What tells one content of an object from the next.
#[derive(Debug, Clone)]
pub struct Version {
    /// Its size in bytes.
    pub len: u64,
    /// When it was written, in seconds.
    pub modified: i64,
    /// The store's own tag for it.
    pub tag: Option<String>,
}

impl From<ObjectMeta> for Version {
    fn from(meta: ObjectMeta) -> Self {
        Self { len: meta.size, modified: meta.last_modified.timestamp(), tag: meta.e_tag }
    }
}

/// The bytes of a range, as they come.
pub struct Body(BoxStream<'static, object_store::Result<Bytes>>);

/// Polls `work` with the timers and sockets of a thread that this crate starts for them.
async fn driven<T>(work: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    static REACTOR: LazyLock<io::Result<tokio::runtime::Runtime>> = LazyLock::new(|| {
        let mut builder = tokio::runtime::Builder::new_multi_thread();
        builder.worker_threads(2).thread_name("object-storage").enable_all().build()
    });
    let reactor =
        REACTOR.as_ref().map_err(|cause| io::Error::new(cause.kind(), cause.to_string()))?;
    // A caller on a thread of its own tokio runtime blocks that, so it must never be asked to yield.
    let mut work = pin!(tokio::task::unconstrained(work));
    poll_fn(|context| {
        let _inside = reactor.enter();
        work.as_mut().poll(context)
    })
    .await
}

impl Body {
    /// The next piece, or `None` at the end.
    ///
    /// # Errors
    /// If the connection fails.
    pub async fn next(&mut self) -> io::Result<Option<Bytes>> {
        let broken = |cause| io::Error::new(io::ErrorKind::ConnectionAborted, cause);
        driven(async { self.0.try_next().await.map_err(broken) }).await
    }
}

#[allow(
    clippy::missing_errors_doc,
    reason = "each fails if the store refuses, or cannot be reached"
)]
impl Object {
    fn failed(&self, cause: object_store::Error) -> io::Error {
        use object_store::Error::*;
        match cause {
            NotFound { .. } => io::Error::new(io::ErrorKind::NotFound, "there is no such object"),
            AlreadyExists { .. } => {
                io::Error::new(io::ErrorKind::AlreadyExists, "it exists already")
            }
            _ if self.is_anonymous && cause.to_string().contains("403") => io::Error::new(
                io::ErrorKind::PermissionDenied,
                format!(
                    "no credentials were given, and instance metadata is not asked unless you opt in: {cause}"
                ),
            ),
            PermissionDenied { .. } | Unauthenticated { .. } => {
                io::Error::new(io::ErrorKind::PermissionDenied, cause.to_string())
            }
            // As text, since `object_store` has retried whatever may pass.
            _ => io::Error::other(cause.to_string()),
        }
    }

    async fn ask<T>(
        &self,
        request: impl Future<Output = object_store::Result<T>>,
    ) -> io::Result<T> {
        driven(async { request.await.map_err(|cause| self.failed(cause)) }).await
    }

    /// The key of what is below this prefix, under a name that may have slashes.
    fn below(&self, name: &str) -> object_store::Result<Path> {
        Ok(Path::parse(format!("{}/{name}", self.key))?)
    }

    fn name_of(&self, key: &Path) -> String {
        key.as_ref()[self.key.as_ref().len()..].trim_start_matches('/').into()
    }

    /// The object as it is now.
    pub async fn head(&self) -> io::Result<Version> {
        if self.key.as_ref().is_empty() && !self.store.to_string().starts_with("Http") {
            return Err(io::Error::new(io::ErrorKind::NotFound, "a bucket is no object"));
        }
        self.ask(self.store.head(&self.key)).await.map(Into::into)
    }

    /// Starts reading a range of it.
    pub async fn get(&self, range: Range<u64>) -> io::Result<(Version, Body)> {
        let options = GetOptions { range: Some(range.into()), ..GetOptions::default() };
        let found = self.ask(self.store.get_opts(&self.key, options)).await?;
        Ok((found.meta.clone().into(), Body(found.into_stream())))
    }

    /// The names directly below this prefix, each with whether it is a prefix itself.
    pub async fn list(&self) -> io::Result<Vec<(String, bool)>> {
        let found = self.ask(self.store.list_with_delimiter(Some(&self.key))).await?;
        let objects = found.objects.iter().map(|object| (self.name_of(&object.location), false));
        let prefixes = found.common_prefixes.iter().map(|prefix| (self.name_of(prefix), true));
        Ok(objects.chain(prefixes).filter(|(name, _)| !name.is_empty()).collect())
    }

    /// The objects at any depth below this prefix, but no more than `count_max`.
    pub async fn list_all(&self, count_max: usize) -> io::Result<Vec<(String, Version)>> {
        let named = |object: ObjectMeta| (self.name_of(&object.location), object.into());
        self.ask(async {
            self.store.list(Some(&self.key)).take(count_max).map_ok(named).try_collect().await
        })
        .await
    }

    /// The most memory that [`upload`](Self::upload) takes for a file of `len`.
    pub fn upload_bytes(len: u64) -> u64 {
        len.min(PARTS_AT_ONCE as u64 * Self::part_bytes(len))
    }

    fn part_bytes(len: u64) -> u64 {
        PART_BYTES.max(len.div_ceil(10_000))
    }

    /// Gives it the content of `file`, whole or not at all.
    pub async fn upload(&self, file: &File, overwrite: bool) -> io::Result<()> {
        let len = file.metadata()?.len();
        let part = |start: u64| {
            let mut bytes = vec![0; Self::part_bytes(len).min(len - start) as usize];
            file.read_exact_at(&mut bytes, start).map(|()| bytes)
        };
        if len <= PART_BYTES {
            let mode = if overwrite { PutMode::Overwrite } else { PutMode::Create };
            return self
                .ask(self.store.put_opts(&self.key, part(0)?.into(), mode.into()))
                .await
                .map(drop);
        }
        let mut upload = Unfinished(Some(self.ask(self.store.put_multipart(&self.key)).await?));
        let parts = upload.0.as_mut().expect("it has just begun");
        let sending = stream::iter((0..len).step_by(Self::part_bytes(len) as usize)).map(|start| {
            let sent = part(start).map(|bytes| parts.put_part(bytes.into()));
            async { self.ask(sent?).await }
        });
        driven(sending.buffer_unordered(PARTS_AT_ONCE).try_collect::<()>()).await?;
        if !overwrite && self.head().await.is_ok() {
            return Err(io::Error::new(io::ErrorKind::AlreadyExists, "it exists already"));
        }
        self.ask(parts.complete()).await.map(|_| upload.0 = None)
    }

    /// Copies these objects below this prefix to the same names below another of the same bucket.
    pub async fn copy_below(&self, to: &Self, names: &[String]) -> io::Result<()> {
        let copy =
            async |name: &String| self.store.copy(&self.below(name)?, &to.below(name)?).await;
        self.ask(stream::iter(names).map(copy).buffer_unordered(COPIES_AT_ONCE).try_collect()).await
    }

    /// Removes these objects below this prefix.
    pub async fn remove_below(&self, names: &[String]) -> io::Result<()> {
        let keys = stream::iter(Vec::from_iter(names.iter().map(|name| self.below(name)))).boxed();
        self.ask(async { self.store.delete_stream(keys).map_ok(drop).try_collect().await }).await
    }

    /// Removes it.
    pub async fn remove(&self) -> io::Result<()> {
        self.ask(self.store.delete(&self.key)).await
    }
}

/// A store keeps and bills the parts of an upload until that is completed or aborted.
struct Unfinished(Option<Box<dyn object_store::MultipartUpload>>);

impl Drop for Unfinished {
    fn drop(&mut self) {
        if let Some(mut upload) = self.0.take() {
            let abort = driven(async { Ok(upload.abort().await) });
            std::thread::scope(|scope| {
                // Not on this thread, which may be inside an executor.
                let _ = std::thread::Builder::new()
                    .spawn_scoped(scope, || futures::executor::block_on(abort));
            });
        }
    }
}
