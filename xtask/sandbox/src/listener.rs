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
    /// More lines of its section in an HAProxy's file.
    pub directives: Vec<String>,
    /// Whether it ends TLS.
    pub ends_tls: bool,
}

/// The socket lets HAProxy start with no listener.
const HAPROXY_DEFAULTS: &str = "\
global
  maxconn 4096
  stats socket /run/haproxy.sock
defaults
  mode tcp
  retries 3
  option redispatch
  timeout connect 5s
  timeout client 50s
  timeout server 50s
";

/// An HAProxy's file, with the settings of CloudStack's virtual router and of Rancher's balancers.
/// `certificate` is the path of a PEM file.
pub fn haproxy_config(listeners: &[Listener], certificate: &str) -> String {
    let mut lines = vec![HAPROXY_DEFAULTS.to_owned()];
    for listener in listeners.iter().filter(|listener| !listener.is_udp) {
        let (address, balance) =
            (listener.address, if listener.is_sticky { "source" } else { "roundrobin" });
        let tls = if listener.ends_tls { format!(" ssl crt {certificate}") } else { String::new() };
        let has_cookie = listener.directives.iter().any(|line| line.starts_with("cookie"));
        lines.push(format!("listen {address}\n  bind {address}{tls}\n  balance {balance}"));
        lines.extend(
            (has_cookie || listener.ends_tls).then(|| "  mode http\n  option httpclose".to_owned()),
        );
        lines.extend(listener.directives.iter().map(|line| format!("  {line}")));
        let check = if listener.check.is_some() { " check" } else { "" };
        let header = if listener.sends_proxy_header { " send-proxy" } else { "" };
        for target in &listener.targets {
            let cookie =
                if has_cookie { format!(" cookie {}", target.ip()) } else { String::new() };
            lines.push(format!("  server {target} {target}{check}{header}{cookie}"));
        }
    }
    lines.join("\n") + "\n"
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
