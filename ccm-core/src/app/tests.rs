use std::sync::{Arc, Mutex};
use std::time::Duration;

use sandbox::{ControlPlane, Run, objects};
use serde_json::json;
use tokio::time::sleep;

use crate::testing::Host;
use crate::{App, Cloud, Locked, Profile, Provider, Result, Setup, async_trait};

/// Its task records the Services that it may let go.
#[derive(Clone, Default)]
struct Collector(Arc<Mutex<Vec<String>>>);

#[async_trait]
impl Provider for Collector {
    fn profile(&self) -> Profile {
        Profile::new("collector", "a collector")
    }

    async fn connect(&self, setup: &Setup) -> Result<Cloud> {
        let (cluster, names) = (setup.cluster().clone(), self.0.clone());
        Ok(Cloud::new().with_service_task(async move {
            cluster.services().ready().await;
            let mut services = cluster.services().all();
            services.retain(|it| it.is_load_balancer() && cluster.may_let_go(it));
            names.locked().extend(services.iter().map(|it| it.metadata.name.clone()));
        }))
    }
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_service_task_obeys_the_controllers_flag_the_class_and_a_pause() -> anyhow::Result<()> {
    let (run, cluster) = (Run::begin(), ControlPlane::in_memory()?);
    let host = Host::new(run.network(), sandbox::now());
    let kubeconfig =
        sandbox::kubeconfig(cluster.url(), cluster.ca_pem(), cluster.admin_token(), "default");
    host.write_file("/kubeconfig", kubeconfig);
    for (name, patch) in [
        ("ours", json!({})),
        ("paused", json!({"metadata": {"annotations": {"ccm.k8s.rs/paused": "true"}}})),
        ("theirs", json!({"spec": {"loadBalancerClass": "example.com/other"}})),
    ] {
        cluster.add_service(&objects::merged(objects::service(name), patch)).await?;
    }
    for (flag, expected) in [("--controllers=*,-service", &[][..]), ("--controllers=*", &["ours"])]
    {
        let collector = Collector::default();
        let flags = ["--kubeconfig=/kubeconfig", "--leader-elect=false", flag];
        let controller = host.start(App::new(collector.clone()), flags);
        sleep(Duration::from_secs(60)).await;
        controller.stop();
        assert_eq!(controller.await.code, 0);
        assert_eq!(*collector.0.locked(), expected);
    }
    Ok(())
}
