//! Files that hold kubelet's command line: `kubeadm-flags.env`, `/etc/default/kubelet`, MicroK8s's `args/kubelet`
//! and systemd drop-ins.

use std::mem;

use anyhow::{Result, bail};

use super::flags::{self, Flag};

/// The flags in one variable, or on lines of their own.
pub struct Group {
    pub variable: Option<String>,
    pub flags: Vec<Flag>,
}

/// Tells such a file from YAML by its first line that is no comment.
pub fn is_flag_file(text: &str) -> bool {
    let first_line =
        text.split(['\n', '\r']).map(str::trim).find(|line| !line.is_empty() && !line.starts_with(['#', ';']));
    let word = first_line.and_then(|line| line.split_whitespace().next()).unwrap_or_default();
    let is_flag = word.starts_with("--") && !word.starts_with("---");
    is_flag || assignment(word).is_some() || matches!(word, "export" | "[Service]" | "[Unit]")
}

pub fn parse(text: &str) -> Result<Vec<Group>> {
    let mut groups = Vec::new();
    let mut bare = Vec::new();
    for mut line in lines(text)? {
        line.retain(|word| word != "export");
        let Some(first) = line.first() else { continue };
        if let Some(setting) = first.strip_prefix("Environment=").filter(|setting| assignment(setting).is_some()) {
            // A systemd unit sets one variable with each word.
            line[0] = setting.to_owned();
            line.iter().try_for_each(|setting| assign(&mut groups, setting, &[]))?;
        } else if assignment(first).is_some() {
            assign(&mut groups, first, &line[1..])?;
        } else {
            bare.extend(line);
        }
    }
    groups.push(Group { variable: None, flags: flags::from_words(&bare)? });
    Ok(groups)
}

/// `rest` is the rest of the line, which belongs to a value that has no quotes.
fn assign(groups: &mut Vec<Group>, setting: &str, rest: &[String]) -> Result<()> {
    let Some((name, value)) = assignment(setting).filter(|(name, _)| *name != "Description") else { return Ok(()) };
    let flags = flags::from_words(&[&words(value)?, rest].concat())?;
    // A variable that is set twice keeps its last value.
    groups.retain(|group| group.variable.as_deref() != Some(name));
    groups.push(Group { variable: Some(name.to_owned()), flags });
    Ok(())
}

fn assignment(word: &str) -> Option<(&str, &str)> {
    let (name, value) = word.split_once('=')?;
    let is_name = name.starts_with(|c: char| c.is_ascii_uppercase())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    is_name.then_some((name, value))
}

pub fn words(text: &str) -> Result<Vec<String>> {
    Ok(lines(text)?.concat())
}

/// Each line's words as a shell splits them: with quotes, `#` comments and `\` to continue a line.
/// systemd's comments can also begin with `;`.
fn lines(text: &str) -> Result<Vec<Vec<String>>> {
    let (mut lines, mut line, mut word) = (Vec::new(), Vec::new(), String::new());
    let mut quote = None;
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    let mut chars = text.chars().chain(['\n']).peekable();
    while let Some(c) = chars.next() {
        match c {
            '\\' if quote != Some('\'') => word.extend(chars.next().filter(|escaped| *escaped != '\n')),
            _ if quote == Some(c) => quote = None,
            _ if quote.is_some() => word.push(c),
            '"' | '\'' => quote = Some(c),
            '#' | ';' if word.is_empty() && (c == '#' || line.is_empty()) => {
                while chars.next_if(|c| *c != '\n').is_some() {}
            }
            _ if c.is_whitespace() => {
                if !word.is_empty() {
                    line.push(mem::take(&mut word));
                }
                if c == '\n' {
                    lines.push(mem::take(&mut line));
                }
            }
            _ => word.push(c),
        }
    }
    if let Some(quote) = quote {
        bail!("a quote ({quote}) is never closed; add the closing one");
    }
    // What is left when the text ends in a backslash.
    line.extend((!word.is_empty()).then_some(word));
    lines.push(line);
    Ok(lines)
}
