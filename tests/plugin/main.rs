//! The real binary against a stand-in runtime on the real wire.

mod api_server;
mod clients;
mod commands;
mod devices;
mod enforcement;
mod faults;
mod from_kubelet;
mod kernel;
mod kubelet;
mod metrics_port;
mod mock_http;
mod options;
mod pod_level;
mod protocol;
mod reload;
mod restarts;
mod rules;
mod sandboxes;
mod scenarios;
mod signals;
mod simulate;
mod state_dir;
#[path = "../support/mod.rs"]
mod support;
mod unpin;
