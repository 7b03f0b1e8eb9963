//! Each write to a rule, a firewall or an ACL list: its command, its step, and what the server locks.
//!
//! A call that finds a lock taken polls it every 5 s, so calls sent together take far longer than
//! calls sent one at a time.

use std::collections::BTreeMap;

use ccm_core::{Effect, ServicePort, Step, first_few};
use ipnet::IpNet;

use super::operation::{Command, NEW_ADDRESS, Sequence, Value, Write};
use crate::api::{AclItem, Address, FirewallRule, Member, Policy, Rule};
use crate::load_balancer::desired::{PublicPort, Sources, cidr_list};
use crate::load_balancer::marks::BaseName;
use crate::load_balancer::observe::Members;

/// Tells our stickiness policies from a person's. Clouds hold it, so it never changes.
const POLICY_NAME: &str = "kubernetes";
/// The mark that the Go controller gives its own.
const GO_POLICY: &str = "Managed by the CloudStack Kubernetes Provider";
/// Keeps a request within a management server's default limits on a form and on a job's record.
const VMS_PER_CALL: usize = 1000;
const JOBS_IN_TURN: usize = 3;

/// An address, which the plan may have yet to acquire. The server locks it while it creates a rule
/// or a firewall rule on it, and while a firewall job runs.
pub struct AddressRef {
    pub id: Value,
    lock: String,
}

impl AddressRef {
    pub fn of(address: &Address) -> Self {
        Self { id: Value::Text(address.id.clone()), lock: format!("address {}", address.ip) }
    }

    pub fn acquired_for(base: &BaseName) -> Self {
        Self { id: Value::IdOf(NEW_ADDRESS.into()), lock: format!("address of {}", base.as_str()) }
    }

    pub fn open(&self, effect: Effect, port: PublicPort, ranges: &[IpNet]) -> Write {
        let description = format!("open firewall port {port} to {}", cidr_list(ranges));
        let command =
            admit("createFirewallRule", port, ranges).with("ipaddressid", self.id.clone());
        command.shown_as(effect, Step::create(firewall(port), description)).locking(&self.lock)
    }

    /// The writes that keep a port open while its firewall rule is replaced, and that end that.
    pub fn open_temporarily(&self, port: PublicPort, ranges: &[IpNet]) -> [Write; 2] {
        let (key, cidrs) = (format!("the temporary rule of port {port}"), cidr_list(ranges));
        let opening = format!("keep firewall port {port} open with a temporary rule for {cidrs}");
        let open = admit("createFirewallRule", port, ranges).with("ipaddressid", self.id.clone());
        let close = Command::new("deleteFirewallRule", &[]).with("id", Value::IdOf(key.clone()));
        let open =
            open.creating(&key).shown_as(Effect::Other, Step::create(firewall(port), opening));
        let close =
            close.shown_as(Effect::Other, Step::delete(firewall(port), format!("delete {key}")));
        [open, close].map(|write| write.locking(&self.lock))
    }

    pub fn close(&self, rule: &FirewallRule, port: PublicPort, is_disruptive: bool) -> Write {
        let step =
            Step::delete(firewall(port), format!("close firewall port {port} to {}", rule.cidrs));
        let command = Command::new("deleteFirewallRule", &[("id", &rule.id)]);
        command.shown_as(Effect::Other, step.disruptive(is_disruptive)).locking(&self.lock)
    }
}

/// What public and internal rules have in common.
pub struct NewRule<'a> {
    pub name: &'a str,
    pub description: String,
    pub algorithm: &'static str,
    pub port: &'a ServicePort,
    pub network: &'a str,
}

impl NewRule<'_> {
    pub fn public(
        &self,
        effect: Effect,
        address: &AddressRef,
        protocol: &str,
        sources: &Sources,
    ) -> Write {
        let Self { name, algorithm, port: ServicePort { port, node_port, .. }, .. } = self;
        let description = format!(
            "create rule {name}: {protocol} {port} to node port {node_port}, {algorithm}, from {sources}"
        );
        self.command("createLoadBalancerRule", "publicport", "privateport")
            .with("publicipid", address.id.clone())
            .with_text("protocol", Some(protocol))
            // By default the server would open the port to everyone.
            .with_text("openfirewall", Some(false))
            // Before 4.18 the parameter is refused, whatever its value.
            .with_text("cidrlist", (!sources.is_everyone()).then_some(sources))
            .shown_as(effect, Step::create(rule(name), description))
            .locking(&address.lock)
    }

    /// On this address, or on any if it is empty.
    pub fn internal(&self, effect: Effect, ip: &str) -> Write {
        let Self { name, algorithm, port: ServicePort { port, node_port, .. }, .. } = self;
        let description = format!(
            "create internal rule {name}: tcp {port} to node port {node_port}, {algorithm}"
        );
        self.command("createLoadBalancer", "sourceport", "instanceport")
            .with_text("scheme", Some("Internal"))
            .with_text("sourceipaddressnetworkid", Some(self.network))
            .with_text("sourceipaddress", (!ip.is_empty()).then_some(ip))
            .shown_as(effect, Step::create(rule(name), description))
    }

    fn command(&self, command: &'static str, port: &str, node_port: &str) -> Command {
        let Self { name, algorithm, network, .. } = *self;
        Command::new(command, &[("name", name), ("algorithm", algorithm), ("networkid", network)])
            .with_text("description", Some(&self.description))
            .with_text(port, Some(self.port.port))
            .with_text(node_port, Some(self.port.node_port))
            .creating(name)
    }
}

/// A public or internal rule, which an earlier write of the sequence may have yet to create.
pub struct RuleRef {
    pub name: String,
    pub id: Value,
}

