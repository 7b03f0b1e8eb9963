//! The leader describes itself on its Lease, so that a command can plan as it does.

use std::time::Duration;

use futures::future::join_all;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::time::timeout;

use crate::election::{DESCRIPTION, LEASES, program_of};
use crate::flags::Given;
use crate::{Cluster, Error, Locked, Profile, Result, Setup};

pub(super) const LEASE_FLAG: &str = "leader-elect-resource-name";
/// `instances` and `check` have something to show even if the cluster is silent.
const PATIENCE: Duration = Duration::from_secs(5);

#[derive(Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
struct Description {
    program: String,
    flags: Given,
    /// Its role, such as a Go controller's, lacks these optional rights, so it chooses other members.
    lacks_endpoints: bool,
    lacks_pods: bool,
    /// Why it goes on with an earlier cloud-config.
    #[serde(skip_serializing_if = "Option::is_none")]
    refusal: Option<String>,
}

impl Description {
    /// A Go controller and our earlier releases leave the annotation as they find it.
    fn on(lease: &Value, program: &str) -> Option<Self> {
        let holder = lease["spec"]["holderIdentity"].as_str().unwrap_or_default();
        let text = lease["metadata"]["annotations"][DESCRIPTION].as_str()?;
        let is_current = holder.is_empty() || program_of(holder) == Some(program);
        serde_json::from_str(text).ok().filter(|it: &Self| is_current && it.program == program)
    }
}

/// What the leader writes with each renewal.
pub(crate) fn describe_leader(setup: &Setup, program: String) -> impl Fn() -> String + use<> {
    let (Cluster { endpoints, pods, .. }, flags) = (setup.cluster().clone(), setup.flags.clone());
    let refusal = setup.refusal.clone();
    move || {
        let (program, flags, refusal) =
            (program.clone(), flags.to_inherit(), refusal.locked().clone());
        let (lacks_endpoints, lacks_pods) = (endpoints.is_forbidden(), pods.store.is_forbidden());
        json!(Description { program, flags, lacks_endpoints, lacks_pods, refusal }).to_string()
    }
}

/// What a command has taken over from the leader.
#[derive(Default)]
pub(super) struct Inheritance {
    arguments: Vec<String>,
    /// Why it has nothing, if that is for want of a read.
    failure: Option<Error>,
    /// The resources that the leader may not watch, if it has said so.
    unwatched: Option<Vec<&'static str>>,
    /// Why the leader has refused its latest cloud-config.
    pub refusal: Option<String>,
}

impl Inheritance {
    /// Whether the leader may watch EndpointSlices or pods, if that is known.
    pub fn watches(&self, resource: &str) -> Option<bool> {
        Some(!self.unwatched.as_ref()?.iter().any(|it| it.eq_ignore_ascii_case(resource)))
    }

    pub fn describe(&self) -> Option<String> {
        let failure = self.failure.as_ref().map(|error| format!("not known: {error}"));
        failure.or(Some(self.arguments.join(" ")).filter(|it| !it.is_empty()))
    }
}

/// Makes `setup`, of which nothing has started yet, like the leader's.
pub(super) async fn inherit(setup: &mut Setup, profile: &Profile) -> Result<Inheritance> {
    let program = profile.binary_name();
    let (name, found) = match find_lease(setup, profile).await {
        Ok(Some((name, lease))) => (name, Description::on(&lease, &program)),
        unfound => return Ok(Inheritance { failure: unfound.err(), ..Inheritance::default() }),
    };
    let is_known = found.is_some();
    let Description { flags: mut theirs, lacks_endpoints, lacks_pods, refusal, .. } =
        found.unwrap_or_default();
    let mut flags = setup.flags().clone();
    theirs.extend((name != flags.text(LEASE_FLAG)).then(|| (LEASE_FLAG.to_owned(), vec![name])));
    let arguments = flags.inherit(theirs).map_err(|error| {
        error.context("the leader's flags").remedy("give that flag, or --inherit-flags=false")
    })?;
    *setup = Setup::new(flags, setup.environment.clone(), setup.cluster().kube().clone());
    let mut unwatched = Vec::new();
    if lacks_endpoints {
        unwatched.push("endpointslices");
        setup.cluster().endpoints.slices.refuse();
    }
    if lacks_pods {
        unwatched.push("pods");
        setup.cluster().pods.store.refuse();
    }
    Ok(Inheritance { arguments, failure: None, unwatched: is_known.then_some(unwatched), refusal })
}

/// Unless a name is given, it also tries those that the charts give to a provider's own Lease. No
/// controller's role may list the Leases.
async fn find_lease(setup: &Setup, profile: &Profile) -> Result<Option<(String, Value)>> {
    let (program, default) = (profile.binary_name(), setup.flags().text(LEASE_FLAG));
    let mut names = vec![default.to_owned()];
    if !setup.flags().is_given(LEASE_FLAG) {
        names.extend([format!("{}-{default}", profile.name), program.clone()]);
    }
    let reads = timeout(PATIENCE, join_all(names.iter().map(|name| read_lease(setup, name)))).await;
    let reads = reads.map_err(|_| Error::transient("reading the Lease: there is no response"))?;
    let failure = reads.iter().find_map(|read| read.as_ref().err()).cloned();
    let leases = names.into_iter().zip(reads).filter_map(|(name, read)| Some((name, read.ok()??)));
    let best = leases.max_by_key(|(name, lease)| {
        let is_own = name != default || Description::on(lease, &program).is_some();
        (is_own, lease["spec"]["renewTime"].as_str().map(str::to_owned))
    });
    failure.filter(|_| best.is_none()).map_or(Ok(best), Err)
}

pub(super) async fn read_lease(setup: &Setup, name: &str) -> Result<Option<Value>> {
    let path = LEASES.path(setup.flags().text("leader-elect-resource-namespace"), name);
    setup.cluster().kube().get(&path).await.map_err(|error| error.context("reading the Lease"))
}
