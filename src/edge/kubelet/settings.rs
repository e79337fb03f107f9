//! Any number of kubelet's files, merged into the one KubeletConfiguration that it would run with.

use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, bail};
use serde_json::{Value, json};

use super::shapes::{self, Found, Part};
use super::{MAX_FILE_BYTES, drop_ins, flag_files, flags};
use crate::util::yaml::Problem;
use crate::util::{files, text};

/// Weakest first. Within a layer, what was added later wins.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Layer {
    File,
    /// A `*.conf` that was named on its own. OpenShift's main file is one too, so it goes before any folder.
    ConfFile,
    DropIn,
    /// kubeadm's unit puts `KUBELET_EXTRA_ARGS` last on the command line.
    ExtraArgs,
}

/// Errors and notes name their file.
#[derive(Default)]
pub struct Settings {
    profile: Option<String>,
    parts: Vec<(Layer, Part)>,
    /// The inputs that set nothing, each with the reason.
    empty: Vec<(PathBuf, String)>,
    notes: Vec<String>,
}

impl Settings {
    /// `profile` chooses in a file that has settings for several kinds of node.
    pub fn for_profile(profile: Option<String>) -> Self {
        Self { profile, ..Self::default() }
    }

    /// A file of any known shape, or a reply of `/configz`.
    pub fn add_file(&mut self, path: &Path, text: &str) -> Result<()> {
        if flag_files::is_flag_file(text) && !text.starts_with("#!") {
            return self.add_flag_file(path, text);
        }
        self.add_documents(path, text, if drop_ins::is_drop_in(path) { Layer::ConfFile } else { Layer::File })
    }

    pub fn add_flag_file(&mut self, path: &Path, text: &str) -> Result<()> {
        let mut groups = flag_files::parse(text).map_err(|why| Problem::new(why).in_file(path))?;
        groups.retain(|group| !group.flags.is_empty());
        if groups.is_empty() {
            self.set_nothing(path, "it holds no --flags");
        }
        for group in groups {
            let is_extra = group.variable.as_deref() == Some("KUBELET_EXTRA_ARGS");
            let part = Part { flags: group.flags, ..Part::default() };
            self.parts.push((if is_extra { Layer::ExtraArgs } else { Layer::File }, part));
        }
        Ok(())
    }

    /// A folder that kubelet is given as `--config-dir`.
    pub fn add_drop_ins(&mut self, dir: &Path) -> Result<()> {
        let unreadable = |path: &Path, error| Problem::new(format!("cannot be read: {error}")).in_file(path);
        let listing = drop_ins::list(dir).map_err(|error| unreadable(dir, error))?;
        if listing.drop_ins.is_empty() {
            self.set_nothing(dir, "it has no *.conf, which is all that kubelet reads of a drop-in folder");
        } else {
            let ignored = listing.ignored.iter().map(|path| note_on(path, "ignored, as kubelet reads only *.conf"));
            self.notes.extend(ignored);
        }
        for path in &listing.drop_ins {
            let text = files::read_text(path, MAX_FILE_BYTES).map_err(|error| unreadable(path, error))?;
            self.add_documents(path, &text, Layer::DropIn)?;
        }
        Ok(())
    }

    fn add_documents(&mut self, path: &Path, text: &str, layer: Layer) -> Result<()> {
        let mut parts = match shapes::parse(text).map_err(|problem| problem.in_file(path))? {
            Found::Parts(parts) => parts,
            Found::Nothing(why) => {
                self.set_nothing(path, &why);
                return Ok(());
            }
        };
        keep_one_profile(&mut parts, self.profile.as_deref()).map_err(|why| Problem::new(why).in_file(path))?;
        let mut has_configuration = false;
        for part in parts {
            if !part.sets_something() {
                self.set_nothing(path, &part.notes.join("; "));
                continue;
            }
            self.notes.extend(part.notes.iter().map(|note| note_on(path, note)));
            if part.shape == shapes::KUBELET && std::mem::replace(&mut has_configuration, true) {
                self.notes.push(note_on(path, "only its first KubeletConfiguration counts, as for kubelet"));
                continue;
            }
            if part.replaces_flags {
                self.parts.retain(|(_, earlier)| earlier.shape != shapes::K3S);
            }
            self.parts.push((layer, part));
        }
        Ok(())
    }

