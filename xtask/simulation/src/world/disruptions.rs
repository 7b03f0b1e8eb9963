//! The faults that a script asks for, and their ends.

use std::time::Duration;

use anyhow::Result;
use ccm_core::testing::Process;
use sandbox::Simulator;
use sandbox::objects::uid;
use serde_json::json;
use tokio::time::Instant;

use super::World;
use super::injector::{Fate, Rule};
use super::services::status_path;
use crate::oracle::Author;
use crate::script::{CLUSTERS, Disruption, Key, Side};
use crate::trace::Topic;

/// How long a fault waits for the write that it is aimed at.
const AMBUSH: Duration = Duration::from_secs(120);
/// The lag of reads that the manual says the controller allows for.
const ASSUMED_LAG: Duration = Duration::from_secs(3);
/// After a fault of its connection, a watch may need its deadline and a backoff to catch up.
const CATCHING_UP: Duration = Duration::from_secs(90);
/// STACKIT issues no token to a machine whose clock is ahead, so a skew has to end.
const SKEW_LASTS: Duration = Duration::from_secs(90);
const RIVAL_PERIOD: Duration = Duration::from_millis(400);

/// What is due some time after a disruption began.
pub enum Recovery {
    Thaw { cluster: usize, replica: usize },
    PublishFiles,
    OwnCredentials { cluster: usize },
    TrueClock { cluster: usize, replica: usize },
    WipeStatus { cluster: usize, service: Key },
}

