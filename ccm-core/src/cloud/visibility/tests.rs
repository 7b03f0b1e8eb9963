use serde_json::json;

use super::*;
use crate::client::{Fence, KubeOptions};
use crate::testing::{Harness, node, service};
use crate::{
    Address, Assignment, Cloud, Effect, Instance, Kube, LoadBalancers, Metrics, Orphan, Outcome,
    Plan, Profile, Provider, Request, Run, Selection, Setup, Step, Write, async_trait,
};

/// Machines by name. A watch that has the machine `w1` is blind to what the listing holds.
struct Rack {
    listed: &'static [&'static str],
    is_watched: bool,
}

#[async_trait]
impl Instances for Rack {
    async fn lookup(&self, node: &Node, _: Freshness) -> Result<Presence> {
        let known = if self.is_watched { &["w1"] } else { self.listed };
        Ok(match node.provider_id() {
            Some(id) if !id.starts_with("rack://") => Presence::NotOurs,
            _ if known.contains(&node.name()) => Instance::new("", node.name()).into(),
            _ => Presence::Unlisted,
        })
    }

    async fn list(&self) -> Result<Vec<Instance>> {
        Ok(self.listed.iter().map(|name| Instance::new("", *name)).collect())
    }

    fn is_watched(&self) -> bool {
        self.is_watched
    }
}

#[tokio::test]
async fn an_address_is_lost_only_while_the_cloud_shows_a_machine_that_may_be_ours() {
    let served = service(json!({"status": {"loadBalancer": {"ingress": [{"ip": "192.0.2.1"}]}}}));
    let kube = Kube::absent("", KubeOptions::new(&Metrics::default(), &Fence::opened()));
    // The last two say whether the Service may lose its address, and whether an orphan may go.
    for (id, listed, is_watched, expected) in [
        (Some("rack://1"), &["w1"][..], false, [true, true]),
        (Some("rack://1"), &["other"], false, [false, false]),
        (Some("rke2://w1"), &["w1"], false, [true, true]),
        (Some("rke2://w1"), &["other"], false, [false, true]),
        (None, &["other"], false, [true, true]),
        (None, &[], false, [false, true]),
        (Some("rack://1"), &["w1"], true, [true, true]),
        (Some("rack://1"), &[], true, [false, true]),
    ] {
        let (rack, nodes) = (Rack { listed, is_watched }, Store::new(&kube, Selection::all()));
        nodes.fill(
            id.map(|id| node(json!({"metadata": {"name": "w1"}, "spec": {"providerID": id}}))),
        );
        for (service, is_allowed) in [Some(&served), None].into_iter().zip(expected) {
            let result =
                Visibility::default().before_loss(&rack, &nodes, service, Instant::now()).await;
            assert_eq!(result, is_allowed.then_some(()).ok_or_else(hidden), "{id:?} in {listed:?}");
        }
    }
}

/// A cloud with no machines, which shows the load balancers of the Services with these names.
#[derive(Clone)]
struct Appliance(&'static [&'static str]);

#[async_trait]
impl Provider for Appliance {
    fn profile(&self) -> Profile {
        Profile::new("appliance", "an appliance")
    }

    async fn connect(&self, _: &Setup) -> Result<Cloud> {
        Ok(Cloud::new().with_load_balancers(self.clone()))
    }
}

#[async_trait]
impl LoadBalancers for Appliance {
    type Observed = bool;
    type Operation = ();

    async fn observe(&self, request: &Request<'_>) -> Result<bool> {
        Ok(request.goal.service().is_some_and(|it| self.0.contains(&it.metadata.name.as_str())))
    }

    fn addresses(&self, _: &Request<'_>, _: &bool) -> Vec<Address> {
        Vec::new()
    }

    fn plan(&self, _: &Request<'_>, exists: bool, _: &Assignment) -> Result<Plan<()>> {
        let write = Write::new(Effect::Releases, Step::delete("load balancer", "delete it"), ());
        Ok(Plan::new(Outcome::Removed).then(exists.then_some(write)))
    }

    async fn execute(&self, (): (), _: &mut Run) -> Result<()> {
        Ok(())
    }

    async fn inventory(&self, _: &[Arc<Service>]) -> Result<Vec<Orphan>> {
        Ok(Vec::new())
    }
}

#[tokio::test]
async fn with_no_machines_a_finalizer_goes_only_while_another_load_balancer_shows() -> Result<()> {
    let served = |name: &str| {
        let status = json!({"loadBalancer": {"ingress": [{"ip": "192.0.2.1"}]}});
        service(
            json!({"metadata": {"name": name}, "spec": {"type": "LoadBalancer"}, "status": status}),
        )
    };
    for (services, shown, is_removed) in [
        (&["web", "api"][..], &["api"][..], true),
        (&["web", "api"], &[], false),
        (&["web"], &[], true),
    ] {
        let harness = Harness::connect(&Appliance(shown), &[""; 0], &[]).await?;
        harness.set_cluster(&[], &Vec::from_iter(services.iter().map(|name| served(name))));
        let outcome = harness.delete(&mut served("web")).await.outcome;
        let outcome = outcome.map_err(|error| error.has_reason(HIDDEN_REASON));
        assert_eq!(outcome, if is_removed { Ok(Outcome::Removed) } else { Err(true) }, "{shown:?}");
    }
    Ok(())
}
