//! Leader election by client-go's rules, so that a Go replica and ours can share one Lease.
//!
//! Expiry is timed on the local clock from when the record was last seen to change, so clock skew
//! cannot take a live Lease. Every write is a PUT that carries the resource version that was read.

use std::time::Duration;

use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, sleep_until, timeout_at};

use crate::client::Fence;
use crate::config::file::read_text;
use crate::{Error, ErrorKind, Flags, Kube, Meta, Problems, Resource, Result};

pub(crate) const LEASES: Resource = Resource::new("coordination.k8s.io", "v1", "Lease", "leases");

#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub namespace: String,
    pub name: String,
    lease_duration: Duration,
    renew_deadline: Duration,
    retry_period: Duration,
}

impl Settings {
    /// `None` under `--leader-elect=false`.
    pub fn from_flags(flags: &Flags) -> Result<Option<Self>> {
        if !flags.boolean("leader-elect") {
            return Ok(None);
        }
        let settings = Self {
            namespace: flags.text("leader-elect-resource-namespace").to_owned(),
            name: flags.text("leader-elect-resource-name").to_owned(),
            lease_duration: flags.duration("leader-elect-lease-duration"),
            renew_deadline: flags.duration("leader-elect-renew-deadline"),
            retry_period: flags.duration("leader-elect-retry-period"),
        };
        let mut problems = Problems::default();
        if flags.text("leader-elect-resource-lock") != "leases" {
            problems.add("--leader-elect-resource-lock must be leases");
        }
        if settings.namespace.is_empty() || settings.name.is_empty() {
            problems.add("--leader-elect-resource-name and --leader-elect-resource-namespace must not be empty");
        }
        if settings.lease_duration <= settings.renew_deadline {
            problems.add(
                "--leader-elect-lease-duration must be longer than --leader-elect-renew-deadline",
            );
        }
        if settings.retry_period.is_zero()
            || settings.renew_deadline <= settings.retry_period.mul_f64(1.2)
        {
            problems.add("--leader-elect-renew-deadline must be over 1.2 times --leader-elect-retry-period, which must not be 0");
        }
        problems.finish().map(|()| Some(settings))
    }
}

/// The Lease as last observed. It is kept whole, since a PUT erases whatever it leaves out.
struct ObservedRecord {
    lease: Value,
    changed_at: Instant,
}

impl ObservedRecord {
    fn holder(&self) -> &str {
        self.lease["spec"]["holderIdentity"].as_str().unwrap_or_default()
    }

    fn has_expired(&self) -> bool {
        let seconds = self.lease["spec"]["leaseDurationSeconds"].as_u64().unwrap_or(0);
        self.holder().is_empty() || self.changed_at.elapsed() >= Duration::from_secs(seconds)
    }
}

pub(crate) struct Elector {
    kube: Kube,
    settings: Settings,
    identity: String,
    fence: Fence,
    observed: Option<ObservedRecord>,
    /// When the last successful attempt began, which is before any rival can have seen its write.
    renewed_at: Instant,
}

impl Elector {
    pub fn new(kube: &Kube, settings: Settings, fence: &Fence) -> Self {
        let host = read_text("/proc/sys/kernel/hostname".as_ref()).unwrap_or_default();
        Self {
            kube: kube.unrestricted((settings.renew_deadline / 2).max(Duration::from_secs(1))),
            identity: format!("{}_{}", host.trim(), crate::random_uuid()),
            fence: fence.clone(),
            observed: None,
            renewed_at: Instant::now(),
            settings,
        }
    }

    pub fn identity(&self) -> &str {
        &self.identity
    }

    /// The Lease's metadata, for events about it.
    pub fn lease(&self) -> Meta {
        self.observed
            .as_ref()
            .and_then(|observed| Meta::deserialize(&observed.lease["metadata"]).ok())
            .unwrap_or_default()
    }

    /// Waits until the Lease is ours, and opens the fence.
    pub async fn acquire(&mut self) {
        let mut reported = String::new();
        loop {
            let news = match self.attempt().await {
                Ok(true) => return,
                Ok(false) => format!(
                    "standing by, since {} leads",
                    self.observed.as_ref().map_or("another", ObservedRecord::holder)
                ),
                Err(error) => format!("standing by, since the Lease cannot be taken: {error}"),
            };
            if news != reported {
                tracing::info!("{news}");
                reported = news;
            }
            // client-go waits 1 to 2.2 periods. Less keeps a handover within 3 s at the default.
            sleep(self.settings.retry_period.mul_f64(0.5 + fastrand::f64() / 2.0)).await;
        }
    }

