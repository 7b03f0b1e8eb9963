//! Named addresses, which Services may share and which may outlive them.
//!
//! A provider stores an [`AddressMark`] on the address. What the mark should say, who may use the
//! address and when it goes are decided here, so that they are the same on every cloud.

#[cfg(test)]
mod tests;

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::cluster::ClassFilter;
use crate::config::{Annotation, parse_bool};
use crate::controllers::service::ownership::{self, Goal};
use crate::text::Clipped;
use crate::{Error, Index, Ingress, Notice, Result, Service};

pub(crate) const ADDRESS_NAME: Annotation = Annotation::new(
    "ccm.k8s.rs/address-name",
    "DNS label",
    "none",
    "Use the namespace's address of this name, acquiring it if there is none",
);

pub(crate) const KEEP_ADDRESS: Annotation = Annotation::new(
    "ccm.k8s.rs/keep-address",
    "boolean",
    "`false`",
    "Keep the address when its last Service goes. With no `address-name`, it is named like the Service",
);

/// What a named address says of itself. Each text is a valid label value.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct AddressMark {
    /// The cluster that it belongs to.
    pub cluster_id: String,
    /// The namespace whose Services may use it.
    pub namespace: String,
    /// Its name there.
    pub name: String,
    /// The Service that asked to keep it, or else the first that used it.
    pub service: String,
    /// Whether it outlives its Services.
    pub keep: Keep,
}

/// Whether an address outlives its Services. Clouds hold these as text, which never changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Keep {
    /// It goes with the last of them.
    No,
    /// A Service asked for that.
    Asked,
    /// It was not acquired for a Service, so no Service may release it.
    Always,
}

impl AddressMark {
    /// The labels that hold a mark, in the order of its [`values`](Self::values).
    pub const LABELS: [&'static str; 5] = [
        "ccm.k8s.rs/address-cluster-id",
        "ccm.k8s.rs/address-namespace",
        "ccm.k8s.rs/address-name",
        "ccm.k8s.rs/address-service",
        "ccm.k8s.rs/address-keep",
    ];

    /// The mark as text.
    pub fn values(&self) -> [&str; 5] {
        let keep = match self.keep {
            Keep::No => "no",
            Keep::Asked => "asked",
            Keep::Always => "always",
        };
        [&self.cluster_id, &self.namespace, &self.name, &self.service, keep]
    }

    /// Reads what [`values`](Self::values) gave; `None` if a part is missing.
    pub fn from_values(values: [Option<&str>; 5]) -> Option<Self> {
        let [cluster_id, namespace, name, service, keep] =
            values.map(|value| value.filter(|it| crate::is_label_value(it)).map(str::to_owned));
        // A later release may know more reasons to keep an address.
        let keep = match keep?.as_str() {
            "no" => Keep::No,
            "asked" => Keep::Asked,
            _ => Keep::Always,
        };
        Some(Self {
            cluster_id: cluster_id?,
            namespace: namespace?,
            name: name?,
            service: service?,
            keep,
        })
    }

    /// `namespace/name`.
    pub fn key(&self) -> String {
        format!("{}/{}", self.namespace, self.name)
    }

    /// For a step: `shop/web, kept`.
    pub fn describe(&self) -> String {
        format!("{}{}", self.key(), if self.is_kept() { ", kept" } else { "" })
    }

    pub(crate) fn is_kept(&self) -> bool {
        self.keep != Keep::No
    }
}

/// On whose behalf a plan is made.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) enum Purpose {
    #[default]
    Service,
    /// `cleanup` deletes what a Service left, and spares a kept address.
    Orphan,
    /// The operator has named what is to go, kept or not.
    Release,
    /// The operator gives a kept address to the cluster with this ID.
    HandOver(String),
}

/// What a Service asks of its address, beside the Services that ask for the same.
#[derive(Clone, Default)]
pub struct AddressClaim {
    service: Arc<Service>,
    cluster_id: String,
    name: Option<String>,
    keep: Option<bool>,
    purpose: Purpose,
    /// The Services by the key of the address that they name.
    peers: Option<(Arc<Index<Service>>, ClassFilter)>,
}

impl std::fmt::Debug for AddressClaim {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("AddressClaim").field("name", &self.name).field("keep", &self.keep).finish()
    }
}

/// Fails on an annotation that cannot be read. `keep` may have a provider's aliases.
pub(crate) fn validate(service: &Service, keep: &Annotation) -> Result<()> {
    keep.parse(&service.metadata, |text| parse_bool(text.trim()))?;
    ADDRESS_NAME.parse(&service.metadata, parse_name).map(drop)
}

fn parse_name(text: &str) -> Result<String, String> {
    let name = text.trim();
    let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
    match !name.is_empty() && name.chars().all(is_plain) && crate::is_label_value(name) {
        true => Ok(name.to_owned()),
        false => Err(format!(
            "\"{}\" is not a name; write up to 63 lower-case letters, digits and inner hyphens",
            Clipped(text, 80)
        )),
    }
}

