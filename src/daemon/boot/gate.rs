//! This binary as the boot plugin. It refuses the containers that are to be pinned, which kubelet then creates again,
//! and it exits as soon as corepin is there to pin them.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::Result;
use tokio::sync::{mpsc, oneshot};

use crate::edge::host::boot_plugin::{self, PluginDir};
use crate::edge::nri::{self, Call, Endpoint, Identity, Message};
use crate::edge::{admin, config, store};
use crate::engine::{BootGate, Event, Reply};
use crate::util::query::Question;

const POLL_INTERVAL: Duration = Duration::from_millis(100);
const HELD_BACK: &str = "corepin: this container is to be pinned, and waits until corepin has started on this node";

pub fn is_boot_plugin() -> bool {
    nri::launched_by_runtime() && Identity::from_environment().name == boot_plugin::NAME
}

/// If it fails, the runtime goes on without it.
pub fn run_boot_plugin() -> Result<()> {
    let endpoint = Endpoint::new(PathBuf::new())?;
    let (dir, note) = PluginDir::of_this_process()?;
    let last_config = store::peek(&note.state_dir).last_good_config;
    let policy = last_config.and_then(|text| config::parse(&text, None).ok()?).unwrap_or_default();
    let mut gate = BootGate::new(policy, Duration::try_from_secs_f64(note.wait_seconds)?);
    let mut corepin_is_ready = watch_for_corepin(note.state_dir.clone())?;

    let started = Instant::now();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(async {
        let ((sender, mut messages), (_unsolicited, to_send)) = (mpsc::channel(4), mpsc::channel(1));
        let identity = Identity { only_creations: true, ..Identity::from_environment() };
        tokio::spawn(nri::serve(endpoint, identity, sender, to_send));
        loop {
            let gives_up_at = gate.gives_up_at();
            let gives_up = tokio::time::sleep_until((started + gives_up_at.unwrap_or_default()).into());
            let message = tokio::select! {
                _ = &mut corepin_is_ready => return Ok(()),
                // corepin may have been uninstalled while this node was down. If it comes after all, it puts this back.
                () = gives_up, if gives_up_at.is_some() => return dir.remove(&note.state_dir),
                message = messages.recv() => message,
            };
            match message {
                Some(Message::Configure { answer, .. }) => drop(answer.send(Ok(()))),
                Some(Message::Call(call)) => {
                    let Call { event, answer, .. } = *call;
                    let is_held_back = match event {
                        Event::Create(container) => gate.holds_back(started.elapsed(), container),
                        _ => false,
                    };
                    let _ = answer.send(if is_held_back { Err(HELD_BACK.into()) } else { Ok(Reply::default()) });
                }
                Some(Message::CallReturned { .. }) => {}
                Some(Message::Down(_)) | None => return Ok(()),
            }
        }
    })
}

/// In a thread of its own, since a corepin that hangs must not delay a reply.
fn watch_for_corepin(state_dir: PathBuf) -> std::io::Result<oneshot::Receiver<()>> {
    let (is_ready, receiver) = oneshot::channel();
    std::thread::Builder::new().name("watch".into()).spawn(move || {
        while admin::ask(&state_dir, Question::Ready).is_err() {
            std::thread::sleep(POLL_INTERVAL);
        }
        // The runtime calls a plugin only when it has applied that plugin's reply to Synchronize.
        std::thread::sleep(POLL_INTERVAL);
        let _ = is_ready.send(());
    })?;
    Ok(receiver)
}
