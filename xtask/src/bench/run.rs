//! One controller's way through the scenarios. A time counts only if the result is right.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use sandbox::objects::{self, addresses, ingress, is_initialized, name, text};
use sandbox::{Access, Controller, Machine, NODES, SERVICES, Stage, each, until, until_within};
use serde_json::{Value, json};

use super::args::{Args, Scenario};
use super::progress::Progress;
use super::report::Report;
use crate::numbered;

/// How long both sides must be still for a step's work to count as over.
const QUIET: Duration = Duration::from_secs(2);
const LEASES: &str = "/apis/coordination.k8s.io/v1/leases";
pub const SERVED: &str = "Services: served";
pub const JOINED: &str = "in every load balancer";

pub struct Run<'a> {
    pub stage: &'a Stage,
    pub args: &'a Args,
    pub report: &'a mut Report,
    flags: &'a [String],
    is_ours: bool,
}

impl<'a> Run<'a> {
    pub async fn measure(
        stage: &'a Stage,
        args: &'a Args,
        flags: &'a [String],
        is_ours: bool,
        report: &'a mut Report,
    ) -> Result<()> {
        let mut run = Self { stage, args, report, flags, is_ours };
        run.report.figure("Binary, MiB", stage.binary.metadata()?.len() as f64 / 1_048_576.0, 1);
        if args.wants(Scenario::Floor) {
            run.floor().await?;
        }
        let machines =
            each(&numbered("node", args.size().0), |name| stage.join_with(name, weight())).await?;
        let progress = Progress::watch(&stage.cluster, NODES, is_initialized).await?;
        stage.clear_counts()?;
        let (start, controller) = (Instant::now(), run.spawn(false)?);
        let scenarios = async {
            run.initialise(&controller, &machines, progress, start).await?;
            run.while_running(&controller).await
        };
        scenarios.await.inspect_err(|_| {
            eprintln!("The controller's log ends:\n{}", controller.log_tail(10))
        })?;
        drop(controller);
        if args.wants(Scenario::Restart) {
            run.restart().await?;
        }
        if args.wants(Scenario::Failover) {
            run.failover().await?;
        }
        if args.wants(Scenario::Delete) || args.wants(Scenario::Bursts) {
            let controller = run.restarted().await?;
            run.delete_all().await?;
            if args.wants(Scenario::Bursts) {
                run.bursts(&controller).await?;
            }
        }
        Ok(())
    }

    async fn while_running(&mut self, controller: &Controller) -> Result<()> {
        self.serve_all(controller).await?;
        self.report.time("CPU for the bring-up", controller.cpu_time()?);
        self.report.figure("Peak memory after the bring-up, MiB", controller.peak_mib()?, 1);
        if self.args.wants(Scenario::OneService) {
            self.one_service(controller).await?;
        }
        if self.args.wants(Scenario::Ports) {
            self.many_ports(controller).await?;
        }
        if self.args.wants(Scenario::Join) {
            self.join(controller, "One Node joins", &numbered("late", 1)).await?;
        }
        if self.args.wants(Scenario::Backlog) {
            self.backlog(controller).await?;
        }
        if self.args.wants(Scenario::JoinMany) {
            self.join(controller, "100 Nodes join", &numbered("wave", 100)).await?;
        }
        if self.args.wants(Scenario::Plan) && self.is_ours {
            let start = Instant::now();
            self.stage.command(&["plan"]).await?.expect_code(0)?;
            self.report.time("plan", start.elapsed());
        }
        if self.args.wants(Scenario::Idle) {
            self.idle(controller).await?;
        }
        if self.args.wants(Scenario::Churn) {
            self.churn(controller).await?;
        }
        self.report.figure("Peak memory, MiB", controller.peak_mib()?, 1);
        Ok(())
    }

    fn spawn(&self, elect: bool) -> Result<Controller> {
        let mut invocation = self.stage.invocation(Access::Valid).args(&[
            &format!("--leader-elect={elect}"),
            "--authorization-always-allow-paths=/healthz,/readyz",
        ]);
        invocation.args.extend_from_slice(self.flags);
        if !self.is_ours {
            return invocation.confined()?.spawn();
        }
        let environment = crate::image::ENVIRONMENT.into_iter();
        environment.fold(invocation, |it, (name, value)| it.env(name, value)).spawn()
    }

    /// The time from `start` until the last of `names` is done.
    pub async fn timed(
        &self,
        controller: &Controller,
        progress: &Progress,
        names: &[String],
        start: Instant,
    ) -> Result<Duration> {
        let over = || async {
            Ok(controller.exit_status().is_some() || progress.finished(names).map(|_| true)?)
        };
        until_within(self.limit(), "the step is done", over).await?;
        Ok(progress.finished(names).context("the controller ended")? - start)
    }

    pub fn limit(&self) -> Duration {
        Duration::from_secs(self.args.limit)
    }

    /// Waits until neither the cloud nor the cluster has seen anything for [`QUIET`].
    pub async fn quiet(&self) -> Result<()> {
        let activity =
            || anyhow::Ok((self.stage.cloud.traffic().total(), self.stage.cluster.writes()?.len()));
        until_within(self.limit(), "the controller is quiet", || async {
            let before = activity()?;
            tokio::time::sleep(QUIET).await;
            Ok(activity()? == before)
        })
        .await
    }

