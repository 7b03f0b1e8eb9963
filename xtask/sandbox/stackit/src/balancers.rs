//! The project's load balancers and observability credentials, and their life cycles.
//!
//! Nothing runs in the background: a status moves on when it is next looked at.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;
use std::ops::RangeInclusive;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::time::Instant;

use crate::labels::Labels;
use crate::refusal::Refusal;
use crate::spec::{Pool, Spec, is_name};
use crate::{Quirk, REGION};

/// The limits and pace of the simulated load balancer service.
#[derive(Clone, Debug, Default)]
pub struct Settings {
    /// How long a load balancer is pending. At zero, the first read finds it ready.
    pub provisioning: Duration,
    /// How long a deleted load balancer is terminating.
    pub teardown: Duration,
    /// The quota of load balancers.
    pub max_load_balancers: Option<usize>,
    /// The quota of observability credentials.
    pub max_credentials: Option<usize>,
    /// The most targets in a pool, in place of the specification's 250. There are reports of 1,000.
    pub max_targets: Option<usize>,
    /// The unconfirmed behaviours that are switched on.
    pub quirks: BTreeSet<Quirk>,
    /// The permissions that the service account lacks, such as `nlb.credentials.list`.
    pub denied: BTreeSet<&'static str>,
    /// How many of the next creates get a rate limit's 429, which has no `Retry-After`.
    pub rate_limited_creates: usize,
    /// How many of the next reads of a load balancer get a gateway's 404, which looks like the API's.
    pub gateway_404s: usize,
    /// Whether an update that keeps an assigned address ephemeral is refused. STACKIT's Gardener
    /// extension says that it is, and STACKIT's Go controller sends such updates.
    pub refuses_ephemeral_updates: bool,
    /// The ports that the nodes' own security group opens to everyone, in place of all.
    pub open_ports: Option<RangeInclusive<u16>>,
    /// Whether no load balancer attaches its security group to its targets, whatever it asks for.
    /// A maintainer says so of those that are named after a Service (cloud-provider-stackit#1185).
    pub assigns_no_groups: bool,
    /// Alters each load balancer that is accepted, before it is stored.
    pub rewrite: Option<fn(&mut Value)>,
}

impl Settings {
    pub(crate) fn max_targets(&self) -> usize {
        self.max_targets.unwrap_or(250)
    }
}

/// An observability credential.
#[derive(Clone, Debug, Deserialize, PartialEq)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Credential {
    /// Its name, which need not be unique.
    pub display_name: String,
    /// The basic-auth user.
    pub username: String,
    /// The basic-auth password, which the API never returns.
    pub password: String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Phase {
    Pending(Instant),
    Settled,
    Terminating(Instant),
}

pub(crate) struct Balancer {
    /// Holds `externalAddress` only if the address is static.
    pub spec: Spec,
    serial: u32,
    phase: Phase,
    pub was_ready: bool,
    errors: Vec<&'static str>,
}

fn public_address(serial: u32) -> Ipv4Addr {
    Ipv4Addr::from_bits(Ipv4Addr::new(198, 18, 0, 0).to_bits() + serial)
}

impl Balancer {
    fn public_address(&self) -> Option<Ipv4Addr> {
        let ephemeral = public_address(self.serial);
        self.spec.external_address.or(self.spec.options.ephemeral_address.then_some(ephemeral))
    }

    fn private_address(&self) -> Ipv4Addr {
        Ipv4Addr::from_bits(Ipv4Addr::new(10, 250, 0, 0).to_bits() + self.serial)
    }

    /// The ID of the security group that lets it reach its targets.
    pub fn target_group(&self) -> String {
        format!("5ec00000-0000-4000-8000-{:012x}", self.serial)
    }

    /// The address that clients connect to.
    pub fn address(&self) -> Ipv4Addr {
        self.public_address().unwrap_or(self.private_address())
    }

    fn status(&self) -> &'static str {
        match self.phase {
            Phase::Pending(_) => "STATUS_PENDING",
            Phase::Settled if self.errors.is_empty() => "STATUS_READY",
            Phase::Settled => "STATUS_ERROR",
            Phase::Terminating(_) => "STATUS_TERMINATING",
        }
    }
}

/// A load balancer as the API shows it.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct View {
    #[serde(flatten)]
    spec: Spec,
    status: &'static str,
    errors: Vec<Value>,
    region: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    private_address: Option<Ipv4Addr>,
    #[serde(skip_serializing_if = "Option::is_none")]
    target_security_group: Option<Value>,
}

#[derive(Default)]
pub(crate) struct Balancers {
    pub settings: Settings,
    pub by_name: BTreeMap<String, Balancer>,
    pub credentials: BTreeMap<String, Credential>,
    pub public_ips: BTreeMap<Ipv4Addr, Labels>,
    serial: u32,
}

