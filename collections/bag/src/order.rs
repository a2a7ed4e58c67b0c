//! Orders for keys that may be floats.

use std::cmp::Ordering;

use serde::{Deserialize, Serialize};

fn is_nan<K: PartialOrd>(key: &K) -> bool {
    key.partial_cmp(key).is_none()
}

/// Ascending, with NaN last.
pub(crate) fn ascending<K: PartialOrd>(a: &K, b: &K) -> Ordering {
    a.partial_cmp(b).unwrap_or_else(|| is_nan(a).cmp(&is_nan(b)))
}

/// Descending, with NaN last.
pub(crate) fn descending<K: PartialOrd>(a: &K, b: &K) -> Ordering {
    b.partial_cmp(a).unwrap_or_else(|| is_nan(a).cmp(&is_nan(b)))
}

/// A key that is ordered by [`ascending`].
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Ascending<K>(pub K);

impl<K: PartialOrd> Ord for Ascending<K> {
    fn cmp(&self, other: &Self) -> Ordering {
        ascending(&self.0, &other.0)
    }
}

impl<K: PartialOrd> PartialOrd for Ascending<K> {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl<K: PartialOrd> PartialEq for Ascending<K> {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl<K: PartialOrd> Eq for Ascending<K> {}
