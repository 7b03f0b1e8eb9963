//! Services in one set of manifests that ask for the same port of the same address. The cloud can
//! show such a conflict only once one of them is served. Pure.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::cloud::address::name::Naming;
use crate::config::exposure::Addresses;
use crate::{Error, Profile, Service, ServicePort, Sharing, excerpt};

/// By the key of the later Service of each pair.
pub(super) fn conflicts(services: &[Arc<Service>], profile: &Profile) -> BTreeMap<String, Error> {
    let (mut users, mut conflicts) = (BTreeMap::<_, Vec<&Service>>::new(), BTreeMap::new());
    for service in services {
        for address in addresses(service, profile) {
            let earlier = users.entry(address.clone()).or_default();
            let mut others = earlier.iter().filter(|other| other.key() != service.key());
            let found = others.find_map(|other| conflict(service, other, &address, profile));
            conflicts.extend(found.map(|error| (service.key(), error)));
            earlier.push(service);
        }
    }
    conflicts
}

/// A provider with pools has its own rules for an address that is asked for by number.
fn addresses(service: &Service, profile: &Profile) -> Vec<String> {
    let Some(keep) = profile.keep_address() else { return Vec::new() };
    let number = excerpt(&service.spec.load_balancer_ip);
    let counts = !number.is_empty() && !matches!(profile.addresses, Addresses::FromPools);
    Naming::key(service, &keep).into_iter().chain(counts.then_some(number)).collect()
}

fn conflict(service: &Service, other: &Service, address: &str, profile: &Profile) -> Option<Error> {
    let collides = |ours: &ServicePort, theirs: &ServicePort| match profile.sharing {
        Sharing::ByPortAndProtocol => (ours.port, ours.protocol) == (theirs.port, theirs.protocol),
        Sharing::ByPort => ours.port == theirs.port,
        Sharing::Never => true,
    };
    let mut ports = service.spec.ports.iter();
    let ServicePort { port, protocol, .. } =
        ports.find(|ours| other.spec.ports.iter().any(|theirs| collides(ours, theirs)))?;
    let (other, cloud) = (other.key(), profile.title);
    Some(Error::invalid(match profile.sharing {
        Sharing::Never => format!(
            "Service {other} asks for address {address} too, and {cloud} gives an address to one load balancer only; choose another"
        ),
        _ => format!(
            "port {port}/{protocol} of address {address} is taken by Service {other}; choose another port or address"
        ),
    }))
}
