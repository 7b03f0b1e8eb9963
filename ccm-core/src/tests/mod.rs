//! The whole framework against a real API server, around a cloud that tests can script. It runs
//! under the least role that upstream's controllers need.

mod cloud;
mod damping;
mod fuzz;
mod harness;
mod host;
mod identity;
mod members;
mod network;
mod nodes;
mod process;
mod reconcile;
mod runner;
mod safety;
mod services;
mod verify;

use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard};

use anyhow::{Result, ensure};
use sandbox::objects::has_finalizer;
use sandbox::{ControlPlane, Identity, Scratch, objects, until};
use serde_json::Value;
use tokio::sync::oneshot;
use tokio_util::sync::{CancellationToken, DropGuard};

use self::cloud::{Scripted, World};
use crate::app::invocation::Invocation;
use crate::app::signals::Signals;
use crate::commands::{self, Command};
use crate::{App, Locked, Provider};

const ROLE: &str = r#"
{apiVersion: v1, kind: ServiceAccount, metadata: {name: ccm, namespace: kube-system}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: ccm}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, watch, patch, delete]}
  - {apiGroups: [""], resources: [services], verbs: [list, watch]}
  - {apiGroups: [""], resources: [nodes/status, services/status], verbs: [patch]}
  - {apiGroups: [""], resources: [events], verbs: [create, patch]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, create, update]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: ccm}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: ccm}
subjects: [{kind: ServiceAccount, name: ccm, namespace: kube-system}]
"#;

fn ready(service: &Value) -> &Value {
    objects::condition(service, "LoadBalancerReady")
}

struct Fixture {
    cluster: ControlPlane,
    identity: Identity,
    world: Arc<Mutex<World>>,
    scratch: Scratch,
}

impl Fixture {
    async fn start() -> Result<Self> {
        Self::with_role(ROLE).await
    }

    async fn with_role(manifest: &str) -> Result<Self> {
        let cluster = ControlPlane::start().await?;
        let identity = cluster.identity(manifest).await?;
        let fixture = Self { cluster, identity, world: Arc::default(), scratch: Scratch::new()? };
        std::fs::write(fixture.config(), "project-a")?;
        Ok(fixture)
    }

    /// The cloud-config, which holds the project's name.
    fn config(&self) -> PathBuf {
        self.scratch.path().join("cloud-config")
    }

    fn world(&self) -> MutexGuard<'_, World> {
        self.world.locked()
    }

    fn count(&self, call: &str) -> usize {
        self.world().count(call)
    }

    fn app(&self) -> App {
        App::new(Scripted::new(&self.world))
    }

    fn invocation(&self, app: App, flags: &[&str]) -> Result<Invocation> {
        let mut arguments = vec![
            format!("--kubeconfig={}", self.identity.kubeconfig.display()),
            format!("--cloud-config={}", self.config().display()),
        ];
        let defaults = [
            "--secure-port=0",
            "--leader-elect=false",
            "--configure-cloud-routes=false",
            "--node-monitor-period=100ms",
        ];
        arguments.extend(defaults.iter().chain(flags).map(|&flag| flag.to_owned()));
        let profile = Scripted::new(&self.world).profile();
        let (flags, _) =
            crate::flags::parser::parse(&crate::flags::sections(&profile, &[])?, &arguments)?;
        Ok(app.invoke(profile, flags)?)
    }

    /// The JSON output of a command.
    async fn report(&self, command: &str) -> Result<Value> {
        let command = Command::parse(&[command.into()], &Default::default())?.unwrap();
        let (text, _) = commands::execute(
            command,
            self.invocation(self.app(), &["--output=json"])?,
            &Signals::default(),
        )
        .await?;
        Ok(serde_json::from_str(&text)?)
    }

    /// Starts a replica on a thread of its own. It holds no Lease unless `flags` ask for that.
    fn run(&self, flags: &[&str]) -> Result<Replica> {
        self.run_app(self.app(), flags)
    }

    fn run_app(&self, app: App, flags: &[&str]) -> Result<Replica> {
        let invocation = self.invocation(app, flags)?;
        let (signals, killed, (end, ended)) =
            (Signals::default(), CancellationToken::new(), oneshot::channel());
        let replica =
            Replica { signals: signals.clone(), ended, _kill: killed.clone().drop_guard() };
        let runtime = crate::app::runtime::build()?;
        std::thread::spawn(move || {
            let result = runtime.block_on(
                killed.run_until_cancelled(crate::app::manager::run(invocation, signals)),
            );
            drop(runtime);
            result.map(|result| end.send(result))
        });
        Ok(replica)
    }

    /// Adds a machine and its Node, and waits until that is initialised.
    async fn join(&self, name: &str, address: &str) -> Result<Value> {
        self.world().add_machine(name, address);
        self.cluster.add_node(&objects::node(name)).await?;
        self.cluster.initialized(name).await
    }

    async fn serve(&self, name: &str, patch: Value) -> Result<Value> {
        self.cluster.add_service(&objects::merged(objects::service(name), patch)).await?;
        self.reason_becomes(name, "Ready").await
    }

    /// As [`serve`](Self::serve), for a Service that no Node can serve.
    async fn serve_in_vain(&self, name: &str, patch: Value) -> Result<Value> {
        self.cluster.add_service(&objects::merged(objects::service(name), patch)).await?;
        self.reason_becomes(name, "NoEligibleNodes").await
    }

    async fn reason_becomes(&self, name: &str, reason: &str) -> Result<Value> {
        self.cluster.wait_service(name, reason, |service| ready(service)["reason"] == reason).await
    }

    async fn until(&self, what: &str, holds: impl Fn(&World) -> bool) -> Result<()> {
        until(what, || async {
            let world = self.world();
            ensure!(
                holds(&world),
                "the last calls were {:?}",
                world.calls.iter().rev().take(8).collect::<Vec<_>>()
            );
            Ok(true)
        })
        .await
    }

    /// Waits until the cloud has had this call a few more times, so that its answer has been acted on.
    async fn after_more(&self, call: &str) -> Result<()> {
        let before = self.count(call);
        self.until(&format!("{call} is repeated"), |world| world.count(call) >= before + 2).await
    }

    async fn reasons(&self, name: &str) -> Result<Vec<String>> {
        Ok(self.cluster.events(name).await?.into_iter().map(|event| event.reason).collect())
    }
}

/// Dropping it is a crash: nothing is drained or released.
struct Replica {
    signals: Signals,
    ended: oneshot::Receiver<crate::Result<()>>,
    _kill: DropGuard,
}

impl Replica {
    async fn stop(self) -> Result<()> {
        self.signals.stop.cancel();
        self.end().await
    }

    async fn end(mut self) -> Result<()> {
        Ok(tokio::time::timeout(sandbox::PATIENCE, &mut self.ended).await???)
    }
}
