//! An amount of CPU as Kubernetes counts it: `500m` is half a CPU.

use std::fmt;
use std::iter::Sum;
use std::ops::{Add, Sub};

/// Sums and differences saturate, because the amounts come from outside.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Millicores(pub u64);

impl Millicores {
    pub const ZERO: Self = Self(0);

    pub fn of_cpus(count: usize) -> Self {
        Self((count as u64).saturating_mul(1000))
    }

    pub fn is_whole(self) -> bool {
        self.0.is_multiple_of(1000)
    }

    /// Rounded down.
    pub fn whole_cpus(self) -> usize {
        usize::try_from(self.0 / 1000).unwrap_or(usize::MAX)
    }

    pub fn cpus_rounded_up(self) -> usize {
        (self + Self(999)).whole_cpus()
    }
}

impl Add for Millicores {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self(self.0.saturating_add(other.0))
    }
}

impl Sub for Millicores {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self(self.0.saturating_sub(other.0))
    }
}

impl Sum for Millicores {
    fn sum<I: Iterator<Item = Self>>(amounts: I) -> Self {
        amounts.fold(Self::ZERO, Add::add)
    }
}

impl fmt::Display for Millicores {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}m", self.0)
    }
}
