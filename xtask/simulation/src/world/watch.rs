//! What the API servers and the injector report, and how it reaches the oracle.

use std::time::Duration;

use anyhow::Result;
use sandbox::objects::{condition, ingress, name, text, uid};
use sandbox::{ApiServer, Commit};
use serde_json::{Value, json};
use tokio::sync::mpsc::UnboundedSender;
use tokio::time::Instant;

use super::injector::Fate;
use super::{World, view};
use crate::keys::{KUBE_VIP_ADDRESSES, annotation, key_of};
use crate::oracle::{Author, is_ready, is_terminating, is_workload};
use crate::provider::Provider;
use crate::script::{CLUSTERS, Side};
use crate::trace::{Topic, Trace};

/// How long the controller waits for the response to a write.
const WRITE_DEADLINE: Duration = Duration::from_secs(40);

pub enum Report {
    Node {
        cluster: usize,
        node: Value,
        is_deleted: bool,
        by_controller: bool,
    },
    Service {
        cluster: usize,
        service: Value,
        was_ready: bool,
        by_controller: bool,
    },
    ServiceGone(Value),
    Endpoints {
        cluster: usize,
    },
    GateOpened {
        cluster: usize,
        pod: Value,
    },
    LeaseHolder {
        cluster: usize,
        identity: String,
    },
    /// A replica has asked for the Lease under this identity.
    Candidate {
        cluster: usize,
        replica: usize,
        identity: String,
    },
    /// `replica` is `None` for a command.
    Write {
        side: Side,
        cluster: usize,
        replica: Option<usize>,
        at: Instant,
    },
    /// A write will get no response.
    HungWrite,
    WrongRead {
        is_deceptive: bool,
    },
    Frozen {
        cluster: usize,
        replica: usize,
        then: Fate,
    },
}

pub fn report_commits(
    cluster: usize,
    api: &ApiServer,
    trace: Trace,
    reporter: UnboundedSender<Report>,
) {
    api.observe(move |commit| {
        if let Some((topic, what)) = describe(commit) {
            trace.note(topic, format!("{}: {what}", CLUSTERS[cluster]));
        }
        // Nobody listens once the run has ended.
        report(cluster, commit).map(|report| reporter.send(report));
    });
}

fn is_by_controller(commit: &Commit) -> bool {
    commit.user.starts_with("system:serviceaccount:")
}

fn lease_holder(lease: Option<&Value>) -> &str {
    lease.map_or("", |lease| text(&lease["spec"]["holderIdentity"]))
}

fn report(cluster: usize, commit: &Commit) -> Option<Report> {
    let (object, is_deleted) = (commit.after.or(commit.before)?, commit.after.is_none());
    let by_controller = is_by_controller(commit);
    Some(match commit.resource {
        "nodes" => Report::Node { cluster, node: object.clone(), is_deleted, by_controller },
        "services" if !is_workload(object) => return None,
        "services" if is_deleted => Report::ServiceGone(object.clone()),
        "services" => {
            let was_ready = commit.before.is_some_and(is_ready);
            Report::Service { cluster, service: object.clone(), was_ready, by_controller }
        }
        "pods" if by_controller => Report::GateOpened { cluster, pod: object.clone() },
        "endpointslices" | "pods" => Report::Endpoints { cluster },
        "leases" if lease_holder(commit.before) != lease_holder(commit.after) => {
            Report::LeaseHolder { cluster, identity: lease_holder(commit.after).to_owned() }
        }
        _ => return None,
    })
}

