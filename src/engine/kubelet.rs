//! What kubelet runs with, worked out from sources of which any may be missing, late or out of date.

use super::input::{KubeletConfig, KubeletReserved, KubeletSettings, Reading};
use super::ledger::Reservation;
use super::model::{Trouble, TroubleKind};
use super::report::{KubeletReport, KubeletSource as Source};

#[derive(Clone, Default)]
pub struct Kubelet {
    latest: KubeletSettings,
    /// Whether the CPU manager policy is `static`, and who says so.
    policy: Option<(bool, Source)>,
    // Each source's last good answer, which holds through an outage or a half-written file.
    state_file_static: Option<bool>,
    configz_static: Option<bool>,
    configz_reserved: Option<KubeletReserved>,
    node_millis: Option<u64>,
    files: Option<KubeletConfig>,
}

impl Kubelet {
    /// `was_static` is what an earlier corepin process knew.
    pub fn new(was_static: Option<bool>) -> Self {
        Self { policy: was_static.map(|is_static| (is_static, Source::LastKnown)), ..Self::default() }
    }

    pub fn update(&mut self, settings: &KubeletSettings) {
        if settings.runs_static.is_some() && settings.runs_static != self.state_file_static {
            // kubelet has started with another policy, so what it said before is out of date.
            self.state_file_static = settings.runs_static;
            self.configz_static = None;
        }
        match &settings.configz {
            Reading::Known(config) => {
                self.configz_static = Some(config.is_static);
                self.configz_reserved = Some(config.reserved.clone());
                self.node_millis = None;
            }
            Reading::Closed(_) => {
                self.configz_static = None;
                self.configz_reserved = None;
            }
            Reading::Absent | Reading::Pending | Reading::Failed(_) => {}
        }
        if let Reading::Known(millis) = settings.node_millis {
            self.node_millis = Some(millis);
        }
        if let Reading::Known(config) = &settings.files {
            self.files = Some(config.clone());
        }
        self.latest = settings.clone();
        self.policy = self.choose_policy();
    }

    fn choose_policy(&self) -> Option<(bool, Source)> {
        // Where the two disagree, `static` wins: standing by does no harm, and two managers do.
        match (self.configz_static, self.latest.runs_static) {
            (Some(false), Some(true)) => return Some((true, Source::StateFile)),
            (Some(is_static), _) => return Some((is_static, Source::Configz)),
            (None, Some(is_static)) => return Some((is_static, Source::StateFile)),
            (None, None) => {}
        }
        let configured_static = self.files.as_ref().map(|files| files.is_static);
        match (configured_static, self.is_static()) {
            (Some(true), _) => Some((true, Source::Files)),
            // Without a state file the paths may well be wrong, so the files count only if kubelet cannot be asked.
            (Some(false), None | Some(false)) if !self.is_asked() => Some((false, Source::Files)),
            // The state file is deleted for a change of policy. Until it is back, the old policy holds.
            (_, known) => known.map(|is_static| (is_static, Source::LastKnown)),
        }
    }

    fn is_asked(&self) -> bool {
        self.latest.configz != Reading::Absent
    }

    /// `None` if that is unknown, as where there is no kubelet.
    pub fn is_static(&self) -> Option<bool> {
        self.policy.map(|(is_static, _)| is_static)
    }

    /// Whether its `cpu_manager_state` can be read right now.
    pub fn has_state_file(&self) -> bool {
        self.latest.runs_static.is_some()
    }

    /// Whether the CPUs are kubelet's to manage, or may be.
    pub fn requires_standby(&self) -> bool {
        self.is_static().unwrap_or(self.is_asked())
    }

    fn reserved(&self) -> Option<(KubeletReserved, Source)> {
        if let Some(reserved) = &self.configz_reserved {
            return Some((reserved.clone(), Source::Configz));
        }
        let in_files = self.files.as_ref().map(|files| files.reserved.clone());
        let Some(millis) = self.node_millis else { return Some((in_files?, Source::Files)) };
        // The Node shows only how much. The files say which CPUs, unless they name another amount than is in force.
        let cpus = in_files.filter(|files| files.millis == millis).and_then(|files| files.cpus);
        let source = if cpus.is_some() { Source::NodeAndFiles } else { Source::Node };
        Some((KubeletReserved { millis, cpus }, source))
    }

    pub fn reservation(&self) -> Option<Reservation> {
        self.reserved().and_then(|(reserved, _)| reserved.reservation())
    }

    /// Why the sources that were needed gave no answer.
    fn problems(&self) -> Vec<String> {
        if matches!(self.latest.configz, Reading::Known(_)) {
            return Vec::new();
        }
        let problems = [self.latest.configz.problem(), self.latest.node_millis.problem(), self.latest.files.problem()];
        problems.into_iter().flatten().map(str::to_owned).collect()
    }

