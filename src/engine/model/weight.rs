//! A cgroup's CPU weight, which tells a container's real size where the runtime's report is stale.

use super::workload::MAX_SHARES;

#[derive(Clone, Copy, Debug)]
pub enum Weight {
    V1(u64),
    V2(u64),
}

impl Weight {
    /// OCI runtimes turn shares into a v2 weight by one of two formulas, a linear and a newer quadratic one.
    fn of_shares(shares: u64) -> [u64; 2] {
        let shares = shares.clamp(2, MAX_SHARES);
        let log = (shares as f64).log2();
        let quadratic = 10f64.powf((log * log + 125.0 * log) / 612.0 - 7.0 / 34.0);
        [1 + (shares - 2) * 9999 / 262_142, (quadratic - 1e-9).ceil() as u64]
    }

    /// Whether it is what the kernel gives a cgroup that nobody has set a weight for.
    pub fn is_default(self) -> bool {
        matches!(self, Self::V1(1024) | Self::V2(100))
    }

    pub fn fits(self, shares: u64) -> bool {
        match self {
            Self::V1(actual) => actual == shares,
            Self::V2(weight) => Self::of_shares(shares).contains(&weight),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_weight_matches_its_shares_under_either_formula() {
        assert_eq!(Weight::of_shares(2), [1, 1]);
        assert_eq!(Weight::of_shares(1024), [39, 100]);
        assert_eq!(Weight::of_shares(MAX_SHARES), [10_000, 10_000]);
        assert!(!Weight::V2(100).fits(2048));
    }
}
