//! Runs a rule over tiles. The states of `n` results lie in planes of `n` words, one for each word
//! of a state.

use std::marker::PhantomData;

use super::rules::{Rule, Wide};
use crate::region::{Dims, each_index};
use crate::simd::vectorized;

const LANES: usize = 16;
/// Rows narrower than a vector are joined this many at a time into one wide row.
const JOINED_ROWS: usize = 16;

/// One axis of a dense tile.
#[derive(Debug, Clone, Copy)]
pub(super) struct TileAxis {
    pub len: usize,
    /// The distance between its states; 0 if it is folded.
    pub state: usize,
    /// The distance between its positions among the folded elements.
    pub position: u64,
}

/// A tile, with the state and the position of its first element.
pub(super) struct Tile<'a> {
    pub elements: &'a [u8],
    pub axes: Dims<TileAxis>,
    pub state: usize,
    pub position: u64,
}

/// A rule, for one type, behind a pointer.
pub(super) trait Engine {
    fn words(&self) -> usize;
    fn clear(&self, states: &mut [f64]);
    fn fold(&self, states: &mut [f64], tile: Tile<'_>);
    fn merge(&self, states: &mut [f64], later: &[f64]);
}

pub(super) fn engine<R: Rule<T, N> + 'static, T: Wide, const N: usize>() -> Box<dyn Engine> {
    Box::new(Typed::<R, T, N>(PhantomData))
}

struct Typed<R, T, const N: usize>(PhantomData<(R, T)>);

/// Rows of elements, all folded into one row of states.
#[derive(Clone, Copy)]
struct Block<'a, T> {
    elements: &'a [T],
    width: usize,
    position: u64,
    /// From one row's position to the next one's.
    step: u64,
}

#[inline(always)]
pub(super) fn load<const N: usize>(states: &[f64], at: usize) -> [f64; N] {
    let plane = states.len() / N;
    std::array::from_fn(|word| states[word * plane + at])
}

#[inline(always)]
fn save<const N: usize>(states: &mut [f64], at: usize, state: [f64; N]) {
    let plane = states.len() / N;
    (0..N).for_each(|word| states[word * plane + at] = state[word]);
}

impl<R: Rule<T, N>, T: Wide, const N: usize> Typed<R, T, N> {
    /// Folds `L` columns, from `column` on, with their states in registers. `HOPEFULLY`, it gives up
    /// if it meets a NaN, and then returns false with the states unchanged.
    #[inline(always)]
    fn columns<const L: usize, const HOPEFULLY: bool>(
        states: &mut [f64],
        first: usize,
        block: Block<'_, T>,
        column: usize,
    ) -> bool {
        let (plane, at) = (states.len() / N, first + column);
        let mut lanes = [[0.0; L]; N];
        for (word, lanes) in lanes.iter_mut().enumerate() {
            lanes.copy_from_slice(&states[word * plane + at..][..L]);
        }
        let (mut position, mut start) = (block.position, column);
        while let Some(row) = block.elements.get(start..).and_then(<[T]>::first_chunk::<L>) {
            for lane in 0..L {
                let mut state = [0.0; N];
                for word in 0..N {
                    state[word] = lanes[word][lane];
                }
                state = if HOPEFULLY {
                    R::step_hopefully(state, row[lane], position)
                } else {
                    R::step(state, row[lane], position)
                };
                for word in 0..N {
                    lanes[word][lane] = state[word];
                }
            }
            (position, start) = (position + block.step, start + block.width);
        }
        if HOPEFULLY && lanes[0].iter().fold(false, |any, word| any | word.is_nan()) {
            return false;
        }
        for (word, lanes) in lanes.iter().enumerate() {
            states[word * plane + at..][..L].copy_from_slice(lanes);
        }
        true
    }

