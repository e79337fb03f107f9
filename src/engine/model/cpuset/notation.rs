//! Sets as text: the kernel's lists and masks, and what people write in a configuration.

use std::borrow::Cow;
use std::fmt;
use std::marker::PhantomData;
use std::str::FromStr;

use serde::de::{self, Deserialize, Deserializer, SeqAccess, Visitor};

use super::{IdKind, IdSet, MAX_CPUS, set_bits};
use crate::util::text;

/// Twice the longest list of distinct ids.
const MAX_LIST_BYTES: usize = 100_000;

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

impl<Of: IdKind> IdSet<Of> {
    /// Reads a hexadecimal mask such as `00000000,0000ff00`.
    pub fn from_mask(mask: &str) -> Result<Self, ListError> {
        let mut words = Vec::new();
        for (position, digit) in mask.trim().chars().rev().filter(|c| *c != ',').enumerate() {
            let bits = digit.to_digit(16).ok_or_else(|| ListError::Malformed(text::excerpt(mask)))?;
            for id in (0..4).filter(|bit| bits >> bit & 1 == 1).map(|bit| position * 4 + bit) {
                if id >= MAX_CPUS {
                    return Err(ListError::TooHigh(id.to_string()));
                }
                set_bits(&mut words, id, id);
            }
        }
        Ok(Self::from_words(words))
    }
}

impl<Of: IdKind> FromStr for IdSet<Of> {
    type Err = ListError;

    fn from_str(list: &str) -> Result<Self, ListError> {
        if list.len() > MAX_LIST_BYTES {
            return Err(ListError::TooLong);
        }
        let mut words = Vec::new();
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
            set_bits(&mut words, low, high);
        }
        Ok(Self::from_words(words))
    }
}

impl<Of: IdKind> fmt::Display for IdSet<Of> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut separator = "";
        for (low, high) in self.ranges() {
            write!(f, "{separator}{low}")?;
            if high > low {
                write!(f, "-{high}")?;
            }
            separator = ",";
        }
        Ok(())
    }
}

impl<Of: IdKind> fmt::Debug for IdSet<Of> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{{{self}}}")
    }
}

impl<Of: IdKind> serde::Serialize for IdSet<Of> {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// People write `0`, `"0-3"` and `[0, 1]`; all are taken.
impl<'de, Of: IdKind> Deserialize<'de> for IdSet<Of> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct List<Of>(PhantomData<Of>);
        impl<'de, Of: IdKind> Visitor<'de> for List<Of> {
            type Value = IdSet<Of>;
            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a CPU list such as \"0-3,8\"")
            }
            fn visit_str<E: de::Error>(self, list: &str) -> Result<IdSet<Of>, E> {
                list.parse().map_err(E::custom)
            }
            fn visit_u64<E: de::Error>(self, id: u64) -> Result<IdSet<Of>, E> {
                self.visit_str(&id.to_string())
            }
            fn visit_i64<E: de::Error>(self, id: i64) -> Result<IdSet<Of>, E> {
                self.visit_str(&id.to_string())
            }
            fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<IdSet<Of>, A::Error> {
                let mut set = IdSet::new();
                while let Some(item) = items.next_element::<IdSet<Of>>()? {
                    set |= &item;
                }
                Ok(set)
            }
        }
        deserializer.deserialize_any(List(PhantomData))
    }
}

impl<Of: IdKind> schemars::JsonSchema for IdSet<Of> {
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::model::{CpuSet, set};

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
}
