use super::*;
use crate::engine::model::{Container, Pod};

/// kubelet's pause between two attempts.
const ASKS_EVERY: u64 = 10;

fn owned_by(api_version: &str, kind: &str, name: &str) -> PodKind {
    PodKind::Owned(Owner { api_version: api_version.into(), kind: kind.into(), name: name.into(), uid: name.into() })
}

fn replica_of(name: &str) -> PodKind {
    owned_by("apps/v1", "ReplicaSet", name)
}

/// A node without a free CPU, its kubelet and the API server.
struct FullNode {
    rule: Rescheduler,
    second: u64,
    pods: Vec<(Waiting, PodKind)>,
    /// What the API server holds for every owner, if the nodes share their back-off.
    recorded: Option<BackOff>,
    /// The pod whose deletion the API server denies.
    protected: &'static str,
    deleted: Vec<(u64, String)>,
}

impl FullNode {
    fn new() -> Self {
        let rule = Rescheduler::new(Duration::from_secs(30));
        Self { rule, second: 0, pods: Vec::new(), recorded: None, protected: "", deleted: Vec::new() }
    }

    fn refuse(&mut self, name: &str, kind: PodKind) {
        let pod = Pod { name: name.into(), uid: name.into(), ..Pod::default() };
        let now = Duration::from_secs(self.second);
        let container = Container { pod, ..Container::default() };
        self.pods.push((Waiting { container, count: 2, since: now, last_asked: now, has_lost_a_race: false }, kind));
    }

    fn pass(&mut self, seconds: u64) {
        for _ in 0..seconds {
            self.second += 1;
            for (waiting, _) in &mut self.pods {
                if self.second - waiting.last_asked.as_secs() >= ASKS_EVERY {
                    waiting.last_asked = Duration::from_secs(self.second);
                }
            }
            self.work();
        }
    }

    fn work(&mut self) {
        let now = Duration::from_secs(self.second);
        while let Some(task) = self.rule.next_task(now, self.pods.iter().map(|(waiting, _)| waiting)) {
            let outcome = match task {
                Task::LookUp(pod) => {
                    let (_, kind) = self.pods.iter().find(|(other, _)| other.container.pod.name == pod.pod).unwrap();
                    Outcome::Found(kind.clone(), self.recorded.unwrap_or_default())
                }
                Task::Delete { pod, .. } if pod.pod == self.protected => Outcome::Failed("denied".into()),
                Task::Delete { pod, back_off, .. } => {
                    self.pods.retain(|(other, _)| other.container.pod.name != pod.pod);
                    self.deleted.push((self.second, pod.pod));
                    self.recorded = self.recorded.and(Some(back_off));
                    Outcome::Deleted
                }
            };
            self.rule.finish(now, outcome);
        }
    }

    /// Refuses a new pod of the ReplicaSet `web`, and returns how many seconds it stays.
    fn stay_of_a_replica(&mut self) -> u64 {
        let start = self.second;
        self.refuse(&format!("web-{start}"), replica_of("web"));
        while !self.pods.is_empty() && self.second < start + 3600 {
            self.pass(1);
        }
        self.second - start
    }

    fn told(&mut self) -> Vec<String> {
        self.rule.take_notices().into_iter().map(|notice| notice.message).collect()
    }
}

#[test]
fn the_wait_doubles_for_an_owner_up_to_a_limit_and_starts_afresh_after_a_quiet_time() {
    let mut node = FullNode::new();
    assert_eq!([(); 7].map(|()| node.stay_of_a_replica()), [30, 60, 120, 240, 480, 960, 960]);
    node.refuse("other", replica_of("other"));
    node.pass(30);
    assert!(node.pods.is_empty(), "another owner has its own back-off");
    node.pass(600);
    assert_eq!([(); 2].map(|()| node.stay_of_a_replica()), [30, 60]);
}

#[test]
fn the_wait_doubles_also_when_each_replacement_lands_on_another_node() {
    let mut node = FullNode { recorded: Some(BackOff::default()), ..FullNode::new() };
    let stays = [(); 4].map(|()| {
        node.rule = FullNode::new().rule;
        node.stay_of_a_replica()
    });
    assert_eq!(stays, [30, 60, 120, 240]);
}

#[test]
fn a_node_hands_back_five_pods_in_five_minutes_in_the_order_in_which_they_asked() {
    let mut node = FullNode::new();
    for name in ["g", "f", "e", "d", "c", "b", "a"] {
        node.refuse(name, replica_of("web"));
        node.pass(1);
    }
    node.pass(400);
    let (times, names): (Vec<u64>, String) = node.deleted.iter().cloned().unzip();
    assert_eq!((&*names, times), ("gfedcba", vec![30, 31, 32, 33, 34, 330, 331]));
    assert_eq!(node.told().iter().filter(|message| message.contains("waits for its turn")).count(), 2);
}

#[test]
fn only_pods_that_will_be_replaced_elsewhere_go() {
    let staying = [
        (PodKind::Bare, "no controller"),
        (PodKind::Static, "static pod"),
        (PodKind::Started, "has been running"),
        (owned_by("apps/v1", "DaemonSet", "d"), "DaemonSet d would put it here again"),
        (owned_by("kubevirt.io/v1", "VirtualMachineInstance", "vm"), "does not know"),
        (owned_by("batch.volcano.sh/v1alpha1", "Job", "j"), "does not know"),
    ];
    for (kind, why) in staying {
        let mut node = FullNode::new();
        node.refuse("pod", kind);
        node.pass(2000);
        let told = node.told();
        assert!(node.deleted.is_empty() && told.len() == 1 && told[0].contains(why), "{told:?}");
    }
    for (api_version, kind) in [("apps/v1", "StatefulSet"), ("batch/v1", "Job"), ("v1", "ReplicationController")] {
        let mut node = FullNode::new();
        node.refuse("pod", owned_by(api_version, kind, "x"));
        node.pass(30);
        assert_eq!(node.told(), [format!("the pod was deleted after 30 s without CPUs, for {kind} x to replace it")]);
    }
}

#[test]
fn a_pod_goes_only_just_after_a_refusal() {
    let mut node = FullNode::new();
    node.refuse("web", replica_of("web"));
    node.pass(29);
    node.pods[0].0.last_asked = Duration::from_secs(30);
    node.second = 36;
    node.work();
    assert!(node.deleted.is_empty());
    node.pass(4);
    assert_eq!(node.deleted, [(40, "web".into())]);
}

#[test]
fn a_pod_that_cannot_be_deleted_is_a_trouble_and_holds_up_no_other() {
    let mut node = FullNode { protected: "first", ..FullNode::new() };
    node.refuse("first", replica_of("a"));
    node.refuse("second", replica_of("b"));
    node.pass(45);
    assert_eq!((node.rule.trouble(), &node.deleted[..]), (Some("denied"), &[(30, "second".into())][..]));
    node.protected = "";
    node.pass(15);
    assert_eq!((node.rule.trouble(), node.deleted.len()), (None, 2));
}