    fn set_nothing(&mut self, path: &Path, why: &str) {
        self.empty.push((path.to_owned(), note_on(path, format!("no kubelet settings found: {why}"))));
    }

    /// Fails if no input has set anything.
    pub fn require_any(&self) -> Result<()> {
        if self.parts.is_empty() {
            bail!(self.empty.iter().map(|(_, why)| why.as_str()).collect::<Vec<_>>().join("; "));
        }
        Ok(())
    }

    /// Fails if this input has set nothing, as while it is being written.
    pub fn require_in(&self, path: &Path) -> Result<()> {
        self.empty.iter().find(|(empty, _)| empty == path).map_or(Ok(()), |(_, why)| Err(anyhow!(why.clone())))
    }

    /// Whether there is more than flags.
    pub fn has_configuration(&self) -> bool {
        self.parts.iter().any(|(_, part)| part.config.is_some())
    }

    /// Flags win over every file, whichever input they came from.
    pub fn merged(&self) -> Value {
        let mut parts: Vec<&(Layer, Part)> = self.parts.iter().collect();
        parts.sort_by_key(|(layer, _)| *layer);
        let mut config = json!({});
        for patch in parts.iter().filter_map(|(_, part)| part.config.as_ref()) {
            merge_patch(&mut config, patch);
        }
        flags::apply(&mut config, parts.iter().flat_map(|(_, part)| &part.flags));
        config
    }

    /// What was passed over, and what seems to be missing.
    pub fn notes(&self) -> Vec<String> {
        let mut notes = self.notes.clone();
        notes.extend(self.empty.iter().map(|(_, why)| why.clone()));
        let has_drop_ins = self.parts.iter().any(|(layer, _)| matches!(layer, Layer::ConfFile | Layer::DropIn));
        for flag in self.parts.iter().flat_map(|(_, part)| &part.flags) {
            if (flag.name == "config" && !self.has_configuration()) || (flag.name == "config-dir" && !has_drop_ins) {
                notes.push(format!("kubelet also reads {}; give that as well", text::name(&flag.value)));
            }
        }
        if self.profile.is_some() && self.parts.iter().all(|(_, part)| part.profile.is_none()) {
            notes.push("--profile has no effect, as no input has profiles".into());
        }
        notes
    }
}

fn note_on(path: &Path, message: impl Into<String>) -> String {
    Problem::new(message.into()).in_file(path).to_string()
}

/// Profiles are for different nodes, so a merge of them would describe none.
fn keep_one_profile(parts: &mut Vec<Part>, chosen: Option<&str>) -> Result<()> {
    let profiles: Vec<&Part> = parts.iter().filter(|part| part.profile.is_some()).collect();
    let Some(first) = profiles.first() else { return Ok(()) };
    let names: Vec<&str> = profiles.iter().filter_map(|part| part.profile.as_deref()).collect();
    let listed = text::bounded(&names.join(", "), 600);
    let all_alike = profiles.iter().all(|part| part.config == first.config && part.flags == first.flags);
    match chosen {
        None if all_alike => Ok(()),
        None => Err(anyhow!("it has settings for several kinds of node; choose with --profile from: {listed}")),
        Some(name) if !names.contains(&name) => {
            Err(anyhow!("it has no profile \"{}\"; choose from: {listed}", text::excerpt(name)))
        }
        Some(name) => {
            parts.retain(|part| part.profile.as_deref().is_none_or(|profile| profile == name));
            Ok(())
        }
    }
}

/// RFC 7386: maps merge by key, null removes a key, and anything else replaces.
pub fn merge_patch(target: &mut Value, patch: &Value) {
    let Some(patch) = patch.as_object() else { return target.clone_from(patch) };
    let mut merged = target.as_object_mut().map(std::mem::take).unwrap_or_default();
    for (key, value) in patch {
        if value.is_null() {
            merged.remove(key);
        } else {
            merge_patch(merged.entry(key).or_insert(Value::Null), value);
        }
    }
    *target = merged.into();
}
