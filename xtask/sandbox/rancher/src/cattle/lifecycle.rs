//! Cattle's asynchronous processes. No task runs them: whoever looks at the project first
//! finishes those that are due.

use std::collections::HashSet;

use serde_json::Value;
use tokio::time::Instant;

use super::model::{Kind, Process, Project, Service};
use super::validation::public_port;

/// The actions that a service offers in a state.
pub fn actions(service: &Service) -> Vec<&'static str> {
    let mut offered = match service.state {
        "inactive" => vec!["activate"],
        "upgraded" => vec!["finishupgrade"],
        "active" | "activating" | "updating-active" | "updating-inactive" => vec!["deactivate"],
        _ => Vec::new(),
    };
    if service.kind == Kind::Balancer {
        offered.push("setservicelinks");
    }
    offered
}

/// The state in which an update runs, if the present one allows any.
pub fn updating_state(state: &str) -> Option<&'static str> {
    match state {
        "inactive" => Some("updating-inactive"),
        "active" | "updating-active" => Some("updating-active"),
        "activating" => Some("activating"),
        _ => None,
    }
}

impl Project {
    pub(super) fn start(&mut self, process: Process) {
        self.running.insert((Instant::now() + self.process_time, process));
    }

    /// Puts a service into a transitional state.
    pub(super) fn begin(&mut self, id: u64, state: &'static str) {
        let Some(service) = self.services.get_mut(&id) else { return };
        service.state = state;
        service.message = None;
        service.epoch += 1;
        let mut due = Instant::now() + self.process_time;
        if (service.kind, state) == (Kind::Balancer, "activating") {
            due += self.start_up_time;
        }
        self.running.insert((due, Process::Transition { service: id, epoch: service.epoch }));
    }

    /// Finishes every process that has run for its time.
    pub fn advance(&mut self) {
        let now = Instant::now();
        let due = self.running.iter().take_while(|(due, _)| !self.paused && *due <= now).count();
        self.finish_first(due);
    }

    /// Finishes the running processes at once, though not those that they start.
    pub fn step(&mut self) {
        self.finish_first(self.running.len());
    }

    fn finish_first(&mut self, count: usize) {
        for (_, process) in (0..count).map_while(|_| self.running.pop_first()).collect::<Vec<_>>() {
            match process {
                Process::ActivateStack(id) => {
                    self.stacks.entry(id).and_modify(|stack| stack.state = "active");
                }
                Process::Transition { service, epoch } => self.finish_transition(service, epoch),
                Process::Publish(id) => {
                    self.services
                        .entry(id)
                        .and_modify(|service| service.published = wanted_ports(service));
                }
                Process::DropLinks(id) => {
                    self.services.entry(id).and_modify(|service| service.fading_links.clear());
                }
            }
        }
    }

    fn finish_transition(&mut self, id: u64, epoch: u64) {
        let Some(service) = self.services.get_mut(&id).filter(|service| service.epoch == epoch)
        else {
            return;
        };
        let is_update = matches!(service.state, "updating-active" | "updating-inactive");
        let is_written = is_update || service.state == "registering";
        let relinks_all = is_written && service.kind == Kind::External;
        if is_written || !service.formerly_ruled.is_empty() {
            service.link_as_ruled();
        }
        match (service.state, service.kind) {
            ("registering", _) if service.starts_on_create => self.begin(id, "activating"),
            ("removing", _) => self.finish_removal(id),
            ("activating" | "updating-active", Kind::External) => service.state = "active",
            ("activating" | "updating-active" | "finishing-upgrade", Kind::Balancer) => {
                self.schedule(id, epoch)
            }
            // The update activates the ports of the stopped containers too.
            ("updating-inactive", Kind::Balancer) if !service.started_at.is_empty() => {
                (service.state, service.published) = ("inactive", wanted_ports(service));
            }
            _ => {
                service.state = "inactive";
                service.placed_on.clear();
                service.published.clear();
            }
        }
        // Whenever another service is made or updated, every balancer is linked to its rules' services.
        for other in self.services.values_mut().filter(|_| relinks_all) {
            other.links.extend(other.rules.iter().map(|rule| rule.service));
        }
    }

