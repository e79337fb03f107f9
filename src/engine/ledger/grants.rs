//! Entering grants in the ledger, and taking CPUs out of them.

use super::{Assignment, Decision, Entry, Grant, Ledger, WhyShared};
use crate::engine::model::{CpuSet, Id, Kind, Phase};

impl Ledger {
    /// Gives a container the CPUs that were chosen for it. A pod-level grant changes for all that share it.
    pub(super) fn pin(&mut self, id: &str, decision: Decision) {
        let Some(entry) = self.containers.get(id) else { return };
        let uid = entry.container.pod.uid.clone();
        let name = entry.container.name.clone();
        let is_pod_level = entry.is_pod_level();
        if let Some(plan) = &decision.plan {
            self.pods.set_plan(&uid, plan.clone());
        }

        let sharers = self.containers.pod_level(&uid).filter(|other| *other.container.id != *id);
        let sharers: Vec<Id> = sharers.filter(|other| !other.held().is_empty()).map(id_of).collect();
        self.set_grant(id, decision.grant.clone(), &decision.memory_nodes);
        for sharer in sharers {
            let had = self.containers.get(&sharer).map(|entry| entry.assignment.cpus()).unwrap_or_default();
            if !is_pod_level {
                self.take_cpus(&sharer, &decision.grant.cpus, Kind::Resized, &format!("to container {name}"));
            } else if !had.is_empty() {
                // The pod's memory is counted once.
                self.set_grant(
                    &sharer,
                    Grant { charges: Vec::new(), ..decision.grant.clone() },
                    &decision.memory_nodes,
                );
                if had != decision.grant.cpus {
                    self.announce(Kind::Resized, &sharer, &format!("followed container {name}, and is now"));
                }
            }
        }
    }

    fn set_grant(&mut self, id: &str, grant: Grant, memory_nodes: &CpuSet) {
        let Some(entry) = self.containers.get(id) else { return };
        let loses_quota = self.may_remove_quota(&entry.container);
        self.started_container_grew |= entry.phase >= Phase::Starting && !grant.cpus.is_subset(&entry.held());
        self.parking.remove(&entry.container);
        // Binding the memory of a workload that runs would move its pages while the runtime waits, and could kill it.
        let is_unbound = entry.bound_mems.is_none() && entry.container.resources.mems.is_empty();
        let binds_now = is_unbound && entry.phase < Phase::Starting && self.binds_memory(&entry.container);
        self.containers.update(id, |entry| {
            if binds_now {
                entry.bound_mems = memory_nodes.clone().non_empty();
            }
            entry.seniority = entry.seniority.granted(&entry.held(), &grant.cpus);
            entry.assignment = Assignment::Pinned(grant);
            entry.quota_was_removed |= loses_quota;
            // Pages do not follow the CPUs, so a binding only ever widens.
            if let Some(mems) = &mut entry.bound_mems {
                *mems |= memory_nodes;
            }
        });
    }

    pub(super) fn share(&mut self, id: &str, why: WhyShared) {
        self.containers.update(id, |entry| entry.assignment = Assignment::Shared(why));
    }

    /// Takes `cpus` out of whichever grants hold them.
    pub(super) fn revoke(&mut self, cpus: &CpuSet) {
        for id in self.containers.ids(|entry| entry.held().intersects(cpus)) {
            self.take_cpus(&id, cpus, Kind::Moved, "");
        }
    }

    /// Takes `cpus` from one container, and from what a failed resize would bring back. `to_whom` is for the notice.
    fn take_cpus(&mut self, id: &str, cpus: &CpuSet, kind: Kind, to_whom: &str) {
        let take_from = |assignment: &mut Assignment| {
            if let Assignment::Pinned(grant) = assignment {
                let lost = &grant.cpus & cpus;
                grant.cpus = &grant.cpus - cpus;
                if grant.cpus.is_empty() {
                    *assignment = Assignment::Shared(WhyShared::Waiting(format!("lost CPUs {lost}")));
                }
            }
        };
        let Some(entry) = self.containers.get(id) else { return };
        let lost = &entry.assignment.cpus() & cpus;
        // It may have nothing left because it is due nothing, and then it does not wait either.
        let not_due = self.allocator().grant_size(entry).err().filter(|_| lost == entry.assignment.cpus());
        self.containers.update(id, |entry| {
            take_from(&mut entry.assignment);
            if let Some(resize) = &mut entry.resize {
                take_from(&mut resize.old_assignment);
            }
        });
        if lost.is_empty() {
            return;
        }
        if let Some(why) = not_due {
            self.share(id, why);
        }
        let lost = format!("lost CPUs {lost} {to_whom}");
        self.announce(kind, id, &format!("{}, and is now", lost.trim_end()));
    }
}

fn id_of(entry: &Entry) -> Id {
    entry.container.id.clone()
}
