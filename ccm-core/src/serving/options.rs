//! The servers' flags, and their validation.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::PathBuf;

use super::authorization::OpenPaths;
use super::certificate::{Files, Source};
use super::{authentication, authorization, tls};
use crate::{Flag, Flags, Problems, Result};

#[rustfmt::skip]
pub(crate) const FLAGS: &[Flag] = &[
    Flag::integer("secure-port", "10258", "Port for health checks and metrics over HTTPS; 0 for none"),
    Flag::text("bind-address", "0.0.0.0", "Address of that port; 0.0.0.0 is every address of both families"),
    Flag::text("metrics-address", "", "host:port for metrics over plain HTTP, open to all; empty for none"),
    Flag::text("tls-cert-file", "", "Path of the certificate to serve; reloaded when it changes").advanced(),
    Flag::text("tls-private-key-file", "", "Path of that certificate's key").advanced(),
    Flag::text("cert-dir", "", "Folder of the self-signed certificate, which otherwise stays in memory").advanced(),
    Flag::text("tls-min-version", "", "VersionTLS12 or VersionTLS13; nothing below 1.2 is ever offered").advanced(),
    Flag::list("tls-cipher-suites", "", "The TLS 1.2 cipher suites to offer, by their IANA names").advanced(),
    Flag::boolean("disable-http2-serving", "false", "Offer HTTP/1.1 only").advanced(),
    Flag::boolean("permit-port-sharing", "false", "Let other processes bind the port (SO_REUSEPORT)").advanced(),
    Flag::boolean("permit-address-sharing", "true", "Bind despite lingering connections; always on").advanced(),
    Flag::text("client-ca-file", "", "Path of the CAs for client certificates, in place of the cluster's").advanced(),
    Flag::text("authentication-kubeconfig", "", "Kubeconfig for TokenReviews, in place of the pod's account").advanced(),
    Flag::boolean("authentication-skip-lookup", "false", "Do not read the cluster's client CA").advanced(),
    Flag::boolean("authentication-tolerate-lookup-failure", "false", "Run although that read is refused").advanced(),
    Flag::duration("authentication-token-webhook-cache-ttl", "10s", "How long a token's review is kept").advanced(),
    Flag::text("authorization-kubeconfig", "", "Kubeconfig for access reviews, in place of the pod's account").advanced(),
    Flag::list("authorization-always-allow-paths", "/healthz,/readyz,/livez", "Paths open to all; a last * matches anything").advanced(),
    Flag::duration("authorization-webhook-cache-authorized-ttl", "10s", "How long a permission is kept").advanced(),
    Flag::duration("authorization-webhook-cache-unauthorized-ttl", "10s", "How long a refusal is kept").advanced(),
    Flag::text("tls-sni-cert-key", "", "").ignored(),
    Flag::list("tls-curve-preferences", "", "").ignored(),
    Flag::integer("http2-max-streams-per-connection", "0", "").ignored(),
    Flag::text("requestheader-client-ca-file", "", "").ignored(),
    Flag::list("requestheader-allowed-names", "", "").ignored(),
    Flag::list("requestheader-username-headers", "", "").ignored(),
    Flag::list("requestheader-uid-headers", "", "").ignored(),
    Flag::list("requestheader-group-headers", "", "").ignored(),
    Flag::list("requestheader-extra-headers-prefix", "", "").ignored(),
];

#[derive(Clone, Debug)]
pub(crate) struct Options {
    pub(super) secure: Option<Secure>,
    /// `host:port`, where the host may be a name.
    pub(super) metrics_address: Option<String>,
}

#[derive(Clone, Debug)]
pub(super) struct Secure {
    pub(super) address: SocketAddr,
    pub(super) share_port: bool,
    pub(super) tls: tls::Options,
    pub(super) authentication: authentication::Options,
    pub(super) authorization: authorization::Options,
}

impl Options {
    /// Reads no file, so the subcommands can run on a machine that has none of them.
    pub(crate) fn from_flags(flags: &Flags) -> Result<Self> {
        crate::host::if_simulated!(_ => Ok(Self { secure: None, metrics_address: None }));
        let mut problems = Problems::default();
        let secure =
            Secure::from_flags(flags, &mut problems).filter(|secure| secure.address.port() != 0);
        let metrics_address =
            problems.keep(metrics_address(flags.text("metrics-address"))).flatten();
        problems.finish()?;
        Ok(Self { secure, metrics_address })
    }
}

