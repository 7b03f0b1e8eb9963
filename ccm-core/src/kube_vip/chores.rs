//! What kube-vip needs of us, whatever becomes of a Service's plan.
//!
//! It follows from the Services alone, so it goes on while a Service is refused or paused, and while
//! the cloud cannot be reached.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use super::draining::Drains;
use super::handover::{HANDOVERS, Handover, Known};
use super::lease::Lease;
use super::leases::{self, PREFIX, lease_of};
use super::service::{Edit, addresses_of, birth, told};
use super::state::{ANY, KubeVip};
use super::waiting;
use crate::cluster::endpoints::moved_services;
use crate::config::Annotation;
use crate::controllers::service::status;
use crate::{ErrorKind, Locked, Object, Patch, Result, Service, Store};

/// A pass reads only the caches, unless there is something to write.
const PERIOD: Duration = Duration::from_secs(1);
const RETRY: Duration = Duration::from_secs(10);

/// v1.2.3 stops announcing a Service when any one of its EndpointSlices is deleted, until the
/// Service's next event.
pub(super) const DELETED_SLICE: Annotation = Annotation::new(
    "ccm.k8s.rs/deleted-endpoint-slice",
    "written by the controller",
    "none",
    "The UID of the Service's last EndpointSlice to be deleted. Writing it makes kube-vip look at the Service again",
);

/// By Service: the holder of its Lease, how often that has changed hands, and whether it is Ready.
type Standings = BTreeMap<String, (Option<String>, Option<i64>, bool)>;

