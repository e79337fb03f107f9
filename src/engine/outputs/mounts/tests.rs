//! The rules that take time. `tests/plugin` has the rest.

use std::time::Duration;

use crate::engine::model::policy::Policy;
use crate::engine::model::{Annotations, Container, Pod, Shape};
use crate::engine::tests::options;
use crate::engine::{Checkpoint, Engine, Event, Input, Listing, Unreachable};

struct Node(Engine);

impl Node {
    /// Its container `first` was created, and has been forgotten by the ledger for not starting.
    fn with_a_slow_start() -> Self {
        let mut node = Self(Engine::new(Shape::default().build(), Policy::default(), Checkpoint::default(), options()));
        node.directories_after(0, Input::Event(Event::Synchronize(Listing::default())));
        assert_eq!(node.directories_after(0, create("first")), "first");
        assert_eq!(node.directories_after(100, Input::Tick), "first");
        assert_eq!(node.0.container_count(), 0);
        node
    }

    fn directories_after(&mut self, seconds: u64, input: Input) -> String {
        self.0.handle(Duration::from_secs(seconds), input, &mut Unreachable, &Unreachable).reply.unwrap();
        Vec::from_iter(self.0.mounted_files().unwrap().cpu_files.keys().map(ToString::to_string)).join(" ")
    }
}

fn create(id: &str) -> Input {
    Input::Event(Event::Create(Container {
        id: id.into(),
        name: "app".into(),
        pod: Pod { sandbox: "sandbox".into(), uid: "uid".into(), ..Pod::default() },
        annotations: Annotations::parse([("cpu-files.corepin.nri", "true")], "app"),
        ..Container::default()
    }))
}

#[test]
fn a_container_that_is_slow_to_start_keeps_its_directory_until_it_cannot_start() {
    let after = |seconds, input| Node::with_a_slow_start().directories_after(seconds, input);
    assert_eq!(after(110, Input::Event(Event::Remove("first".into()))), "");
    assert_eq!(after(110, Input::Event(Event::StopPod("uid".into(), "sandbox".into()))), "");
    assert_eq!(after(110, create("second")), "second");
    assert_eq!(after(1000, Input::Tick), "");
}
