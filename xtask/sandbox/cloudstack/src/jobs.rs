//! Asynchronous jobs. A job takes effect once its time has passed, whether or not anyone polls it.

use serde_json::json;
use tokio::time::Instant;

use crate::call::{Call, TIME_FORMAT};
use crate::fault::{Fault, Response};
use crate::model::{Cloud, Queued};

impl Cloud {
    /// Queues a job and gives the command's immediate response.
    pub(crate) fn start_job(
        &mut self,
        call: &Call,
        created: Option<String>,
        effect: impl FnOnce(&mut Cloud) -> Response + Send + 'static,
    ) -> Response {
        // Any caller may choose the id. The command's record is written by now, and stays.
        let id = call.get("customjobid").map_or_else(|| self.new_id(), str::to_owned);
        Fault::when(self.jobs.origins.contains_key(&id), "UUID already exists")?;
        self.issued.insert(id.clone());
        self.jobs.origins.insert(id.clone(), (self.now(), created.clone()));
        let network = self.network_of(call).filter(|_| self.settings.serial_jobs);
        let previous =
            self.jobs.queue.iter().rfind(|job| network.is_some() && job.network == network);
        let due = previous.map_or_else(Instant::now, |job| job.due) + self.settings.job_time;
        let response = json!({"id": created, "jobid": id});
        self.jobs.queue.push(Queued {
            id,
            command: call.command().into(),
            due,
            network,
            created,
            subject: call.get("id").map(str::to_owned),
            effect: Box::new(effect),
        });
        Ok(response)
    }

    /// Tags, and an acquisition for a VPC, are in no network's queue.
    fn network_of(&self, call: &Call) -> Option<String> {
        if let Some(network) = call.get("networkid") {
            return Some(network.into());
        }
        if call.command().ends_with("StaticRoute") {
            return self.vpc().map(str::to_owned);
        }
        let id = call.get("id").or(call.get("ipaddressid")).or(call.get("lbruleid"))?;
        if let Some(rule) = self.rules.get(id) {
            return Some(rule.network.clone());
        }
        let address = self.firewall.get(id).map_or(id, |rule| &rule.address);
        self.addresses.get(address)?.network.clone()
    }

    /// The id of an unfinished job on this entity.
    pub(crate) fn job_on(&self, entity: &str) -> Option<&str> {
        let is_on = |job: &&Queued| {
            job.subject.as_ref().or(job.created.as_ref()).is_some_and(|id| id == entity)
        };
        self.jobs.queue.iter().find(is_on).map(|job| job.id.as_str())
    }

    /// Restarts the management server. Its unfinished jobs fail, and nothing cleans up after them.
    pub fn restart_server(&mut self) {
        for job in std::mem::take(&mut self.jobs.queue) {
            match (job.command.as_str(), &job.subject) {
                // The job writes the record first, and programs the router afterwards.
                ("updateLoadBalancerRule", Some(id)) => {
                    let programmed = self.rules.get(id).map(|rule| rule.cidrs.clone());
                    (job.effect)(self).ok();
                    self.rules.entry(id.clone()).and_modify(|it| it.programmed_cidrs = programmed);
                }
                ("assignToLoadBalancerRule", Some(id)) => {
                    (job.effect)(self).ok();
                    self.unapplied.insert(id.clone());
                }
                ("createFirewallRule" | "createStaticRoute", _) => {
                    self.unapplied.extend(job.created)
                }
                _ => {}
            }
            self.jobs.cancelled.push(job.id);
        }
    }

    /// Drops the records of all finished jobs, as the server does a day after their end.
    pub fn expire_jobs(&mut self) {
        for (id, _) in self.jobs.finished.drain() {
            self.jobs.origins.remove(&id);
        }
    }

    fn take_due_job(&mut self, now: Instant) -> Option<Queued> {
        let mut blocked = Vec::new();
        let index = self.jobs.queue.iter().position(|job| {
            let waits = job.due > now
                || self.held_jobs.contains(&job.command)
                || job.network.as_ref().is_some_and(|network| blocked.contains(&network));
            blocked.extend(&job.network);
            !waits
        })?;
        Some(self.jobs.queue.remove(index))
    }

    pub(crate) fn finish_due_jobs(&mut self) {
        let now = Instant::now();
        while let Some(job) = self.take_due_job(now) {
            let result = match self.failing_jobs.iter().position(|command| *command == job.command)
            {
                Some(index) => {
                    Err(Fault::new(530, format!("Failed to {}", self.failing_jobs.remove(index))))
                }
                None => (job.effect)(self),
            };
            if let (Err(_), Some(id)) = (&result, &job.created) {
                self.rules.remove(id);
                self.firewall.remove(id);
                self.routes.remove(id);
                self.acl_items.remove(id);
                self.free_address(id);
            }
            self.jobs.finished.insert(job.id, result);
        }
    }
}

pub(crate) fn query(cloud: &mut Cloud, call: &Call) -> Response {
    let id = call.required("jobid")?;
    let origin = cloud.jobs.origins.get(id);
    let (created, entity) = origin.ok_or_else(|| Fault::parameter("Unable to find a job"))?;
    let created = created.strftime(TIME_FORMAT).to_string();
    if cloud.jobs.cancelled.iter().any(|cancelled| cancelled == id) {
        return Ok(json!({
            "jobid": id, "jobstatus": 2, "jobresultcode": 530, "jobresulttype": "text",
            "jobresult": "The management server restarted, and the job was cancelled",
            "jobinstanceid": entity, "created": created,
        }));
    }
    let (status, code, result) = match cloud.jobs.finished.get(id) {
        None => (0, 0, None),
        Some(Ok(result)) => (1, 0, Some(result.clone())),
        Some(Err(fault)) => {
            (2, 530, Some(json!({"errorcode": fault.code, "errortext": fault.text})))
        }
    };
    Ok(json!({
        "jobid": id, "jobstatus": status, "jobprocstatus": 0, "jobresultcode": code,
        "jobresulttype": result.as_ref().map(|_| "object"), "jobresult": result,
        "jobinstanceid": entity, "created": created,
    }))
}

pub(crate) fn success() -> Response {
    Ok(json!({"success": true}))
}
