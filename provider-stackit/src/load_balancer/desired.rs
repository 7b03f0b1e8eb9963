//! The load balancer that a Service asks for, checked against the API's limits. Pure.

use ccm_core::config::{Annotation, parse_bool};
use ccm_core::{
    Error, Exposure, Meta, Notice, Problems, Protocol, Result, Service, ServicePort,
    parse_source_ranges,
};
use ipnet::IpNet;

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

/// What a Service asks for. A port that is refused is left out, and a setting that is refused has
/// the value that the load balancer has now.
#[derive(Debug)]
pub(crate) struct Wanted {
    /// The body of a create, still without targets and metrics.
    pub balancer: LoadBalancer,
    /// Everything that is wrong with the Service.
    pub refusal: Option<Error>,
    /// Why it may not be created: the Service may mean to be internal.
    pub objection: Option<Error>,
    /// Why no port may open and no range widen: a restriction cannot be read, or cannot be obeyed.
    pub restriction: Option<Error>,
    /// Whether a health check is to be added even if nothing shows that its port is open.
    pub insists_on_check: bool,
    pub notices: Vec<Notice>,
}

impl Wanted {
    /// `ranges` are the Service's standard source ranges, unless they cannot be read.
    pub fn new(
        service: &Service,
        ranges: Option<&[IpNet]>,
        config: &Config,
        present: Option<&LoadBalancer>,
    ) -> Self {
        let (problems, objection, restriction, notices, none) = Default::default();
        let held = present.unwrap_or(&none);
        let mut reader = Reader { service, held, problems, objection, restriction, notices };
        let internal = reader.internal(present.is_some() && !held.options.private_network_only);
        let plan_id = reader.read(Reader::plan).map_or(held.plan_id.clone(), str::to_owned);
        let address = match reader.read(|reader| reader.static_address(internal, present)) {
            Some(address) => address,
            None => held.is_static().then(|| held.external_address.clone()),
        };
        let (listeners, target_pools) = reader.ports(config);
        let networks = reader.read(|reader| networks(reader.meta(), config));
        let access_control = reader.access_control(ranges);
        let labels = reader.problems.keep(config.extra_labels.clone()).unwrap_or_default();
        reader.warn_of_what_has_no_effect();

        let balancer = LoadBalancer {
            name: names::of_service(service),
            plan_id,
            disable_target_security_group_assignment: Some(true),
            external_address: address.clone().unwrap_or_default(),
            labels,
            networks: networks.unwrap_or_else(|| held.networks.clone()),
            options: Options {
                private_network_only: internal,
                ephemeral_address: !internal && address.is_none(),
                access_control,
                ..Options::default()
            },
            listeners,
            target_pools,
            ..LoadBalancer::default()
        };
        let Reader { problems, objection, restriction, notices, .. } = reader;
        let (refusal, insists_on_check) =
            (problems.finish().err(), health_check::is_requested(service, config));
        Self { balancer, refusal, objection, restriction, insists_on_check, notices }
    }
}

/// Reads on past a problem, so that one message reports them all.
struct Reader<'a> {
    service: &'a Service,
    /// The load balancer as it is now, which is empty if there is none.
    held: &'a LoadBalancer,
    problems: Problems,
    objection: Option<Error>,
    restriction: Option<Error>,
    notices: Vec<Notice>,
}

