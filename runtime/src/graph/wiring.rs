//! Which tasks of one stage each task of another reads, said by rule instead of edge by edge.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::{Error, Result};

/// Which producers (tasks of the stage that is read) each consumer (task of the reading stage) gets.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Wiring {
    /// Every consumer gets all producers, through one shared list, once their stage has finished.
    All,
    /// Consumers and producers are each in a row.
    Row(Link),
    /// Consumers and producers are each in a row-major grid, and each of the producers' axes is
    /// wired by itself. A consumer gets its producers in row-major order.
    Grid {
        /// The shape of the consumers' grid.
        consumers: Vec<u32>,
        /// The axes of the producers' grid.
        producers: Vec<GridAxis>,
    },
}

impl Wiring {
    /// Consumer `i` gets producer `i`.
    pub const SAME: Self = Self::Row(Link::Same);
}

/// One axis of a grid of producers.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct GridAxis {
    /// How many producers lie along it.
    pub len: u32,
    /// The consumers' axis that picks among them, and how. With `None` a consumer gets them all.
    pub follows: Option<(usize, Link)>,
}

/// How a position among consumers picks positions among producers.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Link {
    /// Position `i` picks `i`.
    Same,
    /// Position `i` picks the `i`th run of this many; the last run may be shorter.
    Groups(u32),
    /// Position `i` picks the `i`th list.
    Lists(Arc<Lists>),
}

/// Many short lists of positions, in two allocations.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Lists {
    ends: Vec<usize>,
    items: Vec<u32>,
}

impl Lists {
    /// Appends a list.
    pub fn push(&mut self, list: impl IntoIterator<Item = u32>) {
        self.items.extend(list);
        self.ends.push(self.items.len());
    }

    /// How many lists there are.
    pub fn len(&self) -> usize {
        self.ends.len()
    }

    /// Whether there are no lists.
    pub fn is_empty(&self) -> bool {
        self.ends.is_empty()
    }

    /// The `at`th list.
    pub fn get(&self, at: usize) -> &[u32] {
        &self.items[at.checked_sub(1).map_or(0, |before| self.ends[before])..self.ends[at]]
    }

    fn bytes(&self) -> u64 {
        (size_of_val(&*self.ends) + size_of_val(&*self.items)) as u64
    }

    /// For each of `len` items, the lists that hold it.
    fn invert(&self, len: u32) -> Self {
        let mut ends = vec![0; len as usize];
        self.items.iter().for_each(|&item| ends[item as usize] += 1);
        let mut start = 0;
        for end in &mut ends {
            start += std::mem::replace(end, start);
        }
        let mut items = vec![0; self.items.len()];
        for at in 0..self.len() {
            for &item in self.get(at) {
                items[ends[item as usize]] = at as u32;
                ends[item as usize] += 1;
            }
        }
        Self { ends, items }
    }
}

impl<L: IntoIterator<Item = u32>> FromIterator<L> for Lists {
    fn from_iter<I: IntoIterator<Item = L>>(lists: I) -> Self {
        let mut all = Self::default();
        lists.into_iter().for_each(|list| all.push(list));
        all
    }
}

/// A wiring resolved against the sizes of its two stages, to be followed either way.
#[derive(Debug, Clone, Default)]
pub(crate) struct Edges {
    pub producers: Relation,
    pub consumers: Relation,
}

/// The tasks on the far side of each task: a product of one term for each axis, innermost first.
#[derive(Debug, Clone, Default)]
pub(crate) struct Relation(SmallVec<[Term; 1]>);

#[derive(Debug, Clone)]
struct Term {
    from: Dimension,
    to: Dimension,
    pick: Pick,
}

#[derive(Debug, Clone, Copy)]
struct Dimension {
    len: u32,
    stride: u32,
}

#[derive(Debug, Clone)]
enum Pick {
    Same,
    Every,
    Members(u32),
    GroupOf(u32),
    Lists(Arc<Lists>),
}

impl Term {
    fn position(&self, task: u32) -> u32 {
        let position = if self.from.stride == 1 { task } else { task / self.from.stride };
        if position < self.from.len { position } else { position % self.from.len }
    }

    fn count(&self, position: u32) -> u32 {
        match &self.pick {
            Pick::Same | Pick::GroupOf(_) => 1,
            Pick::Every => self.to.len,
            Pick::Members(size) => (self.to.len - position * size).min(*size),
            Pick::Lists(lists) => lists.get(position as usize).len() as u32,
        }
    }

    fn nth(&self, position: u32, n: u32) -> u32 {
        match &self.pick {
            Pick::Same => position,
            Pick::Every => n,
            Pick::Members(size) => position * size + n,
            Pick::GroupOf(size) => position / size,
            Pick::Lists(lists) => lists.get(position as usize)[n as usize],
        }
    }
}

impl Relation {
    pub fn count(&self, task: u32) -> u32 {
        self.0.iter().map(|term| term.count(term.position(task))).product()
    }

    pub fn nth(&self, task: u32, mut n: u32) -> u32 {
        if let [only] = &*self.0 {
            return only.nth(only.position(task), n) * only.to.stride;
        }
        let mut far = 0;
        for term in &self.0 {
            let position = term.position(task);
            let count = term.count(position);
            far += term.nth(position, n % count) * term.to.stride;
            n /= count;
        }
        far
    }

