//! Finds a Node's VM by asking guest agents for their hostnames.
//!
//! It runs only for a new Node that no VM is named after. An agent is asked until it responds, and
//! then once more only if a Node turns up later that nothing matches: cloud-init may have set the
//! hostname after the first response.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use ccm_core::{Error, Result};
use futures::StreamExt;
use tokio::sync::Mutex;
use tokio::time::{Instant, timeout};

use crate::api::Vmi;

const AT_ONCE: usize = 16;
/// Short, since every Node that needs discovery waits for the slowest agent.
const DEADLINE: Duration = Duration::from_secs(5);
/// How long a silent agent is left alone, unless its VMI changes.
const PAUSE: Duration = Duration::from_secs(5);

struct Attempt {
    vm: String,
    hostname: Option<String>,
    at: Instant,
    vmi_version: String,
}

/// The last attempt for each VMI, by its UID, so that a restarted VM is asked afresh.
#[derive(Default)]
pub struct Hostnames(Mutex<HashMap<String, Attempt>>);

/// What the agents said about one name.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Finding {
    /// The VMs that go by it.
    pub vms: Vec<String>,
    /// The VMs whose agents have not responded.
    pub silent: Vec<String>,
}

impl Hostnames {
    /// Looks among `candidates` for a Node that has been unmatched `since` then.
    pub async fn find<F: Future<Output = Result<String>>>(
        &self,
        node: &str,
        since: Instant,
        candidates: &[Arc<Vmi>],
        ask: impl Fn(String) -> F,
    ) -> Finding {
        // Held across the calls, so that Nodes which join together share one round of them.
        let mut attempts = self.0.lock().await;
        let known = finding(&attempts, node, candidates);
        if known.vms.len() == 1 {
            return known;
        }
        *attempts =
            candidates.iter().filter_map(|vmi| attempts.remove_entry(&vmi.meta.uid)).collect();
        let is_due = |vmi: &&Arc<Vmi>| match attempts.get(&vmi.meta.uid) {
            None => true,
            // Someone may have mended the clash since.
            Some(Attempt { vm, at, .. }) if known.vms.contains(vm) => at.elapsed() >= PAUSE,
            Some(Attempt { hostname: Some(_), at, .. }) => *at < since,
            Some(Attempt { at, vmi_version, .. }) => {
                at.elapsed() >= PAUSE || *vmi_version != vmi.meta.resource_version
            }
        };
        let calls: Vec<_> = candidates
            .iter()
            .filter(is_due)
            .map(|vmi| attempt(vmi, ask(vmi.meta.name.clone())))
            .collect();
        attempts.extend(
            futures::stream::iter(calls).buffer_unordered(AT_ONCE).collect::<Vec<_>>().await,
        );
        finding(&attempts, node, candidates)
    }
}

async fn attempt(vmi: &Vmi, call: impl Future<Output = Result<String>>) -> (String, Attempt) {
    let response = timeout(DEADLINE, call)
        .await
        .unwrap_or_else(|_| Err(Error::transient("no response in time")));
    let vm = vmi.meta.name.clone();
    let hostname = response
        .inspect_err(|error| tracing::info!(vm, "its hostname is not known yet: {error}"))
        .ok();
    let vmi_version = vmi.meta.resource_version.clone();
    (vmi.meta.uid.clone(), Attempt { vm, hostname, at: Instant::now(), vmi_version })
}

