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
/// The annotation in which the holder describes itself to the commands. Later releases read it.
pub(crate) const DESCRIPTION: &str = "ccm.k8s.rs/leader";

#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub namespace: String,
    pub name: String,
    lease_duration: Duration,
    renew_deadline: Duration,
    pub retry_period: Duration,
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

/// Our identity is client-go's, `<host>_<UUID>`, and then the program's name.
pub(crate) fn program_of(identity: &str) -> Option<&str> {
    identity.splitn(3, '_').nth(2)
}

pub(crate) struct Elector {
    kube: Kube,
    settings: Settings,
    identity: String,
    describe: Box<dyn Fn() -> String + Send + Sync>,
    fence: Fence,
    /// The Lease as last seen, or null. It is kept whole, since a PUT erases whatever it leaves out.
    lease: Value,
    changed_at: Instant,
    /// When the last successful attempt began, which is before any rival can have seen its write.
    renewed_at: Instant,
}

impl Elector {
    pub fn new(
        kube: &Kube,
        settings: Settings,
        fence: &Fence,
        program: &str,
        describe: impl Fn() -> String + Send + Sync + 'static,
    ) -> Self {
        let host = read_text("/proc/sys/kernel/hostname".as_ref()).unwrap_or_default();
        Self {
            kube: kube.unrestricted((settings.renew_deadline / 2).max(Duration::from_secs(1))),
            identity: format!("{}_{}_{program}", host.trim(), crate::random_uuid()),
            describe: Box::new(describe),
            fence: fence.clone(),
            lease: Value::Null,
            changed_at: Instant::now(),
            renewed_at: Instant::now(),
            settings,
        }
    }

    pub fn identity(&self) -> &str {
        &self.identity
    }

    /// The Lease's metadata, for events about it.
    pub fn lease(&self) -> Meta {
        Meta::deserialize(&self.lease["metadata"]).unwrap_or_default()
    }

    /// Waits until the Lease is ours, and opens the fence.
    pub async fn acquire(&mut self) {
        let mut reported = String::new();
        loop {
            let news = match self.attempt().await {
                Ok(true) => return,
                Ok(false) if self.holder().is_empty() => "standing by, since another leads".into(),
                Ok(false) => format!("standing by, since {} leads", self.holder()),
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
        if self.holder() != self.identity {
            return Ok(());
        }
        let now = micro_time();
        self.write(json!({"holderIdentity": "", "leaseDurationSeconds": 1, "acquireTime": now, "renewTime": now})).await
    }

    async fn attempt(&mut self) -> Result<bool> {
        let start = Instant::now();
        // The holder knows the current version, so a renewal is usually one request.
        let is_held = self.holder() == self.identity;
        if !is_held || self.write(self.claim()).await.is_err() {
            self.read().await?;
            if self.holder() != self.identity && !self.has_expired() {
                return Ok(false);
            }
            match self.write(self.claim()).await {
                Err(error) if error.kind() == ErrorKind::Conflict && !is_held => return Ok(false),
                result => result?,
            }
        }
        self.renewed_at = start;
        self.fence.open_until(start + self.settings.renew_deadline);
        Ok(true)
    }

    fn holder(&self) -> &str {
        self.lease["spec"]["holderIdentity"].as_str().unwrap_or_default()
    }

    fn has_expired(&self) -> bool {
        let seconds = self.lease["spec"]["leaseDurationSeconds"].as_u64().unwrap_or(0);
        self.holder().is_empty() || self.changed_at.elapsed() >= Duration::from_secs(seconds)
    }

    /// The fields of the spec that take or renew the Lease.
    fn claim(&self) -> Value {
        let (duration, now) = (self.settings.lease_duration, micro_time());
        // Rounded up, so that the Lease never looks shorter to a rival than our renew deadline.
        let seconds = duration.as_secs() + u64::from(duration.subsec_nanos() > 0);
        let mut spec = json!({"holderIdentity": self.identity, "leaseDurationSeconds": seconds, "renewTime": now});
        if self.holder() != self.identity {
            let before = self.lease["spec"]["leaseTransitions"].as_i64().unwrap_or(0);
            spec["leaseTransitions"] = before.saturating_add((!self.lease.is_null()).into()).into();
            spec["acquireTime"] = now.into();
        }
        spec
    }

    async fn read(&mut self) -> Result<()> {
        let path = LEASES.path(&self.settings.namespace, &self.settings.name);
        let lease: Value = self.kube.get(&path).await?.unwrap_or_default();
        if lease["spec"] != self.lease["spec"] {
            self.changed_at = Instant::now();
        }
        self.lease = lease;
        Ok(())
    }

    /// Sets these fields of the spec, and creates the Lease if there is none.
    async fn write(&mut self, fields: Value) -> Result<()> {
        let Settings { namespace, name, .. } = &self.settings;
        let (mut lease, is_new) = (self.lease.clone(), self.lease.is_null());
        let metadata = json!({"name": name, "annotations": {DESCRIPTION: (self.describe)()}});
        merge(&mut lease, json!({"metadata": metadata, "spec": fields}));
        self.lease = match is_new {
            true => self.kube.create(&LEASES.path(namespace, ""), &lease).await?,
            false => self.kube.replace(&LEASES.path(namespace, name), &lease).await?,
        };
        self.changed_at = Instant::now();
        Ok(())
    }
}

fn merge(target: &mut Value, patch: Value) {
    match (target, patch) {
        (Value::Object(target), Value::Object(fields)) => {
            fields
                .into_iter()
                .for_each(|(key, it)| merge(target.entry(key).or_insert(Value::Null), it));
        }
        (target, value) => *target = value,
    }
}

fn micro_time() -> String {
    format!("{:.6}", crate::now())
}
