//! The controllers' processes, which are restarted whenever they end, as a kubelet would.

use std::fmt;
use std::path::Path;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use bytes::Bytes;
use ccm_core::testing::{Exit, Host, Process};
use futures::FutureExt;
use http_body_util::Full;
use sandbox::{Access, lock};
use tokio::time::Instant;
use tower::ServiceExt;

use super::World;
use crate::oracle::Kind;
use crate::script::{CLUSTERS, Feature};
use crate::trace::Topic;

/// A folder on the simulated machines.
const FILES: &str = "/simulated/ccm";
const RESTART_DELAY: Duration = Duration::from_secs(2);
const PANICKED: u8 = 101;

tokio::task_local! {
    /// Whose request is on its way to a server.
    pub static SENDER: Sender;
}

#[derive(Clone)]
pub struct Sender {
    pub cluster: usize,
    /// `None` for a command.
    pub replica: Option<usize>,
    process: Weak<Mutex<Option<Process>>>,
}

impl Sender {
    pub fn command(cluster: usize) -> Self {
        Self { cluster, replica: None, process: Weak::new() }
    }

    pub fn freeze(&self) {
        self.process.upgrade().inspect(|slot| lock(slot).iter().for_each(Process::freeze));
    }
}

impl fmt::Display for Sender {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.replica {
            Some(replica) => write!(f, "{}/{replica}", CLUSTERS[self.cluster]),
            None => write!(f, "{}/command", CLUSTERS[self.cluster]),
        }
    }
}

#[derive(Default)]
pub struct Replica {
    process: Arc<Mutex<Option<Process>>>,
    host: Option<Host>,
    /// When to start it, if it is down. The default is at once.
    down_until: Option<Instant>,
    /// How many seconds its clock is ahead.
    pub skew: i16,
    pub has_other_credentials: bool,
}

impl Replica {
    pub fn signal(&self, signal: fn(&Process)) {
        lock(&self.process).iter().for_each(signal);
    }

    pub fn kill(&mut self, down: Option<Duration>) {
        lock(&self.process).take();
        self.down_until = Some(Instant::now() + down.unwrap_or(RESTART_DELAY));
    }

    fn access(&self) -> Access {
        if self.has_other_credentials { Access::OtherScope } else { Access::Valid }
    }
}

impl World<'_> {
    /// When the replica that was killed last comes back, or came back.
    pub(super) fn restarted_at(&self) -> Option<Instant> {
        self.clusters.iter().flat_map(|it| &it.replicas).filter_map(|it| it.down_until).max()
    }

    /// Starts each replica that is down and due.
    pub(super) fn start_replicas(&mut self) {
        for cluster in 0..self.clusters.len() {
            for index in 0..self.clusters[cluster].replicas.len() {
                let replica = &self.clusters[cluster].replicas[index];
                let is_due = replica.down_until.is_none_or(|at| at <= Instant::now());
                if is_due && lock(&replica.process).is_none() {
                    let process = Arc::downgrade(&replica.process);
                    let sender = Sender { cluster, replica: Some(index), process };
                    self.trace.note(Topic::Change, format!("{sender} starts"));
                    let flags = self.controller_flags();
                    let (host, process) =
                        self.start(sender, replica.access(), replica.skew, &flags);
                    *lock(&replica.process) = Some(process);
                    self.clusters[cluster].replicas[index].host = Some(host);
                }
            }
        }
    }

    /// Notices the processes that have ended, and restarts the replicas among them.
    pub(super) fn supervise(&mut self) {
        let mut exits = Vec::new();
        for (cluster, name) in self.clusters.iter_mut().zip(CLUSTERS) {
            for (index, replica) in cluster.replicas.iter_mut().enumerate() {
                let ended = lock(&replica.process).take_if(|process| process.is_finished());
                if let Some(exit) = ended.and_then(FutureExt::now_or_never) {
                    exits.push((format!("{name}/{index}"), exit));
                    replica.kill(None);
                }
            }
        }
        let ended = self.commands.extract_if(.., |command| command.is_finished());
        exits.extend(ended.filter_map(|it| Some(("a command".to_owned(), it.now_or_never()?))));
        exits.iter().for_each(|(who, exit)| self.saw_exit(who, exit));
        self.start_replicas();
    }

    pub(super) fn saw_exit(&mut self, who: &str, Exit { code, stdout, error }: &Exit) {
        let what = format!("{who} ends with code {code} {}", error.as_deref().unwrap_or_default());
        self.oracle.violations.extend((*code == PANICKED).then(|| Kind::Panic.because(&what)));
        self.trace.note(Topic::Change, what.trim_end().to_owned());
        self.trace.note(Topic::Log, stdout.clone());
    }

    /// Every period is production's, except that no drift check hides a change that was dropped.
    fn controller_flags(&self) -> Vec<String> {
        let drift_check = (!self.setup.has(Feature::Drift)).then_some("--drift-check-period=0");
        let election = format!("--leader-elect={}", self.setup.elects_leader);
        drift_check.map(str::to_owned).into_iter().chain([election]).collect()
    }

    /// Runs the provider's program on a new machine. `words` may begin with a command.
    pub(super) fn start(
        &self,
        sender: Sender,
        access: Access,
        skew: i16,
        words: &[String],
    ) -> (Host, Process) {
        let (cluster, launch) = (sender.cluster, self.cloud.launch(Path::new(FILES), access));
        let (network, trace, name) = (self.network.clone(), self.trace.clone(), sender.to_string());
        let network = tower::service_fn(move |request: http::Request<Full<Bytes>>| {
            SENDER.scope(sender.clone(), network.clone().oneshot(request))
        });
        let offset = Duration::from_secs(skew.unsigned_abs().into());
        let now = if skew < 0 { sandbox::now() - offset } else { sandbox::now() + offset };
        let host = Host::new(network, now).with_stderr(move |line| {
            let is_warning = line.starts_with("WARN") || line.starts_with("ERROR");
            trace.note(
                if is_warning { Topic::Warning } else { Topic::Log },
                format!("{name}: {line}"),
            );
        });
        let host =
            launch.env.into_iter().fold(host, |host, (key, value)| host.with_env(key, value));
        write_files(&host, launch.files);
        host.write_file(format!("{FILES}/kubeconfig"), &self.clusters[cluster].kubeconfig);

        let mut shared = vec![format!("--kubeconfig={FILES}/kubeconfig")];
        if !self.setup.uses_defaults {
            shared.push(format!("--drain-cordoned-nodes={}", self.setup.drains));
            shared.push(format!("--follow-endpoints={}", self.setup.follows));
        }
        // A command comes first, and of a repeated flag the last counts.
        let (command, flags): (Vec<_>, Vec<_>) =
            words.iter().cloned().partition(|it| !it.starts_with('-'));
        let arguments = command.into_iter().chain(launch.args).chain(shared).chain(flags);
        let process = host.start(self.setup.provider.app(), arguments);
        (host, process)
    }

    /// Gives every replica the cloud's present files, as when the mounted Secret changes.
    pub(super) fn publish_files(&self) {
        for replica in self.clusters.iter().flat_map(|cluster| &cluster.replicas) {
            if let Some(host) = &replica.host {
                write_files(host, self.cloud.launch(Path::new(FILES), replica.access()).files);
            }
        }
    }
}

fn write_files(host: &Host, files: Vec<(String, String)>) {
    files.into_iter().for_each(|(name, text)| host.write_file(format!("{FILES}/{name}"), text));
}
