//! Text that came from outside, made safe for logs, terminals, metrics and Events.

/// Kubernetes names end at 253 bytes, so this cuts nothing real.
const NAME_LIMIT: usize = 256;

/// A name with control characters spelled out and its length bounded.
pub fn name(raw: &str) -> String {
    bounded(raw, NAME_LIMIT)
}

/// A value to quote in a message.
pub fn excerpt(raw: &str) -> String {
    bounded(raw, 64)
}

/// Spells out control and direction characters, and cuts after about `limit` bytes.
pub fn bounded(raw: &str, limit: usize) -> String {
    let mut clean = String::new();
    for c in raw.chars() {
        if clean.len() >= limit {
            clean.push_str("...");
            break;
        }
        if c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
            clean.extend(c.escape_default());
        } else {
            clean.push(c);
        }
    }
    clean
}

/// Whether Kubernetes could have an object of this name. Names become part of a URL, so nothing else may pass.
pub fn is_object_name(name: &str) -> bool {
    let is_allowed = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || b"-.".contains(&byte);
    name.len() <= 253 && name.starts_with(|first: char| first.is_ascii_alphanumeric()) && name.bytes().all(is_allowed)
}

/// "1 CPU", "2 CPUs".
pub fn count(n: usize, noun: &str) -> String {
    format!("{n} {noun}{}", if n == 1 { "" } else { "s" })
}

/// The candidate that `typed` was most likely meant to be.
pub fn nearest<'a>(typed: &str, valid: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let typed = typed.to_lowercase();
    valid
        .into_iter()
        .map(|word| (strsim::jaro_winkler(&typed, &word.to_lowercase()), word))
        .filter(|(score, _)| *score > 0.75)
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .map(|(_, word)| word)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escapes_cannot_reach_a_terminal() {
        assert_eq!(name("a\x1b[2Jb\n\u{202e}"), "a\\u{1b}[2Jb\\n\\u{202e}");
        assert_eq!(name("plain-näme"), "plain-näme");
    }

    #[test]
    fn long_text_is_cut() {
        assert_eq!(bounded("abcdef", 3), "abc...");
    }

    #[test]
    fn a_typo_finds_its_word_and_nonsense_does_not() {
        assert_eq!(nearest("on_shortage", ["quota", "onShortage"]), Some("onShortage"));
        assert_eq!(nearest("zzz", ["quota", "onShortage"]), None);
    }
}
