//! The annotations that bear on the members.

use crate::config::Annotation;

pub(super) const NODE_SELECTOR: Annotation = Annotation::new(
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
    "The last valid `node-selector`. The controller goes on using it while the present one is invalid",
);

pub(super) const DRAIN: Annotation = Annotation::new(
    "ccm.k8s.rs/drain-cordoned-nodes",
    "boolean",
    "`--drain-cordoned-nodes`",
    "Take cordoned Nodes, Nodes that are being removed and stopped machines out of this load balancer",
)
.changing_in_place();

pub(super) const FOLLOW: Annotation = Annotation::new(
    "ccm.k8s.rs/follow-endpoints",
    "boolean",
    "`--follow-endpoints`",
    "Under `externalTrafficPolicy: Local`, only Nodes with a pod are members",
)
.changing_in_place();

pub(super) const MAX_MEMBERS: Annotation = Annotation::new(
    "ccm.k8s.rs/max-members",
    "number; 0 for the cloud's limit",
    "`--max-members`",
    "Under `externalTrafficPolicy: Cluster`, no more Nodes than this are members",
)
.changing_in_place();

/// Services hold it, so it never changes.
pub(super) const SLOW_JOBS: Annotation = Annotation::new(
    "ccm.k8s.rs/slow-jobs",
    "`true`",
    "written by the controller",
    "The cloud changes members too slowly to follow this Service's pods, so every Node is a member",
);

/// Those that the controller writes.
pub(crate) const RECORDS: [Annotation; 2] = [SERVED_SELECTOR, SLOW_JOBS];
pub(crate) const ANNOTATIONS: [Annotation; 6] =
    [NODE_SELECTOR, DRAIN, FOLLOW, MAX_MEMBERS, SERVED_SELECTOR, SLOW_JOBS];
