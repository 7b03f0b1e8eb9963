//! What the cloud holds for one goal.

use std::sync::Arc;

use ccm_core::Result;

use super::desired::Wanted;
use super::security_groups::SecurityGroups;
use crate::api::wire::{Credential, LoadBalancer, PublicIp, Target};

pub(crate) struct Observed {
    /// The name of the load balancer and of its credentials.
    pub name: String,
    pub balancer: Option<LoadBalancer>,
    /// What the Service asks for, unless the goal is a deletion.
    pub wanted: Option<Wanted>,
    /// Whether STACKIT lists the load balancer although reading it gives a 404.
    pub is_only_listed: bool,
    /// The addresses in the Service's status that another load balancer has.
    pub taken: Vec<String>,
    /// Whether STACKIT has refused to update it while its address is ephemeral.
    pub bars_ephemeral_updates: bool,
    /// The error is a 403, which holds up no load balancer while remote write is off.
    pub credentials: Result<Vec<Credential>>,
    /// Those that concern the goal. They are listed only if one may.
    pub public_ips: Result<Vec<PublicIp>>,
    pub targets: Vec<Target>,
    pub security_groups: Arc<SecurityGroups>,
}

impl Observed {
    pub fn public_ip(&self, address: &str) -> Option<&PublicIp> {
        self.public_ips.iter().flatten().find(|it| it.ip == address)
    }
}
