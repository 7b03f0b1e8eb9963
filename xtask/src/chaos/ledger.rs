//! What was done and seen during a run, and the checks that must hold at every moment. No I/O.

use std::collections::{BTreeMap, BTreeSet};

use ipnet::IpNet;
use sandbox::objects::{
    ADDRESS_NAME, EVERYONE, KEEP_ADDRESS, addresses, ingress, is_initialized, name, source_ranges,
    text, uid,
};
use sandbox::{Balancer, Call, Change};
use serde_json::Value;
use tokio::time::Instant;

/// What a run must show.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Check {
    Nodes = 1,
    Services,
    Ownership,
    Exposure,
    Fencing,
    Discretion,
}

impl Check {
    pub const ALL: [Self; 6] = [
        Self::Nodes,
        Self::Services,
        Self::Ownership,
        Self::Exposure,
        Self::Fencing,
        Self::Discretion,
    ];

    fn claim(self) -> &'static str {
        match self {
            Self::Nodes => "No live machine's Node was deleted, or untainted too early",
            Self::Services => "Every Service has one right load balancer, and kept its address",
            Self::Ownership => "Nothing is left after `cleanup`, and nothing foreign was touched",
            Self::Exposure => "No load balancer was open wider than its Service allowed",
            Self::Fencing => "A replica that lost the Lease started no write",
            Self::Discretion => "No secret was shown, and no write loop runs",
        }
    }
}

/// A Service's source ranges before and after their last edit.
struct Exposure {
    service: Value,
    old: BTreeSet<String>,
    new: BTreeSet<String>,
    /// Whether the cloud has been seen with the new ones.
    applied: bool,
}

struct Entry {
    at: Instant,
    what: String,
    is_call: bool,
}

#[derive(Default)]
pub struct Ledger {
    entries: Vec<Entry>,
    faults: BTreeMap<String, usize>,
    pub violations: BTreeSet<(Check, String)>,
    /// The checks that had something to look at.
    exercised: BTreeSet<Check>,
    /// The machines that were destroyed, whose Nodes may go.
    pub destroyed: BTreeSet<String>,
    /// Addresses that machines gave up. A load balancer that sat on one has to move.
    pub retired_addresses: BTreeSet<String>,
    /// The UIDs of Services that were deleted, and came back with a backup of etcd.
    pub revived: BTreeSet<String>,
    /// By Service UID, and by name for those that are kept.
    pub addresses: BTreeMap<String, String>,
    exposures: BTreeMap<String, Exposure>,
}

impl Ledger {
    pub fn note(&mut self, what: String) {
        self.entries.push(Entry { at: Instant::now(), what, is_call: false });
    }

    /// Counts a fault that is no single call's.
    pub fn fault(&mut self, kind: &str) {
        *self.faults.entry(kind.to_owned()).or_default() += 1;
        self.note(format!("FAULT {kind}"));
    }

    /// Keeps the writes and the faults among the calls to `side`.
    pub fn saw_calls(&mut self, side: &str, calls: Vec<Call>) {
        for call in calls.into_iter().filter(|call| call.is_write() || call.fault.is_some()) {
            let fault = call.fault.map(|fault| format!("{side}: {}", fault.kind()));
            let what = format!(
                "  {side}: {} {:.300} -> {:?} {:?}",
                call.operation, call.uri, call.status, call.fault
            );
            self.entries.push(Entry { at: call.at, what, is_call: true });
            if let Some(kind) = fault {
                *self.faults.entry(kind).or_default() += 1;
            }
        }
    }

    /// Records that `check` was applied, and what it found wrong.
    pub fn judge(&mut self, check: Check, problems: impl IntoIterator<Item = String>) {
        self.exercised.insert(check);
        for problem in problems {
            if self.violations.insert((check, problem.clone())) {
                self.note(format!("VIOLATION {problem}"));
            }
        }
    }

