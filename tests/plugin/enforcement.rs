//! How neighbours are moved: by updates or by cgroup writes, and what happens when either fails.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use nix::sys::signal::Signal;

use crate::support::host::Host;
use crate::support::machine::W8;
use crate::support::nri::{Cpu, Created};
use crate::support::stand_in::{CONTAINERD, CRIO, Flavour, cpu_of};
use crate::support::{assert_contains, burstable, guaranteed, until};

fn with_neighbours(flavour: Flavour, config: &str, count: usize) -> (Host, Vec<String>) {
    let mut host = Host::on(flavour, W8, config);
    let names: Vec<String> = (0..count).map(|index| format!("web-{index}")).collect();
    for name in &names {
        host.start(name, burstable(100));
    }
    (host, names)
}

/// Sends only the CreateContainer request, and applies nothing of the reply.
fn ask_to_create(host: &mut Host, name: &str, millis: i64) -> Created {
    let request = host.runtime.prepare(name, &guaranteed(millis)).request();
    host.runtime.wire().call("CreateContainer", &request).unwrap()
}

fn make_unwritable(host: &Host, name: &str) {
    let file = host.runtime.instances[name].cgroup.join("cpuset.cpus");
    fs::set_permissions(file, Permissions::from_mode(0o444)).unwrap();
}

#[test]
fn neighbours_have_left_or_are_in_the_reply_when_a_pinned_create_is_answered() {
    for (flavour, config, neighbours, in_reply) in [
        (CONTAINERD, "", 4, 4),
        (CONTAINERD, "", 5, 0),
        (CRIO, "", 1, 0),
        (CONTAINERD, "enforcement: updates", 5, 5),
        (CONTAINERD, "enforcement: direct", 1, 0),
    ] {
        let (mut host, names) = with_neighbours(flavour, config, neighbours);
        let method = if in_reply > 0 { "updates" } else { "direct" };
        assert_eq!(host.corepin.status()["enforcement"], method);
        // The cgroups have been written before, so this is not only true of a first write.
        host.start("earlier", guaranteed(1000));

        let reply = ask_to_create(&mut host, "db", 2000);
        // Whatever corepin has not done by now, it cannot do behind the test's back.
        host.corepin.signal(Signal::SIGSTOP);
        assert_eq!(reply.updates.len(), in_reply, "{} {config} beside {neighbours}", flavour.name);
        host.runtime.apply(&reply.updates, None);
        for name in &names {
            assert_eq!(host.cpus(name), "0,4-7");
        }
    }
}

#[test]
fn after_direct_writes_the_records_catch_up_a_few_at_a_time() {
    for config in ["enforcement: direct", ""] {
        let (mut host, names) = with_neighbours(CONTAINERD, config, 9);
        host.start("db", guaranteed(2000));
        assert_eq!(host.runtime.last_updates, 0);
        let carried = ["f", "g", "h", "i", "j", "k"].map(|name| {
            host.start(name, burstable(100));
            host.runtime.last_updates
        });
        // With `auto`, the last few are a change that is small enough for one reply.
        assert_eq!(carried, if config.is_empty() { [2, 2, 2, 3, 0, 0] } else { [2, 2, 2, 2, 1, 0] });
        for name in &names {
            assert_eq!([host.cpus(name), host.runtime.instances[name].cpu.cpus.clone()], ["0-1,4-7"; 2]);
        }
    }
}

#[test]
fn a_write_that_fails_becomes_an_update_in_the_same_reply() {
    let (mut host, _) = with_neighbours(CONTAINERD, "enforcement: direct", 2);
    host.start("earlier", guaranteed(1000));
    make_unwritable(&host, "web-1");
    let reply = ask_to_create(&mut host, "db", 2000);
    let updated: Vec<_> = reply.updates.iter().map(|update| &update.id).collect();
    assert_eq!(updated, [&host.runtime.instances["web-1"].container.id]);
    assert_eq!(host.cpus("web-0"), "0,4-7");
}

#[test]
fn a_repair_that_fails_is_a_trouble_and_is_reported_as_done_only_when_it_is() {
    let mut host = Host::before_corepin(CONTAINERD, W8, "");
    host.corepin.set("AUDIT_INTERVAL", "3600");
    host.start_corepin();
    host.start("web", burstable(500));
    host.start("db", guaranteed(2000));
    host.stop_corepin();
    host.tamper("web", "cpuset.cpus", "0-7");
    make_unwritable(&host, "web");
    host.corepin.set("AUDIT_INTERVAL", "0.1");
    host.corepin.start();
    host.runtime.register();
    // The runtime fails to apply its update too, and says nothing.
    let listing = host.runtime.listing();
    host.runtime.wire().call::<()>("Synchronize", &listing).unwrap();

    until(true, || host.corepin.trouble("CgroupsUnavailable").contains("cpuset.cpus: Permission denied"));
    assert_eq!([host.cpus("web"), host.corepin.told("Repaired")], ["0-7", ""]);
    host.tamper("web", "cpuset.cpus", "0-7");
    until("0-1,4-7", || host.cpus("web"));
    until("", || host.corepin.trouble("CgroupsUnavailable"));
    assert_contains(&host.corepin.told("Repaired"), "its cgroup had CPUs 0-7 instead of 0-1,4-7");
}

