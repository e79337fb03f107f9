//! Edits kubelet's files so that its CPU and memory managers are off. Comments and all other settings stay.
//!
//! The edits are made to the text. Each result is then parsed, and used only if it means just what it should.

use anyhow::Result;
use serde_json::Value;

use crate::edge::kubelet::flag_files;
use crate::edge::kubelet::flags::Flag;
use crate::util::yaml;

/// A setting that has to change.
pub struct Switch {
    pub key: &'static str,
    pub flag: &'static str,
    /// The value that is in the way, and the one to take its place. `None` removes the setting.
    replace: Option<(&'static str, &'static str)>,
}

/// The topology manager stays: it has no state file, and goes on aligning devices with each other.
pub const SWITCHES: [Switch; 3] = [
    Switch { key: "cpuManagerPolicy", flag: "cpu-manager-policy", replace: Some(("static", "none")) },
    // kubelet does not start with options for the none policy.
    Switch { key: "cpuManagerPolicyOptions", flag: "cpu-manager-policy-options", replace: None },
    // It would go on choosing NUMA nodes, now without regard to CPUs, and corepin would be bound to them.
    Switch { key: "memoryManagerPolicy", flag: "memory-manager-policy", replace: Some(("Static", "None")) },
];

impl Switch {
    pub fn is_needed_in(&self, config: &Value) -> bool {
        match self.replace {
            Some((old, _)) => config[self.key] == old,
            None => config[self.key].as_object().is_some_and(|options| !options.is_empty()),
        }
    }

    pub fn is_needed_for(&self, flag: &Flag) -> bool {
        flag.name == self.flag && self.replace.is_none_or(|(old, _)| flag.value == old)
    }

    fn new_value(&self) -> Option<&'static str> {
        self.replace.map(|(_, new)| new)
    }

    fn describe_key(&self) -> String {
        self.new_value().map_or(format!("remove {}", self.key), |value| format!("set {}: {value}", self.key))
    }

    pub fn describe_flag(&self) -> String {
        self.new_value().map_or(format!("remove --{}", self.flag), |value| format!("set --{}={value}", self.flag))
    }
}

pub struct Edit {
    /// In words. Empty if the file can stay as it is.
    pub changes: Vec<String>,
    /// `None` if it is laid out in a way that has to be edited by hand.
    pub text: Option<String>,
}

/// A KubeletConfiguration or a drop-in.
pub fn configuration(text: &str) -> Result<Edit, yaml::Problem> {
    let mut expected = yaml::documents_with_repeated_keys::<Value>(text)?;
    // kubelet reads only the first document.
    let Some(config) = expected.first_mut() else { return Ok(Edit { changes: Vec::new(), text: None }) };
    let switches: Vec<&Switch> = SWITCHES.iter().filter(|switch| switch.is_needed_in(config)).collect();
    let mut edited = text.to_owned();
    for switch in &switches {
        if let Some(value) = switch.new_value() {
            config[switch.key] = value.into();
        } else if let Some(keys) = config.as_object_mut() {
            keys.remove(switch.key);
        }
        edited = edit_key(&edited, switch);
    }
    if serde_json::from_str::<Value>(text).is_ok() {
        edited = format!("{config:#}\n");
    }
    let is_right = yaml::documents_with_repeated_keys::<Value>(&edited).is_ok_and(|documents| documents == expected);
    Ok(Edit {
        changes: switches.iter().map(|switch| switch.describe_key()).collect(),
        text: is_right.then_some(edited),
    })
}

/// For a key that starts its line, with its value on that line or indented below it.
fn edit_key(text: &str, switch: &Switch) -> String {
    let mut edited = String::new();
    let mut is_removing = false;
    for line in text.split_inclusive('\n') {
        let key = line.split_once(':').map(|(key, _)| key.trim_end().trim_matches(['\u{feff}', '"', '\'']));
        if key == Some(switch.key) {
            match switch.replace {
                Some((old, new)) => edited += &line.replacen(old, new, 1),
                None => is_removing = true,
            }
        } else if line.trim().is_empty() || line.starts_with('#') {
            edited += line;
        } else if !(is_removing && line.starts_with([' ', '\t'])) {
            is_removing = false;
            edited += line;
        }
    }
    edited
}

