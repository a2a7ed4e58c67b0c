//! The lazy dataframe, and the ways to open one.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{DataType, SchemaRef};
use datafusion_expr::LogicalPlan;
use parking_lot::Mutex;
use tidemill_runtime::Result;

use super::index::Index;
use crate::fault::{Res, outward, refuse};
use crate::io::csv::CsvFiles;
use crate::io::json::JsonFiles;
use crate::io::{Batches, IpcFiles, ParquetFiles, Scan, plain_schema};
use crate::{CsvOptions, FileOptions, plan};

/// Plans are built, run and dropped by recursion.
const OPERATIONS_MAX: u32 = 300;

/// A lazy table, in partitions. Clones share the work: within one job its files are scanned once.
///
/// Rows keep their order, except after a join or a grouping. Every operation checks its names and
/// types at once, and reads no rows. Computing a frame gives a [`Table`](crate::Table).
#[derive(Clone)]
#[must_use = "a frame does nothing until it is computed"]
pub struct DataFrame {
    pub(super) node: Arc<Node>,
    pub(super) index: Option<Index>,
}

pub(super) struct Node {
    name: &'static str,
    /// Kept, since the plan has to be made again if a scan widens a column.
    build: Box<dyn Fn() -> Res<LogicalPlan> + Send + Sync>,
    scans: Vec<Arc<dyn Scan>>,
    /// The plan, and the schemas that the scans had when it was made.
    built: Mutex<(LogicalPlan, Vec<SchemaRef>)>,
    depth: u32,
    /// Why it cannot go to another process, if a function of it captures values.
    unsendable: Option<tidemill_runtime::Error>,
}

