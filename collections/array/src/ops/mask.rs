//! Selection by a lazy mask.

use serde::{Deserialize, Serialize};
use tidemill_runtime::{Error, Result};

use crate::layout::Wishes;
use crate::lower::{self, Block, Blockwise, Body, Reach};
use crate::number::for_size;
use crate::{Array, Cuts, DType, Ragged};

#[derive(Serialize, Deserialize)]
struct Keep {
    row_bytes: usize,
}

/// Moves the rows that are kept to the front, without a branch, and returns how many there are.
fn compact<const N: usize>(rows: &mut [[u8; N]], mask: &[u8]) -> usize {
    mask.iter().enumerate().fold(0, |kept, (at, &keep)| {
        rows[kept] = rows[at];
        kept + usize::from(keep)
    })
}

impl Body for Keep {
    fn run(&self, block: &mut Block<'_>) -> Result<()> {
        let (mask, row) = (block.read(1)?, self.row_bytes);
        let count: usize = mask.iter().map(|&keep| usize::from(keep)).sum();
        let mut kept = block.task.buffer("chunk", count * row)?;
        if count > 0 {
            let mut rows = block.read(0)?;
            if row.is_power_of_two() && row <= 16 {
                for_size!(row, N => compact::<N>(rows.as_chunks_mut().0, &mask));
                kept.copy_from_slice(&rows[..count * row]);
            } else {
                let wanted =
                    rows.chunks_exact(row).zip(mask.iter()).filter(|(_, keep)| **keep != 0);
                kept.chunks_exact_mut(row)
                    .zip(wanted)
                    .for_each(|(to, (from, _))| to.copy_from_slice(from));
            }
        }
        block.emit(0, kept)
    }
}

impl Array {
    /// NumPy's `x[mask]`: the elements where a `bool` array is true, in row-major order. A mask that has only
    /// the first axes selects whole rows of the others.
    ///
    /// # Errors
    /// If the mask is not `bool`, or its shape is not the start of the array's.
    pub fn mask(&self, mask: &Self) -> Result<Ragged> {
        let row = self
            .shape()
            .strip_prefix(mask.shape())
            .filter(|row| mask.dtype() == DType::Bool && !row.contains(&0))
            .ok_or_else(|| {
                Error::invalid(format_args!(
                    "a mask of {:?} {} cannot select from shape {:?}",
                    mask.shape(),
                    mask.dtype(),
                    self.shape()
                ))
            })?;
        let row_len: usize = row.iter().product();
        let inputs = vec![self.reshaped(&[mask.size(), row_len])?, mask.ravel()];
        Ok(Ragged::new(self.dtype(), row, inputs, move |plan, inputs| {
            let (rows, size) = (&inputs[0], inputs[0].dtype().size());
            let fixed = [rows.0.layout.0[0].fixed.clone(), Some(Cuts::whole(row_len))];
            let wishes = Wishes::of(
                lower::task_grid(plan, rows, size)?
                    .most_elements()
                    .min(lower::chunk_bytes(plan) / size),
            );
            let mut layout = lower::lower(plan, rows)?.layout.fixing(fixed);
            layout.0[0]
                .grain
                .take_if(|grain| grain.longest() * row_len * size > lower::lane_bytes_max(plan));
            let grid = layout.grid(rows.shape(), &wishes);
            let blocks = Blockwise::new(&grid).input(plan, rows, Reach::same(&grid))?.input(
                plan,
                &inputs[1],
                vec![Reach::along(0, &grid.0[0])],
            )?;
            Ok(blocks
                .add(plan, "mask", Keep { row_bytes: row_len * size }, grid.most_elements() * size)?
                .into())
        }))
    }
}
