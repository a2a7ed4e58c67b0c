//! A pass over a file from its start, for what a sample or a guess could not settle: where its splits
//! really begin, and whether a column has the day or the month first, or decimal commas.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tidemill_runtime::spill::codec;

use super::CsvFiles;
use super::cells::Rule;
use super::kinds::{Kind, Reading, Readings};
use super::rows::Rows;
use crate::exec::{Cx, Out, Sizes, Source};
use crate::fault::{Fault, Res, or_enough};

#[derive(Clone, Serialize, Deserialize)]
struct Question {
    file: usize,
    /// In the file's order: the place, the column, whether it is declared, and the readings that are left.
    doubts: Vec<(usize, usize, bool, Readings)>,
    /// The start of each split, if those are asked for.
    starts: Option<Vec<u64>>,
}

#[derive(Serialize, Deserialize)]
pub struct Survey(Arc<CsvFiles>, Vec<Question>);

impl Survey {
    pub fn new(table: Arc<CsvFiles>, columns: &[usize]) -> Option<Self> {
        let known = table.known.lock();
        let types = &known.types;
        let question = |file: usize| {
            let shown = columns.iter().filter_map(|&at| types.shown.get(at).copied());
            let open = shown.filter(|&column| {
                types.is_in_doubt(file, column) && !types.surveyed.contains(&(file, column))
            });
            let doubt = |column: usize| {
                Some((
                    table.columns.places[file][column]?,
                    column,
                    types.declared[column].is_some(),
                    types.readings[file][column],
                ))
            };
            let mut doubts = Vec::from_iter(open.filter_map(doubt));
            doubts.sort_unstable_by_key(|doubt| doubt.0);
            doubts.dedup();
            let starts = known.misleading.contains(&file).then(Vec::new);
            (!doubts.is_empty() || starts.is_some()).then_some(Question { file, doubts, starts })
        };
        let questions = Vec::from_iter((0..table.files.len()).filter_map(question));
        drop(known);
        (!questions.is_empty()).then_some(Self(table, questions))
    }

    fn splits(&self, file: usize) -> std::ops::Range<usize> {
        self.0.splits.partition_point(|split| split.file < file)
            ..self.0.splits.partition_point(|split| split.file <= file)
    }
}

impl Source for Survey {
    fn name(&self) -> String {
        "survey_csv".into()
    }

    fn partitions(&self) -> usize {
        self.1.len()
    }

    fn weight(&self, partition: usize) -> u64 {
        self.0.files[self.1[partition].file].text.text_bytes()
    }

    fn memory(&self, sizes: Sizes) -> usize {
        3 * sizes.batch()
    }

    fn read(&self, cx: Cx<'_>, partition: usize, _: Out<'_>) -> Res {
        let (mut question, options) = (self.1[partition].clone(), &self.0.options);
        let (file, splits) =
            (&self.0.files[question.file], &self.0.splits[self.splits(question.file)]);
        let (mut rows, first) =
            (Rows::new(question.doubts.iter().map(|doubt| doubt.0)), file.head.rows.start);
        let reading = Reading { kind: Kind::Text, spelling: 0, is_declared: false };
        let rule = Rule {
            reading,
            syntax: file.head.syntax,
            format: None,
            null_values: &options.null_values,
        };
        question.starts.iter_mut().for_each(|starts| starts.push(first));
        let ended = file.each_block(cx, options, first..u64::MAX, &mut |block| {
            if let Some(starts) = &mut question.starts {
                for end in block.tokens.ends().map(|end| block.offset + end as u64) {
                    starts.resize(
                        starts.len()
                            + splits[starts.len()..]
                                .iter()
                                .take_while(|split| split.bytes.start <= end)
                                .count(),
                        end,
                    );
                }
            }
            if !question.doubts.iter().any(|doubt| doubt.3.doubt().is_some()) {
                return if question.starts.is_some() { Ok(()) } else { Err(Fault::Enough) };
            }
            rows.cut(&block, &file.head);
            for (wanted, (_, _, is_declared, left)) in question.doubts.iter_mut().enumerate() {
                for row in 0..rows.len {
                    let own = rule.with_text(rows.field(&block, row, wanted), |text| {
                        left.reading(text, *is_declared)
                    });
                    *left = own.ok().flatten().filter(|own| !own.is_empty()).unwrap_or(*left);
                }
            }
            Ok(())
        });
        // A row that does not end is for the split that it starts in to report.
        or_enough(ended.map(drop))?;
        question.starts.iter_mut().for_each(|starts| starts.resize(splits.len(), u64::MAX));
        cx.note(&question)
    }

    fn review(&self, notes: Vec<Vec<u8>>) -> Res {
        let (mut known, mut found) = (self.0.known.lock(), Vec::new());
        for note in notes {
            let Question { file, doubts, starts } = codec::decode(&note)?;
            if let Some(starts) = starts {
                known.starts[self.splits(file)]
                    .iter_mut()
                    .zip(starts)
                    .for_each(|(known, start)| *known = Some(start));
                known.misleading.retain(|&other| other != file);
            }
            known.types.surveyed.extend(doubts.iter().map(|doubt| (file, doubt.1)));
            found.extend(doubts.iter().map(|doubt| (file, doubt.1, doubt.3, 0)));
        }
        let before = known.types.schema.clone();
        let replan = known.types.learn(&self.0.files, &self.0.columns, &found);
        replan.filter(|_| known.types.schema != before).map_or(Ok(()), Err)
    }
}
