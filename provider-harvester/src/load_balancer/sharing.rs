//! Several Services on one address: a secondary names its primary, and has no load balancer of its own.

use std::sync::Arc;

use ccm_core::{Address, Error, Link, Result, Service, first_few, kube_vip};

use super::annotations::PRIMARY;
use super::ownership::{address_of, name_mark};
use crate::api::Balancer;

const MAX_LABEL_BYTES: usize = 63;

/// A Service that another names as its primary.
#[derive(Clone, Debug)]
pub struct Primary {
    pub service: Arc<Service>,
    pub balancer: Option<Arc<Balancer>>,
    /// The live Services that share its address, or ask to.
    pub secondaries: Vec<Arc<Service>>,
    /// The Services that are on its address through the address's name, and their secondaries.
    pub sharers: Vec<Arc<Service>>,
}

impl Primary {
    /// Its address as it concerns a secondary, with the ports that the others on it have taken.
    pub fn address_for(&self, secondary: &Service) -> Option<Address> {
        let (key, ip) = (self.service.key(), address_of(&self.service)?);
        let mut address = match is_attached(secondary, &key) {
            true => Address::new(ip, Link::Own, None),
            false => {
                Address::new(ip, Link::Requested, self.balancer.as_deref().and_then(name_mark))
            }
        };
        let attached = self.secondaries.iter().filter(|it| is_attached(it, &key));
        let others = attached.chain(&self.sharers).filter(|it| it.key() != secondary.key());
        let holder = (address.link == Link::Own).then_some(secondary);
        let ports = others.flat_map(|other| kube_vip::neighbours(other, holder));
        address.neighbours = kube_vip::neighbours(&self.service, None).chain(ports).collect();
        Some(address)
    }
}

/// The `namespace/name` of a secondary's primary.
pub fn primary_of(service: &Service) -> Result<Option<String>> {
    PRIMARY.parse(&service.metadata, |text| match text.split_once('/') {
        Some((namespace, name)) if !namespace.is_empty() && !name.is_empty() => Ok(text.to_owned()),
        _ => Err(format!(
            "\"{text:.130}\" names no Service; write namespace/name, or remove the annotation"
        )),
    })
}

/// The primary that a Service was last attached to, by its label. Neither part can hold a dot.
pub fn attached_to(service: &Service) -> Option<String> {
    let label = service.metadata.label(PRIMARY.name()).filter(|label| !label.is_empty())?;
    Some(label.replacen('.', "/", 1))
}

pub fn is_attached(service: &Service, primary: &str) -> bool {
    attached_to(service).as_deref() == Some(primary)
}

/// The primaries whose address a Service uses or asks for. One that is no longer a live
/// LoadBalancer Service has none, whatever is left on it.
pub fn primaries_of(service: &Service) -> Vec<String> {
    if !service.is_load_balancer() || service.metadata.is_terminating() {
        return Vec::new();
    }
    let named = primary_of(service).ok().flatten();
    named
        .into_iter()
        .chain(attached_to(service))
        .filter(|primary| *primary != service.key())
        .collect()
}

/// The label that marks the secondaries of `primary`.
pub fn label_for(primary: &str) -> Result<String> {
    if primary.len() > MAX_LABEL_BYTES {
        let limit =
            format!("the name {primary} does not fit the {MAX_LABEL_BYTES} bytes of a label");
        return Err(Error::invalid(limit)
            .remedy("share the address of a Service with a shorter name or namespace"));
    }
    Ok(primary.replacen('/', ".", 1))
}

/// Fails if `primary` cannot lend its address at all.
pub fn check_can_lend(primary: &Service) -> Result<()> {
    let key = primary.key();
    if PRIMARY.get(&primary.metadata).is_some_and(|value| !value.is_empty()) {
        Err(Error::invalid(format!(
            "the primary Service {key} is a secondary itself; name one that has its own address"
        )))
    } else if !primary.is_load_balancer() {
        Err(Error::invalid(format!(
            "the primary Service {key} is not of type LoadBalancer; name one that is"
        )))
    } else {
        Ok(())
    }
}

/// Fails while other Services depend on a Service's address.
pub fn check_unshared(secondaries: &[Arc<Service>]) -> Result<()> {
    if secondaries.is_empty() {
        return Ok(());
    }
    let keys = first_few(secondaries.iter().map(|secondary| secondary.key()));
    Err(Error::invalid(format!("the address is kept because it is shared by {keys}"))
        .remedy(format!("delete those Services, or remove their annotation {}", PRIMARY.name())))
}
