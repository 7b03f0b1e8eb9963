//! The cloud provider for Rancher 1.x (Cattle): hosts as instances, HAProxy services as load balancers.
//!
//! Rancher 1.6 is end-of-life, and Rancher 2 has another API that this crate does not speak.

#![cfg_attr(not(test), warn(clippy::disallowed_methods, clippy::iter_over_hash_type))]

mod api;
mod config;
mod instances;
mod load_balancer;

use std::sync::Arc;

use ccm_core::{Cloud, Profile, Provider, Result, Setup, async_trait};

use crate::api::Cattle;
use crate::config::Config;
use crate::instances::HostInstances;
use crate::instances::hosts::Hosts;
use crate::instances::metadata::Metadata;
use crate::load_balancer::Balancers;

/// The provider, to be given to [`ccm_core::App`].
#[derive(Default)]
pub struct Rancher {
    shared: Arc<load_balancer::Shared>,
}

#[async_trait]
impl Provider for Rancher {
    fn profile(&self) -> Profile {
        // The Go controller predates that look-up, so its role does not allow it.
        Profile::new("rancher", "Rancher 1.x")
            .with_default("authentication-skip-lookup", "true")
            .with_service_check(load_balancer::check)
            .without_ipv6()
    }

    async fn check_config(&self, setup: &Setup) -> Result<Option<Cloud>> {
        Config::load(setup).map(|_| None)
    }

    async fn connect(&self, setup: &Setup) -> Result<Cloud> {
        let config = Config::load(setup)?;
        let cattle = Arc::new(Cattle::discover(setup.http().build()?, &config).await?);
        let hosts = Arc::new(Hosts::new(cattle.clone()));
        let metadata = Metadata::new(setup, &config)?.map(Arc::new);
        let (shared, cluster) = (self.shared.clone(), setup.cluster().clone());
        let cloud = Cloud::new()
            .with_scope(cattle.scope())
            .with_instances(HostInstances { hosts: hosts.clone(), metadata: metadata.clone() })
            .with_task(load_balancer::follow_moves(hosts.clone(), shared.clone(), cluster.clone()))
            .with_check("environment", with(&hosts, Hosts::check))
            .with_check("role", with(&cattle, Cattle::check_role))
            .with_optional_check("balancer image", with(&cattle, Cattle::balancer_image))
            .with_load_balancers(Balancers { cattle, hosts: hosts.clone(), shared, config });
        let Some(metadata) = metadata else { return Ok(cloud) };
        Ok(cloud
            .with_optional_check("metadata", with(&metadata, Metadata::check))
            .with_task(metadata.watch(hosts, cluster)))
    }
}

/// A check that gets its own handle on `subject` each time it runs.
fn with<T, F>(subject: &Arc<T>, check: fn(Arc<T>) -> F) -> impl Fn() -> F + use<T, F> {
    let subject = subject.clone();
    move || check(subject.clone())
}
