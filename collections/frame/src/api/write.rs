//! The lazy writing of a frame to files.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use futures::future::BoxFuture;
use parking_lot::Mutex;
use tidemill_bag::plumbing::Packing;
use tidemill_runtime::{Error, Finish, Lazy, OutputDir, OutputFile, Plan, Result};

use crate::exec::store::Stored;
use crate::exec::{Computed, Engine, Goal, Key};
use crate::fault::{Res, outward, refuse};
use crate::io::write::{self, FOLDER_MARKS, Format};
use crate::{Compression, DataFrame};

/// The lazy writing of a frame. Computing it writes the output, which appears whole or not at all.
#[derive(Clone)]
#[must_use = "nothing is written until this is computed"]
pub struct WriteTable(Arc<Output>);

#[derive(Clone)]
struct Output {
    frame: DataFrame,
    path: PathBuf,
    format: Format,
    overwrite: bool,
    /// The columns that name folders.
    keys: Vec<String>,
}

type Commit = Box<dyn FnOnce() -> Res + Send>;

/// One job's writing of an output.
struct Writing(Arc<Output>, Mutex<Option<Commit>>);

impl Goal for Writing {
    fn frame(&self) -> Option<&DataFrame> {
        Some(&self.0.frame)
    }

    fn check(&self) -> Result<()> {
        let Output { path, overwrite, keys, .. } = &*self.0;
        if keys.is_empty() {
            OutputFile::check(path, *overwrite)
        } else {
            OutputDir::check(path, *overwrite, FOLDER_MARKS)
        }
    }

    fn reach<'a>(&'a self, engine: &'a Engine) -> BoxFuture<'a, Res<Stored>> {
        Box::pin(async {
            let Output { frame, path, format, overwrite, keys } = &*self.0;
            let rel = engine.rel(frame).await?;
            let (none, keys) = (
                Stored::empty(rel.schema.clone()),
                keys.iter().map(|key| super::find_column(&rel.schema, key)),
            );
            let commit: Commit = match (*format, keys.collect::<Res<Vec<_>>>()?) {
                (Format::Parquet(compression), keys) if !keys.is_empty() => {
                    let dir =
                        write::write_folders(engine, rel, &keys, compression, path, *overwrite)
                            .await?;
                    Box::new(|| Ok(dir.commit()?))
                }
                _ => {
                    let draft =
                        write::write(engine, rel, *format, path.clone(), *overwrite).await?;
                    Box::new(|| draft.commit())
                }
            };
            *self.1.lock() = Some(commit);
            Ok(none)
        })
    }

    fn commit(&self) -> Result<()> {
        Ok(self.1.lock().take().expect("it has been reached")()?)
    }
}

impl DataFrame {
    fn writing(&self, path: &Path, format: Format) -> WriteTable {
        WriteTable(Arc::new(Output {
            frame: self.clone(),
            path: path.into(),
            format,
            overwrite: false,
            keys: Vec::new(),
        }))
    }

    /// The lazy writing of one CSV file, with a header. A name that ends in `.gz` or `.zst` is compressed.
    pub fn to_csv(&self, path: impl AsRef<Path>) -> WriteTable {
        self.writing(path.as_ref(), Format::Csv(b','))
    }

    /// The lazy writing of each row as a line of JSON, compressed as for [`to_csv`](Self::to_csv). JSON has no
    /// NaN or infinity, so those become `null`.
    pub fn to_json_lines(&self, path: impl AsRef<Path>) -> WriteTable {
        self.writing(path.as_ref(), Format::Json)
    }

    /// The lazy writing of one Parquet file.
    pub fn to_parquet(&self, path: impl AsRef<Path>) -> WriteTable {
        self.writing(path.as_ref(), Format::Parquet(Compression::default()))
    }

    /// The lazy writing of one Arrow IPC (Feather) file.
    pub fn to_ipc(&self, path: impl AsRef<Path>) -> WriteTable {
        self.writing(path.as_ref(), Format::Ipc)
    }

    /// The lazy writing of the format that the path's ending names, as for [`read`](Self::read).
    ///
    /// # Errors
    /// If it names none.
    pub fn write(&self, path: impl AsRef<Path>) -> Result<WriteTable> {
        let path = path.as_ref();
        let format = format_of(path).filter(|format| {
            matches!(format, Format::Csv(_) | Format::Json)
                || Packing::of_name(path) == Packing::Plain
        });
        let unknown = || {
            Error::invalid(format_args!(
                "cannot write {}: it must end in .csv, .tsv, .jsonl, .parquet or .arrow",
                path.display()
            ))
        };
        Ok(self.writing(path, format.ok_or_else(unknown)?))
    }

