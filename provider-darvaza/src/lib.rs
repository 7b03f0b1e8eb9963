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
#![cfg_attr(not(test), warn(clippy::disallowed_methods, clippy::iter_over_hash_type))]

mod config;
mod import;
mod instances;
mod load_balancer;
mod pool;
mod quote;

use std::sync::Arc;

use ccm_core::kube_vip::{self, KubeVip};
use ccm_core::{Cloud, Flag, Profile, Provider, Result, Service, Setup, async_trait};

use crate::config::Config;
use crate::instances::Inventory;
use crate::load_balancer::{Allocator, Pools, annotations, history, kept, retirement, usage};

const WAIT_FOR_KUBE_VIP: &str = "wait-for-kube-vip";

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
            .with_flags(&[Flag::boolean(
                WAIT_FOR_KUBE_VIP,
                "false",
                "Leave the status to kube-vip, and call a Service ready only once a Node announces it. --kube-vip-election=service implies it",
            )
            .inherited()])
            .with_flags(kube_vip::FLAGS)
            .with_command("import", "Print a cloud-config with the pools of MetalLB or of kube-vip's cloud provider")
            .with_annotations(annotations::ALL)
            .with_annotations(kube_vip::ANNOTATIONS)
            .with_annotation_prefix("metallb.io/")
            .with_annotation_prefix("metallb.universe.tf/")
            .with_ignored_annotations(annotations::IGNORED)
            .with_address_pools()
            .with_source_ranges_by_proxy()
            .with_named_addresses(&[])
            .with_service_check(load_balancer::check)
            .with_metrics(usage::METRICS)
            .with_permissions(kept::PERMISSIONS)
    }

    async fn check_config(&self, setup: &Setup) -> Result<Option<Cloud>> {
        self.connect(setup).await.map(Some)
    }

    async fn connect(&self, setup: &Setup) -> Result<Cloud> {
        let Config { machines, pools, node_selector } =
            setup.cloud_config(Config::parse)?.unwrap_or_default();
        let cluster = setup.cluster().clone();
        let cloud = Cloud::new()
            .with_scope("this cluster's own machines")
            .with_instances(Inventory { machines, node_selector, cluster: cluster.clone() });
        let allocator = self.allocator.clone();
        // With no pool, the Services' owners choose their addresses.
        let is_given: fn(&Service) -> bool =
            if pools.is_empty() { |_| true } else { history::is_given };
        let kube_vip = KubeVip::new(setup, is_given)?;
        let waits_for_kube_vip = setup.flags().boolean(WAIT_FOR_KUBE_VIP) || kube_vip.elects();
        let pools = Pools { pools: pools.into(), cluster, allocator, kube_vip, waits_for_kube_vip };
        let mut cloud = cloud.with_task(usage::report(pools.clone(), setup.metrics().clone()));
        if waits_for_kube_vip {
            cloud = cloud.with_service_task(pools.kube_vip.clone().run());
        }
        if pools.pools.is_empty() {
            return Ok(cloud.with_service_task(retirement::let_services_go(pools.cluster)));
        }
        let checked = pools.clone();
        Ok(cloud
            .with_service_task(pools.clone().follow())
            .with_service_task(pools.clone().guard_records())
            .with_optional_check("pools", move || usage::check(checked.clone()))
            .with_load_balancers(pools))
    }

    async fn run_command(&self, _name: &str, setup: &Setup) -> Result<String> {
        import::run(setup.cluster()).await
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
