//! The annotation in which corepin notes a container's `Requester`. The runtime keeps it for the container's life.
//!
//! CRI-O copies a pod's annotations to its containers. So the value names the container's id, which the pod's author
//! cannot know.

use serde::{Deserialize, Serialize};

use super::wire;
use crate::engine::model::Requester;

const KEY: &[u8] = b"corepin.nri/requester";

#[derive(Serialize, Deserialize)]
struct Note<'a> {
    container: &'a str,
    requester: Requester,
}

pub fn annotation(container: &str, requester: Requester) -> wire::KeyValue {
    let value = serde_json::to_vec(&Note { container, requester }).unwrap_or_default();
    wire::KeyValue { key: KEY.into(), value, ..Default::default() }
}

pub fn noted_on(container: &wire::Container) -> Option<Requester> {
    let annotation = container.annotations.iter().find(|annotation| annotation.key == KEY)?;
    let note: Note = serde_json::from_slice(&annotation.value).ok()?;
    (note.container == container.id).then_some(note.requester)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_note_counts_only_on_the_container_that_it_names() {
        let noted = |id: &str| {
            let annotations = vec![annotation("a1", Requester::PodLimit)];
            noted_on(&wire::Container { id: id.into(), annotations, ..Default::default() })
        };
        assert_eq!([noted("a1"), noted("b2")], [Some(Requester::PodLimit), None]);
    }
}
