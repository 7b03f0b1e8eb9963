//! The faults that last for some seconds, during which the work goes on. Each returns when it is over.

use std::time::Duration;

use anyhow::Result;
use sandbox::objects::name;
use sandbox::{Access, Fault, SERVICES, Simulator, Stage, Traffic, until_within};
use serde_json::json;
use tokio::time::Instant;
use tokio::time::sleep;

use super::replicas::{Replica, Replicas};

/// Gives `fault` to every call that it can befall.
pub async fn of_faults(traffic: &Traffic, fault: Fault, length: Duration) {
    let end = Instant::now() + length;
    traffic.inject(move |call| (call.at < end && fault.applies_to(call.effect)).then_some(fault));
    sleep(length).await;
}

/// A running controller refuses another project's credentials, so a new process has to meet them.
pub async fn of_other_credentials(
    stage: &Stage,
    replicas: &Replicas<'_>,
    leader: &Replica,
) -> Result<()> {
    leader.controller.signal("STOP").ok();
    stage.write_files(Access::OtherScope)?;
    let mut invocation = replicas.invocation();
    invocation.env = stage.invocation(Access::OtherScope).env;
    for flag in invocation.args.iter_mut().filter(|it| it.starts_with("--mass-deletion-delay")) {
        *flag = "--mass-deletion-delay=1s".to_owned();
    }
    let stray = invocation.spawn()?;
    sleep(Duration::from_secs(3)).await;
    stray.kill();
    leader.controller.kill();
    stage.write_files(Access::Valid)
}

/// Wipes the controller's condition from a Service again and again.
pub async fn of_wiped_statuses(stage: &Stage, length: Duration) -> Result<()> {
    let (cluster, end) = (&stage.cluster, Instant::now() + length);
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

/// Sets one replica's clock ahead and the other's back, each by 20 s to 4 minutes.
pub async fn of_skew(
    mut replicas: [&Replica; 2],
    random: &mut fastrand::Rng,
    length: Duration,
) -> Result<()> {
    random.shuffle(&mut replicas);
    for (replica, sign) in replicas.iter().zip([1, -1]) {
        replica.clock.require_in(&replica.controller)?;
        replica.clock.set_offset(sign * random.i32(20..240))?;
    }
    sleep(length).await;
    replicas.iter().try_for_each(|replica| replica.clock.set_offset(0))
}

/// Has the next job take a minute, without waiting for its end. False if the cloud has no jobs.
pub async fn of_a_slow_job(cloud: &dyn Simulator) -> bool {
    let Some(usual) = cloud.set_job_time(Duration::from_secs(60)) else { return false };
    let start = Instant::now();
    // Not for longer, since the jobs of one network queue up.
    let has_begun = || async {
        let calls = cloud.traffic().calls();
        Ok(calls.iter().any(|it| it.at > start && it.is_write() && it.status == Some(200)))
    };
    until_within(Duration::from_secs(5), "a job begins", has_begun).await.ok();
    cloud.set_job_time(usual);
    true
}
