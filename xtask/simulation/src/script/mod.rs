//! What happens in a run, as data. The seed decides all of it before the run begins, so a failure
//! is shrunk by leaving events out.

mod event;
mod generate;

use std::collections::BTreeSet;
use std::time::Duration;

pub use event::{
    Action, Disruption, Edit, Event, Families, Key, Mistake, NodeChange, Side, Spelling,
};

use crate::provider::Provider;

/// The names of the clusters. The second exists only with [`Feature::TwoClusters`].
pub const CLUSTERS: [&str; 2] = ["blue", "green"];
/// The Nodes that each cluster starts with are numbered from 1 to this.
pub const FIRST_NODES: u8 = 2;
/// Each Service has a block of so many ports to itself, so a port tells whose it is.
pub const PORT_BLOCK: u16 = 10;

/// A kind of work or of fault. Each seed switches on a subset, since a few features that meet often
/// find more than many that meet seldom.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum)]
pub enum Feature {
    Edits,
    InvalidEdits,
    HarmlessEdits,
    Aliases,
    Pauses,
    Sharers,
    KeptNames,
    CloudExtras,
    Endpoints,
    Cordons,
    MemberRules,
    NodeChurn,
    UnreadyNodes,
    ForeignNodes,
    Families,
    Routes,
    TwoReplicas,
    TwoClusters,
    ServiceRestores,
    EtcdRestores,
    NewClusterId,
    Commands,
    SlowJobs,
    /// Changes by hand, partial listings and long lags, which only the drift check can repair.
    Drift,
    CallFaults,
    Outages,
    Crashes,
    Credentials,
}

/// What stays the same throughout a run.
#[derive(Clone, Debug)]
pub struct Setup {
    pub provider: Provider,
    pub seed: u64,
    pub features: BTreeSet<Feature>,
    /// Picks the cloud's version and kind of network.
    pub variety: u8,
    /// Of each call to the cloud.
    pub latency: Duration,
    pub elects_leader: bool,
    /// `--drain-cordoned-nodes`
    pub drains: bool,
    /// `--follow-endpoints`
    pub follows: bool,
    /// Whether neither flag is given, so that both are on and the controller chooses how to follow.
    pub uses_defaults: bool,
    /// Whether the Services have pod objects, which list the readiness gate.
    pub has_gates: bool,
}

impl Setup {
    pub fn has(&self, feature: Feature) -> bool {
        self.features.contains(&feature)
    }

    pub fn clusters(&self) -> usize {
        1 + usize::from(self.has(Feature::TwoClusters))
    }
}

pub struct Script {
    pub setup: Setup,
    pub events: Vec<Event>,
}

impl Script {
    pub fn new(provider: Provider, seed: u64) -> Self {
        generate::script(provider, seed)
    }

    /// The number of every event.
    pub fn all(&self) -> Vec<usize> {
        (0..self.events.len()).collect()
    }
}

impl std::fmt::Display for Script {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        writeln!(f, "{:?}", self.setup)?;
        for (number, Event { after, cluster, action }) in self.events.iter().enumerate() {
            writeln!(f, "#{number} +{:.3} {}: {action}", after.as_secs_f64(), CLUSTERS[*cluster])?;
        }
        Ok(())
    }
}
