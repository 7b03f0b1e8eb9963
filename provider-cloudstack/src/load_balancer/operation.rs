//! A plan as data: the calls, the order that they must keep, and the step that shows each write.

use std::sync::Arc;

use ccm_core::{Step, excerpt, first_few};
use ipnet::IpNet;

use super::desired::PublicPort;
use super::marks::{self, Owner};
use super::sources::{Sources, cidr_list};
use super::stickiness::Stickiness;
use crate::api::{Address, Allocation, Member, Network, Tag, Vm};

/// Phases run one after another, and the next starts only if all went well. The sequences of a phase
/// run side by side, so a port that the cloud refuses holds up no other.
#[derive(Clone, Debug, Default)]
pub struct Phases(pub Vec<Vec<Sequence>>);

/// Operations that run in order.
pub type Sequence = Vec<Operation>;

impl Phases {
    pub fn then(mut self, sequences: impl IntoIterator<Item = Sequence>) -> Self {
        let phase: Vec<_> = sequences.into_iter().filter(|sequence| !sequence.is_empty()).collect();
        self.0.extend((!phase.is_empty()).then_some(phase));
        self
    }

    pub fn steps(&self) -> Vec<Step> {
        self.0.iter().flatten().flatten().filter_map(Operation::step).collect()
    }
}

/// Which address to acquire.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Acquisition {
    Any,
    /// The free one in `spec.loadBalancerIP`.
    Requested(String),
    /// The one that the Service had until someone released it.
    Former(String),
    /// One that the account has set aside. A release would lose it, so it never becomes the Service's.
    Reserved(String),
}

impl Acquisition {
    pub fn ip(&self) -> Option<&str> {
        match self {
            Self::Any => None,
            Self::Requested(ip) | Self::Former(ip) | Self::Reserved(ip) => Some(ip),
        }
    }
}

/// A rule by name, and by id unless an earlier operation of the sequence creates it.
#[derive(Clone, Debug)]
pub struct RuleRef {
    pub name: String,
    pub id: Option<String>,
}

#[derive(Clone, Debug)]
pub struct NewRule {
    pub name: String,
    pub description: String,
    pub algorithm: &'static str,
    pub protocol: &'static str,
    pub public_port: u16,
    pub private_port: u16,
    pub network: String,
    pub sources: Sources,
}

/// The fields of a rule that differ.
#[derive(Clone, Debug, Default)]
pub struct RuleUpdate {
    pub algorithm: Option<&'static str>,
    pub sources: Option<Sources>,
    pub description: Option<String>,
    /// Parameters that change nothing, and whose absence the server would take for a change.
    pub unchanged: Vec<(&'static str, String)>,
}

/// One call. An operation that names no address acts on the Service's.
#[derive(Clone, Debug)]
pub enum Operation {
    /// Also tags the address as soon as its id is known.
    Acquire(Acquisition, Arc<Network>),
    Tag(Allocation, Vec<Tag>),
    Untag(Allocation, Vec<Tag>),
    Release {
        address: Allocation,
        is_disruptive: bool,
    },
    CreateRule(Box<NewRule>),
    UpdateRule(RuleRef, Box<RuleUpdate>),
    DeleteRule {
        id: String,
        name: String,
    },
    /// On this address, or on any if it is empty.
    CreateInternal(Box<NewRule>, String),
    DeleteInternal {
        id: String,
        name: String,
    },
    Stick(RuleRef, Stickiness),
    /// With the policy's id.
    Unstick(RuleRef, String),
    Bind {
        rule: RuleRef,
        certificate: String,
        replaces: bool,
    },
    Assign(RuleRef, Vec<Arc<Vm>>),
    Remove(RuleRef, Vec<Member>),
    OpenFirewall(PublicPort, Vec<IpNet>),
    /// Keeps the port open while its firewall rule is replaced.
    OpenTemporarily(PublicPort, Vec<IpNet>),
    /// Deletes the rule that its sequence opened temporarily.
    CloseTemporary(PublicPort),
    CloseFirewall {
        id: String,
        port: PublicPort,
        cidrs: String,
        is_disruptive: bool,
    },
    AddAclItem {
        list: String,
        network: String,
        port: PublicPort,
    },
    DeleteAclItem {
        id: String,
        port: u16,
    },
    /// Reads back whom the rule admits.
    VerifyRule(RuleRef, Sources),
    /// Reads back whom the port's firewall rules admit.
    VerifyFirewall(PublicPort, Sources),
}

impl Operation {
    /// Makes the address's tags name `owner`. A tag cannot be edited, so a wrong one goes first.
    pub fn retag(address: &Address, owner: Owner<'_>) -> Sequence {
        let Some(allocation) = address.allocation() else { return Vec::new() };
        let (present, wanted) = (marks::tags_on(address), owner.tags(address));
        let only_in = |these: &[Tag], those: &[Tag]| {
            let tags: Vec<_> = these.iter().filter(|tag| !those.contains(tag)).cloned().collect();
            (!tags.is_empty()).then_some(tags)
        };
        let untag = only_in(&present, &wanted).map(|tags| Self::Untag(allocation.clone(), tags));
        untag
            .into_iter()
            .chain(only_in(&wanted, &present).map(|tags| Self::Tag(allocation, tags)))
            .collect()
    }

