//! Takes a footer apart into its row groups and the rest, and puts one together again. A whole
//! footer, parsed, can be larger than memory; a row group's part of it is parsed when it is needed.

use std::io::{BufRead, BufReader, Read, Seek, SeekFrom};
use std::ops::Range;

use super::runs::push_varint;
use super::thrift::{I64, LIST, STRUCT, Walker};
use crate::fault::{Res, refuse};
use serde::{Deserialize, Serialize};

pub const MAGIC: &[u8; 4] = b"PAR1";
/// For one row group's part of a footer, and for all that is not row groups.
const PART_BYTES_MAX: u64 = 64 << 20;

// Fields of `FileMetaData`. A `RowGroup` has its count of rows in the same field.
const ROWS: i64 = 3;
const GROUPS: i64 = 4;

/// The fields of a footer beside its row groups: the id, the type and the bytes of each.
#[derive(Clone, Serialize, Deserialize)]
pub struct Frame(Vec<(i64, u8, Vec<u8>)>);

#[derive(Serialize, Deserialize)]
pub struct Group {
    /// Where it is described in the file.
    pub place: Range<u64>,
    pub rows: usize,
}

impl Group {
    fn read(walker: &mut Walker<impl BufRead>) -> Option<Self> {
        let (start, mut rows) = (walker.place(), None);
        walker.fields(|walker, id, of| match (id, of) {
            (ROWS, I64) => walker.integer().map(|count| rows = usize::try_from(count).ok()),
            _ => walker.skip(of, 1),
        })?;
        Some(Self { place: start..walker.place(), rows: rows? })
    }
}

/// Reads the footer at the end of a file.
pub fn read(mut file: impl Read + Seek) -> Res<(Frame, Vec<Group>)> {
    let failed = |cause| parquet::errors::ParquetError::from(cause);
    let (size, mut last) = (file.seek(SeekFrom::End(0)).map_err(failed)?, [[0; 4]; 2]);
    if size >= 12 {
        file.seek_relative(-8)
            .and_then(|()| file.read_exact(last.as_flattened_mut()))
            .map_err(failed)?;
    }
    let len = u64::from(u32::from_le_bytes(last[0]));
    match &last[1] {
        MAGIC if len <= size - 8 => {}
        b"PARE" => refuse!("it is encrypted, which is not supported"),
        _ => {
            refuse!("it does not end in a Parquet footer, so it is cut short or of another format")
        }
    }
    let start = file.seek(SeekFrom::Start(size - 8 - len)).map_err(failed)?;
    let reader = BufReader::with_capacity(len.min(64 << 10) as usize, (&mut file).take(len));
    let (mut fields, mut groups) = (Vec::new(), Vec::new());
    let walked = Walker::new(reader, start).fields(|walker, id, of| {
        if (id, of) == (GROUPS, LIST) {
            let (count, _) = walker.list()?;
            return (0..count)
                .try_for_each(|_| Group::read(walker).map(|group| groups.push(group)));
        }
        let start = walker.place();
        walker.skip(of, 0)?;
        fields.extend((id != ROWS && id != GROUPS).then(|| (id, of, start..walker.place())));
        (fields.len() < 256).then_some(())
    });
    if walked.is_none() {
        refuse!("its Parquet footer is damaged");
    }
    let len = |place: &Range<u64>| place.end - place.start;
    let rest: u64 = fields.iter().map(|field| len(&field.2)).sum();
    if groups.iter().map(|group| len(&group.place)).fold(rest, u64::max) > PART_BYTES_MAX {
        refuse!("its footer takes more than {} MiB for its columns", PART_BYTES_MAX >> 20);
    }
    let load = |(id, of, place): (i64, u8, Range<u64>)| {
        let mut bytes = vec![0; len(&place) as usize];
        file.seek(SeekFrom::Start(place.start))
            .and_then(|_| file.read_exact(&mut bytes))
            .map_err(failed)?;
        Ok((id, of, bytes))
    };
    Ok((Frame(fields.into_iter().map(load).collect::<Res<_>>()?), groups))
}

impl Frame {
    /// Only what it takes to parse row groups: the version and the schema.
    pub fn bare(mut self) -> Self {
        self.0.retain(|field| field.0 < ROWS);
        self
    }

    /// What comes before and after the bytes of so many row groups.
    pub fn around(&self, groups: usize, rows: u64) -> [Vec<u8>; 2] {
        let (mut count, mut list) = (Vec::new(), vec![(groups.min(15) as u8) << 4 | STRUCT]);
        push_varint(&mut count, 2 * rows);
        if groups >= 15 {
            push_varint(&mut list, groups as u64);
        }
        let own = [(ROWS, I64, count), (GROUPS, LIST, list)];
        let mut fields = Vec::from_iter(self.0.iter().chain(&own));
        fields.sort_by_key(|field| field.0);
        let (mut halves, mut last) = ([Vec::new(), Vec::new()], 0i64);
        for (id, of, bytes) in fields {
            let half = &mut halves[usize::from(*id > GROUPS)];
            if let step @ 1..=15 = id.saturating_sub(last) {
                half.push((step as u8) << 4 | of);
            } else {
                half.push(*of);
                push_varint(half, (id << 1 ^ id >> 63) as u64);
            }
            half.extend(bytes);
            last = *id;
        }
        halves[1].push(0);
        halves
    }
}