    /// A reservation in corepin's own configuration makes kubelet's irrelevant.
    pub fn trouble(&self, has_own_reservation: bool) -> Option<Trouble> {
        let has_kubelet = self.latest.is_kubernetes_node || self.policy.is_some() || !self.problems().is_empty();
        if !has_kubelet {
            return None;
        }
        let source = self.reserved().map(|(_, source)| source);
        let summary = if self.policy.is_none() {
            let effect = if self.requires_standby() { "stands by" } else { "would miss the static policy" };
            format!(
                "kubelet's CPU manager policy is unknown, so corepin {effect}; set --kubelet-dir (Helm: \
                 paths.kubeletDir) to the directory that holds cpu_manager_state"
            )
        } else if has_own_reservation {
            return None;
        } else if source.is_none() {
            "kubelet's reserved CPUs are unknown, so corepin reserves one; point it at kubelet's files \
             (--kubelet-config, Helm: paths.kubeletConfig), or set reserved in its configuration"
                .to_owned()
        } else if source != Some(Source::Configz) && self.latest.files.problem().is_some() {
            "kubelet's files cannot be used, so the reserved CPUs may be out of date".to_owned()
        } else {
            return None;
        };
        Some(Trouble::new(TroubleKind::KubeletUnknown, [vec![summary], self.problems()].concat().join("; ")))
    }

    pub fn report(&self) -> KubeletReport {
        let name = |is_static: bool| if is_static { "static" } else { "none" }.to_owned();
        let (reserved, reserved_source) = self.reserved().unzip();
        KubeletReport {
            policy: self.is_static().map(name),
            policy_source: self.policy.map(|(_, source)| source),
            configured_policy: self.files.as_ref().map(|files| name(files.is_static)),
            reserved_millis: reserved.as_ref().map(|reserved| reserved.millis),
            reserved_cpus: reserved.and_then(|reserved| reserved.cpus),
            reserved_source,
            problems: self.problems(),
        }
    }
}

impl KubeletReserved {
    /// `None` if kubelet reserves nothing.
    pub fn reservation(self) -> Option<Reservation> {
        let count = usize::try_from(self.millis.div_ceil(1000)).unwrap_or(usize::MAX);
        self.cpus.map(Reservation::Cpus).or((count > 0).then_some(Reservation::Count(count)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::model::set;

    fn config(is_static: bool, cpus: &str) -> Reading<KubeletConfig> {
        let reserved = KubeletReserved { millis: set(cpus).len() as u64 * 1000, cpus: Some(set(cpus)) };
        Reading::Known(KubeletConfig { is_static, reserved })
    }

    fn tell(kubelet: &mut Kubelet, runs_static: Option<bool>, configz: Reading<KubeletConfig>) -> bool {
        kubelet.update(&KubeletSettings { runs_static, configz, ..KubeletSettings::default() });
        kubelet.requires_standby()
    }

    fn down() -> Reading<KubeletConfig> {
        Reading::Failed("down".into())
    }

    #[test]
    fn static_wins_where_the_state_file_and_configz_disagree() {
        assert!(tell(&mut Kubelet::default(), Some(true), config(false, "0")));
        let mut kubelet = Kubelet::default();
        assert!(tell(&mut kubelet, Some(false), config(true, "0")));
        assert!(tell(&mut kubelet, Some(false), down()), "a left-over state file must not win in an outage");
    }

    #[test]
    fn a_new_state_file_outranks_an_old_answer() {
        let mut kubelet = Kubelet::default();
        assert!(tell(&mut kubelet, Some(true), config(true, "0")));
        assert!(tell(&mut kubelet, None, Reading::Pending));
        assert!(!tell(&mut kubelet, Some(false), down()));
    }

    #[test]
    fn an_unknown_policy_means_standby_only_where_a_kubelet_was_asked() {
        assert!(!tell(&mut Kubelet::default(), None, Reading::Absent));
        assert!(tell(&mut Kubelet::default(), None, Reading::Pending));
        assert!(!tell(&mut Kubelet::new(Some(false)), None, down()));
        let mut kubelet = Kubelet::default();
        kubelet.update(&KubeletSettings { configz: down(), files: config(false, "0"), ..KubeletSettings::default() });
        assert!(kubelet.requires_standby());
    }

    #[test]
    fn files_that_turn_static_are_believed_without_a_state_file() {
        let mut kubelet = Kubelet::new(Some(false));
        kubelet.update(&KubeletSettings { files: config(true, "0"), ..KubeletSettings::default() });
        assert!(kubelet.requires_standby());
    }

    #[test]
    fn an_answer_outlasts_an_outage_but_not_the_closing_of_configz() {
        let mut kubelet = Kubelet::default();
        let mut with = |configz, millis| {
            let node_millis = Reading::Known(millis);
            kubelet.update(&KubeletSettings {
                configz,
                node_millis,
                files: config(false, "6-7"),
                ..Default::default()
            });
            kubelet.reservation().unwrap()
        };
        assert_eq!(with(config(false, "2-3"), 2000), Reservation::Cpus(set("2-3")));
        assert_eq!(with(down(), 2000), Reservation::Cpus(set("2-3")));
        assert_eq!(with(Reading::Closed("403".into()), 2000), Reservation::Cpus(set("6-7")));
        assert_eq!(with(Reading::Closed("403".into()), 2100), Reservation::Count(3));
    }
}
