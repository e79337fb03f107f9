//! What a runtime's name and version say about it.

use std::fmt;

use crate::engine::model::Quirks;

/// Pod stop and removal, and every container event. Older runtimes hang up on any higher bit.
const LIFECYCLE_EVENTS: i32 = 0x7fe;
/// UpdatePodSandbox and PostUpdatePodSandbox.
const POD_RESIZE_EVENTS: i32 = 0x1800;
const VALIDATE_ADJUSTMENT: i32 = 0x2000;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Peer {
    pub name: String,
    pub version: String,
    /// Empty before NRI 0.12.
    pub nri_version: String,
}

/// Whether a version such as `v2.1.9+ds1` is at least `floor`. An unreadable one is not.
fn at_least(version: &str, floor: [u32; 3]) -> bool {
    let version = version.trim_start_matches('v');
    let end = version.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(version.len());
    let mut parts = version[..end].split('.').map(|part| part.parse().unwrap_or(0));
    let numbers: [u32; 3] = std::array::from_fn(|_| parts.next().unwrap_or(0));
    // A pre-release, or a Go pseudo-version, comes before the release that it is named for.
    let early = ["-0.", "-rc", "-beta", "-alpha"].iter().any(|mark| version[end..].starts_with(mark));
    numbers > floor || (numbers == floor && !early)
}

impl Peer {
    pub fn is_crio(&self) -> bool {
        self.name == "cri-o"
    }

    /// containerd 2.0.0 to 2.0.3 calls itself "v2".
    fn is_containerd(&self) -> bool {
        matches!(self.name.as_str(), "containerd" | "v2")
    }

    pub fn quirks(&self) -> Quirks {
        let quirks = if self.is_crio() { Quirks::CRI_O } else { Quirks::CONTAINERD };
        Quirks { unsolicited_updates_deadlock: !at_least(&self.nri_version, [0, 12, 1]), ..quirks }
    }

    /// Whether it has `required_plugins` and the validation hook.
    pub fn can_fail_closed(&self) -> bool {
        at_least(&self.nri_version, [0, 10, 0])
            || (self.is_containerd() && at_least(&self.version, [2, 2, 0]))
            || (self.is_crio() && at_least(&self.version, [1, 34, 0]))
    }

    fn announces_pod_resizes(&self) -> bool {
        at_least(&self.nri_version, [0, 10, 0])
            || (self.is_containerd() && at_least(&self.version, [2, 3, 0]))
            || (self.is_crio() && at_least(&self.version, [1, 34, 0]))
    }

    pub fn event_mask(&self) -> i32 {
        let mut mask = LIFECYCLE_EVENTS;
        if self.announces_pod_resizes() {
            mask |= POD_RESIZE_EVENTS;
        }
        // As a validator, a dead or late corepin fails the one creation that `required_plugins` would let through.
        if self.can_fail_closed() {
            mask |= VALIDATE_ADJUSTMENT;
        }
        mask
    }

    /// A fault of this version that corepin cannot work around.
    pub fn known_fault(&self) -> Option<&'static str> {
        let before = |floor| !at_least(&self.version, floor);
        if (self.is_containerd() && before([1, 7, 16])) || (self.is_crio() && before([1, 31, 0])) {
            Some("a plugin's registration can deadlock it")
        } else if self.is_containerd() && (before([1, 7, 26]) || (!before([2, 0, 0]) && before([2, 0, 3]))) {
            Some("a container that starts while a plugin registers can go unreported")
        } else if self.is_crio() && before([1, 32, 0]) {
            Some("it cannot synchronize more than 4 MiB of pods and containers")
        } else {
            None
        }
    }
}

impl fmt::Display for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", if self.is_containerd() { "containerd" } else { &self.name }, self.version)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn peer(name: &str, version: &str, nri_version: &str) -> Peer {
        Peer { name: name.into(), version: version.into(), nri_version: nri_version.into() }
    }

    #[test]
    fn unsolicited_updates_wait_for_the_deadlock_fix() {
        let is_safe = |nri_version| !peer("containerd", "v2.4.0", nri_version).quirks().unsolicited_updates_deadlock;
        assert!(["v0.12.1", "0.12.2", "v0.13.0", "v1.0.0"].into_iter().all(is_safe));
        assert!(!["", "v0.12.0", "v0.9.9", "unknown", "v0.12.1-0.20260101000000-abcdef"].into_iter().any(is_safe));
    }

    #[test]
    fn the_mask_holds_only_bits_that_the_runtime_knows() {
        for (name, version) in [
            ("containerd", "1.7.24~ds1"),
            ("v2", "v2.0.1"),
            ("containerd", "2.1.9+ds1"),
            ("cri-o", "1.33.4"),
            ("x", "9"),
        ] {
            assert_eq!(peer(name, version, "").event_mask(), 0x7fe, "{name} {version}");
        }
        for (name, version) in [("containerd", "v2.2.0"), ("containerd", "v2.2.0-k3s1")] {
            assert_eq!(peer(name, version, "").event_mask(), 0x27fe, "{name} {version}");
        }
        for (name, version) in [("containerd", "v2.3.4"), ("cri-o", "1.36.3")] {
            assert_eq!(peer(name, version, "").event_mask(), 0x3ffe, "{name} {version}");
        }
    }

    #[test]
    fn old_runtimes_are_known_by_their_faults() {
        let faulty = |name, version| peer(name, version, "").known_fault().is_some();
        assert!(faulty("containerd", "1.7.24") && faulty("v2", "2.0.2") && faulty("cri-o", "1.30.1"));
        assert!(!faulty("containerd", "1.7.26") && !faulty("containerd", "v2.1.9") && !faulty("cri-o", "1.32.0"));
    }
}
