//! Start-up, in the order that it has to happen, and the way out.

use std::ffi::OsString;
use std::net::SocketAddr;
use std::os::unix::process::CommandExt;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, ensure};
use nix::unistd::AccessFlags;
use tokio::sync::mpsc;

use super::instance::Instance;
use super::kubelet::KubeletSources;
use super::reporters::Reporters;
use super::settings::Settings;
use super::signals::{Signals, UNPIN_INTERRUPTED};
use super::{Boot, Clock, Daemon, Dra, Exit, Fleet, Goal, Mounts, OnStandby, Options, Quiet};
use crate::edge::cgroup::CgroupFs;
use crate::edge::host::privileges::{Needs, Privileges};
use crate::edge::http::{self, Listen};
use crate::edge::kube::{self, Configz, Kube};
use crate::edge::kubelet;
use crate::edge::log::Log;
use crate::edge::nri::{self, Endpoint, Identity};
use crate::edge::store::{self, Store, successors};
use crate::edge::sysfs::{DeviceFiles, Sysfs};
use crate::edge::{admin, config};
use crate::engine::model::policy::Partitions;
use crate::engine::model::{CpuSet, Time};
use crate::engine::{self, Engine};
use crate::paths::Paths;
use crate::util::query::Asker;

const DEFAULT_HTTP: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(std::net::Ipv4Addr::LOCALHOST), 9742);
/// At exit. It is short, because a successor may come and wait for the locks.
const WAIT_FOR_API_SERVER: Duration = Duration::from_secs(2);

/// Returns the number of containers at the end.
pub fn run(options: Options, goal: Goal) -> Result<usize> {
    let paths = &options.paths;
    let state_dir = &paths.state.state_dir;
    let endpoint = Endpoint::new(paths.nri.socket.clone())?;
    let signals = Signals::block()?;
    let sysfs = Sysfs::new(&paths.sys.sysfs);
    let topology = sysfs.topology()?;
    let mut instance = Instance::new(paths);
    let has_locks = instance.try_lock().is_ok();
    let (asker, queries) = mpsc::channel(16);
    let listen = options.http_listen.unwrap_or(Listen::At(DEFAULT_HTTP));
    // It binds now, while corepin still has the capability for a port below 1024. A successor cannot yet.
    let bind = || http::Server::new(listen, Asker(asker.clone()));
    let http = has_locks.then(bind);
    let plugin_dir = options.plugin_dir();
    let low_port = !has_locks && matches!(listen, Listen::At(address) if address.port() < 1024);
    let privileges = reduce_privileges(&options, &topology.online, low_port);

    // All that is slow is started before the wait for the locks, so that a successor can take over at once.
    let (log, log_writer) = Log::start(options.log_format, options.log_level)?;
    tracing::info!(version = env!("CARGO_PKG_VERSION"), cpus = %topology.online, capabilities = ?privileges.kept(), "starting");
    let kubelet_url = options.kubelet_url.clone().filter(|_| options.node_name.is_some());
    let (configz, poller) = kubelet_url.map(|url| Configz::new(url, kubelet::interpret)).unzip();
    let kube = kube_settings(&options).map(|settings| Kube::start(settings, poller)).transpose()?;
    // A runtime that launches corepin does not start until it has registered.
    let may_wait = goal == Goal::Serve && !nri::launched_by_runtime();
    if !instance.wait_for_locks(&options, &signals, may_wait, || could_take_over(paths, &sysfs))? {
        ensure!(goal == Goal::Serve, UNPIN_INTERRUPTED);
        return Ok(0);
    }

    successors::remove_dead(&paths.nri.socket);
    let topology = if sysfs.online().as_ref() == Some(&topology.online) { topology } else { sysfs.topology()? };
    let loaded = store::load(state_dir);
    let (settings, policy) = Settings::at_start(paths.config.clone(), &loaded.state, &topology.online)?;
    let http = http.unwrap_or_else(bind);
    let admin_listeners = instance.maintain(admin::listen(state_dir))?;
    let kubelet_files = paths.kubelet_files();
    let (unsolicited, to_send) = mpsc::channel(1);
    let (mounts, mount_setup) = Mounts::start(&options)?;
    let reschedule_after = kube.is_some().then_some(options.fleet.reschedule_after);
    let engine_options = engine::Options {
        audit_interval: options.audit_interval,
        reschedule_after,
        mounts: mount_setup,
        serves_claims: options.dra,
    };
    let (to_daemon, claims) = mpsc::channel(1);
    let dra = Dra::new(&options, kube.as_ref(), to_daemon)?;
    let mut daemon = Daemon {
        engine: Engine::new(topology, policy, loaded.state.checkpoint.clone(), engine_options),
        devices: DeviceFiles::new(&sysfs, &paths.proc.proc_root),
        cgroups: CgroupFs::new(&paths.cgroup_root)
            .with_systemd(&paths.systemd_socket)
            .with_fences(&paths.nri.socket, &paths.proc.proc_root),
        kubelet: KubeletSources::new(kubelet_files, configz, options.node_name.is_some())?,
        store: Store::start(&loaded)?,
        reporters: Reporters::new(log, kube, &options),
        clock: Clock { started_at: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default(), started: Instant::now() },
        poll_at: Time::ZERO,
        peer: None,
        down: None,
        fleet: Fleet::default(),
        quiet: Quiet::default(),
        mounts,
        boot: Boot::start(plugin_dir, &options),
        dra,
        publish_at: None,
        exit: None,
        http,
        sysfs,
        settings,
        privileges,
        unsolicited,
        goal,
        options,
    };
    if let Some(notice) = &loaded.notice {
        daemon.reporters.notify(daemon.clock.now(), notice);
    }
    drop(loaded);

    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let exit = runtime.block_on(async {
        let (to_daemon, messages) = mpsc::channel(16);
        daemon.http.listen();
        tokio::spawn(admin::serve(admin_listeners, Asker(asker)));
        daemon.kubelet.wait_for_first_answer().await;
        tokio::spawn(nri::serve(endpoint, Identity::from_environment(), to_daemon, to_send));
        daemon.serve(messages, queries, claims, signals.into_stream()?).await
    });
    // Disconnect first: the runtime must not wait for the disk.
    drop(runtime);
    daemon.finish();
    match exit {
        Ok(Exit::Again) => {}
        Ok(Exit::Uninstall) => daemon.withdraw_from_cluster(WAIT_FOR_API_SERVER),
        // It would be kept waiting, and has no need to say that corepin has stopped.
        _ if successors::anyone_waits(&daemon.options.paths.nri.socket) => {}
        _ => daemon.publish_stop_to_cluster(WAIT_FOR_API_SERVER),
    }
    log_writer.finish();
    match exit? {
        Exit::Done => {
            if goal == Goal::UnpinAll {
                daemon.check_host_given_back()?;
            }
            Ok(daemon.engine.container_count())
        }
        Exit::OnStandby(why) => Err(OnStandby(why).into()),
        Exit::Failed(why) => Err(why),
        Exit::Again => Err(execute_self(std::env::args_os().skip(1)))
            .context("cannot execute corepin again to regain CAP_SYS_ADMIN; start it anew"),
        Exit::Uninstall => {
            let flags = std::env::args_os().skip(2);
            Err(execute_self(["uninstall".into(), "--then-wait".into()].into_iter().chain(flags)))
                .context("cannot execute corepin again; run corepin uninstall on this node")
        }
    }
}

