//! Which containers have to wait for corepin after the runtime has started, and for how long.
//!
//! After a reboot kubelet starts all pods at once, corepin's among them. A container that is created before corepin
//! has registered would start on all CPUs, and never get its variables, its mounts or its memory binding.

use std::time::Duration;

use super::model::policy::Policy;
use super::model::{Container, Rules, Time};

pub struct BootGate {
    policy: Policy,
    longest_wait: Duration,
    /// Counted from the first pod that came from the API server, since corepin's cannot come earlier.
    gives_up_at: Option<Time>,
}

impl BootGate {
    pub fn new(policy: Policy, longest_wait: Duration) -> Self {
        Self { policy, longest_wait, gives_up_at: None }
    }

    pub fn gives_up_at(&self) -> Option<Time> {
        self.gives_up_at
    }

    /// Call it for each container that the runtime is about to create.
    pub fn holds_back(&mut self, now: Time, mut container: Container) -> bool {
        // The control plane, the network and storage are among these, and corepin's pod may need them to start.
        if container.pod.is_static {
            return false;
        }
        let gives_up_at = *self.gives_up_at.get_or_insert(now + self.longest_wait);
        if container.pod.namespace == "kube-system" || now >= gives_up_at {
            return false;
        }
        container.pod.isolation = self.policy.sandbox_handlers.isolation(&container.pod.handler);
        Rules::of(&container, &self.policy).requested_cpus(&container).is_ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::model::policy::Pool;
    use crate::engine::tests::model_node::guaranteed;

    #[test]
    fn only_an_ordinary_pod_that_is_to_be_pinned_waits_and_not_for_ever() {
        let mut gate = BootGate::new(Policy::default(), Duration::from_secs(60));
        let mut holds_back = |seconds, millis, change: fn(&mut Container)| {
            let mut container = guaranteed("db", millis);
            change(&mut container);
            gate.holds_back(Duration::from_secs(seconds), container)
        };
        assert!(!holds_back(0, 2000, |container| container.pod.is_static = true));
        // The API server has taken an hour.
        assert!(holds_back(3600, 2000, |_| {}));
        assert!(!holds_back(3600, 1500, |_| {}));
        assert!(!holds_back(3600, 2000, |container| container.pod.namespace = "kube-system".into()));
        assert!(!holds_back(3600, 2000, |container| container.annotations.pool = Some(Pool::Shared)));
        assert!(!holds_back(3600, 2000, |container| container.pod.handler = "runsc".into()));
        assert!(holds_back(3659, 2000, |_| {}));
        assert!(!holds_back(3660, 2000, |_| {}));
    }
}