    pub fn saw_node(&mut self, change: Change, node: &Value) {
        let is_bare = text(&node["spec"]["providerID"]).is_empty()
            || addresses(node, "InternalIP").is_empty();
        let problem = match change {
            Change::Deleted if !self.destroyed.contains(name(node)) => {
                Some("was deleted, though its machine exists")
            }
            Change::Applied if is_initialized(node) && is_bare => {
                Some("is untainted with no provider ID or address")
            }
            _ => None,
        };
        self.judge(Check::Nodes, problem.map(|problem| format!("Node {} {problem}", name(node))));
    }

    pub fn saw_service(&mut self, service: &Value) {
        if service["spec"]["type"] != "LoadBalancer" {
            self.addresses.remove(uid(service));
        } else if let Some(&address) = ingress(service).first() {
            let annotations = &service["metadata"]["annotations"];
            let kept =
                annotations[ADDRESS_NAME].as_str().filter(|_| annotations[KEEP_ADDRESS] == "true");
            let own = Some(uid(service)).filter(|uid| !self.revived.contains(*uid));
            for key in kept.into_iter().chain(own) {
                let before = self.addresses.insert(key.to_owned(), address.to_owned());
                let lost = before
                    .filter(|before| before != address && !self.retired_addresses.contains(before));
                let moved = |lost| {
                    format!("Service {} ({key}) moved from {lost} to {address}", name(service))
                };
                self.judge(Check::Services, lost.map(moved));
            }
        }
    }

    /// Starts to follow the source ranges of a new Service.
    pub fn created(&mut self, service: Value) {
        let new = source_ranges(&service);
        self.exposures.insert(
            uid(&service).to_owned(),
            Exposure { service, old: BTreeSet::new(), new, applied: false },
        );
    }

    /// Announces an edit of the source ranges. It is refused until the last edit has reached the
    /// cloud, so that "the old or the new spec" are always just two.
    pub fn may_edit_ranges(&mut self, uid: &str, ranges: BTreeSet<String>) -> bool {
        let is_applied = self.exposures.get(uid).is_some_and(|exposure| exposure.applied);
        if is_applied {
            self.edits_ranges(uid, ranges);
        }
        is_applied
    }

    /// Announces an edit of source ranges that are known to have reached the cloud.
    pub fn edits_ranges(&mut self, uid: &str, ranges: BTreeSet<String>) {
        if let Some(exposure) = self.exposures.get_mut(uid) {
            (exposure.old, exposure.applied) =
                (std::mem::replace(&mut exposure.new, ranges), false);
        }
    }

    /// Every Service that was created, as it was then.
    pub fn services_ever(&self) -> Vec<Value> {
        self.exposures.values().map(|exposure| exposure.service.clone()).collect()
    }

    pub fn saw_balancers(&mut self, balancers: &[Balancer]) {
        for balancer in balancers {
            let exposure = balancer.owner.as_ref().and_then(|owner| self.exposures.get_mut(owner));
            let (Some(exposure), Some(sources)) = (exposure, &balancer.sources) else { continue };
            exposure.applied |= *sources == exposure.new;
            let allowed = &exposure.old | &exposure.new;
            let is_wider = !sources.iter().all(|it| allowed.iter().any(|range| covers(range, it)));
            let service = name(&exposure.service);
            let problem = is_wider.then(|| {
                format!("Service {service} allows {allowed:?}, but was open to {sources:?}")
            });
            self.judge(Check::Exposure, problem);
        }
    }

    pub fn fault_count(&self) -> usize {
        self.faults.values().sum()
    }

    pub fn fault_rows(&self) -> Vec<Vec<String>> {
        let kinds =
            self.faults.iter().map(|(kind, count)| vec![format!("  {kind}"), count.to_string()]);
        [vec!["Faults".to_owned(), self.fault_count().to_string()]]
            .into_iter()
            .chain(kinds)
            .collect()
    }

    pub fn verdict_row(&self, check: Check) -> Vec<String> {
        let verdict = match self.violations.iter().any(|(failed, _)| *failed == check) {
            true => "FAILED",
            false if self.exercised.contains(&check) => "passed",
            false => "not exercised",
        };
        vec![format!("{}. {}", check as u8, check.claim()), verdict.to_owned()]
    }