impl RuleRef {
    pub fn new(name: String, present: Option<&Rule>) -> Self {
        let id = present.map_or_else(|| Value::IdOf(name.clone()), |it| Value::Text(it.id.clone()));
        Self { name, id }
    }

    /// New members come before old ones go, so that the rule is never without.
    pub fn set_members(&self, members: &Members, present: &[Member]) -> Sequence {
        let (name, mut writes) = (&self.name, Vec::new());
        let change = |command, vms| self.command(command, "id").with("virtualmachineids", vms);
        for vms in members.missing(present).chunks(VMS_PER_CALL) {
            let command = change("assignToLoadBalancerRule", Value::Vms(vms.to_vec()));
            let names = first_few(vms.iter().map(|vm| &vm.name));
            writes.push(self.update(command, format!("assign {names} to rule {name}")));
        }
        for vms in members.surplus(present).chunks(VMS_PER_CALL) {
            let ids = Vec::from_iter(vms.iter().map(|vm| vm.id.as_str())).join(",");
            let command = change("removeFromLoadBalancerRule", Value::Text(ids));
            let names = first_few(vms.iter().map(|vm| &vm.name));
            writes.push(self.update(command, format!("remove {names} from rule {name}")));
        }
        writes
    }

    /// A new policy replaces the present one.
    pub fn stick(&self, method: &str, parameters: &BTreeMap<String, String>) -> Write {
        let command = self
            .command("createLBStickinessPolicy", "lbruleid")
            .with_text("name", Some(POLICY_NAME))
            .with_text("methodname", Some(method))
            .with_pairs("param", "name", parameters);
        let parameters =
            String::from_iter(parameters.iter().map(|(key, value)| format!(", {key}={value}")));
        self.update(command, format!("give rule {} the stickiness {method}{parameters}", self.name))
    }

    pub fn unstick(&self, policy: &str) -> Write {
        let command = Command::new("deleteLBStickinessPolicy", &[("id", policy)]);
        self.update(command, format!("take the stickiness off rule {}", self.name))
    }

    /// The server unbinds a certificate that this one `replaces` first, and in between the port
    /// speaks no TLS.
    pub fn bind(&self, certificate: &str, replaces: bool) -> Write {
        let description = format!("give rule {} the certificate {certificate}", self.name);
        let step = Step::update(rule(&self.name), description).disruptive(replaces);
        self.command("assignCertToLoadBalancer", "lbruleid")
            .with_text("certid", Some(certificate))
            .with_text("forced", replaces.then_some(true))
            .shown_as(Effect::Other, step)
    }

    /// A command that has this rule's id in the given parameter.
    pub fn command(&self, name: &'static str, parameter: &str) -> Command {
        Command::new(name, &[]).with(parameter, self.id.clone())
    }

    pub fn update(&self, command: Command, description: String) -> Write {
        command.shown_as(Effect::Other, Step::update(rule(&self.name), description))
    }
}

/// Has the writes share a few locks, of which `name` picks one. A virtual router takes one change at
/// a time, so a few jobs keep it busy, and more would only make urgent ones wait.
pub fn in_turn(name: &str, writes: Sequence) -> Sequence {
    let place = name.bytes().map(usize::from).sum::<usize>() % JOBS_IN_TURN;
    let lock = format!("place {place} in the router's queue");
    writes.into_iter().map(|it| if it.lock.is_some() { it } else { it.locking(&lock) }).collect()
}

/// Whether a controller made it, and not a person.
pub fn is_managed(policy: &Policy) -> bool {
    policy.name == POLICY_NAME || policy.description == GO_POLICY
}

pub fn delete_rule(Rule { id, name, .. }: &Rule) -> Write {
    Command::new("deleteLoadBalancerRule", &[("id", id)]).shown_as(Effect::Other, deletion(name))
}

/// Deletions that overlap on one tier fail, and leave a system VM running.
pub fn delete_internal(effect: Effect, Rule { id, name, network, .. }: &Rule) -> Write {
    let command = Command::new("deleteLoadBalancer", &[("id", id)]);
    command.shown_as(effect, deletion(name)).locking(format!("tier {network}"))
}

/// The server gives an item the list's highest number plus one, which it reads without a lock.
pub fn add_acl_item(list: &str, network: &str, base: &BaseName, port: PublicPort) -> Write {
    let description = format!("add an ACL item that allows {port}");
    let step = Step::create(format!("ACL item {}", port.number), description);
    admit("createNetworkACL", port, Sources::everyone().ranges())
        .with_text("aclid", Some(list))
        .with_text("networkid", Some(network))
        .with_text("reason", Some(base.acl_reason()))
        .with_text("action", Some("Allow"))
        .with_text("traffictype", Some("Ingress"))
        .shown_as(Effect::Opens, step)
        .locking(format!("ACL list {list}"))
}

pub fn delete_acl_item(AclItem { id, start_port: port, .. }: &AclItem) -> Write {
    let step =
        Step::delete(format!("ACL item {port}"), format!("delete the ACL item for port {port}"));
    Command::new("deleteNetworkACL", &[("id", id)]).shown_as(Effect::Other, step)
}

fn admit(command: &'static str, port: PublicPort, ranges: &[IpNet]) -> Command {
    Command::new(command, &[("protocol", port.transport()), ("cidrlist", &cidr_list(ranges))])
        .with_text("startport", Some(port.number))
        .with_text("endport", Some(port.number))
}

fn deletion(name: &str) -> Step {
    Step::delete(rule(name), format!("delete rule {name}")).disruptive(true)
}

fn rule(name: &str) -> String {
    format!("load balancer rule {name}")
}

fn firewall(port: PublicPort) -> String {
    format!("firewall rule {port}")
}
