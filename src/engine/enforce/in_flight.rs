//! What the runtime is doing to a container, or may have done, that it has not confirmed.

use crate::engine::model::Change;

/// What became of the last update. The runtime reports success even for an update that it has lost.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum LastUpdate {
    /// There was none, or the cgroup has been read since.
    #[default]
    Settled,
    /// It went to a running container, which normally works.
    Sent,
    /// It went to a container that was being created, started or resized, which is when runtimes lose updates.
    MayBeLost,
    /// It might have been lost, and the cgroup was found without it.
    Lost,
}

#[derive(Debug, Default)]
pub(super) struct InFlight {
    pub last_update: LastUpdate,
    /// The runtime is applying kubelet's new resources.
    pub is_resizing: bool,
    /// The update in the reply to the latest resize.
    pub resize_update: Option<Change>,
    /// corepin is not connected, so it would not hear of a resize. The next Synchronize replaces all that is known.
    pub may_miss_resize: bool,
}

impl InFlight {
    pub fn may_have_lost_update(&self) -> bool {
        matches!(self.last_update, LastUpdate::MayBeLost | LastUpdate::Lost)
    }

    /// `is_safe` if the runtime is not known to lose such an update.
    pub fn sent(&mut self, is_safe: bool) {
        if !self.may_have_lost_update() {
            self.last_update = if is_safe { LastUpdate::Sent } else { LastUpdate::MayBeLost };
        }
    }

    /// Whether a cgroup that lacks the last update may still get it.
    pub fn may_still_arrive(&self, runtime_is_busy: bool) -> bool {
        self.last_update == LastUpdate::Sent && runtime_is_busy
    }

    /// The cgroup has been read. `is_wrong` if it unexpectedly lacks its target.
    pub fn cgroup_was_read(&mut self, is_wrong: bool, runtime_is_busy: bool) {
        match self.last_update {
            LastUpdate::MayBeLost if is_wrong => self.last_update = LastUpdate::Lost,
            LastUpdate::Sent if !runtime_is_busy && !self.is_resizing => self.last_update = LastUpdate::Settled,
            _ => {}
        }
    }
}
