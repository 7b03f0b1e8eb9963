//! The cluster's ID. It starts as the UID of the Service `default/kubernetes`, and a record on the
//! controller's Lease makes it outlast that Service.
//!
//! The record names the UID of its own Lease. A Lease that is restored into another cluster gets a
//! new UID, so the record counts for nothing there.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::store::Store;
use crate::election::LEASES;
use crate::{Error, Flags, Kube, Locked, Patch, Result, Service, excerpt};

/// The API server makes this Service with the cluster, and every controller's role may read it.
const SERVICE: &str = "default/kubernetes";
/// The Lease's annotation. Clusters hold it, so its form never changes.
const RECORD: &str = "ccm.k8s.rs/cluster";
/// Once the Service's UID is no longer the ID, this annotation of the Service names the Lease.
/// Tenants may be able to edit the Service, so it never holds the ID itself.
const LEASE_NAME: &str = "ccm.k8s.rs/cluster-id-lease";
const OTHER_ID: &str = "OtherClusterID";
/// No role allows a watch of the Lease, so the leader reads it this often.
const PERIOD: Duration = Duration::from_secs(10);

#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
struct Record {
    id: String,
    lease_uid: String,
    /// The UID of the Service that `annotations` were last seen on.
    service_uid: String,
    annotations: BTreeMap<String, String>,
}

impl Record {
    fn on(lease: &Value) -> Result<Option<Self>> {
        let meta = &lease["metadata"];
        let Some(text) = meta["annotations"][RECORD].as_str() else { return Ok(None) };
        let record: Self = serde_json::from_str(text).map_err(|cause| {
            Error::invalid(format!("the annotation {RECORD} of Lease {}: {cause}", meta["name"]))
                .remedy(format_args!(
                    "mend it or, to take the UID of {SERVICE} as the ID, remove it"
                ))
        })?;
        Ok(Some(record).filter(|it| meta["uid"] == *it.lease_uid))
    }

    /// Takes in the Service's annotations. A Service that was made again has removed none of them.
    fn follow(&mut self, service: &Service) {
        if service.metadata.uid == self.service_uid {
            self.annotations.clear();
        }
        let ours = service.metadata.annotations.iter().filter(|it| it.0.starts_with("ccm.k8s.rs/"));
        self.annotations.extend(ours.map(|(key, value)| (key.to_string(), value.to_string())));
    }
}

pub(crate) struct Identity {
    kube: Kube,
    services: Store<Service>,
    namespace: String,
    name: String,
    /// Once it is known, its ID never changes.
    record: Mutex<Option<Record>>,
    /// Whether this process leads. It is locked while the Lease is read and written.
    is_leader: tokio::sync::Mutex<bool>,
}

impl Identity {
    pub fn new(kube: &Kube, services: &Store<Service>, flags: &Flags) -> Self {
        Self {
            kube: kube.clone(),
            services: services.clone(),
            namespace: flags.text("leader-elect-resource-namespace").to_owned(),
            name: flags.text("leader-elect-resource-name").to_owned(),
            record: Mutex::default(),
            is_leader: tokio::sync::Mutex::default(),
        }
    }

    /// Gives the ID, where there is no cluster to read it from.
    pub fn assume(&self, id: String) {
        *self.record.locked() = Some(Record { id, ..Record::default() });
    }

    pub fn id(&self) -> Result<String> {
        let id = self.record.locked().as_ref().map(|it| it.id.clone());
        id.ok_or_else(|| Error::transient("the cluster's ID has not been read yet"))
    }

    pub async fn read(&self) -> Result<String> {
        self.services.synced().await?;
        if let Ok(id) = self.id() {
            return Ok(id);
        }
        let is_leader = self.is_leader.lock().await;
        let result = if self.id().is_ok() { Ok(()) } else { self.refresh(*is_leader).await };
        self.id().or_else(|unread| result.and(Err(unread)))
    }

    pub fn annotation(&self, key: &str) -> Option<String> {
        let mut record = self.record.locked().clone().unwrap_or_default();
        self.services.get(SERVICE).inspect(|service| record.follow(service));
        record.annotations.remove(key)
    }

    /// The leader's task: it keeps the record on the Lease. It returns only if the Lease turns out
    /// to record another ID, which takes a restart.
    pub async fn keep(&self) -> Error {
        *self.is_leader.lock().await = true;
        // A process that watches no Services marks nothing, and may lack the right to list them.
        self.services.changes_once_started().recv().await;
        let mut reported = None;
        loop {
            let is_leader = self.is_leader.lock().await;
            let failure = self.refresh(*is_leader).await.err();
            drop(is_leader);
            match &failure {
                Some(error) if error.has_reason(OTHER_ID) => return error.clone(),
                Some(error) if failure != reported => tracing::warn!("{error}"),
                _ => {}
            }
            reported = failure;
            tokio::time::sleep(PERIOD).await;
        }
    }

