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

impl Privileges {
    /// Capabilities belong to a thread, so call this before there is a second one.
    /// `paths` are those that corepin will use, each with the access that it needs.
    pub fn reduce(partitions: bool, paths: &[(&Path, AccessFlags)]) -> Self {
        let held = caps::read(None, CapSet::Permitted).unwrap_or_default();
        let mut kept = CapsHashSet::new();
        if partitions {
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
        for capability in caps::all().difference(&kept).filter(|capability| **capability != Capability::CAP_SYS_ADMIN) {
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
