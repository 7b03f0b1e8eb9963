//! Which addresses a Service should have. Nothing here writes.
//!
//! For each IP family: the address it asks for, else the one it has, else the lowest free one. An
//! address that a Service has is never checked against the pools, so editing them moves nothing.

use std::net::IpAddr;

use ccm_core::{Error, Result, Service, first_few};

use super::annotations::{KUBE_VIP_ADDRESSES, announced};
use super::index::{Hold, Index, published};
use crate::pool::{self, Pool};
use crate::quote::quote;

/// The address for one IP family.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Choice<'a> {
    pub(super) address: IpAddr,
    /// Its pool, if any other free address would have done as well.
    pub(super) drawn_from: Option<&'a str>,
}

pub(super) fn addresses(choices: &[Choice<'_>]) -> Vec<IpAddr> {
    choices.iter().map(|choice| choice.address).collect()
}

/// One choice for each of the Service's families, in their order.
pub(super) fn choose<'a>(
    service: &Service,
    pools: &'a [Pool],
    index: &Index,
) -> Result<Vec<Choice<'a>>> {
    let families = families(service);
    let own: Vec<_> = index.handed_out(service).iter().copied().chain(published(service)).collect();
    let asked = asked(service)?.map(|address| (address, Hold::Asked));
    let announced = announced(service)?.into_iter().map(|address| (address, Hold::Announced));
    let wishes: Vec<_> = asked.into_iter().chain(announced).collect();
    // An address of its own in a family that it has given up is simply let go.
    let is_foreign =
        |address: &IpAddr| !families.contains(&family_of(address)) && !own.contains(address);
    if let Some((address, _)) = wishes.iter().find(|(address, _)| is_foreign(address)) {
        let message =
            format!("{address} is asked for, but spec.ipFamilies has no {}", family_of(address));
        return Err(Error::invalid(message).remedy("ask for an address of the Service's family"));
    }

    let available =
        Available { service, pools: pool::serving(pools, &service.metadata.namespace), index };
    let mut choices = Vec::new();
    for family in families {
        let wish =
            wishes.iter().map(|(address, _)| *address).find(|address| family_of(address) == family);
        let kept =
            wish.or_else(|| own.iter().copied().find(|address| family_of(address) == family));
        if let Some(address) = kept {
            if !own.contains(&address) {
                let holds =
                    wishes.iter().filter(|(wished, _)| *wished == address).map(|(_, hold)| *hold);
                available.may_take(address, holds.max().unwrap_or(Hold::Asked))?;
            }
            choices.push(Choice { address, drawn_from: None });
            continue;
        }
        match available.draw(family) {
            Ok(choice) => choices.push(choice),
            Err(_) if !choices.is_empty() && service.spec.ip_family_policy == "PreferDualStack" => {
            }
            Err(error) => return Err(error),
        }
    }
    Ok(choices)
}

/// The pools as one Service sees them.
struct Available<'a, 's> {
    service: &'s Service,
    pools: Vec<&'a Pool>,
    index: &'s Index,
}

impl<'a> Available<'a, '_> {
    /// An address outside the pools is refused: in a status, it would draw the cluster's traffic for it.
    fn may_take(&self, address: IpAddr, hold: Hold) -> Result<()> {
        let refusal = if let Some(rival) = self.index.rival(self.service, address, hold) {
            format!("{address} is in use by Service {rival}")
        } else if !self.pools.iter().any(|pool| pool.contains(address)) {
            format!("{address} is in no pool of namespace {}", self.service.metadata.namespace)
        } else {
            return Ok(());
        };
        let places =
            format!("spec.loadBalancerIP and the annotation {}", KUBE_VIP_ADDRESSES.name());
        Err(Error::invalid(refusal).remedy(format!("ask for another, or remove it from {places}")))
    }

    fn draw(&self, family: &str) -> Result<Choice<'a>> {
        let mut full = Vec::new();
        for pool in &self.pools {
            let mut ranges = pool
                .ranges
                .iter()
                .filter(|range| family_of(range.addresses().start()) == family)
                .peekable();
            full.extend(ranges.peek().map(|_| quote(&pool.name)));
            if let Some(address) = ranges.find_map(|range| self.index.first_free(range)) {
                return Ok(Choice { address, drawn_from: Some(&pool.name) });
            }
        }
        Err(if full.is_empty() {
            Error::invalid(format!(
                "no pool has {family} addresses for namespace {}",
                self.service.metadata.namespace
            ))
            .remedy("add one to the cloud-config")
        } else {
            Error::invalid(format!("no {family} address is free: pool {} is full", first_few(full)))
                .remedy("add addresses to the cloud-config, or delete a Service")
        })
    }
}

pub(super) fn family_of(address: &IpAddr) -> &'static str {
    if address.is_ipv4() { "IPv4" } else { "IPv6" }
}

fn families(service: &Service) -> Vec<&str> {
    match &service.spec.ip_families[..] {
        [] => vec!["IPv4"],
        families => families.iter().map(String::as_str).collect(),
    }
}

fn asked(service: &Service) -> Result<Option<IpAddr>> {
    let text = Some(service.spec.load_balancer_ip.trim()).filter(|text| !text.is_empty());
    let error =
        |_| Error::invalid("spec.loadBalancerIP is not an IP address; correct or remove it");
    text.map(|text| text.parse().map_err(error)).transpose()
}
