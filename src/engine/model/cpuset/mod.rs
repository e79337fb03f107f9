//! Sets of CPU or NUMA node ids.

mod notation;

use std::marker::PhantomData;
use std::ops::{BitAnd, BitOr, BitOrAssign, Sub};
use std::sync::Arc;

/// The kernel's own ceiling (`CONFIG_NR_CPUS`).
pub const MAX_CPUS: usize = 8192;

/// A bit set. The last word is never zero, so equal sets have equal words.
/// Clones share their words, because the ledger holds the shared pool several times for every container.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct IdSet<Of>(Arc<[u64]>, PhantomData<Of>);

pub type CpuSet = IdSet<Cpus>;
pub type NodeSet = IdSet<NumaNodes>;

/// What the ids of a set name. It keeps a set of CPUs from being passed for one of nodes.
pub trait IdKind: Clone + Default + Ord {}

#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Cpus;

#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct NumaNodes;

impl IdKind for Cpus {}
impl IdKind for NumaNodes {}

/// Sets the bits from `low` to `high`, both included.
fn set_bits(words: &mut Vec<u64>, low: usize, high: usize) {
    let (first_word, last_word) = (low / 64, high / 64);
    if words.len() <= last_word {
        words.resize(last_word + 1, 0);
    }
    for (index, word) in words.iter_mut().enumerate().take(last_word + 1).skip(first_word) {
        let from = if index == first_word { low % 64 } else { 0 };
        let to = if index == last_word { high % 64 } else { 63 };
        *word |= (u64::MAX << from) & (u64::MAX >> (63 - to));
    }
}

/// The positions of the bits that are set, in order.
fn ids_in(words: impl Iterator<Item = u64>) -> impl Iterator<Item = usize> {
    words.enumerate().flat_map(|(index, mut rest)| {
        std::iter::from_fn(move || {
            let bit = (rest != 0).then(|| rest.trailing_zeros() as usize)?;
            rest &= rest - 1;
            Some(index * 64 + bit)
        })
    })
}

impl<Of: IdKind> IdSet<Of> {
    pub fn new() -> Self {
        Self::default()
    }

    fn from_words(mut words: Vec<u64>) -> Self {
        while words.last() == Some(&0) {
            words.pop();
        }
        Self(words.into(), PhantomData)
    }

    pub fn insert(&mut self, id: usize) {
        let mut words = self.0.to_vec();
        set_bits(&mut words, id, id);
        *self = Self::from_words(words);
    }

    pub fn contains(&self, id: usize) -> bool {
        self.word(id / 64) >> (id % 64) & 1 == 1
    }

    pub fn len(&self) -> usize {
        self.0.iter().map(|word| word.count_ones() as usize).sum()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn first(&self) -> Option<usize> {
        self.iter().next()
    }

    pub fn iter(&self) -> impl Iterator<Item = usize> + '_ {
        ids_in(self.0.iter().copied())
    }

    /// The first and the last id of each run of consecutive ids.
    fn ranges(&self) -> impl Iterator<Item = (usize, usize)> + '_ {
        let firsts = self.0.iter().enumerate().map(|(index, word)| {
            let previous = index.checked_sub(1).map_or(0, |index| self.word(index));
            let has_id_below = word << 1 | previous >> 63;
            word & !has_id_below
        });
        let lasts = self.0.iter().enumerate().map(|(index, word)| {
            let has_id_above = word >> 1 | self.word(index + 1) << 63;
            word & !has_id_above
        });
        ids_in(firsts).zip(ids_in(lasts))
    }

    pub fn is_subset(&self, other: &Self) -> bool {
        self.0.iter().enumerate().all(|(i, word)| word & !other.word(i) == 0)
    }

    pub fn intersects(&self, other: &Self) -> bool {
        self.0.iter().zip(other.0.iter()).any(|(a, b)| a & b != 0)
    }

    /// `None` for the empty set, which to a runtime means "not set".
    pub fn non_empty(self) -> Option<Self> {
        (!self.is_empty()).then_some(self)
    }

    /// The set as little-endian bytes, as systemd takes it.
    pub fn to_bytes(&self) -> Vec<u8> {
        self.0.iter().flat_map(|word| word.to_le_bytes()).collect()
    }

    fn word(&self, index: usize) -> u64 {
        self.0.get(index).copied().unwrap_or(0)
    }

    fn combine(&self, other: &Self, words: usize, op: impl Fn(u64, u64) -> u64) -> Self {
        Self::from_words((0..words).map(|i| op(self.word(i), other.word(i))).collect())
    }
}

impl<Of: IdKind> BitOr for &IdSet<Of> {
    type Output = IdSet<Of>;
    fn bitor(self, other: Self) -> IdSet<Of> {
        self.combine(other, self.0.len().max(other.0.len()), |a, b| a | b)
    }
}

impl<Of: IdKind> BitAnd for &IdSet<Of> {
    type Output = IdSet<Of>;
    fn bitand(self, other: Self) -> IdSet<Of> {
        self.combine(other, self.0.len().min(other.0.len()), |a, b| a & b)
    }
}

impl<Of: IdKind> Sub for &IdSet<Of> {
    type Output = IdSet<Of>;
    fn sub(self, other: Self) -> IdSet<Of> {
        self.combine(other, self.0.len(), |a, b| a & !b)
    }
}

impl<Of: IdKind> BitOrAssign<&IdSet<Of>> for IdSet<Of> {
    fn bitor_assign(&mut self, other: &IdSet<Of>) {
        *self = &*self | other;
    }
}

impl<Of: IdKind> FromIterator<usize> for IdSet<Of> {
    fn from_iter<I: IntoIterator<Item = usize>>(ids: I) -> Self {
        let mut words = Vec::new();
        for id in ids {
            set_bits(&mut words, id, id);
        }
        Self::from_words(words)
    }
}

impl<'a, Of: IdKind> FromIterator<&'a IdSet<Of>> for IdSet<Of> {
    fn from_iter<I: IntoIterator<Item = &'a IdSet<Of>>>(sets: I) -> Self {
        sets.into_iter().fold(Self::new(), |union, set| &union | set)
    }
}

/// Shorthand for tests.
#[cfg(test)]
pub fn set(list: &str) -> CpuSet {
    list.parse().unwrap()
}

#[cfg(test)]
pub fn node_set(list: &str) -> NodeSet {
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
            let ids = Vec::from_iter(a.iter().copied());
            let runs = ids.chunk_by(|id, next| id + 1 == *next).map(|run| (run[0], run[run.len() - 1]));
            assert_eq!(x.ranges().collect::<Vec<_>>(), runs.collect::<Vec<_>>());
            assert_eq!(set(&x.to_string()), x);
        }
    }
}
