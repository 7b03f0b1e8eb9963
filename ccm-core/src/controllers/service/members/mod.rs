//! Which Nodes a load balancer sends traffic to, and when that has changed.

mod aliases;
mod annotations;
mod choice;
mod subset;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Duration;

pub(crate) use self::aliases::Aliases;
pub(crate) use self::annotations::{ANNOTATIONS, RECORDS};
use self::annotations::{DRAIN, FOLLOW, MAX_MEMBERS, NODE_SELECTOR, SERVED_SELECTOR, SLOW_JOBS};
use self::choice::Choice;
pub(crate) use self::choice::LeftOut;
use super::record;
use crate::cluster::endpoints::NodeNames;
use crate::config::{Annotation, parse_bool};
use crate::hash::hash;
use crate::{
    Diagnosis, Error, Flags, HealthCheck, Node, Notice, Permission, Result, Selector, Service,
    ServiceHandle, Traits,
};

/// Changes of the Nodes are acted on once there has been none for this long, and changes of
/// endpoints this long after the first.
pub(super) const QUIET: Duration = Duration::from_millis(500);
/// Nodes that keep changing delay the members by no more than this.
pub(super) const LONGEST_DELAY: Duration = Duration::from_secs(5);

/// If a change takes longer, pods that do not wait are gone before their successors' Nodes are members. That
/// loses more than a health check over every Node does.
const SLOW_JOB: Duration = Duration::from_secs(4);
/// The gap up to a slow job keeps a cloud of middling speed from having its members rewritten.
const QUICK_JOB: Duration = Duration::from_secs(2);

const NO_POD: &str = "has no ready pod";
const DRAINED: &str = "is being drained";

/// What a Service needs if it [depends on its endpoints](Policy::needs_endpoints).
pub(crate) const WATCH_ENDPOINTS: Permission =
    Permission::new(&["list", "watch"], "discovery.k8s.io", "endpointslices")
        .optional("a Service with externalTrafficPolicy: Local lists every Node");

/// What is known of where a Service's pods are.
#[derive(Default)]
pub(crate) struct Placement {
    /// The Nodes with an endpoint, if they are known.
    pub endpoints: Option<NodeNames>,
    /// The Nodes of the pods that list our readiness gate and can serve, if any pod lists it.
    pub gated: Option<NodeNames>,
    /// Whether we may not watch the endpoints.
    pub is_forbidden: bool,
}

impl Placement {
    fn has_endpoint(&self, node: &Node) -> bool {
        self.endpoints.as_ref().is_some_and(|nodes| nodes.contains(node.name()))
    }

    fn may_have_pod(&self, node: &Node) -> bool {
        let mut known = self.endpoints.iter().chain(&self.gated);
        self.endpoints.is_none() || known.any(|nodes| nodes.contains(node.name()))
    }
}

/// The members of one load balancer, and what the Service's owner should know about them.
#[derive(Default)]
pub(crate) struct Members {
    pub nodes: Vec<Arc<Node>>,
    /// The Nodes that lack only a pod, if the cloud [prepares](Traits::prepares_members) them.
    pub spares: Vec<Arc<Node>>,
    pub left_out: LeftOut,
    pub follows_endpoints: bool,
    /// The Nodes of the gated pods that this choice has taken into account.
    pub gated: NodeNames,
    pub refusals: Vec<Error>,
    pub notices: Vec<Notice>,
    /// Why no traffic can reach any of them.
    pub outage: Option<Diagnosis>,
}

impl Members {
    /// Equal for two choices that a load balancer cannot tell apart.
    pub fn digest(&self) -> u64 {
        let first = hash(&(self.outage.is_some(), self.nodes.len()));
        self.nodes.iter().chain(&self.spares).fold(first, |digest, node| {
            hash(&(digest, node.name(), &node.spec.provider_id, &node.status.addresses))
        })
    }
}

/// What the flags and a Service's annotations say about its members.
pub(crate) struct Policy {
    uses_members: bool,
    prepares_members: bool,
    is_foreign: fn(&str) -> bool,
    selector: Selector,
    is_local: bool,
    drains: bool,
    follows: bool,
    /// Whether the flag or the annotation was given, so that endpoints are followed on any cloud.
    always_follows: bool,
    health_check: HealthCheck,
    has_slow_jobs: bool,
    limit: usize,
    /// The annotations that cannot be read. The members still follow the Nodes, by the last
    /// selector that could be read and by the flags.
    pub refusals: Vec<Error>,
}

