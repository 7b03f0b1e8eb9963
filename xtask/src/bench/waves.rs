//! The scenarios that a cloud's locks and job queues decide, and a plain client's times for them.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use sandbox::objects::name;
use sandbox::{Call, Controller, SERVICES, Stage, each, until_within};
use serde_json::{Value, json};

use super::args::{Args, Scenario};
use super::progress::Progress;
use super::report::Report;
use super::run::{JOINED, Run, SERVED};
use crate::numbered;

const MANY_PORTS: &str = "One Service of 12 ports: served";
const DELETED: &str = "All Services: deleted";
const BURSTS: usize = 10;

fn twelve_ports(stage: &Stage) -> Value {
    let sample = &stage.cloud.service("sample")["spec"]["ports"][0];
    let port = |number: u16| {
        let own = json!({"name": format!("port-{number}"), "port": number});
        sandbox::objects::merged(sample.clone(), own)
    };
    json!({"spec": {"ports": Value::from_iter((7001..=7012).map(port))}})
}

impl Run<'_> {
    pub async fn many_ports(&mut self, controller: &Controller) -> Result<()> {
        let (progress, names) = (self.watch_services().await?, numbered("wide", 1));
        let start = Instant::now();
        self.stage.add_service(&names[0], twelve_ports(self.stage)).await?;
        let time = self.timed(controller, &progress, &names, start).await?;
        self.settle().await?;
        self.report.time(MANY_PORTS, time);
        self.delete(&names).await?;
        self.quiet().await
    }

    /// A new Service comes just after a Node, which every load balancer has yet to get.
    pub async fn backlog(&mut self, controller: &Controller) -> Result<()> {
        let (progress, names) = (self.watch_services().await?, numbered("behind", 1));
        self.stage.join("backlog").await?;
        self.stage.cluster.initialized("backlog").await?;
        let time = self.serve(controller, &progress, &names).await?;
        self.settle().await?;
        self.report.time("A new Service behind a backlog: served", time);
        self.delete(&names).await?;
        self.quiet().await
    }

    pub async fn delete_all(&mut self) -> Result<()> {
        let services = self.stage.cluster.load_balancer_services().await?;
        let names = Vec::from_iter(services.iter().map(|it| name(it).to_owned()));
        let time = self.delete(&names).await?;
        self.report.time(DELETED, time);
        self.count_leftovers("All Services: left in the cloud").await
    }

    pub async fn bursts(&mut self, controller: &Controller) -> Result<()> {
        let (progress, start) = (self.watch_services().await?, Instant::now());
        for burst in 1..=BURSTS {
            let names = numbered(&format!("burst-{burst}"), self.args.size().1);
            self.serve(controller, &progress, &names).await?;
            self.delete(&names).await?;
        }
        self.report.time("Ten bursts", start.elapsed());
        self.count_leftovers("Ten bursts: left in the cloud").await
    }

    /// The time until the last of the Services is gone.
    pub async fn delete(&self, names: &[String]) -> Result<Duration> {
        let (cluster, start) = (&self.stage.cluster, Instant::now());
        each(names, async |name| cluster.delete(&format!("{SERVICES}/{name}")).await).await?;
        let progress = Progress::watch_deletions(cluster, SERVICES, names).await?;
        let is_over = || async { progress.finished(names).map(|_| true) };
        until_within(self.limit(), "the Services are gone", is_over).await?;
        Ok(progress.finished(names)? - start)
    }

    async fn count_leftovers(&mut self, label: &str) -> Result<()> {
        self.quiet().await?;
        let orphans = self.stage.balancers().await?.into_iter().filter(|it| it.owner.is_none());
        self.report.count(label, orphans.count() + self.stage.cloud.leftovers().await?.len());
        Ok(())
    }

    /// When the controller last wrote to the cloud, or asked about a job.
    pub fn end_of_writes(&self) -> Option<Instant> {
        let is_work = |call: &&Call| call.is_write() || self.stage.cloud.is_job_poll(call);
        self.stage.cloud.traffic().calls().iter().rfind(is_work).map(|call| call.at.into_std())
    }
}

/// Makes the writes of each scenario one at a time, with no controller and no look-up.
pub async fn plain_client(stage: &Stage, args: &Args, report: &mut Report) -> Result<()> {
    let (cloud, (nodes, services)) = (&stage.cloud, args.size());
    let machines = each(&numbered("node", nodes), |name| cloud.add_machine(name)).await?;
    let new_client = || cloud.plain_client().context("this cloud has no plain client");
    let mut client = new_client()?;
    let start = Instant::now();
    for _ in 0..services {
        client.create(&[80], &machines).await?;
    }
    report.time(SERVED, start.elapsed());
    // A job applies every rule of the network, so the order of the scenarios must be a controller's.
    if args.wants(Scenario::Ports) {
        let mut client = new_client()?;
        let start = Instant::now();
        client.create(&Vec::from_iter(7001..=7012), &machines).await?;
        report.time(MANY_PORTS, start.elapsed());
        client.delete_all().await?;
    }
    if args.wants(Scenario::Join) {
        let machine = cloud.add_machine("late-1").await?;
        let start = Instant::now();
        client.add_member(&machine).await?;
        report.time(&format!("One Node joins: {JOINED}"), start.elapsed());
    }
    if args.wants(Scenario::Delete) {
        let start = Instant::now();
        client.delete_all().await?;
        report.time(DELETED, start.elapsed());
    }
    Ok(())
}