impl Balancers {
    pub fn has(&self, quirk: Quirk) -> bool {
        self.settings.quirks.contains(&quirk)
    }

    fn next_serial(&mut self) -> u32 {
        self.serial += 1;
        self.serial
    }

    pub fn next_public_address(&mut self) -> Ipv4Addr {
        public_address(self.next_serial())
    }

    fn next_version(&mut self) -> String {
        format!("lb-{}", self.next_serial().wrapping_mul(2_654_435_761))
    }

    /// Finishes whatever has taken its time.
    pub fn advance(&mut self) {
        let Settings { provisioning, teardown, .. } = self.settings;
        let alters_version = self.has(Quirk::StatusChangeAltersVersion);
        self.by_name.retain(|_, balancer| match balancer.phase {
            Phase::Pending(since) if since.elapsed() >= provisioning => {
                balancer.phase = Phase::Settled;
                balancer.was_ready |= balancer.errors.is_empty();
                if alters_version {
                    balancer.spec.version.push('0');
                }
                true
            }
            Phase::Terminating(since) => since.elapsed() < teardown,
            _ => true,
        });
    }

    pub fn get(&self, name: &str) -> Result<View, Refusal> {
        let balancer = self.by_name.get(name).ok_or(Refusal::NotFound("load balancer"))?;
        let addressed = balancer.was_ready || self.has(Quirk::AddressesAppearAtOnce);
        let mut spec = balancer.spec.clone();
        if addressed {
            spec.external_address = balancer.public_address();
        }
        if self.has(Quirk::ReordersLists) {
            spec.reverse_lists();
        }
        let errors = balancer.errors.iter().filter(|_| balancer.phase == Phase::Settled);
        let group = balancer.target_group();
        Ok(View {
            spec,
            status: balancer.status(),
            errors: errors.map(|it| json!({"type": it, "description": "simulated"})).collect(),
            region: REGION,
            private_address: addressed.then(|| balancer.private_address()),
            target_security_group: addressed
                .then(|| json!({"id": group, "name": format!("loadbalancer/{name}/backend-port")})),
        })
    }

    pub fn create(&mut self, mut spec: Spec) -> Result<View, Refusal> {
        self.admit(&mut spec)?;
        if !spec.version.is_empty() {
            return Err(Refusal::Invalid("version must be empty".to_owned()));
        }
        if self.by_name.contains_key(&spec.name) {
            return Err(Refusal::Conflict("the name is taken".to_owned()));
        }
        if self.settings.max_load_balancers.is_some_and(|most| self.by_name.len() >= most) {
            return Err(self.over_quota("maximum number of load balancing servers reached"));
        }
        // The address is looked for only after the request was accepted.
        let is_taken = |address| self.by_name.values().any(|it| it.address() == address);
        let taken = spec.external_address.is_some_and(is_taken);
        spec.version = self.next_version();
        let name = spec.name.clone();
        let balancer = Balancer {
            spec,
            serial: self.serial,
            phase: Phase::Pending(Instant::now()),
            was_ready: false,
            errors: if taken { vec!["TYPE_FIP_NOT_CONFIGURED"] } else { Vec::new() },
        };
        self.by_name.insert(name.clone(), balancer);
        self.get(&name)
    }

    pub fn update(&mut self, name: &str, mut spec: Spec) -> Result<View, Refusal> {
        self.admit(&mut spec)?;
        let old = self.updatable(name)?;
        if spec.version.is_empty() {
            return Err(Refusal::Invalid("version is required".to_owned()));
        }
        if spec.version != old.spec.version {
            let conflict = !self.has(Quirk::StaleVersionIsBadRequest);
            return Err(Refusal::rejected(conflict, "version is not the current one"));
        }
        if self.settings.refuses_ephemeral_updates
            && spec.options.ephemeral_address
            && old.was_ready
        {
            let message = "Ephemeral address is not supported for existing floating IPs";
            return Err(Refusal::Invalid(message.to_owned()));
        }
        let moved = spec.external_address.is_some_and(|it| Some(it) != old.public_address());
        let immutable = (spec.name != name).then_some("name");
        let immutable = immutable.or(moved.then_some("externalAddress"));
        if let Some(field) = immutable.or(spec.immutable_change(&old.spec)) {
            let conflict = self.has(Quirk::ImmutableChangeIsConflict);
            return Err(Refusal::rejected(conflict, format!("{field} cannot be changed")));
        }
        if spec.labels.is_none() && self.has(Quirk::OmittedLabelsAreKept) {
            spec.labels = old.spec.labels.clone();
        }
        if let Some(address) = spec.external_address.filter(|_| old.spec.options.ephemeral_address)
        {
            self.public_ips.insert(address, Labels::new());
        }
        spec.version = self.next_version();
        let returns_to_pending = self.has(Quirk::UpdateReturnsToPending);
        self.by_name.entry(name.to_owned()).and_modify(|balancer| {
            balancer.spec = spec;
            if returns_to_pending {
                balancer.phase = Phase::Pending(Instant::now());
            }
        });
        self.get(name)
    }

