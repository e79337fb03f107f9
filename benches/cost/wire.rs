//! Requests over the real wire, from the stand-in runtime, for machines larger than any at hand.
//!
//! The cgroups are ordinary files, because cgroupfs accepts only CPUs that exist.

use std::io::Write;
use std::time::{Duration, Instant};

use prost::Message;

use crate::support::Ask;
use crate::support::host::Host;
use crate::support::machine::{D16, Machine};
use crate::support::stand_in::Instance;

pub const CPUS_512: Machine = Machine { nodes: 4, cores: 64, ..D16 };
pub const CPUS_8192: Machine = Machine { nodes: 32, cores: 128, ..D16 };

/// A container with about as large an environment as kubelet gives it, which corepin has to decode.
pub fn prepare(host: &mut Host, name: &str, ask: &Ask) -> Instance {
    let mut instance = host.runtime.prepare(name, ask);
    instance.container.env = (0..30).map(|index| format!("SERVICE_{index}_PORT_443_TCP=tcp://10.96.0.1:443")).collect();
    instance
}

/// Returns the reply, and the time from the request's first byte to the reply's last.
pub fn exchange(host: &mut Host, method: &str, request: &impl Message) -> (Vec<u8>, Duration) {
    let wire = host.runtime.wire();
    let bytes = wire.request(method, request.encode_to_vec());
    let began = Instant::now();
    wire.socket.write_all(&bytes).unwrap();
    let reply = wire.finish().unwrap();
    (reply, began.elapsed())
}
