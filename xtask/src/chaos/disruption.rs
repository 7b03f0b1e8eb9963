//! The faults that hit more than one call, and the order in which they come.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use sandbox::{Access, Controller, Fault, Moment, Simulator, Traffic, lock, until, until_within};
use tokio::sync::Mutex;
use tokio::time::Instant;
use tokio::time::sleep;

use super::ledger::Check;
use super::replicas::{RENEW_DEADLINE, Replica, Replicas};
use super::spell;
use super::twin::Twin;
use super::workload::Workload;
use super::world::World;

/// The numbers of the system calls `epoll_wait` and `epoll_pwait`.
const EPOLL_WAITS: &[&str] = if cfg!(target_arch = "x86_64") { &["232", "281"] } else { &["22"] };

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Disruption {
    Pause,
    Terminate,
    KillBeforeCloudWrite,
    KillAfterCloudWrite,
    KillBeforeClusterWrite,
    KillAfterClusterWrite,
    RestartApiServer,
    ExpireWatches,
    ExpireCredentials,
    EmptyListings,
    PartialListings,
    LaggingReads,
    DeadConnections,
    OtherCredentials,
    RivalStatusWriter,
    SkewedClock,
    EtcdRestore,
    TwinCluster,
    NormalisingCloud,
    MinuteLongJob,
}

impl Disruption {
    fn applies_to(self, cloud: &dyn Simulator) -> bool {
        use Disruption::*;
        let needs_a_cloud = matches!(
            self,
            ExpireCredentials
                | EmptyListings
                | PartialListings
                | LaggingReads
                | DeadConnections
                | OtherCredentials
                | TwinCluster
        );
        !needs_a_cloud || cloud.abilities().credentials
    }
}

pub struct Disruptor<'a, 'w> {
    world: &'a World<'a>,
    workload: &'w Mutex<Workload<'a>>,
    twin: Option<&'w Twin<'a>>,
    random: fastrand::Rng,
    kinds: Vec<Disruption>,
    /// Dealt like cards, so that no kind comes twice before each has come once.
    deck: Vec<Disruption>,
}

impl<'a, 'w> Disruptor<'a, 'w> {
    /// An empty `only` means every kind.
    pub fn new(
        world: &'a World,
        workload: &'w Mutex<Workload<'a>>,
        twin: Option<&'w Twin<'a>>,
        random: fastrand::Rng,
        only: &[Disruption],
    ) -> Result<Self> {
        let mut kinds = if only.is_empty() { Disruption::value_variants() } else { only }.to_vec();
        kinds.retain(|kind| kind.applies_to(&world.stage.cloud));
        ensure!(!kinds.is_empty(), "these disruptions need a cloud");
        Ok(Self { world, workload, twin, random, kinds, deck: Vec::new() })
    }

    /// Lets the replicas work for a moment, and then disrupts them once.
    pub async fn strike(&mut self, replicas: &mut Replicas<'_>) -> Result<()> {
        use Disruption::*;
        let (world, stage) = (self.world, self.world.stage);
        replicas.roles(world).await?;
        sleep(Duration::from_millis(self.random.u64(1000..3000))).await;
        let (leader, standby) = replicas.roles(world).await?;
        replicas.collect_calls(world);
        let (leader, standby) = (&replicas.both[leader], &replicas.both[standby]);
        let (cloud, gateway) = (stage.cloud.traffic(), &leader.gateway.traffic);
        let (kind, length) = (self.draw(), Duration::from_millis(self.random.u64(2000..6000)));
        world.note(format!("{kind:?} begins"));
        match kind {
            Pause => self.pause(leader, standby).await?,
            Terminate => drop(leader.controller.terminate().await?),
            KillBeforeCloudWrite => self.kill(leader, cloud, Moment::Before).await,
            KillAfterCloudWrite => self.kill(leader, cloud, Moment::After).await,
            KillBeforeClusterWrite => self.kill(leader, gateway, Moment::Before).await,
            KillAfterClusterWrite => self.kill(leader, gateway, Moment::After).await,
            RestartApiServer => {
                let _paused = self.workload.lock().await;
                stage.cluster.restart_api_server().await?;
            }
            ExpireWatches => leader.gateway.expire_watches(),
            ExpireCredentials => {
                stage.cloud.rotate_credentials().await?;
                stage.cloud.revoke_old_credentials().await?;
                sleep(Duration::from_secs(1)).await;
                stage.write_files(Access::Valid)?;
            }
            EmptyListings => spell::of_faults(cloud, Fault::EmptyListing, length).await,
            PartialListings => spell::of_faults(cloud, Fault::PartialListing, length).await,
            LaggingReads => spell::of_faults(cloud, Fault::Stale, length).await,
            DeadConnections => spell::of_faults(cloud, Fault::Hang, length).await,
            OtherCredentials => spell::of_other_credentials(stage, replicas, leader).await?,
            RivalStatusWriter => spell::of_wiped_statuses(stage, length).await?,
            SkewedClock => spell::of_skew([leader, standby], &mut self.random, length).await?,
            EtcdRestore => self.workload.lock().await.restore_a_backup().await?,
            TwinCluster => {
                let twin = self.twin.context("there is no twin")?;
                let _controller = twin.run(replicas.invocation())?;
                tokio::join!(twin.clean_up(), sleep(length));
            }
            NormalisingCloud if stage.cloud.start_normalising() => {}
            MinuteLongJob if spell::of_a_slow_job(&stage.cloud).await => {}
            NormalisingCloud | MinuteLongJob => return Ok(()),
        }
        lock(&world.ledger).fault(&format!("{kind:?}"));
        Ok(())
    }