    /// Whether [`read`](Self::read) knows a path or a glob for a table's by its ending.
    pub fn is_table(pattern: impl AsRef<Path>) -> bool {
        format_of(pattern.as_ref()).is_some()
    }

    /// Reads the format that the ending of a path or a glob names, before any `.gz` or `.zst`: `.csv`,
    /// `.tsv` or `.txt`; `.jsonl`, `.ndjson` or `.json`; `.parquet` or `.pq`; `.arrow`, `.arrows`, `.feather` or
    /// `.ipc`. A folder is read as Parquet, and anything else as CSV. Of the options, the other formats take
    /// those that are also [`FileOptions`](crate::FileOptions).
    ///
    /// # Errors
    /// As for that format's reader.
    pub fn read(pattern: impl AsRef<Path>, options: crate::CsvOptions) -> Result<Self> {
        let (pattern, files) = (pattern.as_ref(), options.files.clone());
        let first = tidemill_runtime::InputFile::matching(pattern, |_, _| true)?.swap_remove(0);
        let is_dir = tidemill_runtime::storage::is_dir(&first);
        match format_of(&first).filter(|_| !is_dir) {
            Some(Format::Json) => Self::read_json_lines_with(pattern, files),
            Some(Format::Ipc) => Self::read_ipc_with(pattern, files),
            Some(Format::Parquet(_)) => Self::read_parquet_with(pattern, files),
            None if is_dir => Self::read_parquet_with(pattern, files),
            _ => Self::read_csv_with(pattern, options),
        }
    }
}

fn format_of(path: &Path) -> Option<Format> {
    let path =
        if Packing::of_name(path) == Packing::Plain { path } else { Path::new(path.file_stem()?) };
    Some(match &*path.extension()?.to_str()?.to_lowercase() {
        "csv" | "txt" => Format::Csv(b','),
        "tsv" => Format::Csv(b'\t'),
        "jsonl" | "ndjson" | "json" => Format::Json,
        "parquet" | "pq" => Format::Parquet(Compression::default()),
        "arrow" | "arrows" | "feather" | "ipc" => Format::Ipc,
        _ => return None,
    })
}

impl WriteTable {
    /// Says whether an output that exists already is replaced. By default that is an error.
    pub fn overwrite(self, overwrite: bool) -> Self {
        Self(Arc::new(Output { overwrite, ..Arc::unwrap_or_clone(self.0) }))
    }

    /// Sets how Parquet is compressed.
    ///
    /// # Errors
    /// If the output is not Parquet.
    pub fn compression(self, compression: Compression) -> Result<Self> {
        self.require_parquet("`compression`")?;
        Ok(Self(Arc::new(Output {
            format: Format::Parquet(compression),
            ..Arc::unwrap_or_clone(self.0)
        })))
    }

    /// Makes the output a folder, with a folder `column=value` in it for each value of these columns.
    ///
    /// # Errors
    /// If the output is not Parquet, a column is unknown, or no other would be left.
    pub fn partition_by(self, columns: impl IntoIterator<Item: Into<String>>) -> Result<Self> {
        self.require_parquet("`partition_by`")?;
        let keys = Vec::from_iter(columns.into_iter().map(Into::into));
        if keys.len() >= self.0.frame.columns().len() {
            return Err(Error::invalid("`partition_by` must leave a column for the files"));
        }
        Ok(Self(Arc::new(Output {
            frame: self.0.frame.sort(&keys)?,
            keys,
            ..Arc::unwrap_or_clone(self.0)
        })))
    }

    fn require_parquet(&self, what: &str) -> Result<()> {
        outward(|| {
            if let Format::Parquet(_) = self.0.format {
                Ok(())
            } else {
                refuse!("{what} is only for Parquet")
            }
        })
    }

    fn goal(&self) -> (Key, Arc<dyn Goal>) {
        (
            (Arc::as_ptr(&self.0).addr(), "write"),
            Arc::new(Writing(self.0.clone(), Mutex::default())),
        )
    }
}

impl Lazy for WriteTable {
    type Output = ();

    fn declare(&self, plan: &mut Plan) {
        let (key, goal) = self.goal();
        Computed::declare(plan, key, goal);
    }

    fn lower(&self, plan: &mut Plan) -> Result<Finish<()>> {
        let (key, goal) = self.goal();
        let computed = Computed::lower(plan, key, goal)?;
        plan.keep(computed.port);
        Ok(Arc::new(|_| Ok(())))
    }
}

impl fmt::Display for WriteTable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "WriteTable(to {})", self.0.path.display())
    }
}

impl fmt::Debug for WriteTable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
