//! The cloud provider for Rancher 1.x (Cattle): hosts as instances, HAProxy services as load balancers.
//!
//! Rancher 1.6 is end-of-life, and Rancher 2 has another API that this crate does not speak.

#![cfg_attr(not(test), warn(clippy::disallowed_methods, clippy::iter_over_hash_type))]

mod api;
mod config;
mod instances;
mod load_balancer;

use std::sync::Arc;

use async_trait::async_trait;
use ccm_core::{Cloud, Profile, Provider, Result, Setup};
use tokio::time::Instant;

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

    async fn connect(&self, setup: &Setup) -> Result<Cloud> {
        let config = Config::load(setup)?;
        let cattle = Arc::new(Cattle::discover(setup.http().build()?, &config).await?);
        let hosts = Arc::new(Hosts::new(cattle.clone()));
        let metadata = match config.metadata_url {
            Some(url) => Some(Arc::new(Metadata::new(
                setup.http().without_proxy().build()?,
                url,
                config.request_timeout,
            ))),
            None => None,
        };
        let cloud = Cloud::new()
            .with_scope(cattle.scope())
            .with_instances(HostInstances { hosts: hosts.clone(), metadata: metadata.clone() })
            .with_load_balancers(Balancers {
                cattle: cattle.clone(),
                hosts: hosts.clone(),
                shared: self.shared.clone(),
                timeout: config.balancer_timeout,
            })
            .with_check("environment", with(&hosts, has_hosts))
            .with_task(load_balancer::follow_moves(
                hosts.clone(),
                self.shared.clone(),
                setup.cluster().clone(),
            ))
            .with_check("role", with(&cattle, may_write))
            .with_optional_check(
                "balancer image",
                with(&cattle, |cattle| async move { Balancers::image(&cattle).await }),
            );
        let Some(metadata) = metadata else { return Ok(cloud) };
        Ok(cloud
            .with_optional_check(
                "metadata",
                with(&metadata, |it| async move { it.describe_own_host().await }),
            )
            .with_task(metadata.watch(hosts, setup.cluster().clone())))
    }
}

async fn has_hosts(hosts: Arc<Hosts>) -> Result<String> {
    let listing = hosts.since(Instant::now()).await?;
    hosts.require_any(&listing).map(|()| "the key sees its hosts".to_owned())
}

async fn may_write(cattle: Arc<Cattle>) -> Result<String> {
    cattle.require_write_access().map(|()| "the key may create balancers".to_owned())
}

/// A check that gets its own handle on `subject` each time it runs.
fn with<T, F>(subject: &Arc<T>, check: fn(Arc<T>) -> F) -> impl Fn() -> F + use<T, F> {
    let subject = subject.clone();
    move || check(subject.clone())
}
