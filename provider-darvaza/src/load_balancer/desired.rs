//! Which addresses a Service should have. Nothing here writes.
//!
//! A Service that has addresses keeps exactly those until its owner edits what it asks for, so
//! neither a takeover nor an edit of the pools moves anything. Otherwise, for each IP family: the
//! address that it asks for, that it has, that has its name or its sharing key, or the lowest free.

use std::net::IpAddr;

use ccm_core::kube_vip::published;
use ccm_core::{Error, Notice, Result, Service, first_few};

use super::annotations::{self, HANDLED_REQUEST};
use super::history::{Assigned, is_in_our_care, written};
use super::index::Hold;
use super::site::Site;
use crate::pool::family_of;
use crate::quote::quote;

/// The address for one IP family.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Choice {
    pub(super) address: IpAddr,
    /// Its pool, if any other free address would have done as well.
    pub(super) drawn_from: Option<String>,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Desired {
    pub(super) choices: Vec<Choice>,
    /// The value for [`HANDLED_REQUEST`].
    pub(super) request: String,
    /// Whether it lacks a family that it prefers to have.
    pub(super) is_partial: bool,
    /// Whether its status shows an address that is not its own, such as a Node's.
    pub(super) has_foreign_status: bool,
}

impl Desired {
    pub(super) fn addresses(&self) -> Vec<IpAddr> {
        self.choices.iter().map(|choice| choice.address).collect()
    }

    /// Whether it is what was planned, where any address of a pool is as good as another.
    pub(super) fn fulfils(&self, planned: &Self) -> bool {
        let promise = |it: &Choice| it.drawn_from.clone().ok_or(it.address);
        self.choices.iter().map(promise).eq(planned.choices.iter().map(promise))
    }
}

pub(super) fn choose(site: &mut Site<'_>) -> Result<Desired> {
    let (service, families) = (site.service, families(site.service));
    let (announced, own) = (annotations::announced(service)?, site.own());
    let is_in_care = !site.index.handed_out(service).is_empty() || is_in_our_care(service);
    let mut desired = Desired {
        request: annotations::request(service, &families),
        has_foreign_status: published(service).any(|address| !own.contains(&address)),
        ..Desired::default()
    };

    let is_unedited = HANDLED_REQUEST.get(&service.metadata) == Some(&desired.request)
        && (announced.is_empty() || is_same(&announced, &own));
    if !own.is_empty() && (!is_in_care || is_unedited) {
        own.iter().try_for_each(|address| site.may_stay(*address))?;
        desired.choices =
            own.into_iter().map(|address| Choice { address, drawn_from: None }).collect();
        return Ok(desired);
    }

    let asked = annotations::asked(service)?.into_iter().map(|address| (address, Hold::Asked));
    // What we wrote on the original of a copied Service is nothing that its owner asks for.
    let written = Assigned::of(service).map(|_| written(service)).unwrap_or_default();
    let named = site.named();
    let is_name_elsewhere =
        |it: &IpAddr| named.iter().any(|named| named != it && family_of(named) == family_of(it));
    let is_copied = |it: &IpAddr| {
        written.contains(it)
            && !own.contains(it)
            && (site.is_kept_for_another(*it)
                || is_name_elsewhere(it)
                || site.may_take(*it, Hold::Announced).is_err())
    };
    let announced = Vec::from_iter(announced.into_iter().filter(|it| !is_copied(it)));
    let announced = announced.into_iter().map(|address| (address, Hold::Announced));
    // kube-vip acts on its annotation, so only a new request overrules that.
    let is_new_request = is_in_care && !annotations::asks_as_before(service);
    let requests: Vec<_> = if is_new_request {
        asked.chain(announced).collect()
    } else {
        announced.chain(asked).collect()
    };
    // An address of its own in a family that it has given up is simply let go.
    let is_foreign =
        |address: &IpAddr| !families.contains(&family_of(address)) && !own.contains(address);
    if let Some((address, _)) = requests.iter().find(|(address, _)| is_foreign(address)) {
        let message =
            format!("{address} is asked for, but spec.ipFamilies has no {}", family_of(address));
        return Err(Error::invalid(message).remedy("ask for an address of the Service's family"));
    }
    for family in &families {
        match choose_one(site, family, &requests, &own) {
            Ok(choice) => desired.choices.push(choice),
            Err(_)
                if !desired.choices.is_empty()
                    && service.spec.ip_family_policy == "PreferDualStack"
                    && requests.iter().all(|(it, _)| family_of(it) != *family) =>
            {
                (desired.request, desired.is_partial) =
                    (annotations::request(service, &families[..1]), true);
            }
            Err(error) => return Err(error),
        }
    }
    Ok(desired)
}

fn choose_one(
    site: &mut Site<'_>,
    family: &str,
    requests: &[(IpAddr, Hold)],
    own: &[IpAddr],
) -> Result<Choice> {
    let of_family =
        |addresses: &[IpAddr]| addresses.iter().copied().find(|it| family_of(it) == family);
    let request =
        requests.iter().map(|(address, _)| *address).find(|address| family_of(address) == family);
    let named = of_family(&site.named());
    let Some(address) = request.or(of_family(own)).or(named).or_else(|| site.shared_by_key(family))
    else {
        return site
            .draw(family)
            .map(|(address, pool)| Choice { address, drawn_from: Some(pool.to_owned()) });
    };
    if own.contains(&address) {
        site.may_stay(address)?;
    } else {
        let holds =
            requests.iter().filter(|(requested, _)| *requested == address).map(|(_, hold)| *hold);
        site.may_take(address, holds.max().unwrap_or(Hold::Asked))?;
    }
    Ok(Choice { address, drawn_from: None })
}

/// What the Service asks for in vain, since it stays on `addresses`.
pub(super) fn notices(site: &Site<'_>, addresses: &[IpAddr]) -> Vec<Notice> {
    let (service, mut notices) = (site.service, Vec::new());
    let stays = |instead: &str| {
        format!(
            "The Service stays on {}, though it asks for {instead}; to move it, clear spec.loadBalancerIP and then set it to the new address",
            first_few(addresses)
        )
    };
    if !annotations::asked(service).is_ok_and(|asked| asked.iter().all(|it| addresses.contains(it)))
    {
        notices
            .push(Notice::warning("FieldIgnored", stays(&quote(annotations::asked_text(service)))));
    }
    let is_in = |name: &&str| {
        site.pools
            .iter()
            .any(|pool| pool.name == *name && addresses.iter().all(|it| pool.contains(*it)))
    };
    if let Some(name) = annotations::pool(service).filter(|name| !is_in(name)) {
        notices.push(Notice::warning("AnnotationIgnored", stays(&format!("pool {}", quote(name)))));
    }
    notices
}

pub(super) fn is_same(these: &[IpAddr], those: &[IpAddr]) -> bool {
    these.len() == those.len() && these.iter().all(|address| those.contains(address))
}

fn families(service: &Service) -> Vec<&str> {
    match &service.spec.ip_families[..] {
        [] => vec!["IPv4"],
        families => families.iter().map(String::as_str).collect(),
    }
}
