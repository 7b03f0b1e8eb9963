//! For providers that only choose an address, which [kube-vip](https://kube-vip.io) then announces.
//!
//! We tell kube-vip the address in an annotation. It binds the address on a Node, names that Node in
//! another annotation, and copies the address into the Service's status. It also acts on whatever
//! else a Service says, so [`KubeVip`] keeps it from the Services that have not been given an address.

mod announcer;
mod chores;
mod leases;
mod ports;
mod waiting;

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::{Arc, Mutex};

use tokio::time::Instant;

pub use self::announcer::Announcement;
use self::leases::Lease;
pub use self::ports::{REFUSED_PORTS, neighbours, refused_ports};
use crate::config::Annotation;
use crate::controllers::service::status;
use crate::{Cluster, Error, Flag, Index, Outcome, Result, Run, Selection, Service, Setup, Store};

/// The annotation with the addresses to announce, which commas separate.
pub const ADDRESSES: &str = "kube-vip.io/loadbalancerIPs";
/// In place of an address, this tells kube-vip to ask a DHCP server for one.
pub const DHCP: &str = "0.0.0.0";
/// The annotation in which kube-vip keeps the address that DHCP gave it.
pub const FROM_DHCP: &str = "kube-vip.io/requestedIP";
/// The annotation in which kube-vip names the Node that last began to announce the address.
pub const HOST: &str = "kube-vip.io/vipHost";
/// The outcome of a plan that leaves the rest to kube-vip.
pub const HANDED_OVER: Outcome = Outcome::Delegated { to: "kube-vip" };

/// For the provider's [`Profile`](crate::Profile).
pub const ANNOTATIONS: &[Annotation] =
    &[REFUSED_PORTS, waiting::MARK, leases::SHARED_LEASE, chores::DELETED_SLICE];
/// For the provider's [`Profile`](crate::Profile).
pub const FLAGS: &[Flag] = &[Flag::text(
    ELECTION,
    "leader",
    "Which Node kube-vip announces from: its one leader, one for each service (svc_election), or with none every Node (BGP)",
)];

const ELECTION: &str = "kube-vip-election";
/// kube-vip serves this class by itself, unless it is told of another.
const OWN_CLASS: &str = "kube-vip.io/kube-vip-class";
/// The term under which the index has every Service that may be announced.
const ANY: &str = "";

/// An annotation or a label, with its new value or `None` to remove it.
pub type Edit = (&'static str, Option<String>);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Election {
    /// One Node announces every address.
    Leader,
    /// Each Service has a Lease, whose holder announces it.
    Service,
    /// Every Node announces, as BGP allows.
    None,
}

/// The kube-vip of this cluster. Clones share everything.
#[derive(Clone)]
pub struct KubeVip {
    cluster: Cluster,
    election: Election,
    /// `None` unless kube-vip elects a Node for each Service.
    leases: Option<Store<Lease>>,
    /// Under that election, the Services that may be announced, by each of their addresses.
    announced: Arc<Index<Service>>,
    /// The Leases that must not exist for a while, and until when.
    withheld: Arc<Mutex<BTreeMap<String, Instant>>>,
    is_given: fn(&Service) -> bool,
}

impl KubeVip {
    /// `is_given` says whether the addresses that a Service shows kube-vip are those that it was given.
    pub fn new(setup: &Setup, is_given: fn(&Service) -> bool) -> Result<Self> {
        let election = match setup.flags().text(ELECTION) {
            "leader" => Election::Leader,
            "service" => Election::Service,
            "none" => Election::None,
            other => {
                let problem = format!("--{ELECTION}: {other:?} is not known");
                return Err(Error::invalid(problem).remedy("write leader, service or none"));
            }
        };
        let (cluster, elects) = (setup.cluster().clone(), election == Election::Service);
        let selection = Selection::all().labelled(leases::label(&cluster).join("="));
        let leases = elects.then(|| Store::new(cluster.kube(), selection));
        let classes = cluster.classes.clone();
        let announced = Arc::new(cluster.services().index(move |service| {
            let has_own_class = service.is_load_balancer()
                && service.spec.load_balancer_class.as_deref() == Some(OWN_CLASS);
            let is_announced = elects
                && (if classes.covers(service) { is_given(service) } else { has_own_class })
                && !addresses_of(service).is_empty();
            let terms =
                is_announced.then(|| [addresses_of(service), vec![ANY.to_owned()]].concat());
            terms.unwrap_or_default()
        }));
        Ok(Self { cluster, election, leases, announced, withheld: Arc::default(), is_given })
    }

