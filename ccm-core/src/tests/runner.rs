//! An added controller on the same runner as the built-in ones.

use std::sync::{Arc, Mutex};

use anyhow::Result;
use sandbox::objects;

use super::Fixture;
use super::cloud::World;
use crate::{
    Context, Controller, Error, Locked, ReconcileRequest, Reconciler, Requeue, Runner, async_trait,
};

struct Audit(Arc<Mutex<World>>);

#[async_trait]
impl Reconciler for Audit {
    async fn reconcile(&self, request: &ReconcileRequest) -> crate::Result<Requeue> {
        let (mut world, call) = (self.0.locked(), format!("audit {}", request.key));
        world.calls.push(call.clone());
        if world.count(&call) < 3 { Err(Error::transient("not yet")) } else { Ok(Requeue::NEVER) }
    }
}

#[tokio::test]
async fn an_added_controller_gets_retries_metrics_and_a_clean_stop() -> Result<()> {
    let fixture = Fixture::start().await?;
    let audit = Arc::new(Audit(fixture.world.clone()));
    let controller = Controller::new("audit", async move |context: Context| {
        let runner = Runner::new(&context, 2);
        runner.run(audit, runner.watch(context.cluster().nodes())).await;
        Ok(())
    });
    let replica =
        fixture.run_app(fixture.app().add_controller(controller), &["--controllers=audit"])?;
    fixture.cluster.add_node(&objects::node("w1")).await?;
    let metrics = [
        r#"workqueue_retries_total{name="audit"} 2"#,
        r#"ccm_reconcile_total{controller="audit",result="ok"} 1"#,
    ];
    fixture.until("it succeeds", |world| metrics.iter().all(|line| world.has_metric(line))).await?;
    assert_eq!(fixture.count("audit w1"), 3);
    replica.stop().await
}
