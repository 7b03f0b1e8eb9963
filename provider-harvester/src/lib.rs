//! The Kubernetes cloud controller manager for [Harvester](https://harvesterhci.io).
//!
//! Harvester's API is itself Kubernetes, so this provider polls nothing: it watches one namespace's
//! VMs and load balancers, and wakes the Node or Service that a change concerns.

#![cfg_attr(not(test), warn(clippy::disallowed_methods, clippy::iter_over_hash_type))]

mod api;
mod config;
#[cfg(test)]
mod fixtures;
#[cfg(test)]
mod fuzz;
mod instances;
mod load_balancer;
mod network_mapping;

use std::sync::Arc;

use async_trait::async_trait;
use ccm_core::kube_vip::{self, KubeVip};
use ccm_core::{Cloud, Profile, Provider, Result, Setup};

use crate::api::Host;
use crate::config::Config;
use crate::instances::Machines;
use crate::load_balancer::Balancers;
use crate::network_mapping::NetworkMapping;

/// The Harvester provider, for [`ccm_core::App`].
#[derive(Clone, Copy, Debug, Default)]
pub struct Harvester;

#[async_trait]
impl Provider for Harvester {
    fn profile(&self) -> Profile {
        Profile::new("harvester", "Harvester")
            .with_flags(config::FLAGS)
            .with_flags(kube_vip::FLAGS)
            .with_help_on_error("show-full-help-on-error")
            .with_default("cloud-provider", "harvester")
            .with_default("authentication-skip-lookup", "true")
            .with_annotations(load_balancer::annotations::ANNOTATIONS)
            .with_annotations(kube_vip::ANNOTATIONS)
            .with_annotations(&[instances::HIDDEN_IPS])
            .with_annotation_prefix(load_balancer::annotations::PREFIX)
            .with_address_pools()
            .with_source_ranges_by_proxy()
            .with_named_addresses(&[])
            .with_service_check(load_balancer::check)
            .without_ipv6()
            .with_permissions(network_mapping::PERMISSIONS)
    }

    async fn check_config(&self, setup: &Setup) -> Result<Option<Cloud>> {
        Config::from_setup(setup)?;
        setup.kube_from_cloud_config().await.map(|_| None)
    }

    async fn connect(&self, setup: &Setup) -> Result<Cloud> {
        let config = Arc::new(Config::from_setup(setup)?);
        let kube = setup.kube_from_cloud_config().await?;
        let cloud = kube.token_expiry().into_iter().fold(Cloud::new(), Cloud::with_expiry);
        let host = Host::new(kube);
        let mapping = NetworkMapping::new(setup.cluster().kube());
        let machines = Machines::new(&config, &host, setup.cluster());
        let kube_vip = KubeVip::new(setup, load_balancer::is_given)?;
        let balancers = Balancers::new(&config, &host, setup.cluster(), &mapping, kube_vip);
        let diagnosed = balancers.clone();
        // The server is no part of the scope, so that a reload may follow Harvester to a new address.
        Ok(cloud
            .with_scope(format!("namespace {}", host.namespace()))
            .with_task(machines.clone().follow_vms())
            .with_service_task(balancers.clone().run())
            .with_task(mapping.maintain(config, host))
            .with_check("load balancers", move || diagnosed.clone().diagnose())
            .with_instances(machines)
            .with_load_balancers(balancers))
    }
}