/// An environment file or a systemd unit.
pub fn flag_file(text: &str) -> Result<Edit> {
    let flags_of = |text: &str| -> Result<Vec<Flag>> {
        Ok(flag_files::parse(text)?.into_iter().flat_map(|group| group.flags).collect())
    };
    let mut expected = flags_of(text)?;
    let mut changes = Vec::new();
    let mut edited = text.to_owned();
    for switch in &SWITCHES {
        if !expected.iter().any(|flag| switch.is_needed_for(flag)) {
            continue;
        }
        changes.push(switch.describe_flag());
        match switch.new_value() {
            Some(value) => {
                expected
                    .iter_mut()
                    .filter(|flag| switch.is_needed_for(flag))
                    .for_each(|flag| flag.value = value.into());
            }
            None => expected.retain(|flag| !switch.is_needed_for(flag)),
        }
        edited = edited.split_inclusive('\n').map(|line| edit_flag(line, switch)).collect();
    }
    let is_right = flags_of(&edited).is_ok_and(|flags| flags == expected);
    Ok(Edit { changes, text: is_right.then_some(edited) })
}

/// For `--name=value` and `--name value`, with the value on the same line and not in quotes of its own.
fn edit_flag(line: &str, switch: &Switch) -> String {
    if line.trim_start().starts_with(['#', ';']) {
        return line.to_owned();
    }
    let name = format!("--{}", switch.flag);
    let mut edited = String::new();
    let mut rest = line;
    // kubelet takes underscores for dashes.
    while let Some(start) = rest.replace('_', "-").find(&name) {
        let (before, after) = (&rest[..start], &rest[start + name.len()..]);
        let value = after.trim_start_matches(['=', ' ']);
        let is_whole_name = value.len() < after.len();
        let (value, behind) =
            value.split_at(value.find([' ', '\t', '\r', '\n', '"', '\'', '\\']).unwrap_or(value.len()));
        edited += before;
        match switch.replace {
            None if is_whole_name => {}
            Some((old, new)) if is_whole_name && value == old => edited += &format!("{name}={new}"),
            _ => edited += &rest[start..rest.len() - behind.len()],
        }
        rest = behind;
    }
    edited + rest
}

#[cfg(test)]
mod tests {
    use super::*;

    fn edited(text: &str) -> Option<String> {
        configuration(text).unwrap().text
    }

    #[test]
    fn only_the_managers_lines_change() {
        let before = "# static\r\ncpuManagerPolicy: \"static\" # why\r\ncpuManagerPolicyOptions:\r\n  a: \"true\"\r\n\
                      # b\r\n  b: \"true\"\r\nkubeReserved:\r\n  cpu: 1\r\n'memoryManagerPolicy' : Static";
        let after = "# static\r\ncpuManagerPolicy: \"none\" # why\r\n# b\r\nkubeReserved:\r\n  cpu: 1\r\n\
                     'memoryManagerPolicy' : None";
        assert_eq!(edited(before).unwrap(), after);
        assert!(configuration(after).unwrap().changes.is_empty());
    }

    #[test]
    fn json_stays_json() {
        let after = edited(r#"{"cpuManagerPolicy":"static","cpuManagerPolicyOptions":{"a":"true"},"maxPods":9}"#);
        assert_eq!(after.unwrap(), "{\n  \"cpuManagerPolicy\": \"none\",\n  \"maxPods\": 9\n}\n");
    }

    #[test]
    fn an_edit_that_would_mean_something_else_is_not_offered() {
        for text in ["{cpuManagerPolicy: static}", "cpuManagerPolicy: &p static\nother: *p\n"] {
            assert_eq!(edited(text), None, "{text}");
        }
        assert_eq!(flag_file("A=\"--cpu-manager-policy='static'\"\n").unwrap().text, None);
    }

    #[test]
    fn flags_are_edited_in_every_spelling_but_not_in_comments() {
        let before = "# --cpu-manager-policy=static\nA=\"--cpu-manager-policy-options a=true --cpu_manager_policy static \
                      --v=2 --memory-manager-policy=Static\"\n";
        let after =
            "# --cpu-manager-policy=static\nA=\" --cpu-manager-policy=none --v=2 --memory-manager-policy=None\"\n";
        assert_eq!(flag_file(before).unwrap().text.unwrap(), after);
    }
}
