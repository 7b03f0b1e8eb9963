//! The faults that last for some seconds, during which the work goes on.

use std::time::{Duration, Instant};

use anyhow::Result;
use sandbox::objects::name;
use sandbox::{Access, Fault, SERVICES, Simulator};
use serde_json::json;
use tokio::time::sleep;

use super::replicas::Replica;
use super::world::World;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Spell {
    EmptyListings,
    PartialListings,
    LaggingReads,
    DeadConnections,
    OtherCredentials,
    RivalStatusWriter,
}

impl Spell {
    pub const ALL: [Self; 6] = [
        Self::EmptyListings,
        Self::PartialListings,
        Self::LaggingReads,
        Self::DeadConnections,
        Self::OtherCredentials,
        Self::RivalStatusWriter,
    ];

    pub fn title(self) -> &'static str {
        match self {
            Self::EmptyListings => "a spell of empty listings",
            Self::PartialListings => "a spell of partial listings",
            Self::LaggingReads => "a spell of lagging reads",
            Self::DeadConnections => "a spell of dead connections",
            Self::OtherCredentials => "a restart with another project's credentials",
            Self::RivalStatusWriter => "a rival status writer",
        }
    }

    pub fn applies_to(self, cloud: &dyn Simulator) -> bool {
        self == Self::RivalStatusWriter || cloud.abilities().credentials
    }

    /// Returns when it is over.
    pub async fn cast(
        self,
        world: &World<'_>,
        leader: &Replica,
        random: &mut fastrand::Rng,
    ) -> Result<()> {
        let (stage, length) = (world.stage, Duration::from_millis(random.u64(2000..6000)));
        let end = Instant::now() + length;
        let fault = match self {
            Self::EmptyListings => Fault::EmptyListing,
            Self::PartialListings => Fault::PartialListing,
            Self::LaggingReads => Fault::Stale,
            Self::DeadConnections => Fault::Hang,
            Self::OtherCredentials => {
                // A running controller refuses the change, so a new process has to meet it.
                leader.controller.signal("STOP").ok();
                stage.write_files(Access::OtherScope)?;
                let flags = [
                    "--leader-elect=false",
                    "--node-monitor-period=1s",
                    "--mass-deletion-delay=1s",
                ];
                let stray = stage.invocation(Access::OtherScope).args(&flags).spawn()?;
                sleep(length.min(Duration::from_secs(3))).await;
                stray.kill();
                leader.controller.kill();
                return stage.write_files(Access::Valid);
            }
            Self::RivalStatusWriter => return overwrite_statuses(world, end).await,
        };
        stage
            .cloud
            .traffic()
            .inject(move |call| (call.at < end && fault.applies_to(call.effect)).then_some(fault));
        sleep(length).await;
        Ok(())
    }
}

/// Wipes the controller's condition from a Service again and again.
async fn overwrite_statuses(world: &World<'_>, end: Instant) -> Result<()> {
    let cluster = &world.stage.cluster;
    let Some(service) = cluster.load_balancer_services().await?.into_iter().next() else {
        return Ok(());
    };
    let (path, wiped) =
        (format!("{SERVICES}/{}/status", name(&service)), json!({"status": {"conditions": null}}));
    // The workload may delete the Service meanwhile.
    while Instant::now() < end && cluster.patch(&path, &wiped).await.is_ok() {
        sleep(Duration::from_millis(200)).await;
    }
    Ok(())
}
