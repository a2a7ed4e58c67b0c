//! Bags of the lines of files, split so that even one file uses every core.

use std::path::Path;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tidemill_runtime::spill::Content;
use tidemill_runtime::{Data, Function, InputFile, Link, Lists, Result, Task, Wiring};

use super::file::{Packing, TextFile};
use super::json;
use super::lines::{each_block, each_line};
use crate::Bag;
use crate::bag::Facts;
use crate::create::{partition_count, share};
use crate::flow::{Flow, Flowing, Needs, Pace, Sink, Sizes, stage};

/// Partitions are between these sizes, and if they can be, this many make up their file and those before
/// it. That is the same on every machine, so that results are too, and whatever files follow.
const PARTITION_BYTES: std::ops::RangeInclusive<u64> = 1 << 20..=64 << 20;
const PARTITIONS: u64 = 32;
/// With this many files there is work for all without splitting the compressed ones.
const MANY_FILES: usize = 8;
/// A block stays in the second-level cache while it is parsed.
const BLOCK_BYTES_MAX: usize = 256 << 10;
/// A decompressor's window and buffers.
const UNPACKER_BYTES: u64 = 256 << 10;

/// One of the even shares of a file.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Part {
    file: u32,
    index: u32,
    of: u32,
}

#[derive(Serialize, Deserialize)]
struct Files {
    files: Vec<TextFile>,
    parts: Vec<Part>,
    /// The files that can only be read from their start, and yet are split. A task of a stage before
    /// unpacks each into blocks, which its parts share out.
    unpacked: Vec<u32>,
    text_bytes: u64,
}

/// The files, for a stage that has a task for each part.
#[derive(Deserialize)]
struct Parts(Arc<Files>);

impl Serialize for Parts {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Files { files, parts, .. } = &*self.0;
        let shares = parts.iter().map(|part| (&files[part.file as usize], part.index, part.of));
        tidemill_runtime::fingerprint::by_task(&self.0, shares, serializer)
    }
}

impl Files {
    fn open(pattern: &Path) -> Result<Self> {
        let files =
            InputFile::glob(pattern)?.into_iter().map(TextFile::new).collect::<Result<Vec<_>>>()?;
        let (mut parts, mut unpacked, mut total) = (Vec::new(), Vec::new(), 0);
        for (at, file) in (0..).zip(&files) {
            total += file.text_bytes();
            let part_bytes =
                (total / PARTITIONS).clamp(*PARTITION_BYTES.start(), *PARTITION_BYTES.end());
            let is_split = file.packing == Packing::Plain || files.len() < MANY_FILES;
            let of =
                if is_split { file.text_bytes().div_ceil(part_bytes).max(1) as u32 } else { 1 };
            parts.extend((0..of).map(|index| Part { file: at, index, of }));
            unpacked.extend((of > 1 && file.packing != Packing::Plain).then_some(at));
        }
        Ok(Self { files, parts, unpacked, text_bytes: total })
    }

    /// Calls `visit` with each block of the task's part.
    fn each_block(
        &self,
        task: &Task,
        block_bytes: usize,
        mut visit: impl FnMut(&TextFile, u64, &[u8]) -> Flowing,
    ) -> Flowing {
        let Part { file, index, of } = self.parts[task.index() as usize];
        let file = &self.files[file as usize];
        if of == 1 || file.packing == Packing::Plain {
            let range = if of == 1 { 0..u64::MAX } else { share(file.input.size(), index, of) };
            return each_block(task, file, range, block_bytes, |offset, block| {
                visit(file, offset, block)
            });
        }
        let blocks = task.input(0);
        let own = share(blocks.len() as u64, index, of);
        let len = |block: &tidemill_runtime::spill::ChunkRef| {
            block.raw_len().expect("text is bytes") as u64
        };
        let mut offset: u64 = blocks[..own.start as usize].iter().map(len).sum();
        for block in &blocks[own.start as usize..own.end as usize] {
            visit(file, offset, task.pin(block)?.bytes())?;
            offset += len(block);
        }
        Ok(())
    }
}