/// The name and the wish to keep. A deletion must not fail on a typo, nor lose an address by one.
fn wishes(service: &Service, keep: &Annotation) -> (Option<String>, Option<bool>) {
    let meta = &service.metadata;
    let keep = keep.get(meta).map(|text| parse_bool(text.trim()) != Ok(false));
    let name = ADDRESS_NAME.get(meta).and_then(|text| parse_name(text).ok());
    (name.or_else(|| (keep == Some(true)).then(|| meta.name.clone())), keep)
}

/// The key of the address that a Service names, as a term of an index.
pub(crate) fn named_by(service: &Service) -> Vec<String> {
    let name = wishes(service, &KEEP_ADDRESS).0;
    Vec::from_iter(name.map(|name| format!("{}/{name}", service.metadata.namespace)))
}

/// Those that have an address come first, and then the oldest.
fn seniority(service: &Service) -> impl Ord {
    (service.ingress().is_empty(), &service.metadata.creation_timestamp, &service.metadata.name)
}

impl AddressClaim {
    pub(crate) fn new(
        service: &Service,
        keep: &Annotation,
        cluster_id: &str,
        purpose: Purpose,
        peers: Option<(Arc<Index<Service>>, ClassFilter)>,
    ) -> Self {
        let ((name, keep), service) = (wishes(service, keep), Arc::new(service.clone()));
        Self { service, cluster_id: cluster_id.to_owned(), name, keep, purpose, peers }
    }

    /// The name of the address that the Service asks for.
    pub fn name(&self) -> Option<&str> {
        self.name.as_deref()
    }

    /// Whether this is the mark of the address that the Service asks for.
    pub fn is_for(&self, mark: &AddressMark) -> bool {
        self.is_within_reach(mark) && self.name() == Some(&mark.name)
    }

    /// Whether another Service asks for the same address by name.
    pub fn is_shared_with(&self, other: &Service) -> bool {
        other.metadata.namespace == self.service.metadata.namespace
            && self.name.is_some()
            && wishes(other, &KEEP_ADDRESS).0 == self.name
    }

    /// Whether the address belongs to the Service's cluster and namespace.
    pub fn is_within_reach(&self, mark: &AddressMark) -> bool {
        mark.cluster_id == self.cluster_id && mark.namespace == self.service.metadata.namespace
    }

    /// Fails if the Service may not start to use an address that has this mark, however it asks.
    pub fn check_may_take(&self, address: &str, mark: Option<&AddressMark>) -> Result<()> {
        let owner = match mark.filter(|mark| !self.is_within_reach(mark)) {
            None => return Ok(()),
            Some(mark) if mark.cluster_id == self.cluster_id => "namespace",
            Some(_) => "cluster",
        };
        let problem =
            format!("address {} is a named address of another {owner}", Clipped(address, 60));
        Err(Error::invalid(problem).remedy("ask for another"))
    }

    /// Whether the operator has named what this deletion is for, which settles any doubt about it.
    pub fn is_forced(&self) -> bool {
        self.purpose == Purpose::Release
    }

    /// Why to wait, if the name has no address yet and another Service is to acquire it.
    pub fn wait_for_acquirer(&self) -> Option<String> {
        let first = self.seniors().into_iter().next()?;
        Some(format!("Service {} comes first for address {}", first.key(), self.name()?))
    }

    /// Fails if the Service asks for one address by number, while another has its name.
    pub fn check_same(&self, requested: &str, named: &str) -> Result<()> {
        let Some(name) = self.name().filter(|_| requested != named) else { return Ok(()) };
        let problem =
            format!("it asks for {requested:.60}, but the address named {name} is {named:.60}");
        Err(Error::invalid(problem).remedy("ask for only one of them"))
    }

    /// The other live Services that name the same address and come before this one.
    pub fn senior_sharers(&self) -> Vec<Arc<Service>> {
        let mut seniors = self.seniors();
        seniors.retain(|other| self.holds(other));
        seniors
    }

    /// Fails if a Service that comes before this one has one of its ports on the shared address.
    pub fn check_ports(&self) -> Result<()> {
        for other in self.senior_sharers() {
            let ports = |service: &Service| {
                Vec::from_iter(service.spec.ports.iter().map(|it| (it.port, it.protocol)))
            };
            let theirs = ports(&other);
            if let Some((port, protocol)) =
                ports(&self.service).iter().find(|it| theirs.contains(it))
            {
                let problem =
                    format!("{} has port {port}/{protocol} of the shared address", other.key());
                return Err(Error::invalid(problem)
                    .remedy("choose another port")
                    .with_reason("PortConflict"));
            }
        }
        Ok(())
    }

    /// Whether to look for another address that has the name, before [`mark`](Self::mark) is asked.
    pub fn is_new_name(&self, present: Option<&AddressMark>) -> bool {
        self.name.is_some() && present.is_none_or(|mark| self.name() != Some(&mark.name))
    }

