//! The real binary against a stand-in runtime on the real wire.

mod commands;
mod faults;
mod options;
mod protocol;
mod reload;
mod rules;
mod scenarios;
mod simulate;
#[path = "../support/mod.rs"]
mod support;