impl<'a> Reader<'a> {
    fn meta(&self) -> &'a Meta {
        &self.service.metadata
    }

    /// `None` if the part is refused.
    fn read<T>(&mut self, part: impl FnOnce(&mut Self) -> Result<T>) -> Option<T> {
        let result = part(self);
        self.problems.keep(result)
    }

    fn ignore(&mut self, error: Error) {
        self.notices
            .push(Notice::warning("AnnotationIgnored", error.context("ignored").to_string()));
    }

    fn lenient<T: Default + PartialEq>(
        &mut self,
        annotation: &Annotation,
        parse: fn(&str) -> Result<T>,
    ) -> Result<Option<T>> {
        same_value(annotation, self.meta(), parse, |it| self.ignore(it))
    }

    /// Whether a field of the Service is obeyed, which it is unless this annotation says no.
    fn obeys(&self, annotation: &Annotation) -> Result<bool> {
        Ok(switch(annotation, self.meta())?.unwrap_or(true))
    }

    /// `is_public` says that the Service has a public load balancer.
    fn internal(&mut self, is_public: bool) -> bool {
        let asked = same_value(&annotation::INTERNAL, self.meta(), parse_bool, |error| {
            self.ignore(error.clone());
            self.objection = Some(error);
        });
        self.restriction = match &asked {
            Ok(Some(true)) if is_public => Some(Error::invalid("no port opens while it is public")),
            Ok(_) => self.objection.clone(),
            Err(error) => Some(error.clone()),
        };
        let exposure = Exposure::of(self.service, &annotation::INTERNAL, is_public);
        self.notices.extend(exposure.warning);
        let asked = self.problems.keep(asked).map(Option::unwrap_or_default);
        asked.unwrap_or(self.held.options.private_network_only) || exposure.is_internal
    }

    fn plan(&mut self) -> Result<&'static str> {
        if let Some(plan) = annotation::PLAN.parse(self.meta(), parse_plan)? {
            return Ok(plan);
        }
        let instead = format!("choose the plan with the annotation {}", annotation::PLAN.name());
        let select = |flavor: &str| {
            let plan =
                plan_for_flavor(flavor).ok_or(format!("no plan matches this flavor; {instead}"))?;
            let text = format!("selected plan {plan} for flavor {flavor}; {instead}");
            self.notices.push(Notice::warning("SelectedPlanID", text));
            Ok::<_, String>(plan)
        };
        Ok(annotation::FLAVOR.parse(&self.service.metadata, select)?.unwrap_or(PLANS[0]))
    }

    fn static_address(
        &mut self,
        internal: bool,
        present: Option<&LoadBalancer>,
    ) -> Result<Option<String>> {
        let annotated =
            same_text(&annotation::EXTERNAL_ADDRESS, self.meta())?.filter(|_| !internal);
        let by_annotation = annotated
            .map(|_| annotation::EXTERNAL_ADDRESS.parse(self.meta(), annotation::parse_ipv4));
        let by_annotation = by_annotation.transpose()?.flatten().map(|it| it.to_string());
        let field = self.service.spec.load_balancer_ip.as_str();
        if field.is_empty()
            || annotated == Some(field)
            || !self.obeys(&annotation::USE_LOAD_BALANCER_IP)?
        {
            return Ok(by_annotation);
        }
        let conflict =
            |with: &str| Error::invalid(format!("{ADDRESS_FIELD} conflicts with {with}"));
        match present {
            // The Go controller ignores the field, so many a served Service has a stale one.
            Some(present) if present.address() != field => {
                let text = format!(
                    "{ADDRESS_FIELD} has no effect, since STACKIT cannot change the address of a load \
                     balancer; remove the field, or create the Service anew to move it"
                );
                self.notices.push(Notice::warning("FieldIgnored", text));
                Ok(by_annotation.or(present.is_static().then(|| present.external_address.clone())))
            }
            Some(_) if internal => Ok(None),
            None if internal => Err(conflict(annotation::INTERNAL.name())
                .remedy("STACKIT chooses private addresses itself, so remove the field")),
            _ if annotated.is_some() => {
                Err(conflict(annotation::EXTERNAL_ADDRESS.name()).remedy("remove one of them"))
            }
            _ => match annotation::parse_ipv4(field) {
                Ok(address) => Ok(Some(address.to_string())),
                Err(error) => Err(error.context(ADDRESS_FIELD)),
            },
        }
    }

    fn idle_timeout(&mut self, annotation: &Annotation, protocol: Protocol, most: u64) -> Timeout {
        let held =
            self.held.listeners.iter().filter(|it| it.is_udp() == (protocol == Protocol::Udp));
        let held = Vec::from_iter(held.map(Listener::idle_timeout));
        let asked = self.read(|reader| {
            let seconds = reader.lenient(annotation, annotation::parse_seconds)?.unwrap_or(most);
            let is_used = reader.service.spec.ports.iter().any(|port| port.protocol == protocol);
            let timeout = format!("{seconds}s");
            match annotation.entries(reader.meta()).next() {
                // The Go controller checks no limit, so STACKIT may have accepted more than it documents.
                Some((name, _)) if seconds > most && is_used && !held.contains(&timeout.as_str()) => {
                    Err(Error::invalid(format!(
                        "annotation {name}: {seconds}s is over STACKIT's limit; write {most}s or less"
                    )))
                }
                _ => Ok(timeout),
            }
        });
        let kept = || held.first().map_or(format!("{most}s"), ToString::to_string);
        Timeout { idle_timeout: asked.unwrap_or_else(kept) }
    }

    /// The Service ports that speak the PROXY protocol, if they are TCP.
    fn proxied_ports(&mut self) -> Result<Vec<u16>> {
        if self.lenient(&annotation::PROXY_PROTOCOL, parse_bool)? != Some(true) {
            return Ok(Vec::new());
        }
        same_text(&annotation::PROXY_PORTS, self.meta())?;
        let filter = annotation::PROXY_PORTS.parse(self.meta(), annotation::parse_ports)?;
        Ok(filter.unwrap_or_else(|| self.service.spec.ports.iter().map(|it| it.port).collect()))
    }

    fn session_persistence(&mut self) -> Result<Persistence> {
        let use_source_ip_address = match switch(&annotation::SESSION_PERSISTENCE, self.meta())? {
            Some(annotated) => annotated,
            None if self.service.spec.session_affinity != "ClientIP" => false,
            None => self.obeys(&annotation::USE_SESSION_AFFINITY)?,
        };
        Ok(Persistence { use_source_ip_address })
    }

    /// The ports that STACKIT can serve. Past its limit, those that it serves already come first.
    fn servable_ports(&mut self) -> Vec<&'a ServicePort> {
        let mut ports = Vec::from_iter(&self.service.spec.ports);
        ports.retain(|port| self.problems.keep(check_port(port)).is_some());
        let count = ports.len();
        if count > MAX_PORTS {
            self.problems.add(format!(
                "spec.ports has {count} ports, and the limit is {MAX_PORTS}; split the Service"
            ));
            ports.sort_by_key(|it| !self.held.listens(it.port, it.protocol == Protocol::Udp));
            ports.truncate(MAX_PORTS);
        }
        ports
    }

    fn ports(&mut self, config: &Config) -> (Vec<Listener>, Vec<Pool>) {
        let tcp = self.idle_timeout(&annotation::TCP_IDLE_TIMEOUT, Protocol::Tcp, LONGEST_TCP_IDLE);
        let udp = self.idle_timeout(&annotation::UDP_IDLE_TIMEOUT, Protocol::Udp, LONGEST_UDP_IDLE);
        let held_proxied = self.held.listeners.iter().filter(|it| it.protocol == Listener::PROXY);
        let proxied = self.read(Self::proxied_ports);
        let proxied = proxied.unwrap_or_else(|| held_proxied.map(|it| it.port).collect());
        let held = self.held.target_pools.first().cloned().unwrap_or_default();
        let held_check = health_check::is_ours(&held).then_some(held.active_health_check);
        let persistence = self.read(Self::session_persistence).unwrap_or(held.session_persistence);
        let probed = self.read(|it| health_check::port(it.service, config.use_kube_proxy.clone()?));
        let check = probed.map_or(held_check, |port| port.map(health_check::on_port));
        let active_health_check = check.unwrap_or_default();

        let serve = |port: &ServicePort| {
            let name = names::port(&port.name, &port.protocol.to_string(), port.port);
            let (protocol, tcp, udp) = match (port.protocol, proxied.contains(&port.port)) {
                (Protocol::Udp, _) => (Listener::UDP.into(), Timeout::default(), udp.clone()),
                (_, true) => (Listener::PROXY.into(), tcp.clone(), Timeout::default()),
                (_, false) => (Listener::TCP.into(), tcp.clone(), Timeout::default()),
            };
            let (display_name, target_pool) = (name.clone(), name.clone());
            let listener =
                Listener { display_name, port: port.port, protocol, target_pool, tcp, udp };
            let pool = Pool {
                name,
                target_port: port.node_port,
                session_persistence: persistence.clone(),
                active_health_check: active_health_check.clone(),
                ..Pool::default()
            };
            (listener, pool)
        };
        self.servable_ports().into_iter().map(serve).unzip()
    }

    /// yawol's annotation beats the standard one, since live load balancers enforce it.
    fn access_control(&mut self, standard: Option<&[IpNet]>) -> AccessControl {
        let yawol = annotation::YAWOL_SOURCE_RANGES;
        let text = yawol.get(self.meta()).filter(|text| !text.trim().is_empty());
        let text = text.filter(|_| self.service.spec.load_balancer_source_ranges.is_empty());
        let ranges = match text.map(|text| parse_source_ranges(text.split(','))) {
            None => standard.map(<[_]>::to_vec),
            Some(Ok(ranges)) => {
                if !standard.is_some_and(|standard| standard.is_empty() || standard == ranges) {
                    let text = format!("{} overrides the standard annotation", yawol.name());
                    self.notices.push(Notice::warning("AnnotationIgnored", text));
                }
                Some(ranges)
            }
            Some(Err(error)) => {
                let error = error.context(format!("annotation {}", yawol.name()));
                self.problems.add(self.restriction.insert(error));
                None
            }
        };
        let Some(ranges) = ranges else { return self.held.options.access_control.clone() };
        AccessControl { allowed_source_ranges: ranges.iter().map(ToString::to_string).collect() }
    }

    fn warn_of_what_has_no_effect(&mut self) {
        if let Err(error) = switch(&annotation::IP_MODE_PROXY, self.meta()) {
            self.ignore(error);
        }
        let mut unsupported = annotation::UNSUPPORTED.to_vec();
        unsupported.retain(|name| self.meta().annotation(name).is_some());
        if !unsupported.is_empty() {
            let text = format!("these annotations have no effect: {}", unsupported.join(", "));
            self.notices.push(Notice::warning("YawolAnnotationPresent", text));
        }
    }
}

fn parse_plan(text: &str) -> Result<&'static str, String> {
    let plan = PLANS.into_iter().find(|plan| *plan == text);
    plan.ok_or(format!("not a plan; write one of {}", PLANS.join(", ")))
}

fn check_port(ServicePort { protocol, port, node_port, .. }: &ServicePort) -> Result<(), String> {
    if !matches!(protocol, Protocol::Tcp | Protocol::Udp) {
        Err(format!("spec.ports: port {port} is {protocol}; use TCP or UDP"))
    } else if *node_port == 0 {
        Err(format!(
            "spec.ports: port {port} has no nodePort to forward to; give it one, or set \
             allocateLoadBalancerNodePorts to true"
        ))
    } else {
        Ok(())
    }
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
