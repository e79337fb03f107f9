//! The host beyond cgroups and topology: its interrupts, workqueues and idle states, and this process's capabilities.

pub mod interrupts;
pub mod irqbalance;
pub mod journal;
mod mask;
pub mod privileges;
pub mod wake_latency;
pub mod workqueues;
