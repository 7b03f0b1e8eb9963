//! The clusters, the cloud and the controllers of one run, and the passing of time among them.
//!
//! The product is driven only from outside, by flags, files, objects and commands.

mod cluster;
mod disruptions;
mod injector;
mod nodes;
mod operator;
mod pods;
mod replicas;
mod services;
mod settle;
mod watch;

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use ccm_core::testing::Process;
use sandbox::{ControlPlane, Network, Options, Simulator};
use serde_json::Value;
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};
use tokio::time::{Instant, timeout_at};

use self::cluster::Cluster;
use self::disruptions::Recovery;
use self::injector::Injector;
use self::watch::Report;
use crate::oracle::{Author, ClusterView, Machines, Oracle, View, Violation};
use crate::provider::Provider;
use crate::script::{
    Action, CLUSTERS, Event, FIRST_NODES, Families, Feature, NodeChange, Setup, Side,
};
use crate::trace::{Topic, Trace};

/// The job time at the start, and the longest while a cluster settles.
const USUAL_JOB_TIME: Duration = Duration::from_millis(500);
/// The oracle looks at a busy cloud most often just after a write, and at least every second.
const LOOKS: (Duration, Duration) = (Duration::from_millis(20), Duration::from_secs(1));

/// The error that ends a run at its first violations.
#[derive(Debug)]
pub struct Failed(pub Vec<Violation>);

impl std::fmt::Display for Failed {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.iter().try_for_each(|violation| writeln!(f, "{violation}"))
    }
}

impl std::error::Error for Failed {}

pub struct World<'a> {
    setup: &'a Setup,
    trace: Trace,
    network: Network,
    cloud: Box<dyn Simulator>,
    clusters: Vec<Cluster>,
    machines: Machines,
    /// Someone else's resources in the cloud, as they were at the start.
    foreign: Value,
    injector: Injector,
    reports: UnboundedReceiver<Report>,
    oracle: Oracle<'a>,
    /// The ends of the disruptions that are under way.
    agenda: Vec<(Instant, Recovery)>,
    /// Commands that run beside the events.
    commands: Vec<Process>,
    job_time: Duration,
    /// The last write of a controller on either side, or the deadline of one that hangs.
    written_at: Instant,
    /// When the cloud's last job ends, at the latest.
    busy_until: Instant,
}

impl<'a> World<'a> {
    /// A cloud and its clusters, with nothing in them yet.
    pub async fn new(setup: &'a Setup, network: Network, trace: Trace) -> Result<Self> {
        let options = Options {
            latency: setup.latency,
            has_routes: setup.has(Feature::Routes),
            has_own_control_plane: true,
            ..Options::default()
        };
        let planes = (0..setup.clusters()).map(|_| ControlPlane::in_memory());
        let planes = planes.collect::<Result<Vec<_>>>()?;
        let cloud = setup.provider.start_cloud(options, setup.variety, &planes[0]).await?;
        if setup.has(Feature::Outages) || setup.has(Feature::Drift) {
            cloud.traffic().remember();
        }
        let (reporter, reports) = unbounded_channel();
        let injector = Injector::new(trace.clone(), reporter.clone());
        injector.guard(cloud.traffic(), Side::Cloud);
        let mut clusters = Vec::new();
        for (index, plane) in planes.into_iter().enumerate() {
            let cluster = Cluster::start(plane, setup, &cloud.rbac(), &injector).await?;
            watch::report_commits(index, &cluster.api, trace.clone(), reporter.clone());
            clusters.push(cluster);
        }
        Ok(Self {
            oracle: Oracle::new(setup, cloud.naming()),
            setup,
            trace,
            network,
            cloud,
            clusters,
            machines: Machines::new(),
            foreign: Value::Null,
            injector,
            reports,
            agenda: Vec::new(),
            commands: Vec::new(),
            job_time: Duration::ZERO,
            written_at: Instant::now(),
            busy_until: Instant::now(),
        })
    }

    /// Plays the events whose numbers are in `kept`, lets the clusters settle, and empties them.
    pub async fn play(&mut self, events: &[Event], kept: &[usize]) -> Result<()> {
        self.begin().await?;
        let end = kept.iter().max().map_or(0, |last| last + 1);
        for (number, Event { after, cluster, action }) in events.iter().enumerate().take(end) {
            self.pass(*after).await?;
            if kept.contains(&number) {
                self.trace
                    .note(Topic::Script, format!("#{number} {}: {action}", CLUSTERS[*cluster]));
                self.act(*cluster, action).await?;
            }
        }
        // The last event needs a moment to meet the faults that are under way.
        self.pass(events.get(end).map_or(Duration::from_secs(5), |next| next.after)).await?;
        self.trace.note(Topic::Script, "the faults stop for good".into());
        self.settle().await?;
        self.finish().await
    }

