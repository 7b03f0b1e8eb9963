//! Finds the address of a request whose response was lost.

use std::time::Duration;

use ccm_core::{Error, Result, Service};
use tokio::time::Instant;

use super::ownership::Fit;
use super::reader::Depth;
use super::search::{Obstacle, Search, is_recent};
use crate::api::{Address, Network, TAGGING};
use crate::load_balancer::annotations::{ACQUIRED, ACQUIRING_SINCE};
use crate::load_balancer::marks::{Owner, address_name};

/// How long an unanswered request, and the tags that were sent after it, get to take effect.
const SETTLING_TIME: Duration = Duration::from_secs(5);

impl Search<'_> {
    /// Looks for what an unanswered request acquired. `None` if it is safe to ask again.
    pub(super) async fn recover(&mut self, network: &Network) -> Result<Option<Obstacle>> {
        if let Some(waiting) = self.let_request_settle().or(self.await_sharers_request()?) {
            return Ok(Some(waiting));
        }
        let mut lost = self.lost().await?;
        lost.retain(|(_, address)| !address.is_outside(network));
        if let Some((_, address)) = lost.iter().find(|(_, address)| self.is_busy(address)) {
            return Ok(Some(Obstacle::busy(address)));
        }
        match lost.iter().find(|(_, address)| address.is_usable()) {
            Some((Fit::Likely, address)) => Ok(Some(Obstacle::Recovered(Box::new(address.clone())))),
            Some((Fit::Possible, Address { ip, .. })) => Err(Error::transient(format!(
                "address {ip} may have been acquired by a request that went unanswered, so no other is acquired"
            ))
            .remedy(format_args!(
                "release it, or name it in spec.loadBalancerIP, or if it is another's remove the annotation {}",
                ACQUIRING_SINCE.name()
            ))),
            None => {
                self.suspects = lost.into_iter().map(|(_, address)| address.ip).collect();
                Ok(None)
            }
        }
    }

    pub(super) fn let_request_settle(&self) -> Option<Obstacle> {
        self.unanswered_at()?;
        let since = self
            .memory
            .of(&self.base, |facts| *facts.unanswered_since.get_or_insert_with(Instant::now));
        (since.elapsed() < SETTLING_TIME).then(|| {
            Obstacle::Waiting("An earlier request for an address may still take effect".into())
        })
    }

    /// Another Service with the same address name may have acquired an address that has no tag yet.
    fn await_sharers_request(&self) -> Result<Option<Obstacle>> {
        let sharers = self.request.address.sharers();
        let is_acquiring = |other: &Service| {
            ACQUIRING_SINCE
                .get(&other.metadata)
                .and_then(|at| at.parse().ok())
                .is_some_and(is_recent)
        };
        if !self.reader.api.permissions.allow(TAGGING)
            && sharers.iter().any(|it| !it.ingress().is_empty())
        {
            return Err(Error::invalid(
                "the key may not call createTags, so no address can be shared by name",
            )
            .remedy("share it through spec.loadBalancerIP"));
        }
        let other = sharers.iter().find(|it| self.asked_at().is_none() && is_acquiring(it));
        Ok(other
            .map(|it| Obstacle::Waiting(format!("Service {} is acquiring the address", it.key()))))
    }

    /// Unused addresses that appeared when the Service last asked for one, the likeliest first.
    async fn lost(&self) -> Result<Vec<(Fit, Address)>> {
        let Some(asked_at) = self.unanswered_at() else { return Ok(Vec::new()) };
        let mut found = Vec::new();
        for address in self.reader.addresses(true).await? {
            let is_claimed = self.has_own_tag(&address);
            let fit = if is_claimed { Some(Fit::Likely) } else { Fit::of(&address, asked_at) };
            // A kept address is idle too, and may have lost every tag but its name.
            let is_named =
                address_name::marks_on(&address).any(|mark| !self.request.address.is_for(&mark));
            let Some(fit) = fit.filter(|_| !is_named && !self.is_anothers(&address)) else {
                continue;
            };
            let frontend =
                self.reader.frontend(&self.base, address, &[], Depth::WithNeighbours).await?;
            if is_claimed || frontend.is_idle() {
                found.push((fit, frontend.address));
            }
        }
        found.sort_by_key(|(fit, address)| {
            let distance = address.allocated_at().map(|at| at.duration_since(asked_at).abs());
            (*fit, !self.has_own_tag(address), Owner::of(address).is_some(), distance)
        });
        Ok(found)
    }

    /// A request for one particular address can have acquired no other, so it leaves no suspect.
    pub(super) async fn find_suspects(&mut self) -> Result<()> {
        if self.request.goal.service().is_some_and(|it| ACQUIRED.get(&it.metadata).is_none()) {
            self.suspects = self.lost().await?.into_iter().map(|(_, address)| address.ip).collect();
        }
        Ok(())
    }
}
