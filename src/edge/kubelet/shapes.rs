//! Where kubelet and each distribution keep kubelet's settings in a YAML or JSON document.

use anyhow::{Result, anyhow, bail};
use serde_json::{Value, json};

use super::flags::{self, Flag};
use super::performance_profile;
use crate::util::{text, yaml};

/// Paths are JSON pointers, in which "" is the whole document.
pub struct Shape {
    pub title: &'static str,
    /// Empty for a document without a `kind`.
    kinds: &'static [&'static str],
    /// A path that tells it from other documents of that kind.
    marker: &'static str,
    /// The paths of lists, if the paths below start at each of their items.
    each: &'static [&'static str],
    /// The path of its name, if each one in a file is for different nodes.
    profile: Option<&'static str>,
    /// From a path in the document to a key of the KubeletConfiguration, or to "" for all of it.
    config: &'static [(&'static str, &'static str)],
    flags: &'static [&'static str],
}

const PLAIN: Shape = Shape { title: "", kinds: &[], marker: "", each: &[], profile: None, config: &[], flags: &[] };
pub const KUBELET: &str = "a KubeletConfiguration";
pub const K3S: &str = "a k3s or RKE2 configuration";
const EKSCTL: &str = "an eksctl ClusterConfig";
const PERFORMANCE_PROFILE: &str = "an OpenShift PerformanceProfile";

/// The first that matches counts.
#[rustfmt::skip]
const SHAPES: &[Shape] = &[
    Shape { title: KUBELET, kinds: &["KubeletConfiguration"], config: &[("", "")], ..PLAIN },
    Shape { title: "a reply of /configz", marker: "/kubeletconfig", config: &[("/kubeletconfig", "")], ..PLAIN },
    Shape { title: "a ConfigMap", kinds: &["ConfigMap"], profile: Some("/metadata/name"),
            config: &[("/data/kubelet", "")], ..PLAIN },
    Shape { title: "a kubeadm configuration", kinds: &["InitConfiguration", "JoinConfiguration"],
            profile: Some("/kind"), flags: &["/nodeRegistration/kubeletExtraArgs"], ..PLAIN },
    Shape { title: "an EKS NodeConfig", kinds: &["NodeConfig"],
            config: &[("/spec/kubelet/config", "")], flags: &["/spec/kubelet/flags"], ..PLAIN },
    Shape { title: "an OpenShift KubeletConfig", kinds: &["KubeletConfig"], marker: "/spec",
            profile: Some("/metadata/name"), config: &[("/spec/kubeletConfig", "")], ..PLAIN },
    Shape { title: PERFORMANCE_PROFILE, kinds: &["PerformanceProfile"], profile: Some("/metadata/name"),
            config: &[("/metadata/annotations/kubeletconfig.experimental", ""),
                      ("/spec/cpu/reserved", "reservedSystemCPUs"),
                      ("/spec/numa/topologyPolicy", "topologyManagerPolicy")], ..PLAIN },
    Shape { title: "a Talos KubeletConfig", kinds: &["KubeletConfig"],
            config: &[("/config", "")], flags: &["/extraArgs"], ..PLAIN },
    Shape { title: "a Talos machine configuration", marker: "/machine",
            config: &[("/machine/kubelet/extraConfig", "")], flags: &["/machine/kubelet/extraArgs"], ..PLAIN },
    Shape { title: K3S, marker: "/kubelet-arg", flags: &["/kubelet-arg", "/kubelet-arg+"], ..PLAIN },
    Shape { title: K3S, marker: "/kubelet-arg+", flags: &["/kubelet-arg+"], ..PLAIN },
    Shape { title: "a GKE system configuration", marker: "/kubeletConfig",
            config: &[("/kubeletConfig", ""),
                      ("/kubeletConfig/topologyManager/policy", "topologyManagerPolicy"),
                      ("/kubeletConfig/topologyManager/scope", "topologyManagerScope"),
                      ("/kubeletConfig/memoryManager/policy", "memoryManagerPolicy")], ..PLAIN },
    Shape { title: "a k0s ClusterConfig", kinds: &["ClusterConfig"], marker: "/spec",
            each: &["/spec/workerProfiles"], profile: Some("/name"), config: &[("/values", "")], ..PLAIN },
    Shape { title: EKSCTL, kinds: &["ClusterConfig"], each: &["/nodeGroups", "/managedNodeGroups"],
            profile: Some("/name"), config: &[("/kubeletExtraConfig", "")], ..PLAIN },
];

