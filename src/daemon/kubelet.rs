//! Gathers what kubelet's files, its `/configz` and the Node say. The engine weighs them.

use std::time::Duration;

use crate::edge::kube::Configz;
use crate::edge::kubelet::KubeletFiles;
use crate::engine::{KubeletConfig, KubeletSettings, Reading};
use crate::util::background::Background;

/// Within the 5 s that a runtime gives a pre-installed plugin to register.
const WAIT_AT_START: Duration = Duration::from_secs(3);

pub struct KubeletSources {
    files: Background<FileNews>,
    configz: Option<Configz>,
    settings: KubeletSettings,
    is_first_poll: bool,
}

struct FileNews {
    has_restarted: bool,
    runs_static: Option<bool>,
    /// `None` if they have not changed.
    settings: Option<Reading<KubeletConfig>>,
}

fn read_in_background(mut files: KubeletFiles) -> std::io::Result<Background<FileNews>> {
    let mut runs_static = None;
    Background::spawn("kubelet-files", move || {
        let has_restarted = files.saw_restart();
        if has_restarted || runs_static.is_none() {
            runs_static = files.runs_static();
        }
        FileNews { has_restarted, runs_static, settings: files.read_if_changed() }
    })
}

impl KubeletSources {
    pub fn new(files: KubeletFiles, configz: Option<Configz>, is_kubernetes_node: bool) -> std::io::Result<Self> {
        let settings = KubeletSettings {
            is_kubernetes_node,
            configz: if configz.is_some() { Reading::Pending } else { Reading::Absent },
            ..KubeletSettings::default()
        };
        Ok(Self { files: read_in_background(files)?, configz, settings, is_first_poll: true })
    }

    /// Call it before registering with the runtime, so that the first container is decided with kubelet's answer.
    pub async fn wait_for_first_answer(&self) {
        if let Some(configz) = &self.configz {
            let _ = tokio::time::timeout(WAIT_AT_START, configz.first_answer()).await;
        }
    }

    /// `None` if nothing has changed since the last call. It waits up to 200 ms for files, and never for the network.
    pub fn poll(&mut self) -> Option<KubeletSettings> {
        let before = self.settings.clone();
        let is_first = std::mem::take(&mut self.is_first_poll);
        let mut restarted = false;
        if let Some(news) = self.files.read() {
            restarted = news.has_restarted;
            self.settings.runs_static = news.runs_static;
            if let Some(files) = news.settings {
                self.settings.files = files;
            }
        }
        if let Some(configz) = &mut self.configz {
            if restarted {
                configz.kubelet_restarted();
                self.settings.configz = Reading::Pending;
            } else if let Some(answers) = configz.take_answers() {
                self.settings.configz = answers.configz;
                self.settings.node_millis = answers.node_millis;
            }
        }
        (is_first || self.settings != before).then(|| self.settings.clone())
    }
}
