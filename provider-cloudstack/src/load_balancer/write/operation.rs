//! What a write needs in order to be executed.

use std::sync::Arc;

use ccm_core::{AddressMark, Effect, Ingress, Link, Step, excerpt};

use crate::api::{Address, Allocation, Network, Vm};
use crate::load_balancer::desired::{PublicPort, Sources};
use crate::load_balancer::marks::BaseName;

pub type Write = ccm_core::Write<Operation>;
/// Writes that run in order.
pub type Sequence = Vec<Write>;

/// The key under which an acquisition leaves the new address's id for the later writes.
pub const NEW_ADDRESS: &str = "the address";

#[derive(Debug)]
pub enum Operation {
    /// Sends a command, and awaits its job.
    Send(Command),
    /// Asks for this address, or for any if it has no IP. The server records it before its job runs.
    Acquire(BaseName, Box<Address>, Link, Arc<Network>),
    AwaitAcquisition,
    /// Reads the new address. It gets the mark and, if a `cluster` is given, becomes the Service's own.
    Claim {
        base: BaseName,
        cluster: Option<String>,
        mark: Option<AddressMark>,
    },
    Release(BaseName, Allocation),
    /// Deletes one of an address's two names, and creates the other again if that has gone too.
    DropName {
        allocation: Allocation,
        delete: Command,
        restore: Command,
    },
    /// Reads back whom the rule with this id admits.
    VerifyRule(Value, Sources),
    /// Reads back whom a port of the address with this id admits.
    VerifyFirewall(Value, PublicPort, Sources),
    /// Sets or removes annotations of the Service.
    Annotate(Vec<(&'static str, Option<String>)>),
    /// Reports the address that the plan has acquired, in the form of this ingress.
    Publish(BaseName, Ingress),
}

impl Operation {
    /// The entity that it acts on, if it sends this command.
    pub fn subject_of(&self, name: &str) -> Option<&str> {
        match self {
            Self::Send(command) if command.name == name => Some(command.text("id")),
            _ => None,
        }
    }

    pub fn shown_as(self, effect: Effect, mut step: Step) -> Write {
        // Both hold text from the cloud, and reach the log.
        (step.resource, step.description) = (excerpt(&step.resource), excerpt(&step.description));
        Write::new(effect, step, self)
    }
}

/// A parameter's value.
#[derive(Clone, Debug)]
pub enum Value {
    Text(String),
    /// The id of what an earlier write has created under this key.
    IdOf(String),
    /// Their ids. The VMs are shared, so a plan for thousands of members stays small.
    Vms(Vec<Arc<Vm>>),
}

/// A command that changes something. All of them run as jobs.
#[derive(Debug)]
pub struct Command {
    pub name: &'static str,
    pub parameters: Vec<(String, Value)>,
    /// The key under which later writes find the id of what it creates.
    pub creates: Option<String>,
}

impl Command {
    pub fn new(name: &'static str, parameters: &[(&str, &str)]) -> Self {
        let text = |&(key, text): &(&str, &str)| (key.to_owned(), Value::Text(text.to_owned()));
        Self { name, parameters: parameters.iter().map(text).collect(), creates: None }
    }

    pub fn with(mut self, name: impl Into<String>, value: Value) -> Self {
        self.parameters.push((name.into(), value));
        self
    }

    /// With no text, the parameter is left out.
    pub fn with_text(mut self, name: impl Into<String>, text: Option<impl ToString>) -> Self {
        self.parameters.extend(text.map(|text| (name.into(), Value::Text(text.to_string()))));
        self
    }

    /// Adds `list[0].key=…&list[0].value=…`, and so on for each pair.
    pub fn with_pairs<'a>(
        self,
        list: &str,
        key: &str,
        pairs: impl IntoIterator<Item = (&'a String, &'a String)>,
    ) -> Self {
        pairs.into_iter().enumerate().fold(self, |command, (index, (name, value))| {
            let command = command.with_text(format!("{list}[{index}].{key}"), Some(name));
            command.with_text(format!("{list}[{index}].value"), Some(value))
        })
    }

    pub fn creating(self, key: impl Into<String>) -> Self {
        Self { creates: Some(key.into()), ..self }
    }

    /// Empty unless the parameter is plain text.
    pub fn text(&self, name: &str) -> &str {
        match self.parameters.iter().find(|(key, _)| key == name) {
            Some((_, Value::Text(text))) => text,
            _ => "",
        }
    }

    pub fn shown_as(self, effect: Effect, step: Step) -> Write {
        Operation::Send(self).shown_as(effect, step)
    }
}
