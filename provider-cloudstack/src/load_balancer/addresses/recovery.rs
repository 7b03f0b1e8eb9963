//! Finds the address of a request whose response was lost.

use std::time::Duration;

use ccm_core::{Error, Result};
use tokio::time::Instant;

use super::{Found, Search, Target, busy};
use crate::api::{Address, Network};
use crate::load_balancer::annotations::{ACQUIRED, ACQUIRING_SINCE};
use crate::load_balancer::marks::Owner;
use crate::load_balancer::naming;
use crate::load_balancer::observe::Depth;
use crate::load_balancer::ownership::Fit;

/// How long an unanswered request, and the tags that were sent after it, get to take effect.
const SETTLING_TIME: Duration = Duration::from_secs(5);

impl Search<'_> {
    /// Looks for what an unanswered request acquired. `None` if it is safe to ask again.
    pub(super) async fn recover(&mut self, network: &Network) -> Result<Option<Found<Target>>> {
        if let Some(waiting) = self.let_request_settle() {
            return Ok(Some(waiting));
        }
        let mut lost = self.lost().await?;
        lost.retain(|(_, address)| !address.is_outside(network));
        if let Some((_, address)) = lost.iter().find(|(_, address)| self.is_busy(address)) {
            return Ok(Some(busy(address)));
        }
        match lost.iter().find(|(_, address)| address.is_usable()) {
            Some((Fit::Likely, address)) => Ok(Some(Found::Recovered(Box::new(address.clone())))),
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

    pub(super) fn let_request_settle<T>(&self) -> Option<Found<T>> {
        self.unanswered_at()?;
        let since = self
            .states
            .of(self.service, |state| *state.unanswered_since.get_or_insert_with(Instant::now));
        (since.elapsed() < SETTLING_TIME).then(|| {
            Found::Waiting("An earlier request for an address may still take effect".into())
        })
    }

    /// Unused addresses that appeared when the Service last asked for one, the likeliest first.
    async fn lost(&self) -> Result<Vec<(Fit, Address)>> {
        let Some(asked_at) = self.unanswered_at() else { return Ok(Vec::new()) };
        let mut found = Vec::new();
        for address in self.observer.addresses(true).await? {
            let is_claimed = self.has_own_tag(&address);
            let fit = if is_claimed { Some(Fit::Likely) } else { Fit::of(&address, asked_at) };
            // A kept address is idle too, and may have lost every tag but its name.
            let is_named = naming::marks_on(&address).any(|mark| !self.claim.is_for(&mark));
            let Some(fit) = fit.filter(|_| !is_named && !self.is_anothers(&address)) else {
                continue;
            };
            let frontend =
                self.observer.frontend(&self.base, address, &[], Depth::WithNeighbours).await?;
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

    /// A request for one particular address leaves no doubt about what it acquired.
    pub(super) async fn note_suspects(&mut self) -> Result<()> {
        if ACQUIRED.get(&self.service.metadata).is_none() {
            self.suspects = self.lost().await?.into_iter().map(|(_, address)| address.ip).collect();
        }
        Ok(())
    }
}
