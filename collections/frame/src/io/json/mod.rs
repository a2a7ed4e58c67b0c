//! JSON Lines files as a table: an object on each line, and a column for each of its keys.

mod column;
mod shape;

use std::path::Path;
use std::sync::Arc;

use arrow::datatypes::{DataType, SchemaRef};
use parking_lot::Mutex;
use serde::de::DeserializeSeed;
use serde::{Deserialize, Serialize};
use tidemill_bag::plumbing::{
    Keys, Pace, Stop, TextFile, each_block, each_line, parse_line, parse_seeded,
};
use tidemill_runtime::spill::codec;
use tidemill_runtime::{Error, InputFile, Portable};

use column::Column;
use shape::{Seen, Shape};

use super::columns::path_column;
use super::text::{Abandoned, BLOCK_BYTES, Split, sample, splits, unpacker_bytes};
use super::{COLUMNS_MAX, FileOptions, Request, Scan, plain_type};
use crate::exec::{Cx, Out, Sizes, Source, batch};
use crate::fault::{Fault, Res, refuse};
use crate::plan::Guess;

/// How much is sampled of all the files together, and at least of each.
const SAMPLE_BYTES: (usize, usize) = (512 << 10, 8 << 10);
const LINE_BYTES_MAX: usize = 256 << 20;

#[derive(Serialize, Deserialize)]
pub struct JsonFiles {
    files: Vec<TextFile>,
    splits: Vec<Split>,
    source_column: Option<String>,
    line_bytes: f64,
    /// The shape of a line, and how often it has been widened.
    #[serde(with = "crate::travel::locked")]
    known: Mutex<(Shape, usize)>,
}

/// `None` for a blank line.
fn shape_of(keys: &mut Keys, line: &str) -> Result<Option<Shape>, String> {
    match parse_line(keys, line)? {
        Some(Seen(Shape::Object(fields))) if fields.len() > COLUMNS_MAX => {
            Err(format!("it has more than {COLUMNS_MAX} keys"))
        }
        Some(Seen(shape @ Shape::Object(_))) => Ok(Some(shape)),
        Some(_) => Err(
            "it is not an object; JSON Lines has one on each line, as `jq -c '.[]'` writes them"
                .into(),
        ),
        None => Ok(None),
    }
}

fn widen(all: &mut Shape, line: Shape) -> Res {
    all.widen(line);
    if all.fields().len() > COLUMNS_MAX {
        return Err(Error::format(format_args!(
            "the lines have more than {COLUMNS_MAX} different keys; read them as a bag"
        ))
        .into());
    }
    Ok(())
}

impl JsonFiles {
    pub fn open(pattern: &Path, options: &FileOptions) -> Res<Self> {
        if !options.aliases.is_empty() {
            refuse!("the keys of JSON Lines cannot have aliases; use `coalesce`");
        }
        let files = InputFile::glob(pattern)?
            .into_iter()
            .map(TextFile::new)
            .collect::<Result<Vec<_>, _>>()?;
        let (mut shape, mut keys, mut seen) = (Shape::Object(Vec::new()), Keys::default(), (1, 1));
        for file in &files {
            let (mut len, mut offset) = ((SAMPLE_BYTES.0 / files.len()).max(SAMPLE_BYTES.1), 0);
            let text = loop {
                let text = sample(file, 0, len)?;
                match text.trim_ascii_start().iter().rposition(|byte| b"\r\n".contains(byte)) {
                    _ if text.len() < len => break text,
                    Some(end) => {
                        break text[..text.len() - text.trim_ascii_start().len() + end].to_vec();
                    }
                    None if len < LINE_BYTES_MAX => len *= 8,
                    None => return Err(file.bad_line(0, "it is longer than 256 MiB").into()),
                }
            };
            for line in text.split(|byte| b"\r\n".contains(byte)) {
                let own = shape_of(
                    &mut keys,
                    String::from_utf8_lossy(line).trim_start_matches('\u{feff}'),
                );
                own.map_err(|why| file.bad_line(offset, why))?
                    .map_or(Ok(()), |own| widen(&mut shape, own))?;
                offset += line.len() as u64 + 1;
                seen = (seen.0 + line.len(), seen.1 + 1);
            }
        }
        if let Some(name) = options
            .source_column
            .as_ref()
            .filter(|name| shape.fields().iter().any(|field| field.0 == **name))
        {
            refuse!("the files have a key `{name}` already; give the source column another name");
        }
        let splits = splits(&Vec::from_iter(files.iter().map(|file| (file, 0))), None);
        let (source_column, line_bytes) =
            (options.source_column.clone(), seen.0 as f64 / seen.1 as f64);
        Ok(Self { files, splits, source_column, line_bytes, known: Mutex::new((shape, 0)) })
    }

    fn schema_of(&self, shape: &Shape) -> SchemaRef {
        let fields =
            shape.fields().iter().map(|(name, own)| (name.clone(), plain_type(&own.data_type())));
        batch::schema_of(
            fields.chain(self.source_column.clone().map(|name| (name, DataType::Utf8View))),
        )
    }
}

