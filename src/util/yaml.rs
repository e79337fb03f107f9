//! YAML and JSON as people save them, with errors that name the line.

use std::fmt;
use std::path::Path;

use anyhow::anyhow;
use serde::de::DeserializeOwned;
use serde_saphyr::budget::BudgetBreach;
use serde_saphyr::{DuplicateKeyPolicy, Error, NonFiniteFloatPolicy};

use crate::util::text;

const MAX_DEPTH: usize = 64;
const MAX_DOCUMENTS: usize = 100_000;
/// Keys and values. A pod from `kubectl get` has about a thousand.
const MAX_VALUES: usize = 10_000_000;
/// How far aliases may grow a file. Nested ones would otherwise turn a few lines into gigabytes.
const MAX_ALIASED_VALUES: usize = 250_000;
const MAX_ALIASED_BYTES: usize = 16 << 20;

#[derive(Clone, Debug, PartialEq)]
pub struct Problem {
    pub line: Option<u64>,
    pub message: String,
}

impl Problem {
    pub fn new(message: impl fmt::Display) -> Self {
        Self { line: None, message: message.to_string() }
    }

    /// As compilers print it: `file:line: message`.
    pub fn in_file(&self, path: &Path) -> anyhow::Error {
        let path = text::bounded(&path.to_string_lossy(), 1024);
        match self.line {
            Some(line) => anyhow!("{path}:{line}: {}", self.message),
            None => anyhow!("{path}: {}", self.message),
        }
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(line) = self.line {
            write!(f, "line {line}: ")?;
        }
        f.write_str(&self.message)
    }
}

/// Every document in `text` that is not empty. A repeated key is an error.
pub fn documents<T: DeserializeOwned>(text: &str) -> Result<Vec<T>, Problem> {
    read(text, DuplicateKeyPolicy::Error)
}

/// As `documents`, but the last of a repeated key counts, as it does for kubelet.
pub fn documents_with_repeated_keys<T: DeserializeOwned>(text: &str) -> Result<Vec<T>, Problem> {
    read(text, DuplicateKeyPolicy::LastWins)
}

fn read<T: DeserializeOwned>(text: &str, duplicate_keys: DuplicateKeyPolicy) -> Result<Vec<T>, Problem> {
    let options = serde_saphyr::options! {
        budget: serde_saphyr::budget! {
            max_depth: MAX_DEPTH,
            max_documents: MAX_DOCUMENTS,
            // A value takes at least a byte, so only aliases can make more values than the text has bytes.
            max_nodes: MAX_VALUES.min(text.len() + MAX_ALIASED_VALUES),
            max_total_scalar_bytes: text.len() + MAX_ALIASED_BYTES,
            // The limits above bound these too.
            max_events: usize::MAX,
            max_aliases: usize::MAX,
            max_anchors: usize::MAX,
            max_merge_keys: usize::MAX,
            enforce_alias_anchor_ratio: false,
        },
        duplicate_keys: duplicate_keys,
        emit_comments: false,
        // A commit hash such as 12e45678 reads as an infinite number, which must not fail the whole file.
        non_finite_float_policy: NonFiniteFloatPolicy::AsString,
        with_snippet: false,
        strict_booleans: true,
    };
    serde_saphyr::from_multiple_with_options(text, options).map_err(|error| {
        let line = error.location().map(|location| location.line()).filter(|line| *line > 0);
        let pasted = line.and_then(|line| paste_mistake_near(text, line));
        pasted.unwrap_or_else(|| Problem { line, message: text::bounded(&describe(&error), 600) })
    })
}

/// The parser's own messages for limits and repeated keys speak of its options, which users cannot set.
fn describe(error: &Error) -> String {
    let aliases = "its aliases (*name) expand to too much data; write the values out";
    match error {
        Error::Budget { breach: BudgetBreach::Depth { .. }, .. } => {
            format!("it is nested more than {MAX_DEPTH} levels deep; check its brackets and indentation")
        }
        Error::Budget { breach: BudgetBreach::Documents { .. }, .. } => {
            format!("it holds more than {MAX_DOCUMENTS} documents; give fewer")
        }
        Error::Budget { breach: BudgetBreach::Nodes { nodes }, .. } if *nodes > MAX_VALUES => {
            format!("it holds more than {MAX_VALUES} keys and values; give a part of it")
        }
        Error::Budget { .. } => aliases.into(),
        Error::DuplicateMappingKey { key, .. } => {
            format!("duplicate key \"{}\"; keep one of them", text::excerpt(key.as_deref().unwrap_or_default()))
        }
        _ => {
            let message = error.to_string();
            // A limit that is met inside an alias comes wrapped in another error.
            if message.contains("budget breached") {
                return aliases.into();
            }
            if message.contains("tabs disallowed") || message.contains("found a tab") {
                return "YAML does not take a tab for indentation; indent with spaces".into();
            }
            with_suggestion(message.rsplit_once(" at line ").map_or(&*message, |(message, _)| message))
        }
    }
}

