//! From a seed to a script. A change here gives every seed another script, so the table of known
//! failures must then be made again.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Duration;

use clap::ValueEnum;
use fastrand::Rng;
use sandbox::Fault;

use super::{
    Action, Disruption, Edit, Event, FIRST_NODES, Families, Feature, Key, Mistake, NodeChange,
    PORT_BLOCK, Script, Setup, Side, Spelling,
};
use crate::provider::Provider;

/// There are few names, so that they meet and come back.
const SERVICES: [Key; 5] = ["shop/web", "shop/api", "shop/mail", "blog/web", "blog/api"];
const ADDRESS_NAMES: [&str; 3] = ["web", "web", "api"];
/// The first holds the next two.
const RANGES: [&str; 4] = ["100.64.0.0/16", "100.64.1.0/24", "100.64.2.0/24", "100.66.0.0/24"];
const FIRST_PORT: u16 = 2000;
/// This bit of the variety picks a cloud that has all of its extras.
const NEWEST: u8 = 2;
const MOST_NODES: usize = 6;

pub fn script(provider: Provider, seed: u64) -> Script {
    let mut random = Rng::with_seed(seed);
    let is_on = |feature: &Feature| random.u8(..100) < percent_of_seeds(*feature, provider);
    let features: BTreeSet<_> = Feature::value_variants().iter().copied().filter(is_on).collect();
    let mut setup = Setup {
        provider,
        seed,
        variety: random.u8(..) | if features.contains(&Feature::CloudExtras) { NEWEST } else { 0 },
        latency: Duration::from_millis([2, 20, 150][random.usize(..3)]),
        elects_leader: random.bool() || features.contains(&Feature::TwoReplicas),
        drains: random.bool() && features.contains(&Feature::Cordons),
        follows: random.bool() && features.contains(&Feature::Endpoints),
        features,
        uses_defaults: false,
        has_gates: false,
    };
    // These have a generator of their own, so that they change no seed's events.
    let mut aside = Rng::with_seed(!seed);
    setup.uses_defaults = aside.bool() && (setup.follows || setup.drains);
    setup.has_gates = aside.bool() && setup.has(Feature::Endpoints);
    if setup.uses_defaults {
        (setup.drains, setup.follows) = (true, true);
    }
    let mut writer = Writer {
        plans: (0..setup.clusters()).map(|_| Plan::new()).collect(),
        setup: &setup,
        random,
        cluster: 0,
        events: Vec::new(),
    };
    for round in 0..writer.random.u8(2..=4) {
        if round > 0 {
            writer.push(Action::Settle);
        }
        writer.round();
    }
    Script { events: writer.events, setup }
}

fn percent_of_seeds(feature: Feature, provider: Provider) -> u8 {
    use Feature::*;
    match feature {
        Routes if !provider.has_routes() => 0,
        TwoClusters | Drift | Credentials if !provider.has_cloud() => 0,
        Endpoints | Cordons | SlowJobs if !provider.has_members() => 0,
        Sharers | KeptNames if !provider.owns_addresses() => 10,
        Edits | NodeChurn | CallFaults => 75,
        TwoClusters | TwoReplicas | EtcdRestores | NewClusterId | Drift | Credentials => 25,
        InvalidEdits | Pauses | ServiceRestores | Routes | ForeignNodes => 35,
        _ => 50,
    }
}

/// What the events so far should have left in one cluster, so that few of the next ones miss.
struct Plan {
    services: Vec<Key>,
    /// How each Service was last created.
    manifests: BTreeMap<Key, Vec<Edit>>,
    nodes: Vec<u8>,
    nodes_made: u8,
    has_backup: bool,
}

impl Plan {
    fn new() -> Self {
        Self {
            services: Vec::new(),
            manifests: BTreeMap::new(),
            nodes: (1..=FIRST_NODES).collect(),
            nodes_made: FIRST_NODES,
            has_backup: false,
        }
    }
}

struct Writer<'a> {
    setup: &'a Setup,
    random: Rng,
    plans: Vec<Plan>,
    /// The cluster of the next event.
    cluster: usize,
    events: Vec<Event>,
}