impl World<'_> {
    pub(super) async fn disrupt(&mut self, cluster: usize, disruption: Disruption) -> Result<()> {
        if self.add_rule(cluster, disruption) {
            return Ok(());
        }
        if self.strike(cluster, disruption).await? {
            self.injector.count(disruption.kind());
        }
        Ok(())
    }

    fn leader(&self, cluster: usize) -> usize {
        self.oracle.fencing[cluster].leader().unwrap_or_default()
    }

    /// False if it is no fault of single calls. Those are counted as the calls meet them.
    fn add_rule(&mut self, cluster: usize, disruption: Disruption) -> bool {
        let (rule, length) = match disruption {
            Disruption::Flaky { side, percent, length, seed } => {
                if side == Side::ApiServer {
                    self.oracle.saw_blinding(length + CATCHING_UP);
                }
                (Rule::Flaky { side, percent, random: fastrand::Rng::with_seed(seed) }, length)
            }
            Disruption::Outage(fault, length) => (Rule::Outage(fault), length),
            Disruption::LaggingReads { lag, length } => {
                self.cloud.traffic().set_longest_lag(lag);
                let until = (lag > ASSUMED_LAG).then(|| Instant::now() + length + lag);
                self.oracle.addresses.lags_until = self.oracle.addresses.lags_until.max(until);
                (Rule::Lag { is_long: lag > ASSUMED_LAG }, length)
            }
            Disruption::Partition(length) => {
                self.oracle.saw_blinding(length + CATCHING_UP);
                (Rule::Partition { cluster, replica: self.leader(cluster) }, length)
            }
            Disruption::KillAtWrite { side, skip, arrives } => {
                (Rule::AtWrite { side, skip, arrives, then: Fate::Killed }, AMBUSH)
            }
            Disruption::FreezeAtWrite { skip, length } => {
                let then = Fate::ThawedAfter(length);
                (Rule::AtWrite { side: Side::Cloud, skip, arrives: true, then }, AMBUSH)
            }
            _ => return false,
        };
        self.injector.add(rule, length);
        true
    }

    /// False if there was nothing to strike.
    async fn strike(&mut self, cluster: usize, disruption: Disruption) -> Result<bool> {
        let (leader, now) = (self.leader(cluster), Instant::now());
        let (plane, replicas) =
            (self.clusters[cluster].plane.clone(), &mut self.clusters[cluster].replicas);
        match disruption {
            Disruption::Kill { down } => replicas[leader].kill(Some(down)),
            Disruption::Terminate => replicas[leader].signal(Process::stop),
            Disruption::Freeze(length) => self.freeze(cluster, leader, length),
            Disruption::SkewedClock(seconds) => {
                replicas[leader].skew = seconds;
                replicas[leader].kill(None);
                self.agenda
                    .push((now + SKEW_LASTS, Recovery::TrueClock { cluster, replica: leader }));
            }
            Disruption::RestartApiServer(length) => {
                self.oracle.saw_blinding(length + CATCHING_UP);
                plane.stop_api_server();
                self.pass(length).await?;
                plane.restart_api_server().await?;
            }
            Disruption::ExpireWatches => {
                self.oracle.saw_blinding(CATCHING_UP);
                self.clusters[cluster].api.compact();
                self.clusters[cluster].api.break_watches();
            }
            Disruption::RestoreEtcd => return self.restore_etcd(cluster).await,
            Disruption::RivalStatusWriter(service, times) => {
                let wipe =
                    |turn| (now + RIVAL_PERIOD * turn, Recovery::WipeStatus { cluster, service });
                self.agenda.extend((0..times.into()).map(wipe));
                return Ok(self.clusters[cluster].service(service).is_some());
            }
            Disruption::RevokeCredentials(delay) => {
                self.cloud.rotate_credentials().await?;
                self.cloud.revoke_old_credentials().await?;
                self.agenda.push((now + delay, Recovery::PublishFiles));
            }
            Disruption::OtherCredentials(length) => {
                self.switch_credentials(cluster, true);
                self.agenda.push((now + length, Recovery::OwnCredentials { cluster }));
            }
            Disruption::Tamper(service) => return self.tamper(cluster, service).await,
            Disruption::NormalisingCloud => return Ok(self.cloud.start_normalising()),
            _ => return Ok(false),
        }
        Ok(true)
    }

    fn freeze(&mut self, cluster: usize, replica: usize, length: Duration) {
        self.oracle.saw_blinding(length);
        self.clusters[cluster].replicas[replica].signal(Process::freeze);
        self.agenda.push((Instant::now() + length, Recovery::Thaw { cluster, replica }));
    }

    /// A replica has been frozen in the middle of a write.
    pub(super) fn seal_fate(&mut self, cluster: usize, replica: usize, fate: Fate) {
        let kind = match fate {
            Fate::Killed => {
                self.clusters[cluster].replicas[replica].kill(None);
                "kill"
            }
            Fate::ThawedAfter(length) => {
                self.freeze(cluster, replica, length);
                "freeze"
            }
        };
        self.trace
            .note(Topic::Change, format!("{}/{replica}: {kind} at that write", CLUSTERS[cluster]));
        self.injector.count(kind);
    }

    /// A running controller refuses another project's credentials, so new processes have to meet them.
    fn switch_credentials(&mut self, cluster: usize, are_others: bool) {
        for replica in &mut self.clusters[cluster].replicas {
            replica.has_other_credentials = are_others;
            replica.kill(None);
        }
    }

    async fn restore_etcd(&mut self, cluster: usize) -> Result<bool> {
        let Some(backup) = self.clusters[cluster].backed_up_at else { return Ok(false) };
        self.look(Author::Other).await?;
        self.clusters[cluster].services().iter().for_each(|service| self.oracle.saw_loss(service));
        self.clusters[cluster].plane.restore().await?;
        let services = self.clusters[cluster].services();
        self.oracle.saw_blinding(CATCHING_UP);
        self.oracle.saw_restore(cluster, backup, &services);
        let leases = self.clusters[cluster].api.objects("leases");
        let holder = leases.iter().find_map(|lease| lease["spec"]["holderIdentity"].as_str());
        self.oracle.fencing[cluster].saw_holder(holder.unwrap_or_default());
        self.report_nodes(cluster).await?;
        Ok(true)
    }

    async fn tamper(&mut self, cluster: usize, key: Key) -> Result<bool> {
        let Some(service) = self.clusters[cluster].service(key) else { return Ok(false) };
        let balancers = self.cloud.balancers(&[(*service).clone()]).await?;
        let own = balancers.iter().find(|it| it.owner.as_deref() == Some(uid(&service)));
        let Some(own) = own else { return Ok(false) };
        self.oracle.saw_blinding(Duration::ZERO);
        Simulator::tamper(&*self.cloud, &own.name).await
    }

    /// Does all that is due by `time`.
    pub(super) async fn recover(&mut self, time: Instant) -> Result<()> {
        for (_, recovery) in Vec::from_iter(self.agenda.extract_if(.., |(at, _)| *at <= time)) {
            match recovery {
                Recovery::Thaw { cluster, replica } => {
                    self.trace
                        .note(Topic::Change, format!("{}/{replica} thaws", CLUSTERS[cluster]));
                    self.oracle.fencing[cluster].saw_thaw(replica);
                    self.clusters[cluster].replicas[replica].signal(Process::thaw);
                }
                Recovery::TrueClock { cluster, replica } => {
                    let replica = &mut self.clusters[cluster].replicas[replica];
                    replica.skew = 0;
                    replica.kill(None);
                }
                Recovery::PublishFiles => self.publish_files(),
                Recovery::OwnCredentials { cluster } => self.switch_credentials(cluster, false),
                Recovery::WipeStatus { cluster, service } => {
                    let (cluster, wiped) =
                        (&self.clusters[cluster], json!({"status": {"conditions": null}}));
                    if let Some(service) = cluster.service(service) {
                        // The API server may be down.
                        cluster.plane.patch(&status_path(&service), &wiped).await.ok();
                    }
                }
            }
        }
        Ok(())
    }
}
