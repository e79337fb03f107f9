//! GPUs and NICs as their device plugins really hand them out.

use std::os::unix::fs::symlink;

use crate::support::host::Host;
use crate::support::machine::{D16, Machine, put};
use crate::support::nri::{Container, Device, Mount};
use crate::support::stand_in::CONTAINERD;
use crate::support::{assert_contains, cpus, guaranteed};

/// GPU n has the UUID `GPU-n` and is on `nodes[n]`. The minor numbers run against the PCI order.
fn add_gpus(host: &Host, nodes: &[usize]) {
    for (index, node) in nodes.iter().enumerate() {
        let address = format!("0000:{:02x}:00.0", 0x10 + index);
        let minor = nodes.len() - 1 - index;
        put(host.corepin.path(&format!("sys/bus/pci/devices/{address}/numa_node")), node.to_string());
        put(
            host.corepin.path(&format!("proc/driver/nvidia/gpus/{address}/information")),
            format!(
                "Model: \t\t NVIDIA H100\nGPU UUID: \t GPU-{index}\nDevice Minor: \t {minor}\nGPU Excluded:\t No\n"
            ),
        );
    }
}

/// A NIC on `node`, with the two device nodes that the shared RDMA plugin passes.
fn add_nic(host: &Host, number: i64, node: usize) -> [Device; 2] {
    let function = host.corepin.path(&format!("sys/devices/pci0/0000:a{number}:00.0"));
    put(function.join("numa_node"), node.to_string());
    put(function.join("class"), "0x020700\n");
    std::fs::create_dir_all(host.corepin.path("sys/dev/char")).unwrap();
    [("umad", number), ("uverbs", 192 + number)].map(|(name, minor)| {
        put(function.join(name).join("dev"), "");
        symlink(function.join(name), host.corepin.path(&format!("sys/dev/char/231:{minor}"))).unwrap();
        Device { path: format!("/dev/infiniband/{name}{number}"), kind: "c".into(), major: 231, minor }
    })
}

fn start(host: &mut Host, name: &str, count: i64, gpus: &str, change: impl FnOnce(&mut Container)) -> String {
    let mut instance = host.runtime.prepare(name, &guaranteed(count * 1000));
    // The image's value comes first, and the device plugin's overrides it.
    instance.container.env = vec!["NVIDIA_VISIBLE_DEVICES=all".into(), format!("NVIDIA_VISIBLE_DEVICES={gpus}")];
    change(&mut instance.container);
    host.launch(name, instance).unwrap()
}

/// The CPUs that a container gets on an empty node, and its notice.
fn alone(host: &mut Host, count: i64, gpus: &str, change: impl FnOnce(&mut Container)) -> (String, String) {
    let name = format!("pod-{}", host.corepin.told("Pinned").lines().count());
    let cpus = start(host, &name, count, gpus, change);
    host.delete(&name);
    (cpus, host.corepin.told("Pinned").lines().last().unwrap().to_owned())
}

#[test]
fn the_nvidia_variable_alone_leads_to_the_gpus_node() {
    let mut host = Host::new(D16, "");
    add_gpus(&host, &[0, 1, 1]);
    let plain = |cpus: &str, node| (cpus.to_owned(), format!("created on exclusive CPUs {cpus}, NUMA node {node}"));
    for gpus in ["GPU-2", "GPU-1, GPU-2", "nvidia.com/gpu=GPU-2"] {
        assert_eq!(alone(&mut host, 2, gpus, |_| {}), plain("4,12", 1), "{gpus}");
    }
    for gpus in ["all", "none", "void", "", "GPU-2,void", "nvidia.com/gpu=all"] {
        assert_eq!(alone(&mut host, 2, gpus, |_| {}), plain("1,9", 0), "{gpus}");
    }
    for gpus in ["MIG-5c89852c", "MIG-GPU-2/1/0", "2:1", "GPU-9", "3", "../../x"] {
        let (cpus, notice) = alone(&mut host, 2, gpus, |_| {});
        assert_eq!(cpus, "1,9", "{gpus}");
        assert_contains(&notice, "the NUMA node of a device is unknown");
    }
    let (cpus, notice) = alone(&mut host, 2, "2", |_| {});
    assert_eq!(cpus, "4,12", "an index is not a minor number");
    assert_contains(&notice, "its GPU indices were taken to be in PCI order");
}

#[test]
fn gpus_are_found_in_mounts() {
    const DIR: &str = "/var/run/nvidia-container-devices";
    let mut host = Host::new(D16, "");
    add_gpus(&host, &[0, 1]);
    for (name, source, wanted) in [
        ("GPU-1", "/dev/null", "4,12"),
        ("cdi/nvidia.com/gpu/GPU-1", "/dev/null", "4,12"),
        ("GPU-1", "/var/lib/volume", "1,9"),
        ("imex/1", "/dev/null", "1,9"),
    ] {
        let mount = Mount {
            destination: format!("{DIR}/{name}"),
            kind: "bind".into(),
            source: source.into(),
            ..Mount::default()
        };
        let (cpus, notice) = alone(&mut host, 2, DIR, |container| container.mounts = vec![mount]);
        assert!(cpus == wanted && !notice.contains("unknown"), "{name}: {notice}");
    }
}

