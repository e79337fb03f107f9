//! When a refused pod is deleted, so that its controller makes another. Operators are told that it is "handed back".
//!
//! The scheduler does not know why a pod was refused, and a ReplicaSet replaces a pod at once. So a workload that
//! fits nowhere would churn without these brakes: a wait, which doubles for each owner, and a cap for the node.

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use crate::engine::ledger::Waiting;
use crate::engine::model::{Kind, Notice, Subject, Time};

/// The controllers that are known to replace a deleted pod, by API group and kind.
const REPLACING_OWNERS: [(&str, &str); 4] =
    [("apps", "ReplicaSet"), ("apps", "StatefulSet"), ("batch", "Job"), ("", "ReplicationController")];
/// The default wait of 30 s grows to 16 minutes.
const MAX_DOUBLINGS: u32 = 5;
/// A pod that is refused this long after its owner's last one was handed back is not that one's replacement.
const BACK_OFF_ENDS_AFTER: Duration = Duration::from_secs(600);
const CAP: usize = 5;
const CAP_PERIOD: Duration = Duration::from_secs(300);
/// A pod goes only just after a refusal. Later it may have room, and kubelet may be about to start it.
const REFUSAL_IS_FRESH_FOR: Duration = Duration::from_secs(5);
const RETRY_AFTER: Duration = Duration::from_secs(30);

/// A pod's controller.
#[derive(Clone, Debug, PartialEq)]
pub struct Owner {
    pub api_version: String,
    pub kind: String,
    pub name: String,
    pub uid: String,
}

/// How many times in a row an owner's pods have been handed back, and when last.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct BackOff {
    pub rounds: u32,
    pub last: Time,
}

/// What only the API server knows of a pod.
#[derive(Clone, Debug, PartialEq)]
pub enum PodKind {
    Static,
    Bare,
    /// It is past the phase `Pending`, so a disruption budget may cover it.
    Started,
    Owned(Owner),
}

/// Work for the API server.
#[derive(Clone, Debug, PartialEq)]
pub enum Task {
    LookUp(Subject),
    /// `back_off` is the owner's from now on, for the other nodes to go by.
    Delete {
        pod: Subject,
        owner: Owner,
        back_off: BackOff,
    },
}

#[derive(Clone, Debug)]
pub enum Outcome {
    /// With the back-off that any node has recorded for the owner. It also answers a `Delete` of a pod that has changed.
    Found(PodKind, BackOff),
    Gone,
    Deleted,
    Failed(String),
}

#[derive(Default)]
enum Plan {
    #[default]
    LookUp,
    Delete {
        owner: Owner,
        /// How often the wait has doubled.
        rounds: u32,
    },
    /// It stays, or it is on its way out.
    Nothing,
}

/// One waiting pod.
#[derive(Default)]
struct WaitingPod {
    since: Time,
    last_asked: Time,
    plan: Plan,
    /// When its last task failed, and why.
    failure: Option<(Time, String)>,
    was_told_of_cap: bool,
}

/// It has at most one task under way, and every task must come back to `finish`.
pub struct Rescheduler {
    first_wait: Duration,
    /// By pod UID.
    cases: BTreeMap<String, WaitingPod>,
    /// By owner UID.
    back_offs: BTreeMap<String, BackOff>,
    /// When the latest pods were handed back, oldest first.
    recent: VecDeque<Time>,
    under_way: Option<Task>,
    notices: Vec<Notice>,
}

impl Rescheduler {
    pub fn new(first_wait: Duration) -> Self {
        Self {
            first_wait,
            cases: BTreeMap::new(),
            back_offs: BTreeMap::new(),
            recent: VecDeque::new(),
            under_way: None,
            notices: Vec::new(),
        }
    }