    fn draw(&mut self) -> Disruption {
        loop {
            if let Some(kind) = self.deck.pop() {
                return kind;
            }
            self.deck = self.kinds.clone();
            self.random.shuffle(&mut self.deck);
            // On top, since check 5 has nothing to look at without it.
            self.deck.sort_by_key(|kind| *kind == Disruption::Pause);
        }
    }

    async fn kill(&mut self, replica: &Replica, traffic: &Traffic, moment: Moment) {
        self.at_a_write(traffic, moment, &replica.controller, |controller| controller.kill()).await;
    }

    /// Does `act` to the controller while one of its next few writes waits for a response. If there
    /// is none it acts anyway.
    async fn at_a_write(
        &mut self,
        traffic: &Traffic,
        moment: Moment,
        controller: &Arc<Controller>,
        act: fn(&Controller),
    ) {
        let (done, random) =
            (Arc::new(AtomicBool::new(false)), std::sync::Mutex::new(self.random.fork()));
        let (flag, victim) = (done.clone(), controller.clone());
        traffic.around_writes(move |now, _| {
            let strikes =
                now == moment && lock(&random).u8(..3) == 0 && !flag.swap(true, Ordering::SeqCst);
            strikes.then(|| act(&victim))?;
            (moment == Moment::Before).then_some(Fault::Disconnect)
        });
        until_within(Duration::from_secs(3), "a write", || async {
            Ok(done.load(Ordering::SeqCst))
        })
        .await
        .ok();
        if !done.swap(true, Ordering::SeqCst) {
            act(controller);
        }
    }

    /// Freezes the leader in mid-work until the standby has taken over. The cloud cannot tell the two
    /// apart, so the new leader is frozen while the old one wakes: any write then is the old one's.
    async fn pause(&mut self, old: &Replica, new: &Replica) -> Result<()> {
        let (world, cloud) = (self.world, self.world.stage.cloud.traffic());
        self.at_a_write(cloud, Moment::After, &old.controller, |controller| {
            drop(controller.signal("STOP"))
        })
        .await;
        stop_while_waiting(&old.controller).await?;
        let over = || async {
            Ok(new.controller.exit_status().is_some() || new.controller.is_leader().await?)
        };
        until("the standby takes over", over).await?;

        stop_while_waiting(&new.controller).await?;
        // Its last requests are still on their way to the simulator.
        sleep(RENEW_DEADLINE / 8).await;
        let woken = Instant::now();
        world.note("the old leader wakes");
        old.controller.signal("CONT").ok();
        let ended = || async { Ok(old.controller.exit_status().is_some()) };
        until_within(RENEW_DEADLINE / 3, "the old leader ends", ended).await.ok();
        sleep(RENEW_DEADLINE / 20).await;
        let calls = cloud.calls().into_iter().chain(old.gateway.traffic.calls());
        let late = calls.filter(|call| call.is_write() && call.at >= woken);
        let late: Vec<_> = late
            .map(|call| format!("the old leader sent {} {:.120}", call.operation, call.uri))
            .collect();
        lock(&world.ledger).judge(Check::Fencing, late);
        new.controller.signal("CONT").ok();
        Ok(())
    }
}

/// Freezes a process while it waits for its sockets. One that is frozen between its look at the
/// clock and the sending of a request must send it on waking, which no design can prevent.
async fn stop_while_waiting(controller: &Controller) -> Result<()> {
    until("the process is frozen while it waits", || async {
        if controller.exit_status().is_some() || controller.signal("STOP").is_err() {
            return Ok(true);
        }
        sleep(Duration::from_millis(20)).await;
        let call = std::fs::read_to_string(format!("/proc/{}/syscall", controller.pid()))?;
        let is_waiting = EPOLL_WAITS.contains(&call.split(' ').next().unwrap_or_default());
        Ok(is_waiting || controller.signal("CONT").is_err())
    })
    .await
}
