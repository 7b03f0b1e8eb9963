//! Which Node announces a Service's address now, or why none does.
//!
//! kube-vip's annotation and the status stay behind when it stops announcing, so they prove nothing
//! against the Lease or the Service's endpoints.

use super::leases::lease_of;
use super::service::{DHCP, HOST, ingress, told};
use super::state::{Election, KubeVip};
use crate::{Diagnosis, Error, Hop, Ingress, Locked, Notice, Outcome, Plan, Service};

const NOT_ANNOUNCED: &str = "NotAnnounced";

/// What kube-vip has made of a Service.
#[derive(Clone, Debug, Default)]
pub struct Announcement {
    node: Option<String>,
    outage: Option<Diagnosis>,
    /// The status to write in kube-vip's place, which writes none until the Service has a pod.
    early: Vec<Ingress>,
    warning: Option<Notice>,
}

impl Announcement {
    /// Adds it to the Service's plan.
    pub fn tell<O>(&self, mut plan: Plan<O>) -> Plan<O> {
        if !self.early.is_empty() && !plan.has_writes() && plan.refusals.is_empty() {
            plan.outcome = Outcome::Ready(self.early.clone());
        }
        let plan = plan.announced_by(self.node.clone()).with_outages(self.outage.clone());
        plan.with_notices(self.warning.clone())
    }
}

impl KubeVip {
    /// It says nothing of a Service that has no address yet, and claims no outage on what it cannot read.
    pub async fn observe(&self, service: &Service) -> Announcement {
        if told(service).is_none() || !(self.is_given)(service) {
            return Announcement::default();
        }
        let endpoints = &self.cluster.endpoints;
        let with_pod = endpoints.nodes_of(service).await.ok().flatten();
        let with_pod = with_pod.filter(|_| endpoints.has_slice(service));
        let named = || service.metadata.annotation(HOST).map(str::to_owned);
        let (node, is_published) =
            (self.holder(service).unwrap_or_else(named), !service.ingress().is_empty());
        let unannounced = |cause: String, remedy: &str| {
            Some(Diagnosis::outage(Hop::Announcer, NOT_ANNOUNCED, cause, remedy))
        };
        let outage = match with_pod {
            // Without a selector, an endpoint need not be on a Node.
            Some(nodes) if nodes.is_empty() && !service.spec.selector.is_empty() => {
                let cause = "the Service has no ready pod, and kube-vip announces no address without one";
                let remedy = "start a pod that its selector matches";
                Some(Diagnosis::outage(Hop::Endpoints, "NoReadyPod", cause, remedy))
            }
            Some(nodes)
                if self.election == Election::Leader
                    && service.is_local()
                    && node.as_ref().is_none_or(|node| !nodes.contains(node)) =>
            {
                unannounced(
                    "under the policy Local, kube-vip's leader announces only if its own Node has a ready pod".into(),
                    "set kube-vip's svc_election to true, or use the policy Cluster",
                )
            }
            _ if is_published && self.holder(service) == Some(None) => unannounced(
                format!("no Node holds kube-vip's Lease {}", lease_of(service)),
                "check that kube-vip runs, and under the policy Local on a Node with a ready pod",
            ),
            _ => None,
        };
        // Without a Lease, only the status could show later that kube-vip has announced the address.
        let is_idle = !is_published && outage.is_some() && self.holder(service) == Some(None);
        let list = told(service).filter(|it| is_idle && *it != DHCP).unwrap_or_default();
        let early = ingress(service, list.split(',').filter_map(|it| it.trim().parse().ok()));
        Announcement { node, outage, early, warning: self.lack_of_rights() }
    }

    /// This is no outage, since a kube-vip of the user's own may create its Leases by itself.
    fn lack_of_rights(&self) -> Option<Notice> {
        self.leases.as_ref()?.failure().filter(Error::is_forbidden)?;
        let message = "The controller may not watch Leases, so it can neither create kube-vip's nor \
                       see who holds them; let it get, list, watch, create, patch and delete Leases";
        Some(Notice::warning("LeasesForbidden", message))
    }

    /// The Node that holds the Service's Lease now. The outer `None` means that we cannot tell.
    pub(super) fn holder(&self, service: &Service) -> Option<Option<String>> {
        let store = self.leases.as_ref().filter(|store| store.failure().is_none())?;
        let key = lease_of(service);
        if self.withheld.locked().contains_key(&key) {
            return Some(None);
        }
        Some(store.get(&key)?.holder().map(str::to_owned))
    }
}