    /// Renews the Lease for as long as that works, then closes the fence and says why it stopped.
    pub async fn hold(&mut self) -> Error {
        let mut last_failure = Error::transient("the process was paused");
        let mut next_attempt = self.renewed_at + self.settings.retry_period;
        let cause = loop {
            let deadline = self.renewed_at + self.settings.renew_deadline;
            sleep_until(next_attempt.min(deadline)).await;
            if Instant::now() >= deadline {
                break last_failure;
            }
            next_attempt = Instant::now() + self.settings.retry_period;
            match timeout_at(deadline, self.attempt()).await {
                Ok(Ok(true)) => {}
                Ok(Ok(false)) => break Error::conflict("another replica holds it"),
                Ok(Err(error)) => last_failure = error,
                Err(_) => break Error::transient("the API server gave no response in time"),
            }
        };
        self.fence.close();
        cause.context(format!("lost the Lease {}/{}", self.settings.namespace, self.settings.name))
    }

    /// Hands the Lease back, so that a standby need not wait for it to expire.
    pub async fn release(&mut self) -> Result<()> {
        self.fence.close();
        // A renewal that was cut short may have gone through, so our copy can be stale.
        self.read().await?;
        let Some(observed) =
            self.observed.as_ref().filter(|observed| observed.holder() == self.identity)
        else {
            return Ok(());
        };
        let (mut lease, now) = (observed.lease.clone(), micro_time());
        let released = json!({"holderIdentity": "", "leaseDurationSeconds": 1, "acquireTime": now, "renewTime": now});
        overlay(&mut lease, released);
        self.kube.replace::<Value>(&self.path(), &lease).await.map(drop)
    }

    async fn attempt(&mut self) -> Result<bool> {
        let start = Instant::now();
        // The holder knows the current version, so a renewal is usually one request.
        let is_held =
            self.observed.as_ref().is_some_and(|observed| observed.holder() == self.identity);
        if !is_held || self.write().await.is_err() {
            self.read().await?;
            if self.observed.as_ref().is_some_and(|observed| {
                observed.holder() != self.identity && !observed.has_expired()
            }) {
                return Ok(false);
            }
            match self.write().await {
                Err(error) if error.kind() == ErrorKind::Conflict && !is_held => return Ok(false),
                result => result?,
            }
        }
        self.renewed_at = start;
        self.fence.open_until(start + self.settings.renew_deadline);
        Ok(true)
    }

    async fn read(&mut self) -> Result<()> {
        let lease: Option<Value> = self.kube.get(&self.path()).await?;
        let earlier = self.observed.take();
        self.observed = lease.map(|lease| {
            let unchanged = earlier.filter(|earlier| earlier.lease["spec"] == lease["spec"]);
            ObservedRecord {
                changed_at: unchanged.map_or_else(Instant::now, |earlier| earlier.changed_at),
                lease,
            }
        });
        Ok(())
    }

    async fn write(&mut self) -> Result<()> {
        let Settings { namespace, name, lease_duration, .. } = &self.settings;
        // Rounded up, so that the Lease never looks shorter to a rival than our renew deadline.
        let seconds = lease_duration.as_secs() + u64::from(lease_duration.subsec_nanos() > 0);
        let now = micro_time();
        let mut spec = json!({"holderIdentity": self.identity, "leaseDurationSeconds": seconds, "renewTime": now});
        let written = match &self.observed {
            None => {
                (spec["acquireTime"], spec["leaseTransitions"]) = (json!(now), json!(0));
                self.kube
                    .create(
                        &LEASES.path(namespace, ""),
                        &json!({"metadata": {"name": name}, "spec": spec}),
                    )
                    .await
            }
            Some(observed) => {
                if observed.holder() != self.identity {
                    let transitions =
                        observed.lease["spec"]["leaseTransitions"].as_i64().unwrap_or(0);
                    (spec["acquireTime"], spec["leaseTransitions"]) =
                        (json!(now), json!(transitions.saturating_add(1)));
                }
                let mut lease = observed.lease.clone();
                overlay(&mut lease, spec);
                self.kube.replace(&self.path(), &lease).await
            }
        };
        self.observed = Some(ObservedRecord { lease: written?, changed_at: Instant::now() });
        Ok(())
    }

    fn path(&self) -> String {
        LEASES.path(&self.settings.namespace, &self.settings.name)
    }
}

fn overlay(lease: &mut Value, fields: Value) {
    if let (Some(spec), Value::Object(fields)) =
        (lease.get_mut("spec").and_then(Value::as_object_mut), fields)
    {
        spec.extend(fields);
    }
}

fn micro_time() -> String {
    format!("{:.6}", crate::now())
}
