//! Addresses for LoadBalancer Services. We only choose them: kube-vip announces an address, and the
//! service proxy carries its traffic and enforces its source ranges.
//!
//! An address is written into the Service's annotation and then into its status. Either one keeps
//! it taken, so a crash between the two loses nothing.

mod choose;
mod ledger;
mod register;
#[cfg(test)]
mod tests;

use std::net::IpAddr;
use std::sync::Arc;

use ccm_core::config::Annotation;
use ccm_core::{
    Cluster, Error, Ingress, LoadBalancers, Outcome, Plan, Request, Result, Service, ServiceHandle,
    async_trait,
};

use self::choose::{Choice, announced, choose, family_of};
use self::ledger::published;
use self::register::Book;
pub(crate) use self::register::Register;
use crate::pool::Pool;

pub(crate) const KUBE_VIP_ADDRESSES: Annotation = Annotation::new(
    "kube-vip.io/loadbalancerIPs",
    "an IP address, or one of each family joined by a comma",
    "the lowest free address of each family",
    "The Service's addresses, which kube-vip announces. Set it yourself to ask for particular ones",
);

pub(crate) struct Pools {
    pub(crate) pools: Vec<Pool>,
    pub(crate) cluster: Cluster,
    pub(crate) register: Arc<Register>,
}

pub(crate) enum Change {
    /// Names no address: one is drawn only as it is handed out, so that two plans cannot share it.
    Assign,
    Release,
}

#[async_trait]
impl LoadBalancers for Pools {
    type Change = Change;

    async fn plan_ensure(&self, &Request { service, .. }: &Request<'_>) -> Result<Plan<Change>> {
        let plan = |book: &mut Book| {
            let choices = self.choose_or_wait(book, service)?;
            let (addresses, steps) = (addresses(&choices), steps(service, &choices)?);
            if !steps.is_empty() {
                return Ok(Plan::change(Change::Assign, steps));
            }
            book.ledger.hand_out(service, &addresses);
            Ok(Plan::settled(ready(service, &addresses)))
        };
        self.register.with(&self.cluster, plan).await
    }

    async fn plan_delete(&self, &Request { service, .. }: &Request<'_>) -> Result<Plan<Change>> {
        // A deleted Service takes its record with it; one that changed its type has to give it back.
        Ok(match KUBE_VIP_ADDRESSES.get(&service.metadata) {
            Some(addresses) if !service.metadata.is_terminating() => {
                Plan::change(Change::Release, [format!("release {addresses:.100}")])
            }
            _ => Plan::settled(Outcome::Removed),
        })
    }

    async fn apply(&self, handle: &mut ServiceHandle, change: Change) -> Result<Outcome> {
        if let Change::Release = change {
            handle.annotate(&[(KUBE_VIP_ADDRESSES.name(), None)]).await?;
            return Ok(Outcome::Removed);
        }
        let service = handle.service();
        let take = |book: &mut Book| {
            let addresses = addresses(&self.choose_or_wait(book, service)?);
            let is_kept = book.ledger.hand_out(service, &addresses);
            is_kept.then_some(addresses).ok_or_else(|| Error::conflict("the Service has changed"))
        };
        let addresses = self.register.with(&self.cluster, take).await?;
        if !is_announced(service, &addresses)? {
            let list = addresses.iter().map(IpAddr::to_string).collect::<Vec<_>>().join(",");
            handle.annotate(&[(KUBE_VIP_ADDRESSES.name(), Some(&list))]).await?;
        }
        Ok(ready(handle.service(), &addresses))
    }

    fn uses_members(&self) -> bool {
        false
    }
}

impl Pools {
    fn choose_or_wait(&self, book: &mut Book, service: &Service) -> Result<Vec<Choice<'_>>> {
        let choices = choose(service, &self.pools, &book.ledger);
        if !choices.as_ref().is_ok_and(|choices| choices.len() >= service.spec.ip_families.len()) {
            book.waiting.insert(service.key());
        }
        choices
    }
}

fn addresses(choices: &[Choice<'_>]) -> Vec<IpAddr> {
    choices.iter().map(|choice| choice.address).collect()
}

/// The order and spelling of an annotation that a user wrote are kept.
fn is_announced(service: &Service, addresses: &[IpAddr]) -> Result<bool> {
    let announced = announced(service)?;
    Ok(announced.len() == addresses.len()
        && addresses.iter().all(|address| announced.contains(address)))
}

fn steps(service: &Service, choices: &[Choice<'_>]) -> Result<Vec<String>> {
    let announced = announced(service)?;
    let gain = |&Choice { address, drawn_from }: &Choice<'_>| match drawn_from {
        Some(pool) => Some(format!("assign an {} address from pool {pool:?}", family_of(&address))),
        None if !published(service).any(|known| known == address) => {
            Some(format!("assign {address}"))
        }
        None if !announced.contains(&address) => Some(format!("have kube-vip announce {address}")),
        None => None,
    };
    let dropped =
        announced.iter().filter(|address| choices.iter().all(|choice| choice.address != **address));
    Ok(choices
        .iter()
        .filter_map(gain)
        .chain(dropped.map(|address| format!("release {address}")))
        .collect())
}

/// kube-vip writes the status too, in the annotation's order and with ports. A status that has the
/// right addresses therefore stays as it is, or the two would overwrite each other for ever.
fn ready(service: &Service, addresses: &[IpAddr]) -> Outcome {
    let is_right = service.ingress().len() == addresses.len()
        && addresses.iter().all(|address| published(service).any(|known| known == *address));
    Outcome::Ready(if is_right {
        service.ingress().to_vec()
    } else {
        addresses.iter().map(Ingress::ip).collect()
    })
}