fn finding(attempts: &HashMap<String, Attempt>, node: &str, candidates: &[Arc<Vmi>]) -> Finding {
    let mut finding = Finding::default();
    for attempt in candidates.iter().filter_map(|vmi| attempts.get(&vmi.meta.uid)) {
        match &attempt.hostname {
            // The kubelet lowers the case of a hostname to make the Node's name.
            Some(hostname) if hostname.eq_ignore_ascii_case(node) => {
                finding.vms.push(attempt.vm.clone())
            }
            Some(_) => {}
            None => finding.silent.push(attempt.vm.clone()),
        }
    }
    finding
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use serde_json::json;

    use super::*;
    use crate::fixtures::parse;

    #[derive(Default)]
    struct Agents {
        table: Hostnames,
        asked: RefCell<Vec<String>>,
    }

    impl Agents {
        /// Each of `vms` is a name, a UID and the response of its agent. Returns whom that cost a call.
        async fn find(
            &self,
            node: &str,
            since: Instant,
            vms: &[(&str, &str, &str)],
        ) -> (Finding, String) {
            let vmi = |(name, uid, _): &(&str, &str, &str)| {
                Arc::new(parse(json!({"metadata": {"name": name, "uid": uid}})))
            };
            let ask = async |vm: String| {
                self.asked.borrow_mut().push(vm.clone());
                match vms.iter().find(|(name, ..)| *name == vm).unwrap().2 {
                    "(fails)" => Err(Error::transient("no agent")),
                    "(hangs)" => std::future::pending().await,
                    hostname => Ok(hostname.to_owned()),
                }
            };
            let finding =
                self.table.find(node, since, &Vec::from_iter(vms.iter().map(vmi)), ask).await;
            (finding, self.asked.take().join(" "))
        }
    }

    fn found(vms: &[&str], silent: &[&str], asked: &str) -> (Finding, String) {
        let owned = |names: &[&str]| names.iter().map(ToString::to_string).collect();
        (Finding { vms: owned(vms), silent: owned(silent) }, asked.to_owned())
    }

    #[tokio::test(start_paused = true)]
    async fn an_agent_is_asked_once_per_start_of_its_vm() {
        let (agents, start) = (Agents::default(), Instant::now());
        let vms = [("x1", "1", "Alpha"), ("x2", "2", "beta")];
        assert_eq!(agents.find("alpha", start, &vms).await, found(&["x1"], &[], "x1 x2"));
        assert_eq!(agents.find("beta", start, &vms).await, found(&["x2"], &[], ""));
        assert_eq!(agents.find("gamma", start, &vms).await, found(&[], &[], ""));
        assert_eq!(
            agents.find("beta", start, &[("x2", "restarted", "gamma")]).await,
            found(&[], &[], "x2")
        );
    }

    #[tokio::test(start_paused = true)]
    async fn a_silent_agent_holds_nobody_for_long_and_is_asked_again_after_a_pause() {
        let (agents, start) = (Agents::default(), Instant::now());
        let vms = [("x1", "1", "(hangs)"), ("x2", "2", "beta")];
        assert_eq!(agents.find("beta", start, &vms).await, found(&["x2"], &["x1"], "x1 x2"));
        assert_eq!(agents.find("alpha", start, &vms).await, found(&[], &["x1"], ""));
        for (response, vms, silent) in [("(fails)", &[][..], &["x1"][..]), ("alpha", &["x1"], &[])]
        {
            tokio::time::advance(PAUSE).await;
            assert_eq!(
                agents.find("alpha", start, &[("x1", "1", response)]).await,
                found(vms, silent, "x1")
            );
        }
    }

    #[tokio::test(start_paused = true)]
    async fn agents_with_one_hostname_are_asked_until_they_differ() {
        let (agents, start) = (Agents::default(), Instant::now());
        let twins = [("x1", "1", "alpha"), ("x2", "2", "alpha")];
        assert_eq!(agents.find("alpha", start, &twins).await, found(&["x1", "x2"], &[], "x1 x2"));
        tokio::time::advance(PAUSE).await;
        let mended = [("x1", "1", "alpha"), ("x2", "2", "beta")];
        assert_eq!(agents.find("alpha", start, &mended).await, found(&["x1"], &[], "x1 x2"));
    }

    #[tokio::test(start_paused = true)]
    async fn a_response_from_before_the_node_registered_is_checked() {
        let agents = Agents::default();
        agents.find("other", Instant::now(), &[("x1", "1", "localhost")]).await;
        tokio::time::advance(PAUSE).await;
        assert_eq!(
            agents.find("alpha", Instant::now(), &[("x1", "1", "alpha")]).await,
            found(&["x1"], &[], "x1")
        );
    }
}