impl Secure {
    fn from_flags(flags: &Flags, problems: &mut Problems) -> Option<Self> {
        let (ip, port) = (flags.text("bind-address"), flags.integer("secure-port"));
        let ip = ip
            .trim()
            .parse::<IpAddr>()
            .map_err(|_| format!("--bind-address: {ip:?} is not an IP address"));
        let port = u16::try_from(port)
            .map_err(|_| format!("--secure-port: {port} is not between 0 and 65535"));
        let open_paths = OpenPaths::parse(flags.list("authorization-always-allow-paths"))
            .map_err(|why| format!("--authorization-always-allow-paths: {why}"));
        let (ip, port, open_paths) =
            (problems.keep(ip), problems.keep(port), problems.keep(open_paths));
        let certificate = problems.keep(certificate(flags));
        let only_tls13 = problems.keep(only_tls13(flags.text("tls-min-version")));
        Some(Self {
            address: SocketAddr::new(ip?, port?),
            share_port: flags.boolean("permit-port-sharing"),
            tls: tls::Options {
                certificate: certificate?,
                only_tls13: only_tls13?,
                cipher_suites: flags.list("tls-cipher-suites").to_vec(),
                http2: !flags.boolean("disable-http2-serving"),
            },
            authentication: authentication::Options {
                kubeconfig: flags.text("authentication-kubeconfig").into(),
                client_ca_file: path(flags, "client-ca-file"),
                skip_lookup: flags.boolean("authentication-skip-lookup"),
                // Go insists on the ConfigMap only for the front proxy's CA, so it runs when given that.
                tolerate_lookup_failure: flags.boolean("authentication-tolerate-lookup-failure")
                    || path(flags, "requestheader-client-ca-file").is_some(),
                token_ttl: flags.duration("authentication-token-webhook-cache-ttl"),
            },
            authorization: authorization::Options {
                kubeconfig: flags.text("authorization-kubeconfig").into(),
                open_paths: open_paths?,
                allowed_ttl: flags.duration("authorization-webhook-cache-authorized-ttl"),
                denied_ttl: flags.duration("authorization-webhook-cache-unauthorized-ttl"),
            },
        })
    }
}

fn path(flags: &Flags, name: &str) -> Option<PathBuf> {
    Some(flags.text(name)).filter(|path| !path.is_empty()).map(PathBuf::from)
}

fn certificate(flags: &Flags) -> Result<Source, &'static str> {
    match (path(flags, "tls-cert-file"), path(flags, "tls-private-key-file")) {
        (Some(certificate), Some(key)) => Ok(Source::Files(Files { certificate, key })),
        (None, None) => Ok(path(flags, "cert-dir").map_or(Source::Memory, Source::Directory)),
        _ => Err("--tls-cert-file and --tls-private-key-file go together; give both or neither"),
    }
}

fn only_tls13(version: &str) -> Result<bool, String> {
    match version {
        "" | "VersionTLS10" | "VersionTLS11" | "VersionTLS12" => Ok(false),
        "VersionTLS13" => Ok(true),
        _ => Err(format!(
            "--tls-min-version: {version:?} is unknown; write VersionTLS12 or VersionTLS13"
        )),
    }
}

/// Go's form, in which the host may be left out. `0` is controller-runtime's word for "none".
fn metrics_address(text: &str) -> Result<Option<String>, String> {
    match text.rsplit_once(':').map(|(host, port)| (host, port.parse::<u16>())) {
        None if matches!(text, "" | "0") => Ok(None),
        Some(("", Ok(port))) => {
            Ok(Some(SocketAddr::from((Ipv4Addr::UNSPECIFIED, port)).to_string()))
        }
        Some((_, Ok(_))) => Ok(Some(text.to_owned())),
        _ => Err(format!(
            "--metrics-address: {text:?} has no valid port; write one such as :9090 or 127.0.0.1:9090"
        )),
    }
}
