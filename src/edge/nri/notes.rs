//! The annotations in which corepin notes a container's `Requester` and its pod's claims. The runtime keeps them for
//! the container's life, so they outlive the state file.
//!
//! CRI-O copies a pod's annotations to its containers. So each value names the container's id, which the pod's author
//! cannot know.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::wire;
use crate::engine::Adjustment;
use crate::engine::model::{Claim, Requester};

const REQUESTER: &[u8] = b"corepin.nri/requester";
const CLAIMS: &[u8] = b"corepin.nri/claims";

#[derive(Serialize, Deserialize)]
struct RequesterNote {
    container: String,
    requester: Requester,
}

#[derive(Serialize, Deserialize)]
struct ClaimsNote {
    container: String,
    claims: Vec<Claim>,
}

pub fn annotations(Adjustment { change, requester, claims, .. }: &Adjustment) -> Vec<wire::KeyValue> {
    let mut annotations = Vec::new();
    if let Some(requester) = *requester {
        annotations.push(write(REQUESTER, RequesterNote { container: change.id.to_string(), requester }));
    }
    if !claims.is_empty() {
        annotations.push(write(CLAIMS, ClaimsNote { container: change.id.to_string(), claims: claims.clone() }));
    }
    annotations
}

pub fn requester(container: &wire::Container) -> Option<Requester> {
    let note: RequesterNote = read(REQUESTER, container)?;
    (note.container == container.id).then_some(note.requester)
}

pub fn claims(container: &wire::Container) -> Vec<Claim> {
    let note = read::<ClaimsNote>(CLAIMS, container).filter(|note| note.container == container.id);
    note.map(|note| note.claims).unwrap_or_default()
}

fn write(key: &[u8], note: impl Serialize) -> wire::KeyValue {
    wire::KeyValue { key: key.into(), value: serde_json::to_vec(&note).unwrap_or_default(), ..Default::default() }
}

fn read<T: DeserializeOwned>(key: &[u8], container: &wire::Container) -> Option<T> {
    let annotation = container.annotations.iter().find(|annotation| annotation.key == key)?;
    serde_json::from_slice(&annotation.value).ok()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::model::Change;

    #[test]
    fn a_note_counts_only_on_the_container_that_it_names() {
        let annotations = annotations(&Adjustment {
            change: Change::nothing("a1".into()),
            environment: None,
            requester: Some(Requester::PodLimit),
            claims: vec![Claim::default()],
        });
        let noted = |id: &str| {
            let container = wire::Container { id: id.into(), annotations: annotations.clone(), ..Default::default() };
            (requester(&container), claims(&container).len())
        };
        assert_eq!([noted("a1"), noted("b2")], [(Some(Requester::PodLimit), 1), (None, 0)]);
    }
}
