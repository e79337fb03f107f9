//! The real binary against a stand-in runtime on the real wire.

mod api_server;
mod boot;
mod clients;
mod commands;
mod cpu_files;
mod departure;
mod devices;
mod enforcement;
mod faults;
mod fences;
mod fleet;
mod from_kubelet;
mod kernel;
mod kubelet;
mod kubevirt;
mod metrics_port;
mod migrate;
mod mock_http;
mod options;
mod pod_level;
mod podresources;
mod protocol;
mod quiet;
mod recovery;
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
mod views;
