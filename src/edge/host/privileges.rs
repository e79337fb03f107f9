//! Giving up the capabilities that the configuration does not need.

use std::path::Path;

use caps::{CapSet, Capability, CapsHashSet};
use nix::errno::Errno;
use nix::fcntl::AT_FDCWD;
use nix::unistd::{AccessFlags, faccessat};

pub struct Privileges {
    kept: CapsHashSet,
    /// `CAP_SYS_ADMIN` was dropped, and executing corepin again would bring it back.
    admin_regainable: bool,
}

/// What corepin will do that takes a capability.
pub struct Needs {
    pub partitions: bool,
    /// It has yet to bind a port below 1024.
    pub low_port: bool,
    /// After executing itself again, it opens the host's root directory anew.
    pub boot_plugin: bool,
}

impl Privileges {
    /// Capabilities belong to a thread, so call this before there is a second one.
    /// `paths` are those that corepin will use, each with the access that it needs.
    pub fn reduce(needs: &Needs, paths: &[(&Path, AccessFlags)]) -> Self {
        let held = caps::read(None, CapSet::Permitted).unwrap_or_default();
        let mut kept = CapsHashSet::new();
        if needs.low_port {
            kept.insert(Capability::CAP_NET_BIND_SERVICE);
        }
        if needs.partitions {
            kept.insert(Capability::CAP_SYS_ADMIN);
        }
        // Root owns every file that corepin normally uses, and then needs no capability for them.
        let _ = caps::clear(None, CapSet::Effective);
        let denied = |(path, access): &(&Path, AccessFlags)| {
            faccessat(AT_FDCWD, *path, *access, nix::fcntl::AtFlags::AT_EACCESS) == Err(Errno::EACCES)
        };
        if paths.iter().any(denied) {
            kept.insert(Capability::CAP_DAC_OVERRIDE);
        }
        kept.retain(|capability| held.contains(capability));

        // CAP_SYS_ADMIN stays in the bounding set, so that partitions can be turned on by a reload.
        let _ = caps::set(None, CapSet::Effective, &held);
        let mut bounding = kept.clone();
        bounding.insert(Capability::CAP_SYS_ADMIN);
        bounding.extend(needs.boot_plugin.then_some(Capability::CAP_SYS_PTRACE));
        for capability in caps::all().difference(&bounding) {
            let _ = caps::drop(None, CapSet::Bounding, *capability);
        }
        let _ = caps::clear(None, CapSet::Ambient);
        let _ = caps::clear(None, CapSet::Inheritable);
        let _ = caps::set(None, CapSet::Effective, &kept);
        let _ = caps::set(None, CapSet::Permitted, &kept);
        let kept = caps::read(None, CapSet::Permitted).unwrap_or(held.clone());
        let admin = Capability::CAP_SYS_ADMIN;
        Self { admin_regainable: held.contains(&admin) && !kept.contains(&admin), kept }
    }

    pub fn can_regain_admin(&self) -> bool {
        self.admin_regainable
    }

    pub fn kept(&self) -> Vec<String> {
        let mut names: Vec<String> = self.kept.iter().map(ToString::to_string).collect();
        names.sort();
        names
    }
}
