//! What the integration tests, the demo and the benchmarks share. Each uses only a part.
#![allow(dead_code)]

pub mod corepin;
pub mod cri;
pub mod dra;
pub mod grpc;
pub mod host;
pub mod kubelet;
pub mod machine;
pub mod node;
pub mod nri;
pub mod stand_in;

use std::collections::BTreeSet;
use std::fmt::Debug;
use std::time::{Duration, Instant};

pub type Cpus = BTreeSet<usize>;

pub fn cpus(list: &str) -> Cpus {
    let ranges =
        list.trim().split(',').filter(|part| !part.is_empty()).map(|part| part.split_once('-').unwrap_or((part, part)));
    ranges.flat_map(|(low, high)| low.parse().unwrap()..=high.parse().unwrap()).collect()
}

pub fn list(cpus: &Cpus) -> String {
    let all: Vec<usize> = cpus.iter().copied().collect();
    let run =
        |run: &[usize]| if run.len() == 1 { run[0].to_string() } else { format!("{}-{}", run[0], run[run.len() - 1]) };
    all.chunk_by(|a, b| a + 1 == *b).map(run).collect::<Vec<_>>().join(",")
}

/// Polls until `look` gives `wanted`. The limit is only there to end a failing test.
#[track_caller]
pub fn until<T: PartialEq<U> + Debug, U: Debug>(wanted: U, mut look: impl FnMut() -> T) {
    let deadline = Instant::now() + Duration::from_secs(30);
    loop {
        let seen = look();
        if seen == wanted {
            return;
        }
        assert!(Instant::now() < deadline, "waited for {wanted:?}, and last saw {seen:?}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

#[track_caller]
pub fn assert_contains(text: &str, wanted: &str) {
    let squeezed = text.split_whitespace().collect::<Vec<_>>().join(" ");
    assert!(squeezed.contains(wanted), "expected {wanted:?} in:\n{text}");
}

/// For the ignored tests named `with_sys_admin_*`, which `hack/test` runs as root.
#[track_caller]
pub fn require_sys_admin() {
    let held = caps::has_cap(None, caps::CapSet::Permitted, caps::Capability::CAP_SYS_ADMIN).unwrap();
    assert!(held, "this test needs CAP_SYS_ADMIN; run it as root");
}

/// What kubelet asks for, for one container.
#[derive(Clone, Debug)]
pub struct Ask {
    pub millis: i64,
    pub guaranteed: bool,
    pub memory: i64,
    /// How many bytes it may swap.
    pub swap: Option<i64>,
    pub pod_millis: Option<i64>,
    /// Where it is not the request.
    pub limit_millis: Option<i64>,
    /// Of the pod's RuntimeClass.
    pub handler: &'static str,
    pub namespace: &'static str,
    /// Where it is not root.
    pub user: Option<i64>,
    pub annotations: Vec<(String, String)>,
    pub labels: Vec<(String, String)>,
}

pub fn guaranteed(millis: i64) -> Ask {
    Ask {
        millis,
        guaranteed: true,
        memory: 64 << 20,
        swap: None,
        pod_millis: None,
        limit_millis: None,
        handler: "",
        namespace: "default",
        user: None,
        annotations: Vec::new(),
        labels: Vec::new(),
    }
}

pub fn burstable(millis: i64) -> Ask {
    Ask { guaranteed: false, ..guaranteed(millis) }
}

pub fn best_effort() -> Ask {
    burstable(0)
}

impl Ask {
    pub fn annotated(mut self, key: &str, value: &str) -> Self {
        self.annotations.push((key.into(), value.into()));
        self
    }

    pub fn labelled(mut self, key: &str, value: &str) -> Self {
        self.labels.push((key.into(), value.into()));
        self
    }

    pub fn in_namespace(self, namespace: &'static str) -> Self {
        Self { namespace, ..self }
    }

    pub fn in_pod_of(self, millis: i64) -> Self {
        Self { pod_millis: Some(millis), ..self }
    }

    pub fn with_limit(self, millis: i64) -> Self {
        Self { limit_millis: Some(millis), ..self }
    }

    pub fn under(self, handler: &'static str) -> Self {
        Self { handler, ..self }
    }

    pub fn with_memory(self, memory: i64) -> Self {
        Self { memory, ..self }
    }

    pub fn with_swap(self, bytes: i64) -> Self {
        Self { swap: Some(bytes), ..self }
    }

    pub fn shares(&self) -> i64 {
        (self.millis * 1024 / 1000).clamp(2, 262_144)
    }

    pub fn quota(&self) -> i64 {
        self.limit_millis.unwrap_or(self.millis) * 100
    }

    /// The cgroup of its QoS class. Guaranteed pods have none.
    pub fn class(&self) -> Option<&'static str> {
        (!self.guaranteed).then_some(if self.millis == 0 { "besteffort" } else { "burstable" })
    }

    pub fn pod_cgroup(&self, uid: &str) -> String {
        format!("kubepods{}/pod{uid}", self.class().map(|class| format!("/{class}")).unwrap_or_default())
    }
}

/// `pod/container`, or just `pod` for its container `app`.
pub fn split_name(name: &str) -> (&str, &str) {
    name.split_once('/').unwrap_or((name, "app"))
}
