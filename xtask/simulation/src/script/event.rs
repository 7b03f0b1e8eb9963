//! The events of a script. One whose Service or Node does not exist at that time does nothing.

use std::fmt;
use std::time::Duration;

use sandbox::Fault;

/// A Service or a named address, as `namespace/name`.
pub type Key = &'static str;

#[derive(Clone, Debug)]
pub struct Event {
    /// The time since the event before, which passes even if this one is left out.
    pub after: Duration,
    pub cluster: usize,
    pub action: Action,
}

#[derive(Clone, Debug)]
pub enum Action {
    Create {
        service: Key,
        first_port: u16,
        families: Families,
        edits: Vec<Edit>,
    },
    Edit(Key, Edit),
    Delete(Key),
    /// Strips the finalizer and deletes, as an impatient operator does.
    ForceDelete(Key),
    /// Creates `to` from `from` as that was last served, with the controller's annotations.
    Restore {
        from: Key,
        to: Key,
        first_port: u16,
        has_status: bool,
    },
    /// Puts the Service's pods on the Nodes with these numbers.
    MovePods(Key, Vec<u8>),
    Node(u8, NodeChange),
    Cleanup,
    Release(Key),
    HandOver(Key),
    NewClusterId,
    BackUpEtcd,
    JobTime(Duration),
    Disrupt(Disruption),
    /// Stops every fault, and waits until the cloud is right.
    Settle,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Families {
    V4,
    V4ThenV6,
    V6ThenV4,
}

/// Whether a setting is written in its usual place or under an alias.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Spelling {
    Usual,
    Alias,
}

#[derive(Clone, Debug)]
pub enum Edit {
    /// Offsets into the Service's block of ports.
    Ports(Vec<u16>),
    Ranges(Vec<&'static str>, Spelling),
    IsLoadBalancer(bool),
    IsLocal(bool),
    Label(u8),
    Typo,
    Paused(bool),
    AddressName(Option<&'static str>),
    Keep(Option<bool>, Spelling),
    /// Whether only the Nodes of the edge pool may be members.
    SelectsEdge(bool),
    MaxMembers(u8),
    Drains(bool),
    Follows(bool),
    /// One of the features that only this cloud has.
    CloudExtra(u8),
    Mistake(Mistake),
    /// Takes back every mistake.
    Mend,
}

/// What some or all clouds must refuse.
#[derive(Clone, Copy, Debug)]
pub enum Mistake {
    UdpPort,
    SctpPort,
    MaxMembersInWords,
    KeepInWords,
    UnknownCertificate,
}

#[derive(Clone, Copy, Debug)]
pub enum NodeChange {
    Join(Families),
    /// With another provider's ID, or else with the label `unmanaged`.
    JoinForeign {
        has_id: bool,
    },
    Destroy,
    Readdress,
    Stop,
    Unready,
    Recover,
    Cordoned(bool),
    Excluded(bool),
    InEdgePool(bool),
}

/// Where a controller's call goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Side {
    Cloud,
    ApiServer,
}

/// Those that act on one replica take the leader.
#[derive(Clone, Copy, Debug)]
pub enum Disruption {
    /// So many calls in a hundred meet a random fault.
    Flaky {
        side: Side,
        percent: u8,
        length: Duration,
        seed: u64,
    },
    /// Every call to the cloud that can meet this fault does.
    Outage(Fault, Duration),
    LaggingReads {
        lag: Duration,
        length: Duration,
    },
    /// The leader's requests to the API server hang, those for its Lease too.
    Partition(Duration),
    Kill {
        down: Duration,
    },
    Terminate,
    /// Kills the replica that sends a write, after `skip` others. The write may still arrive.
    KillAtWrite {
        side: Side,
        skip: u8,
        arrives: bool,
    },
    /// Stops the replica that sends a write to the cloud, as SIGSTOP does.
    FreezeAtWrite {
        skip: u8,
        length: Duration,
    },
    Freeze(Duration),
    /// Restarts the leader on a machine whose clock is off by so many seconds.
    SkewedClock(i16),
    RestartApiServer(Duration),
    ExpireWatches,
    RestoreEtcd,
    /// Wipes a Service's conditions so many times.
    RivalStatusWriter(Key, u8),
    /// The new credentials reach the replicas so much later.
    RevokeCredentials(Duration),
    /// Restarts the replicas with another project's credentials, for so long.
    OtherCredentials(Duration),
    /// Changes a Service's load balancer by hand.
    Tamper(Key),
    NormalisingCloud,
}

impl Disruption {
    /// The name under which it is counted as a fault.
    pub fn kind(self) -> &'static str {
        match self {
            Self::Flaky { .. } => "flaky calls",
            Self::Outage(..) => "outage",
            Self::LaggingReads { .. } => "lagging reads",
            Self::Partition(_) => "partition",
            Self::Kill { .. } | Self::KillAtWrite { .. } => "kill",
            Self::Terminate => "SIGTERM",
            Self::FreezeAtWrite { .. } | Self::Freeze(_) => "freeze",
            Self::SkewedClock(_) => "skewed clock",
            Self::RestartApiServer(_) => "restart of the API server",
            Self::ExpireWatches => "expired watches",
            Self::RestoreEtcd => "restore of etcd",
            Self::RivalStatusWriter(..) => "rival status writer",
            Self::RevokeCredentials(_) => "revoked credentials",
            Self::OtherCredentials(_) => "another project's credentials",
            Self::Tamper(_) => "change by hand",
            Self::NormalisingCloud => "normalising cloud",
        }
    }
}

impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Create { service, first_port, families, edits } => {
                write!(f, "create {service} ({families:?}, ports from {first_port}) with {edits:?}")
            }
            Self::Edit(service, edit) => write!(f, "edit {service}: {edit:?}"),
            Self::Delete(service) => write!(f, "delete {service}"),
            Self::ForceDelete(service) => {
                write!(f, "strip the finalizer of {service}, and delete it")
            }
            Self::Restore { from, to, first_port, has_status } => {
                let with = if *has_status { "with" } else { "without" };
                write!(f, "restore {from} as {to} (ports from {first_port}), {with} its status")
            }
            Self::MovePods(service, nodes) => {
                write!(f, "move the pods of {service} to Nodes {nodes:?}")
            }
            Self::Node(number, change) => write!(f, "Node {number}: {change:?}"),
            Self::Cleanup => write!(f, "run cleanup --yes"),
            Self::Release(name) => write!(f, "run cleanup --yes {name}"),
            Self::HandOver(name) => write!(f, "run hand-over {name}, to the other cluster"),
            Self::NewClusterId => write!(f, "delete the Service default/kubernetes"),
            Self::BackUpEtcd => write!(f, "back etcd up"),
            Self::JobTime(time) => write!(f, "the cloud's jobs now take {time:?}"),
            Self::Disrupt(disruption) => write!(f, "fault: {disruption:?}"),
            Self::Settle => write!(f, "the faults stop"),
        }
    }
}
