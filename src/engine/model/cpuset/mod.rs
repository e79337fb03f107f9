//! Sets of CPU or NUMA node ids.

mod notation;

use std::ops::{BitAnd, BitOr, BitOrAssign, Sub};
use std::sync::Arc;

use smallvec::SmallVec;

/// The kernel's own ceiling (`CONFIG_NR_CPUS`).
pub const MAX_CPUS: usize = 8192;

/// A bit set. The last word is never zero, so equal sets have equal words.
/// Clones share their words, because the ledger holds the shared pool several times for every container.
#[derive(Clone, Default, Eq, PartialOrd, Ord)]
pub struct CpuSet(Option<Arc<[u64]>>);

/// The words of a set in the making.
#[derive(Default)]
pub struct Draft(SmallVec<[u64; 8]>);

/// NUMA node ids share the notation.
pub type NodeSet = CpuSet;

impl Draft {
    pub fn of(set: &CpuSet) -> Self {
        Self(SmallVec::from_slice(set.words()))
    }

    /// Returns whether `id` is new.
    pub fn insert(&mut self, id: usize) -> bool {
        let (word, bit) = (&mut self.grow(id / 64 + 1)[id / 64], 1 << (id % 64));
        std::mem::replace(word, *word | bit) & bit == 0
    }

    fn insert_range(&mut self, low: usize, high: usize) {
        for (index, word) in self.grow(high / 64 + 1).iter_mut().enumerate().take(high / 64 + 1).skip(low / 64) {
            let from = low.saturating_sub(index * 64);
            let to = (high - index * 64).min(63);
            *word |= (u64::MAX << from) & (u64::MAX >> (63 - to));
        }
    }

    fn grow(&mut self, words: usize) -> &mut [u64] {
        if self.0.len() < words {
            self.0.resize(words, 0);
        }
        &mut self.0
    }

    pub fn finish(self) -> CpuSet {
        CpuSet(self.0.iter().rposition(|word| *word != 0).map(|last| self.0[..=last].into()))
    }
}

impl CpuSet {
    pub fn new() -> Self {
        Self::default()
    }

    /// Copies the set; for many ids, collect them or use a `Draft`.
    pub fn insert(&mut self, id: usize) {
        let mut draft = Draft::of(self);
        draft.insert(id);
        *self = draft.finish();
    }

    pub fn contains(&self, id: usize) -> bool {
        self.word(id / 64) >> (id % 64) & 1 == 1
    }

    pub fn len(&self) -> usize {
        self.words().iter().map(|word| word.count_ones() as usize).sum()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    pub fn first(&self) -> Option<usize> {
        self.iter().next()
    }

    pub fn iter(&self) -> impl Iterator<Item = usize> + '_ {
        self.words().iter().enumerate().flat_map(|(index, &word)| {
            let mut rest = word;
            std::iter::from_fn(move || {
                let bit = (rest != 0).then(|| rest.trailing_zeros() as usize)?;
                rest &= rest - 1;
                Some(index * 64 + bit)
            })
        })
    }

    pub fn is_subset(&self, other: &Self) -> bool {
        self.words().iter().enumerate().all(|(i, word)| word & !other.word(i) == 0)
    }

    pub fn intersects(&self, other: &Self) -> bool {
        self.words().iter().zip(other.words()).any(|(a, b)| a & b != 0)
    }

    /// `None` for the empty set, which to a runtime means "not set".
    pub fn non_empty(self) -> Option<Self> {
        (!self.is_empty()).then_some(self)
    }

    /// The set as little-endian bytes, as systemd takes it.
    pub fn to_bytes(&self) -> Vec<u8> {
        self.words().iter().flat_map(|word| word.to_le_bytes()).collect()
    }

    fn words(&self) -> &[u64] {
        self.0.as_deref().unwrap_or_default()
    }

    fn word(&self, index: usize) -> u64 {
        self.words().get(index).copied().unwrap_or(0)
    }

    fn combine(&self, other: &Self, words: usize, op: impl Fn(u64, u64) -> u64) -> Self {
        Draft((0..words).map(|i| op(self.word(i), other.word(i))).collect()).finish()
    }
}

impl PartialEq for CpuSet {
    fn eq(&self, other: &Self) -> bool {
        let (ours, theirs) = (self.words(), other.words());
        ours.len() == theirs.len() && (std::ptr::eq(ours, theirs) || ours.iter().zip(theirs).all(|(a, b)| a == b))
    }
}

impl BitOr for &CpuSet {
    type Output = CpuSet;
    fn bitor(self, other: Self) -> CpuSet {
        self.combine(other, self.words().len().max(other.words().len()), |a, b| a | b)
    }
}

impl BitAnd for &CpuSet {
    type Output = CpuSet;
    fn bitand(self, other: Self) -> CpuSet {
        self.combine(other, self.words().len().min(other.words().len()), |a, b| a & b)
    }
}

impl Sub for &CpuSet {
    type Output = CpuSet;
    fn sub(self, other: Self) -> CpuSet {
        self.combine(other, self.words().len(), |a, b| a & !b)
    }
}

impl BitOrAssign<&CpuSet> for CpuSet {
    fn bitor_assign(&mut self, other: &CpuSet) {
        *self = &*self | other;
    }
}

impl FromIterator<usize> for CpuSet {
    fn from_iter<I: IntoIterator<Item = usize>>(ids: I) -> Self {
        let mut set = Draft::default();
        for id in ids {
            set.insert(id);
        }
        set.finish()
    }
}

impl<'a> FromIterator<&'a CpuSet> for CpuSet {
    fn from_iter<I: IntoIterator<Item = &'a CpuSet>>(sets: I) -> Self {
        let mut union = Draft::default();
        for words in sets.into_iter().map(Self::words) {
            union.grow(words.len()).iter_mut().zip(words).for_each(|(ours, theirs)| *ours |= theirs);
        }
        union.finish()
    }
}

/// Shorthand for tests.
#[cfg(test)]
pub fn set(list: &str) -> CpuSet {
    list.parse().unwrap()
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn operations_agree_with_a_tree_set() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let mut random = || -> BTreeSet<usize> {
                let ceiling = rng.usize(1..700);
                (0..rng.usize(0..200)).map(|_| rng.usize(0..ceiling)).collect()
            };
            let (a, b) = (random(), random());
            let bits = |tree: &BTreeSet<usize>| tree.iter().copied().collect::<CpuSet>();
            let (x, y) = (bits(&a), bits(&b));
            assert_eq!(&x | &y, bits(&(&a | &b)));
            assert_eq!(&x & &y, bits(&(&a & &b)));
            assert_eq!(&x - &y, bits(&(&a - &b)));
            assert_eq!(x.is_subset(&y), a.is_subset(&b));
            assert_eq!(x.intersects(&y), !a.is_disjoint(&b));
            assert_eq!(x.iter().collect::<BTreeSet<_>>(), a);
            assert_eq!(set(&x.to_string()), x);
        }
    }
}
