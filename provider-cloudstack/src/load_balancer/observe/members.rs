//! The VMs behind a Service's rules.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;

use ccm_core::{Error, Node, Result, first_few};

use crate::api::{Member, Rule, Vm};
use crate::instances::inventory::{Vms, vm_names};
use crate::instances::provider_id::{Reference, is_foreign};

#[derive(Debug, Default)]
pub struct Members {
    vms: Vec<Arc<Vm>>,
    /// Nodes whose VM was not found. A VM can fall between two pages of a listing, so whatever
    /// member may be theirs stays.
    pub unmatched: Vec<Arc<Node>>,
}

impl Members {
    pub fn of(nodes: &[Arc<Node>], listing: &Vms) -> Self {
        let is_own = |node: &Node| !is_foreign(&node.spec.provider_id);
        let vm_of = |node: &Node| {
            listing.of_node(node).ok()?.filter(|vm| vm.network().is_some() && !vm.is_destroyed())
        };
        // A VM on another network that only shares a foreign Node's name is not that Node's.
        let home = nodes.iter().filter(|it| is_own(it)).find_map(|node| vm_of(node)?.network());
        let (mut members, mut seen) = (Self::default(), HashSet::with_capacity(nodes.len()));
        for node in nodes {
            match vm_of(node).filter(|vm| is_own(node) || home.is_none() || vm.network() == home) {
                Some(vm) => members.vms.extend(seen.insert(&vm.id).then(|| vm.clone())),
                None => members.unmatched.push(node.clone()),
            }
        }
        members
    }

    /// The ids of the networks that any of them is on.
    pub fn networks(&self) -> BTreeSet<&str> {
        self.vms.iter().filter_map(|vm| vm.network()).collect()
    }

    /// The id of the network that all of them are on.
    pub fn network(&self) -> Result<&str> {
        let mut placed = self.vms.iter().filter_map(|vm| Some((&vm.name, vm.network()?)));
        let Some((first, network)) = placed.next() else {
            return Err(match first_few(self.unmatched.iter().map(|node| node.name())).as_str() {
                "" => {
                    Error::transient("no Node on CloudStack may be a member of the load balancer")
                        .with_reason("NoEligibleNodes")
                }
                names => Error::transient(format!("no VM matches the Nodes {names}"))
                    .remedy("check project-id, and that each VM is named like its Node"),
            });
        };
        match placed.find(|(_, other)| *other != network) {
            None => Ok(network),
            Some((second, _)) => Err(Error::invalid(format!(
                "VMs {first} and {second} are on different networks, and a rule serves one"
            ))
            .remedy("choose one network's Nodes with the annotation ccm.k8s.rs/node-selector")),
        }
    }

    /// Drops the VMs that a rule on this network cannot have. If none is left, the members
    /// of `rules` stay.
    pub fn confine(&mut self, network: &str, rules: &[Rule]) {
        self.vms.retain(|vm| vm.network() == Some(network));
        if self.vms.is_empty() {
            let present = rules.iter().flat_map(|rule| &rule.members);
            let present = BTreeMap::from_iter(present.map(|it| (it.id.clone(), it.name.clone())));
            let vm = |(id, name)| Arc::new(Vm { id, name, ..Vm::default() });
            self.vms = present.into_iter().map(vm).collect();
        }
    }

    /// The VMs to assign. The server hides members in state `Error` or `Unknown`, and would fail the
    /// whole call over one that is a member already.
    pub fn missing(&self, present: &[Member]) -> Vec<Arc<Vm>> {
        let present: HashSet<&str> = present.iter().map(|member| member.id.as_str()).collect();
        let is_missing = |vm: &&Arc<Vm>| {
            !present.contains(vm.id.as_str()) && !matches!(vm.state.as_str(), "Error" | "Unknown")
        };
        self.vms.iter().filter(is_missing).cloned().collect()
    }

    pub fn surplus(&self, present: &[Member]) -> Vec<Member> {
        let wanted: HashSet<&str> = self.vms.iter().map(|vm| vm.id.as_str()).collect();
        let names = |node: &Arc<Node>| match Reference::parse(&node.spec.provider_id) {
            Reference::Id(id) => vec![id.to_ascii_lowercase()],
            _ => vm_names(node).into(),
        };
        let spared: HashSet<String> = self.unmatched.iter().flat_map(names).collect();
        let is_surplus = |member: &&Member| {
            !wanted.contains(member.id.as_str())
                && !spared.contains(&member.id)
                && !spared.contains(&member.name.to_lowercase())
        };
        present.iter().filter(is_surplus).cloned().collect()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn members(nodes: &[(&str, &str)], vms: &[(&str, &str, &str)]) -> Members {
        let node = |&(name, id)| {
            ccm_core::testing::node(json!({"metadata": {"name": name}, "spec": {"providerID": id}}))
        };
        let vm = |&(name, state, network)| json!({"id": format!("id-{name}").to_lowercase(), "name": name, "state": state, "nic": [{"networkid": network}]});
        let listing = Vms::new(serde_json::from_value(vms.iter().map(vm).collect()).unwrap());
        Members::of(&nodes.iter().map(node).collect::<Vec<_>>(), &listing)
    }

    fn difference(members: &Members, present: &[&str]) -> (Vec<String>, Vec<String>) {
        let present: Vec<_> = present
            .iter()
            .map(|name| Member { id: format!("id-{name}"), name: name.to_string() })
            .collect();
        let missing = members.missing(&present).iter().map(|vm| vm.name.clone()).collect();
        (missing, members.surplus(&present).into_iter().map(|member| member.name).collect())
    }

    /// apache/cloudstack#8718.
    #[test]
    fn names_match_in_any_case_and_without_a_domain() {
        let found = members(
            &[("shop-1.example.com", ""), ("web-1", "")],
            &[("Shop-1", "Running", "n"), ("web-10", "Running", "n")],
        );
        assert_eq!(difference(&found, &[]).0, ["Shop-1"]);
        assert_eq!(found.unmatched.len(), 1);
    }

    #[test]
    fn only_the_difference_is_written() {
        let vms = [
            ("a", "Running", "n"),
            ("b", "Stopped", "n"),
            ("c", "Unknown", "n"),
            ("d", "Destroyed", "n"),
        ];
        let found =
            members(&[("a", ""), ("b", ""), ("c", ""), ("d", "id-d"), ("also-a", "id-a")], &vms);
        assert_eq!(
            difference(&found, &["a", "old"]),
            (vec!["b".to_owned()], vec!["old".to_owned()])
        );
        assert_eq!(difference(&found, &["a", "b"]), (vec![], vec![]));
    }

    #[test]
    fn a_node_missing_from_the_listing_stays_a_member() {
        let found = members(
            &[("a", ""), ("by-name", ""), ("x", "external-cloudstack://id-by-id")],
            &[("a", "Running", "n")],
        );
        assert_eq!(difference(&found, &["a", "by-name", "by-id"]), (vec![], vec![]));
    }

    #[test]
    fn members_need_exactly_one_network() {
        let vms = [("a", "Running", "n1"), ("b", "Running", "n2")];
        assert_eq!(members(&[("a", ""), ("b", "metal://7")], &vms).network(), Ok("n1"));
        assert!(
            members(&[("a", ""), ("b", "")], &vms)
                .network()
                .unwrap_err()
                .to_string()
                .contains("different networks")
        );
        assert!(
            members(&[("c", "")], &vms)
                .network()
                .unwrap_err()
                .to_string()
                .contains("no VM matches the Nodes c")
        );
        assert!(members(&[], &vms).network().is_err());
    }
}
