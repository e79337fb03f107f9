//! The host beyond cgroups and sysfs: its interrupts, and the capabilities of this process.

pub mod interrupts;
pub mod privileges;
