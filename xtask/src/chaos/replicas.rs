//! Two replicas, restarted whenever they end, as a kubelet would.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use sandbox::{Call, Controller, Fault, PATIENCE, Server, Stage, Traffic, kubeconfig};

/// How long the leader may go without renewing.
pub const RENEW_DEADLINE: Duration = Duration::from_secs(3);
/// The faults that a real HTTP client meets as a state of its socket.
const BROKEN_CONNECTIONS: [Fault; 3] = [Fault::Disconnect, Fault::LostAnswer, Fault::CutOff];

pub struct Replica {
    pub controller: Controller,
    /// Its own way to the API server, which shows who wrote what.
    pub traffic: Traffic,
    kubeconfig: PathBuf,
    _gateway: Server,
}

pub struct Replicas<'a> {
    stage: &'a Stage,
    pub both: [Replica; 2],
    /// Of the processes that have ended.
    old_logs: String,
}

/// The Lease is spared, since a controller that keeps losing it does no work that could go wrong.
pub fn is_for_lease(call: &Call) -> bool {
    call.operation.ends_with("leases")
}

impl<'a> Replicas<'a> {
    pub async fn start(stage: &'a Stage) -> Result<Self> {
        let start = async |name| {
            let (traffic, identity) = (Traffic::default(), &stage.identity);
            let gateway = stage.cluster.serve_behind(&traffic).await?;
            let authority = gateway.ca_pem().unwrap_or_default();
            let config =
                kubeconfig(&gateway.url(), authority, &identity.token, &identity.namespace);
            let kubeconfig = stage.files.write(name, config)?;
            let controller = spawn(stage, &kubeconfig)?;
            anyhow::Ok(Replica { controller, traffic, kubeconfig, _gateway: gateway })
        };
        let both = [start("first.kubeconfig").await?, start("second.kubeconfig").await?];
        Ok(Self { stage, both, old_logs: String::new() })
    }

    fn revive(&mut self) -> Result<()> {
        for (index, replica) in self.both.iter_mut().enumerate() {
            let Some(status) = replica.controller.exit_status() else { continue };
            let log = replica.controller.log();
            self.old_logs += &format!("=== replica {index}, until {status}\n{log}");
            ensure!(!log.contains("panicked at"), "replica {index} panicked");
            replica.controller = spawn(self.stage, &replica.kubeconfig)?;
        }
        Ok(())
    }

    /// Waits until both run and just one leads, and returns the indexes of the leader and the standby.
    pub async fn roles(&mut self) -> Result<[usize; 2]> {
        let start = Instant::now();
        while start.elapsed() < PATIENCE {
            self.revive()?;
            let [first, second] = self.both.each_ref().map(|it| it.controller.is_leader());
            match tokio::join!(first, second) {
                (Ok(true), Ok(false)) => return Ok([0, 1]),
                (Ok(false), Ok(true)) => return Ok([1, 0]),
                _ => tokio::time::sleep(Duration::from_millis(100)).await,
            }
        }
        bail!("there was no single leader for {PATIENCE:?}")
    }

    /// Every way out of the replicas.
    fn traffics(&self) -> [&Traffic; 3] {
        [self.stage.cloud.traffic(), &self.both[0].traffic, &self.both[1].traffic]
    }

    /// Breaks the connection of so many calls in a hundred, on both sides.
    pub fn break_connections(&self, random: &mut fastrand::Rng, percent: u8) {
        for traffic in self.traffics() {
            let mut random = random.fork();
            traffic.inject(move |call| {
                let strikes = !is_for_lease(call) && random.u8(..100) < percent;
                random.choice(BROKEN_CONNECTIONS).filter(|it| strikes && it.applies_to(call.effect))
            });
        }
    }

    /// Stops that, and returns how many it broke.
    pub fn heal(&self) -> usize {
        self.traffics().iter().for_each(|traffic| traffic.heal());
        let calls = self.traffics().into_iter().flat_map(Traffic::calls);
        calls.filter(|call| call.fault.is_some()).count()
    }

    /// All that any replica has printed.
    pub fn logs(&self) -> String {
        let running = self.both.iter().enumerate();
        running.fold(self.old_logs.clone(), |logs, (index, replica)| {
            format!("{logs}=== replica {index}\n{}", replica.controller.log())
        })
    }
}

/// The Lease is short, so that a run of minutes holds many elections.
fn spawn(stage: &Stage, kubeconfig: &std::path::Path) -> Result<Controller> {
    stage.run(&[
        &format!("--kubeconfig={}", kubeconfig.display()),
        "--leader-elect=true",
        "--leader-elect-lease-duration=4s",
        &format!("--leader-elect-renew-deadline={}s", RENEW_DEADLINE.as_secs()),
        "--leader-elect-retry-period=250ms",
        "--drift-check-period=0",
        "--v=4",
    ])
}