    #[inline(never)]
    fn rows(states: &mut [f64], first: usize, block: Block<'_, T>) {
        let (wide, narrow) = (block.width / LANES * LANES, block.width / 4 * 4);
        vectorized!({
            let mut done = 0;
            while R::HOPES
                && done < wide
                && Self::columns::<LANES, true>(states, first, block, done)
            {
                done += LANES;
            }
            for column in (done..wide).step_by(LANES) {
                Self::columns::<LANES, false>(states, first, block, column);
            }
            for column in (wide..narrow).step_by(4) {
                Self::columns::<4, false>(states, first, block, column);
            }
        });
        for column in narrow..block.width {
            Self::columns::<1, false>(states, first, block, column);
        }
    }

    #[inline(always)]
    fn block(states: &mut [f64], first: usize, mut block: Block<'_, T>, spare: &mut [f64]) {
        let joined = block.width * JOINED_ROWS;
        if block.width >= LANES {
            return Self::rows(states, first, block);
        }
        if block.elements.len() >= 2 * N * joined {
            let (whole, rest) = block.elements.split_at(block.elements.len() / joined * joined);
            let lanes = &mut spare[..N * joined];
            Self(PhantomData).clear(lanes);
            Self::rows(
                lanes,
                0,
                Block { elements: whole, width: joined, position: 0, step: JOINED_ROWS as u64 },
            );
            for column in 0..block.width {
                let mut state = load(states, first + column);
                for row in 0..JOINED_ROWS {
                    let lane = load(lanes, row * block.width + column);
                    state = R::merge(
                        state,
                        R::place(lane, |at| block.position + (at + row as u64) * block.step),
                    );
                }
                save(states, first + column, state);
            }
            block.position += (whole.len() / block.width) as u64 * block.step;
            block.elements = rest;
        }
        for column in 0..block.width {
            Self::columns::<1, false>(states, first, block, column);
        }
    }
}

impl<R: Rule<T, N>, T: Wide, const N: usize> Engine for Typed<R, T, N> {
    fn words(&self) -> usize {
        N
    }

    fn clear(&self, states: &mut [f64]) {
        let plane = states.len() / N;
        (0..N).for_each(|word| states[word * plane..][..plane].fill(R::EMPTY[word]));
    }

    fn fold(&self, states: &mut [f64], tile: Tile<'_>) {
        const ONE: TileAxis = TileAxis { len: 1, state: 0, position: 0 };
        let mut axes = simplified(&tile.axes);
        let mut pop_if = |wanted: fn(&TileAxis) -> bool| {
            if axes.last().is_some_and(wanted) { axes.pop().expect("just seen") } else { ONE }
        };
        let (width, rows, blocks) =
            (pop_if(|a| a.state == 1).len, pop_if(|a| a.state == 0), pop_if(|_| true));
        let mut elements =
            bytemuck::cast_slice::<u8, T>(tile.elements).chunks_exact(width * rows.len);
        let mut spare = [0.0; 4 * LANES * JOINED_ROWS];
        each_index(&axes.iter().map(|axis| axis.len).collect::<Dims>(), |index| {
            let (mut first, mut position) = (tile.state, tile.position);
            for (axis, &at) in axes.iter().zip(index) {
                (first, position) = (first + at * axis.state, position + at as u64 * axis.position);
            }
            for elements in elements.by_ref().take(blocks.len) {
                Self::block(
                    states,
                    first,
                    Block { elements, width, position, step: rows.position },
                    &mut spare,
                );
                (first, position) = (first + blocks.state, position + blocks.position);
            }
        });
    }

    fn merge(&self, states: &mut [f64], later: &[f64]) {
        for at in 0..states.len() / N {
            save(states, at, R::merge(load(states, at), load(later, at)));
        }
    }
}

/// The axes that have more than one position, with neighbours merged where their strides allow.
fn simplified(axes: &[TileAxis]) -> Dims<TileAxis> {
    let mut merged = Dims::<TileAxis>::new();
    for mut axis in axes.iter().copied().filter(|axis| axis.len > 1) {
        let spans = (axis.state * axis.len, axis.position * axis.len as u64);
        if merged.last().is_some_and(|outer| (outer.state, outer.position) == spans) {
            axis.len *= merged.pop().expect("just seen").len;
        }
        merged.push(axis);
    }
    merged
}
