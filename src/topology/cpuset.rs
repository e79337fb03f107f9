//! Sets of CPU or NUMA node ids, in the kernel's list and mask notations.

use std::borrow::Cow;
use std::fmt;
use std::ops::{BitAnd, BitOr, BitOrAssign, Sub};
use std::str::FromStr;
use std::sync::Arc;

use serde::de::{self, Deserialize, Deserializer, SeqAccess, Visitor};
use smallvec::SmallVec;

use crate::text;

/// The kernel's own ceiling (`CONFIG_NR_CPUS`).
pub const MAX_CPUS: usize = 8192;
/// Twice the longest list of distinct ids.
const MAX_LIST_BYTES: usize = 100_000;

/// A bit set. The last word is never zero, so equal sets have equal words.
/// Clones share their words, because the ledger holds the shared pool several times for every container.
#[derive(Clone, Default, Eq, PartialOrd, Ord)]
pub struct CpuSet(Option<Arc<[u64]>>);

/// The words of a set in the making.
#[derive(Default)]
pub struct Draft(SmallVec<[u64; 8]>);

/// NUMA node ids share the notation.
pub type NodeSet = CpuSet;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum ListError {
    #[error("\"{0}\" is not a CPU number or range; write a list such as \"0-3,8\"")]
    Malformed(String),
    #[error("the range \"{0}\" runs backwards; put the lower number first")]
    Backwards(String),
    #[error("\"{0}\" is past the highest supported CPU, {max}", max = MAX_CPUS - 1)]
    TooHigh(String),
    #[error("the CPU list is longer than {MAX_LIST_BYTES} bytes; use ranges such as \"0-3\"")]
    TooLong,
}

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

    /// Reads a hexadecimal mask such as `00000000,0000ff00`.
    pub fn from_mask(mask: &str) -> Result<Self, ListError> {
        let mut set = Draft::default();
        for (position, digit) in mask.trim().chars().rev().filter(|c| *c != ',').enumerate() {
            let bits = digit.to_digit(16).ok_or_else(|| ListError::Malformed(text::excerpt(mask)))?;
            for id in (0..4).filter(|bit| bits >> bit & 1 == 1).map(|bit| position * 4 + bit) {
                if id >= MAX_CPUS {
                    return Err(ListError::TooHigh(id.to_string()));
                }
                set.insert(id);
            }
        }
        Ok(set.finish())
    }

    /// The set as little-endian bytes, as systemd takes it.
    pub fn to_bytes(&self) -> Vec<u8> {
        self.words().iter().flat_map(|word| word.to_le_bytes()).collect()
    }

    /// The first id of each range, and the id after its last.
    fn edges(&self) -> Self {
        let carry = |index: usize| index.checked_sub(1).map_or(0, |lower| self.word(lower) >> 63);
        let changes = |index: usize| self.word(index) ^ (self.word(index) << 1 | carry(index));
        Draft((0..=self.words().len()).map(changes).collect()).finish()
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

impl FromStr for CpuSet {
    type Err = ListError;

    fn from_str(list: &str) -> Result<Self, ListError> {
        if list.len() > MAX_LIST_BYTES {
            return Err(ListError::TooLong);
        }
        let mut set = Draft::default();
        if list.trim().is_empty() {
            return Ok(Self::new());
        }
        for part in list.split(',').map(str::trim) {
            let number = |digits: &str| {
                let digits = digits.trim();
                if digits.is_empty() || !digits.bytes().all(|b| b.is_ascii_digit()) {
                    return Err(ListError::Malformed(text::excerpt(part)));
                }
                let id = digits.parse().ok().filter(|id| *id < MAX_CPUS);
                id.ok_or_else(|| ListError::TooHigh(text::excerpt(digits)))
            };
            let (low, high) = part.split_once('-').unwrap_or((part, part));
            let (low, high) = (number(low)?, number(high)?);
            if low > high {
                return Err(ListError::Backwards(text::excerpt(part)));
            }
            set.insert_range(low, high);
        }
        Ok(set.finish())
    }
}

impl fmt::Display for CpuSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let edges = self.edges();
        let (mut edges, mut separator) = (edges.iter(), "");
        while let Some((low, high)) = edges.next().zip(edges.next().map(|end| end - 1)) {
            write!(f, "{separator}{low}")?;
            if high > low {
                write!(f, "-{high}")?;
            }
            separator = ",";
        }
        Ok(())
    }
}

impl fmt::Debug for CpuSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{{{self}}}")
    }
}

impl serde::Serialize for CpuSet {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// People write `0`, `"0-3"` and `[0, 1]`; all are taken.
impl<'de> Deserialize<'de> for CpuSet {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct List;
        impl<'de> Visitor<'de> for List {
            type Value = CpuSet;
            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a CPU list such as \"0-3,8\"")
            }
            fn visit_str<E: de::Error>(self, list: &str) -> Result<CpuSet, E> {
                list.parse().map_err(E::custom)
            }
            fn visit_u64<E: de::Error>(self, id: u64) -> Result<CpuSet, E> {
                self.visit_str(&id.to_string())
            }
            fn visit_i64<E: de::Error>(self, id: i64) -> Result<CpuSet, E> {
                self.visit_str(&id.to_string())
            }
            fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<CpuSet, A::Error> {
                let mut set = CpuSet::new();
                while let Some(item) = items.next_element::<CpuSet>()? {
                    set |= &item;
                }
                Ok(set)
            }
        }
        deserializer.deserialize_any(List)
    }
}

impl schemars::JsonSchema for CpuSet {
    fn schema_name() -> Cow<'static, str> {
        "CpuList".into()
    }

    fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
        schemars::json_schema!({
            "type": ["string", "integer", "array"],
            "pattern": "^[0-9, -]+$",
            "minimum": 0,
            "items": { "type": ["string", "integer"] },
        })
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
    fn lists_are_read_as_people_type_them() {
        assert_eq!(set(" 3, 0 - 1 ,63-65\n").to_string(), "0-1,3,63-65");
        assert_eq!(set("0-8191").len(), MAX_CPUS);
        ["0-63", "63", "64", "0,63-64,127-191", "0-8191"]
            .iter()
            .for_each(|list| assert_eq!(set(list).to_string(), *list));
        assert!(set("\n").is_empty());
    }

    #[test]
    fn bad_lists_name_the_bad_part() {
        let error = |list: &str| list.parse::<CpuSet>().unwrap_err();
        assert_eq!(error("0,,1"), ListError::Malformed(String::new()));
        assert_eq!(error("0 1"), ListError::Malformed("0 1".into()));
        assert_eq!(error("0,+1"), ListError::Malformed("+1".into()));
        assert_eq!(error("1-"), ListError::Malformed("1-".into()));
        assert_eq!(error("3-1"), ListError::Backwards("3-1".into()));
        assert_eq!(error("0-8192"), ListError::TooHigh("8192".into()));
        assert_eq!(error(&"0,".repeat(60_000)), ListError::TooLong);
    }

    #[test]
    fn masks_are_read_from_the_right() {
        assert_eq!(CpuSet::from_mask("1,0000000a\n"), Ok(set("1,3,32")));
        assert!(CpuSet::from_mask("(null)").is_err());
    }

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
