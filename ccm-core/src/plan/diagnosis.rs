//! How a Service stands. The condition, the events, the metrics and the commands all show this.

use std::fmt::Display;

use serde::Serialize;

use crate::error::{Error, ErrorKind};
use crate::text::one_line;

pub(crate) const INVALID_CONFIGURATION: &str = "InvalidConfiguration";

/// One part of a request's way, from the client inward.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Hop {
    /// The address, and who owns it.
    Address,
    /// The Node that announces the address, on a cloud that carries no traffic.
    Announcer,
    /// The load balancer as a whole, when no other part is to blame.
    LoadBalancer,
    /// The ports that it listens on.
    Ports,
    /// The clients that it admits.
    Ranges,
    /// The Nodes that it forwards to.
    Members,
    /// The pods behind those.
    Endpoints,
}

/// Why a Service is not Ready, and what to do about it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Diagnosis {
    /// The part that `status` marks.
    pub hop: Hop,
    /// The reason of the condition and the label of the metric, in UpperCamelCase.
    pub reason: String,
    /// The cause, and then the remedy.
    pub message: String,
    /// Whether traffic is known not to flow. A refusal may leave the rest of a Service served.
    #[serde(skip)]
    pub(crate) is_outage: bool,
}

impl Diagnosis {
    /// Says that traffic cannot flow: see [`Plan::with_outages`](crate::Plan::with_outages).
    pub fn outage(hop: Hop, reason: &str, cause: impl Display, remedy: impl Display) -> Self {
        Self { hop, is_outage: true, ..Self::new(reason, format!("{cause}; {remedy}")) }
    }

    /// A condition records no hop, so that follows from the reason.
    pub(crate) fn new(reason: &str, message: impl Into<String>) -> Self {
        let hop = match reason {
            "AddressLost" | "PoolExhausted" => Hop::Address,
            "PortConflict" => Hop::Ports,
            "NoEligibleNodes" | "MembersMissing" => Hop::Members,
            "NotAnnounced" => Hop::Announcer,
            "NoReadyPod" => Hop::Endpoints,
            _ => Hop::LoadBalancer,
        };
        Self { hop, reason: reason.into(), message: one_line(message.into()), is_outage: false }
    }

    pub(crate) fn of(error: &Error) -> Self {
        let reason = match error.kind() {
            ErrorKind::Invalid => INVALID_CONFIGURATION,
            ErrorKind::Denied => "AccessDenied",
            ErrorKind::Throttled => "Throttled",
            ErrorKind::Transient | ErrorKind::Conflict => "CloudError",
        };
        Self::new(error.reason.unwrap_or(reason), error.to_string())
    }

    /// Both, under the reason of the first.
    pub(crate) fn and(self, next: Self) -> Self {
        let message = format!("{}; {}", self.message, next.message);
        Self { message, is_outage: self.is_outage || next.is_outage, ..self }
    }
}