impl Writer<'_> {
    fn round(&mut self) {
        if self.setup.has(Feature::SlowJobs) {
            let action = self.job_time();
            self.push(action);
        }
        for side in [Side::Cloud, Side::ApiServer] {
            if self.setup.has(Feature::CallFaults) && self.chance(75) {
                let flaky = self.flaky(side, 60..300);
                self.push(Action::Disrupt(flaky));
            }
        }
        let features = Vec::from_iter(self.setup.features.iter().copied());
        if self.chance(60) {
            self.install_namespace();
        }
        for _ in 0..self.random.u8(8..32) {
            self.cluster = usize::from(self.plans.len() > 1 && self.chance(35));
            let action = match self.random.choice(&features) {
                Some(&feature) if !self.plan().services.is_empty() && self.chance(80) => {
                    self.action(feature)
                }
                _ => self.create_or_delete(),
            };
            self.push(action);
        }
    }

    /// As `kubectl apply` of a folder does, after `kubectl delete` of what the namespace had.
    fn install_namespace(&mut self) {
        let namespace = self.pick(&["shop/", "blog/"]);
        let mut services =
            Vec::from_iter(SERVICES.into_iter().filter(|it| it.starts_with(namespace)));
        for service in &services {
            if self.plan().services.contains(service) {
                let action = Action::Delete(self.remove(service));
                self.push(action);
            }
        }
        self.random.shuffle(&mut services);
        for (index, service) in services.into_iter().enumerate() {
            self.plan().services.push(service);
            let after =
                Duration::from_millis(self.random.u64(..if index == 0 { 30_000 } else { 300 }));
            let action = self.create(service);
            self.events.push(Event { after, cluster: self.cluster, action });
        }
    }

    /// Most events come in bursts, since the work of one must still be under way at the next.
    fn push(&mut self, action: Action) {
        let after = Duration::from_millis(match self.random.u8(..20) {
            0..7 => self.random.u64(0..300),
            7..14 => self.random.u64(300..3_000),
            14..19 => self.random.u64(3_000..15_000),
            _ => self.random.u64(15_000..60_000),
        });
        self.events.push(Event { after, cluster: self.cluster, action });
    }

    fn action(&mut self, feature: Feature) -> Action {
        use Feature::*;
        let service = self.service();
        let edit = match (feature, self.random.u8(..6)) {
            (Edits, 0..3) => self.ports(),
            (Edits, 3 | 4) | (Aliases, _) => self.ranges(),
            (Edits, _) => Edit::IsLoadBalancer(self.chance(60)),
            (InvalidEdits, 0 | 1) => Edit::Mend,
            (InvalidEdits, _) => self.mistake(),
            (HarmlessEdits, 0) => Edit::Typo,
            (HarmlessEdits, _) => Edit::Label(self.random.u8(..)),
            (Pauses, _) => Edit::Paused(self.random.bool()),
            (Sharers, 0) => Edit::AddressName(self.pick(&[None, Some("web"), Some("api")])),
            (KeptNames, 0 | 1) => {
                Edit::Keep(self.pick(&[Some(true), Some(true), Some(false), None]), self.spelling())
            }
            (Endpoints, 0) => Edit::IsLocal(self.chance(70)),
            (Endpoints, 1) => Edit::Follows(self.chance(70)),
            (Endpoints, _) => return Action::MovePods(service, self.some_nodes()),
            (Cordons, 0) => Edit::Drains(self.chance(70)),
            (MemberRules, 0) => Edit::MaxMembers(self.random.u8(..4)),
            (MemberRules, 1 | 2) => Edit::SelectsEdge(self.chance(60)),
            (Cordons | MemberRules | NodeChurn | UnreadyNodes | ForeignNodes | Routes, _) => {
                return self.node_action(feature);
            }
            (ServiceRestores, 0) => return Action::ForceDelete(self.remove(service)),
            (ServiceRestores, _) => return self.restore(),
            (EtcdRestores, _) if !std::mem::replace(&mut self.plan().has_backup, true) => {
                return Action::BackUpEtcd;
            }
            (EtcdRestores, 0..3) => return Action::BackUpEtcd,
            (NewClusterId, 0..3) => return Action::NewClusterId,
            (Commands, 0 | 1) => return Action::Cleanup,
            (Commands, 2) => return Action::Release(self.former_service()),
            (Commands, _) if self.plans.len() > 1 => {
                return Action::HandOver(self.former_service());
            }
            (SlowJobs, 0 | 1) => return self.job_time(),
            (
                EtcdRestores | Drift | CallFaults | Outages | Crashes | Credentials | TwoReplicas,
                _,
            ) => {
                return Action::Disrupt(self.disruption(feature, service));
            }
            _ => return self.create_or_delete(),
        };
        Action::Edit(service, edit)
    }

    fn create_or_delete(&mut self) -> Action {
        let count = self.plan().services.len();
        if self.random.usize(..SERVICES.len()) < count {
            let service = self.service();
            return Action::Delete(self.remove(service));
        }
        let service = self.add_service();
        self.create(service)
    }

    fn create(&mut self, service: Key) -> Action {
        let former = self.plan().manifests.get(service).cloned().filter(|_| self.chance(60));
        let edits = former.unwrap_or_else(|| self.manifest());
        self.plan().manifests.insert(service, edits.clone());
        Action::Create { service, first_port: self.first_port(), families: self.families(), edits }
    }

    fn manifest(&mut self) -> Vec<Edit> {
        use Feature::*;
        let name = self.pick(&ADDRESS_NAMES);
        let choices = [
            (Edits, 60, self.ports()),
            (Edits, 50, self.ranges()),
            (Sharers, 50, Edit::AddressName(Some(name))),
            (KeptNames, 55, Edit::Keep(Some(true), self.spelling())),
            (Endpoints, 60, Edit::IsLocal(true)),
            (MemberRules, 15, Edit::SelectsEdge(true)),
            (MemberRules, 15, Edit::MaxMembers(2)),
            (CloudExtras, 35, Edit::CloudExtra(self.random.u8(..))),
            (InvalidEdits, 10, self.mistake()),
            (Pauses, 5, Edit::Paused(true)),
        ];
        let chosen = choices.into_iter().filter(|it| self.setup.has(it.0) && self.chance(it.1));
        chosen.map(|(.., edit)| edit).collect()
    }

    fn restore(&mut self) -> Action {
        if self.plan().services.len() == SERVICES.len() {
            return self.create_or_delete();
        }
        let to = self.add_service();
        let is_former = self.plan().manifests.contains_key(to) && self.chance(75);
        let from = if is_former { to } else { self.pick(&SERVICES) };
        Action::Restore { from, to, first_port: self.first_port(), has_status: self.random.bool() }
    }

    fn node_action(&mut self, feature: Feature) -> Action {
        use NodeChange::*;
        let nodes = self.plan().nodes.clone();
        let node = self.pick(&nodes);
        let change = match (feature, self.random.u8(..8)) {
            (Feature::Cordons, _) => Cordoned(self.chance(65)),
            (Feature::MemberRules, 0..4) => InEdgePool(self.chance(65)),
            (Feature::MemberRules, _) => Excluded(self.chance(65)),
            (Feature::UnreadyNodes, 0 | 1) => Stop,
            (Feature::UnreadyNodes, 2..4) => Unready,
            (Feature::UnreadyNodes, _) => Recover,
            (Feature::ForeignNodes, 0..4) => JoinForeign { has_id: self.random.bool() },
            (_, 0) => Readdress,
            (_, ..4) if nodes.len() > 1 => Destroy,
            _ if nodes.len() == MOST_NODES => Destroy,
            _ => Join(self.families()),
        };
        let plan = self.plan();
        match change {
            Join(_) | JoinForeign { .. } => {
                plan.nodes_made += 1;
                plan.nodes.extend(matches!(change, Join(_)).then_some(plan.nodes_made));
                return Action::Node(plan.nodes_made, change);
            }
            Destroy => plan.nodes.retain(|other| *other != node),
            _ => {}
        }
        Action::Node(node, change)
    }

    fn disruption(&mut self, feature: Feature, service: Key) -> Disruption {
        use Disruption::*;
        let side = self.pick(&[Side::Cloud, Side::Cloud, Side::ApiServer]);
        let (skip, length) = (self.random.u8(..6), self.seconds(1..45));
        match (feature, self.random.u8(..10)) {
            (Feature::EtcdRestores, _) => RestoreEtcd,
            (Feature::Drift, 0..3) => Tamper(service),
            (Feature::Drift, 3..6) => Outage(Fault::PartialListing, self.seconds(1..15)),
            (Feature::Drift, _) => LaggingReads { lag: self.seconds(4..15), length },
            (Feature::CallFaults, _) => self.flaky(side, 2..40),
            (Feature::Outages, 0) => Outage(Fault::Hang, length),
            (Feature::Outages, 1) => Outage(Fault::Status(503), self.seconds(1..150)),
            (Feature::Outages, 2 | 3) => Outage(Fault::EmptyListing, length),
            (Feature::Outages, 4 | 5) => LaggingReads { lag: Duration::from_secs(2), length },
            (Feature::Outages, 6) => RestartApiServer(length),
            (Feature::Outages, 7) => ExpireWatches,
            (Feature::Outages, 8) => RivalStatusWriter(service, skip * 4 + 1),
            (Feature::Outages, _) => NormalisingCloud,
            (Feature::Credentials, 0..6) => RevokeCredentials(length),
            (Feature::Credentials, _) => OtherCredentials(self.seconds(5..120)),
            (Feature::TwoReplicas, 0..4) => Partition(length),
            (Feature::TwoReplicas, 4..7) | (_, 0) => FreezeAtWrite { skip, length },
            (Feature::TwoReplicas, _) => Freeze(length),
            (_, 1) => Terminate,
            (_, 2) => SkewedClock(self.random.i16(-240..240)),
            (_, 3 | 4) => Kill { down: length },
            _ => KillAtWrite { side, skip, arrives: self.random.bool() },
        }
    }

    fn flaky(&mut self, side: Side, seconds: Range<u64>) -> Disruption {
        let (percent, length) = (self.pick(&[5, 12, 25, 40]), self.seconds(seconds));
        Disruption::Flaky { side, percent, length, seed: self.random.u64(..1000) }
    }

    fn job_time(&mut self) -> Action {
        let millis = [0, 50, 1_000, 1_000, 3_000, 3_000, 8_000, 8_000, 20_000, 45_000, 120_000];
        Action::JobTime(Duration::from_millis(self.pick(&millis)))
    }

    fn ports(&mut self) -> Edit {
        let offsets = Vec::from_iter((0..4).filter(|_| self.chance(45)));
        Edit::Ports(if offsets.is_empty() { vec![0] } else { offsets })
    }

    fn ranges(&mut self) -> Edit {
        // Only some of Rancher's runs get ranges, since the seeds in `regressions.rs` need these draws.
        let is_allowed =
            self.setup.provider != Provider::Rancher || self.setup.has(Feature::InvalidEdits);
        let ranges = RANGES.into_iter().filter(|_| is_allowed && self.chance(35)).collect();
        Edit::Ranges(ranges, self.spelling())
    }

    fn mistake(&mut self) -> Edit {
        use Mistake::*;
        Edit::Mistake(self.pick(&[
            UdpPort,
            SctpPort,
            MaxMembersInWords,
            KeepInWords,
            UnknownCertificate,
        ]))
    }

    fn spelling(&mut self) -> Spelling {
        let is_alias = self.setup.has(Feature::Aliases) && self.random.bool();
        if is_alias { Spelling::Alias } else { Spelling::Usual }
    }

    fn families(&mut self) -> Families {
        let families = self.pick(&[Families::V4, Families::V4ThenV6, Families::V6ThenV4]);
        if self.setup.has(Feature::Families) { families } else { Families::V4 }
    }

    fn first_port(&self) -> u16 {
        FIRST_PORT + PORT_BLOCK * self.events.len() as u16
    }

    fn some_nodes(&mut self) -> Vec<u8> {
        self.plan().nodes.clone().into_iter().filter(|_| self.chance(45)).collect()
    }

    /// One of the cluster's Services, and most often its newest.
    fn service(&mut self) -> Key {
        let services = self.plan().services.clone();
        let newest = services.last().copied().filter(|_| self.chance(35));
        newest.or_else(|| self.random.choice(services)).unwrap_or(SERVICES[0])
    }

    /// A name that no Service has now, if there is one.
    fn former_service(&mut self) -> Key {
        let mut free = SERVICES.to_vec();
        free.retain(|service| !self.plan().services.contains(service));
        self.random.choice(free).unwrap_or(SERVICES[0])
    }

    fn add_service(&mut self) -> Key {
        let service = self.former_service();
        self.plan().services.push(service);
        service
    }

    fn remove(&mut self, service: Key) -> Key {
        self.plan().services.retain(|other| *other != service);
        service
    }

    fn plan(&mut self) -> &mut Plan {
        &mut self.plans[self.cluster]
    }

    fn chance(&mut self, percent: u8) -> bool {
        self.random.u8(..100) < percent
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.random.usize(..choices.len())]
    }

    fn seconds(&mut self, range: Range<u64>) -> Duration {
        Duration::from_secs(self.random.u64(range))
    }
}
