//! The cloud controller manager for STACKIT: servers become Nodes, Services get network load
//! balancers, and pod networks get routes.

#![cfg_attr(not(test), warn(clippy::disallowed_methods, clippy::iter_over_hash_type))]

mod api;
mod auth;
mod config;
#[cfg(test)]
mod fixtures;
mod instances;
mod load_balancer;
mod routes;

use std::sync::Arc;

use ccm_core::{Cloud, Error, Profile, Provider, Result, Setup, Sharing, async_trait};

use crate::api::{Project, transport};
use crate::config::Config;
use crate::instances::Servers;
use crate::load_balancer::{Balancers, RemoteWrite, annotations};

/// The STACKIT provider.
#[derive(Clone, Copy, Debug, Default)]
pub struct Stackit;

#[async_trait]
impl Provider for Stackit {
    fn profile(&self) -> Profile {
        Profile::new("stackit", "STACKIT")
            // The Go controller always listens there, and monitoring relies on it.
            .with_default("metrics-address", ":9090")
            .with_annotations(annotations::ALL)
            .with_annotation_prefix("lb.stackit.cloud/")
            .with_annotation_prefix("yawol.stackit.cloud/")
            .with_ignored_annotations(&annotations::UNSUPPORTED)
            .with_ignored_annotations(&[annotations::YAWOL_CLASS])
            .with_internal(annotations::INTERNAL)
            .with_named_addresses(&[])
            .with_sharing(Sharing::Never)
            .with_service_check(load_balancer::check)
            .without_ipv6()
            .with_metrics(transport::METRICS)
    }

    async fn check_config(&self, setup: &Setup) -> Result<Option<Cloud>> {
        setup.cloud_config(|text| Config::parse(text)?.check_load_balancer_settings()).map(|_| None)
    }

    async fn connect(&self, setup: &Setup) -> Result<Cloud> {
        let config = setup.cloud_config(Config::parse)?.ok_or_else(|| {
            Error::invalid("--cloud-config is missing")
                .remedy("give it a YAML file with the project, region and network")
        })?;
        for key in &config.unknown_keys {
            tracing::warn!("the cloud-config's key {key} is unknown, and has no effect");
        }
        config.warning.iter().for_each(|warning| tracing::warn!("{warning}"));
        let remote_write = RemoteWrite::from_environment(setup, &config.project_id);
        let scope = format!("project {} in {}", config.project_id, config.region);
        let project = Arc::new(Project::connect(setup, config)?);
        let servers = Servers::new(project.clone());
        let balancers = Balancers::new(project.clone(), servers.clone(), remote_write);
        let settings = balancers.check_settings().map(|()| "they are valid".to_owned());
        if let Err(error) = &settings {
            tracing::error!("load balancers cannot be created or edited: {error}");
        }
        let mut cloud = Cloud::new().with_scope(scope).with_instances(servers);
        if let Some(routes) = routes::PodRoutes::new(&project, setup.cluster_name()) {
            let (project, cluster) = (project.clone(), setup.cluster().clone());
            let check = move || routes::check_interfaces(project.clone(), cluster.clone());
            cloud = cloud.with_routes(routes).with_check("pod traffic", check);
        }
        let (authenticator, quota, groups) =
            (project.authenticator.clone(), project.clone(), project.clone());
        Ok(cloud
            .with_check("authentication", move || authenticator.clone().check())
            .with_check("load balancer settings", move || std::future::ready(settings.clone()))
            .with_check("load balancer API", move || project.clone().check())
            .with_optional_check("load balancer quota", move || quota.clone().check_quota())
            .with_optional_check("security groups", move || groups.clone().check_security_groups())
            .with_load_balancers(balancers))
    }
}
