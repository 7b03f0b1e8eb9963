//! The list of scenarios, and what each may end in.

use std::fmt::{self, Display};
use std::time::Duration;

use anyhow::Result;
use clap::ValueEnum;

use super::client::Tally;
use super::world::{Contender, Timing, World};
use super::{behaviours, changes};

/// Two contenders with the same members differ by up to this many, as their health checks drift.
const NOISE: usize = 15;

/// Each comment is the scenario's title.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Scenario {
    /// No change
    Steady,
    /// A source range is added
    AddRange,
    /// A Node is cordoned, and then switched off
    Drain,
    /// Local: a pod moves
    MovePod,
    /// Local: a Node joins
    JoinNode,
    /// Cluster: a rolling update
    RollCluster,
    /// Local: a rolling update
    RollLocal,
    /// Local: a rolling update, with the readiness gate
    RollGated,
    /// The leader dies during a change
    LeaderDies,
    /// A takeover
    Takeover,
    /// Another port and its node port change
    Ports,
    /// Source ranges are replaced and cleared
    SwapRanges,
    /// Affinity goes on and off, under both policies
    Affinity,
    /// A UDP flow's pod is replaced
    Udp,
    /// Local becomes Cluster
    ToCluster,
    /// Cluster becomes Local
    ToLocal,
    /// Cluster becomes Local, with the members narrowed first
    NarrowToLocal,
    /// With no pod it refuses, and with one it serves
    NoPods,
    /// As a ClusterIP Service it stops responding
    ClusterIp,
    /// Local: health checks, and the client's address
    ClientAddress,
}

pub enum Outcome {
    Counted(Tally),
    Passed,
    /// The cloud cannot do it, or it makes no sense for this controller.
    NotApplicable,
    Failed(anyhow::Error),
}

impl Scenario {
    pub fn title(self) -> String {
        let title = self.to_possible_value().and_then(|it| it.get_help().map(ToString::to_string));
        title.unwrap_or_default()
    }

    /// An error means that the next scenario cannot run either.
    pub async fn run(self, world: &mut World, predecessor: &Contender) -> Result<Outcome> {
        world.reset().await?;
        let outcome = match self {
            Self::Steady => changes::steady(world).await,
            Self::AddRange => changes::add_range(world).await,
            Self::Drain => changes::drain(world).await,
            Self::MovePod => changes::replace_pods(world, changes::local(), 1).await,
            Self::JoinNode => changes::join_node(world).await,
            Self::RollCluster => changes::replace_pods(world, serde_json::json!({}), 2).await,
            Self::RollLocal => changes::replace_pods(world, changes::local(), 2).await,
            Self::RollGated => changes::roll_with_gate(world).await,
            Self::LeaderDies => changes::leader_dies(world).await,
            Self::Takeover => changes::takeover(world, predecessor).await,
            Self::Ports => behaviours::ports(world).await,
            Self::SwapRanges => behaviours::swap_ranges(world).await,
            Self::Affinity => behaviours::affinity(world).await,
            Self::Udp => behaviours::udp(world).await,
            Self::ToCluster => behaviours::to_cluster(world).await,
            Self::ToLocal => behaviours::to_local(world, false).await,
            Self::NarrowToLocal => behaviours::to_local(world, true).await,
            Self::NoPods => behaviours::no_pods(world).await,
            Self::ClusterIp => behaviours::cluster_ip(world).await,
            Self::ClientAddress => behaviours::client_address(world).await,
        };
        world.gateway.check().await?;
        Ok(outcome.unwrap_or_else(Outcome::Failed))
    }

    /// Nothing may be lost if pods and Nodes give the cloud time. Otherwise no more may be lost
    /// than by any of the `others`.
    pub fn accepts(self, outcome: &Outcome, timing: Timing, others: &[Outcome]) -> bool {
        let Outcome::Counted(Tally { lost, .. }) = *outcome else {
            return !matches!(outcome, Outcome::Failed(_));
        };
        let has_time = match self {
            // kube-proxy obeys this edit at once, and no controller can make the cloud as quick.
            Self::ToLocal => false,
            Self::RollGated => timing.grace >= timing.job + Duration::from_secs(4),
            _ => timing.grace >= timing.job * 5,
        };
        let is_no_worse = |other: &Outcome| match other {
            Outcome::Counted(other) => lost <= other.lost + NOISE,
            _ => true,
        };
        if has_time { lost == 0 } else { others.iter().all(is_no_worse) }
    }
}

/// The alternate form gives the cause of a failure.
impl Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Counted(tally) => tally.fmt(f),
            Self::Passed => f.write_str("ok"),
            Self::NotApplicable => f.write_str("n/a"),
            Self::Failed(error) if f.alternate() => write!(f, "FAILED: {error:#}"),
            Self::Failed(_) => f.write_str("FAILED"),
        }
    }
}
