//! For providers that only choose an address, which [kube-vip](https://kube-vip.io) then announces.
//!
//! We tell kube-vip the address in an annotation. It binds the address on a Node, names that Node in
//! another annotation, and copies the address into the Service's status. It also acts on whatever
//! else a Service says, so [`KubeVip`] keeps it from the Services that have not been given an address.

mod announcer;
mod chores;
mod draining;
mod handover;
mod lease;
mod leases;
mod ports;
mod service;
mod state;
mod waiting;

use std::sync::Arc;

pub use self::announcer::Announcement;
pub use self::ports::{REFUSED_PORTS, neighbours, refused_ports};
pub use self::service::{ADDRESSES, DHCP, Edit, FROM_DHCP, HOST, ingress, published, reason, told};
use self::service::{addresses_of, split};
pub use self::state::KubeVip;
use self::state::{ANY, Election};
pub use self::waiting::hide;
use crate::config::Annotation;
use crate::{Error, Flag, Outcome, Result, Run, Selection, Service, Setup, Store};

/// The outcome of a plan that leaves the rest to kube-vip.
pub const HANDED_OVER: Outcome = Outcome::Delegated { to: "kube-vip" };

/// For the provider's [`Profile`](crate::Profile).
pub const ANNOTATIONS: &[Annotation] =
    &[REFUSED_PORTS, waiting::MARK, handover::HANDOVERS, chores::DELETED_SLICE];
/// For the provider's [`Profile`](crate::Profile).
pub const FLAGS: &[Flag] = &[Flag::text(
    ELECTION,
    "leader",
    "How kube-vip chooses a Node: leader (one for all addresses), service (one for each, with svc_election) or none (every Node, by BGP)",
)
.inherited()];

const ELECTION: &str = "kube-vip-election";
/// kube-vip serves this class by itself, unless it is told of another.
const OWN_CLASS: &str = "kube-vip.io/kube-vip-class";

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

    /// The edits that a Service needs just before it is deleted.
    ///
    /// A kube-vip that was not standing for its Lease would remember it, and take it for a sharer of
    /// the next Service at its address.
    pub fn before_deletion(&self, service: Option<&Service>) -> Option<Vec<Edit>> {
        let service = service.filter(|it| it.is_load_balancer() && it.metadata.is_terminating())?;
        let is_known = self.elects() && !addresses_of(service).is_empty();
        is_known.then(|| vec![(ADDRESSES, Some(String::new()))])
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
}