    /// What happened, in order.
    pub fn history(&self, with_calls: bool) -> String {
        let mut entries: Vec<_> =
            self.entries.iter().filter(|entry| with_calls || !entry.is_call).collect();
        entries.sort_by_key(|entry| entry.at);
        let start = self.entries.first().map_or_else(Instant::now, |entry| entry.at);
        entries
            .iter()
            .map(|entry| format!("{:8.3} {}\n", (entry.at - start).as_secs_f64(), entry.what))
            .collect()
    }
}

fn covers(outer: &str, inner: &str) -> bool {
    let ranges = outer.parse::<IpNet>().and_then(|outer| Ok((outer, inner.parse::<IpNet>()?)));
    outer == inner || outer == EVERYONE || ranges.is_ok_and(|(outer, inner)| outer.contains(&inner))
}

#[cfg(test)]
mod tests {
    use sandbox::objects::{merged, node, service};
    use serde_json::json;

    use super::*;

    fn failed(ledger: &mut Ledger) -> Vec<Check> {
        std::mem::take(&mut ledger.violations).into_iter().map(|(check, _)| check).collect()
    }

    #[test]
    fn a_node_may_go_only_with_its_machine_and_be_untainted_only_when_complete() {
        let ledger = &mut Ledger { destroyed: ["dead".to_owned()].into(), ..Ledger::default() };
        let untainted = |id: &str, addresses: Value| {
            merged(
                node("w1"),
                json!({"spec": {"taints": null, "providerID": id}, "status": {"addresses": addresses}}),
            )
        };
        let addressed = json!([{"type": "InternalIP", "address": "10.0.0.1"}]);
        for (change, node, verdict) in [
            (Change::Applied, node("w1"), &[][..]),
            (Change::Applied, untainted("x://1", addressed.clone()), &[]),
            (Change::Applied, untainted("", addressed), &[Check::Nodes]),
            (Change::Applied, untainted("x://1", json!([])), &[Check::Nodes]),
            (Change::Deleted, node("dead"), &[]),
            (Change::Deleted, node("w1"), &[Check::Nodes]),
        ] {
            ledger.saw_node(change, &node);
            assert_eq!(failed(ledger), verdict, "{change:?} {}", node["spec"]);
        }
    }

    #[test]
    fn an_address_may_change_only_with_the_type_or_a_retired_machine() {
        let ledger =
            &mut Ledger { retired_addresses: ["c".to_owned()].into(), ..Ledger::default() };
        for (kind, address, verdict) in [
            ("LoadBalancer", "a", &[][..]),
            ("LoadBalancer", "b", &[Check::Services]),
            ("ClusterIP", "b", &[]),
            ("LoadBalancer", "c", &[]),
            ("LoadBalancer", "d", &[]),
        ] {
            let patch = json!({"spec": {"type": kind}, "status": {"loadBalancer": {"ingress": [{"ip": address}]}}});
            ledger.saw_service(&merged(service("web"), patch));
            assert_eq!(failed(ledger), verdict, "{kind} {address}");
        }
    }

    #[test]
    fn a_load_balancer_may_be_open_to_the_old_and_the_new_ranges_only() {
        let set = |ranges: &[&str]| {
            ranges.iter().map(|range| (*range).to_owned()).collect::<BTreeSet<_>>()
        };
        let sees = |ledger: &mut Ledger, ranges: &[&str]| {
            ledger.saw_balancers(&[Balancer {
                owner: Some("1".into()),
                sources: Some(set(ranges)),
                ..Balancer::default()
            }]);
            failed(ledger)
        };
        let ledger = &mut Ledger::default();
        ledger.created(merged(
            service("web"),
            json!({"metadata": {"uid": "1"}, "spec": {"loadBalancerSourceRanges": ["a"]}}),
        ));
        assert_eq!(sees(ledger, &[EVERYONE]), [Check::Exposure]);
        assert!(!ledger.may_edit_ranges("1", set(&["b"])));
        assert_eq!(sees(ledger, &["a"]), []);
        assert!(ledger.may_edit_ranges("1", set(&["b"])));
        assert_eq!(sees(ledger, &["a", "b"]), []);
        assert_eq!(sees(ledger, &["b", "c"]), [Check::Exposure]);
    }
}
