//! The whole program in memory, on a paused clock.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Result;
use sandbox::{ControlPlane, Run, objects};
use tokio::time::sleep;

use super::cloud::{Scripted, World};
use crate::testing::{Host, Process};
use crate::{App, Controller, Locked, spawn_vital};

const MINUTE: Duration = Duration::from_secs(60);

pub(super) struct Site {
    pub cluster: ControlPlane,
    pub world: Arc<Mutex<World>>,
    pub host: Host,
    log: Arc<Mutex<Vec<String>>>,
    _run: Run,
}

impl Site {
    /// A cluster with three new Nodes and a Service.
    pub async fn new() -> Result<Self> {
        let (run, cluster) = (Run::begin(), ControlPlane::in_memory()?);
        let (world, log) = <(Arc<Mutex<World>>, Arc<Mutex<Vec<String>>>)>::default();
        let lines = log.clone();
        let host = Host::new(run.network(), sandbox::now())
            .with_stderr(move |line| lines.locked().push(format!("{} {line}", crate::now())));
        let kubeconfig =
            sandbox::kubeconfig(cluster.url(), cluster.ca_pem(), cluster.admin_token(), "default");
        host.write_file("/kubeconfig", kubeconfig);
        host.write_file("/cloud-config", "project-a");
        for number in 1..=3 {
            let name = format!("worker-{number}");
            world.locked().add_machine(&name, &format!("192.0.2.{number}"));
            cluster.add_node(&objects::node(&name)).await?;
        }
        cluster.add_service(&objects::service("web")).await?;
        Ok(Self { cluster, world, host, log, _run: run })
    }

    pub fn app(&self) -> App {
        App::new(Scripted::new(&self.world))
    }

    pub fn start(&self, app: App, words: &[&str]) -> Process {
        let flags = [
            "--kubeconfig=/kubeconfig",
            "--cloud-config=/cloud-config",
            "--configure-cloud-routes=false",
        ];
        self.host.start(app, words.iter().chain(&flags).copied())
    }

    pub fn logged(&self, words: &str) -> usize {
        self.log.locked().iter().filter(|line| line.contains(words)).count()
    }

    pub fn revision(&self) -> u64 {
        self.cluster.model().unwrap().revision()
    }
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn the_controller_and_the_commands_run_in_memory() -> Result<()> {
    let site = Site::new().await?;
    let plan = site.start(site.app(), &["plan"]).await;
    assert!(plan.code == 2 && plan.stdout.contains("default/web"), "{plan:?}");

    let controller = site.start(site.app(), &[]);
    sleep(MINUTE).await;
    assert_eq!(site.world.locked().balancer("web").map(|it| it.members.len()), Some(3));
    assert!(site.log.locked().iter().all(|line| line.starts_with("2030-01-01T00:00:")));
    assert_eq!(site.start(site.app(), &["plan"]).await.code, 0);

    site.host.write_file("/cloud-config", "project-b");
    sleep(MINUTE).await;
    assert_eq!(site.logged("The last good configuration stays in use"), 1);
    controller.stop();
    assert_eq!(controller.await.code, 0);

    site.host.remove_file("/cloud-config");
    let failed = site.start(site.app(), &[]).await;
    assert!(failed.code == 1 && failed.error.unwrap().contains("/cloud-config cannot be read"));
    Ok(())
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_crash_ends_even_a_task_that_nothing_owns() -> Result<()> {
    let (site, ticks) = (Site::new().await?, Arc::new(Mutex::new(0)));
    let counter = ticks.clone();
    let ticker = Controller::new("ticker", async move |_| {
        let tick = async move {
            loop {
                *counter.locked() += 1;
                sleep(Duration::from_secs(1)).await;
            }
        };
        spawn_vital(tick).detach_all();
        Ok(())
    });
    let controller = site.start(site.app().add_controller(ticker), &[]);
    sleep(MINUTE).await;
    drop(controller);
    let progress = || (*ticks.locked(), site.revision(), site.world.locked().calls.len());
    let at_crash = progress();
    sleep(MINUTE * 60).await;
    assert!(at_crash.0 > 50);
    assert_eq!((progress(), Arc::strong_count(&ticks)), (at_crash, 1));
    Ok(())
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_frozen_leader_is_replaced_and_ends_when_it_wakes() -> Result<()> {
    let site = Site::new().await?;
    let leader = site.start(site.app(), &[]);
    sleep(MINUTE).await;
    let standby = site.start(site.app(), &[]);
    sleep(MINUTE).await;
    assert_eq!(site.logged("leading"), 1);
    leader.freeze();
    sleep(MINUTE).await;
    assert_eq!((site.logged("leading"), leader.is_finished()), (2, false));
    leader.thaw();
    assert_eq!((leader.await.code, standby.is_finished()), (1, false));
    Ok(())
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_panic_ends_only_its_own_process() -> Result<()> {
    let site = Site::new().await?;
    let faulty = Controller::new("faulty", async |_| panic!("bug"));
    let exit = site.start(site.app().add_controller(faulty), &[]).await;
    assert_eq!((exit.code, exit.error.as_deref()), (101, Some("panicked: bug")));
    Ok(())
}

#[test]
fn one_seed_gives_one_log() {
    #[tokio::main(flavor = "local", start_paused = true)]
    async fn log_of(seed: u64) -> Vec<String> {
        fastrand::seed(seed);
        let site = Site::new().await.unwrap();
        let _replicas = [(); 2].map(|()| site.start(site.app(), &["--v=5"]));
        sleep(MINUTE).await;
        site.log.locked().clone()
    }
    let first = log_of(1);
    assert_eq!(first, std::thread::spawn(|| log_of(1)).join().unwrap());
    assert_ne!(first, log_of(2));
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_removed_controller_has_no_name_left() -> Result<()> {
    let site = Site::new().await?;
    for flag in ["--controllers=service-lb-controller", "--controllers=service"] {
        let exit = site.start(site.app().remove_controller("service-lb-controller"), &[flag]).await;
        assert!(exit.code == 1 && exit.error.unwrap().contains("--controllers"));
    }
    Ok(())
}
