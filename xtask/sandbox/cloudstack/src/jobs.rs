//! Asynchronous jobs. A job takes effect once its time has passed, whether or not anyone polls it.

use std::collections::{HashMap, VecDeque};
use std::time::Instant;

use serde_json::json;

use crate::Cloud;
use crate::call::{Answer, Call, Fault};

type Effect = Box<dyn FnOnce(&mut Cloud) -> Answer + Send>;

struct Queued {
    id: String,
    command: String,
    due: Instant,
    /// The record that the command wrote before it answered, which a failure takes back.
    created: Option<String>,
    /// The entity in the parameter `id`.
    subject: Option<String>,
    effect: Effect,
}

#[derive(Default)]
pub(crate) struct Jobs {
    queue: VecDeque<Queued>,
    finished: HashMap<String, Answer>,
}

impl Cloud {
    /// Queues a job and gives the command's immediate answer.
    pub(crate) fn start_job(
        &mut self,
        call: &Call,
        created: Option<String>,
        effect: impl FnOnce(&mut Cloud) -> Answer + Send + 'static,
    ) -> Answer {
        let id = self.new_id();
        let previous = self.jobs.queue.back().filter(|_| self.settings.serial_jobs);
        let due = previous.map_or_else(Instant::now, |job| job.due) + self.settings.job_time;
        let answer = json!({"id": created, "jobid": id});
        self.jobs.queue.push_back(Queued {
            id,
            command: call.command().into(),
            due,
            created,
            subject: call.get("id").map(str::to_owned),
            effect: Box::new(effect),
        });
        Ok(answer)
    }

    /// The id of an unfinished job on this entity.
    pub(crate) fn job_on(&self, entity: &str) -> Option<&str> {
        let job = self.jobs.queue.iter().find(|job| job.subject.as_deref() == Some(entity))?;
        Some(&job.id)
    }

    pub(crate) fn finish_due_jobs(&mut self) {
        let now = Instant::now();
        while let Some(job) = self.jobs.queue.pop_front_if(|job| job.due <= now) {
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
                self.acl_items.remove(id);
                self.release_address(id);
            }
            self.jobs.finished.insert(job.id, result);
        }
    }
}

pub(crate) fn query(cloud: &mut Cloud, call: &Call) -> Answer {
    let id = call.required("jobid")?;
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
    }))
}

pub(crate) fn success() -> Answer {
    Ok(json!({"success": true}))
}
