//! The ways in which container runtimes differ. The engine asks about a behaviour, never about a runtime's name.

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Quirks {
    /// On any update or resize the runtime writes its whole record of the container to the cgroup, so an outdated
    /// record undoes a direct write.
    pub rewrites_whole_record: bool,
    /// The runtime forgets updates and resizes when it restarts, so its report can be older than the cgroup.
    pub reports_go_stale: bool,
    /// The cgroup of an exited container can stay, empty, until the container is removed.
    pub keeps_empty_cgroups: bool,
    /// An update to a container that is terminating blocks the whole node until that container has exited.
    pub updates_can_stall: bool,
    /// An update that is sent outside a reply can deadlock the runtime. NRI 0.12.1 mended that.
    pub unsolicited_updates_deadlock: bool,
}

impl Quirks {
    /// Also assumed of a runtime that corepin does not know.
    pub const CONTAINERD: Self = Self {
        rewrites_whole_record: true,
        reports_go_stale: false,
        keeps_empty_cgroups: false,
        updates_can_stall: false,
        unsolicited_updates_deadlock: true,
    };

    pub const CRI_O: Self = Self {
        rewrites_whole_record: false,
        reports_go_stale: true,
        keeps_empty_cgroups: true,
        updates_can_stall: true,
        unsolicited_updates_deadlock: true,
    };
}
