//! Replies over the real wire, against the stand-in runtime: no real machine here has 512 CPUs.

use std::io::Write;
use std::time::Duration;

use prost::Message;

use crate::support::host::Host;
use crate::support::machine::{D16, Machine};
use crate::support::nri::{Synchronize, Synchronized};
use crate::support::stand_in::CONTAINERD;
use crate::support::{burstable, guaranteed};
use crate::{Samples, resident_mib};

fn host(containers: usize, config: &str) -> Host {
    let mut host = Host::before_corepin(CONTAINERD, Machine { nodes: 4, cores: 64, ..D16 }, config);
    for index in 0..containers {
        // About what kubelet gives a container.
        let name = format!("web-5d8f7c9b4-{index}");
        let mut instance =
            host.runtime.prepare(&name, &if index % 50 == 49 { guaranteed(2000) } else { burstable(100) });
        instance.container.env =
            (0..30).map(|variable| format!("SERVICE_{variable}_PORT_443_TCP=tcp://10.96.0.1:443")).collect();
        host.launch(&name, instance).unwrap();
    }
    synchronize(&mut host);
    host
}

/// Starts corepin, and returns how long all parts of its Synchronize took.
fn synchronize(host: &mut Host) -> Duration {
    host.corepin.start();
    host.runtime.register();
    let (listing, mut parts) = (host.runtime.listing(), Samples::default());
    // In parts, as a runtime sends what is past 4 MiB.
    for containers in listing.containers.chunks(1250) {
        exchange(
            host,
            &mut parts,
            "Synchronize",
            &Synchronize { containers: containers.into(), pods: Vec::new(), more: true },
        );
    }
    let last = Synchronize { containers: Vec::new(), ..listing };
    let reply = Synchronized::decode(&*exchange(host, &mut parts, "Synchronize", &last)).unwrap();
    host.runtime.apply(&reply.updates, None);
    Duration::from_secs_f64(parts.0.iter().sum::<f64>() / 1e3)
}

/// Times only the exchange, not the stand-in's own work before and after.
fn exchange(host: &mut Host, samples: &mut Samples, method: &str, request: &impl Message) -> Vec<u8> {
    let wire = host.runtime.wire();
    let bytes = wire.request(method, request.encode_to_vec());
    samples.time(|| {
        wire.socket.write_all(&bytes).unwrap();
        wire.finish().unwrap()
    })
}

#[derive(Default)]
struct Creates {
    empty: Samples,
    reply: Samples,
    /// From the same start until the event after it is answered, and with it whatever the reply left undone.
    and_next: Samples,
}

fn creates(host: &mut Host) -> Creates {
    let (mut times, mut untimed) = (Creates::default(), Samples::default());
    for round in 0..300 {
        let request = host.runtime.prepare(&format!("pinned-{round}"), &guaranteed(4000)).request();
        // The first waits for what the last stop left undone, which would flatter the ratio.
        exchange(host, &mut untimed, "StateChange", &());
        exchange(host, &mut times.empty, "StateChange", &());
        times.and_next.time(|| {
            exchange(host, &mut times.reply, "CreateContainer", &request);
            exchange(host, &mut untimed, "PostCreateContainer", &request);
        });
        exchange(host, &mut untimed, "StopContainer", &request);
    }
    times
}

pub fn run() {
    println!(
        "| 512 CPUs, 250 neighbours | Empty round trip | Pinned create | Ratio | With the event after it |\n|---|--:|--:|--:|--:|"
    );
    for mode in ["updates", "direct"] {
        let Creates { empty, reply, and_next } = creates(&mut host(250, &format!("enforcement: {mode}")));
        println!("| `{mode}` | {empty} | {reply} | {:.1} | {and_next} |", reply.median() / empty.median());
    }
    println!(
        "\n| Containers | Synchronize | Share of the 2 s deadline | Pinned create | Resident |\n|--:|--:|--:|--:|--:|"
    );
    for containers in [250, 1000, 2500] {
        let mut host = host(containers, "");
        // An event tells corepin that the updates are through, and then its first audit runs.
        host.start("one-more", burstable(100));
        std::thread::sleep(Duration::from_secs(3));
        let (resident, mut times) = (resident_mib(&host.corepin), Samples::default());
        for _ in 0..15 {
            host.stop_corepin();
            times.add(synchronize(&mut host));
        }
        println!(
            "| {containers} | {times} | {:.2}% | {} | {resident:.1} MiB |",
            times.median() / 20.0,
            creates(&mut host).reply
        );
    }
}
