//! YAML and JSON as people save them, with errors that name the line.

use std::fmt;
use std::path::Path;

use serde::de::DeserializeOwned;

use crate::util::text;

const MAX_DEPTH: usize = 64;

#[derive(Clone, Debug, PartialEq)]
pub struct Problem {
    pub line: Option<u64>,
    pub message: String,
}

impl Problem {
    pub fn new(message: impl Into<String>) -> Self {
        Self { line: None, message: message.into() }
    }

    /// As compilers print it: `file:line: message`.
    pub fn in_file(&self, path: &Path) -> String {
        let path = text::bounded(&path.to_string_lossy(), 1024);
        match self.line {
            Some(line) => format!("{path}:{line}: {}", self.message),
            None => format!("{path}: {}", self.message),
        }
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.line.iter().try_for_each(|line| write!(f, "line {line}: "))?;
        f.write_str(&self.message)
    }
}

/// Every document in `text` that is not empty.
pub fn documents<T: DeserializeOwned>(text: &str) -> Result<Vec<T>, Problem> {
    let options = serde_saphyr::options! {
        budget: serde_saphyr::budget! { max_depth: MAX_DEPTH, max_documents: 10_000 },
        with_snippet: false,
        strict_booleans: true,
    };
    serde_saphyr::from_multiple_with_options(text, options).map_err(|error| {
        let line = error.location().map(|location| location.line()).filter(|line| *line > 0);
        let message = error.to_string();
        let message = message.rsplit_once(" at line ").map_or(&*message, |(message, _)| message);
        let message = text::bounded(&with_suggestion(message), 600);
        match line.and_then(|line| odd_space_near(text, line)) {
            Some((line, space)) => Problem {
                line: Some(line),
                message: format!("YAML does not take U+{space:04X} for a space; type a plain one in its place"),
            },
            None => Problem { line, message },
        }
    })
}

/// Text copied from a web page has such spaces. The parser stumbles on their line or on the next.
fn odd_space_near(text: &str, line: u64) -> Option<(u64, u32)> {
    let mut near = (1..).zip(text.lines()).filter(|(number, _)| (line - 1..=line).contains(number));
    near.find_map(|(number, text)| {
        let before_comment_or_quote = text.chars().take_while(|c| !matches!(c, '#' | '"' | '\''));
        let mut odd = before_comment_or_quote.filter(|c| !c.is_ascii() && c.is_whitespace());
        Some((number, odd.next()?.into()))
    })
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