impl Policy {
    pub fn of(service: &Service, flags: &Flags, traits: Traits) -> Self {
        let (meta, is_local) = (&service.metadata, service.is_local());
        let mut refusals = Vec::new();
        let mut switch = |annotation: Annotation, flag| {
            let parsed = annotation.parse(meta, |text| parse_bool(text.trim()));
            readable(parsed, &mut refusals).unwrap_or(flags.boolean(flag))
        };
        let drains = switch(DRAIN, "drain-cordoned-nodes");
        let follows = switch(FOLLOW, "follow-endpoints") && is_local;
        let number =
            |text: &str| text.trim().parse().map_err(|_| "write a whole number, 0 or more");
        let asked = readable(MAX_MEMBERS.parse(meta, number), &mut refusals)
            .unwrap_or(usize::try_from(flags.integer("max-members")).unwrap_or_default());
        let cloud_limit = traits.max_members.unwrap_or(usize::MAX);
        refusals.extend(NODE_SELECTOR.parse(meta, str::parse::<Selector>).err());
        Self {
            uses_members: traits.uses_members,
            prepares_members: traits.prepares_members,
            is_foreign: traits.is_foreign,
            selector: selector_in_force(service).and_then(|it| it.parse().ok()).unwrap_or_default(),
            is_local,
            drains,
            follows,
            always_follows: follows
                && (FOLLOW.get(meta).is_some() || flags.is_given("follow-endpoints")),
            health_check: (traits.health_check)(service),
            has_slow_jobs: SLOW_JOBS.get(meta).is_some(),
            // A Node that is left out would take its pods out of a Local Service.
            limit: if is_local || asked == 0 { cloud_limit.max(asked) } else { asked },
            refusals,
        }
    }

    /// Whether the members depend on the Service's endpoints.
    pub fn needs_endpoints(&self) -> bool {
        self.uses_members && self.is_local && (self.drains || self.follows)
    }

    /// Whether a pod's Node must be a member for the pod to get traffic.
    pub fn needs_pods(&self) -> bool {
        self.uses_members && self.is_local
    }

    /// `nodes` is not called for a cloud that has no use for members. `usable` is the provider's choice.
    pub fn choose(
        &self,
        service: &Service,
        nodes: impl FnOnce() -> Vec<Arc<Node>>,
        usable: impl Fn(Vec<Arc<Node>>) -> Vec<Arc<Node>>,
        pods: &Placement,
    ) -> Members {
        let mut choice = Choice::default();
        if self.uses_members {
            choice.nodes = nodes();
            self.keep_eligible(&mut choice, usable, pods);
        }
        let lists_all = self.relies_on_health_check(pods) && choice.nodes.len() <= self.limit;
        if !lists_all {
            self.narrow(&mut choice, &service.metadata.uid, pods);
        }
        let Choice { nodes, left_out } = choice;
        let spares = left_out.get(NO_POD).filter(|_| self.prepares_members);
        Members {
            spares: spares.cloned().unwrap_or_default(),
            follows_endpoints: self.follows && pods.endpoints.is_some() && !lists_all,
            gated: pods.gated.clone().unwrap_or_default(),
            refusals: self.refusals.clone(),
            notices: self.notices(service, nodes.len(), pods.is_forbidden),
            nodes,
            left_out,
            outage: None,
        }
    }

    /// Notes on the Service how fast the cloud has turned out to be, if the members depend on that.
    /// Returns whether that is news.
    pub async fn record_speed(&self, handle: &ServiceHandle, job: Duration) -> Result<bool> {
        // Each port may take a job of its own, and the last port has to wait for them all.
        let ports = u32::try_from(handle.service().await.spec.ports.len()).unwrap_or(u32::MAX);
        let is_slow =
            job.saturating_mul(ports) > if self.has_slow_jobs { QUICK_JOB } else { SLOW_JOB };
        let matters =
            self.follows && !self.always_follows && self.health_check == HealthCheck::NodePort;
        if !matters || is_slow == self.has_slow_jobs {
            return Ok(false);
        }
        note(handle, SLOW_JOBS, is_slow.then_some("true")).await.map(|()| true)
    }

    /// Whether fewer requests are lost if every Node stays a member, ready for a pod to arrive.
    fn relies_on_health_check(&self, pods: &Placement) -> bool {
        let is_better = match self.health_check {
            HealthCheck::None => false,
            // Pods that list the gate wait for the cloud, however slow it is.
            HealthCheck::NodePort => self.has_slow_jobs && pods.gated.is_none(),
            HealthCheck::Endpoints => true,
        };
        is_better && self.follows && !self.always_follows
    }

    /// Keeps those that the selector admits and the cloud can use. Karpenter and the autoscaler
    /// exclude a Node before they move its pods, so such a Node stays while no other has an endpoint.
    fn keep_eligible(
        &self,
        choice: &mut Choice,
        usable: impl Fn(Vec<Arc<Node>>) -> Vec<Arc<Node>>,
        pods: &Placement,
    ) {
        choice.keep(|node| !node.is_unmanaged(), "has the label ccm.k8s.rs/unmanaged");
        let is_selected = |node: &Node| self.selector.matches(&node.metadata);
        choice.keep(is_selected, "does not match the annotation ccm.k8s.rs/node-selector");
        let may_be_needed = |node: &Arc<Node>| pods.has_endpoint(node) && node.is_leaving();
        if choice.nodes.iter().any(may_be_needed)
            && !usable(choice.nodes.clone()).iter().any(|it| pods.has_endpoint(it))
        {
            for node in choice.nodes.iter_mut().filter(|node| may_be_needed(node)) {
                *node = Arc::new(node.readmitted());
            }
        }
        choice.select(usable, why_unusable);
    }