enum Chore<'a> {
    Annotate(Arc<Service>, Vec<Edit>),
    CreateLease(&'a Store<Lease>, String),
    DeleteLease(&'a Store<Lease>, Arc<Lease>),
    /// Names this Node as the holder. Its kube-vip then announces, and the old holder's lets go.
    MoveLease(&'a Store<Lease>, Arc<Lease>, String),
    /// Deletes the Lease, and then annotates the Services.
    Restart(&'a Store<Lease>, Arc<Lease>, Vec<Arc<Service>>, Edit),
}

impl KubeVip {
    /// The work that goes on beside the service controller. It never returns.
    pub async fn run(self) {
        let (services, classes, is_given) =
            (self.cluster.services(), self.cluster.classes.clone(), self.is_given);
        let edits = move |it: &Service| waiting::edits(it, classes.covers(it), is_given(it));
        let is_due = edits.clone();
        let due = services.index(move |it| Vec::from_iter(is_due(it).first().map(|_| ANY.into())));
        let mut slices = self.cluster.endpoints.slices.changes_once_started();
        let mut edited = services.changes();
        let (mut times, mut holders) = (BTreeMap::new(), BTreeMap::new());
        // The UID of each deleted EndpointSlice, by the key of its Service.
        let mut deleted = BTreeMap::new();
        // Only an election for each Service needs this, and only there is a deleted Service forgotten.
        let mut known = Known::default();
        let mut drains = Drains::default();
        let is_ours = |it: &&Arc<_>| self.elects() && self.cluster.classes.covers(it);
        services.ready().await;
        services.all().iter().filter(is_ours).for_each(|it| known.note(it));
        loop {
            while let Ok(change) = slices.try_recv() {
                let is_told =
                    |key: &String| services.get(key).is_some_and(|it| told(&it).is_some());
                moved_services(&change)
                    .filter(is_told)
                    .for_each(|it| self.cluster.wake_service(&it));
                let gone = change.old.filter(|_| change.new.is_none());
                deleted.extend(gone.and_then(|it| Some((it.service()?, it.meta().uid.clone()))));
            }
            while let Ok(change) = edited.try_recv() {
                change.new.iter().filter(is_ours).for_each(|it| known.note(it));
                change.old.zip(change.new).inspect(|(old, new)| self.elect_again(old, new));
            }
            let mut chores = self.lease_chores(&known).await;
            if let Some(store) = &self.leases {
                let moves = drains.moves(&self).into_iter();
                chores.extend(moves.map(|(lease, node)| Chore::MoveLease(store, lease, node)));
            }
            let due = due.find(ANY).into_iter();
            chores.extend(due.map(|it| Chore::Annotate(it.clone(), edits(&it))));
            chores.extend(self.reminders(&mut deleted));
            times = self.work_off(chores, &times).await;
            holders = self.follow_holders(&holders);
            sleep(PERIOD).await;
        }
    }

    /// Does the chores whose time has come, and returns the time of each.
    async fn work_off(
        &self,
        chores: Vec<Chore<'_>>,
        earlier: &BTreeMap<String, Instant>,
    ) -> BTreeMap<String, Instant> {
        let (mut times, start) = (BTreeMap::new(), Instant::now());
        for chore in chores {
            // A Service that is just being given its address needs none of these a moment later.
            let (name, creates) = (chore.describe(), matches!(chore, Chore::CreateLease(..)));
            let is_urgent = creates || matches!(chore, Chore::MoveLease(..));
            let first = if is_urgent { start } else { start + PERIOD };
            let mut time = earlier.get(&name).copied().unwrap_or(first);
            if time <= start {
                match self.perform(chore).await {
                    Ok(()) => continue,
                    Err(error) if error.kind() == ErrorKind::Conflict && !creates => {}
                    // The Lease is another controller's.
                    Err(error) if error.kind() == ErrorKind::Conflict => time = start + RETRY * 30,
                    Err(error) => {
                        tracing::warn!("{name}: {error}");
                        time = start + RETRY;
                    }
                }
            }
            times.insert(name, time);
        }
        times
    }

    async fn lease_chores(&self, known: &Known) -> Vec<Chore<'_>> {
        let Some(store) = &self.leases else { return Vec::new() };
        if store.synced().await.is_err() {
            return Vec::new();
        }
        let (mut chores, mut used, mut missing) = (Vec::new(), BTreeSet::new(), BTreeSet::new());
        let shared = known.shared();
        self.withheld.locked().retain(|_, until| *until > Instant::now());
        for service in self.announced.find(ANY) {
            let key = lease_of(&service);
            if self.withheld.locked().contains_key(&key) {
                continue;
            }
            let addresses = addresses_of(&service);
            if let Some(edit) = self.lease_edit(&service, &addresses) {
                chores.push(Chore::Annotate(service, vec![edit]));
            } else if let Some(lease) = store.get(&key) {
                let mut others = self.sharers(&service, &addresses);
                others.retain(|it| it.is_local() == service.is_local());
                let is_oldest = others.iter().all(|it| birth(it) > birth(&service));
                let due = Handover::due(&service, &lease, &shared, is_oldest);
                chores.extend(due.map(|due| match due {
                    Handover::Note(edit) => Chore::Annotate(service, vec![edit]),
                    Handover::Restart(edit) => {
                        Chore::Restart(store, lease, [vec![service], others].concat(), edit)
                    }
                }));
            } else {
                missing.insert(key.clone());
            }
            used.insert(key);
        }
        // A listing of Services that came back empty must not cost every address its Lease.
        if self.cluster.services().get("default/kubernetes").is_some() {
            let idle = store.all().into_iter().filter(|it| !used.contains(&it.meta().key()));
            chores.extend(idle.map(|lease| Chore::DeleteLease(store, lease)));
        }
        chores.extend(missing.into_iter().map(|key| Chore::CreateLease(store, key)));
        chores
    }

    /// Has kube-vip look again at the Services that lost an EndpointSlice, and forgets those that it has.
    fn reminders(&self, deleted: &mut BTreeMap<String, String>) -> Vec<Chore<'_>> {
        let mut chores = Vec::new();
        deleted.retain(|key, uid| {
            let service = self.cluster.services().get(key).filter(|it| {
                self.cluster.classes.covers(it)
                    && !it.metadata.is_terminating()
                    && told(it).is_some()
                    && DELETED_SLICE.get(&it.metadata) != Some(uid.as_str())
            });
            let edit = (DELETED_SLICE.name(), Some(uid.clone()));
            service.map(|it| chores.push(Chore::Annotate(it, vec![edit]))).is_some()
        });
        chores
    }

    async fn perform(&self, chore: Chore<'_>) -> Result<()> {
        match chore {
            Chore::Annotate(service, edits) => {
                // With the version, the write cannot undo an address that a plan has just written.
                let (edits, version) =
                    (Value::from_iter(edits), &service.metadata.resource_version);
                let patch = json!({"metadata": {"annotations": edits, "resourceVersion": version}});
                self.cluster.services().patch_status(&service, Patch::Merge(patch)).await.map(drop)
            }
            Chore::CreateLease(store, key) => {
                let ((namespace, name), [label, class]) =
                    (key.split_once('/').unwrap_or_default(), leases::label(&self.cluster));
                let labelled = json!({"metadata": {"name": name, "labels": {&label: class}}});
                let Err(error) = store.create(namespace, &labelled).await else { return Ok(()) };
                // A kube-vip that ran before us has created its own, which only needs our label.
                let path = Lease::RESOURCE.path(namespace, name);
                match self.cluster.kube().get::<Lease>(&path).await? {
                    Some(it) if it.meta().label(&label).is_none() && name.starts_with(PREFIX) => {
                        store.patch(&it, Patch::Merge(labelled)).await.map(drop)
                    }
                    _ => Err(error),
                }
            }
            Chore::DeleteLease(store, lease) => store.delete(&lease).await,
            Chore::MoveLease(store, lease, node) => {
                let transitions = lease.spec.lease_transitions.saturating_add(1);
                let patch = json!({
                    "metadata": {"resourceVersion": lease.metadata.resource_version},
                    "spec": {"holderIdentity": node, "leaseTransitions": transitions},
                });
                store.patch(&lease, Patch::Merge(patch)).await.map(drop)
            }
            Chore::Restart(store, lease, services, edit) => {
                store.delete(&lease).await?;
                // A Node that has just lost the Lease needs an event before it can notice a change.
                let first = (HANDOVERS.name(), Some(lease.metadata.uid.clone()));
                for service in services {
                    for edit in [first.clone(), edit.clone()] {
                        let patch = json!({"metadata": {"annotations": Value::from_iter([edit])}});
                        self.cluster.services().patch_status(&service, Patch::Merge(patch)).await?;
                    }
                }
                Ok(())
            }
        }
    }

    /// Wakes the Services whose Lease has another holder than `before`, and returns how they stand.
    fn follow_holders(&self, before: &Standings) -> Standings {
        // A holder can come and go between two passes, and leave only a Ready condition behind.
        let standing = |it: Arc<Service>| {
            let lease = self.leases.as_ref().and_then(|store| store.get(&lease_of(&it)));
            let handovers = lease.map(|lease| lease.spec.lease_transitions);
            (it.key(), (self.holder(&it).flatten(), handovers, status::is_ready(&it)))
        };
        let now = Standings::from_iter(self.announced.find(ANY).into_iter().map(standing));
        let changed = now.iter().filter(|(key, now)| before.get(*key) != Some(*now));
        changed.for_each(|(key, _)| self.cluster.wake_service(key));
        now
    }
}

impl Chore<'_> {
    fn describe(&self) -> String {
        match self {
            Self::Annotate(service, edits) => {
                let keys = crate::first_few(edits.iter().map(|(key, _)| key));
                format!("writing {keys} on Service {}", service.key())
            }
            Self::CreateLease(_, key) => format!("creating kube-vip's Lease {key}"),
            Self::DeleteLease(_, it) => format!("deleting kube-vip's Lease {}", it.meta().key()),
            Self::MoveLease(_, it, _) => format!("moving kube-vip's Lease {}", it.meta().key()),
            Self::Restart(_, it, ..) => format!("replacing kube-vip's Lease {}", it.meta().key()),
        }
    }
}