    /// `waiting` is in the order in which the containers first asked.
    pub fn next_task<'a>(&mut self, now: Time, waiting: impl Iterator<Item = &'a Waiting>) -> Option<Task> {
        if self.under_way.is_some() {
            return None;
        }
        self.recent.retain(|time| now.saturating_sub(*time) < CAP_PERIOD);
        self.back_offs.retain(|_, back_off| now.saturating_sub(back_off.last) < BACK_OFF_ENDS_AFTER);
        let mut pods = self.follow(waiting);
        pods.retain(|pod| self.cases[&pod.uid].may_be_tried(now));
        self.under_way = self.next_deletion(now, &pods).or_else(|| {
            let unknown = pods.into_iter().find(|pod| matches!(self.cases[&pod.uid].plan, Plan::LookUp));
            unknown.map(Task::LookUp)
        });
        self.under_way.clone()
    }

    /// Keeps one case for each waiting pod. Returns the first waiting container of each, in order.
    fn follow<'a>(&mut self, waiting: impl Iterator<Item = &'a Waiting>) -> Vec<Subject> {
        let mut earlier = std::mem::take(&mut self.cases);
        let mut pods = Vec::new();
        for Waiting { container, since, last_asked, .. } in waiting {
            let pod = container.subject();
            let case = self.cases.entry(pod.uid.clone()).or_insert_with(|| {
                let case = earlier.remove(&pod.uid).unwrap_or(WaitingPod { since: *since, ..WaitingPod::default() });
                pods.push(pod);
                case
            });
            case.last_asked = case.last_asked.max(*last_asked);
        }
        pods
    }

    fn next_deletion(&mut self, now: Time, pods: &[Subject]) -> Option<Task> {
        for pod in pods {
            let Some(case) = self.cases.get_mut(&pod.uid) else { continue };
            let Plan::Delete { owner, rounds } = &case.plan else { continue };
            if case.last_asked < case.since + wait(self.first_wait, *rounds) {
                continue;
            }
            if self.recent.len() < CAP {
                // The pods behind this one wait for it, or they could take all of the cap for ever.
                let is_fresh = now.saturating_sub(case.last_asked) <= REFUSAL_IS_FRESH_FOR;
                let back_off = BackOff { rounds: rounds.saturating_add(1), last: now };
                return is_fresh.then(|| Task::Delete { pod: pod.clone(), owner: owner.clone(), back_off });
            }
            if !std::mem::replace(&mut case.was_told_of_cap, true) {
                let period = in_words(CAP_PERIOD);
                let message = format!("the pod waits for its turn: this node hands back {CAP} pods in {period}");
                self.notices.push(Notice::about(pod.clone(), Kind::NotRescheduled, message));
            }
        }
        None
    }

    /// Takes the outcome of the task that is under way.
    pub fn finish(&mut self, now: Time, outcome: Outcome) {
        let Some(task) = self.under_way.take() else { return };
        let (Task::LookUp(pod) | Task::Delete { pod, .. }) = &task;
        let Some(mut case) = self.cases.remove(&pod.uid) else { return };
        case.failure = None;
        match (outcome, &task) {
            (Outcome::Failed(why), _) => case.failure = Some((now, why)),
            (Outcome::Found(kind, recorded), _) => case.plan = self.plan(pod, case.since, kind, recorded),
            (Outcome::Deleted, Task::Delete { owner, back_off, .. }) => {
                case.plan = Plan::Nothing;
                self.recent.push_back(now);
                let known = self.back_offs.entry(owner.uid.clone()).or_default();
                *known = BackOff { rounds: known.rounds.max(back_off.rounds), last: now };
                let waited = in_words(now.saturating_sub(case.since));
                let message = format!("the pod was deleted after {waited} without CPUs, for {owner} to replace it");
                self.notices.push(Notice::about(pod.clone(), Kind::Rescheduled, message));
            }
            (Outcome::Gone | Outcome::Deleted, _) => case.plan = Plan::Nothing,
        }
        self.cases.insert(pod.uid.clone(), case);
    }

    fn plan(&mut self, pod: &Subject, since: Time, kind: PodKind, recorded: BackOff) -> Plan {
        let mut notify = |message| self.notices.push(Notice::about(pod.clone(), Kind::NotRescheduled, message));
        let owner = match kind.replacing_owner() {
            Ok(owner) => owner,
            Err(why) => {
                notify(format!("the pod stays on this node and waits for CPUs, because {why}"));
                return Plan::Nothing;
            }
        };
        let known_here = self.back_offs.get(&owner.uid).copied().unwrap_or_default();
        let rounds = known_here.rounds_at(since).max(recorded.rounds_at(since));
        if rounds > 0 {
            let wait = in_words(wait(self.first_wait, rounds));
            notify(format!("the pod waits {wait} before it is handed back, because earlier pods of {owner} were too"));
        }
        Plan::Delete { owner, rounds }
    }

    /// Why a pod that is still waiting could not be handed back.
    pub fn trouble(&self) -> Option<&str> {
        self.cases.values().find_map(|case| Some(case.failure.as_ref()?.1.as_str()))
    }

    pub fn take_notices(&mut self) -> Vec<Notice> {
        std::mem::take(&mut self.notices)
    }
}

impl WaitingPod {
    fn may_be_tried(&self, now: Time) -> bool {
        self.failure.as_ref().is_none_or(|(failed_at, _)| now >= *failed_at + RETRY_AFTER)
    }
}

impl BackOff {
    /// The rounds that count against a pod which first asked at `since`.
    fn rounds_at(self, since: Time) -> u32 {
        if since.saturating_sub(self.last) < BACK_OFF_ENDS_AFTER { self.rounds } else { 0 }
    }
}

impl PodKind {
    /// The error says why the pod has to stay.
    fn replacing_owner(self) -> Result<Owner, String> {
        match self {
            Self::Static => Err("a static pod belongs to its node".into()),
            Self::Bare => Err("it has no controller that would replace it".into()),
            Self::Started => Err("it has been running here".into()),
            Self::Owned(owner) if REPLACING_OWNERS.contains(&(owner.group(), &owner.kind)) => Ok(owner),
            Self::Owned(owner) if owner.kind == "DaemonSet" => Err(format!("{owner} would put it here again")),
            Self::Owned(owner) => Err(format!("corepin does not know that {owner} would replace it")),
        }
    }
}

impl Owner {
    fn group(&self) -> &str {
        self.api_version.split_once('/').map_or("", |(group, _)| group)
    }
}

impl std::fmt::Display for Owner {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} {}", self.kind, self.name)
    }
}

fn wait(first_wait: Duration, rounds: u32) -> Duration {
    first_wait * 2u32.pow(rounds.min(MAX_DOUBLINGS))
}

fn in_words(duration: Duration) -> String {
    match duration.as_secs() {
        seconds @ ..120 => format!("{seconds} s"),
        seconds => format!("{} minutes", seconds / 60),
    }
}
