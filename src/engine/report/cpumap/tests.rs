use serde_json::json;

use super::*;
use crate::engine::model::policy::{Lend, Pool};
use crate::engine::model::{node_set, set};
use crate::engine::placement::Span;
use crate::engine::report::{ContainerReport, ContainerState, HomeReport};

fn shared(name: &str, cpus: &str) -> ContainerReport {
    ContainerReport {
        subject: subject_of(name),
        pool: Pool::Shared,
        cpus: set(cpus),
        request_millis: 250,
        reasons: vec!["its pod is Burstable".into()],
        ..ContainerReport::default()
    }
}

fn pinned(name: &str, cpus: &str) -> ContainerReport {
    let span = Some(Span::default());
    ContainerReport { pool: Pool::Exclusive, exclusive_cpus: set(cpus), span, ..shared(name, cpus) }
}

/// One container of each kind, with `lent` lent.
pub fn report(lent: &str) -> Report {
    let containers = vec![
        ContainerReport { lends: Some(Lend::All), lent: set(lent), restarts: 2, ..pinned("a/lender/app", "2-3") },
        ContainerReport { grow_to: Some(2), growth_cpus: set("5"), cpu_files: true, ..pinned("a/grows/app", "4") },
        ContainerReport { pool: Pool::Mixed, cpus: set("0-1,5-7"), ..pinned("a/mixed/app", "6") },
        ContainerReport { borrowed: set(lent), cpus: &set("0-1,5,7") | &set(lent), ..shared("a/borrower/app", "") },
        ContainerReport { home: Some(HomeReport { nodes: node_set("1"), caches: 1 }), ..shared("a/homed/app", "5,7") },
        ContainerReport { pool: Pool::Reserved, ..shared("kube-system/dns/app", "0") },
        shared("a/web-1/app", "0-1,5,7"),
        shared("a/web-2/app", "0-1,5,7"),
        ContainerReport { ignored_annotations: vec!["x".into()], ..shared("b/unknown-cpus/app", "") },
    ];
    let pools = Pools { shared: set("0-1,5,7"), exclusive: set("2-4,6"), lent: set(lent), ..Pools::default() };
    let waiting = vec![WaitingReport { subject: subject_of("a/big/app"), cpus: 4, since: 0 }];
    let mut report =
        Report { node: "n1".into(), containers, pools, waiting, largest_single_node_request: 3, ..Report::default() };
    report.sort_containers();
    report
}

pub fn status(report: Report) -> Value {
    json!(CpuMap::of(report))
}

#[test]
fn a_report_comes_back_whole() {
    let read = CpuMap::read(json!({ "status": status(report("2-3")) })).unwrap();
    assert!(read.has_pod("a", "web-1") && read.has_pod("a", "big") && !read.has_pod("a", "web"));
    assert_eq!(json!(read.into_report("n1").unwrap()), json!(report("2-3")));
}

#[test]
fn times_counters_and_ids_change_nothing() {
    let mut later = Report { time: 99, reclaimed_cpu_seconds: 5.0, stale_records: 3, ..report("") };
    later.waiting[0].since = 7;
    later.containers[0].id = "restarted".into();
    later.containers[0].state = ContainerState::Creating;
    assert_eq!(status(later), status(report("")));
}

#[test]
fn what_a_node_wrote_cannot_reach_a_terminal() {
    let object = json!({ "status": { "version": "a\x1b[2J", "shared": [{ "name": "", "reasons": ["b\n"] }] } });
    let report = CpuMap::read(object).unwrap().into_report("n1").unwrap();
    assert_eq!((&*report.version, &*report.containers[0].reasons[0]), ("a\\u{1b}[2J", "b\\n"));
}

#[test]
fn thousands_of_containers_are_counted_and_not_listed() {
    let containers = (0..4000).map(|number| shared(&format!("a/web-{number}/app"), "0")).collect();
    let status = status(Report { containers, ..Report::default() });
    assert_eq!(status["unlisted"], 4000 - MAX_SHARED);
    assert!(status.to_string().len() < 64 << 10);
}
