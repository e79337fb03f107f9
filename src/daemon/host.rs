//! Inputs from the host: CPU hotplug, kubelet's files and corepin's own configuration file.

use super::{Daemon, Exit};
use crate::engine::Input;
use crate::engine::model::policy::Partitions;
use crate::engine::model::{Kind, Notice};

impl Daemon {
    /// Tells the engine if the online CPUs or kubelet's settings have changed.
    pub(super) fn follow_host(&mut self) {
        self.follow_kubelet();
        self.follow_hotplug();
    }

    pub(super) fn follow_kubelet(&mut self) {
        if let Some(settings) = self.kubelet.poll() {
            let _ = self.handle(Input::Kubelet(settings));
        }
    }

    pub(super) fn follow_hotplug(&mut self) {
        let known = self.engine.online_cpus();
        if self.sysfs.online().is_some_and(|online| online != *known)
            && let Ok(topology) = self.sysfs.topology()
        {
            let _ = self.handle(Input::Hotplug(topology));
        }
    }

    pub(super) fn lacks_capability_for_partitions(&self) -> bool {
        self.engine.policy().partitions != Partitions::None && self.privileges.can_regain_admin()
    }

    /// Reads the configuration file, and puts it in force if it is new.
    pub(super) fn reload(&mut self) {
        if self.engine.awaits_recovery() {
            return;
        }
        let online = self.engine.online_cpus().clone();
        let mut settings = std::mem::take(&mut self.settings);
        let is_new = settings
            .reload(&online, |policy| self.handle(Input::Reload(policy)).map(drop).map_err(|why| why.to_string()));
        self.settings = settings;
        let now = self.clock.now();
        if is_new {
            self.reporters.notify(now, &Notice::node(Kind::ConfigApplied, "the configuration file is in force"));
            self.publish_at = Some(now);
            if self.lacks_capability_for_partitions() {
                tracing::info!("partitions need CAP_SYS_ADMIN, which was dropped; executing corepin again");
                self.exit = Some(Exit::Again);
            }
        }
        self.review_troubles();
    }
}
