//! With no pool, the service controller does not run and every Service is left to others. Those
//! that we served while there was one must still be able to go.

use std::time::Duration;

use ccm_core::serde_json::{Value, json};
use ccm_core::{Cluster, Patch, Selection, Service, Store};

use super::annotations::HANDLED_REQUEST;
use super::history::take_back;

const FINALIZER: &str = "service.kubernetes.io/load-balancer-cleanup";
const PERIOD: Duration = Duration::from_secs(1);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(30);
const DUE: &str = "due";

/// It never returns.
pub(crate) async fn let_services_go(cluster: Cluster) {
    // A controller that only ever had Nodes needs no right to Services.
    let services = Store::<Service>::new(cluster.kube(), Selection::all().optional());
    let due = services.index(|service| Vec::from_iter(is_due(service).then(|| DUE.to_owned())));
    services.ready().await;
    loop {
        for service in due.find(DUE).into_iter().filter(|it| cluster.may_let_go(it)) {
            let patch = json!({
                "metadata": {
                    "$deleteFromPrimitiveList/finalizers": [FINALIZER],
                    "annotations": Value::from_iter(take_back(&service).0),
                },
                "status": {"conditions": [{"type": "LoadBalancerReady", "$patch": "delete"}]},
            });
            if let Err(error) = services.patch_status(&service, Patch::Strategic(patch)).await
                && !error.is_not_found()
            {
                tracing::warn!(object = service.key(), "removing the finalizer: {error}");
                tokio::time::sleep(PAUSE_AFTER_FAILURE).await;
            }
        }
        tokio::time::sleep(PERIOD).await;
    }
}

fn is_due(service: &Service) -> bool {
    let meta = &service.metadata;
    HANDLED_REQUEST.get(meta).is_some()
        && meta.finalizers.iter().any(|finalizer| finalizer == FINALIZER)
        && (meta.is_terminating() || !service.is_load_balancer())
}