    /// Waits until the controller is quiet and every load balancer is right.
    pub async fn settle(&self) -> Result<()> {
        let limit =
            self.flags.iter().find_map(|it| it.strip_prefix("--max-members=")?.parse().ok());
        until_within(self.limit(), "the load balancers are right", || async {
            self.quiet().await?;
            let wrong = self.stage.mismatches_under(limit.unwrap_or(usize::MAX)).await?;
            ensure!(wrong.is_empty(), "{} are not, such as {:.300}", wrong.len(), wrong[0]);
            Ok(true)
        })
        .await
    }

    /// The two writes that a Node takes, 16 at a time, with no look-up.
    async fn floor(&mut self) -> Result<()> {
        let (cluster, names) = (&self.stage.cluster, numbered("floor", self.args.size().0));
        each(&names, async |name| cluster.add_node(&objects::node(name)).await).await?;
        let progress = Progress::watch(cluster, NODES, is_initialized).await?;
        let start = Instant::now();
        each(&names, async |name| {
            let status =
                json!({"status": {"addresses": [{"type": "InternalIP", "address": "198.18.0.1"}]}});
            cluster.patch(&format!("{NODES}/{name}/status"), &status).await?;
            cluster
                .patch_node(
                    name,
                    &json!({"spec": {"taints": null, "providerID": format!("floor://{name}")}}),
                )
                .await
        })
        .await?;
        let end = sandbox::until_ok("the watch catches up", || async { progress.finished(&names) })
            .await?;
        self.report.time("A plain client's writes for the Nodes", end - start);
        drop(progress);
        cluster.delete(NODES).await
    }

    async fn initialise(
        &mut self,
        controller: &Controller,
        machines: &[Machine],
        progress: Progress,
        start: Instant,
    ) -> Result<()> {
        let names: Vec<_> = machines.iter().map(|machine| machine.name.clone()).collect();
        let time = self.timed(controller, &progress, &names, start).await?;
        if self.args.routes {
            let has_all = || async {
                Ok(self.stage.cloud.routes().is_some_and(|it| it.len() == names.len()))
            };
            sandbox::until_within(
                Duration::from_secs(self.args.limit),
                "every Node has a route",
                has_all,
            )
            .await?;
            self.report.time("Routes: made, from process start", start.elapsed());
            self.stage.converged().await?;
        }
        self.quiet().await?;
        for node in self.stage.cluster.list(NODES).await? {
            let is_its = |machine: &&Machine| machine.name == name(&node);
            let machine = machines.iter().find(is_its).context("a Node has no machine")?;
            let found = (text(&node["spec"]["providerID"]), addresses(&node, "InternalIP"));
            ensure!(
                found == (&machine.provider_id, vec![&machine.address]),
                "{machine:?} became {found:?}"
            );
        }
        self.report.time("Nodes: initialised, from process start", time);
        self.report.calls("Nodes", self.stage.cloud.traffic().counts());
        Ok(())
    }

    pub async fn watch_services(&self) -> Result<Progress> {
        Progress::watch(&self.stage.cluster, SERVICES, |service| !ingress(service).is_empty()).await
    }

    /// The time from creating Services until the last has an address.
    pub async fn serve(
        &self,
        controller: &Controller,
        progress: &Progress,
        names: &[String],
    ) -> Result<Duration> {
        let start = Instant::now();
        each(names, |name| self.stage.add_service(name, Value::Null)).await?;
        self.timed(controller, progress, names, start).await
    }

    async fn serve_all(&mut self, controller: &Controller) -> Result<()> {
        let (names, progress) = (numbered("web", self.args.size().1), self.watch_services().await?);
        self.stage.clear_counts()?;
        let start = Instant::now();
        let families =
            json!({"spec": {"ipFamilyPolicy": self.args.dual_stack.then_some("RequireDualStack")}});
        each(&names, |name| self.stage.add_service(name, families.clone())).await?;
        let creation = start.elapsed();
        let time = self.timed(controller, &progress, &names, start).await?;
        self.settle().await?;
        self.report.time("Services: created", creation);
        self.report.time(SERVED, time);
        self.report.calls("Services", self.stage.cloud.traffic().counts());
        self.report.count("Services: cluster writes", self.stage.cluster.writes()?.len());

        let provisioning = self.args.cloud().provisioning_time;
        if !provisioning.is_zero() {
            let (half, calls) = (provisioning / 2, self.stage.cloud.traffic().calls());
            let late = calls
                .iter()
                .filter(|call| (start + half..start + provisioning).contains(&call.at.into_std()))
                .count();
            let rate = late as f64 / names.len() as f64 / half.as_secs_f64() * 10.0;
            self.report.figure("Second half of provisioning: calls per Service per 10 s", rate, 2);
        }
        Ok(())
    }

