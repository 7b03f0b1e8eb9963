//! What hangs on a rule beside its members: a stickiness policy and a certificate.
//!
//! Reading them costs calls and rights that the Go controller does without. So they are read only
//! for a Service that asks for them, or that has a note of having had them.

use std::collections::{BTreeMap, BTreeSet};

use ccm_core::{Error, Notice, Problems, Protocol, Result, Service};

use super::annotations::{APPLIED, CERTIFICATE, PROXY_PROTOCOL, STICKINESS, TLS_PORTS};
use super::desired::protocol_of;
use super::operation::{Operation, RuleRef, Sequence};
use super::stickiness::Stickiness;
use crate::api::{Api, Certificate, Network, Policies, Policy, Rule, is_uuid};

/// The protocol of a rule that ends TLS.
pub const SSL: &str = "ssl";
/// Tells our policies from a person's. Clouds hold it, so it never changes.
pub const POLICY_NAME: &str = "kubernetes";
const STICKY: &str = "stickiness";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Extras {
    stickiness: Option<Stickiness>,
    certificate: String,
    tls_ports: BTreeSet<u16>,
}

/// What the rules have, by rule id.
#[derive(Default)]
pub struct Attached {
    policies: BTreeMap<String, Vec<Policy>>,
    certificates: BTreeMap<String, String>,
}

fn tls_entry(port: u16) -> String {
    format!("tls:{port}")
}

fn applied(service: &Service) -> impl Iterator<Item = &str> {
    APPLIED.get(&service.metadata).unwrap_or_default().split(',').filter(|entry| !entry.is_empty())
}

impl Extras {
    pub fn of(service: &Service, problems: &mut Problems) -> Self {
        let (meta, ports) = (&service.metadata, &service.spec.ports);
        let stickiness = problems.keep(Stickiness::of(meta)).flatten();
        if stickiness.is_some() && ports.iter().any(|port| port.protocol != Protocol::Tcp) {
            problems.add(format_args!("annotation {} is for TCP ports only", STICKINESS.name()));
        }
        let id = |text: &str| {
            Some(text.trim().to_ascii_lowercase())
                .filter(|id| is_uuid(id))
                .ok_or("it is not the UUID of a certificate")
        };
        let certificate = problems.keep(CERTIFICATE.parse(meta, id)).flatten().unwrap_or_default();
        let mut tls_ports = BTreeSet::new();
        match (CERTIFICATE.get(meta), TLS_PORTS.get(meta)) {
            (None, None) => {}
            (None, Some(_)) => problems.add(format_args!(
                "annotation {} needs {}",
                TLS_PORTS.name(),
                CERTIFICATE.name()
            )),
            (Some(_), _) if PROXY_PROTOCOL.get(meta) == Some("true") => {
                problems.add(format_args!(
                    "a rule that ends TLS cannot send the PROXY protocol; remove {}",
                    PROXY_PROTOCOL.name()
                ));
            }
            (Some(_), listed) => {
                for entry in listed.unwrap_or("443").split(',').map(str::trim) {
                    let mut tcp = ports.iter().filter(|port| port.protocol == Protocol::Tcp);
                    match tcp.find(|port| {
                        entry.parse() == Ok(port.port) || (port.name == entry && !entry.is_empty())
                    }) {
                        Some(port) => _ = tls_ports.insert(port.port),
                        None => problems.add(format_args!(
                            "the Service has no TCP port \"{entry:.20}\" to end TLS on; correct {}",
                            TLS_PORTS.name()
                        )),
                    }
                }
            }
        }
        Self { stickiness, certificate, tls_ports }
    }

    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// Whether a port's rule is to end TLS. One that a person has switched to that goes on doing so.
    pub fn ends_tls(&self, service: &Service, port: u16, present: Option<&Rule>) -> bool {
        let is_by_hand = || {
            present.is_some_and(|rule| protocol_of(rule) == SSL)
                && applied(service).all(|it| it != tls_entry(port))
        };
        self.tls_ports.contains(&port) || is_by_hand()
    }

    /// The value for the note on the Service. While rules are being changed, it holds the `earlier` one too.
    pub fn note(&self, earlier: Option<&Service>) -> Option<String> {
        let own = self
            .stickiness
            .iter()
            .map(|_| STICKY.to_owned())
            .chain(self.tls_ports.iter().copied().map(tls_entry));
        let entries = BTreeSet::from_iter(
            own.chain(earlier.into_iter().flat_map(applied).map(str::to_owned)),
        );
        Some(Vec::from_iter(entries).join(",")).filter(|note| !note.is_empty())
    }

