//! What is done to the real processes.

use std::time::Duration;

use anyhow::{Result, ensure};
use sandbox::{Access, Controller, Stage, until, until_within};
use tokio::time::{Instant, sleep};

use super::replicas::{RENEW_DEADLINE, Replica, Replicas, is_for_lease};

/// The numbers of the system calls `epoll_wait` and `epoll_pwait`.
const EPOLL_WAITS: &[&str] = if cfg!(target_arch = "x86_64") { &["232", "281"] } else { &["22"] };

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Disruption {
    Pause,
    Terminate,
    Kill,
    RestartApiServer,
    EtcdRestore,
    ExpireCredentials,
}

impl Disruption {
    /// `roles` has the indexes of the leader and the standby.
    pub async fn strike(
        self,
        stage: &Stage,
        replicas: &Replicas<'_>,
        roles: [usize; 2],
    ) -> Result<()> {
        let [leader, standby] = roles.map(|index| &replicas.both[index]);
        match self {
            Self::Pause => pause(stage, leader, standby).await?,
            Self::Terminate => drop(leader.controller.terminate().await?),
            Self::Kill => leader.controller.kill(),
            Self::RestartApiServer => stage.cluster.restart_api_server().await?,
            Self::EtcdRestore => {
                stage.cluster.back_up()?;
                sleep(Duration::from_secs(2)).await;
                stage.cluster.restore().await?;
            }
            Self::ExpireCredentials if stage.cloud.abilities().credentials => {
                stage.cloud.rotate_credentials().await?;
                stage.cloud.revoke_old_credentials().await?;
                sleep(Duration::from_secs(1)).await;
                stage.write_files(Access::Valid)?;
            }
            Self::ExpireCredentials => {}
        }
        Ok(())
    }
}

/// Freezes the leader until the standby has taken over. The cloud cannot tell the two apart, so the
/// new leader is frozen while the old one wakes: any write then is the old one's.
async fn pause(stage: &Stage, old: &Replica, new: &Replica) -> Result<()> {
    stop_while_waiting(&old.controller).await?;
    let is_over = || async {
        Ok(new.controller.exit_status().is_some() || new.controller.is_leader().await?)
    };
    until("the standby takes over", is_over).await?;

    stop_while_waiting(&new.controller).await?;
    // Its last requests are still on their way to the simulator.
    sleep(RENEW_DEADLINE / 8).await;
    let woken = Instant::now();
    old.controller.signal("CONT").ok();
    let ended = || async { Ok(old.controller.exit_status().is_some()) };
    until_within(RENEW_DEADLINE / 3, "the old leader ends", ended).await.ok();
    sleep(RENEW_DEADLINE / 20).await;
    let calls = stage.cloud.traffic().calls().into_iter().chain(old.traffic.calls());
    let late = calls.filter(|call| call.is_write() && !is_for_lease(call) && call.at >= woken);
    let late = Vec::from_iter(late.map(|call| call.operation));
    new.controller.signal("CONT").ok();
    ensure!(late.is_empty(), "the leader that had lost its Lease sent {late:?}");
    Ok(())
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