/// Returns only if it fails.
fn execute_self(arguments: impl Iterator<Item = OsString>) -> std::io::Error {
    // By its own path if that still exists, since the process is named after it.
    let program = std::env::current_exe().ok().filter(|path| path.exists()).unwrap_or("/proc/self/exe".into());
    std::process::Command::new(program).arg0(std::env::args_os().next().unwrap_or_default()).args(arguments).exec()
}

/// A successor has to take the configuration as it is. It would fall back on the last good one, and so hide a fault.
fn could_take_over(paths: &Paths, sysfs: &Sysfs) -> Result<()> {
    let socket = &paths.nri.socket;
    ensure!(socket.exists(), "there is no NRI socket at {}", socket.display());
    let Some(file) = &paths.config else { return Ok(()) };
    let state = store::peek(&paths.state.state_dir);
    let text = config::read(file).map_err(|problem| problem.in_file(file))?;
    // What is in force has fitted the machine, and a CPU that has gone offline since must not stop an upgrade.
    let online = sysfs.online().filter(|_| state.last_good_config.as_ref() != Some(&text));
    config::parse(&text, online.as_ref()).map_err(|problem| problem.in_file(file))?;
    Ok(())
}

fn reduce_privileges(options: &Options, online: &CpuSet, low_port: bool) -> Privileges {
    let paths = &options.paths;
    let (read, write) = (AccessFlags::R_OK, AccessFlags::W_OK | AccessFlags::X_OK);
    let cgroups_file = paths.cgroup_root.join("cgroup.controllers");
    let mut used = vec![
        (&*paths.state.state_dir, write),
        (&paths.nri.socket, AccessFlags::W_OK),
        (&paths.kubelet_dir, read),
        (&paths.sys.sysfs, read),
        (&cgroups_file, read),
    ];
    let named = [&paths.config, &paths.kubelet_config, &paths.kubelet_config_dir, &options.kubeconfig];
    used.extend(named.into_iter().flatten().chain(&paths.kubelet_flags).map(|path| (&**path, read)));

    let state = store::peek(&paths.state.state_dir);
    let settings = Settings::at_start(paths.config.clone(), &state, online);
    let wants_partitions = settings.is_ok_and(|(_, policy)| policy.partitions != Partitions::None);
    // A plugin that the runtime launched gets its configuration later, and cannot be executed again.
    let partitions = wants_partitions || state.checkpoint.partitioned || nri::launched_by_runtime();
    Privileges::reduce(&Needs { partitions, low_port, boot_plugin: options.boot.boot_plugin }, &used)
}

fn kube_settings(options: &Options) -> Option<kube::Settings> {
    Some(kube::Settings {
        node: options.node_name.clone()?,
        kubeconfig: options.kubeconfig.clone(),
        sends_events: !options.no_events,
        startup_taint: options.fleet.startup_taint.clone(),
        sets_condition: options.fleet.node_condition,
        daemonset: options.fleet.daemonset.clone(),
    })
}
