//! What a plan hands to its apply.

use ccm_core::Ingress;

use super::desired::Desired;
use super::round::Round;
use super::sweep::Sweep;
use crate::api::wire::{Balancer, Links};

pub struct Change {
    pub(super) round: Round,
    pub(super) work: Work,
}

pub enum Work {
    Create {
        stack: Option<String>,
        image: String,
        ports: Vec<String>,
    },
    Update {
        desired: Desired,
        balancer: Box<Balancer>,
    },
    /// Cattle is at work on our last write, for this reason.
    Wait(String),
    /// The balancer serves at `ingress`, and has left external services behind.
    Tidy {
        sweep: Sweep,
        ingress: Vec<Ingress>,
    },
    Delete {
        balancer: Option<Links>,
        sweep: Sweep,
    },
}
