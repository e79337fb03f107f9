//! CRI-O's annotations for quiet CPUs, which telco pods already carry.

pub const IRQ_LOAD_BALANCING: &str = "irq-load-balancing.crio.io";
pub const CPU_LOAD_BALANCING: &str = "cpu-load-balancing.crio.io";
pub const C_STATES: &str = "cpu-c-states.crio.io";
pub const GOVERNOR: &str = "cpu-freq-governor.crio.io";

/// The values as they were written. `engine/quiet.rs` says what they mean, and where they count.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct CrioAnnotations {
    pub irq_load_balancing: Option<String>,
    pub cpu_load_balancing: Option<String>,
    pub c_states: Option<String>,
    pub governor: Option<String>,
}

impl CrioAnnotations {
    pub const DOMAIN: &str = ".crio.io";

    /// The keys and values that ask for something. `enable` asks only for what the kernel does anyway.
    pub fn requests(&self) -> Vec<(&'static str, &str)> {
        let written = [
            (IRQ_LOAD_BALANCING, &self.irq_load_balancing),
            (CPU_LOAD_BALANCING, &self.cpu_load_balancing),
            (C_STATES, &self.c_states),
            (GOVERNOR, &self.governor),
        ];
        let mut requests = Vec::new();
        for (key, value) in written {
            if let Some(value) = value.as_deref().filter(|value| *value != "enable") {
                requests.push((key, value));
            }
        }
        requests
    }

    /// Takes one of the pod's annotations, if it is CRI-O's and meant for `container`.
    pub fn add(&mut self, name: &str, value: &str, container: &str) {
        let (key, named) = name.split_once('/').map_or((name, None), |(key, named)| (key, Some(named)));
        let field = match key {
            IRQ_LOAD_BALANCING => &mut self.irq_load_balancing,
            CPU_LOAD_BALANCING => &mut self.cpu_load_balancing,
            C_STATES if named.is_none() => &mut self.c_states,
            GOVERNOR if named.is_none() => &mut self.governor,
            _ => return,
        };
        // The container's own key beats the pod's.
        if named == Some(container) || (named.is_none() && field.is_none()) {
            *field = Some(crate::util::text::excerpt(value));
        }
    }
}
