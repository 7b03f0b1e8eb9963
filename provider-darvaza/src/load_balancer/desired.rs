//! Which addresses a Service should have. Nothing here writes.
//!
//! A Service that has addresses keeps exactly those until its owner edits what it asks for, so
//! neither a takeover nor an edit of the pools moves anything. Otherwise, for each IP family: the
//! address that it asks for, that it has, that has its name or its sharing key, or the lowest free.

use std::net::IpAddr;

use ccm_core::{Error, Notice, Result, Service, first_few};

use super::annotations::{self, HANDLED_REQUEST, KUBE_VIP_ADDRESSES};
use super::history::{is_in_our_care, served};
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

#[derive(Debug, Default)]
pub(super) struct Desired {
    pub(super) choices: Vec<Choice>,
    /// The value for [`HANDLED_REQUEST`].
    pub(super) request: String,
    /// Whether it lacks a family that it prefers to have.
    pub(super) is_partial: bool,
    /// Whether its status shows a Node's address, as k3s's own load balancer leaves it.
    pub(super) shows_a_node: bool,
}

impl Desired {
    pub(super) fn addresses(&self) -> Vec<IpAddr> {
        self.choices.iter().map(|choice| choice.address).collect()
    }
}

pub(super) fn choose(site: &mut Site<'_>) -> Result<Desired> {
    let (service, families) = (site.service, families(site.service));
    let (announced, handed_out) =
        (annotations::announced(service)?, site.index.handed_out(service).to_vec());
    let is_in_care = !handed_out.is_empty() || is_in_our_care(service);
    // A kubelet may report an address that kube-vip has put on its Node.
    let is_a_nodes =
        |address: &IpAddr| !announced.contains(address) && (site.node_at)(*address).is_some();
    let (of_nodes, served): (Vec<_>, Vec<_>) = served(service).partition(is_a_nodes);
    let own = if handed_out.is_empty() { served } else { handed_out };
    let mut desired = Desired {
        request: annotations::request(service, &families),
        shows_a_node: !of_nodes.is_empty(),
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
    let announced = announced.into_iter().map(|address| (address, Hold::Announced));
    // kube-vip acts on its annotation, so only a new request overrules that.
    let is_new_request = is_in_care && !annotations::asks_as_before(service);
    let wishes: Vec<_> = if is_new_request {
        asked.chain(announced).collect()
    } else {
        announced.chain(asked).collect()
    };
    // An address of its own in a family that it has given up is simply let go.
    let is_foreign =
        |address: &IpAddr| !families.contains(&family_of(address)) && !own.contains(address);
    if let Some((address, _)) = wishes.iter().find(|(address, _)| is_foreign(address)) {
        let message =
            format!("{address} is asked for, but spec.ipFamilies has no {}", family_of(address));
        return Err(Error::invalid(message).remedy("ask for an address of the Service's family"));
    }
    for family in &families {
        match choose_one(site, family, &wishes, &own) {
            Ok(choice) => desired.choices.push(choice),
            Err(_)
                if !desired.choices.is_empty()
                    && service.spec.ip_family_policy == "PreferDualStack"
                    && wishes.iter().all(|(it, _)| family_of(it) != *family) =>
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
    wishes: &[(IpAddr, Hold)],
    own: &[IpAddr],
) -> Result<Choice> {
    let of_family =
        |addresses: &[IpAddr]| addresses.iter().copied().find(|it| family_of(it) == family);
    let wish =
        wishes.iter().map(|(address, _)| *address).find(|address| family_of(address) == family);
    let named = of_family(&named(site));
    let Some(address) = wish.or(of_family(own)).or(named).or_else(|| site.shared_by_key(family))
    else {
        return site
            .draw(family)
            .map(|(address, pool)| Choice { address, drawn_from: Some(pool.to_owned()) });
    };
    if own.contains(&address) {
        site.may_stay(address)?;
    } else {
        if let Some(named) = named.filter(|_| own.is_empty()) {
            site.claim.check_same(&address.to_string(), &named.to_string())?;
        }
        let holds = wishes.iter().filter(|(wished, _)| *wished == address).map(|(_, hold)| *hold);
        site.may_take(address, holds.max().unwrap_or(Hold::Asked))?;
    }
    Ok(Choice { address, drawn_from: None })
}

/// The addresses that have the name which the Service asks for.
pub(super) fn named(site: &Site<'_>) -> Vec<IpAddr> {
    let key = site.claim.name().map(|name| format!("{}/{name}", site.service.metadata.namespace));
    let kept = key.and_then(|key| Some(site.kept.by_key.get(&key)?.addresses.clone()));
    let sharers = site.claim.senior_sharers();
    kept.into_iter()
        .chain(sharers.iter().map(|sharer| site.index.given(sharer)))
        .flatten()
        .collect()
}

/// What the Service asks for in vain, since it stays on `addresses`.
pub(super) fn notices(site: &Site<'_>, addresses: &[IpAddr]) -> Vec<Notice> {
    let (service, mut notices) = (site.service, Vec::new());
    let stays = |instead: &str| {
        let (addresses, annotation) = (first_few(addresses), KUBE_VIP_ADDRESSES.name());
        format!(
            "The Service stays on {addresses}, though it asks for {instead}; to move it, put the new address in the annotation {annotation}"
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