/// A bag of what `parse` makes of each line. It may pass over a line, or say what is wrong with it.
fn read<T: Data, S: Default>(
    name: &'static str,
    pattern: &Path,
    parse: impl Fn(&mut S, &str) -> Result<Option<T>, String> + Copy + Send + Sync + 'static,
    allocates: bool,
) -> Result<Bag<T>> {
    let files = Arc::new(Files::open(pattern)?);
    let facts = Facts::source(name, partition_count(files.parts.len())?, Some(files.text_bytes));
    Ok(Bag::new(
        facts,
        |_| {},
        move |plan| {
            let (block, parse) = (Sizes::of(plan).block.min(BLOCK_BYTES_MAX), Function::new(parse));
            // Only a zstd file itself knows how large its window is.
            let has_zstd = files.files.iter().any(|file| file.packing == Packing::Zstd);
            let needs = Needs::named(name).memory(2 * block as u64 + UNPACKER_BYTES);
            let mut inputs = Vec::new();
            if !files.unpacked.is_empty() {
                let unpacking = stage(
                    "decompress",
                    files.unpacked.len() as u32,
                    (files.clone(), Sizes::of(plan).block),
                    |(files, block), task| {
                        let file = &files.files[files.unpacked[task.index() as usize] as usize];
                        each_block(task, file, 0..u64::MAX, *block, |_, text| {
                            let mut chunk = task.buffer("text", text.len().max(*block))?;
                            chunk.truncate(text.len());
                            chunk.copy_from_slice(text);
                            task.emit(0, Content::Bytes(chunk));
                            Ok(())
                        })
                    },
                );
                let demand = needs
                    .clone()
                    .memory(2 * Sizes::of(plan).block as u64)
                    .calling(has_zstd.then(|| !parse.id()))
                    .demand();
                let lists: Lists = files
                    .parts
                    .iter()
                    .map(|part| files.unpacked.binary_search(&part.file).ok().map(|at| at as u32))
                    .collect();
                inputs.push((
                    plan.add(unpacking.demand(demand))?.into(),
                    Wiring::Row(Link::Lists(Arc::new(lists))),
                ));
            }
            let needs = needs.reading_files().calling((allocates || has_zstd).then(|| parse.id()));
            Ok(Flow::source(
                needs,
                facts.partitions,
                inputs,
                (Parts(files.clone()), parse, block),
                |(Parts(files), parse, block), task, sink: Sink<'_, T>| {
                    let (mut pace, mut state) = (Pace::new(task), S::default());
                    files.each_block(task, *block, |file, offset, block| {
                        each_line(&mut pace, file, offset, block, |offset, line| {
                            match parse(&mut state, line) {
                                Ok(item) => item.map_or(Ok(()), &mut *sink),
                                Err(why) => Err(file.bad_line(offset, why).into()),
                            }
                        })
                    })
                },
            ))
        },
    ))
}

impl Bag<String> {
    /// The lines of a file, or of the files that a glob matches in the order of their names, without
    /// their endings. Files may be compressed with gzip or zstd, whatever they are called.
    ///
    /// # Errors
    /// If no file matches, or one cannot be opened. A line that is not UTF-8 fails the job, with its
    /// file and number.
    pub fn read_text(path: impl AsRef<Path>) -> Result<Self> {
        read("read_text", path.as_ref(), |(): &mut (), line| Ok(Some(line.into())), false)
    }
}

impl<T: Data> Bag<T> {
    /// The values of JSON Lines files, which are found as by [`read_text`](Bag::read_text). Blank
    /// lines are passed over, and so, quickly, are the fields that `T` does not have.
    ///
    /// # Errors
    /// If no file matches, or one cannot be opened. A line that is not a `T` fails the job, with its
    /// file and number.
    pub fn read_json_lines(path: impl AsRef<Path>) -> Result<Self> {
        read("read_json_lines", path.as_ref(), json::parse_line, true)
    }
}
