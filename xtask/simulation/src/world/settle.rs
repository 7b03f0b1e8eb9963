//! The checks that are made once the faults have stopped, and those at the end of a run.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::Duration;

use anyhow::Result;
use sandbox::objects::{items, text};
use tokio::time::Instant;

use super::{USUAL_JOB_TIME, World, fail_at, view};
use crate::keys::key_of;
use crate::oracle::Kind;
use crate::script::{CLUSTERS, Edit, Feature};
use crate::trace::Topic;

/// A controller whose read hangs is silent for this long, and still has work to do.
const READ_DEADLINE: Duration = Duration::from_secs(30);
/// With no write for this long, the controllers have finished.
const SILENCE: Duration = Duration::from_secs(20);
/// A Node's addresses are read every 5 minutes, and the longest backoff or delay is as long again.
const RECOVERY: Duration = Duration::from_secs(11 * 60);
const DRIFT_CHECK_PERIOD: Duration = Duration::from_secs(10 * 60);
/// When an operator has a look at a cluster that is not right yet.
const REMEDIES_AFTER: [u64; 3] = [60, 180, 330];

impl World<'_> {
    /// Stops every fault, and waits until the cloud is right and the controllers are silent.
    pub(super) async fn settle(&mut self) -> Result<()> {
        let (start, job_time) = (Instant::now(), self.job_time);
        self.injector.heal();
        self.recover(start + RECOVERY).await?;
        self.set_job_time(job_time.min(USUAL_JOB_TIME));
        let drift =
            if self.setup.has(Feature::Drift) { DRIFT_CHECK_PERIOD } else { Duration::ZERO };
        let idle_from = start.max(self.busy_until);
        let mut remedies =
            REMEDIES_AFTER.map(|it| idle_from + Duration::from_secs(it)).into_iter().peekable();
        loop {
            self.pass((start.elapsed() / 10).clamp(SILENCE / 4, SILENCE)).await?;
            let is_overdue = Instant::now() > idle_from + RECOVERY + drift;
            let is_silent = self.commands.is_empty()
                && start.max(self.written_at).max(self.busy_until).elapsed() >= SILENCE
                && self.restarted_at().is_none_or(|at| at.elapsed() >= SILENCE);
            if is_silent || is_overdue {
                let held = self.held().await?;
                let mut differences = self.oracle.differences(&self.view(), &held);
                if differences.is_empty() && is_silent {
                    break;
                }
                if differences.is_empty() {
                    differences.push(Kind::WriteLoop.because("all is right, but the writes go on"));
                }
                fail_at(if is_overdue { differences } else { Vec::new() })?;
            }
            if remedies.next_if(|at| *at <= Instant::now()).is_some() {
                for cluster in 0..self.clusters.len() {
                    self.follow_remedies(cluster).await?;
                }
            }
        }
        self.trace.note(Topic::Script, "all is right".into());
        self.oracle.settled(&view(&self.clusters, &*self.cloud, &self.machines));
        self.set_job_time(job_time);
        // The trace has all of these calls.
        self.cloud.traffic().clear();
        self.clusters.iter().for_each(|cluster| drop(cluster.traffic.clear()));
        fail_at(std::mem::take(&mut self.oracle.violations))
    }

    /// The address of all that the cloud holds for the clusters, or its name if it has none.
    async fn held(&self) -> Result<BTreeSet<String>> {
        let balancers = self.cloud.balancers(&[]).await?.into_iter();
        let leftovers = self.cloud.leftovers().await?.into_iter();
        let leftovers = leftovers.map(|it| it.rsplit(' ').next().unwrap_or_default().to_owned());
        let mut held =
            BTreeSet::from_iter(balancers.map(|it| it.address.unwrap_or(it.name)).chain(leftovers));
        // On darvaza a Service has an address of each family, and the simulator names only the first.
        for service in
            self.clusters[0].services().iter().filter(|_| !self.setup.provider.has_cloud())
        {
            let announced = crate::keys::annotation(service, crate::keys::KUBE_VIP_ADDRESSES);
            held.extend(announced.into_iter().flat_map(|it| it.split(',')).map(str::to_owned));
        }
        Ok(held)
    }

    /// Deletes every Service, releases what was kept, and looks for what is left.
    pub(super) async fn finish(&mut self) -> Result<()> {
        self.set_job_time(Duration::ZERO);
        for cluster in 0..self.clusters.len() {
            self.check_plan(cluster).await?;
        }
        self.trace.note(Topic::Script, "every Service is resumed and deleted".into());
        for cluster in 0..self.clusters.len() {
            for key in self.clusters[cluster].services().iter().map(|service| key_of(service)) {
                self.edit_service(cluster, &key, &Edit::Paused(false)).await?;
                self.delete_service(cluster, &key).await?;
            }
        }
        self.settle().await?;
        let mut doubtful = String::new();
        for cluster in 0..self.clusters.len() {
            doubtful += &self.release_all(cluster).await?;
        }
        self.pass(Duration::from_secs(5)).await?;

        let (mut found, mut lost_requests) = (Vec::new(), 0..self.oracle.lost_requests);
        for left in self.held().await? {
            let is_excused = self.is_bare_address(&left)
                && (self.was_reported(&left, &doubtful) || lost_requests.next().is_some());
            if !is_excused {
                found.push(
                    Kind::Leaked.because(format!("{left} is left in the cloud after `cleanup`")),
                );
            }
        }
        let (before, now) = (&self.foreign, self.cloud.foreign().await?);
        if now != *before {
            found.push(Kind::ForeignTouched.because(format!("{before} became {now}")));
        }
        let secrets = self.cloud.secrets();
        let has_secret = |line: &str| secrets.iter().any(|secret| line.contains(secret));
        let shown = self.trace.find(&[Topic::Change, Topic::Warning, Topic::Log], has_secret);
        found.extend(shown.map(|line| Kind::SecretShown.because(line)));
        fail_at(found)
    }

    async fn check_plan(&mut self, cluster: usize) -> Result<()> {
        if !self.oracle.is_all_served(&self.view(), cluster) {
            return Ok(());
        }
        let mut exit = self.command(cluster, &["plan"]).await?;
        // A change by hand may alter no packet's way, and the manual gives its repair a whole period.
        // The oracle does not wait for the addresses of a stopped machine either.
        let has_stopped_machine = self.machines.values().any(|machine| !machine.is_running);
        let awaits_drift_check = self.setup.has(Feature::Drift) || has_stopped_machine;
        if exit.code == 2 {
            self.pass(if awaits_drift_check { DRIFT_CHECK_PERIOD } else { READ_DEADLINE }).await?;
            self.settle().await?;
            exit = self.command(cluster, &["plan"]).await?;
        }
        let what =
            format!("`plan` ends with {} in {}: {}", exit.code, CLUSTERS[cluster], exit.stdout);
        fail_at(Vec::from_iter((exit.code != 0).then(|| Kind::WrongCommand.because(what))))
    }

    /// Returns what `cleanup` lists with no cluster ID, which an operator leaves as perhaps another's.
    async fn release_all(&mut self, cluster: usize) -> Result<String> {
        let (inventory, mut names) = (self.inventory(cluster).await?, BTreeSet::new());
        if inventory.is_null() {
            fail_at(vec![Kind::WrongCommand.because("`cleanup` fails")])?;
        }
        let (unmarked, ours): (Vec<_>, Vec<_>) =
            items(&inventory["items"]).iter().partition(|item| item["state"] == "unmarked");
        for item in ours {
            let (key, state) = ((cluster, text(&item["name"]).to_owned()), text(&item["state"]));
            let is_kept = state == "kept" && self.oracle.addresses.may_be_kept(&key);
            if !is_kept && !self.oracle.expects_orphans {
                let what = format!("`cleanup` lists as {state}: {}", text(&item["resource"]));
                fail_at(vec![Kind::Leaked.because(what)])?;
            }
            // An address is released only once the orphans that are on it have gone.
            names.insert((state == "kept", key));
        }
        for (_, key) in names {
            self.oracle.addresses.give_up(&key);
            self.command(cluster, &["cleanup", "--yes", &key.1]).await?;
        }
        Ok(unmarked.iter().map(|item| format!("{}\n", item["resource"])).collect())
    }

    fn is_bare_address(&self, left: &str) -> bool {
        left.parse::<IpAddr>().is_ok()
            && self.cloud.listeners().iter().all(|it| it.address.ip().to_string() != left)
    }

    /// Whether a Warning, or the `doubtful` part of `cleanup`'s list, names an address that the
    /// controller could not claim.
    fn was_reported(&self, left: &str, doubtful: &str) -> bool {
        let names_it =
            |line: &str| line.split(left).skip(1).any(|rest| !rest.starts_with(char::is_numeric));
        self.oracle.may_leak_with_a_warning()
            && (names_it(doubtful) || self.trace.find(&[Topic::Warning], names_it).is_some())
    }
}