    /// `None` for a read.
    pub fn step(&self) -> Option<Step> {
        let address = |address: &Allocation| format!("public address {}", address.ip);
        let rule = |name: &str| format!("load balancer rule {name}");
        let firewall = |port: &PublicPort| format!("firewall rule {port}");
        let tags =
            |tags: &[Tag]| first_few(tags.iter().map(|tag| format!("{}={}", tag.key, tag.value)));
        let mut step = match self {
            Self::Acquire(acquisition, _) => match acquisition.ip() {
                Some(ip) => Step::create(
                    format!("public address {ip}"),
                    format!("acquire public address {ip}"),
                ),
                None => Step::create("public address", "acquire a public address"),
            },
            Self::Tag(it, added) => {
                Step::update(address(it), format!("tag address {} with {}", it.ip, tags(added)))
            }
            Self::Untag(it, removed) => Step::update(
                address(it),
                format!("take the tags {} off address {}", tags(removed), it.ip),
            ),
            Self::Release { address: it, is_disruptive } => {
                Step::delete(address(it), format!("release address {}", it.ip))
                    .disruptive(*is_disruptive)
            }
            Self::CreateRule(new) => {
                let NewRule {
                    name, protocol, public_port, private_port, algorithm, sources, ..
                } = &**new;
                let description = format!(
                    "create rule {name}: {protocol} {public_port} to node port {private_port}, {algorithm}, from {sources}"
                );
                Step::create(rule(name), description)
            }
            Self::UpdateRule(RuleRef { name, .. }, update) => {
                let fields = [
                    update.algorithm.map(|algorithm| format!("algorithm {algorithm}")),
                    update.sources.as_ref().map(|sources| format!("CIDRs {sources}")),
                    update
                        .description
                        .as_ref()
                        .map(|_| "the cluster's ID in its description".to_owned()),
                ];
                Step::update(
                    rule(name),
                    format!("update rule {name}: {}", first_few(fields.iter().flatten())),
                )
            }
            Self::CreateInternal(new, _) => {
                let NewRule { name, public_port, private_port, algorithm, .. } = &**new;
                Step::create(
                    rule(name),
                    format!(
                        "create internal rule {name}: tcp {public_port} to node port {private_port}, {algorithm}"
                    ),
                )
            }
            Self::Stick(RuleRef { name, .. }, Stickiness { method, parameters }) => {
                let parameters = String::from_iter(
                    parameters.iter().map(|(key, value)| format!(", {key}={value}")),
                );
                Step::update(
                    rule(name),
                    format!("give rule {name} the stickiness {method}{parameters}"),
                )
            }
            Self::Unstick(RuleRef { name, .. }, _) => {
                Step::update(rule(name), format!("take the stickiness off rule {name}"))
            }
            // The server unbinds the old one first, and in between the port speaks no TLS.
            Self::Bind { rule: RuleRef { name, .. }, certificate, replaces } => {
                Step::update(rule(name), format!("give rule {name} the certificate {certificate}"))
                    .disruptive(*replaces)
            }
            Self::DeleteRule { name, .. } | Self::DeleteInternal { name, .. } => {
                Step::delete(rule(name), format!("delete rule {name}")).disruptive(true)
            }
            Self::Assign(RuleRef { name, .. }, vms) => {
                let vms = first_few(vms.iter().map(|vm| &vm.name));
                Step::update(rule(name), format!("assign {vms} to rule {name}"))
            }
            Self::Remove(RuleRef { name, .. }, vms) => {
                let vms = first_few(vms.iter().map(|vm| &vm.name));
                Step::update(rule(name), format!("remove {vms} from rule {name}"))
            }
            Self::OpenFirewall(port, ranges) => {
                let description = format!("open firewall port {port} to {}", cidr_list(ranges));
                Step::create(firewall(port), description)
            }
            Self::OpenTemporarily(port, ranges) => Step::create(
                firewall(port),
                format!(
                    "keep firewall port {port} open with a temporary rule for {}",
                    cidr_list(ranges)
                ),
            ),
            Self::CloseTemporary(port) => {
                Step::delete(firewall(port), format!("delete the temporary rule of port {port}"))
            }
            Self::CloseFirewall { port, cidrs, is_disruptive, .. } => {
                Step::delete(firewall(port), format!("close firewall port {port} to {cidrs}"))
                    .disruptive(*is_disruptive)
            }
            Self::AddAclItem { port, .. } => Step::create(
                format!("ACL item {}", port.number),
                format!("add an ACL item that allows {port}"),
            ),
            Self::DeleteAclItem { port, .. } => Step::delete(
                format!("ACL item {port}"),
                format!("delete the ACL item for port {port}"),
            ),
            Self::VerifyRule(..) | Self::VerifyFirewall(..) => return None,
        };
        // Both hold text from the cloud, and reach the log.
        (step.resource, step.description) = (excerpt(&step.resource), excerpt(&step.description));
        Some(step)
    }
}
