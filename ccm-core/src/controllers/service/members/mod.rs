//! Which Nodes a load balancer sends traffic to, and when that has changed.

mod subset;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Duration;

use crate::cluster::endpoints::NodeNames;
use crate::config::{Annotation, parse_bool};
use crate::hash::hash;
use crate::{
    Error, Flags, Node, Notice, Permission, Result, Selector, Service, ServiceHandle, Traits,
};

/// Changes of the Nodes are acted on once there has been none for this long, and changes of
/// endpoints this long after the first.
pub(super) const QUIET: Duration = Duration::from_millis(500);
/// Nodes that keep changing delay the members by no more than this.
pub(super) const LONGEST_DELAY: Duration = Duration::from_secs(5);

const NODE_SELECTOR: Annotation = Annotation::new(
    "ccm.k8s.rs/node-selector",
    "label selector",
    "every Node",
    "Only Nodes whose labels match every entry are members",
);

/// Services hold it, so it never changes.
pub(super) const SERVED_SELECTOR: Annotation = Annotation::new(
    "ccm.k8s.rs/served-node-selector",
    "label selector",
    "written by the controller",
    "The last `node-selector` that could be read. It holds while the present one cannot",
);

const DRAIN: Annotation = Annotation::new(
    "ccm.k8s.rs/drain-cordoned-nodes",
    "boolean",
    "`--drain-cordoned-nodes`",
    "Cordoned Nodes and stopped machines leave the members",
);

const FOLLOW: Annotation = Annotation::new(
    "ccm.k8s.rs/follow-endpoints",
    "boolean",
    "`--follow-endpoints`",
    "Under `externalTrafficPolicy: Local`, only Nodes with a ready endpoint are members",
);

const MAX_MEMBERS: Annotation = Annotation::new(
    "ccm.k8s.rs/max-members",
    "number; 0 for the cloud's limit",
    "`--max-members`",
    "Under `externalTrafficPolicy: Cluster`, no more Nodes than this are members",
);

pub(crate) const ANNOTATIONS: [Annotation; 5] =
    [NODE_SELECTOR, SERVED_SELECTOR, DRAIN, FOLLOW, MAX_MEMBERS];

/// What a Service needs if it [depends on its endpoints](Policy::needs_endpoints).
pub(crate) const WATCH_ENDPOINTS: Permission =
    Permission::new(&["list", "watch"], "discovery.k8s.io", "endpointslices")
        .optional("a Service with externalTrafficPolicy: Local lists every Node");

/// The members of one load balancer, and what the Service's owner should know about them.
#[derive(Default)]
pub(crate) struct Members {
    pub nodes: Vec<Arc<Node>>,
    pub follows_endpoints: bool,
    pub refusals: Vec<Error>,
    pub notices: Vec<Notice>,
}

impl Members {
    /// Equal for two choices that a load balancer cannot tell apart.
    pub fn digest(&self) -> u64 {
        self.nodes.iter().fold(0, |digest, node| {
            hash(&(digest, node.name(), &node.spec.provider_id, &node.status.addresses))
        })
    }
}

/// What the flags and a Service's annotations say about its members.
pub(crate) struct Policy {
    uses_members: bool,
    is_foreign: fn(&str) -> bool,
    selector: Selector,
    is_local: bool,
    drains: bool,
    follows: bool,
    limit: usize,
    /// The annotations that cannot be read. The members still follow the Nodes, by the last
    /// selector that could be read and by the flags.
    pub refusals: Vec<Error>,
}

impl Policy {
    pub fn of(service: &Service, flags: &Flags, traits: Traits) -> Self {
        let (meta, is_local) = (&service.metadata, service.spec.external_traffic_policy == "Local");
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
        let selector = NODE_SELECTOR.parse(meta, str::parse).or_else(|error| {
            refusals.push(error);
            SERVED_SELECTOR.parse(meta, str::parse)
        });
        Self {
            uses_members: traits.uses_members,
            is_foreign: traits.is_foreign,
            selector: selector.ok().flatten().unwrap_or_default(),
            is_local,
            drains,
            follows,
            // A Node that is left out would take its pods out of a Local Service.
            limit: if is_local || asked == 0 { cloud_limit.max(asked) } else { asked },
            refusals,
        }
    }

    /// Whether the members depend on the Service's endpoints.
    pub fn needs_endpoints(&self) -> bool {
        self.uses_members && self.is_local && (self.drains || self.follows)
    }

    pub fn admits(&self, node: &Node) -> bool {
        !node.is_unmanaged() && self.selector.matches(&node.metadata)
    }

    /// `eligible` is not called for a cloud that has no use for members. `endpoints` are the Nodes
    /// that have one, if they are known, and `is_forbidden` says that we may not watch them.
    pub fn choose(
        &self,
        service: &Service,
        eligible: impl FnOnce() -> Vec<Arc<Node>>,
        endpoints: Option<&NodeNames>,
        is_forbidden: bool,
    ) -> Members {
        let nodes = match self.uses_members {
            true => self.narrow(&service.metadata.uid, eligible(), endpoints),
            false => Vec::new(),
        };
        let notices = self.notices(service, nodes.len(), is_forbidden);
        let (follows_endpoints, refusals) = (self.follows && !is_forbidden, self.refusals.clone());
        Members { nodes, follows_endpoints, refusals, notices }
    }

    /// Narrows the provider's choice, but never to Nodes that are less likely to serve than one
    /// that is left out. `endpoints` is `None` if unknown.
    fn narrow(
        &self,
        uid: &str,
        mut nodes: Vec<Arc<Node>>,
        endpoints: Option<&NodeNames>,
    ) -> Vec<Arc<Node>> {
        let doubt = |node: &Node| (!node.is_ready(), (self.is_foreign)(&node.spec.provider_id));
        let mut prefer = |is_wanted: &dyn Fn(&Node) -> bool| {
            let least = nodes.iter().map(|node| doubt(node)).min();
            if nodes.iter().any(|node| is_wanted(node) && Some(doubt(node)) == least) {
                nodes.retain(|node| is_wanted(node));
            }
        };
        let may_have_endpoint = |node: &Node| endpoints.is_none_or(|it| it.contains(node.name()));
        if self.drains {
            prefer(&|node| !node.has_taint(Node::SHUTDOWN));
            prefer(&|node| !node.spec.unschedulable || (self.is_local && may_have_endpoint(node)));
        }
        // A Node with no endpoint cannot serve a Local Service, however sound it is.
        if self.follows && nodes.iter().any(|node| may_have_endpoint(node)) {
            nodes.retain(|node| may_have_endpoint(node));
        }
        let any_will_do = !self.is_local || (self.follows && endpoints.is_some());
        if any_will_do { subset::choose(uid, nodes, self.limit, doubt) } else { nodes }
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
        if self.needs_endpoints() && is_forbidden {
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
        if members == 0 && self.uses_members {
            let message = "No Node is eligible to receive its traffic";
            notices.push(Notice::warning("UnAvailableLoadBalancer", message));
        }
        notices
    }
}

/// Notes the Service's selector on it, so that a later typo does not make every Node a member.
pub(super) async fn record_selector(handle: &ServiceHandle) -> Result<()> {
    match NODE_SELECTOR.get(&handle.service().await.metadata) {
        Some(text) if text.parse::<Selector>().is_err() => Ok(()),
        text => handle.annotate(&[(SERVED_SELECTOR.name(), text)]).await,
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
