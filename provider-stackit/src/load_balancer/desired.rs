//! The load balancer that a Service asks for, checked against the API's limits. Pure.

use std::net::Ipv4Addr;

use ccm_core::config::{Annotation, parse_bool};
use ccm_core::{
    Error, Exposure, Meta, Notice, Problems, Protocol, Result, Service, ServicePort,
    parse_source_ranges,
};
use serde_json::Value;

use super::annotations::{self as annotation, same_text, same_value, switch};
use super::flavors::{PLANS, plan_for_flavor};
use super::{health_check, names};
use crate::api::is_uuid;
use crate::api::wire::{
    AccessControl, Listener, LoadBalancer, Network, Options, Persistence, Pool, Timeout,
};
use crate::config::Config;

const ADDRESS_FIELD: &str = "spec.loadBalancerIP";
const MAX_PORTS: usize = 20;
/// Each is both the API's limit and our default.
const LONGEST_TCP_IDLE: u64 = 3600;
const LONGEST_UDP_IDLE: u64 = 120;

/// What a valid Service asks for.
#[derive(Debug)]
pub(super) struct Desired {
    /// The body of a create, still without targets and metrics.
    pub balancer: LoadBalancer,
    /// Why it may not be created: the Service may mean to be internal, or to have another address.
    pub objection: Option<Error>,
    pub notices: Vec<Notice>,
}

impl Desired {
    /// Fails with everything that is wrong with the Service.
    pub fn new(service: &Service, config: &Config, present: Option<&LoadBalancer>) -> Result<Self> {
        let held = present.map_or(&[][..], |present| &present.listeners);
        let mut reader =
            Reader { service, held, problems: Problems::default(), notices: Vec::new() };
        let mut unclear_exposure = None;
        let internal = same_value(&annotation::INTERNAL, reader.meta(), parse_bool, |error| {
            unclear_exposure = Some(error);
        });
        let is_public = present.is_some_and(|it| !it.options.private_network_only);
        let exposure = Exposure::of(service, &annotation::INTERNAL, is_public);
        let internal = reader.keep(internal).unwrap_or(false) || exposure.is_internal;
        reader.notices.extend(exposure.warning);
        let plan_id = reader.read(Reader::plan).to_owned();
        let address = reader.read(|reader| reader.static_address(internal));
        let (listeners, target_pools) = reader.ports();
        let networks = reader.read(|reader| networks(reader.meta(), config));
        let allowed_source_ranges = reader.read(Reader::source_ranges);
        let labels = reader.keep(config.extra_labels.clone());
        reader.note_what_has_no_effect(unclear_exposure.clone());
        reader.problems.finish()?;

        let balancer = LoadBalancer {
            name: names::load_balancer(&service.metadata.uid, &service.metadata.name),
            plan_id,
            disable_target_security_group_assignment: Some(true),
            external_address: address.map(|address| address.to_string()).unwrap_or_default(),
            labels,
            networks,
            options: Options {
                private_network_only: internal,
                ephemeral_address: !internal && address.is_none(),
                access_control: AccessControl { allowed_source_ranges },
                ..Options::default()
            },
            listeners,
            target_pools,
            ..LoadBalancer::default()
        };
        Ok(Self {
            balancer,
            objection: unclear_exposure.or(unclear_address(service, &reader.notices)),
            notices: reader.notices,
        })
    }
}

/// Reads on past a problem, with a default in its place, so that one message reports them all.
struct Reader<'a> {
    service: &'a Service,
    /// The listeners that the load balancer has now.
    held: &'a [Listener],
    problems: Problems,
    notices: Vec<Notice>,
}