impl DataFrame {
    /// A frame whose plan `build` makes, of the plans of `inputs`.
    pub(super) fn new<'a>(
        name: &'static str,
        inputs: impl IntoIterator<Item = &'a Self>,
        build: impl Fn() -> Res<LogicalPlan> + Send + Sync + 'static,
    ) -> Result<Self> {
        let (mut scans, mut depth) = (Vec::<Arc<dyn Scan>>::new(), 0);
        let mut unsendable = None;
        for input in inputs {
            unsendable = unsendable.or_else(|| input.node.unsendable.clone());
            scans.extend_from_slice(&input.node.scans);
            depth = depth.max(input.node.depth + 1);
        }
        scans.sort_by_key(|scan| Arc::as_ptr(scan).addr());
        scans.dedup_by(|a, b| Arc::ptr_eq(a, b));
        Ok(Self::of(name, scans, depth, Box::new(build))?.unsendable_if(unsendable))
    }

    /// For a frame that has just been made.
    pub(super) fn unsendable_if(mut self, why: Option<tidemill_runtime::Error>) -> Self {
        let node = Arc::get_mut(&mut self.node).expect("it has no clone yet");
        node.unsendable = node.unsendable.take().or(why);
        self
    }

    /// A query's later stages are made only as it runs, which would be too late to refuse it.
    pub(crate) fn check_sendable(&self) -> Result<()> {
        self.node.unsendable.clone().map_or(Ok(()), Err)
    }

    fn of(
        name: &'static str,
        scans: Vec<Arc<dyn Scan>>,
        depth: u32,
        build: Box<dyn Fn() -> Res<LogicalPlan> + Send + Sync>,
    ) -> Res<Self> {
        if depth > OPERATIONS_MAX {
            refuse!(
                "a frame can have {OPERATIONS_MAX} operations in a row; persist it now and then, or add many columns at once"
            );
        }
        let schemas = scans.iter().map(|scan| scan.schema()).collect();
        let built = Mutex::new((
            plan::with_stack(&build).map_err(|fault| fault.context(format_args!("in `{name}`")))?,
            schemas,
        ));
        Ok(Self {
            node: Arc::new(Node { name, build, scans, built, depth, unsendable: None }),
            index: None,
        })
    }

    pub(super) fn scan(scan: impl Scan + 'static) -> Res<Self> {
        let scan: Arc<dyn Scan> = Arc::new(scan);
        Self::of(scan.name(), vec![scan.clone()], 0, Box::new(move || plan::scan(&scan)))
    }

    /// A frame that is made of this one's plan, and perhaps of the frames that some expressions read.
    pub(super) fn derive<'a>(
        &'a self,
        name: &'static str,
        exprs: impl IntoIterator<Item = &'a crate::Expr>,
        build: impl Fn(LogicalPlan) -> Res<LogicalPlan> + Send + Sync + 'static,
    ) -> Result<Self> {
        let input = self.clone();
        Self::new(name, exprs.into_iter().flat_map(|expr| &expr.frames).chain([self]), move || {
            build(input.plan()?)
        })
    }

    pub(crate) fn plan(&self) -> Res<LogicalPlan> {
        let (mut built, now) = (
            self.node.built.lock(),
            Vec::from_iter(self.node.scans.iter().map(|scan| scan.schema())),
        );
        if built.1 != now {
            let why = format_args!(
                "in `{}`, after later rows had widened a column's type",
                self.node.name
            );
            *built = (plan::with_stack(&self.node.build).map_err(|fault| fault.context(why))?, now);
        }
        Ok(plan::with_stack(|| built.0.clone()))
    }

    pub(crate) fn id(&self) -> usize {
        Arc::as_ptr(&self.node).addr()
    }

    pub(crate) fn scans(&self) -> &[Arc<dyn Scan>] {
        &self.node.scans
    }

    /// The CSV files at a path or of a glob, in the order of their names. They may be compressed with
    /// gzip or zstd. The delimiter, the header and the types are worked out from the start of each.
    ///
    /// # Errors
    /// If there is no such file, or the start of one cannot be read as CSV.
    pub fn read_csv(pattern: impl AsRef<Path>) -> Result<Self> {
        Self::read_csv_with(pattern, CsvOptions::new())
    }

    /// Like [`read_csv`](Self::read_csv), with options.
    ///
    /// # Errors
    /// Also if an option names a column that no file has.
    pub fn read_csv_with(pattern: impl AsRef<Path>, options: CsvOptions) -> Result<Self> {
        outward(|| Self::scan(CsvFiles::open(pattern.as_ref(), options)?))
    }

    /// The JSON Lines files at a path or of a glob, with a column for each key.
    ///
    /// # Errors
    /// If there is no such file, or one of the first lines is not an object.
    pub fn read_json_lines(pattern: impl AsRef<Path>) -> Result<Self> {
        Self::read_json_lines_with(pattern, FileOptions::new())
    }

    /// Like [`read_json_lines`](Self::read_json_lines), with options.
    ///
    /// # Errors
    /// Also if they have aliases.
    pub fn read_json_lines_with(pattern: impl AsRef<Path>, options: FileOptions) -> Result<Self> {
        outward(|| Self::scan(JsonFiles::open(pattern.as_ref(), &options)?))
    }

    /// The Parquet files at a path, of a glob or in a folder. Folders named `column=value` become columns.
    ///
    /// # Errors
    /// If there is none, one is damaged, or a column is of different kinds in different files.
    pub fn read_parquet(pattern: impl AsRef<Path>) -> Result<Self> {
        Self::read_parquet_with(pattern, FileOptions::new())
    }

    /// Like [`read_parquet`](Self::read_parquet), with options.
    ///
    /// # Errors
    /// As for that.
    pub fn read_parquet_with(pattern: impl AsRef<Path>, options: FileOptions) -> Result<Self> {
        outward(|| Self::scan(ParquetFiles::open(pattern.as_ref(), &options)?))
    }

    /// The Arrow IPC (Feather) files or streams at a path or of a glob.
    ///
    /// # Errors
    /// As for [`read_parquet`](Self::read_parquet).
    pub fn read_ipc(pattern: impl AsRef<Path>) -> Result<Self> {
        Self::read_ipc_with(pattern, FileOptions::new())
    }

    /// Like [`read_ipc`](Self::read_ipc), with options.
    ///
    /// # Errors
    /// As for that.
    pub fn read_ipc_with(pattern: impl AsRef<Path>, options: FileOptions) -> Result<Self> {
        outward(|| Self::scan(IpcFiles::open(pattern.as_ref(), &options)?))
    }

    /// The frame that has a partition for each batch. They stay in the program's own memory.
    ///
    /// # Errors
    /// If there is none, or their columns differ.
    pub fn from_batches(batches: impl IntoIterator<Item = RecordBatch>) -> Result<Self> {
        outward(|| {
            let batches = Vec::from_iter(batches);
            let Some(first) = batches.first() else {
                refuse!("a frame needs a batch, even an empty one, for its columns")
            };
            let schema = plain_schema(first.schema_ref())?;
            if let Some(odd) = batches
                .iter()
                .find(|batch| plain_schema(batch.schema_ref()).ok().as_ref() != Some(&schema))
            {
                refuse!(
                    "one batch has {}, but the first has {}",
                    super::list_columns(odd.schema_ref()),
                    super::list_columns(&schema)
                );
            }
            Self::scan(Batches::new(schema, batches))
        })
    }

    /// The columns and their types. A type that was inferred from the start of a text file widens
    /// once a job has met a row that does not fit it.
    pub fn schema(&self) -> SchemaRef {
        let plan = self.plan().unwrap_or_else(|_| self.node.built.lock().0.clone());
        let typed = plan::with_stack(|| plan::analyze(plan.clone()).unwrap_or(plan));
        crate::exec::batch::loose(typed.schema().as_arrow())
    }

    /// The names of the columns.
    pub fn columns(&self) -> Vec<String> {
        self.schema().fields().iter().map(|field| field.name().clone()).collect()
    }

    /// Each column with its type, as in the [schema](Self::schema).
    pub fn dtypes(&self) -> Vec<(String, DataType)> {
        self.schema()
            .fields()
            .iter()
            .map(|field| (field.name().clone(), field.data_type().clone()))
            .collect()
    }
}

impl fmt::Display for DataFrame {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let partitions: usize = self.node.scans.iter().map(|scan| scan.partitions()).sum();
        let (name, plural) = (self.node.name, if partitions == 1 { "" } else { "s" });
        write!(
            f,
            "DataFrame(`{name}`, from {partitions} partition{plural}; {})",
            super::list_columns(&self.schema())
        )
    }
}

impl fmt::Debug for DataFrame {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
