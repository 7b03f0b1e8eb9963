//! Asks the API server whether the caller has each permission that the enabled controllers need.

use std::collections::BTreeMap;
use std::time::Duration;

use serde_json::{Value, json};

use super::finding::Finding;
use super::survey::{Survey, count, each};
use crate::controllers::service::{self, members};
use crate::{Cloud, Kube, Permission, Profile, Resource, Result, Service, election};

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

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Need {
    /// The ServiceAccount in `kube-system` that needs it, if not the caller.
    account: Option<&'static str>,
    resource: &'static str,
    verb: &'static str,
    group: &'static str,
    namespace: String,
    name: String,
}

/// Each need, with what is lost without it if it is optional.
#[derive(Default)]
struct Needs(BTreeMap<Need, Option<&'static str>>);

impl Needs {
    fn add(&mut self, permission: &Permission, account: Option<&'static str>) {
        self.add_on(permission, account, permission.namespace, permission.name);
    }

    fn add_on(
        &mut self,
        permission: &Permission,
        account: Option<&'static str>,
        namespace: &str,
        name: &str,
    ) {
        let Permission { verbs, group, resource, loss, .. } = *permission;
        for verb in verbs {
            // Watches always use the base identity, and a role cannot limit `create` to a name.
            let account = account.filter(|_| !["list", "watch"].contains(verb));
            let name = if *verb == "create" { "" } else { name };
            let need = Need {
                account,
                resource,
                verb,
                group,
                namespace: namespace.into(),
                name: name.into(),
            };
            self.0.entry(need).and_modify(|known| *known = known.and(loss)).or_insert(loss);
        }
    }
}

fn needs(survey: &Survey<'_>, profile: &Profile, cloud: Option<&Cloud>) -> Result<Needs> {
    let (flags, mut needs) = (survey.setup.flags(), Needs::default());
    let has_accounts = flags.boolean("use-service-account-credentials");
    for controller in survey
        .controllers
        .iter()
        .filter(|controller| cloud.is_none_or(|cloud| (controller.applies)(cloud, flags)))
    {
        let account = has_accounts.then_some(controller.client_name);
        controller
            .permissions
            .iter()
            .chain([&EVENTS])
            .for_each(|permission| needs.add(permission, account));
    }
    profile
        .permissions
        .iter()
        .chain(TOKENS.iter().filter(|_| has_accounts))
        .for_each(|permission| needs.add(permission, None));
    if cloud.is_some_and(|cloud| needs_endpoints(survey, cloud)) {
        needs.add(&members::WATCH_ENDPOINTS, None);
    }
    let mut lease = Permission::new(&["get", "create", "update"], "coordination.k8s.io", "leases");
    if election::Settings::from_flags(flags)?.is_none() {
        lease = lease.optional("the cluster's ID changes if default/kubernetes is made again");
    }
    let [namespace, name] =
        ["leader-elect-resource-namespace", "leader-elect-resource-name"].map(|it| flags.text(it));
    needs.add_on(&lease, None, namespace, name);
    Ok(needs)
}

/// Whether a Service needs them now, or the flags say that a later one will.
fn needs_endpoints(survey: &Survey<'_>, cloud: &Cloud) -> bool {
    let (cluster, Ok(planner)) = (survey.setup.cluster(), survey.planner(cloud)) else {
        return false;
    };
    let mut later = Service::default();
    later.spec.external_traffic_policy = "Local".into();
    let mut services = cluster.services().all();
    services.retain(|service| cluster.classes.covers(service));
    survey.runs(service::NAME, cloud)
        && services
            .iter()
            .map(|it| &**it)
            .chain([&later])
            .any(|it| planner.policy(it).needs_endpoints())
}

pub(super) async fn check(
    survey: &Survey<'_>,
    profile: &Profile,
    cloud: Option<&Cloud>,
) -> Vec<Finding> {
    const NAME: &str = "permissions";
    let needs = match needs(survey, profile, cloud) {
        Ok(needs) => needs.0,
        Err(error) => return vec![Finding::failed(NAME, error)],
    };
    // A review is a POST that stores nothing, so it may pass the fence.
    let (kube, total) =
        (survey.setup.cluster().kube().unrestricted(Duration::from_secs(10)), needs.len());
    let review = async |(need, loss): (Need, Option<&'static str>)| match (
        is_allowed(&kube, &need).await,
        loss,
    ) {
        (Ok(true), _) => None,
        (Ok(false), None) => {
            Some(Finding::failed(NAME, format!("{need}; add that to the controller's role")))
        }
        (Ok(false), Some(loss)) => {
            Some(Finding::warning(NAME, format!("{need}; without it, {loss}")))
        }
        (Err(error), _) => {
            Some(Finding::warning(NAME, format!("some could not be tested: {error}")))
        }
    };
    let mut findings: Vec<Finding> = each("Permissions", needs.into_iter().collect(), review)
        .await
        .into_iter()
        .flatten()
        .collect();
    findings.dedup();
    if findings.is_empty() {
        findings.push(Finding::ok(
            NAME,
            format!("this identity has all {} needed", count(total, "permission")),
        ));
    }
    findings
}

async fn is_allowed(kube: &Kube, need: &Need) -> Result<bool> {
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

impl std::fmt::Display for Need {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let who = self.account.map_or_else(
            || "this identity".to_owned(),
            |account| format!("ServiceAccount {account}"),
        );
        write!(f, "{who} may not {} {}", self.verb, self.resource)?;
        match (self.namespace.as_str(), self.name.as_str()) {
            ("", _) => Ok(()),
            (namespace, "") => write!(f, " in {namespace}"),
            (namespace, name) => write!(f, " {namespace}/{name}"),
        }
    }
}
