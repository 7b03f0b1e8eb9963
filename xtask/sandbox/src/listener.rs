//! What a simulated load balancer does with packets, from which a real data path can be made.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::time::Duration;

/// One port of a load balancer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Listener {
    /// Where clients connect.
    pub address: SocketAddr,
    /// Otherwise it is TCP.
    pub is_udp: bool,
    /// The CIDRs that may connect: `0.0.0.0/0` if open, none if closed.
    pub sources: BTreeSet<String>,
    /// Where it forwards to.
    pub targets: Vec<SocketAddr>,
    /// Whether a client's address picks the target, in place of a round robin.
    pub is_sticky: bool,
    /// Whether it sends the PROXY protocol.
    pub sends_proxy_header: bool,
    /// With none, every target counts as healthy.
    pub check: Option<HealthCheck>,
}

/// How a load balancer tests its targets.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HealthCheck {
    /// In place of the target's own port.
    pub port: Option<u16>,
    /// Must give status 200. With none, a connection is enough.
    pub path: Option<String>,
    /// The pause between two tests.
    pub interval: Duration,
    /// How long a test may take.
    pub timeout: Duration,
    /// Failures in a row that take a target out.
    pub fall: u64,
    /// Successes in a row that bring it back.
    pub rise: u64,
}

impl HealthCheck {
    /// What HAProxy does for a plain `check`.
    pub const CONNECT: Self = Self {
        port: None,
        path: None,
        interval: Duration::from_secs(2),
        timeout: Duration::from_secs(2),
        fall: 3,
        rise: 2,
    };
}
