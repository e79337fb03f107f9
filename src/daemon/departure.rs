//! The answers to `corepin pre-stop`, which runs when corepin's pod is about to be stopped.

use tokio::sync::oneshot;

use super::{Daemon, Exit};
use crate::edge::kube::{Fate, Kube};
use crate::engine::Input;
use crate::engine::model::policy::{Fences, Policy};

impl Daemon {
    /// Returns at once. corepin goes on serving while the API server is asked.
    pub(super) fn answer_fate(&mut self, answer: oneshot::Sender<Result<String, String>>) {
        // What is saved now does not keep a successor waiting.
        self.reporters.save_history();
        let found = self.reporters.kube.as_ref().map(Kube::ask_fate);
        tokio::spawn(async move {
            let fate = match found {
                Some(found) => found.await.unwrap_or(Fate::Replaced),
                None => Fate::Replaced,
            };
            tracing::info!(%fate, "this pod is about to be stopped");
            let _ = answer.send(Ok(fate.to_string()));
        });
    }

    /// Grants stay. Fences that nobody keeps current would soon confine the wrong CPUs.
    pub(super) fn prepare_for_older_release(&mut self) {
        let _ = self.handle(Input::Reload(Policy { fences: Fences::None, ..self.engine.policy().clone() }));
        self.boot.withdraw();
        self.publish();
    }

    /// The cgroups are put back at once, in case the pod is killed before the runtime's records have followed.
    pub(super) fn begin_uninstall(&mut self) {
        let _ = self.handle(Input::UnpinAll);
        self.boot.withdraw();
        self.publish();
        self.exit = Some(Exit::Uninstall);
    }
}
