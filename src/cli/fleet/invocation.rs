//! Sorts the words of a command line into the plugin's own and those for the command in corepin's pod.
//!
//! They may be mixed, as in `status -o json worker-1 --context prod`. The pod can run another release with other
//! flags, so a flag that the plugin does not know is passed on rather than refused.

use clap::{Arg, CommandFactory};

use super::{PROGRAM, Plugin};
use crate::cli::Cli;

#[derive(Debug, Default, PartialEq)]
pub struct Invocation {
    own: Vec<String>,
    for_pod: Vec<String>,
}

impl Invocation {
    pub fn split(words: Vec<String>) -> Self {
        let (mut plugin, in_pod) = (Plugin::command(), Cli::command());
        // That gives each subcommand the global flags and --help.
        plugin.build();
        let mut invocation = Self::default();
        let mut command: Option<String> = None;
        let mut words = words.into_iter();
        while let Some(word) = words.next() {
            if word == "--" {
                invocation.for_pod.extend(words);
                break;
            }
            if !word.starts_with('-') {
                command.get_or_insert_with(|| word.clone());
                invocation.own.push(word);
                continue;
            }
            let ours = command.as_ref().and_then(|name| plugin.find_subcommand(name)).unwrap_or(&plugin);
            let theirs = command.as_ref().filter(|name| *name != "uninstall").and_then(|it| in_pod.find_subcommand(it));
            let (list, takes_next_word) = match (takes_next_word(ours, &word), theirs) {
                (None, Some(theirs)) => (&mut invocation.for_pod, takes_next_word(theirs, &word).unwrap_or(false)),
                (takes, _) => (&mut invocation.own, takes.unwrap_or(false)),
            };
            list.push(word);
            if takes_next_word {
                list.extend(words.next());
            }
        }
        invocation
    }

    /// For `Plugin` to parse.
    pub fn into_arguments(self) -> Vec<String> {
        let mut arguments = vec![PROGRAM.to_owned()];
        arguments.extend(self.own);
        if !self.for_pod.is_empty() {
            arguments.push("--".into());
            arguments.extend(self.for_pod);
        }
        arguments
    }
}

/// Whether the word after `flag` is its value. `None` if `command` has no such flag.
fn takes_next_word(command: &clap::Command, flag: &str) -> Option<bool> {
    let has_value = |arg: &Arg| arg.get_action().takes_values();
    if let Some(long) = flag.strip_prefix("--") {
        let name = long.split_once('=').map_or(long, |(name, _)| name);
        let arg = command.get_arguments().find(|arg| arg.get_long() == Some(name))?;
        return Some(has_value(arg) && name == long);
    }
    // Short flags can be bundled, and the last can have its value attached: -wojson.
    let mut letters = flag.chars().skip(1).peekable();
    while let Some(letter) = letters.next() {
        if has_value(command.get_arguments().find(|arg| arg.get_short() == Some(letter))?) {
            return Some(letters.peek().is_none());
        }
    }
    Some(false)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn flags_go_to_whom_they_are_for_wherever_they_stand() {
        let cases = [
            ("status n1 -o json --all", "status n1 -- -o json --all"),
            ("status -wo json n1 --context prod", "status n1 --context prod -- -wo json"),
            ("status -ojson n1 --source=pod", "status n1 --source=pod -- -ojson"),
            ("-n shop explain --output=json db -h", "-n shop explain db -h -- --output=json"),
            ("doctor --config c.yaml -nkube-system", "doctor -nkube-system -- --config c.yaml"),
            ("verify n1 --newer -- -n x", "verify n1 -- --newer -n x"),
            ("uninstall --timeout 5 --typo", "uninstall --timeout 5 --typo"),
        ];
        for (typed, sorted) in cases {
            let words = typed.split(' ').map(String::from).collect();
            assert_eq!(Invocation::split(words).into_arguments()[1..].join(" "), sorted);
        }
    }
}
