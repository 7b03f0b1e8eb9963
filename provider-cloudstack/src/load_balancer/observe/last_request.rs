//! Finds out what became of a request for an address whose response or process was lost.
//!
//! The server lets a caller choose the ID of a job. We derive it from the time that is written on the
//! Service before the request, and the job names the address. So nothing is guessed.

use std::time::Duration;

use ccm_core::{Error, Result, Service};
use k8s_openapi::jiff::{SignedDuration, Timestamp};
use tokio::time::Instant;

use super::ownership::CLOCK_SKEW;
use super::reader::Depth;
use super::search::{Obstacle, Search};
use crate::api::{Address, AddressState, Job, TAGGING};
use crate::load_balancer::annotations;
use crate::load_balancer::marks::{Owner, address_name, owner};

/// How long an unanswered request gets to take effect.
const SETTLING_TIME: Duration = Duration::from_secs(5);
/// How long the address of a job that succeeded must stay unlisted before it counts as released.
const LISTING_TIME: Duration = Duration::from_secs(20);
/// How long a Service waits for the request of another with the same address name.
const SHARERS_TIME: SignedDuration = SignedDuration::from_mins(2);

impl Search<'_> {
    /// Takes the address of the Service's last request for its own. Until it is clear whether there
    /// is one, nothing else may be decided.
    pub(super) async fn settle_request(&mut self) -> Result<Option<Obstacle>> {
        let Some(asked_at) = self.asked_at() else { return Ok(None) };
        let job = match self.reader.api.job(&self.base.job_id(asked_at)).await {
            // The server has no such job, or it is another account's.
            Err(error) if matches!(error.status(), Some(431 | 531)) => None,
            job => Some(job?),
        };
        let patience = match job.as_ref().map(|job| &job.result) {
            Some(None) => return Ok(waiting("CloudStack is still acquiring the address")),
            Some(Some(Ok(()))) => LISTING_TIME,
            _ => SETTLING_TIME,
        };
        if let Some(job) = &job
            && let Some(address) = self.address_of(job).await?
        {
            self.facts.acquired = address.allocation();
            return Ok(None);
        }
        if !self.rules.is_empty() {
            return Ok(None);
        }
        let since = self.memory.of(&self.base, |it| *it.unanswered.get_or_insert(Instant::now()));
        if since.elapsed() < patience {
            return Ok(waiting("An earlier request for an address may still take effect"));
        }
        if job.is_none() {
            self.find_suspects(asked_at).await?;
        }
        Ok(None)
    }

    /// An address keeps its id from one holder to the next. The server records it just before it
    /// creates the job, so an allocation of another time is not the job's.
    async fn address_of(&self, job: &Job) -> Result<Option<Address>> {
        let (Some(id), Some(created)) = (&job.entity, job.created) else { return Ok(None) };
        let is_just_before =
            |at: Timestamp| (0..60).contains(&created.duration_since(at).as_secs());
        Ok(self.reader.api.get::<Address>(id, &[]).await?.filter(|it| {
            it.allocated_at().is_some_and(is_just_before) && !owner::is_anothers(it, &self.base)
        }))
    }

    /// A request can have acquired an address and have no job: if the server died in between, if a
    /// day has passed, or if an earlier release sent it. Such an address is only reported.
    async fn find_suspects(&mut self, asked_at: Timestamp) -> Result<()> {
        let is_near = |at: Timestamp| at.duration_since(asked_at).abs() <= CLOCK_SKEW;
        for it in self.reader.addresses().await? {
            let has_purpose =
                it.is_source_nat || it.is_system || it.state == AddressState::Reserved;
            let has_owner = Owner::of(&it).is_some() || address_name::is_named(&it);
            let is_known = self.is_anothers(&it) || self.requested_ip() == Some(&it.ip);
            if it.allocated_at().is_some_and(is_near) && !(has_purpose || has_owner || is_known) {
                let frontend = self.frontend(it, Depth::WithNeighbours).await?;
                self.suspects.extend(frontend.is_idle().then_some(frontend.address.ip));
            }
        }
        Ok(())
    }

    /// The address of the last request, if the Service has asked for another since, or if another
    /// has got its name.
    pub(super) async fn surplus(&mut self) -> Result<Option<Address>> {
        let marked = if self.asked_at().is_some() { self.marked().await? } else { Vec::new() };
        let is_spare = |it: &Address| !(address_name::is_named(it) || it.is_source_nat);
        let spare = marked.into_iter().find(|it| self.is_acquired(it) && is_spare(it));
        let Some(address) = spare else { return Ok(None) };
        let named = self.find_named(None).await?;
        let wanted = self.requested_ip().or(named.as_ref().map(|it| it.ip.as_str()));
        if wanted.is_none_or(|ip| ip == address.ip) || self.is_former(&address) {
            return Ok(None);
        }
        let frontend = self.frontend(address, Depth::WithNeighbours).await?;
        Ok((frontend.is_idle() && !frontend.address.has_job()).then_some(frontend.address))
    }

    /// Another Service with the same address name may have acquired an address that has no tag yet.
    pub(super) fn await_sharers(&self) -> Result<Option<Obstacle>> {
        let sharers = self.request.address.sharers();
        let is_shown = sharers.iter().any(|it| !it.ingress().is_empty());
        if is_shown && !self.reader.api.permissions.allow(TAGGING) {
            let problem = "the key may not call createTags, so no address can be shared by name";
            return Err(Error::invalid(problem).remedy("share it through spec.loadBalancerIP"));
        }
        let is_recent = |at| ccm_core::now().duration_since(at).abs() < SHARERS_TIME;
        let is_acquiring = |other: &Service| annotations::asked_at(other).is_some_and(is_recent);
        let other = sharers.iter().find(|it| self.asked_at().is_none() && is_acquiring(it));
        Ok(other.and_then(|it| waiting(&format!("Service {} is acquiring the address", it.key()))))
    }
}

fn waiting(why: &str) -> Option<Obstacle> {
    Some(Obstacle::Waiting(why.to_owned()))
}
