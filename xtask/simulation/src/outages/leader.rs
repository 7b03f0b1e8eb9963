//! A command whose flags or rights are not the controller's raises no false alarm, and says what it
//! could not read.

use std::path::Path;

use anyhow::{Result, ensure};
use ccm_core::testing::{Exit, Process};
use sandbox::objects::condition;
use sandbox::{Access, Simulator, kubeconfig};
use sandbox_cloudstack::CloudStack;
use sandbox_darvaza::Darvaza;
use sandbox_harvester::Harvester;
use sandbox_stackit::Stackit;
use serde_json::json;
use tokio::time::sleep;

use super::site::{MINUTE, Site};
use crate::provider::Provider;

impl<C: Simulator> Site<C> {
    /// Starts the program with these words, and with no flag but the paths of its files.
    fn start_as(&self, token: &str, words: &[&str]) -> Process {
        let (host, mut flags) = self.host(&self.cloud);
        let access = kubeconfig(self.cluster.url(), self.cluster.ca_pem(), token, "default");
        host.write_file("/kubeconfig", access);
        flags.retain(|it| it.starts_with("--cloud-config") || it.starts_with("--kubeconfig"));
        host.start(self.provider.app(), words.iter().map(|&word| word.to_owned()).chain(flags))
    }

    async fn run_as(&self, token: &str, words: &[&str], code: u8) -> Result<String> {
        let Exit { code: found, stdout, error } = self.start_as(token, words).await;
        ensure!(
            found == code,
            "{}: {words:?} ends with {found}:\n{stdout}{error:?}",
            self.provider
        );
        Ok(stdout)
    }

    /// A controller with the simulator's flags and these takes the place of the one that runs.
    async fn restart_as(&mut self, token: &str, more: &[&str]) {
        self.kill_controller();
        let own = self.cloud.launch(Path::new("/unused"), Access::Valid).args;
        let own = own.iter().map(String::as_str).filter(|it| !it.contains("/unused"));
        let words = Vec::from_iter(own.chain(more.iter().copied()));
        self.controller = Some(self.start_as(token, &words));
        sleep(3 * MINUTE).await;
    }
}

async fn needs_no_flags<C: Simulator>(provider: Provider, flags: &[&str]) -> Result<()> {
    let mut site = Site::<C>::healthy(provider).await?;
    let admin = &site.cluster.admin_token().to_owned();
    site.restart_as(admin, &[flags, &["--load-balancer-class=example.com/ours"]].concat()).await;
    site.add_service("classy", json!({"spec": {"loadBalancerClass": "example.com/ours"}})).await?;
    sleep(MINUTE).await;
    let all = site.run_as(admin, &["status"], 0).await?;
    ensure!(all.contains("2 of 2 load balancers in order"), "{all}");
    ensure!(!site.run_as(admin, &["check"], 0).await?.contains("warning"));
    let plan = site.run_as(admin, &["plan", "--output=json"], 0).await?;
    ensure!(plan.contains("--load-balancer-class=example.com/ours"), "{plan}");
    for own in ["--inherit-flags=false", "--load-balancer-class=example.com/other"] {
        let exit = site.start_as(admin, &["status", "default/classy", own]).await;
        ensure!(exit.error.is_some_and(|it| it.contains("is not ours")), "{own}");
    }
    Ok(())
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_command_finds_the_lease_of_each_chart_and_takes_the_leaders_flags() -> Result<()> {
    needs_no_flags::<Stackit>(Provider::Stackit, &["--max-members=1"]).await?;
    needs_no_flags::<Harvester>(Provider::Harvester, &[]).await?;
    needs_no_flags::<Darvaza>(Provider::Darvaza, &["--leader-elect-resource-name=ccm-darvaza"])
        .await
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_right_that_only_one_side_has_is_no_drift() -> Result<()> {
    let mut site = Site::<CloudStack>::healthy(Provider::Cloudstack).await?;
    let admin = &site.cluster.admin_token().to_owned();
    let of_go = &site.cluster.identity(&site.cloud.rbac()).await?.token;
    site.restart_as(admin, &["--follow-endpoints"]).await;
    site.add_service("local", json!({"spec": {"externalTrafficPolicy": "Local"}})).await?;
    sleep(MINUTE).await;
    let status = ["status", "default/local"];
    let blind = site.run_as(of_go, &status, 0).await?;
    ensure!(blind.contains("members        worker-1\n"), "{blind}");
    ensure!(blind.contains("Warning: you may not list EndpointSlices"), "{blind}");
    ensure!(site.run_as(of_go, &["status"], 0).await?.contains("Pods: not known"));

    site.restart_as(of_go, &[]).await;
    let seeing = site.run_as(admin, &status, 0).await?;
    ensure!(
        seeing.contains("worker-1, worker-2") && seeing.contains("ready on worker-1"),
        "{seeing}"
    );
    site.run_as(admin, &["plan"], 0).await?;
    site.run_as(admin, &["plan", "--inherit-flags=false"], 2).await.map(drop)
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_service_that_waits_for_kube_vip_no_longer_names_a_problem_that_is_over() -> Result<()> {
    let mut site = Site::<Darvaza>::healthy(Provider::Darvaza).await?;
    let admin = &site.cluster.admin_token().to_owned();
    site.restart_as(admin, &["--wait-for-kube-vip"]).await;
    let address = site.cluster.served("web").await?;
    site.add_service("heir", json!({"spec": {"loadBalancerIP": address}})).await?;
    sleep(5 * MINUTE).await;
    let is_waiting = async || {
        let heir = site.cluster.service("heir").await?;
        anyhow::Ok(condition(&heir, "LoadBalancerReady")["reason"] == "Provisioning")
    };
    ensure!(!is_waiting().await?);
    site.cluster.remove_service("web").await?;
    sleep(MINUTE / 6).await;
    ensure!(is_waiting().await?, "{}", site.cluster.service("heir").await?["status"]);
    Ok(())
}
