//! Acme's route table, whose routes lead to addresses.

use ccm_core::{Error, Result, Route, Routes, async_trait};

use super::api::{Api, Hop};

#[async_trait]
impl Routes for Api {
    async fn list(&self) -> Result<Vec<Route>> {
        let route = |hop: Hop| {
            let mut route = Route::new(hop.id, hop.cidr, hop.server);
            route.next_hop = hop.ip.parse().ok();
            route.is_blackhole = hop.ip.is_empty();
            route
        };
        Ok(self.hops().await?.into_iter().map(route).collect())
    }

    async fn create(&self, route: &Route) -> Result<()> {
        let ip = route.next_hop.ok_or_else(|| Error::transient("the Node has no address yet"))?;
        let (cidr, server) = (route.destination.clone(), route.node.clone());
        self.create_hop(&Hop { id: String::new(), cidr, server, ip: ip.to_string() }).await
    }

    async fn delete(&self, route: &Route) -> Result<()> {
        self.delete_hop(&route.name).await
    }
}