    pub fn of(&self, task: u32) -> impl ExactSizeIterator<Item = u32> + DoubleEndedIterator {
        (0..self.count(task)).map(move |n| self.nth(task, n))
    }

    /// Whether every task has someone on the far side.
    pub fn is_total(&self) -> bool {
        self.0.iter().all(|term| match &term.pick {
            Pick::Lists(lists) => (0..lists.len()).all(|at| !lists.get(at).is_empty()),
            _ => term.to.len > 0,
        })
    }

    pub fn bytes(&self) -> u64 {
        let bytes =
            |term: &Term| if let Pick::Lists(lists) = &term.pick { lists.bytes() } else { 0 };
        self.0.iter().map(bytes).sum()
    }
}

fn dimensions(shape: &[u32], tasks: u32) -> Result<SmallVec<[Dimension; 4]>> {
    if shape.iter().try_fold(1u32, |size, &len| size.checked_mul(len)) != Some(tasks) {
        return Err(Error::invalid(format_args!("a grid of {shape:?} is not {tasks} tasks")));
    }
    let stride = |axis: usize| shape[axis + 1..].iter().fold(1u32, |n, &len| n.saturating_mul(len));
    Ok((0..shape.len()).map(|axis| Dimension { len: shape[axis], stride: stride(axis) }).collect())
}

/// A link's picks forwards and backwards.
fn picks(link: &Link, consumers: u32, producers: u32) -> Result<(Pick, Pick)> {
    match link {
        Link::Same if consumers == producers => Ok((Pick::Same, Pick::Same)),
        &Link::Groups(size @ 1..) if consumers == producers.div_ceil(size) => {
            Ok((Pick::Members(size), Pick::GroupOf(size)))
        }
        Link::Lists(lists)
            if lists.len() == consumers as usize && lists.items.iter().all(|&n| n < producers) =>
        {
            Ok((Pick::Lists(lists.clone()), Pick::Lists(Arc::new(lists.invert(producers)))))
        }
        _ => Err(Error::invalid(format_args!(
            "the wiring does not fit {consumers} consumers and {producers} producers"
        ))),
    }
}

impl Edges {
    /// `None` for [`Wiring::All`], which has no edges of its own.
    pub fn resolve(wiring: &Wiring, consumers: u32, producers: u32) -> Result<Option<Self>> {
        match wiring {
            Wiring::All => Ok(None),
            Wiring::Row(link) => {
                let axis = GridAxis { len: producers, follows: Some((0, link.clone())) };
                Self::of_grids(&[consumers], consumers, &[axis], producers).map(Some)
            }
            Wiring::Grid { consumers: shape, producers: axes } => {
                Self::of_grids(shape, consumers, axes, producers).map(Some)
            }
        }
    }

    fn of_grids(shape: &[u32], consumers: u32, axes: &[GridAxis], producers: u32) -> Result<Self> {
        const NOWHERE: Dimension = Dimension { len: 1, stride: 1 };
        let lens: SmallVec<[u32; 4]> = axes.iter().map(|axis| axis.len).collect();
        let mut unused: SmallVec<[_; 4]> =
            dimensions(shape, consumers)?.into_iter().map(Some).collect();
        let mut edges = Self::default();
        for (axis, producer) in axes.iter().zip(dimensions(&lens, producers)?).rev() {
            let Some((followed, link)) = &axis.follows else {
                edges.producers.0.push(Term { from: NOWHERE, to: producer, pick: Pick::Every });
                continue;
            };
            let consumer = unused.get_mut(*followed).and_then(Option::take).ok_or_else(|| {
                Error::invalid(format_args!("axis {followed} is missing or followed twice"))
            })?;
            let (forwards, backwards) = picks(link, consumer.len, producer.len)?;
            edges.producers.0.push(Term { from: consumer, to: producer, pick: forwards });
            edges.consumers.0.push(Term { from: producer, to: consumer, pick: backwards });
        }
        let every = |to| Term { from: NOWHERE, to, pick: Pick::Every };
        edges.consumers.0.extend(unused.into_iter().rev().flatten().map(every));
        Ok(edges)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_grid_gives_the_same_edges_both_ways() {
        let lists = Link::Lists(Arc::new([vec![2, 0], vec![], vec![0, 0]].into_iter().collect()));
        let producers = vec![
            GridAxis { len: 5, follows: Some((2, Link::Groups(3))) },
            GridAxis { len: 2, follows: None },
            GridAxis { len: 3, follows: Some((0, lists)) },
        ];
        let wiring = Wiring::Grid { consumers: vec![3, 4, 2], producers };
        let edges = Edges::resolve(&wiring, 24, 30).unwrap().unwrap();
        assert_eq!(edges.producers.of(1).collect::<Vec<_>>(), [20, 18, 23, 21, 26, 24, 29, 27]);

        let edges = &edges;
        let forwards: Vec<_> =
            (0..24).flat_map(|c| edges.producers.of(c).map(move |p| (c, p))).collect();
        let backwards: Vec<_> =
            (0..30).flat_map(|p| edges.consumers.of(p).map(move |c| (c, p))).collect();
        let sorted = |mut pairs: Vec<(u32, u32)>| {
            pairs.sort_unstable();
            pairs
        };
        assert_eq!(sorted(forwards), sorted(backwards));
        assert!(!edges.consumers.is_total());
    }
}
