//! A provider for bare-metal and edge clusters, which have no cloud API.
//!
//! Nodes are initialised from what their kubelets report and from an optional inventory.
//! LoadBalancer Services get addresses from optional pools, for kube-vip to announce.
//!
//! To build on it, add controllers to its [`App`](ccm_core::App), or call its
//! [`connect`](Provider::connect) from a provider of your own and add to the [`Cloud`] it returns.
//!
//! ```no_run
//! fn main() -> std::process::ExitCode {
//!     ccm_core::App::new(provider_darvaza::Darvaza::default()).run()
//! }
//! ```
#![allow(clippy::needless_doctest_main, reason = "the example is a whole program")]

mod config;
mod instances;
mod load_balancer;
mod pool;
mod quote;

use std::sync::Arc;

use ccm_core::{Cloud, Profile, Provider, Result, Setup, async_trait};

use crate::config::Config;
use crate::instances::Inventory;
use crate::load_balancer::{Allocator, KUBE_VIP_ADDRESSES, Pools};

/// The provider named `darvaza`.
#[derive(Default)]
pub struct Darvaza {
    /// Outlives a reload, so that an address just handed out stays taken.
    allocator: Arc<Allocator>,
}

#[async_trait]
impl Provider for Darvaza {
    fn profile(&self) -> Profile {
        Profile::new("darvaza", "darvaza")
            .with_version(env!("CARGO_PKG_VERSION"))
            .with_annotations(&[KUBE_VIP_ADDRESSES])
    }

    async fn connect(&self, setup: &Setup) -> Result<Cloud> {
        let Config { machines, pools } = setup.cloud_config(Config::parse)?.unwrap_or_default();
        let cluster = setup.cluster().clone();
        let cloud = Cloud::new()
            .with_scope("this cluster's own machines")
            .with_instances(Inventory { machines, cluster: cluster.clone() });
        if pools.is_empty() {
            return Ok(cloud);
        }
        Ok(cloud.with_load_balancers(Pools { pools, cluster, allocator: self.allocator.clone() }))
    }
}

#[cfg(test)]
mod tests {
    use ccm_core::testing::Harness;

    use super::*;

    pub(crate) fn block_on<T>(work: impl Future<Output = T>) -> T {
        tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(work)
    }

    /// A new process with this cloud-config.
    pub(crate) async fn connect(config: &str) -> Harness {
        let dir = sandbox::Scratch::new().unwrap();
        let flag =
            format!("--cloud-config={}", dir.write("cloud-config.yaml", config).unwrap().display());
        Harness::connect(&Darvaza::default(), &[flag], &[]).await.unwrap()
    }
}