    /// Fails on what the network or the cloud lacks, and reads what the rules have.
    pub async fn observe(
        &self,
        api: &Api,
        service: &Service,
        network: &Network,
        rules: &[Rule],
    ) -> Result<Attached> {
        self.stickiness.iter().try_for_each(|it| it.check_offered(network))?;
        if !self.tls_ports.is_empty()
            && !network.lb_capability("SslTermination").eq_ignore_ascii_case("true")
        {
            return Err(Error::invalid("the Nodes' network does not offer to end TLS")
                .remedy("the virtual router does from CloudStack 4.22"));
        }
        let (mut attached, is_sticky) = (
            Attached::default(),
            self.stickiness.is_some() || applied(service).any(|it| it == STICKY),
        );
        for rule in rules {
            let filter = [("lbruleid", rule.id.as_str())];
            if is_sticky {
                let policies =
                    api.list::<Policies>(&filter).await?.into_iter().flat_map(|it| it.policies);
                attached.policies.insert(rule.id.clone(), policies.collect());
            }
            if protocol_of(rule) == SSL {
                let listing = api.list::<Certificate>(&filter);
                let bound = if self.tls_ports.is_empty() {
                    api.permissions.optional("listSslCerts", listing).await?
                } else {
                    Some(listing.await?)
                };
                attached
                    .certificates
                    .extend(bound.into_iter().flatten().map(|it| (rule.id.clone(), it.id)));
            }
        }
        if !self.tls_ports.is_empty()
            && attached.certificates.values().all(|id| *id != self.certificate)
        {
            let unknown = || {
                Error::invalid(format!("there is no certificate {}", self.certificate))
                    .remedy("upload it to the Nodes' account or project")
            };
            match api.list::<Certificate>(&[("certid", &self.certificate)]).await {
                Err(error) if error.status() == Some(431) => return Err(unknown()),
                found => found?.first().map(drop).ok_or_else(unknown)?,
            }
        }
        Ok(attached)
    }

    /// The operations on a port's rule. `old` is the rule that serves the port now, which may be `rule` itself.
    pub fn plan(
        &self,
        attached: &Attached,
        rule: &RuleRef,
        port: u16,
        protocol: &str,
        old: Option<&Rule>,
    ) -> Sequence {
        let bound = rule.id.as_ref().and_then(|id| attached.certificates.get(id));
        let inherited = old.and_then(|old| attached.certificates.get(&old.id));
        let wanted = self.tls_ports.contains(&port).then_some(&self.certificate).or(inherited);
        let binding = wanted.filter(|id| protocol == SSL && bound != Some(id));
        let mut sequence = Vec::from_iter(binding.map(|id| Operation::Bind {
            rule: rule.clone(),
            certificate: id.clone(),
            replaces: bound.is_some(),
        }));
        let policies = rule
            .id
            .as_ref()
            .and_then(|id| attached.policies.get(id))
            .map_or(&[][..], Vec::as_slice);
        match &self.stickiness {
            // A new policy replaces the present one.
            Some(wanted) if !policies.iter().any(|it| wanted.is(it)) => {
                sequence.push(Operation::Stick(rule.clone(), wanted.clone()))
            }
            Some(_) => {}
            None => sequence.extend(
                policies
                    .iter()
                    .filter(|it| it.name == POLICY_NAME)
                    .map(|it| Operation::Unstick(rule.clone(), it.id.clone())),
            ),
        }
        sequence
    }

    /// Says of each rule that a person has switched to TLS that it is left so.
    pub fn notices(&self, service: &Service, rules: &[Rule]) -> impl Iterator<Item = Notice> {
        let by_hand = rules.iter().filter(move |it| {
            !self.tls_ports.contains(&it.public_port)
                && self.ends_tls(service, it.public_port, Some(it))
        });
        by_hand.map(|Rule { public_port, .. }| {
            let text = format!("the rule of port {public_port} was switched to ssl by hand, and stays so; to make that part of the Service, set {}", CERTIFICATE.name());
            Notice::warning("TLSSetByHand", text)
        })
    }
}