    /// How many faults there were, by kind.
    pub fn faults(&self) -> BTreeMap<String, usize> {
        self.injector.counts()
    }

    async fn begin(&mut self) -> Result<()> {
        for cluster in 0..self.clusters.len() {
            for number in 1..=FIRST_NODES {
                self.change_node(cluster, number, NodeChange::Join(Families::V4)).await?;
            }
        }
        self.cloud.add_foreign().await?;
        self.start_replicas();
        self.pass(Duration::from_secs(2)).await?;
        self.foreign = self.cloud.foreign().await?;
        self.set_job_time(USUAL_JOB_TIME);
        Ok(())
    }

    async fn act(&mut self, cluster: usize, action: &Action) -> Result<()> {
        match action {
            Action::Create { service, first_port, families, edits } => {
                self.create_service(cluster, service, *first_port, *families, edits).await
            }
            Action::Edit(service, edit) => self.edit_service(cluster, service, edit).await,
            Action::Delete(service) => self.delete_service(cluster, service).await,
            Action::ForceDelete(service) => self.force_delete_service(cluster, service).await,
            Action::Restore { from, to, first_port, has_status } => {
                self.restore_service(cluster, from, to, *first_port, *has_status).await
            }
            Action::MovePods(service, nodes) => self.move_pods(cluster, service, nodes).await,
            Action::Node(number, change) => self.change_node(cluster, *number, *change).await,
            Action::Cleanup => self.start_cleanup(cluster),
            Action::Release(name) => self.release(cluster, name).await,
            Action::HandOver(name) => self.hand_over(cluster, name).await,
            Action::NewClusterId => self.delete_service(cluster, "default/kubernetes").await,
            Action::BackUpEtcd => self.clusters[cluster].back_up(),
            Action::JobTime(time) => {
                self.set_job_time(*time);
                Ok(())
            }
            Action::Disrupt(disruption) => self.disrupt(cluster, *disruption).await,
            Action::Settle => self.settle().await,
        }
    }

    fn set_job_time(&mut self, time: Duration) {
        self.job_time = self.cloud.set_job_time(time).map_or(Duration::ZERO, |_| time);
    }

    fn note_cloud_write(&mut self) {
        let sent = Instant::now() + self.setup.latency;
        // CloudStack runs a network's jobs one after another. Elsewhere a change has two steps at most.
        let ends = match self.setup.provider {
            Provider::Cloudstack => self.busy_until.max(sent) + self.job_time,
            _ => sent + self.job_time * 2,
        };
        self.busy_until = self.busy_until.max(ends);
    }

    /// Lets the controllers work, and shows the oracle all that they do. Fails at a violation.
    async fn pass(&mut self, time: Duration) -> Result<()> {
        let end = Instant::now() + time;
        loop {
            self.recover(Instant::now()).await?;
            self.supervise();
            self.look(Author::Other).await?;
            let now = Instant::now();
            if now >= end {
                return Ok(());
            }
            let pause = match now < self.busy_until + LOOKS.1 {
                true => (self.written_at.elapsed() / 2).clamp(LOOKS.0, LOOKS.1),
                false => LOOKS.1,
            };
            let wake =
                self.agenda.iter().map(|(at, _)| *at).fold(end.min(now + pause), Instant::min);
            if let Ok(Some(report)) = timeout_at(wake, self.reports.recv()).await {
                self.receive(report, Author::Other).await?;
            }
        }
    }

    /// Has the oracle judge all that has happened since the last look. What no controller stored
    /// was stored by `author`.
    async fn look(&mut self, author: Author) -> Result<()> {
        while let Ok(report) = self.reports.try_recv() {
            self.receive(report, author).await?;
        }
        if Instant::now() < self.busy_until + LOOKS.1 * 2 {
            self.oracle.saw_listeners(&self.cloud.listeners());
        }
        fail_at(std::mem::take(&mut self.oracle.violations))
    }

    fn view(&self) -> View<'_> {
        view(&self.clusters, &*self.cloud, &self.machines)
    }
}

/// Takes its parts one by one, so that the oracle can be changed while the view lives.
fn view<'a>(clusters: &[Cluster], cloud: &dyn Simulator, machines: &'a Machines) -> View<'a> {
    let of_cluster = |cluster: &Cluster| ClusterView {
        nodes: cluster.api.objects("nodes"),
        services: cluster.services(),
        slices: cluster.api.objects("endpointslices"),
        pods: cluster.api.objects("pods"),
    };
    let clusters = clusters.iter().map(of_cluster).collect();
    View { machines, clusters, listeners: cloud.listeners(), routes: cloud.routes() }
}

fn fail_at(violations: Vec<Violation>) -> Result<()> {
    if violations.is_empty() { Ok(()) } else { Err(Failed(violations).into()) }
}
