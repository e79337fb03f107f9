//! A plan's steps as commands for an operator to type.

use std::path::Path;

use super::plan::{Plan, Step};
use crate::edge::kubelet::checkpoints;
use crate::util::text;

impl Plan {
    /// The step as shell commands, and as comments where it takes an editor or a look.
    pub fn by_hand(&self, step: Step) -> Vec<String> {
        let (unit, backup_dir) = (quoted(Path::new(&self.unit)), quoted(&self.backup_dir));
        let mut lines = Vec::new();
        match step {
            Step::BackUp => {
                lines.push(format!("mkdir -m 700 {backup_dir}"));
                lines.extend(self.files().map(|file| format!("cp -pL --parents {} {backup_dir}", quoted(file))));
            }
            Step::Stop => lines.push(format!("systemctl stop {unit}")),
            Step::Edit => {
                let files = self.edits.iter().map(|edit| (format!("In {}", quoted(&edit.path)), &edit.changes));
                let strays = ("Wherever kubelet gets its flags".to_owned(), &self.stray_flags);
                for (place, changes) in files.chain([strays]).filter(|(_, changes)| !changes.is_empty()) {
                    lines.push(format!("# {place}:"));
                    lines.extend(changes.iter().map(|change| format!("#   {change}")));
                }
            }
            Step::RemoveState => lines.extend(self.state_files.iter().map(|file| format!("rm {}", quoted(file)))),
            Step::Start => {
                if self.needs_reload() {
                    lines.push("systemctl daemon-reload".into());
                }
                lines.push(format!("systemctl start {unit}"));
            }
            Step::AwaitKubelet => {
                lines.push(format!("systemctl status {unit}"));
                lines.push("# If it does not stay up: stop it, copy the backed-up files back, and start it.".into());
            }
            Step::AwaitCorepin => lines.push("corepin status".into()),
            Step::Compare => {
                lines.push("corepin verify".into());
                for (uid, name, cpus) in checkpoints::grants(&self.root) {
                    lines.push(format!("# CPUs {cpus} stay with {} of pod {}", text::name(&name), text::name(&uid)));
                }
            }
        }
        if lines.is_empty() {
            lines.push("# There is nothing to do.".into());
        }
        lines
    }
}

/// As one word for a shell.
pub fn quoted(path: &Path) -> String {
    let word = text::bounded(&path.to_string_lossy(), 4096);
    let is_plain = word.chars().all(|c| c.is_ascii_alphanumeric() || "/._-@".contains(c));
    if is_plain { word } else { format!("'{}'", word.replace('\'', r"'\''")) }
}
