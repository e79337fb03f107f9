//! The host beyond cgroups and topology: its interrupts, workqueues and idle states, the boot plugin, and this
//! process's capabilities.

pub mod boot_plugin;
pub mod interrupts;
pub mod irqbalance;
pub mod journal;
mod mask;
pub mod privileges;
pub mod wake_latency;
pub mod workqueues;