impl<'a> Reader<'a> {
    fn meta(&self) -> &'a Meta {
        &self.service.metadata
    }

    fn keep<T: Default>(&mut self, result: Result<T>) -> T {
        self.problems.keep(result).unwrap_or_default()
    }

    fn read<T: Default>(&mut self, part: impl FnOnce(&mut Self) -> Result<T>) -> T {
        let result = part(self);
        self.keep(result)
    }

    fn ignore(&mut self, error: Error) {
        self.notices
            .push(Notice::warning("AnnotationIgnored", error.context("ignored").to_string()));
    }

    fn lenient<T: Default + PartialEq>(
        &mut self,
        annotation: &Annotation,
        parse: fn(&str) -> Result<T>,
    ) -> Option<T> {
        self.read(|reader| same_value(annotation, reader.meta(), parse, |it| reader.ignore(it)))
    }

    /// Whether a `field` that is set is honoured. If the user has not decided, says how to opt in.
    fn opted_in(&mut self, opt_in: &Annotation, field: &str) -> bool {
        let choice = self.keep(switch(opt_in, self.meta()));
        if choice.is_none() {
            let name = opt_in.name();
            let text = format!(
                "{field} has no effect on the load balancer; to honour it, set the annotation \
                 {name} to \"true\""
            );
            self.notices.push(Notice::warning("FieldIgnored", text));
        }
        choice == Some(true)
    }

    fn plan(&mut self) -> Result<&'static str> {
        let known = |text: &str| {
            let plan = PLANS.into_iter().find(|plan| *plan == text);
            plan.ok_or(format!("not a plan; write one of {}", PLANS.join(", ")))
        };
        if let Some(plan) = annotation::PLAN.parse(self.meta(), known)? {
            return Ok(plan);
        }
        let instead = format!("choose the plan with the annotation {}", annotation::PLAN.name());
        let selected =
            annotation::FLAVOR.parse(self.meta(), |flavor| match plan_for_flavor(flavor) {
                Some(plan) => {
                    Ok((plan, format!("selected plan {plan} for flavor {flavor}; {instead}")))
                }
                None => Err(format!("no plan matches this flavor; {instead}")),
            })?;
        let Some((plan, text)) = selected else { return Ok(PLANS[0]) };
        self.notices.push(Notice::warning("SelectedPlanID", text));
        Ok(plan)
    }

    fn static_address(&mut self, internal: bool) -> Result<Option<Ipv4Addr>> {
        let annotated = same_text(&annotation::EXTERNAL_ADDRESS, self.meta())?;
        let field = self.service.spec.load_balancer_ip.as_str();
        let use_field = !field.is_empty()
            && (internal || annotated != Some(field))
            && self.opted_in(&annotation::USE_LOAD_BALANCER_IP, ADDRESS_FIELD);
        let conflict =
            |with: &str| Error::invalid(format!("{ADDRESS_FIELD} conflicts with {with}"));
        match (use_field, internal, annotated) {
            (false, true, _) => Ok(None),
            (false, false, _) => {
                annotation::EXTERNAL_ADDRESS.parse(self.meta(), annotation::parse_ipv4)
            }
            (true, true, _) => Err(conflict(annotation::INTERNAL.name())
                .remedy("STACKIT chooses private addresses itself, so remove the field")),
            (true, false, Some(_)) => {
                Err(conflict(annotation::EXTERNAL_ADDRESS.name()).remedy("remove one of them"))
            }
            (true, false, None) => annotation::parse_ipv4(field)
                .map(Some)
                .map_err(|error| error.context(ADDRESS_FIELD)),
        }
    }

    fn idle_timeout(&mut self, annotation: &Annotation, protocol: Protocol, most: u64) -> Timeout {
        let seconds = self.lenient(annotation, annotation::parse_seconds).unwrap_or(most);
        let is_used = self.service.spec.ports.iter().any(|port| port.protocol == protocol);
        let idle_timeout = format!("{seconds}s");
        // The Go controller checks no limit, so STACKIT may have accepted more than it documents.
        let is_held = self.held.iter().any(|listener| {
            listener.is_udp() == (protocol == Protocol::Udp)
                && listener.idle_timeout() == idle_timeout
        });
        if let Some((name, _)) = annotation.entries(self.meta()).next()
            && seconds > most
            && is_used
            && !is_held
        {
            self.problems.add(format!(
                "annotation {name}: {seconds}s is over STACKIT's limit; write {most}s or less"
            ));
        }
        Timeout { idle_timeout }
    }

    /// The Service ports that speak the PROXY protocol, if they are TCP.
    fn proxied_ports(&mut self) -> Result<Vec<u16>> {
        if self.lenient(&annotation::PROXY_PROTOCOL, parse_bool) != Some(true) {
            return Ok(Vec::new());
        }
        same_text(&annotation::PROXY_PORTS, self.meta())?;
        let filter = annotation::PROXY_PORTS.parse(self.meta(), annotation::parse_ports)?;
        Ok(filter.unwrap_or_else(|| self.service.spec.ports.iter().map(|it| it.port).collect()))
    }

    fn session_persistence(&mut self) -> Persistence {
        let annotated = self.keep(switch(&annotation::SESSION_PERSISTENCE, self.meta()));
        let use_source_ip_address = annotated.unwrap_or_else(|| {
            self.service.spec.session_affinity == "ClientIP"
                && self.opted_in(&annotation::USE_SESSION_AFFINITY, "sessionAffinity: ClientIP")
        });
        Persistence { use_source_ip_address }
    }

    fn health_check(&mut self) -> Value {
        let field = "the healthCheckNodePort of externalTrafficPolicy: Local";
        let port = self.service.health_check_node_port();
        let port = port.filter(|_| self.opted_in(&annotation::USE_HEALTH_CHECK, field));
        port.map(health_check::on_port).unwrap_or_default()
    }

    fn ports(&mut self) -> (Vec<Listener>, Vec<Pool>) {
        let tcp = self.idle_timeout(&annotation::TCP_IDLE_TIMEOUT, Protocol::Tcp, LONGEST_TCP_IDLE);
        let udp = self.idle_timeout(&annotation::UDP_IDLE_TIMEOUT, Protocol::Udp, LONGEST_UDP_IDLE);
        let proxied = self.read(Self::proxied_ports);
        let session_persistence = self.session_persistence();
        let active_health_check = self.health_check();
        let ports = &self.service.spec.ports;
        self.keep(check_ports(ports));

        let serve = |port: &ServicePort| {
            let name = names::port(&port.name, &port.protocol.to_string(), port.port);
            let (protocol, tcp, udp) = match port.protocol {
                Protocol::Udp => (Listener::UDP, Timeout::default(), udp.clone()),
                _ if proxied.contains(&port.port) => {
                    (Listener::PROXY, tcp.clone(), Timeout::default())
                }
                _ => (Listener::TCP, tcp.clone(), Timeout::default()),
            };
            let listener = Listener {
                display_name: name.clone(),
                port: port.port,
                protocol: protocol.to_owned(),
                target_pool: name.clone(),
                tcp,
                udp,
            };
            let pool = Pool {
                name,
                target_port: port.node_port,
                session_persistence: session_persistence.clone(),
                active_health_check: active_health_check.clone(),
                ..Pool::default()
            };
            (listener, pool)
        };
        ports.iter().take(MAX_PORTS).map(serve).unzip()
    }

    /// yawol's annotation beats the standard one, since live load balancers enforce it.
    fn source_ranges(&mut self) -> Result<Vec<String>> {
        let yawol = annotation::YAWOL_SOURCE_RANGES;
        let text = yawol.get(self.meta()).filter(|text| !text.trim().is_empty());
        let standard = self.service.source_ranges();
        let ranges = match text.filter(|_| self.service.spec.load_balancer_source_ranges.is_empty())
        {
            None => standard?,
            Some(text) => {
                let ranges = parse_source_ranges(text.split(','))
                    .map_err(|error| error.context(format!("annotation {}", yawol.name())))?;
                if !standard.is_ok_and(|standard| standard.is_empty() || standard == ranges) {
                    let text = format!("{} overrides the standard annotation", yawol.name());
                    self.notices.push(Notice::warning("AnnotationIgnored", text));
                }
                ranges
            }
        };
        Ok(ranges.iter().map(ToString::to_string).collect())
    }

    fn note_what_has_no_effect(&mut self, unclear_exposure: Option<Error>) {
        let ip_mode = switch(&annotation::IP_MODE_PROXY, self.meta()).err();
        for error in [unclear_exposure, ip_mode].into_iter().flatten() {
            self.ignore(error);
        }
        let unsupported = annotation::unsupported(self.meta());
        if !unsupported.is_empty() {
            let text = format!("these annotations have no effect: {}", unsupported.join(", "));
            self.notices.push(Notice::warning("YawolAnnotationPresent", text));
        }
    }
}

