//! What the allocator holds for a goal, and what it would give a Service now.

use std::net::IpAddr;

use ccm_core::kube_vip::Announcement;
use ccm_core::{
    Address, AddressMark, Error, Goal, Keep, Link, Notice, Orphan, Request, Result, ServicePort,
};

use super::allocator::{Allocations, Pools};
use super::annotations::{join, parse_addresses};
use super::desired::{self, Desired};
use super::kept::Record;
use super::site::Site;
use crate::pool::family_of;

#[derive(Default)]
pub(crate) struct Observed {
    /// What a Service that is to be served would be given, or why it is refused.
    pub(super) desired: Option<Result<Desired>>,
    /// The addresses that the Service is to have or, if it gets no others, those that it has.
    pub(super) held: Vec<IpAddr>,
    /// Whether the allocator has handed out just those in this process.
    pub(super) is_handed_out: bool,
    /// The record that keeps them.
    pub(super) record: Option<Record>,
    /// What the core is told. The first is for `held`, if there is one.
    pub(super) addresses: Vec<Address>,
    /// Why no record can be added.
    pub(super) cannot_keep: Option<Error>,
    /// The ports that other Services had first on those addresses.
    pub(super) taken_ports: Vec<ServicePort>,
    pub(super) notices: Vec<Notice>,
    pub(super) announcement: Announcement,
}

pub(super) async fn observe(pools: &Pools, request: &Request<'_>) -> Result<Observed> {
    let Some(service) = request.goal.service() else {
        let find = |it: &mut Allocations| it.kept.by_key.get(&request.address.key()?).cloned();
        let record = pools.with(find).await?;
        let address =
            |it: &Record| Address::new(join(&it.addresses), Link::Named, Some(it.mark.clone()));
        let addresses = record.iter().map(address).collect();
        return match request.goal {
            // Every record is kept, so this is an address that another cluster hands to this one.
            Goal::Discard(Orphan { named: Some((list, mark)), .. })
                if record.is_none() && mark.keep == Keep::No =>
            {
                pools.records().check_permitted()?;
                pools.with(|it| it.kept.check_room()).await??;
                let addresses = vec![Address::new(list, Link::Named, Some(mark.clone()))];
                let held = parse_addresses(list).map_err(Error::invalid)?;
                Ok(Observed { held, addresses, ..Observed::default() })
            }
            _ => Ok(Observed { record, addresses, ..Observed::default() }),
        };
    };
    let observed = pools.at_site(service, request.address, |site| at_site(site, request)).await?;
    let cannot_keep = pools.records().check_permitted().err().or(observed.cannot_keep);
    let announcement = match pools.waits_for_kube_vip && request.goal.desired().is_some() {
        true => pools.kube_vip.observe(service).await,
        false => Announcement::default(),
    };
    Ok(Observed { cannot_keep, announcement, ..observed })
}

fn at_site(site: &mut Site<'_>, request: &Request<'_>) -> Observed {
    let desired = matches!(request.goal, Goal::Serve(_)).then(|| desired::choose(site));
    let (service, own, named) = (site.service, site.own(), site.named());
    if desired.as_ref().is_some_and(|it| !it.as_ref().is_ok_and(|it| !it.is_partial)) {
        site.index.waiting.insert(service.key());
    }
    let held = match &desired {
        Some(Ok(desired)) => desired.addresses(),
        // A Service that never got an address has no say in whether one is kept.
        _ if own.is_empty() => return Observed { desired, ..Observed::default() },
        _ => own.clone(),
    };
    let is_displaced =
        |it: &IpAddr| !held.contains(it) && held.iter().any(|own| family_of(own) == family_of(it));
    let has_namesake = named.iter().any(is_displaced);
    let named_record = site.named_record();
    let record =
        held.iter().find_map(|it| site.kept.at(*it)).or(named_record.filter(|_| !has_namesake));
    let link = if own.is_empty() { Link::Requested } else { Link::Own };
    let mut addresses = vec![Address::new(join(&held), link, record.map(|it| it.mark.clone()))];
    if let Some((namespace, name)) = request.address.name().filter(|_| has_namesake) {
        // Only a kept address has a stored mark.
        let mark =
            AddressMark::from_values([request.cluster_id, namespace, name, name, "no"].map(Some));
        addresses.push(Address::new(join(&named), Link::Named, mark));
    }
    Observed {
        is_handed_out: site.index.handed_out(service) == held,
        record: record.cloned(),
        cannot_keep: site.kept.check_room().err(),
        taken_ports: held.iter().flat_map(|it| site.taken_ports(*it)).collect(),
        notices: desired::notices(site, &held),
        desired,
        held,
        addresses,
        ..Observed::default()
    }
}
