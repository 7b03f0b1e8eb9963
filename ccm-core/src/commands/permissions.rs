//! Asks the API server whether the caller has each permission that the enabled controllers need.

use std::collections::BTreeMap;
use std::time::Duration;

use serde_json::{Value, json};

use super::finding::Findings;
use super::survey::{Survey, count, each};
use crate::controllers::service::{self, members};
use crate::{Kube, Permission, Resource, Result, Service, election};

pub(super) const CHECK: &str = "permissions";
const GROUP: &str = "authorization.k8s.io";
const OWN_REVIEWS: Resource =
    Resource::new(GROUP, "v1", "SelfSubjectAccessReview", "selfsubjectaccessreviews");
const REVIEWS: Resource = Resource::new(GROUP, "v1", "SubjectAccessReview", "subjectaccessreviews");
const EVENTS: Permission =
    Permission::new(&["create", "patch"], "", "events").optional("no events are written");
const TOKENS: [Permission; 2] = [
    Permission::new(&["get", "create"], "", "serviceaccounts").on("kube-system", ""),
    Permission::new(&["create"], "", "serviceaccounts/token").on("kube-system", ""),
];

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Need<'a> {
    /// The ServiceAccount in `kube-system` that needs it, if not the caller.
    account: Option<&'a str>,
    resource: &'a str,
    verb: &'a str,
    group: &'a str,
    namespace: &'a str,
    name: &'a str,
}

/// Each need, with what is lost without it if it is optional.
type Needs<'a> = BTreeMap<Need<'a>, Option<&'a str>>;

fn needs<'a>(survey: &'a Survey) -> Result<Needs<'a>> {
    let (flags, mut needs) = (survey.flags(), Needs::new());
    let mut add = |it: &Permission, account: Option<&'a str>, namespace, name| {
        for &verb in it.verbs {
            // Watches always use the base identity, and a role cannot limit `create` to a name.
            let account = account.filter(|_| !["list", "watch"].contains(&verb));
            let name = if verb == "create" { "" } else { name };
            let need =
                Need { account, resource: it.resource, verb, group: it.group, namespace, name };
            needs.entry(need).and_modify(|loss| *loss = loss.and(it.loss)).or_insert(it.loss);
        }
    };
    let has_accounts = flags.boolean("use-service-account-credentials");
    for controller in &survey.controllers {
        for it in controller.permissions.iter().chain([&EVENTS]) {
            add(it, has_accounts.then_some(controller.client_name), it.namespace, it.name);
        }
    }
    let endpoints = needs_endpoints(survey).then_some(&members::WATCH_ENDPOINTS);
    let has_gate = flags.boolean("readiness-gate") && survey.runs(service::NAME);
    let pods = service::gate::PERMISSIONS.iter().filter(|_| has_gate);
    let tokens = TOKENS.iter().filter(|_| has_accounts);
    for it in survey.cloud.profile.permissions.iter().chain(tokens).chain(endpoints).chain(pods) {
        add(it, None, it.namespace, it.name);
    }
    let mut lease = Permission::new(&["get", "create", "update"], "coordination.k8s.io", "leases");
    if election::Settings::from_flags(flags)?.is_none() {
        lease = lease.optional("the cluster's ID changes if default/kubernetes is made again");
    }
    let namespace = flags.text("leader-elect-resource-namespace");
    add(&lease, None, namespace, flags.text("leader-elect-resource-name"));
    Ok(needs)
}

/// Whether a Service needs them now, or the flags say that a later one will.
fn needs_endpoints(survey: &Survey) -> bool {
    let (cluster, Ok(planner)) = (survey.cluster(), survey.planner()) else { return false };
    let mut later = Service::default();
    later.spec.external_traffic_policy = "Local".into();
    let mut services = cluster.services().all();
    services.retain(|service| cluster.classes.covers(service));
    services.push(later.into());
    survey.runs(service::NAME) && services.iter().any(|it| planner.policy(it).needs_endpoints())
}

pub(super) async fn check(survey: &Survey, found: &mut Findings) -> Result<String> {
    let needs = needs(survey)?;
    // A review is a POST that stores nothing, so it may pass the fence.
    let kube = survey.cluster().kube().unrestricted(Duration::from_secs(10));
    let reviews = each("Permissions", needs.keys().collect(), async |it| allows(&kube, it).await);
    for ((need, loss), is_allowed) in needs.iter().zip(reviews.await) {
        let Need { verb, resource, .. } = need;
        let is_lacking = *verb == "watch" && survey.inheritance.watches(resource) == Some(false);
        match (is_allowed, loss) {
            (Ok(true), Some(loss)) if is_lacking => found
                .warn(CHECK, format!("the leader may not watch {resource}; without it, {loss}")),
            (Ok(true), _) => {}
            (Ok(false), None) => {
                found.fail(CHECK, format!("{need}; add that to the controller's role"))
            }
            (Ok(false), Some(loss)) => found.warn(CHECK, format!("{need}; without it, {loss}")),
            (Err(error), _) => found.warn(CHECK, format!("some could not be tested: {error}")),
        }
    }
    Ok(format!("this identity has all {} needed", count(needs.len(), "permission")))
}

async fn allows(kube: &Kube, need: &Need<'_>) -> Result<bool> {
    let Need { account, resource, verb, group, namespace, name } = need;
    let (resource, subresource) = resource.split_once('/').unwrap_or((resource, ""));
    let attributes = json!({"verb": verb, "group": group, "resource": resource, "subresource": subresource, "namespace": namespace, "name": name});
    let mut spec = json!({"resourceAttributes": attributes});
    if let Some(account) = account {
        spec["user"] = json!(format!("system:serviceaccount:kube-system:{account}"));
        spec["groups"] = json!([
            "system:serviceaccounts",
            "system:serviceaccounts:kube-system",
            "system:authenticated"
        ]);
    }
    let kind = if account.is_some() { REVIEWS } else { OWN_REVIEWS };
    let review: Value = kube.create(&kind.path("", ""), &json!({"spec": spec})).await?;
    Ok(review["status"]["allowed"] == true)
}

impl std::fmt::Display for Need<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let who = self.account.map_or("this identity".into(), |it| format!("ServiceAccount {it}"));
        write!(f, "{who} may not {} {}", self.verb, self.resource)?;
        match (self.namespace, self.name) {
            ("", _) => Ok(()),
            (namespace, "") => write!(f, " in {namespace}"),
            (namespace, name) => write!(f, " {namespace}/{name}"),
        }
    }
}
