//! On whose behalf addresses are looked at, and which other Services name them.

use std::sync::Arc;

use super::mark::AddressMark;
use super::name::Naming;
use crate::object::Service;

/// Gives the live Services that name the address with a `namespace/name` or are at the one with a
/// number, and what each asks.
pub(crate) type Sharers = Arc<dyn Fn(&str) -> Vec<(Arc<Service>, Naming)> + Send + Sync>;

/// What the operator wants done with an orphan.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Order {
    /// Delete it, and spare a kept address.
    Delete,
    /// The operator has named it, so it goes even if it is kept or in doubt.
    Release,
    /// Give the named address this mark.
    HandOver(Box<AddressMark>),
}

#[derive(Clone, Debug)]
pub(crate) enum Claimant {
    /// A Service that is to be served.
    Live(Arc<Service>, Naming),
    /// A Service whose load balancer is to go.
    Leaving(Arc<Service>, Naming),
    /// With the address and its mark, if the orphan is a named address.
    Operator(Order, Option<(String, AddressMark)>),
}

/// What a Service, or the operator, asks of named addresses.
#[derive(Clone)]
pub struct AddressClaim {
    pub(crate) claimant: Claimant,
    pub(crate) cluster_id: String,
    pub(crate) cluster_name: String,
    pub(crate) sharers: Sharers,
    /// Whether the Service came to an address that an earlier Service of its name had kept. The
    /// mark says so too, but a read may lag.
    pub(crate) found_it_kept: bool,
}

impl std::fmt::Debug for AddressClaim {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("AddressClaim").field("key", &self.key()).finish()
    }
}

impl AddressClaim {
    /// The namespace and name of the address that is asked for.
    pub fn name(&self) -> Option<(&str, &str)> {
        match &self.claimant {
            Claimant::Live(service, naming) | Claimant::Leaving(service, naming) => {
                Some((&service.metadata.namespace, naming.name.as_deref()?))
            }
            Claimant::Operator(_, named) => {
                named.as_ref().map(|(_, mark)| (mark.namespace.as_str(), mark.name.as_str()))
            }
        }
    }

    /// The same as `namespace/name`.
    pub fn key(&self) -> Option<String> {
        self.name().map(|(namespace, name)| format!("{namespace}/{name}"))
    }

    /// Whether this is the mark of the address that is asked for.
    pub fn is_for(&self, mark: &AddressMark) -> bool {
        mark.cluster_id == self.cluster_id && self.name() == Some((&mark.namespace, &mark.name))
    }

    /// Whether an address with this mark is ours to use and to write: it belongs to this cluster
    /// and, for a Service, to its namespace.
    pub fn owns(&self, mark: &AddressMark) -> bool {
        mark.cluster_id == self.cluster_id
            && self.service().is_none_or(|it| it.metadata.namespace == mark.namespace)
    }

    /// Whether the Service may return to an address with this mark when only its status points at it.
    /// A status can be copied, so the mark must have the name that it asks for, or record the Service.
    pub fn may_return_to(&self, mark: &AddressMark) -> bool {
        let is_recorded = self
            .service()
            .is_some_and(|it| [&it.metadata.name, &it.metadata.uid].contains(&&mark.service));
        self.is_for(mark) || (self.owns(mark) && is_recorded)
    }

    /// The other live Services that ask for the same address by name.
    pub fn sharers(&self) -> Vec<Arc<Service>> {
        let sharers = self.key().map(|key| self.sharers_of(&key)).unwrap_or_default();
        sharers.into_iter().map(|(service, _)| service).collect()
    }

    /// Whether the operator has named the orphan, which settles any doubt about whose it is.
    pub fn is_forced(&self) -> bool {
        matches!(self.claimant, Claimant::Operator(Order::Release, _))
    }

    pub(super) fn sharers_of(&self, key: &str) -> Vec<(Arc<Service>, Naming)> {
        let (mut sharers, own) = ((self.sharers)(key), self.service().map(|it| &it.metadata.uid));
        sharers.retain(|(other, _)| Some(&other.metadata.uid) != own);
        sharers
    }

    fn service(&self) -> Option<&Service> {
        match &self.claimant {
            Claimant::Live(service, _) | Claimant::Leaving(service, _) => Some(service),
            Claimant::Operator(..) => None,
        }
    }
}
