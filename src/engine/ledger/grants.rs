//! Entering grants in the ledger, and taking CPUs out of them.

use super::allocator::Outcome;
use super::{Assignment, Cause, Decision, Entry, Grant, Holder, Ledger, LedgerEvent, Wait};
use crate::engine::model::{ContainerId, CpuSet, Phase};

impl Ledger {
    /// Enters what the allocator has found. A container that has to wait keeps its parked CPUs meanwhile.
    pub(super) fn assign(&mut self, id: &ContainerId, outcome: Outcome) {
        let Some(entry) = self.containers.get(id) else { return };
        match outcome {
            Outcome::Pinned(decision) => {
                if entry.is_restart && entry.requester.is_pod_level() {
                    // These may have been parked for the sibling that was last on the pod-level grant.
                    self.parking.remove_in_pod(&entry.container.pod.uid, |park| park.cpus == decision.grant.cpus);
                }
                self.pin(id, decision);
            }
            Outcome::Short(shortage) => {
                self.containers.update(id, |entry| entry.assignment = Assignment::Waiting(Wait::Shortage(shortage)));
            }
            Outcome::Shared(why) => {
                self.parking.remove(&entry.container);
                self.containers.update(id, |entry| entry.assignment = Assignment::Shared(why));
            }
        }
    }

    /// Pins a container, and gives its holder the CPUs that were chosen.
    pub(super) fn pin(&mut self, id: &ContainerId, Decision { mut grant, memory_nodes, plan }: Decision) {
        let Some(entry) = self.containers.get(id) else { return };
        let (holder, uid, name) = (entry.holder(), entry.container.pod.uid.clone(), entry.container.name.clone());
        if let Some(plan) = plan {
            self.pods.set_plan(&uid, plan);
        }
        let before = self.containers.grant_of(&holder).cloned();
        grant.seniority = before.as_ref().map(|before| before.seniority.clone()).unwrap_or(grant.seniority);
        grant.seniority = grant.seniority.updated_for(&grant.cpus);
        let has_moved = before.is_some_and(|before| before.cpus != grant.cpus);

        let is_on_it = |member: &&Entry| member.is_pinned() || member.container.id == *id;
        let members: Vec<&Entry> = self.containers.of_holder(&holder).into_iter().filter(is_on_it).collect();
        for member in &members {
            if member.phase >= Phase::Starting && !grant.cpus.is_subset(&self.containers.held(member)) {
                self.events.push(LedgerEvent::GrewWhileRunning(member.container.id.clone()));
            }
            self.parking.remove(&member.container);
        }
        let members: Vec<ContainerId> = members.iter().map(|member| member.container.id.clone()).collect();
        let cpus = grant.cpus.clone();
        self.containers.pin(id, grant);
        for member in &members {
            self.containers.update(member, |entry| {
                entry.quota_was_removed |= entry.rules.removes_quota;
                // Binding the memory of a workload that runs would move its pages while the runtime waits, and could
                // kill it. Pages do not follow the CPUs either, so a binding only ever widens.
                let may_bind = entry.phase < Phase::Starting && entry.container.resources.mems.is_empty();
                match &mut entry.bound_mems {
                    Some(mems) => *mems |= &memory_nodes,
                    None if may_bind && entry.rules.binds_memory => entry.bound_mems = memory_nodes.clone().non_empty(),
                    None => {}
                }
            });
            if has_moved && member != id {
                self.announce(member, Cause::FollowedSibling(name.clone()));
            }
        }
        if let Holder::Container(_) = holder {
            self.take_cpus(&Holder::Pod(uid), &cpus, |lost| Cause::LostToSibling(lost, name.clone()));
        }
    }

    /// Takes `cpus` out of whichever grants hold them.
    pub(super) fn revoke(&mut self, cpus: &CpuSet) {
        let holding = self.containers.iter().filter(|entry| self.containers.held(entry).intersects(cpus));
        for holder in holding.map(Entry::holder).collect::<Vec<_>>() {
            self.take_cpus(&holder, cpus, Cause::Lost);
        }
    }

    /// Takes `cpus` from one holder, and from what a failed resize would bring back.
    fn take_cpus(&mut self, holder: &Holder, cpus: &CpuSet, cause: impl Fn(CpuSet) -> Cause) {
        let without_them = |grant: &Grant| Some(Grant { cpus: (&grant.cpus - cpus).non_empty()?, ..grant.clone() });
        let grant = self.containers.grant_of(holder);
        let lost = grant.map(|grant| &grant.cpus & cpus).unwrap_or_default();
        let smaller = grant.and_then(without_them);
        let holding =
            self.containers.of_holder(holder).into_iter().filter(|one| self.containers.held(one).intersects(cpus));
        let members: Vec<_> = holding.map(|entry| (entry.container.id.clone(), entry.is_pinned())).collect();
        for (id, is_pinned) in members {
            self.containers.update(&id, |entry| {
                if let Some(resize) = &mut entry.resize
                    && let Some(old) = resize.old_grant.take()
                {
                    resize.old_grant = without_them(&old);
                    if resize.old_grant.is_none() {
                        resize.old_assignment = Assignment::Waiting(Wait::LostCpus(old.cpus));
                    }
                }
            });
            if !is_pinned || lost.is_empty() {
                continue;
            }
            match &smaller {
                Some(grant) => self.containers.pin(&id, grant.clone()),
                None => {
                    // It may have nothing left because it is due nothing, and then it does not wait either.
                    let not_due = self.containers.get(&id).and_then(|entry| self.allocator().grant_size(entry).err());
                    let assignment =
                        not_due.map_or(Assignment::Waiting(Wait::LostCpus(lost.clone())), Assignment::Shared);
                    self.containers.update(&id, |entry| entry.assignment = assignment);
                }
            }
            self.announce(&id, cause(lost.clone()));
        }
    }
}
