//! Annotations for a container that the pod does not have. On a node corepin hears of a pod's containers one by one,
//! but a manifest names them all.

use super::manifest::PodSpec;
use crate::engine::model::{Annotations, Kind, Notice, Subject};
use crate::util::text;

/// A pod may carry thousands of annotations.
const MAX_NOTICES: usize = 8;

/// `subject` is the container to report them under.
pub fn for_unknown_containers(pod: &PodSpec, subject: &Subject) -> Vec<Notice> {
    let names: Vec<&str> = pod.containers.iter().map(|container| container.name.as_str()).collect();
    let mut notices = Vec::new();
    for (key, value) in pod.annotations.iter().filter(|(key, _)| Annotations::concerns_corepin(key)) {
        let Some((_, named)) = key.split_once("/container.").filter(|(_, named)| !names.contains(named)) else {
            continue;
        };
        let remedy = match text::nearest(named, names.iter().copied()) {
            Some(guess) => format!("did you mean {guess}?"),
            None => format!("it has {}", text::name(&names.join(", "))),
        };
        let value = text::excerpt(value);
        let message = format!("annotation {key}: \"{value}\" is ignored: the pod has no container {named}; {remedy}");
        notices.push(Notice::about(subject.clone(), Kind::AnnotationIgnored, message));
        if notices.len() == MAX_NOTICES {
            break;
        }
    }
    notices
}
