//! A plan as data: the changing calls, and the order that they must keep.

use std::fmt::{self, Display};
use std::sync::Arc;

use ccm_core::first_few;

use super::desired::Transport;
use super::sources::Sources;
use crate::api::{Address, Member, Network, Vm};

/// Phases run one after another, and the next starts only if all went well. The lanes of a phase run
/// side by side, so a port that the cloud refuses holds up no other. A lane's steps run in order.
#[derive(Clone, Debug, Default)]
pub struct Script {
    pub phases: Vec<Vec<Vec<Step>>>,
}

impl Script {
    pub fn then(&mut self, lanes: impl IntoIterator<Item = Vec<Step>>) {
        let lanes: Vec<_> = lanes.into_iter().filter(|lane| !lane.is_empty()).collect();
        if !lanes.is_empty() {
            self.phases.push(lanes);
        }
    }

    pub fn steps(&self) -> impl Iterator<Item = &Step> {
        self.phases.iter().flatten().flatten()
    }
}

/// A public address that the account holds.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Held {
    pub id: String,
    pub ip: String,
}

impl From<&Address> for Held {
    fn from(address: &Address) -> Self {
        Self { id: address.id.clone(), ip: address.ip.clone() }
    }
}

/// Which address to acquire.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Wish {
    Any,
    /// The one in `spec.loadBalancerIP`.
    Requested(String),
    /// The one that the Service had until someone released it; failing that, any.
    Former(String),
}

impl Wish {
    pub fn ip(&self) -> Option<&str> {
        match self {
            Self::Any => None,
            Self::Requested(ip) | Self::Former(ip) => Some(ip),
        }
    }
}

/// A rule by name, and by id unless an earlier step of the lane creates it.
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

/// One changing call. A step that names no address acts on the Service's.
#[derive(Clone, Debug)]
pub enum Step {
    /// Also tags the address as soon as its id is known.
    Acquire {
        wish: Wish,
        network: Arc<Network>,
    },
    Tag {
        address: Held,
        value: String,
    },
    Untag(Held),
    Release(Held),
    CreateRule(Box<NewRule>),
    UpdateRule {
        id: String,
        name: String,
        algorithm: &'static str,
        sources: Option<Sources>,
    },
    DeleteRule {
        id: String,
        name: String,
    },
    Assign(RuleRef, Vec<Arc<Vm>>),
    Remove(RuleRef, Vec<Member>),
    OpenFirewall {
        transport: Transport,
        port: u16,
        sources: Sources,
    },
    CloseFirewall {
        id: String,
        transport: Transport,
        port: u16,
        cidrs: String,
    },
    AddAclItem {
        list: String,
        network: String,
        transport: Transport,
        port: u16,
    },
    DeleteAclItem {
        id: String,
        port: u16,
    },
}

impl Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Acquire { wish, .. } => match wish.ip() {
                Some(ip) => write!(f, "acquire public address {ip}"),
                None => write!(f, "acquire a public address"),
            },
            Self::Tag { address, value } if address.ip.is_empty() => {
                write!(f, "tag the new address with {value}")
            }
            Self::Tag { address, value } => write!(f, "tag address {} with {value}", address.ip),
            Self::Untag(address) => write!(f, "untag address {}, which is kept", address.ip),
            Self::Release(address) => write!(f, "release address {}", address.ip),
            Self::CreateRule(rule) => {
                let NewRule {
                    name, protocol, public_port, private_port, algorithm, sources, ..
                } = &**rule;
                write!(
                    f,
                    "create rule {name}: {protocol} {public_port} to node port {private_port}, {algorithm}, from {sources}"
                )
            }
            Self::UpdateRule { name, algorithm, sources, .. } => {
                write!(f, "update rule {name}: {algorithm}")?;
                sources.iter().try_for_each(|sources| write!(f, ", from {sources}"))
            }
            Self::DeleteRule { name, .. } => write!(f, "delete rule {name}"),
            Self::Assign(rule, vms) => write!(
                f,
                "assign {} to rule {}",
                first_few(vms.iter().map(|vm| &vm.name)),
                rule.name
            ),
            Self::Remove(rule, vms) => write!(
                f,
                "remove {} from rule {}",
                first_few(vms.iter().map(|vm| &vm.name)),
                rule.name
            ),
            Self::OpenFirewall { transport, port, sources } => {
                write!(f, "open firewall port {}/{port} to {sources}", transport.name())
            }
            Self::CloseFirewall { transport, port, cidrs, .. } => {
                write!(f, "close firewall port {}/{port} to {cidrs}", transport.name())
            }
            Self::AddAclItem { transport, port, .. } => {
                write!(f, "add an ACL item that allows {}/{port}", transport.name())
            }
            Self::DeleteAclItem { port, .. } => write!(f, "delete the ACL item for port {port}"),
        }
    }
}
