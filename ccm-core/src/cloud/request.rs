//! What a provider is asked to observe and to plan for.

use std::sync::Arc;

use ipnet::IpNet;
use tokio::time::Instant;

use super::address::claim::AddressClaim;
use super::orphan::Orphan;
use crate::error::Error;
use crate::object::{Node, Service};
use crate::plan::{Diagnosis, Notice};

/// What the cloud should come to hold.
#[derive(Clone, Copy, Debug)]
pub enum Goal<'a> {
    /// A load balancer for a Service.
    Serve(&'a Desired),
    /// Nothing of this Service. That must not depend on its annotations being valid.
    Delete(&'a Service),
    /// Nothing of an orphan from the [inventory](crate::LoadBalancers::inventory). A named address
    /// may stay, if that is its [`Fate`](crate::Fate).
    Discard(&'a Orphan),
}

impl<'a> Goal<'a> {
    /// The Service, unless the goal concerns an orphan.
    pub fn service(self) -> Option<&'a Service> {
        match self {
            Self::Serve(desired) => Some(&desired.service),
            Self::Delete(service) => Some(service),
            Self::Discard(_) => None,
        }
    }

    /// What is to be served, unless this is a deletion.
    pub fn desired(self) -> Option<&'a Desired> {
        match self {
            Self::Serve(desired) => Some(desired),
            Self::Delete(_) | Self::Discard(_) => None,
        }
    }
}

/// A Service, with all that the core has read from it and from the cluster.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Desired {
    /// The newest known state of the Service.
    pub service: Arc<Service>,
    /// The Nodes to send traffic to, sorted by name.
    pub members: Vec<Arc<Node>>,
    /// The Nodes that become members as soon as they have a pod, sorted by name. It is empty unless
    /// the cloud [prepares members](crate::Traits::prepares_members).
    pub spares: Vec<Arc<Node>>,
    /// Whether every member has a ready endpoint of the Service, as long as any Node has one.
    pub follows_endpoints: bool,
    /// Who may connect, where an empty list means everyone. With `None` the ranges could not be
    /// read, and the load balancer keeps those that it has.
    pub source_ranges: Option<Vec<IpNet>>,
    /// Set if a restriction could not be read. The plan must then open no port and widen no range,
    /// and it refuses with this error if it leaves such a write out, and with [`held_back`] for each
    /// port that it leaves closed.
    pub unread_restriction: Option<Error>,
    /// What the core refuses. A load balancer that exists is kept up all the same.
    pub(crate) refusals: Vec<Error>,
    /// Why no load balancer may be created. For one that exists, this is only a Warning.
    pub(crate) objection: Option<Error>,
    /// Why no traffic can reach a member.
    pub(crate) outage: Option<Diagnosis>,
    pub(crate) notices: Vec<Notice>,
}

/// The refusal that names a port which waits for a [restriction](Desired::unread_restriction).
pub fn held_back(port: u16) -> Error {
    Error::invalid(format!("held back: port {port}"))
}

/// How far an observation may rely on what was read for others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Read {
    /// Every served Service is being checked now, as after a restart, so one listing of all load
    /// balancers pays. If the plan has writes, it is made again from a normal read.
    Routine,
    /// A watch will do, or a listing begun at or after [`Request::since`].
    Normal,
    /// The last plan was [in transition](crate::Plan::in_transition). Read the load balancer anew;
    /// for other things, an older listing that shows our own writes will do.
    Poll,
    /// The last plan rested on something's absence, and this read is to confirm it. No watch will do.
    Direct,
}

/// What to observe and to plan for.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Request<'a> {
    /// What the cloud should come to hold.
    pub goal: Goal<'a>,
    /// How far the observation may rely on what was read for others.
    pub read: Read,
    /// A shared listing begun at or after this is recent enough. It lies after our last write for
    /// the Service.
    pub since: Instant,
    /// This cluster's ID, a UUID. Put it on what you create, and on what you adopt when you write
    /// to it anyway. Find a Service's resources by the Service, never by this mark.
    pub cluster_id: &'a str,
    /// `--cluster-name` as a label value. Where the cloud has room, write it whenever you write a
    /// new ID. It is only for people, so it proves nothing and is never by itself a reason to write.
    pub cluster_name: &'a str,
    /// Whether a missing mark is by itself a reason to write: `--mark-existing`.
    pub marks_existing: bool,
    /// Which named address to look for, on a cloud [that has them](crate::Profile::with_named_addresses).
    pub address: &'a AddressClaim,
    /// Whether the plan is to name the members that the cloud has.
    pub(crate) lists_members: bool,
}
