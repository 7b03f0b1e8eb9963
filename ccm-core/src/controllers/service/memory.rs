//! What is remembered of a Service between reconciles, in order to report on it. Losing it costs a
//! plan, or repeats an event.

use std::sync::Weak;

use tokio::time::Instant;

use super::damper::Damper;
use super::fingerprint::Fingerprint;
use crate::{Cloud, Diagnosis, Notice};

/// Why the cloud is being changed, which picks the events.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Cause {
    /// The Service is new or was edited.
    Edit,
    /// The cloud changed under a Service that was ready.
    Drift,
    Members,
    Deletion,
}

/// What has happened to the Service since the last reconcile.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Difference {
    None,
    /// This process has not reconciled it before.
    Unseen,
    /// Its owner has edited it, or the cloud-config has been reloaded.
    Edited,
    /// The program that announces its address has written it.
    Announced,
    /// Another program changed what only we should write.
    Overwritten,
}

#[derive(Default)]
pub(super) struct Memory {
    /// The Service as the last reconcile left it, by which the echo of our own writes is known.
    pub seen: Option<Fingerprint>,
    /// The digest of the members that the last reconcile had.
    pub members: Option<u64>,
    /// Why those can carry no traffic, which holds whether or not the cloud can be read.
    pub outage: Option<Box<Diagnosis>>,
    /// How many changes of Nodes and endpoints there had been when those were chosen.
    pub members_as_of: u64,
    /// The digest of the members that the cloud has, while no others are on their way.
    pub applied_members: Option<u64>,
    /// Whether a Node had the Service's address at the last reconcile.
    pub is_on_node: bool,
    pub cloud: Weak<Cloud>,
    /// When this process first saw the Service, if another had worked on it before.
    pub inherited_at: Option<Instant>,
    /// Why the load balancer may not match the Service, until it does again.
    pub cause: Option<Cause>,
    /// When the work for that cause was queued, once an event has told of it.
    pub began_at: Option<Instant>,
    /// Whether this process has seen the load balancer match the Service. Until then, a difference
    /// may come from an edit that was made while no controller ran.
    pub has_matched: bool,
    /// Whether we, and not another program, wrote the addresses in the status.
    pub writes_addresses: bool,
    /// The Node that announces the address, if the last plan named one.
    pub announcer: Option<String>,
    /// The notices of the last plan, which are not repeated. `None` before the first plan.
    pub notices: Option<Vec<Notice>>,
    /// When the condition should next say what we are waiting for.
    pub explain_at: Option<Instant>,
    pub status_repairs: Damper<1>,
}

impl Memory {
    pub fn difference(&self, now: Fingerprint, cloud: &Cloud) -> Difference {
        match self.seen {
            None => Difference::Unseen,
            Some(seen) if seen.request != now.request => Difference::Edited,
            Some(_) if !std::ptr::eq(self.cloud.as_ptr(), cloud) => Difference::Edited,
            Some(seen) if seen == now => Difference::None,
            Some(seen) if seen.bookkeeping != now.bookkeeping => Difference::Overwritten,
            Some(_) if self.writes_addresses && self.cause.is_none() => Difference::Overwritten,
            Some(_) => Difference::Announced,
        }
    }

    /// Changes the cause. The events for a repair are those for an edit, so they are not repeated.
    pub fn set_cause(&mut self, cause: Cause) {
        let earlier = self.cause.replace(cause);
        if earlier != Some(cause) && (earlier, cause) != (Some(Cause::Drift), Cause::Edit) {
            self.began_at = None;
        }
    }
}
