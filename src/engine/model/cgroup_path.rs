//! The runtimes' ways of naming a cgroup, and what kubelet's names say about a pod.

use std::borrow::Cow;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Qos;
use crate::util::text;

/// A path below the root of a cgroup hierarchy, with no way out of it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct CgroupPath(Arc<str>);

/// One cgroup's own name in the configuration, such as `dpdk.slice`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(inline, extend("pattern" = r"^[^/*,\s]{1,255}$"))]
pub struct CgroupName(String);

impl TryFrom<String> for CgroupName {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        if !(1..=255).contains(&name.len()) || name.contains(|c: char| "/*,".contains(c) || c.is_whitespace()) {
            return Err(format!(
                "\"{}\" is not a cgroup's name; write one whole name for each entry, without a path, such as dpdk.slice",
                text::excerpt(&name)
            ));
        }
        Ok(Self(name))
    }
}

impl CgroupName {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl CgroupPath {
    /// Reads the runtimes' notations: a plain path, a bare systemd slice, or `slice:prefix:name`.
    pub fn parse(raw: &str) -> Option<Self> {
        if raw.len() > 4096 || raw.contains(char::is_control) {
            return None;
        }
        let path = match raw.split_once(':').and_then(|(slice, rest)| Some((slice, rest.split_once(':')?))) {
            Some((slice, (prefix, name))) => [&expand_slice(slice), "/", prefix, "-", name, ".scope"].concat().into(),
            None => expand_slice(raw),
        };
        let parts: Vec<&str> = path.split('/').filter(|part| !part.is_empty()).collect();
        let stays_inside = !parts.is_empty() && parts.iter().all(|part| !matches!(*part, "." | ".."));
        stays_inside.then(|| Self(parts.join("/").into()))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn name(&self) -> &str {
        self.0.rsplit('/').next().unwrap_or_default()
    }

    pub fn parent(&self) -> Option<Self> {
        Some(Self(self.0.rsplit_once('/')?.0.into()))
    }

    /// For a pod's cgroup made by kubelet: its class, and the cgroup that holds all pods.
    pub fn pod_class(&self) -> Option<(Qos, Self)> {
        let (qos, root) = self.class_and_group()?;
        (last_word(root) == "kubepods").then(|| (qos, Self(root.into())))
    }

    /// Whether it is the cgroup in which kubelet keeps all pods.
    pub fn is_pods_root(&self) -> bool {
        last_word(&self.0) == "kubepods"
    }

    /// For the pods' root cgroup: the one in it that holds all pods of a class. Guaranteed pods have none.
    pub fn of_class(&self, qos: Qos) -> Option<Self> {
        let class = match qos {
            Qos::Burstable => "burstable",
            Qos::BestEffort => "besteffort",
            Qos::Guaranteed => return None,
        };
        let name = self.name().strip_suffix(".slice").map_or(class.to_owned(), |stem| format!("{stem}-{class}.slice"));
        Some(Self(format!("{}/{name}", self.0).into()))
    }

    /// The class whose pods it holds, if it is one of those two cgroups.
    pub fn class_of_pods(&self) -> Option<Qos> {
        let root = self.parent().filter(Self::is_pods_root)?;
        [Qos::Burstable, Qos::BestEffort].into_iter().find(|qos| root.of_class(*qos).as_ref() == Some(self))
    }

    /// A pod's class, and the cgroup above the one for that class.
    fn class_and_group(&self) -> Option<(Qos, &str)> {
        let (parent, _) = self.0.rsplit_once('/')?;
        last_word(&self.0).strip_prefix("pod").filter(|uid| !uid.is_empty())?;
        Some(match last_word(parent) {
            "burstable" => (Qos::Burstable, parent.rsplit_once('/')?.0),
            "besteffort" => (Qos::BestEffort, parent.rsplit_once('/')?.0),
            _ => (Qos::Guaranteed, parent),
        })
    }
}

/// `c`, for both `a/b/c` and `a.slice/a-b.slice/a-b-c.slice`.
fn last_word(path: &str) -> &str {
    let name = path.rsplit('/').next().unwrap_or_default();
    name.strip_suffix(".slice").and_then(|slice| slice.rsplit('-').next()).unwrap_or(name)
}

/// systemd keeps `a-b.slice` at `a.slice/a-b.slice`.
fn expand_slice(path: &str) -> Cow<'_, str> {
    match path.strip_suffix(".slice").filter(|_| !path.contains('/')) {
        Some(stem) => stem.match_indices('-').flat_map(|(end, _)| [&stem[..end], ".slice/"]).chain([path]).collect(),
        None => path.into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn class(parent: &str) -> Option<Qos> {
        Some(CgroupPath::parse(parent)?.pod_class()?.0)
    }

    #[test]
    fn the_class_comes_from_every_spelling_of_the_pod_cgroup() {
        for parent in [
            "/kubepods/pod12-34",
            "/custom/kubepods/pod12",
            "kubepods-pod12_34.slice",
            "/kubepods.slice/kubepods-pod12.slice",
            "kubelet-kubepods-pod12.slice",
            "/kubelet.slice/kubelet-kubepods.slice/kubelet-kubepods-pod12.slice",
        ] {
            assert_eq!(class(parent), Some(Qos::Guaranteed), "{parent}");
        }
        assert_eq!(class("/kubepods/burstable/pod1"), Some(Qos::Burstable));
        assert_eq!(class("kubepods-besteffort-pod1.slice"), Some(Qos::BestEffort));
        for parent in ["", "/", "/kubepods", "/kubepods/burstable", "/docker/pod1", "system.slice", "/k8s.io/x"] {
            assert_eq!(class(parent), None, "{parent}");
        }
    }

    #[test]
    fn systemd_notation_becomes_a_path() {
        let path = CgroupPath::parse("kubepods-burstable-pod1.slice:crio:abc").unwrap();
        assert_eq!(
            path.as_str(),
            "kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod1.slice/crio-abc.scope"
        );
    }

    #[test]
    fn a_path_cannot_leave_the_hierarchy() {
        for raw in ["/kubepods/../../etc", "a.slice:b:c/../../../x", "..", "/a\0b"] {
            assert_eq!(CgroupPath::parse(raw), None, "{raw}");
        }
    }
}