#[test]
fn direct_mode_falls_back_to_updates_where_it_cannot_write() {
    let mut host = Host::before_corepin(CONTAINERD, W8, "enforcement: direct");
    host.corepin.set("CGROUP_ROOT", "/nonexistent");
    host.start_corepin();
    host.start("web", burstable(500));
    host.start("db", guaranteed(2000));
    assert_eq!((host.cpus("web"), host.corepin.status()["enforcement"].clone()), ("0-1,4-7".into(), "updates".into()));
    assert_contains(&host.corepin.trouble("CgroupsUnavailable"), "no cgroups are mounted at /nonexistent");
}

#[test]
fn a_quota_that_kubelet_changed_while_corepin_was_down_is_not_overwritten() {
    for flavour in [CONTAINERD, CRIO] {
        let mut host = Host::on(flavour, W8, "enforcement: updates\ntrustedNamespaces: [default]");
        host.start("web", burstable(500));
        host.start("once-pinned", burstable(1000).annotated("pool.corepin.nri", "exclusive"));
        let names = ["web", "once-pinned"];
        for name in names {
            host.resize(name, 700).unwrap();
        }
        host.stop_corepin();
        for name in names {
            host.runtime.begin_resize(name, Cpu { quota: Some(300_000), ..cpu_of(&burstable(700)) }).unwrap();
        }
        host.start_corepin();

        // After a create that fails in silence, corepin sends everything again that it is not sure of.
        ask_to_create(&mut host, "db", 2000);
        host.start("db", guaranteed(2000));
        assert_eq!(names.map(|name| host.quota(name)), ["300000"; 2]);
        assert_eq!(names.map(|name| host.runtime.instances[name].cpu.quota), [Some(300_000); 2]);
    }
}

/// Starts a container after an earlier plugin has set its cpuset. The runtime fails the creation if corepin does too.
fn start_beside_another_plugin(host: &mut Host, name: &str, millis: i64) {
    let mut instance = host.runtime.prepare(name, &guaranteed(millis));
    instance.cpu.cpus = "0-7".into();
    host.runtime.create(name, instance).unwrap();
    assert_eq!(host.runtime.instances[name].cpu.cpus, "0-7");
    host.runtime.make_cgroup(name);
    host.runtime.start_hook(name);
}

#[test]
fn another_plugin_that_sets_cpusets_is_reported_and_containers_start_at_once_on_their_cpus() {
    for flavour in [CONTAINERD, CRIO] {
        let mut host = Host::on(flavour, W8, "");
        start_beside_another_plugin(&mut host, "web", 500);
        host.runtime.run("web");
        assert_contains(&host.corepin.trouble("ManagerConflict"), "remove other CPU plugins");
        start_beside_another_plugin(&mut host, "db", 2000);
        assert_eq!([host.cpus("db"), host.quota("db"), host.cpus("web")], ["2-3", "max", "0-1,4-7"]);
        assert_eq!(host.runtime.instances["db"].container.env[0], "COREPIN_CPUS=2-3");
    }
}

#[test]
fn creations_that_fail_for_reasons_of_their_own_are_no_conflict() {
    for flavour in [CONTAINERD, CRIO] {
        let mut host = Host::on(flavour, W8, "");
        for _ in 0..2 {
            ask_to_create(&mut host, "db", 2000);
        }
        assert_eq!(host.start("db", guaranteed(2000)), "2-3");
        assert_eq!(host.runtime.instances["db"].container.env[0], "COREPIN_CPUS=2-3");
        assert_eq!(host.corepin.told("ManagerConflict") + &host.corepin.trouble("ManagerConflict"), "");
    }
}

#[test]
fn a_cpuset_that_arrives_with_a_container_is_a_trouble_until_one_arrives_without() {
    let mut host = Host::new(W8, "");
    let mut instance = host.runtime.prepare("web", &burstable(500));
    instance.cpu.cpus = "0-3".into();
    host.launch("web", instance).unwrap();
    assert_contains(&host.corepin.trouble("ManagerConflict"), "a cpuset that another manager has set");
    host.start("next", burstable(500));
    assert_eq!(host.corepin.trouble("ManagerConflict"), "");
}

/// containerd would merge that update into the resize, and lose the swap limit in doing so.
#[test]
fn the_reply_to_its_own_resize_never_names_a_container_that_may_swap() {
    for config in ["enforcement: direct", "enforcement: updates"] {
        let mut host = Host::new(W8, config);
        host.start("web", burstable(500).with_swap(32 << 20));
        host.start("db", guaranteed(2000));
        let before = host.updates("web");
        assert_eq!(host.resize("web", 700).unwrap(), "0-1,4-7");
        assert_eq!(host.updates("web"), before, "{config}");
    }
}
