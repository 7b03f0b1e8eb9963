//! Sees every request of every controller: traces it, reports it, and picks its fault.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use sandbox::{Call, Effect, Fault, Traffic, lock};
use serde_json::Value;
use tokio::sync::mpsc::UnboundedSender;
use tokio::time::Instant;

use super::replicas::{SENDER, Sender};
use super::watch::Report;
use crate::script::Side;
use crate::trace::{Topic, Trace};

/// Two listings that the controller compares are no further apart than this.
const SECOND_LOOK: Duration = Duration::from_secs(40);

/// A fault that calls can meet until its time is over.
pub enum Rule {
    /// Spares the Lease, since a controller that keeps losing it does no work that could go wrong.
    Flaky {
        side: Side,
        percent: u8,
        random: fastrand::Rng,
    },
    Outage(Fault),
    /// `is_long` if the lag is more than the controller assumes.
    Lag {
        is_long: bool,
    },
    Partition {
        cluster: usize,
        replica: usize,
    },
    /// Freezes the replica that sends a write, and reports that. It strikes once.
    AtWrite {
        side: Side,
        skip: u8,
        arrives: bool,
        then: Fate,
    },
}

/// What becomes of a replica that was frozen at a write.
#[derive(Clone, Copy)]
pub enum Fate {
    Killed,
    ThawedAfter(Duration),
}

/// Clones share everything.
#[derive(Clone)]
pub struct Injector(Arc<Mutex<State>>);

struct State {
    trace: Trace,
    reporter: UnboundedSender<Report>,
    /// Each with its end.
    rules: Vec<(Instant, Rule)>,
    counts: BTreeMap<String, usize>,
    /// When each operation last gave a wrong listing, and whether all others did so too.
    lies: BTreeMap<String, (Instant, bool)>,
}

impl Injector {
    pub fn new(trace: Trace, reporter: UnboundedSender<Report>) -> Self {
        let (counts, lies) = Default::default();
        Self(Arc::new(Mutex::new(State { trace, reporter, rules: Vec::new(), counts, lies })))
    }

    pub fn guard(&self, traffic: &Traffic, side: Side) {
        let state = self.0.clone();
        traffic
            .inject(move |call| SENDER.try_with(|it| lock(&state).admit(side, it, call)).ok()?);
    }

    pub fn add(&self, rule: Rule, length: Duration) {
        lock(&self.0).rules.push((Instant::now() + length, rule));
    }

    pub fn heal(&self) {
        lock(&self.0).rules.clear();
    }

    /// Counts a fault that is no single call's.
    pub fn count(&self, kind: &str) {
        *lock(&self.0).counts.entry(kind.to_owned()).or_default() += 1;
    }

    pub fn counts(&self) -> BTreeMap<String, usize> {
        lock(&self.0).counts.clone()
    }
}

/// What a request is to the oracle.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Purpose {
    Lease,
    /// A write that changes the cloud, a Node or a Service.
    Change,
    Other,
}

impl State {
    fn admit(&mut self, side: Side, sender: &Sender, call: &Call) -> Option<Fault> {
        let is_about = |suffix| side == Side::ApiServer && call.operation.ends_with(suffix);
        let purpose = match call.is_write() {
            _ if is_about("leases") => Purpose::Lease,
            true if !is_about("events") && !is_about("reviews") => Purpose::Change,
            _ => Purpose::Other,
        };
        let fault = self.choose(side, sender, call, purpose);
        let place = if side == Side::Cloud { "cloud" } else { "API server" };
        let mut text = format!("{sender} to the {place}: {}", call.operation);
        if let Some(fault) = fault {
            *self.counts.entry(format!("{place}: {}", fault.kind())).or_default() += 1;
            text += &format!(" meets {fault:?}");
        }
        let is_news = fault.is_some() || (purpose == Purpose::Change && side == Side::Cloud);
        let topic = if is_news { Topic::Change } else { Topic::Routine };
        self.trace.note_request(topic, text, call.uri.clone(), call.body.clone());

        if purpose == Purpose::Change && fault == Some(Fault::Hang) {
            self.report(Report::HungWrite);
        }
        let (cluster, at) = (sender.cluster, call.at);
        match (purpose, sender.replica) {
            (Purpose::Change, replica) => self.report(Report::Write { side, cluster, replica, at }),
            (Purpose::Lease, Some(replica)) if call.is_write() => {
                let lease: Value = serde_json::from_slice(&call.body).unwrap_or_default();
                if let Some(name) =
                    lease["spec"]["holderIdentity"].as_str().filter(|it| !it.is_empty())
                {
                    self.report(Report::Candidate { cluster, replica, identity: name.to_owned() });
                }
            }
            _ => {}
        }
        fault
    }

    fn choose(
        &mut self,
        side: Side,
        sender: &Sender,
        call: &Call,
        purpose: Purpose,
    ) -> Option<Fault> {
        self.rules.retain(|(end, _)| call.at < *end);
        for index in 0..self.rules.len() {
            let (fault, is_everywhere) = match &mut self.rules[index].1 {
                Rule::Flaky { side: own, percent, random }
                    if *own == side && purpose != Purpose::Lease =>
                {
                    // An API server that lies about its objects cannot be survived.
                    let is_true = side == Side::ApiServer && call.effect == Effect::List;
                    let effect = if is_true { Effect::Read } else { call.effect };
                    ((random.u8(..100) < *percent).then(|| Fault::random(random, effect)), false)
                }
                Rule::Outage(fault) if side == Side::Cloud => (Some(*fault), true),
                Rule::Lag { is_long }
                    if side == Side::Cloud && Fault::Stale.applies_to(call.effect) =>
                {
                    let is_deceptive = *is_long;
                    self.report(Report::WrongRead { is_deceptive });
                    return Some(Fault::Stale);
                }
                Rule::Partition { cluster, replica } if side == Side::ApiServer => {
                    let is_cut_off = (sender.cluster, sender.replica) == (*cluster, Some(*replica));
                    (is_cut_off.then_some(Fault::Hang), false)
                }
                Rule::AtWrite { side: own, skip, arrives, then } if *own == side => {
                    let Some(replica) = sender.replica.filter(|_| purpose == Purpose::Change)
                    else {
                        continue;
                    };
                    if *skip > 0 {
                        *skip -= 1;
                        continue;
                    }
                    let (arrives, then) = (*arrives, *then);
                    self.rules.remove(index);
                    sender.freeze();
                    self.report(Report::Frozen { cluster: sender.cluster, replica, then });
                    return (!arrives).then_some(Fault::Disconnect);
                }
                _ => continue,
            };
            if let Some(fault) = fault.filter(|fault| fault.applies_to(call.effect)) {
                self.note_lie(fault, call, is_everywhere);
                return Some(fault);
            }
        }
        None
    }

    /// One empty listing must do no harm, and neither must a time in which all are empty, since
    /// that hides our machines too. Two that omit something and show the machines are believed.
    fn note_lie(&mut self, fault: Fault, call: &Call, is_everywhere: bool) {
        if matches!(fault, Fault::EmptyListing | Fault::PartialListing) {
            let hides_machines = fault == Fault::EmptyListing && is_everywhere;
            let before = self.lies.insert(call.operation.clone(), (call.at, hides_machines));
            let is_deceptive = before
                .is_some_and(|(at, hid)| call.at < at + SECOND_LOOK && !(hid && hides_machines));
            self.report(Report::WrongRead { is_deceptive });
        }
    }

    fn report(&self, report: Report) {
        // Nobody listens once the run has ended.
        self.reporter.send(report).ok();
    }
}
