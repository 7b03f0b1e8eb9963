//! A controller of Acme's own, which warns of maintenance.

use ccm_core::tokio::sync::watch;
use ccm_core::tokio::time::{Instant, sleep};
use ccm_core::{Context, Flag, Metric, Notice, Result};

use super::api::Api;

pub const PERIOD: Flag =
    Flag::duration("maintenance-period", "1m", "How often to look for maintenance");
pub const DUE: Metric =
    Metric::gauge("acme_maintenance_due", &[], "Servers that are due for maintenance");

/// Runs on the leader, until the process shuts down.
pub async fn run(context: Context) -> Result<()> {
    let (nodes, period) =
        (context.cluster().nodes(), context.flags().duration("maintenance-period"));
    let (pulse, last_pulse) = watch::channel(Instant::now());
    context.add_health_check(move || {
        let is_stuck = last_pulse.borrow().elapsed() > period * 20;
        if is_stuck { Err("its loop is stuck".into()) } else { Ok(()) }
    });
    let mut warned = Vec::new();
    while context.until_stopped(sleep(period)).await.is_some() {
        pulse.send_replace(Instant::now());
        let Some(api) = context.cloud().extension::<Api>().cloned() else { continue };
        let (Ok(()), Ok(servers)) = (nodes.synced().await, api.servers(Instant::now()).await)
        else {
            continue;
        };
        let due = servers.iter().filter(|server| server.state == "maintenance-due");
        let due: Vec<_> = due.filter_map(|server| nodes.get(&server.name)).collect();
        for node in due.iter().filter(|node| !warned.contains(&node.metadata.uid)) {
            context.publish(&**node, Notice::warning("MaintenanceDue", "Acme will restart it"));
        }
        context.metrics().set(&DUE, &[], due.len() as f64);
        warned = due.iter().map(|node| node.metadata.uid.clone()).collect();
    }
    Ok(())
}
