//! What the host should keep away from exclusive CPUs.

use super::Engine;
use super::model::CpuSet;
use super::model::policy::Interrupts;

/// Where the host's interrupts should run.
#[derive(Clone, Debug, PartialEq)]
pub struct InterruptTarget {
    /// Empty gives every interrupt its own CPUs back.
    pub avoid: CpuSet,
    /// For an interrupt that has no other CPU.
    pub fallback: CpuSet,
}

impl Engine {
    /// `None` until the grants are known.
    pub fn interrupt_target(&self) -> Option<InterruptTarget> {
        let steers = self.ledger.policy().interrupts == Interrupts::Steer;
        let avoid = if steers { self.ledger.exclusive().clone() } else { CpuSet::new() };
        self.is_synchronized.then(|| InterruptTarget { avoid, fallback: self.ledger.shared() })
    }
}
