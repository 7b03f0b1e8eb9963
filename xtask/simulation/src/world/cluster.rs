//! One cluster: its API server, the controllers' way to it, and what its users remember.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result};
use sandbox::{ApiServer, ControlPlane, Server, Traffic, kubeconfig};
use serde_json::{Value, json};
use tokio::time::Instant;

use super::injector::Injector;
use super::replicas::Replica;
use crate::keys::key_of;
use crate::oracle::is_workload;
use crate::script::{Feature, Key, Setup, Side};

/// The charts grant this, and the Go controllers' roles do not. The subject is yet to be added.
const WATCH_ENDPOINTS: &str = "
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: watch-endpoints}
rules:
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch]}
  - {apiGroups: [''], resources: [pods], verbs: [list, watch]}
  - {apiGroups: [''], resources: [pods/status], verbs: [patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: watch-endpoints}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: watch-endpoints}
";

pub struct Cluster {
    pub plane: ControlPlane,
    pub api: ApiServer,
    /// The controllers' requests to the API server.
    pub traffic: Traffic,
    pub kubeconfig: String,
    pub replicas: Vec<Replica>,
    /// Each Service as it was when it was last Ready, for a restore.
    pub saved: BTreeMap<String, Value>,
    /// The numbers of the Nodes on which each Service has pods.
    pub pods: BTreeMap<Key, Vec<u8>>,
    pub backed_up_at: Option<Instant>,
    _gateway: Server,
}

impl Cluster {
    pub async fn start(
        plane: ControlPlane,
        setup: &Setup,
        rbac: &str,
        injector: &Injector,
    ) -> Result<Self> {
        let mut identity = plane.identity(rbac).await?;
        if setup.has(Feature::Endpoints) {
            let (name, namespace) = (&identity.name, &identity.namespace);
            let subject = json!({"kind": "ServiceAccount", "name": name, "namespace": namespace});
            identity =
                plane.identity(&format!("{rbac}{WATCH_ENDPOINTS}subjects: [{subject}]")).await?;
        }
        let traffic = Traffic::default();
        injector.guard(&traffic, Side::ApiServer);
        let gateway = plane.serve_behind(&traffic).await?;
        let authority = gateway.ca_pem().unwrap_or_default();
        let replicas = 1 + usize::from(setup.has(Feature::TwoReplicas));
        Ok(Self {
            api: plane.model().context("the control plane is not in memory")?.clone(),
            plane,
            traffic,
            kubeconfig: kubeconfig(&gateway.url(), authority, &identity.token, &identity.namespace),
            replicas: std::iter::repeat_with(Replica::default).take(replicas).collect(),
            saved: BTreeMap::new(),
            pods: BTreeMap::new(),
            backed_up_at: None,
            _gateway: gateway,
        })
    }

    /// Those of the workload.
    pub fn services(&self) -> Vec<Arc<Value>> {
        let mut services = self.api.objects("services");
        services.retain(|service| is_workload(service));
        services
    }

    pub fn service(&self, key: &str) -> Option<Arc<Value>> {
        self.services().into_iter().find(|service| key_of(service) == key)
    }

    pub fn node(&self, name: &str) -> Option<Arc<Value>> {
        self.api.objects("nodes").into_iter().find(|node| node["metadata"]["name"] == name)
    }

    pub fn back_up(&mut self) -> Result<()> {
        self.backed_up_at = Some(Instant::now());
        self.plane.back_up()
    }
}
