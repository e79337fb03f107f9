//! The CFS quota on the pod's own cgroup, which would throttle a pinned container that has lost its own.

use super::{Entry, Ledger, Mode};
use crate::engine::model::{CgroupPath, Id, Qos, Quota, millis_of_shares};

impl Ledger {
    /// The pods whose quota corepin has lifted, or may have to; `only` narrows it to one.
    pub fn pods_with_quota_at_stake(&self, only: Option<&Id>) -> Vec<(Id, CgroupPath)> {
        let pods = match only {
            Some(uid) => self.pods.range(uid.clone()..=uid.clone()),
            None => self.pods.range::<Id, _>(..),
        };
        let at_stake = pods.filter(|(uid, record)| {
            let ours = record.lifted_quota.is_some() || self.members(uid).any(|member| self.minds_quota(member));
            ours && self.mode != Mode::Standby
        });
        at_stake.filter_map(|(uid, record)| Some((uid.clone(), record.pod.cgroup.clone()?))).collect()
    }

    /// Takes the quota found on a pod's cgroup, and returns the one to write if that is wrong.
    pub fn review_pod_quota(&mut self, uid: &str, found: Quota) -> Option<Quota> {
        let record = self.pods.get(uid)?;
        let limit = |entry: &Entry| entry.container.resources.limit().millis();
        let from_shares = (record.pod.qos == Some(Qos::Guaranteed) && record.pod.shares > 2)
            .then(|| Quota::of_millis(millis_of_shares(record.pod.shares), found.period));
        // A quota on the cgroup is kubelet's latest word.
        let own = found.micros.map(|_| found).or(record.lifted_quota).or(from_shares)?;
        let own_millis = own.millis()?;

        let (pinned, others): (Vec<&Entry>, Vec<&Entry>) =
            self.members(uid).partition(|entry| self.wants_quota_off(entry));
        let pinned_millis = pinned.iter().map(|entry| entry.container.resources.millis()).fold(0, u64::saturating_add);
        let others_millis = others.iter().try_fold(0, |sum: u64, entry| Some(sum.saturating_add(limit(entry)?)));
        let lift = match pinned.is_empty() {
            // Between two instances of a container there is nobody to throttle.
            true => others.is_empty() && found.micros.is_none() && self.mode == Mode::Active,
            false => others_millis.is_some_and(|millis| millis <= own_millis.saturating_sub(pinned_millis)),
        };
        // What is remembered may predate a resize, and too little would starve the pod.
        let known_limits =
            self.members(uid).filter(|entry| !entry.inherits()).filter_map(limit).fold(0, u64::saturating_add);
        let known_limits = self.members(uid).filter_map(limit).fold(known_limits, u64::max);
        let restored = if known_limits > own_millis { Quota::of_millis(known_limits, own.period) } else { own };

        let write = match (lift, found.micros) {
            (true, Some(_)) => Some(Quota { micros: None, period: found.period }),
            (false, None) => Some(restored),
            _ => None,
        };
        self.pods.get_mut(uid)?.lifted_quota = (lift || write.is_some()).then_some(own);
        write
    }
}
