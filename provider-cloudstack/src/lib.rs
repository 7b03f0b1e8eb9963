//! The Kubernetes cloud controller manager for Apache CloudStack.
//!
//! It takes over the flags, cloud-config, Nodes and load balancers of
//! `apache/cloudstack-kubernetes-provider`, and of the provider that Kubernetes once had built in.

#![cfg_attr(not(test), warn(clippy::disallowed_methods, clippy::iter_over_hash_type))]

mod api;
mod config;
mod instances;
mod load_balancer;
mod routes;

use std::sync::Arc;

use ccm_core::{Cloud, Error, Profile, Provider, Result, Setup, Sharing, async_trait};

use crate::api::{Api, PortForward, Vpc};
use crate::config::Config;
use crate::instances::{Inventory, Machines};
use crate::load_balancer::{Balancers, Memory, annotations};

/// The provider, to be given to [`ccm_core::App`].
#[derive(Default)]
pub struct CloudStack {
    /// Kept here, so that what we know of addresses outlives a reload of the credentials.
    memory: Arc<Memory>,
}

#[async_trait]
impl Provider for CloudStack {
    fn profile(&self) -> Profile {
        Profile::new("external-cloudstack", "CloudStack")
            .with_binary_name("ccm-cloudstack")
            .with_alias("cloudstack")
            .with_annotations(annotations::ALL)
            .with_annotation_prefix(annotations::PREFIX)
            .with_ignored_annotations(annotations::IGNORED)
            .with_internal(annotations::INTERNAL)
            .with_named_addresses(annotations::KEEP_ALIASES)
            .with_sharing(Sharing::ByPort)
            .with_service_check(load_balancer::check)
            .without_ipv6()
    }

    async fn check_config(&self, setup: &Setup) -> Result<Option<Cloud>> {
        setup.cloud_config(Config::parse).map(|_| None)
    }

    async fn connect(&self, setup: &Setup) -> Result<Cloud> {
        let missing = || {
            Error::invalid("no cloud provider config given")
                .remedy("pass --cloud-config the path of an INI file")
        };
        let config = setup.cloud_config(Config::parse)?.ok_or_else(missing)?;
        let http = setup.http().accept_invalid_certificates(config.ssl_no_verify).build()?;
        let scope = config.endpoint.project.as_ref().map(|project| format!("project {project}"));
        let source = if config.endpoint.version.is_some() { ", as configured" } else { "" };
        let api = Arc::new(Api::new(http, config.endpoint));
        let inventory = Arc::new(Inventory::new(api.clone()));
        let (memory, nodes) = (self.memory.clone(), setup.cluster().nodes().clone());
        let balancers = Balancers::new(api.clone(), inventory.clone(), memory, nodes);
        let machines = Machines { api: api.clone(), inventory, region: config.region };
        let (forwarding, vpcs) = (api.clone(), api.clone());
        let routes = config.route_vpc.map(|vpc| routes::VpcRoutes { api: api.clone(), vpc });
        Ok(routes
            .into_iter()
            .fold(Cloud::new(), Cloud::with_routes)
            .with_scope(scope.as_deref().unwrap_or("the key's account"))
            .with_instances(machines)
            .with_load_balancers(balancers)
            .with_optional_check("CloudStack version", move || {
                let api = api.clone();
                async move { Ok(format!("{}{source}", api.version().await?)) }
            })
            .with_optional_check("Port forwarding", move || {
                let api = forwarding.clone();
                async move { api.probe::<PortForward>().await.map(|()| "can be listed".to_owned()) }
            })
            .with_optional_check("VPCs", move || {
                let api = vpcs.clone();
                async move { api.probe::<Vpc>().await.map(|()| "can be listed".to_owned()) }
            }))
    }
}

#[cfg(test)]
mod tests {
    //! What the unit tests share.

    use serde_json::{Value, json};

    /// The base name of [`service`].
    pub const BASE: &str = "a3f2b8c1e7d4a4e6b9c051a2b3c4d5e6";

    /// A Service with TCP port 80, and a merge patch applied.
    pub fn service(patch: Value) -> ccm_core::Service {
        let plain = json!({
            "metadata": {"name": "web", "namespace": "default", "uid": "3f2b8c1e-7d4a-4e6b-9c05-1a2b3c4d5e6f"},
            "spec": {"type": "LoadBalancer", "ports": [{"port": 80, "nodePort": 30080}]},
        });
        ccm_core::testing::service(sandbox::objects::merged(plain, patch))
    }
}