    /// Gives a balancer its containers. A service has no error state: without a host it keeps trying.
    fn schedule(&mut self, id: u64, epoch: u64) {
        let placement = self.choose_hosts(id);
        let Some(service) = self.services.get_mut(&id) else { return };
        if let Some(hosts) = placement {
            service.started_at.retain(|host, _| service.placed_on.contains(host));
            for host in &hosts {
                service.started_at.entry(*host).or_insert(self.hosts[host].agent_ip.clone());
            }
            service.placed_on = hosts;
            service.state = "active";
            service.message = None;
            self.start(Process::Publish(id));
        } else {
            let ports: Vec<_> =
                wanted_ports(service).iter().map(|port| format!("{port}/tcp")).collect();
            service.message =
                Some(format!("Allocation failed: host needs ports {} available", ports.join(", ")));
            self.start(Process::Transition { service: id, epoch });
        }
    }

    /// The hosts that already run the balancer, and others with its ports free. Cattle never moves
    /// a running container because of a port.
    fn choose_hosts(&self, id: u64) -> Option<Vec<u64>> {
        let balancer = self.services.get(&id)?;
        let ports = wanted_ports(balancer);
        let clashes = |held: &[u16]| held.iter().any(|port| ports.contains(port));
        let rivals = self.services.iter().filter(|(other, service)| {
            **other != id
                && !service.placed_on.is_empty()
                && (clashes(&service.published)
                    || (service.state == "active" && clashes(&wanted_ports(service))))
        });
        let mut taken: HashSet<u64> =
            rivals.flat_map(|(_, service)| service.placed_on.iter().copied()).collect();
        taken.extend(self.hosts.iter().filter(|(_, host)| clashes(&host.ports)).map(|(id, _)| id));
        if balancer.placed_on.iter().any(|host| taken.contains(host)) {
            return None;
        }
        let usable = |host: &u64| {
            self.hosts
                .get(host)
                .is_some_and(|host| host.state == "active" && host.agent_ip.is_some())
        };
        let scale = balancer.fields.get("scale").and_then(Value::as_u64).unwrap_or(1) as usize;
        let candidates = balancer.placed_on.iter().chain(self.hosts.keys()).copied();
        let chosen: Vec<u64> =
            candidates.filter(|host| usable(host) && taken.insert(*host)).take(scale).collect();
        (chosen.len() == scale).then_some(chosen)
    }

    fn finish_removal(&mut self, id: u64) {
        let Some(service) = self.services.get_mut(&id) else { return };
        service.state = "removed";
        service.links.clear();
        service.fading_links.clear();
        service.rules = Vec::new();
        service.placed_on.clear();
        self.service_names.remove(&(service.stack, service.name.to_lowercase()));
        for other in self.services.values_mut() {
            other.links.remove(&id);
            other.fading_links.remove(&id);
            other.rules.retain(|rule| rule.service != id);
        }
    }

    /// Moves the containers of removed hosts elsewhere, which changes their balancers' addresses.
    pub fn evacuate(&mut self) {
        let hosts = &self.hosts;
        let mut displaced = Vec::new();
        for (id, service) in &mut self.services {
            let before = service.placed_on.len();
            service
                .placed_on
                .retain(|host| hosts.get(host).is_some_and(|host| !host.is_leaving_or_removed()));
            if service.placed_on.len() < before && service.state == "active" {
                displaced.push(*id);
            }
        }
        for id in displaced {
            self.begin(id, "updating-active");
        }
    }
}

fn wanted_ports(service: &Service) -> Vec<u16> {
    service.port_specs().iter().filter_map(|spec| public_port(spec).ok()).collect()
}