    /// Narrows the provider's choice, but never to Nodes that are less likely to serve than one
    /// that is left out.
    fn narrow(&self, choice: &mut Choice, uid: &str, pods: &Placement) {
        let doubt = |node: &Node| (!node.is_ready(), (self.is_foreign)(&node.spec.provider_id));
        let mut prefer = |is_wanted: &dyn Fn(&Node) -> bool, why| {
            if choice.nodes.iter().all(|node| is_wanted(node)) {
                return;
            }
            let least = choice.nodes.iter().map(|node| doubt(node)).min();
            if choice.nodes.iter().any(|node| is_wanted(node) && Some(doubt(node)) == least) {
                choice.keep(is_wanted, why);
            }
        };
        if self.drains {
            prefer(&|node| !node.has_taint(Node::SHUTDOWN), "has a stopped machine");
            let is_needed = |node: &Node| self.is_local && pods.may_have_pod(node);
            prefer(&|node| !node.is_leaving() || is_needed(node), DRAINED);
        }
        // A Node with no pod cannot serve a Local Service, however sound it is.
        if self.follows && choice.nodes.iter().any(|node| pods.may_have_pod(node)) {
            choice.keep(|node| pods.may_have_pod(node), NO_POD);
        }
        let any_will_do = !self.is_local || (self.follows && pods.endpoints.is_some());
        if any_will_do && choice.nodes.len() > self.limit {
            let subset = |nodes| subset::choose(uid, nodes, self.limit, doubt);
            choice.select(subset, |_| "is beyond the limit on members");
        }
    }

    fn notices(&self, service: &Service, members: usize, is_forbidden: bool) -> Vec<Notice> {
        let (unused, why) = match (self.uses_members, self.is_local) {
            (false, _) => (&ANNOTATIONS[..], "this cloud's load balancers have no members"),
            (true, true) => (&[MAX_MEMBERS][..], "externalTrafficPolicy is Local"),
            (true, false) => (&[FOLLOW][..], "externalTrafficPolicy is not Local"),
        };
        let ignored = unused.iter().filter(|it| it.get(&service.metadata).is_some()).map(|it| {
            let message = format!("Annotation {} has no effect, since {why}", it.name());
            Notice::warning("AnnotationIgnored", message)
        });
        let mut notices: Vec<Notice> = ignored.collect();
        // Under the defaults, the log and `check` say this once for all Services.
        if self.always_follows && is_forbidden {
            let message = "The controller may not watch EndpointSlices, so Nodes with no endpoint \
                 stay members; grant it list and watch on endpointslices.discovery.k8s.io";
            notices.push(Notice::warning("EndpointsForbidden", message));
        }
        if members > self.limit {
            let message = format!(
                "More Nodes are eligible than the cloud's limit of {}; set the annotation {} to \
                 \"true\", so that only those with an endpoint are listed",
                self.limit,
                FOLLOW.name()
            );
            notices.push(Notice::warning("TooManyMembers", message));
        }
        notices
    }
}

/// The text of the selector that chooses the members, which is an earlier one after a typo.
pub(crate) fn selector_in_force(service: &Service) -> Option<&str> {
    let text = NODE_SELECTOR.get(&service.metadata)?;
    text.parse::<Selector>().map_or(SERVED_SELECTOR.get(&service.metadata), |_| Some(text))
}

/// Notes the Service's selector on it, so that a later typo does not make every Node a member.
pub(super) async fn record_selector(handle: &ServiceHandle) -> Result<()> {
    let service = handle.service().await;
    match selector_in_force(&service) {
        text if text == NODE_SELECTOR.get(&service.metadata) => {
            note(handle, SERVED_SELECTOR, text).await
        }
        _ => Ok(()),
    }
}

async fn note(handle: &ServiceHandle, annotation: Annotation, value: Option<&str>) -> Result<()> {
    record::write(handle, [(annotation.name().to_owned(), value.map(str::to_owned))].into()).await
}

/// A provider gives no reason for leaving a Node out, so this names what sets the Node apart.
fn why_unusable(node: &Node) -> &'static str {
    match () {
        () if node.metadata.is_terminating() => "is being deleted",
        () if node.has_exclusion_label() => {
            "has the label node.kubernetes.io/exclude-from-external-load-balancers"
        }
        () if node.is_excluded_from_load_balancers() => DRAINED,
        () if node.is_uninitialized() => "waits for a controller to initialise it",
        () if !node.is_ready() => "is not Ready",
        () => "is of no use to this cloud",
    }
}

fn readable<T>(parsed: Result<Option<T>>, refusals: &mut Vec<Error>) -> Option<T> {
    parsed.map_err(|error| refusals.push(error)).ok().flatten()
}

/// Whether any rule for members could see a difference. A heartbeat makes none.
pub(super) fn may_differ(old: &Node, new: &Node) -> bool {
    old.spec != new.spec
        || old.status != new.status
        || old.metadata.labels != new.metadata.labels
        || old.metadata.deletion_timestamp != new.metadata.deletion_timestamp
}