    /// What the mark on the Service's address should say, with a Warning if it cannot have the name.
    ///
    /// `is_borrowed` is for an address that was not acquired for a Service, and `is_name_taken`
    /// says that another address has the name.
    pub fn mark(
        &self,
        present: Option<&AddressMark>,
        is_borrowed: bool,
        is_name_taken: bool,
    ) -> (Option<AddressMark>, Option<Notice>) {
        let meta = &self.service.metadata;
        if self.purpose != Purpose::Service {
            return (present.map(|mark| self.mark_if_unused(mark.clone())), None);
        }
        let is_elsewhere = |other: &Arc<Service>| {
            let (theirs, ours) = (other.ingress(), self.service.ingress());
            let is_ours = |it: &Ingress| ours.iter().any(|own| own.to_string() == it.to_string());
            !theirs.is_empty() && !ours.is_empty() && !theirs.iter().any(is_ours)
        };
        // A mark of another cluster is taken over only by name, as after a restore under a new ID,
        // and never by a Service that is leaving.
        let is_leaving = meta.is_terminating() || !self.service.is_load_balancer();
        let is_foreign = |mark: &&AddressMark| {
            !self.is_within_reach(mark)
                && (is_leaving
                    || mark.namespace != meta.namespace
                    || self.name() != Some(&mark.name))
        };
        let foreign = present.filter(is_foreign);
        let is_refused = (self.is_new_name(present) || foreign.is_some())
            && (is_name_taken
                || foreign.is_some()
                || self.senior_sharers().iter().any(is_elsewhere)
                || present.is_some_and(|mark| !self.sharers(&mark.name).is_empty()));
        let notice = self.name().filter(|_| is_refused).map(|name| {
            let message = format!(
                "The Service stays on its address, which cannot be named {name}: another address \
                 has that name, or other Services share this one; to move, delete and create the Service"
            );
            Notice::warning("AddressNameIgnored", message)
        });
        if foreign.is_some() {
            return (foreign.cloned(), notice);
        }
        let name = match (self.name().filter(|_| !is_refused), present) {
            (Some(name), _) => name,
            (None, Some(mark)) => &mark.name,
            // It is kept all the same, under a name that nobody has.
            (None, None) if self.keep == Some(true) => &meta.uid,
            (None, None) => return (None, notice),
        };
        let sharers = self.sharers(name);
        let keeper = sharers.iter().find(|other| wishes(other, &KEEP_ADDRESS).1 == Some(true));
        let first = present.map_or(&meta.name, |mark| &mark.service);
        let (service, keep) = match (present.map(|mark| mark.keep), self.keep, keeper) {
            (kept, ..) if is_borrowed || kept == Some(Keep::Always) => (first, Keep::Always),
            // A wish stands after its Service has gone, until one says the opposite.
            (Some(Keep::Asked), wish, _)
                if (*first != meta.name || is_leaving)
                    && (wish != Some(false) || keeper.is_some()) =>
            {
                (first, Keep::Asked)
            }
            (_, Some(true), _) => (&meta.name, Keep::Asked),
            (_, _, Some(keeper)) => (&keeper.metadata.name, Keep::Asked),
            (_, _, None) => (first, Keep::No),
        };
        let (cluster_id, namespace) = (self.cluster_id.clone(), meta.namespace.clone());
        let (name, service) = (name.to_owned(), service.clone());
        (Some(AddressMark { cluster_id, namespace, name, service, keep }), notice)
    }

    /// Whether an address with this mark stays when the Service goes.
    pub fn outlives(&self, mark: &AddressMark) -> bool {
        mark.is_kept() || !self.is_within_reach(mark) || !self.sharers(&mark.name).is_empty()
    }

    /// What a deletion makes of the mark on an address that the Service does not use. Only the
    /// operator changes it, and only if it is the mark of the address that the operator named.
    pub fn mark_if_unused(&self, mark: AddressMark) -> AddressMark {
        match &self.purpose {
            Purpose::Release if self.is_for(&mark) => AddressMark { keep: Keep::No, ..mark },
            Purpose::HandOver(id) if self.is_for(&mark) => {
                AddressMark { cluster_id: id.clone(), ..mark }
            }
            _ => mark,
        }
    }

    /// The other Services that name it, those that are being deleted included.
    fn others(&self, name: &str) -> Vec<Arc<Service>> {
        let (Some((index, classes)), meta) = (&self.peers, &self.service.metadata) else {
            return Vec::new();
        };
        let mut others = index.find(&format!("{}/{name}", meta.namespace));
        others.retain(|it| it.metadata.uid != meta.uid && ownership::goal(it, classes).is_some());
        others
    }

    fn holds(&self, other: &Service) -> bool {
        let goal = self.peers.as_ref().and_then(|(_, classes)| ownership::goal(other, classes));
        goal == Some(Goal::Ensure) || ownership::is_paused(other)
    }

    fn sharers(&self, name: &str) -> Vec<Arc<Service>> {
        let mut others = self.others(name);
        others.retain(|other| self.holds(other));
        others
    }

    fn seniors(&self) -> Vec<Arc<Service>> {
        let mut others = self.name().map(|name| self.others(name)).unwrap_or_default();
        others.retain(|other| seniority(other) < seniority(&self.service));
        others.sort_by(|a, b| seniority(a).cmp(&seniority(b)));
        others
    }
}