impl Scan for JsonFiles {
    fn name(&self) -> &'static str {
        "json"
    }

    fn schema(&self) -> SchemaRef {
        self.schema_of(&self.known.lock().0)
    }

    fn partitions(&self) -> usize {
        self.splits.len()
    }

    fn weight(&self, partition: usize) -> u64 {
        self.splits[partition].weight
    }

    fn guess(&self) -> Guess {
        Guess::of(
            &self.schema(),
            self.files.iter().map(|file| file.text_bytes() as f64 / self.line_bytes).sum(),
        )
    }

    fn source(self: Arc<Self>, request: &Request<'_>) -> Res<Portable<dyn Source>> {
        let (shape, restarts) = self.known.lock().clone();
        let schema = Arc::new(self.schema_of(&shape).project(request.columns)?);
        Ok(Portable::new(Read {
            table: self,
            shape,
            columns: request.columns.into(),
            schema,
            abandoned: Abandoned::new(restarts),
        }))
    }
}

#[derive(Serialize, Deserialize)]
struct Read {
    table: Arc<JsonFiles>,
    shape: Shape,
    columns: Vec<usize>,
    schema: SchemaRef,
    abandoned: Abandoned,
}

/// A wider shape, and the file and the offset of the first line that needed it.
#[derive(Serialize, Deserialize)]
struct Wider(Shape, usize, u64);

impl Source for Read {
    fn name(&self) -> String {
        "read_json".into()
    }

    fn partitions(&self) -> usize {
        self.table.splits.len()
    }

    fn weight(&self, partition: usize) -> u64 {
        self.table.splits[partition].weight
    }

    fn file(&self, partition: usize) -> Option<usize> {
        Some(self.table.splits[partition].file)
    }

    fn fingerprint(&self, partition: usize) -> Option<u128> {
        let (Self { table, shape, columns, schema, .. }, split) =
            (self, &self.table.splits[partition]);
        tidemill_runtime::fingerprint::of(&(
            "json",
            &table.files[split.file],
            split,
            shape,
            columns,
            schema,
        ))
    }

    fn was_abandoned(&self, partition: usize) -> bool {
        self.abandoned.spoils(partition)
    }

    fn memory(&self, sizes: Sizes) -> usize {
        BLOCK_BYTES + 4 * sizes.batch()
    }

    fn read(&self, cx: Cx<'_>, partition: usize, out: Out<'_>) -> Res {
        let split = &self.table.splits[partition];
        let (file, is_wanted) =
            (&self.table.files[split.file], |at| self.columns.binary_search(&at).is_ok());
        let unpacker = unpacker_bytes(file, cx.sizes);
        let mut lease = cx.lease("JSON values", 3 * cx.sizes.batch() + unpacker)?;
        let (mut lines, mut keys, mut pace) =
            (Column::object(&self.shape, is_wanted), Keys::default(), Pace::new(cx.task));
        let (mut wider, mut held, most) =
            (None::<Wider>, 0, cx.sizes.rows(16 * self.columns.len()));
        let mut flush = |lines: &mut Column| {
            let (rows, mut columns) = (lines.len(), lines.finish_fields()?);
            if columns.len() < self.columns.len() {
                columns.push(path_column(file.input.path(), rows)?);
            }
            if self.abandoned.spoils(partition) {
                Ok(())
            } else {
                out(batch::make(&self.schema, columns, rows)?)
            }
        };
        let mut take = |offset: u64, line: &str| {
            cx.cover(&mut lease, 8 * line.len())?;
            let before = lines.len();
            if !line.starts_with('{') || parse_seeded(&mut keys, line, &mut lines).is_none() {
                lines.resize(before);
                let Some(shape) =
                    shape_of(&mut keys, line).map_err(|why| file.bad_line(offset, why))?
                else {
                    return Ok(());
                };
                if parse_seeded(&mut keys, line.trim(), &mut lines).is_none() {
                    lines.resize(before);
                    if lines.deserialize(&mut serde_json::Deserializer::from_str(line)).is_err() {
                        widen(
                            &mut wider
                                .get_or_insert_with(|| {
                                    Wider(self.shape.clone(), split.file, offset)
                                })
                                .0,
                            shape,
                        )?;
                        self.abandoned.after(partition);
                        lines.resize(before);
                    }
                }
            }
            held += line.len();
            if lines.len() >= most || held > cx.sizes.batch() {
                held = 0;
                flush(&mut lines)?;
            }
            Res::Ok(())
        };
        let stop = |fault| Stop(if let Fault::Failed(error) = fault { Some(error) } else { None });
        let read = each_block(
            cx.task,
            file,
            split.bytes.clone(),
            BLOCK_BYTES.min(cx.sizes.batch()),
            |offset, block| match self.abandoned.skips(partition) {
                true => Err(Stop(None)),
                false => each_line(&mut pace, file, offset, block, |offset, line| {
                    take(offset, line).map_err(stop)
                }),
            },
        );
        wider.iter().try_for_each(|wider| cx.note(wider))?;
        read?;
        flush(&mut lines)
    }

    fn review(&self, notes: Vec<Vec<u8>>) -> Res {
        let (mut known, mut first) = (self.table.known.lock(), None);
        for note in notes {
            let Wider(shape, file, offset) = codec::decode(&note)?;
            widen(&mut known.0, shape)?;
            first = first.or(Some((&self.table.files[file], offset)));
        }
        let Some((file, offset)) = first else { return Ok(()) };
        if known.0 == self.shape {
            return Err(file.bad_line(offset, "it cannot be read as a row").into());
        }
        known.1 += 1;
        let why = "it has a key or a type that the lines before it lack, and some of those have been delivered; \
                   `persist` the frame before streaming it, or stream it again";
        Err(Fault::Replan(Some(file.bad_line(offset, why))))
    }
}
