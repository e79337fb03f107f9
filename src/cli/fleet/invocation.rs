//! Sorts the words of a command line into the plugin's own and those for the command in corepin's pod.
//!
//! They may be mixed, as in `status -o json worker-1 --context prod`. The pod can run another release with other
//! flags, so a flag that the plugin does not know is passed on rather than refused.

use clap::{Arg, CommandFactory};

use super::{PROGRAM, Plugin};

/// The flags of the commands in the pod that take a value. Those commands are not in a client for macOS, to be asked.
const POD_FLAGS_WITH_VALUE: &str = "--audit-interval --boot-wait --cgroup-root --config --daemonset --http-listen \
    --interval --kubeconfig --kubelet-config --kubelet-config-dir --kubelet-dir --kubelet-flags --kubelet-url \
    --log-format --log-level --node-name --nri-plugin-dir --output --pod-name --podresources-socket --proc-root \
    --reschedule-after --socket --startup-taint --state-dir --sysfs --systemd-socket";

#[derive(Debug, Default, PartialEq)]
pub struct Invocation {
    own: Vec<String>,
    for_pod: Vec<String>,
}

impl Invocation {
    pub fn split(words: Vec<String>) -> Self {
        let mut plugin = Plugin::command();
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
            let subcommand = command.as_ref().and_then(|name| plugin.find_subcommand(name));
            let runs_in_pod = subcommand.is_some_and(|it| it.get_arguments().any(Arg::is_last_set));
            let (list, takes_next_word) = match takes_next_word(subcommand.unwrap_or(&plugin), &word) {
                None if runs_in_pod => (&mut invocation.for_pod, takes_next_word_in_pod(&word)),
                takes => (&mut invocation.own, takes.unwrap_or(false)),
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

fn takes_next_word_in_pod(flag: &str) -> bool {
    if flag.starts_with("--") {
        return POD_FLAGS_WITH_VALUE.split(' ').any(|known| known == flag);
    }
    // -o is the only short one.
    flag.split_once('o').is_some_and(|(_, attached)| attached.is_empty())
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

    #[test]
    #[cfg(target_os = "linux")]
    fn every_flag_of_the_commands_in_the_pod_is_known() {
        let (plugin, mut in_pod) = (Plugin::command(), crate::cli::Cli::command());
        in_pod.build();
        for name in plugin.get_subcommands().map(clap::Command::get_name).filter(|name| *name != "uninstall") {
            for arg in in_pod.find_subcommand(name).unwrap().get_arguments() {
                let long = arg.get_long().map(|long| format!("--{long}"));
                for flag in long.into_iter().chain(arg.get_short().map(|letter| format!("-{letter}"))) {
                    assert_eq!(takes_next_word_in_pod(&flag), arg.get_action().takes_values(), "{name} {flag}");
                }
            }
        }
    }
}
