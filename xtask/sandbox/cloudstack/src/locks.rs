//! The locks on an account and on an address. A call that finds its lock taken tries again 5 s later.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::Duration;

use sandbox::lock;
use tokio::time::{Instant, sleep};

use crate::Cloud;
use crate::call::Call;

const POLL: Duration = Duration::from_secs(5);

/// Until when each lock is held by a call.
pub(crate) type Locks = BTreeMap<String, Instant>;

/// Returns once the call has had its lock for [`lock_time`](crate::Settings::lock_time).
pub(crate) async fn pass(cloud: &Mutex<Cloud>, call: &Call) {
    let time = lock(cloud).settings.lock_time;
    let name = match call.command() {
        "associateIpAddress" => Some("the account"),
        "createLoadBalancerRule" => call.get("publicipid"),
        "createFirewallRule" => call.get("ipaddressid"),
        _ => None,
    };
    let Some(name) = name.filter(|_| !time.is_zero()) else { return };
    while !lock(cloud).try_lock(name, time) {
        sleep(POLL).await;
    }
    sleep(time).await;
}

impl Cloud {
    fn try_lock(&mut self, name: &str, time: Duration) -> bool {
        self.finish_due_jobs();
        let mut subjects =
            self.jobs.queue.iter().filter_map(|job| job.created.as_ref().or(job.subject.as_ref()));
        let has_firewall_job =
            subjects.any(|id| self.firewall.get(id).is_some_and(|rule| rule.address == name));
        let now = Instant::now();
        if has_firewall_job || self.locks.get(name).is_some_and(|until| *until > now) {
            self.lock_waits += 1;
            return false;
        }
        self.locks.insert(name.to_owned(), now + time);
        true
    }
}