    async fn refresh(&self, is_leader: bool) -> Result<()> {
        let (lease, known) = (self.lease(&self.name).await, self.record.locked().clone());
        let mut record = match known.clone() {
            Some(record) => record,
            None => self.find(&lease).await.map_err(|it| it.context("reading the cluster's ID"))?,
        };
        let (mut annotated, mut written) = (Ok(()), Ok(()));
        if is_leader {
            annotated = self.annotate(&mut record, lease.is_ok()).await;
            written = self.write(lease, &mut record).await;
        }
        // Nothing is marked with an ID before it is recorded, unless it never can be.
        let is_final = |it: &Error| matches!(it.status(), Some(400 | 403 | 404 | 422));
        if known.is_some() || written.as_ref().err().is_none_or(is_final) {
            *self.record.locked() = Some(record);
        }
        written.and(annotated).map_err(|error| {
            error.context(format_args!("recording the cluster's ID, so that it outlasts {SERVICE}"))
        })
    }

    /// Null if there is no such Lease.
    async fn lease(&self, name: &str) -> Result<Value> {
        Ok(self.kube.get(&LEASES.path(&self.namespace, name)).await?.unwrap_or_default())
    }

    async fn find(&self, lease: &Result<Value>) -> Result<Record> {
        let mut record = match lease {
            Ok(lease) => Record::on(lease)?,
            // Whether this role could ever have recorded another ID shows on the Service.
            Err(error) if error.is_forbidden() => None,
            Err(error) => return Err(error.clone()),
        };
        if let Some(name) = self.annotation(LEASE_NAME).filter(|_| record.is_none()) {
            let lease = self.lease(&name).await.map_err(|error| {
                let (namespace, name) = (&self.namespace, excerpt(&name));
                error.context(format_args!(
                    "Service {SERVICE} says that Lease {namespace}/{name} has it"
                ))
            })?;
            record = Record::on(&lease)?;
        }
        let first = || {
            Some(Record {
                id: self.services.get(SERVICE)?.metadata.uid.clone(),
                ..Record::default()
            })
        };
        record.or_else(first).ok_or_else(|| {
            Error::transient(format!("Service {SERVICE} is missing"))
                .remedy("check the API server, which makes it")
        })
    }

    /// Gives a Service that was made again our annotations, and the name of the Lease.
    async fn annotate(&self, record: &mut Record, has_lease: bool) -> Result<()> {
        let Some(service) = self.services.get(SERVICE) else { return Ok(()) };
        record.follow(&service);
        if has_lease && service.metadata.uid != record.id {
            record.annotations.entry(LEASE_NAME.to_owned()).or_insert_with(|| self.name.clone());
        }
        if record.annotations.keys().any(|key| service.metadata.annotation(key).is_none()) {
            let patch = json!({"metadata": {"annotations": record.annotations}});
            self.services.patch_status(&service, Patch::Merge(patch)).await?;
        }
        record.service_uid.clone_from(&service.metadata.uid);
        Ok(())
    }

    /// The Lease's spec stays as it is, so an election is not disturbed, and none is needed.
    async fn write(&self, lease: Result<Value>, record: &mut Record) -> Result<()> {
        let mut lease = lease?;
        if let Some(other) = Record::on(&lease).ok().flatten().filter(|it| it.id != record.id) {
            let problem = format!("the Lease has the ID {}, not {}", excerpt(&other.id), record.id);
            return Err(Error::conflict(problem).with_reason(OTHER_ID));
        }
        if lease.is_null() {
            let empty = json!({"metadata": {"name": self.name}, "spec": {}});
            lease = self.kube.create(&LEASES.path(&self.namespace, ""), &empty).await?;
        }
        let uid = lease["metadata"]["uid"].as_str();
        record.lease_uid = uid.ok_or_else(|| Error::transient("the Lease has no UID"))?.to_owned();
        let (text, annotations) =
            (json!(record).to_string(), &mut lease["metadata"]["annotations"]);
        if annotations[RECORD] != text {
            let mut all = annotations.as_object().cloned().unwrap_or_default();
            all.insert(RECORD.to_owned(), text.into());
            *annotations = all.into();
            self.kube.replace::<Value>(&LEASES.path(&self.namespace, &self.name), &lease).await?;
        }
        Ok(())
    }
}
