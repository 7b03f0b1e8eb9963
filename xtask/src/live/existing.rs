//! One Service's life in a cloud that has machines already, and may have much else.

use std::path::Path;
use std::time::Duration;

use anyhow::{Result, ensure};
use sandbox::objects::{self, ingress};
use sandbox::scenarios::moved_port;
use sandbox::{ControlPlane, Invocation, SERVICES, until_ok_within};

/// A real cloud may start a machine for a load balancer.
const PATIENCE: Duration = Duration::from_secs(600);

pub async fn exercise(binary: &Path, config: &Path, machines: &[String]) -> Result<()> {
    let cluster = ControlPlane::start().await?;
    let flags = [
        format!("--cloud-config={}", config.display()),
        format!("--kubeconfig={}", cluster.admin_kubeconfig().display()),
    ];
    let invocation =
        |words: &[&str]| Invocation::new(binary).args(words).args(&[&flags[0], &flags[1]]);
    let passes = async |command: &str, what: &str| {
        let run = || async { invocation(&[command]).output().await?.expect_code(0) };
        until_ok_within(PATIENCE, what, run).await.map(|_| println!("ok: {what}"))
    };
    for machine in machines {
        cluster.add_node(&objects::node(machine)).await?;
    }
    invocation(&["check"]).output().await?.expect_code(0)?;
    let controller = invocation(&["--leader-elect=false"]).spawn()?;
    let served = async {
        passes("plan", "The Nodes are initialised").await?;
        cluster.add_service(&objects::service("web")).await?;
        passes("plan", "The load balancer matches its Service").await?;
        let before = cluster.served("web").await?;
        let port = moved_port(&cluster.service("web").await?);
        cluster.patch_service("web", &port).await?;
        passes("plan", "It follows a change of port").await?;
        let service = cluster.service("web").await?;
        ensure!(ingress(&service) == [&before], "{before} became {:?}", ingress(&service));
        Ok(())
    };
    // The load balancer may cost money, so it goes after a failure too.
    let served = served.await;
    let deleted = async {
        let path = format!("{SERVICES}/web");
        cluster.delete(&path).await?;
        let is_gone = || async { Ok(cluster.find(&path).await?.is_none()) };
        sandbox::until_within(PATIENCE, "the Service goes", is_gone).await?;
        passes("cleanup", "Nothing is left in the cloud").await
    };
    let outcome = served.and(deleted.await);
    outcome.inspect_err(|_| eprintln!("The controller's log ends:\n{}", controller.log_tail(40)))
}

#[cfg(test)]
mod tests {
    use sandbox::{Options, Scratch, Simulator};
    use sandbox_cloudstack::CloudStack;

    use super::*;
    use crate::provider::Provider;

    #[tokio::test]
    async fn it_takes_a_load_balancer_through_its_life() -> Result<()> {
        let (cloud, files) = (CloudStack::serve(Options::default()).await?, Scratch::new()?);
        let machine = cloud.add_machine("w1").await?.name;
        let config = files.write("cloud-config", cloud.config())?;
        exercise(&Provider::Cloudstack.binary(None)?, &config, &[machine]).await?;
        let commands = ["createLoadBalancerRule", "disassociateIpAddress"];
        assert_eq!(commands.map(|command| cloud.traffic().count(command)), [2, 1]);
        Ok(())
    }
}