    /// Whether kube-vip elects a Node for each Service, and so announces only what `is_given`.
    pub fn elects(&self) -> bool {
        self.leases.is_some()
    }

    /// Why kube-vip could not announce the Service at these addresses, which commas separate.
    pub fn refusal(&self, service: &Service, addresses: &str) -> Option<Error> {
        let one_leader = "set kube-vip's svc_election to false";
        if self.elects() && addresses == DHCP && addresses_of(service).is_empty() {
            let problem =
                "with an election for each Service, every Node would ask DHCP for an address";
            return Some(Error::invalid(problem).remedy(format!("use a pool, or {one_leader}")));
        }
        let addresses = split(addresses);
        let is_new = addresses != addresses_of(service);
        let mut others = self.sharers(service, &addresses).into_iter();
        let other = others.find(|other| service.is_local() || (is_new && other.is_local()))?;
        let problem = format!(
            "kube-vip cannot share an address with Service {} under externalTrafficPolicy: Local",
            other.key()
        );
        // Nothing tells us when the other Service changes, so this is retried.
        let error = Error::transient(problem).with_reason("InvalidConfiguration");
        Some(error.remedy("give both the policy Cluster, or make them one Service"))
    }

    /// Edits the annotations and the labels of the Service that is being worked on, in one write.
    /// With new [`ADDRESSES`] goes all else that kube-vip needs in order to announce them.
    pub async fn write(&self, run: &Run, annotations: &[Edit], labels: &[Edit]) -> Result<()> {
        let (handle, mut edits) = (run.service()?, annotations.to_vec());
        if let Some((_, Some(list))) = annotations.iter().find(|(key, _)| *key == ADDRESSES) {
            let service = handle.service().await;
            edits.extend(waiting::resume(&service));
            edits.extend(self.lease_edit(&service, &split(list)));
        }
        let [annotations, labels] = [&edits[..], labels]
            .map(|edits| Vec::from_iter(edits.iter().map(|(key, value)| (*key, value.as_deref()))));
        handle.edit(&annotations, &labels).await
    }

    /// Under an election for each Service, the others that are announced at one of these addresses.
    fn sharers(&self, service: &Service, addresses: &[String]) -> Vec<Arc<Service>> {
        let all = addresses.iter().flat_map(|address| self.announced.find(address));
        all.filter(|other| other.metadata.uid != service.metadata.uid).collect()
    }
}

/// The text of [`ADDRESSES`], unless it is empty.
pub fn told(service: &Service) -> Option<&str> {
    service.metadata.annotation(ADDRESSES).filter(|text| !text.is_empty())
}

/// The addresses in the Service's status.
pub fn published(service: &Service) -> impl Iterator<Item = IpAddr> {
    service.ingress().iter().filter_map(|ingress| ingress.ip.as_ref()?.parse().ok())
}

/// The reason of the Service's `LoadBalancerReady` condition.
pub fn reason(service: &Service) -> Option<&str> {
    status::condition(service).map(|condition| condition.reason.as_str())
}

/// The addresses that kube-vip binds for a Service. It reads the annotation, else the status, and
/// else the spec.
fn addresses_of(service: &Service) -> Vec<String> {
    match service.metadata.annotation(ADDRESSES) {
        None if service.ingress().is_empty() => split(&service.spec.load_balancer_ip),
        None => split(&status::list(service.ingress())),
        Some(DHCP) => split(service.metadata.annotation(FROM_DHCP).unwrap_or_default()),
        Some(list) => split(list),
    }
}

/// The addresses in a list, in one spelling and one order.
fn split(list: &str) -> Vec<String> {
    let parsed = list.split(',').filter_map(|text| text.trim().parse::<IpAddr>().ok());
    std::collections::BTreeSet::from_iter(parsed).iter().map(IpAddr::to_string).collect()
}

/// Orders Services by age.
fn birth(service: &Service) -> (Option<&str>, String) {
    (service.metadata.creation_timestamp.as_deref(), service.key())
}
