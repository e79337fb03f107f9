//! A cgroup's CPU weight, which tells the real size of a pod or a container where the runtime's report is stale.

use std::ops::RangeInclusive;

use super::workload::MAX_SHARES;

#[derive(Clone, Copy, Debug)]
pub enum Weight {
    V1(u64),
    V2(u64),
}

/// How kubelet, and older versions of runc and crun, turn shares into a v2 weight.
fn linear(shares: u64) -> u64 {
    1 + (shares.clamp(2, MAX_SHARES) - 2) * 9999 / 262_142
}

/// How newer versions of runc and crun do.
fn quadratic(shares: u64) -> u64 {
    let log = (shares.clamp(2, MAX_SHARES) as f64).log2();
    (10f64.powf((log * log + 125.0 * log) / 612.0 - 7.0 / 34.0) - 1e-9).ceil() as u64
}

impl Weight {
    /// Whether it is what the kernel gives a cgroup that nobody has set a weight for.
    pub fn is_default(self) -> bool {
        matches!(self, Self::V1(1024) | Self::V2(100))
    }

    /// Whether a container with these shares can have this weight, under any OCI runtime.
    pub fn fits_container(self, shares: u64) -> bool {
        match self {
            Self::V1(actual) => actual == shares,
            Self::V2(weight) => weight == linear(shares) || weight == quadratic(shares),
        }
    }

    /// The shares for which kubelet gives a pod this weight.
    pub fn pod_shares(self) -> RangeInclusive<u64> {
        let least = |weight: u64| 2 + (weight.clamp(1, 10_001) - 1).saturating_mul(262_142).div_ceil(9999);
        match self {
            Self::V1(shares) => shares..=shares,
            Self::V2(weight) => least(weight)..=least(weight.saturating_add(1)) - 1,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_containers_weight_matches_its_shares_under_either_formula() {
        assert_eq!([2, 1024, MAX_SHARES].map(linear), [1, 39, 10_000]);
        assert_eq!([2, 1024, MAX_SHARES].map(quadratic), [1, 100, 10_000]);
        assert!(Weight::V2(39).fits_container(1024) && Weight::V2(100).fits_container(1024));
        assert!(!Weight::V2(100).fits_container(2048));
    }

    #[test]
    fn a_pods_weight_stands_for_just_the_shares_that_kubelet_gives_it_for() {
        for shares in 3..MAX_SHARES {
            for other in [shares - 1, shares, shares + 1] {
                assert_eq!(Weight::V2(linear(shares)).pod_shares().contains(&other), linear(other) == linear(shares));
            }
        }
    }
}
