//! A history of bounded length: the older its entries are, the more of them are merged into one.

/// Times are in microseconds.
pub trait Entry: Clone {
    fn start(&self) -> u64;

    fn end(&self) -> u64;

    /// Takes in the entry that follows it.
    fn absorb(&mut self, later: &Self);
}

#[derive(Debug)]
pub struct Timeline<E>(Vec<E>);

impl<E> Default for Timeline<E> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

/// Merges neighbours for as long as they span no more than `longest` allows for the earlier one.
fn merge<E: Entry>(entries: &mut Vec<E>, longest: impl Fn(&E) -> u64) {
    entries.dedup_by(|later, earlier| {
        let fits = later.end().saturating_sub(earlier.start()) <= longest(earlier);
        if fits {
            earlier.absorb(later);
        }
        fits
    });
}

impl<E: Entry> Timeline<E> {
    pub fn last_mut(&mut self) -> Option<&mut E> {
        self.0.last_mut()
    }

    pub fn push(&mut self, entry: E, len_max: usize) {
        let (now, first) = (entry.end(), self.0.first().map_or(0, E::start));
        self.0.push(entry);
        if self.0.len() <= len_max {
            return;
        }
        // Recent entries stay fine enough for a short window, and the oldest for a view of all.
        let mut parts = len_max as u64;
        while self.0.len() > len_max / 4 * 3 && parts > 0 {
            let longest =
                |entry: &E| (6 * now.saturating_sub(entry.start())).min(now - first) / parts;
            merge(&mut self.0, longest);
            parts = parts * 3 / 4;
        }
    }

    /// Those that end after `from`, with any that are much shorter than `finest` merged.
    pub fn since(&self, from: u64, finest: u64) -> Vec<E> {
        let mut entries = self.0[self.0.partition_point(|entry| entry.end() < from)..].to_vec();
        merge(&mut entries, |_| finest);
        entries
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A start, an end and a count.
    impl Entry for [u64; 3] {
        fn start(&self) -> u64 {
            self[0]
        }

        fn end(&self) -> u64 {
            self[1]
        }

        fn absorb(&mut self, later: &Self) {
            (self[1], self[2]) = (later[1], self[2] + later[2]);
        }
    }

    #[test]
    fn a_million_entries_are_all_counted_in_few_and_the_latest_are_fine() {
        let mut timeline = Timeline::default();
        (0..1_000_000).for_each(|at| timeline.push([10 * at, 10 * at + 9, 1], 2000));
        let all = timeline.since(0, 0);
        assert!(all.len() <= 2000);
        assert_eq!(all.iter().map(|entry| entry[2]).sum::<u64>(), 1_000_000);
        assert!(all.iter().all(|entry| entry[2] < 5000));
        assert!(timeline.since(9_999_000, 0).len() > 90);
    }
}