/// A line for the trace, if a person would want to know of this write.
fn describe(commit: &Commit) -> Option<(Topic, String)> {
    let status = |service: &Value| {
        let ready = condition(service, "LoadBalancerReady");
        format!("{:?} {}: {}", ingress(service), text(&ready["reason"]), text(&ready["message"]))
    };
    let what = match (commit.resource, commit.before, commit.after) {
        ("events", _, Some(event)) => {
            let topic = if event["type"] == "Warning" { Topic::Warning } else { Topic::Log };
            let [kind, reason, message] = ["type", "reason", "message"].map(|it| text(&event[it]));
            let subject = text(&event["involvedObject"]["name"]);
            return Some((topic, format!("{kind} {reason} on {subject}: {message}")));
        }
        ("services", Some(service), None) => format!("{} is gone", key_of(service)),
        ("services", Some(old), Some(new)) if status(old) != status(new) => {
            format!("{} shows {}", key_of(new), status(new))
        }
        ("pods", _, Some(pod)) if is_by_controller(commit) => {
            format!("pod {} may be Ready", key_of(pod))
        }
        ("nodes", Some(node), None) => format!("Node {} is gone", name(node)),
        ("nodes", _, Some(node)) if is_by_controller(commit) => {
            let address = sandbox::objects::addresses(node, "InternalIP");
            let taints = sandbox::objects::items(&node["spec"]["taints"]).iter();
            let taints = Vec::from_iter(taints.map(|taint| text(&taint["key"])));
            format!("Node {} has {address:?} and the taints {taints:?}", name(node))
        }
        _ => return None,
    };
    Some((Topic::Change, what))
}

impl World<'_> {
    /// `other` is the author of what no controller stored.
    pub(super) async fn receive(&mut self, report: Report, other: Author) -> Result<()> {
        let author = |by_controller| if by_controller { Author::Controller } else { other };
        let oracle = &mut self.oracle;
        match report {
            Report::Node { cluster, node, is_deleted, by_controller } => {
                oracle.saw_node(cluster, &node, is_deleted, author(by_controller), &self.machines);
            }
            Report::Service { cluster, service, was_ready, by_controller } => {
                oracle.saw_service(cluster, &service, author(by_controller));
                if by_controller && is_ready(&service) {
                    if !was_ready {
                        let view = view(&self.clusters, &*self.cloud, &self.machines);
                        oracle.saw_ready(&view, cluster, &service);
                    }
                    self.clusters[cluster].saved.insert(key_of(&service), service.clone());
                }
                self.announce(cluster, &service).await?;
            }
            Report::ServiceGone(service) => oracle.saw_service_go(&service),
            Report::Endpoints { cluster } => oracle.saw_members_change(cluster),
            Report::GateOpened { cluster, pod } => {
                oracle.saw_gate_open(
                    &view(&self.clusters, &*self.cloud, &self.machines),
                    cluster,
                    &pod,
                );
                self.report_endpoints(cluster).await?;
            }
            Report::LeaseHolder { cluster, identity } => {
                oracle.fencing[cluster].saw_holder(&identity)
            }
            Report::Candidate { cluster, replica, identity } => {
                oracle.fencing[cluster].saw_candidate(replica, identity);
            }
            Report::Write { side, cluster, replica, at } => {
                replica.inspect(|replica| oracle.saw_write(cluster, *replica, at));
                self.written_at = self.written_at.max(at);
                if side == Side::Cloud {
                    self.note_cloud_write();
                }
            }
            Report::HungWrite => self.written_at = Instant::now() + WRITE_DEADLINE,
            Report::WrongRead { is_deceptive } => {
                oracle.saw_blinding(Duration::ZERO);
                if is_deceptive {
                    oracle.saw_deception();
                }
            }
            Report::Frozen { cluster, replica, then } => self.seal_fate(cluster, replica, then),
        }
        Ok(())
    }

    /// Stands in for kube-vip in the second cluster, as Harvester's simulator does in the first.
    pub(super) async fn announce(&self, cluster: usize, service: &Value) -> Result<()> {
        if cluster == 0 || self.setup.provider != Provider::Harvester {
            return Ok(());
        }
        let cluster = &self.clusters[cluster];
        let now = cluster.service(&key_of(service)).filter(|now| uid(now) == uid(service));
        let Some(now) =
            now.filter(|it| it["spec"]["type"] == "LoadBalancer" && !is_terminating(it))
        else {
            return Ok(());
        };
        if let Some(address) = annotation(&now, KUBE_VIP_ADDRESSES)
            .filter(|it| !it.is_empty() && ingress(&now) != [*it])
        {
            let status = json!({"status": {"loadBalancer": {"ingress": [{"ip": address}]}}});
            cluster.plane.patch(&super::services::status_path(&now), &status).await?;
        }
        Ok(())
    }
}