/// What one document sets.
#[derive(Debug, Default)]
pub struct Part {
    pub shape: &'static str,
    pub profile: Option<String>,
    /// Some keys of a KubeletConfiguration.
    pub config: Option<Value>,
    pub flags: Vec<Flag>,
    /// In k3s a later file's `kubelet-arg` replaces the earlier ones, where `kubelet-arg+` adds to them.
    pub replaces_flags: bool,
    /// What else the document says about kubelet or CPUs.
    pub notes: Vec<String>,
}

impl Part {
    pub fn sets_something(&self) -> bool {
        self.config.is_some() || !self.flags.is_empty()
    }
}

pub enum Found {
    Parts(Vec<Part>),
    /// A known shape, or an empty file. Says where the settings would be.
    Nothing(String),
}

/// Documents of other kinds are passed over, but are an error if there are no others.
pub fn parse(text: &str) -> Result<Found, yaml::Problem> {
    if let Some(why) = why_user_data_is_not_read(text) {
        return Err(yaml::Problem::new(why));
    }
    let documents = yaml::documents_with_repeated_keys::<Value>(text)?;
    // `kubectl get` prints a List.
    let documents: Vec<&Value> = documents
        .iter()
        .flat_map(|document| document["items"].as_array().map_or(std::slice::from_ref(document), Vec::as_slice))
        .collect();
    let (mut parts, mut known) = (Vec::new(), None);
    for document in &documents {
        if let Some(shape) = shape_of(document) {
            parts.extend(shape.parts(document).map_err(yaml::Problem::new)?);
            known = Some(shape);
        } else if let Some(why) = misspelt_kind(document) {
            return Err(yaml::Problem::new(why));
        } else if document["kind"].is_null() {
            return Err(yaml::Problem::new(why_unknown(document)));
        }
    }
    match (known, documents.first()) {
        _ if !parts.is_empty() => Ok(Found::Parts(parts)),
        (Some(shape), _) => Ok(Found::Nothing(format!("it is {} with nothing under {}", shape.title, shape.places()))),
        (None, None) => Ok(Found::Nothing("it is empty".into())),
        (None, Some(document)) => Err(yaml::Problem::new(why_unknown(document))),
    }
}

/// A node's user data wraps the settings in MIME parts or in a script, and only its author knows which part counts.
fn why_user_data_is_not_read(text: &str) -> Option<&'static str> {
    let first_line = text.trim_start().lines().next()?.to_lowercase();
    if first_line.starts_with("mime-version:") || first_line.starts_with("content-type:") {
        return Some(
            "it is user data in MIME parts; save the part of type application/node.eks.aws, which holds the \
             NodeConfig, as a file without its headers, and give that",
        );
    }
    first_line.starts_with("#!").then_some(
        "it is a script; save the flags that it passes to kubelet, such as those of --kubelet-extra-args, as a file, \
         and give that",
    )
}

fn shape_of(document: &Value) -> Option<&'static Shape> {
    let kind = document["kind"].as_str();
    let matches = |shape: &&Shape| {
        kind.map_or(shape.kinds.is_empty(), |kind| shape.kinds.contains(&kind))
            && document.pointer(shape.marker).is_some()
    };
    // An excerpt of a KubeletConfiguration has no kind, and is known by its keys.
    let is_excerpt = kind.is_none()
        && (flags::SETTINGS.iter().any(|setting| document.get(setting.key).is_some())
            || document["apiVersion"].as_str().is_some_and(|version| version.starts_with("kubelet.config.k8s.io/")));
    SHAPES.iter().find(matches).or(is_excerpt.then_some(&SHAPES[0]))
}

fn misspelt_kind(document: &Value) -> Option<String> {
    let typed = document["kind"].as_str()?;
    let meant = SHAPES.iter().flat_map(|shape| shape.kinds).find(|kind| yaml::is_typo_of(typed, kind))?;
    Some(format!("unknown kind \"{}\"; did you mean \"{meant}\"?", text::excerpt(typed)))
}

