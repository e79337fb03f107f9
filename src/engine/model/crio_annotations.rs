//! CRI-O's annotations for quiet CPUs, which telco pods already carry.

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

    /// Takes one of the pod's annotations, if it is CRI-O's and meant for `container`.
    pub fn add(&mut self, name: &str, value: &str, container: &str) {
        let (key, named) = name.split_once('/').map_or((name, None), |(key, named)| (key, Some(named)));
        let field = match key {
            "irq-load-balancing.crio.io" => &mut self.irq_load_balancing,
            "cpu-load-balancing.crio.io" => &mut self.cpu_load_balancing,
            "cpu-c-states.crio.io" if named.is_none() => &mut self.c_states,
            "cpu-freq-governor.crio.io" if named.is_none() => &mut self.governor,
            _ => return,
        };
        // The container's own key beats the pod's.
        if named == Some(container) || (named.is_none() && field.is_none()) {
            *field = Some(crate::util::text::excerpt(value));
        }
    }
}