/// What comes along with text from a web page or a chat. The parser stumbles on its line or just after.
fn paste_mistake_near(text: &str, line: u64) -> Option<Problem> {
    let mut near = (1..).zip(text.lines()).filter(|(number, _)| (line.saturating_sub(2)..=line).contains(number));
    near.find_map(|(number, text)| Some(Problem { line: Some(number), message: paste_mistake(text)? }))
}

fn paste_mistake(line: &str) -> Option<String> {
    if line.trim_start().starts_with("//") {
        return Some("// does not start a comment in YAML or JSON; remove the line".into());
    }
    let mut before_comment_or_quote = line.chars().take_while(|c| !matches!(c, '#' | '"' | '\''));
    let space: u32 = before_comment_or_quote.find(|c| !c.is_ascii() && c.is_whitespace())?.into();
    Some(format!("YAML does not take U+{space:04X} for a space; type a plain one in its place"))
}

/// Rewrites serde's "unknown field `x`, expected one of a, b" to lead with the likely meaning.
fn with_suggestion(message: &str) -> String {
    let parts = || {
        let (start, rest) = message.split_once(" `")?;
        let what = [("unknown field", "key"), ("unknown variant", "value")]
            .into_iter()
            .find(|(words, _)| start.ends_with(words))?
            .1;
        let (typed, expected) = rest.rsplit_once("`, expected ")?;
        let words = expected.trim_start_matches("one of ").split([',', ' ']).map(|word| word.trim_matches('`'));
        Some((what, typed, words.filter(|word| !matches!(*word, "" | "or")).collect::<Vec<_>>()))
    };
    let Some((what, typed, valid)) = parts() else { return message.to_owned() };
    let guess = text::nearest(typed, valid.iter().copied()).map(|word| format!(" did you mean \"{word}\"?"));
    format!(
        "unknown {what} \"{}\";{} valid here: {}",
        text::excerpt(typed),
        guess.unwrap_or_default(),
        valid.join(", ")
    )
}

/// A key of `object` that is a slip of the finger away from `key`, where `key` itself is missing.
pub fn misspelling<'a>(object: &'a serde_json::Value, key: &str) -> Option<&'a str> {
    let object = object.as_object().filter(|object| !object.contains_key(key))?;
    object.keys().map(String::as_str).find(|typed| is_typo_of(typed, key))
}

/// Stricter than `text::nearest`, for places where most unknown words are fine.
pub fn is_typo_of(typed: &str, word: &str) -> bool {
    typed != word
        && typed.len().abs_diff(word.len()) <= 2
        && strsim::osa_distance(&typed.to_lowercase(), &word.to_lowercase()) <= 2
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn refusal(text: &str) -> String {
        documents::<Value>(text).unwrap_err().message
    }

    #[test]
    fn long_files_and_much_used_anchors_are_valid() {
        let many: Vec<Vec<u8>> = documents(&"- 1\n".repeat(300_000)).unwrap();
        assert_eq!(many[0].len(), 300_000);
        let reused: Vec<Value> = documents(&format!("- &size {{cpu: 2}}\n{}", "- *size\n".repeat(500))).unwrap();
        assert_eq!(reused[0][500], json!({ "cpu": 2 }));
        assert_eq!(documents::<Value>("{commit: 12e45678, cpu: 2}").unwrap()[0]["cpu"], 2);
    }

    #[test]
    fn a_limit_is_named_in_plain_words() {
        let nested: String = (1..30).map(|level| format!("- &a{level} [*a{0}, *a{0}, *a{0}]\n", level - 1)).collect();
        assert!(refusal(&format!("- &a0 0\n{nested}")).starts_with("its aliases"));
        assert!(
            refusal(&format!("- &a {}\n{}", "x".repeat(100_000), "- *a\n".repeat(1000))).starts_with("its aliases")
        );
        assert!(refusal(&"- ".repeat(100)).starts_with("it is nested more than 64 levels"));
    }

    #[test]
    fn what_comes_along_with_pasted_text_is_named() {
        assert!(refusal("a:\n\tb: 1\n").ends_with("indent with spaces"));
        assert!(refusal("a: b\n\tc: 1\n").ends_with("indent with spaces"));
        assert!(refusal("// why\n{\n  \"a\": 1\n}\n").contains("does not start a comment"));
    }

    #[test]
    fn a_repeated_key_is_an_error_unless_the_last_may_count() {
        assert_eq!(refusal("a: 1\na: 2\n"), "duplicate key \"a\"; keep one of them");
        assert_eq!(documents_with_repeated_keys("a: {b: 1}\na: {c: 2}\n"), Ok(vec![json!({ "a": { "c": 2 } })]));
    }
}