/// An address cannot be changed later, so the advice to opt in has to come before the create.
fn unclear_address(service: &Service, notices: &[Notice]) -> Option<Error> {
    let advice = notices.iter().find(|notice| notice.message.starts_with(ADDRESS_FIELD));
    let advice = advice.filter(|_| service.ingress().is_empty())?;
    Some(
        Error::invalid(&advice.message)
            .remedy("to ignore the field, set that annotation to \"false\""),
    )
}

fn check_ports(ports: &[ServicePort]) -> Result<()> {
    if ports.len() > MAX_PORTS {
        let count = ports.len();
        return Err(Error::invalid(format!(
            "spec.ports has {count} ports, and the limit is {MAX_PORTS}"
        ))
        .remedy("split the Service"));
    }
    let mut problems = Problems::default();
    for ServicePort { protocol, port, node_port, .. } in ports {
        if !matches!(protocol, Protocol::Tcp | Protocol::Udp) {
            problems.add(format!("spec.ports: port {port} is {protocol}; use TCP or UDP"));
        } else if *node_port == 0 {
            problems.add(format!(
                "spec.ports: port {port} has no nodePort to forward to; give it one, or set \
                 allocateLoadBalancerNodePorts to true"
            ));
        }
    }
    problems.finish()
}

fn networks(service: &Meta, config: &Config) -> Result<Vec<Network>> {
    let network = |id: &str, role: &str| Network { network_id: id.into(), role: role.into() };
    let separate = annotation::LISTENER_NETWORK.parse(service, |id| match id {
        "" => Ok(None),
        id if is_uuid(id) => Ok(Some(network(id, "ROLE_LISTENERS"))),
        _ => Err("not a network ID; write a UUID in lower case"),
    })?;
    let ours = config.network_id.clone()?;
    Ok(match separate.flatten() {
        Some(listeners) => vec![network(&ours, "ROLE_TARGETS"), listeners],
        None => vec![network(&ours, "ROLE_LISTENERS_AND_TARGETS")],
    })
}

#[cfg(test)]
mod tests;