#[test]
fn a_gpu_beside_shared_rdma_decides() {
    let mut host = Host::new(D16, "");
    add_gpus(&host, &[0, 1]);
    let nics = [add_nic(&host, 0, 0), add_nic(&host, 1, 1)].concat();
    let mut with = |gpus, devices: &[Device]| {
        alone(&mut host, 4, gpus, |container| container.linux.as_mut().unwrap().devices = devices.to_vec()).0
    };
    assert_eq!(with("GPU-1", &nics), "4-5,12-13");
    assert_eq!(with("GPU-1", &nics[..2]), "4-5,12-13", "its only NIC is on the other node");
    assert_eq!(with("GPU-0,GPU-1", &nics[2..]), "4-5,12-13", "only node 1 has both");
    assert_eq!(with("GPU-0,GPU-1", &nics), "1,4,9,12");
}

#[test]
fn a_gpu_that_is_named_twice_counts_once() {
    let mut host = Host::new(Machine { cores: 16, split: false, ..D16 }, "");
    add_gpus(&host, &[0, 1]);
    let node = Device { path: "/dev/nvidia0".into(), kind: "c".into(), major: 195, minor: 0 };
    let (cpus, _) =
        alone(&mut host, 12, "GPU-0,GPU-1", |container| container.linux.as_mut().unwrap().devices = vec![node]);
    assert_eq!(cpus, "2-7,32-37");
}

/// Reported against kubelet, which leaves the first node's GPUs without a CPU.
#[test]
fn eight_gpus_on_four_nodes_get_a_quarter_of_the_cpus_on_each_and_that_is_aligned() {
    let mut host = Host::before_corepin(CONTAINERD, Machine { nodes: 4, cores: 32, split: false, ..D16 }, "");
    host.corepin.serve_http();
    host.start_corepin();
    add_gpus(&host, &[0, 0, 1, 1, 2, 2, 3, 3]);
    let by_node = |list: String| [0, 1, 2, 3].map(|node| cpus(&list).iter().filter(|cpu| *cpu / 64 == node).count());
    let all = "GPU-0,GPU-1,GPU-2,GPU-3,GPU-4,GPU-5,GPU-6,GPU-7";
    assert_eq!(by_node(start(&mut host, "trainer", 176, all, |_| {})), [44; 4]);
    for boundary in ["numa_node", "uncore_cache"] {
        assert_eq!(
            host.corepin.metric(&format!("corepin_grants_total{{boundary=\"{boundary}\",aligned=\"true\"}}")),
            1.0
        );
    }
    assert_eq!(by_node(host.resize("trainer", 200_000).unwrap()), [50; 4]);
    assert_eq!(by_node(host.resize("trainer", 16_000).unwrap()), [4; 4]);
    assert_eq!(host.corepin.told("Degraded"), "");

    host.crash_and_lose_state();
    host.start_corepin();
    assert_eq!(by_node(host.cpus("trainer")), [4; 4]);
    assert!(host.corepin.status()["containers"][0]["degraded"].is_null());
    assert_contains(&host.corepin.run(&["explain", "trainer"]).stdout, "spread over the NUMA nodes of its devices");
}

#[test]
fn a_node_whose_gpu_gets_no_cpu_is_reported() {
    let mut host = Host::new(D16, "");
    add_gpus(&host, &[0, 1]);
    assert_eq!(host.start("db", guaranteed(8000)), "4-7,12-15");
    assert_eq!(start(&mut host, "trainer", 4, "GPU-0,GPU-1", |_| {}), "1-2,9-10");
    assert_eq!(host.corepin.told("Degraded"), "it has no CPUs on NUMA node 1, where some of its devices are");
}

#[test]
fn pods_without_devices_leave_the_gpus_socket_free_on_a_tie() {
    let mut host = Host::before_corepin(CONTAINERD, Machine { cores: 8, ..D16 }, "reserved: {cpus: '0,8'}");
    add_gpus(&host, &[0]);
    host.start_corepin();
    let on_gpus_node = |list: &str| cpus(list).is_subset(&cpus("0-7,16-23"));
    for name in ["a", "b", "c"] {
        assert!(!on_gpus_node(&host.start(name, guaranteed(4000))));
    }
    assert!(on_gpus_node(&start(&mut host, "trainer", 12, "GPU-0", |_| {})));
    start(&mut host, "late", 4, "GPU-0", |_| {});
    assert_contains(&host.corepin.told("Degraded"), "not on node 0 (GPU)");
}

#[test]
fn a_hard_rule_refuses_cpus_away_from_the_devices() {
    for rule in ["single-numa-node", "restricted"] {
        let mut host = Host::new(D16, &format!("placement: {{numa: {rule}}}"));
        let devices = add_nic(&host, 0, 1).to_vec();
        assert_eq!(host.start("fills", guaranteed(8000)), "4-7,12-15");
        let mut instance = host.runtime.prepare("dpdk", &guaranteed(2000));
        instance.container.linux.as_mut().unwrap().devices = devices;
        assert_contains(&host.launch("dpdk", instance).unwrap_err(), "its devices");
    }
}

#[test]
fn a_driver_that_hangs_holds_up_no_reply() {
    let mut host = Host::new(D16, "");
    let information = host.corepin.path("proc/driver/nvidia/gpus/0000:10:00.0/information");
    std::fs::create_dir_all(information.parent().unwrap()).unwrap();
    nix::unistd::mkfifo(&information, nix::sys::stat::Mode::S_IRWXU).unwrap();
    assert_eq!(start(&mut host, "trainer", 2, "GPU-0", |_| {}), "1,9");
    assert_contains(&host.corepin.told("Pinned"), "the NUMA node of a device is unknown");
}
