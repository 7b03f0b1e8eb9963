//! The faults that hit a whole process: kills, pauses, restarts and expiries.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::Result;
use sandbox::{Access, Controller, Fault, Moment, Traffic, lock, until, until_within};
use tokio::time::sleep;

use super::ledger::Check;
use super::replicas::{RENEW_DEADLINE, Replica, Replicas};
use super::spell::Spell;
use super::world::{Side, World};

/// The numbers of the system calls `epoll_wait` and `epoll_pwait`.
const EPOLL_WAITS: &[&str] = if cfg!(target_arch = "x86_64") { &["232", "281"] } else { &["22"] };

#[derive(Clone, Copy, Debug)]
enum Disruption {
    Kill(Moment, Side),
    Pause,
    Terminate,
    RestartApiServer,
    ExpireWatches,
    ExpireCredentials,
    Lasting(Spell),
}

pub struct Disruptor<'a> {
    world: &'a World<'a>,
    random: fastrand::Rng,
    /// Dealt like cards, so that even a short run meets every kind.
    deck: Vec<Disruption>,
    pauses_only: bool,
}

impl<'a> Disruptor<'a> {
    pub fn new(world: &'a World, random: fastrand::Rng, pauses_only: bool) -> Self {
        Self { world, random, deck: Vec::new(), pauses_only }
    }

    /// Lets the replicas work for a moment, and then disrupts them once.
    pub async fn strike(&mut self, replicas: &mut Replicas<'_>) -> Result<()> {
        let (world, stage) = (self.world, self.world.stage);
        replicas.roles(world).await?;
        sleep(Duration::from_millis(self.random.u64(1000..3000))).await;
        let (leader, standby) = replicas.roles(world).await?;
        replicas.collect_calls(world);
        let (leader, standby) = (&replicas.both[leader], &replicas.both[standby]);
        let count = |kind: &str| lock(&world.ledger).fault(kind);
        match self.draw() {
            Disruption::Kill(moment, side) => {
                let (traffic, target) = match side {
                    Side::Cloud => (stage.cloud.traffic(), "the cloud"),
                    Side::Cluster => (&leader.gateway.traffic, "the API server"),
                };
                let hit = self
                    .at_a_write(traffic, moment, &leader.controller, |controller| controller.kill())
                    .await;
                let when = if moment == Moment::Before { "before" } else { "after" };
                count(&if hit {
                    format!("kill -9 {when} a write to {target}")
                } else {
                    "kill -9".to_owned()
                });
            }
            Disruption::Pause => {
                self.pause(leader, standby).await?;
                count("leader paused past its Lease");
            }
            Disruption::Terminate => {
                count("SIGTERM");
                leader.controller.terminate().await?;
            }
            Disruption::RestartApiServer => {
                let _down = world.api_server.lock().await;
                count("API server restart");
                stage.cluster.restart_api_server().await?;
            }
            Disruption::ExpireWatches => {
                count("expired watches");
                leader.gateway.expire_watches();
            }
            Disruption::ExpireCredentials => {
                count("expired credentials");
                stage.cloud.rotate_credentials().await?;
                stage.cloud.revoke_old_credentials().await?;
                sleep(Duration::from_secs(1)).await;
                stage.write_files(Access::Valid)?;
            }
            Disruption::Lasting(spell) => {
                count(spell.title());
                spell.cast(world, leader, &mut self.random).await?;
            }
        }
        Ok(())
    }

    fn draw(&mut self) -> Disruption {
        use Disruption::*;
        loop {
            match self.deck.pop() {
                Some(ExpireCredentials) if !self.world.stage.cloud.abilities().credentials => {}
                Some(Lasting(spell)) if !spell.applies_to(&self.world.stage.cloud) => {}
                Some(card) => return card,
                None if self.pauses_only => return Pause,
                None => {
                    self.deck =
                        vec![Pause, Terminate, RestartApiServer, ExpireWatches, ExpireCredentials];
                    self.deck.extend(Spell::ALL.map(Lasting));
                    for side in [Side::Cloud, Side::Cloud, Side::Cluster] {
                        self.deck.extend([Kill(Moment::Before, side), Kill(Moment::After, side)]);
                    }
                    self.random.shuffle(&mut self.deck);
                    // On top, since check 5 has nothing to look at without it.
                    self.deck.sort_by_key(|card| matches!(card, Pause));
                }
            }
        }
    }

    /// Does `act` to the controller while one of its next few writes waits for an answer, and says
    /// whether there was one. If there is none it acts anyway.
    async fn at_a_write(
        &mut self,
        traffic: &Traffic,
        moment: Moment,
        controller: &Arc<Controller>,
        act: fn(&Controller),
    ) -> bool {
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
        let hit = done.swap(true, Ordering::SeqCst);
        if !hit {
            act(controller);
        }
        hit
    }

    /// Freezes the leader in mid-work until the standby has taken over. The cloud cannot tell the two
    /// apart, so the new leader is frozen while the old one wakes: any write then is the old one's.
    async fn pause(&mut self, old: &Replica, new: &Replica) -> Result<()> {
        let (world, cloud) = (self.world, self.world.stage.cloud.traffic());
        world.note("the leader is paused");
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