fn why_unknown(document: &Value) -> String {
    let markers = SHAPES.iter().filter(|shape| shape.kinds.is_empty()).map(|shape| &shape.marker[1..]);
    let mut keys = markers.chain(flags::SETTINGS.iter().map(|setting| setting.key));
    if let Some((typed, key)) = keys.find_map(|key| Some((yaml::misspelling(document, key)?, key))) {
        return format!("unknown key \"{}\"; did you mean \"{key}\"?", text::excerpt(typed));
    }
    let what = match (document["kind"].as_str(), document.as_object()) {
        (Some("Config"), _) => "it is a kubeconfig".into(),
        (Some(kind), _) => format!("its kind is {}", text::excerpt(kind)),
        (None, Some(map)) => {
            let keys: Vec<String> = map.keys().take(4).map(|key| text::excerpt(key)).collect();
            format!("it has no kind, and none of its keys ({}) is one that corepin reads", keys.join(", "))
        }
        (None, None) => "it is neither a map of keys nor a file of --flags".into(),
    };
    format!(
        "it holds no KubeletConfiguration: {what}; give kubelet's config.yaml, a drop-in folder, a file of its \
         flags, or the file in which kubeadm, EKS, GKE, OpenShift, Talos, k3s, RKE2 or k0s sets them"
    )
}

impl Shape {
    /// Only those that set something.
    fn parts(&self, document: &Value) -> Result<Vec<Part>> {
        let lists = self.each.iter().filter_map(|list| document.pointer(list)?.as_array());
        let items: Vec<&Value> = if self.each.is_empty() { vec![document] } else { lists.flatten().collect() };
        let mut parts = items.iter().map(|item| self.part(item)).collect::<Result<Vec<_>, _>>()?;
        parts.retain(|part| part.sets_something() || !part.notes.is_empty());
        Ok(parts)
    }

    fn part(&self, item: &Value) -> Result<Part> {
        let at = |path: &str| item.pointer(path).filter(|value| !value.is_null());
        let mut part = Part {
            shape: self.title,
            profile: self.profile.map(|path| text::name(at(path).and_then(Value::as_str).unwrap_or("unnamed"))),
            replaces_flags: self.marker == "/kubelet-arg",
            ..Part::default()
        };
        for (path, key) in self.config {
            let Some(value) = at(path) else { continue };
            let config = part.config.get_or_insert(json!({}));
            if key.is_empty() {
                *config = configuration(value).map_err(|why| anyhow!("under {}: {why}", dotted(path)))?;
            } else {
                config[key] = value.clone();
            }
        }
        for path in self.flags {
            let Some(value) = at(path) else { continue };
            part.flags.extend(flags::from_yaml(value).map_err(|why| anyhow!("under {}: {why}", dotted(path)))?);
        }
        if self.title == PERFORMANCE_PROFILE {
            performance_profile::complete(&mut part, &item["spec"])?;
        }
        if self.title == EKSCTL {
            for key in ["overrideBootstrapCommand", "preBootstrapCommands"] {
                if item[key].to_string().contains("kubelet") {
                    let note = format!("{key} is not read; give its NodeConfig, or its flags for kubelet, as a file");
                    part.notes.push(note);
                }
            }
        }
        Ok(part)
    }

    fn places(&self) -> String {
        let paths = self.config.iter().map(|(path, _)| path).chain(self.flags);
        let paths = paths.map(|path| dotted(path)).collect::<Vec<_>>().join(" or ");
        let lists: Vec<String> = self.each.iter().map(|list| format!("{}[].{paths}", dotted(list))).collect();
        if lists.is_empty() { paths } else { lists.join(" or ") }
    }
}

fn dotted(pointer: &str) -> String {
    pointer.trim_start_matches('/').replace('/', ".")
}

/// A ConfigMap or an annotation holds the configuration as text.
fn configuration(value: &Value) -> Result<Value> {
    let config = match value.as_str() {
        Some(text) => {
            let documents = yaml::documents_with_repeated_keys(text).map_err(|problem| anyhow!(problem))?;
            documents.into_iter().next().unwrap_or_default()
        }
        None => value.clone(),
    };
    if !config.is_object() {
        bail!("expected keys such as reservedSystemCPUs; check the indentation");
    }
    Ok(config)
}
