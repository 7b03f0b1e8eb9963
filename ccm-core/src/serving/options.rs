//! The servers' flags, and their validation.

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;

use crate::{Flag, Flags, Problems, Result};

#[rustfmt::skip]
pub(crate) const FLAGS: &[Flag] = &[
    Flag::integer("secure-port", "10258", "Port for health checks and metrics over HTTPS; 0 for none"),
    Flag::text("bind-address", "0.0.0.0", "Address to serve --secure-port on; 0.0.0.0 means every IPv4 and IPv6 address"),
    Flag::text("metrics-address", "", "host:port for metrics over plain HTTP, open to all; empty for none"),
    Flag::text("tls-cert-file", "", "Path of the certificate to serve; reloaded when it changes").advanced(),
    Flag::text("tls-private-key-file", "", "Path of the key for --tls-cert-file").advanced(),
    Flag::text("cert-dir", "", "Folder of the self-signed certificate, which otherwise stays in memory").advanced(),
    Flag::text("tls-min-version", "", "VersionTLS12 or VersionTLS13; nothing below 1.2 is ever offered").advanced(),
    Flag::list("tls-cipher-suites", "", "The TLS 1.2 cipher suites to offer, by their IANA names").advanced(),
    Flag::boolean("disable-http2-serving", "false", "Offer HTTP/1.1 only").advanced(),
    Flag::boolean("permit-port-sharing", "false", "Let other processes bind the port (SO_REUSEPORT)").advanced(),
    Flag::boolean("permit-address-sharing", "true", "Bind the port while old connections are closing (SO_REUSEADDR); always on").advanced(),
    Flag::text("client-ca-file", "", "Path of the CAs for client certificates, in place of the cluster's").advanced(),
    Flag::text("authentication-kubeconfig", "", "Kubeconfig for TokenReviews, in place of the pod's account").advanced(),
    Flag::boolean("authentication-skip-lookup", "false", "Do not read the cluster's client CA").advanced(),
    Flag::boolean("authentication-tolerate-lookup-failure", "false", "Start even if the cluster's client CA may not be read").advanced(),
    Flag::text("requestheader-client-ca-file", "", "Acts like --authentication-tolerate-lookup-failure, as in Go. The file is not read").advanced(),
    Flag::duration("authentication-token-webhook-cache-ttl", "10s", "How long the result of checking a caller's token is cached").advanced(),
    Flag::text("authorization-kubeconfig", "", "Kubeconfig for access reviews, in place of the pod's account").advanced(),
    Flag::list("authorization-always-allow-paths", "/healthz,/readyz,/livez", "Paths that anyone may read; a * at the end matches the rest of a path").advanced(),
    Flag::duration("authorization-webhook-cache-authorized-ttl", "10s", "How long it is cached that a caller may read a path").advanced(),
    Flag::duration("authorization-webhook-cache-unauthorized-ttl", "10s", "How long it is cached that a caller may not read a path").advanced(),
    Flag::text("tls-sni-cert-key", "", "").ignored(),
    Flag::list("tls-curve-preferences", "", "").ignored(),
    Flag::integer("http2-max-streams-per-connection", "0", "").ignored(),
    Flag::list("requestheader-allowed-names", "", "").ignored(),
    Flag::list("requestheader-username-headers", "", "").ignored(),
    Flag::list("requestheader-uid-headers", "", "").ignored(),
    Flag::list("requestheader-group-headers", "", "").ignored(),
    Flag::list("requestheader-extra-headers-prefix", "", "").ignored(),
];

/// Where the servers listen. The other flags are read where they are used.
#[derive(Clone, Debug)]
pub(crate) struct Options {
    pub(super) secure: Option<SocketAddr>,
    /// `host:port`, where the host may be a name.
    pub(super) metrics_address: Option<String>,
}

impl Options {
    /// Checks every flag of the servers. It reads no file.
    pub(crate) fn from_flags(flags: &Flags) -> Result<Self> {
        crate::host::if_simulated!(_ => Ok(Self { secure: None, metrics_address: None }));
        let mut problems = Problems::default();
        let (ip, port) = (flags.text("bind-address"), flags.integer("secure-port"));
        let not_ip = |_| format!("--bind-address: {ip:?} is not an IP address");
        let ip = problems.keep(ip.trim().parse::<IpAddr>().map_err(not_ip));
        let not_port = |_| format!("--secure-port: {port} is not between 0 and 65535");
        let port = problems.keep(u16::try_from(port).map_err(not_port));
        for path in flags.list("authorization-always-allow-paths") {
            if path.strip_suffix('*').unwrap_or(path).contains('*') {
                problems.add(format!(
                    "--authorization-always-allow-paths: {path:?} may have a * only at its end"
                ));
            }
        }
        if path(flags, "tls-cert-file").is_some() != path(flags, "tls-private-key-file").is_some() {
            problems.add(
                "--tls-cert-file and --tls-private-key-file go together; give both or neither",
            );
        }
        let version = flags.text("tls-min-version");
        if !["", "VersionTLS10", "VersionTLS11", "VersionTLS12", "VersionTLS13"].contains(&version)
        {
            problems.add(format!(
                "--tls-min-version: {version:?} is unknown; write VersionTLS12 or VersionTLS13"
            ));
        }
        let metrics_address =
            problems.keep(metrics_address(flags.text("metrics-address"))).flatten();
        let secure = ip.zip(port.filter(|&port| port != 0)).map(SocketAddr::from);
        problems.finish().map(|()| Self { secure, metrics_address })
    }
}

/// The value of a flag that names a file, if it is given.
pub(super) fn path(flags: &Flags, name: &str) -> Option<PathBuf> {
    Some(flags.text(name)).filter(|path| !path.is_empty()).map(PathBuf::from)
}

/// Go's form, in which the host may be left out. `0` is controller-runtime's word for "none".
fn metrics_address(text: &str) -> Result<Option<String>, String> {
    match text.rsplit_once(':').map(|(host, port)| (host, port.parse::<u16>())) {
        None if matches!(text, "" | "0") => Ok(None),
        Some(("", Ok(port))) => Ok(Some(format!("0.0.0.0:{port}"))),
        Some((_, Ok(_))) => Ok(Some(text.to_owned())),
        _ => Err(format!(
            "--metrics-address: {text:?} has no valid port; write one such as :9090 or 127.0.0.1:9090"
        )),
    }
}
