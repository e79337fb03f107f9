//! Which home each shared container had.

use std::collections::BTreeMap;

use super::Checkpoint;
use crate::engine::ledger::Ledger;
use crate::engine::model::{CpuSet, Id};

pub(super) fn restore(ledger: &mut Ledger, cpusets: &BTreeMap<Id, CpuSet>, saved: &Checkpoint) {
    if !saved.homes.is_empty() && saved.locality != ledger.policy().shared.locality {
        return;
    }
    let shared = ledger.shared();
    ledger.restore_homes(|entry, homes| {
        let id = &entry.container.id;
        // Without the state file, a cpuset shows a home if it is all the shared CPUs of some parts of the machine.
        let is_a_home = |cpus: &&CpuSet| **cpus != shared && &homes.around(cpus) & &shared == **cpus;
        saved.homes.get(id).or(cpusets.get(id).filter(is_a_home)).cloned()
    });
}