    async fn one_service(&mut self, controller: &Controller) -> Result<()> {
        let (progress, mut times) = (self.watch_services().await?, Vec::new());
        let names = numbered("single", 5);
        for name in names.chunks(1) {
            times.push(self.serve(controller, &progress, name).await?);
        }
        times.sort();
        self.report.time("One Service: served, median of 5", times[2]);
        each(&names, |name| self.stage.cluster.remove_service(name)).await?;
        self.quiet().await
    }

    async fn join(&mut self, controller: &Controller, step: &str, names: &[String]) -> Result<()> {
        let (stage, traffic) = (self.stage, self.stage.cloud.traffic());
        let progress = Progress::watch(&stage.cluster, NODES, is_initialized).await?;
        let machines = each(names, |name| stage.cloud.add_machine(name)).await?;
        let before = stage.balancers().await?;
        stage.clear_counts()?;
        let start = Instant::now();
        each(&machines, async |machine| stage.cluster.add_node(&stage.cloud.node(machine)).await)
            .await?;
        let time = self.timed(controller, &progress, names, start).await?;
        self.settle().await?;
        self.report.time(&format!("{step}: initialised"), time);
        if let Some(end) = self.end_of_writes() {
            self.report.time(&format!("{step}: {JOINED}"), end - start);
        }
        self.report.calls(step, traffic.counts());
        let writes = traffic.writes().len() as f64 / self.args.size().1 as f64;
        self.report.figure(&format!("{step}: cloud writes per load balancer"), writes, 2);
        let changed = stage.balancers().await?.iter().filter(|it| !before.contains(it)).count();
        let share = changed as f64 / before.len() as f64 * 100.0;
        self.report.figure(&format!("{step}: load balancers changed, %"), share, 1);
        Ok(())
    }

    /// A new controller that has looked at everything.
    async fn restarted(&self) -> Result<Controller> {
        let stage = self.stage;
        stage.clear_counts()?;
        let controller = self.spawn(false)?;
        // Silence means nothing until the controller has read the cluster.
        let has_listed = |request: &sandbox::Request| request.resource == "services";
        until("the controller is up", || async {
            Ok(stage.cluster.requests()?.iter().any(has_listed))
        })
        .await?;
        self.quiet().await?;
        ensure!(
            controller.exit_status().is_none(),
            "the restarted controller ended:\n{}",
            controller.log_tail(10)
        );
        Ok(controller)
    }

    async fn restart(&mut self) -> Result<()> {
        let (stage, traffic) = (self.stage, self.stage.cloud.traffic());
        let controller = self.restarted().await?;
        self.report.calls("Restart", traffic.counts());
        self.report.count(
            "Restart: writes to either side",
            traffic.writes().len() + stage.cluster.writes()?.len(),
        );
        self.report.figure("Restart: peak memory, MiB", controller.peak_mib()?, 1);
        drop(controller);

        let progress = self.watch_services().await?;
        let (start, controller) = (Instant::now(), self.spawn(false)?);
        // Go controllers have no `/readyz`.
        let probe = if self.is_ours { "/readyz" } else { "/healthz" };
        until("the controller is ready", || async {
            Ok(controller.get(probe, None).await?.0 == 200)
        })
        .await?;
        self.report.time("Restart: ready", start.elapsed());
        let names = numbered("urgent", 1);
        let time = self.serve(&controller, &progress, &names).await?;
        self.report.time("Restart: a new Service served, once ready", time);
        self.delete(&names).await.map(drop)
    }

    async fn failover(&mut self) -> Result<()> {
        let holder = async || {
            let leases = self.stage.cluster.list(LEASES).await?;
            let theirs = leases.iter().filter(|lease| !name(lease).starts_with("apiserver-"));
            let mut holders = theirs.map(|lease| text(&lease["spec"]["holderIdentity"]).to_owned());
            holders.find(|holder| !holder.is_empty()).context("nobody leads")
        };
        let mut leader = self.spawn(true)?;
        let mut times = Vec::new();
        for _ in 0..5 {
            let first = sandbox::until_ok("a replica leads", holder).await?;
            let standby = self.spawn(true)?;
            // The standby may be anywhere in its retry period when the signal comes.
            tokio::time::sleep(Duration::from_millis(fastrand::u64(2000..4000))).await;
            let start = Instant::now();
            leader.signal("TERM")?;
            until("the standby leads", || async { Ok(holder().await? != first) }).await?;
            times.push(start.elapsed());
            leader = standby;
        }
        self.report.time(
            "SIGTERM until the standby leads, worst of 5",
            times.into_iter().max().unwrap_or_default(),
        );
        Ok(())
    }
}

/// Brings a Node to the 30 labels and 50 images that one in use has.
fn weight() -> Value {
    let labels = Value::from_iter(
        (0..28).map(|i| (format!("feature.node.example.com/cpu-flag-{i}"), "true")),
    );
    let image = |i| json!({"names": [format!("images.example/app-{i}@sha256:{i:064x}"), format!("images.example/app-{i}:v1.{i}.0")], "sizeBytes": 50_000_000 + i});
    json!({"metadata": {"labels": labels}, "status": {"images": Value::from_iter((0..50).map(image))}})
}