    pub fn update_pool(&mut self, name: &str, pool: &str, mut new: Pool) -> Result<Pool, Refusal> {
        new.check().map_err(Refusal::Invalid)?;
        self.admit_pool(&mut new)?;
        let pools = &self.updatable(name)?.spec.target_pools;
        let index = pools.iter().position(|it| it.name == pool).ok_or(self.missing("pool"))?;
        if new.name != pool {
            return Err(Refusal::Invalid("a pool cannot be renamed".to_owned()));
        }
        let version = (!self.has(Quirk::PoolUpdateKeepsVersion)).then(|| self.next_version());
        self.by_name.entry(name.to_owned()).and_modify(|Balancer { spec, .. }| {
            spec.target_pools[index] = new.clone();
            if let Some(version) = version {
                spec.version = version;
            }
        });
        Ok(new)
    }

    pub fn delete(&mut self, name: &str) {
        if let Some(balancer) = self.by_name.get_mut(name)
            && !matches!(balancer.phase, Phase::Terminating(_))
        {
            balancer.phase = Phase::Terminating(Instant::now());
        }
    }

    pub fn report_errors(&mut self, name: &str, types: &[&'static str]) {
        self.by_name.entry(name.to_owned()).and_modify(|balancer| {
            balancer.errors = types.to_vec();
            balancer.was_ready |= types.is_empty();
        });
    }

    fn missing(&self, what: &'static str) -> Refusal {
        match self.has(Quirk::UpdatingMissingIsBadRequest) {
            true => Refusal::Invalid(format!("no such {what}")),
            false => Refusal::NotFound(what),
        }
    }

    fn over_quota(&self, message: &'static str) -> Refusal {
        Refusal::Exhausted(if self.has(Quirk::QuotaRefusalIsVague) { "exhausted" } else { message })
    }

    fn updatable(&self, name: &str) -> Result<&Balancer, Refusal> {
        let balancer = self.by_name.get(name).ok_or(self.missing("load balancer"))?;
        let not_ready = self.has(Quirk::UpdateNeedsReady) && balancer.status() != "STATUS_READY";
        if not_ready || matches!(balancer.phase, Phase::Terminating(_)) {
            return Err(Refusal::Invalid(format!("the load balancer is in {}", balancer.status())));
        }
        Ok(balancer)
    }

    fn admit(&self, spec: &mut Spec) -> Result<(), Refusal> {
        if let Some(rewrite) = self.settings.rewrite {
            *spec = spec.edited(rewrite).map_err(|error| Refusal::Invalid(error.to_string()))?;
        }
        spec.admit(!self.has(Quirk::AcceptsLongIdleTimeouts)).map_err(Refusal::Invalid)?;
        spec.target_pools.iter_mut().try_for_each(|pool| self.admit_pool(pool))?;
        let mut shipping = spec.options.observability.values();
        match shipping.all(|it| self.credentials.contains_key(&it.credentials_ref)) {
            true => Ok(()),
            false => Err(Refusal::Invalid("unknown credentialsRef".to_owned())),
        }
    }

    fn admit_pool(&self, pool: &mut Pool) -> Result<(), Refusal> {
        let most = self.settings.max_targets();
        if pool.targets.len() > most {
            return Err(Refusal::Invalid(format!("more than {most} targets in a pool")));
        }
        if pool.targets.is_empty() && self.has(Quirk::RefusesEmptyPools) {
            return Err(Refusal::Invalid("a pool needs a target".to_owned()));
        }
        if self.has(Quirk::FillsInHealthCheck) {
            let check = pool.active_health_check.get_or_insert(json!({}));
            for (key, default) in [("interval", "10s"), ("intervalJitter", "1s"), ("timeout", "5s")]
            {
                check.as_object_mut().map(|check| check.entry(key).or_insert(default.into()));
            }
        }
        Ok(())
    }

    pub fn show_credential(&self, reference: &str) -> Result<Value, Refusal> {
        let credential = self.credentials.get(reference).ok_or(Refusal::NotFound("credential"))?;
        Ok(json!({
            "credentialsRef": reference,
            "displayName": credential.display_name,
            "username": credential.username,
            "region": REGION,
        }))
    }

    pub fn create_credential(&mut self, credential: Credential) -> Result<String, Refusal> {
        if !is_name(&credential.display_name) {
            return Err(Refusal::Invalid("displayName does not match its pattern".to_owned()));
        }
        if self.settings.max_credentials.is_some_and(|most| self.credentials.len() >= most) {
            return Err(self.over_quota("maximum number of credentials reached"));
        }
        let reference = format!("credentials-{}", self.next_serial());
        self.credentials.insert(reference.clone(), credential);
        Ok(reference)
    }

    pub fn update_credential(&mut self, reference: &str, new: Credential) -> Result<(), Refusal> {
        *self.credentials.get_mut(reference).ok_or(Refusal::NotFound("credential"))? = new;
        Ok(())
    }

    pub fn delete_credential(&mut self, reference: &str) -> Result<(), Refusal> {
        let mut shipping =
            self.by_name.values().flat_map(|it| it.spec.options.observability.values());
        if shipping.any(|it| it.credentials_ref == reference) {
            let conflict = self.has(Quirk::DeletingUsedCredentialIsConflict);
            return Err(Refusal::rejected(conflict, "a load balancer uses the credential"));
        }
        match self.credentials.remove(reference) {
            None if self.has(Quirk::DeletingMissingCredentialIsNotFound) => {
                Err(Refusal::NotFound("credential"))
            }
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use sandbox::objects::merged;

    use super::*;
    use crate::NETWORK;

    fn body(patch: Value) -> Result<Spec, Refusal> {
        let base = json!({
            "name": "a",
            "networks": [{"networkId": NETWORK, "role": "ROLE_LISTENERS_AND_TARGETS"}],
            "options": {"ephemeralAddress": true},
            "listeners": [{"port": 80, "protocol": "PROTOCOL_TCP", "targetPool": "http"}],
            "targetPools": [{"name": "http", "targetPort": 30080}],
        });
        serde_json::from_value(merged(base, patch)).map_err(|it| Refusal::Invalid(it.to_string()))
    }

    fn with_one_ready(quirks: &[Quirk]) -> Balancers {
        let mut cloud = Balancers::default();
        cloud.settings.quirks.extend(quirks);
        let created = cloud.create(body(json!({})).unwrap()).unwrap();
        assert_eq!((created.status, created.spec.external_address), ("STATUS_PENDING", None));
        cloud.advance();
        cloud
    }

    #[test]
    fn an_update_must_keep_the_rules_of_the_api() {
        let mut cloud = with_one_ready(&[]);
        let version = cloud.get("a").unwrap().spec.version;
        let mut update = |patch| {
            let spec = body(merged(json!({"version": version}), patch))?;
            cloud.update("a", spec).map(|view| view.spec.external_address)
        };
        let pool = |targets| json!([{"name": "http", "targetPort": 1, "targets": targets}]);
        let target = |name| json!({"displayName": name, "ip": "10.0.0.5"});
        let promoted = |ip| json!({"externalAddress": ip, "options": {"ephemeralAddress": false}});
        for patch in [
            json!({"status": ""}),
            json!({"version": ""}),
            json!({"externalAddress": "198.18.0.1"}),
            json!({"disableTargetSecurityGroupAssignment": true}),
            json!({"labels": {"a/b": "c"}}),
            json!({"options": {"accessControl": {"allowedSourceRanges": [" 10.0.0.0/8"]}}}),
            json!({"targetPools": pool(json!([target("a.b")]))}),
            json!({"targetPools": pool(json!([target("a"), target("b")]))}),
            promoted("198.18.0.9"),
        ] {
            assert!(matches!(update(patch.clone()), Err(Refusal::Invalid(_))), "{patch}");
        }
        assert_eq!(update(promoted("198.18.0.1")), Ok(Some(Ipv4Addr::new(198, 18, 0, 1))));
        assert!(matches!(update(promoted("198.18.0.1")), Err(Refusal::Conflict(_))));
    }

    #[test]
    fn replacing_a_pool_makes_a_new_version_unless_switched_off() {
        for (quirks, changes) in [(&[][..], true), (&[Quirk::PoolUpdateKeepsVersion], false)] {
            let mut cloud = with_one_ready(quirks);
            let before = cloud.get("a").unwrap().spec;
            let pool = Pool { target_port: 1, ..before.target_pools[0].clone() };
            assert!(cloud.update_pool("a", "other", pool.clone()).is_err());
            cloud.update_pool("a", "http", pool).unwrap();
            let after = cloud.get("a").unwrap().spec;
            assert_eq!(after.target_pools[0].target_port, 1);
            assert_eq!(after.version != before.version, changes);
        }
    }
}
