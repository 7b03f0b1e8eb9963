//! Pod routes, as the static routes of a VPC.

use std::sync::Arc;

use ccm_core::{Error, Result, Route, Routes, async_trait, await_job};

use crate::api::{self, Api, Queued, StaticRoute, Version};

/// From here on a route can lead to an address.
const NEXT_HOPS: Version = Version(4, 21, 0);
/// Clouds hold it, so it never changes.
const CLUSTER_TAG: &str = "ccm.k8s.rs/cluster-id";

pub struct VpcRoutes {
    pub api: Arc<Api>,
    pub vpc: String,
}

impl VpcRoutes {
    async fn tag(&self, id: &str, cluster_id: &str) -> Result<Queued> {
        let route = [("resourcetype", "StaticRoute"), ("resourceids", id)];
        let tag = [("tags[0].key", CLUSTER_TAG), ("tags[0].value", cluster_id)];
        self.api.submit("createTags", &[route, tag].concat()).await
    }

    async fn finish(&self, Queued { job, .. }: Queued) -> Result<()> {
        await_job(|| self.api.poll(&job)).await?
    }
}

#[async_trait]
impl Routes for VpcRoutes {
    async fn list(&self) -> Result<Vec<Route>> {
        let version = self.api.version().await?;
        if version < NEXT_HOPS {
            let remedy =
                format!("upgrade to {NEXT_HOPS}, or remove route-vpc-id from the cloud-config");
            let problem = format!("CloudStack {version} cannot route to a Node");
            return Err(Error::invalid(problem).remedy(remedy));
        }
        let read = |StaticRoute { id, cidr, nexthop, state, tags }| {
            let mut route = Route::new(id, cidr, "");
            route.next_hop = nexthop.parse().ok();
            let mark = tags.into_iter().find(|tag| tag.key == CLUSTER_TAG);
            route.cluster_id = mark.unwrap_or_default().value;
            // Only a route with our mark can be replaced, so one that has none is marked first.
            route.is_blackhole = route.next_hop.is_none()
                || [api::DELETING, "Revoke"].contains(&state.as_str())
                || (state == api::UNAPPLIED && !route.cluster_id.is_empty());
            route
        };
        Ok(self.api.list(&[("vpcid", &self.vpc)]).await?.into_iter().map(read).collect())
    }

    async fn create(&self, route: &Route) -> Result<()> {
        let Some(hop) = route.next_hop.filter(|hop| hop.is_ipv4()).map(|hop| hop.to_string())
        else {
            return Err(Error::invalid("a VPC's static routes are for IPv4 only"));
        };
        let parameters =
            [("vpcid", self.vpc.as_str()), ("cidr", &route.destination), ("nexthop", &hop)];
        let created = self.api.create("createStaticRoute", &parameters).await?;
        // The record is there already. Tagging it at once leaves a crash the least time.
        let tagged = self.tag(&created.id, &route.cluster_id).await?;
        self.finish(created).await?;
        self.finish(tagged).await
    }

    async fn delete(&self, route: &Route) -> Result<()> {
        match self.api.submit("deleteStaticRoute", &[("id", &route.name)]).await {
            Ok(queued) => self.finish(queued).await,
            Err(error) if self.api.is_gone::<StaticRoute>(&route.name, &error).await? => Ok(()),
            Err(error) => Err(error),
        }
    }

    fn is_shared(&self) -> bool {
        true
    }

    async fn mark(&self, route: &Route) -> Result<()> {
        self.finish(self.tag(&route.name, &route.cluster_id).await?).await?;
        match self.api.get::<StaticRoute>(&route.name, &[]).await? {
            Some(it) if it.state == api::UNAPPLIED => {
                Err(Error::transient("the route never reached the router, and will be replaced"))
            }
            _ => Ok(()),
        }
    }
}
