//! A list of names in the configuration, such as of namespaces.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::util::text;

/// A name that ends in `*` stands for all names that begin so.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(transparent)]
#[schemars(inline)]
pub struct Names(Vec<Pattern>);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(inline, extend("pattern" = r"^([a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?|([a-z0-9][-a-z0-9]{0,62})?\*)?$"))]
struct Pattern(String);

impl TryFrom<String> for Pattern {
    type Error = String;

    /// Namespaces and runtime handlers are DNS labels. The empty name is that of the default handler.
    fn try_from(pattern: String) -> Result<Self, String> {
        let name = pattern.strip_suffix('*').unwrap_or(&pattern);
        let is_allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
        if name.len() > 63 || !name.chars().all(is_allowed) || name.starts_with('-') || pattern.ends_with('-') {
            return Err(format!(
                "\"{}\" can match no name; write one name for each entry, in lower-case letters, digits and inner \
                 hyphens, or the start of one and then *",
                text::excerpt(&pattern)
            ));
        }
        Ok(Self(pattern))
    }
}

impl Names {
    pub fn of(patterns: &[&str]) -> Self {
        Self(patterns.iter().map(|pattern| Pattern(pattern.to_string())).collect())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn has_empty_name(&self) -> bool {
        self.0.iter().any(|Pattern(pattern)| pattern.is_empty())
    }

    pub fn matches(&self, name: &str) -> bool {
        self.0.iter().any(|Pattern(pattern)| match pattern.strip_suffix('*') {
            Some(prefix) => name.starts_with(prefix),
            None => name == pattern,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_star_at_the_end_makes_a_prefix() {
        let names = Names::of(&["infra-*", "web"]);
        assert_eq!(["infra-a", "infra-", "web"].map(|name| names.matches(name)), [true; 3]);
        assert_eq!(["infra", "web-2", ""].map(|name| names.matches(name)), [false; 3]);
    }

    #[test]
    fn an_entry_that_can_match_nothing_is_rejected() {
        for pattern in ["*-system", "a*b", "Infra", "a, b", "a_b", "a.b", "-a", "a-", " a", "^a.*", &"a".repeat(64)] {
            assert!(Pattern::try_from(pattern.to_owned()).is_err(), "{pattern}");
        }
        for pattern in ["*", "a-*", "kube-system", "0"] {
            assert!(Pattern::try_from(pattern.to_owned()).is_ok(), "{pattern}");
        }
    }
}
