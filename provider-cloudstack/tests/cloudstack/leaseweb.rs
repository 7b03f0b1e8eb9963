//! Load balancers that leaseweb's fork of the Go controller left behind.

use anyhow::Result;
use ccm_core::Service;
use serde_json::json;

use crate::world::*;

const PREFIX: &str = "service.beta.kubernetes.io/cloudstack-load-balancer-";

/// Serves a Service, and gives it and all that it has the form that the fork would have.
async fn leave_behind(world: &mut World) -> Result<(Service, String)> {
    let ports = json!([{"port": 80, "nodePort": 30080}, {"port": 443, "nodePort": 30443}]);
    let mut web = service(1, json!({"spec": {"ports": ports}}));
    let ip = world.serve(&mut web).await?;
    for rule in world.cloud().rules.values_mut() {
        rule.name = format!("K8s_svc_my_cluster_default_web-1-tcp-{}", rule.public_port);
        rule.description = None;
    }
    world.edit_address(&ip, |address| address.tags.clear());
    annotate(&mut web, &format!("{PREFIX}address"), &ip);
    annotate(&mut web, &format!("{PREFIX}id"), &world.rules()[0].address);
    world.restart().await?;
    world.writes();
    Ok((web, ip))
}

#[tokio::test(start_paused = true)]
async fn its_rules_are_adopted_with_no_write_and_go_with_their_service() -> Result<()> {
    for is_kept in [false, true] {
        let mut world = World::new().await?;
        let (mut web, ip) = leave_behind(&mut world).await?;
        assert_eq!((world.serve(&mut web).await?, world.writes()), (ip.clone(), vec![]));

        web.spec.ports[0].node_port = 31000;
        world.join("w3");
        annotate(&mut web, &format!("{PREFIX}keep-ip"), &is_kept.to_string());
        assert_eq!(world.serve(&mut web).await?, ip);
        let rules = world.rules().into_iter().map(|it| (it.private_port, it.members.len()));
        assert_eq!(Vec::from_iter(rules), [(31000, 3), (30443, 3)]);

        world.restart().await?;
        world.provider.set_cluster(&world.nodes, &[]);
        assert_eq!(world.remove(&mut web).await?, "");
        assert_eq!((world.rules().len(), world.firewall().len()), (0, 0));
        assert_eq!(world.acquired(), Vec::from_iter(is_kept.then_some(ip)));
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_copy_of_the_service_in_another_cluster_takes_nothing() -> Result<()> {
    let mut world = World::new().await?;
    let (mut copy, ip) = leave_behind(&mut world).await?;
    copy.metadata.uid = service(2, json!({})).metadata.uid;
    world.nodes.clear();
    world.join("green-1");
    world.provider.set_cluster(&world.nodes, &[]);
    assert_says(world.refusal(&mut copy).await?, &["port 80", "K8s_svc_"]);
    world.remove(&mut copy).await?;
    assert_eq!((world.writes(), world.acquired()), (vec![], vec![ip]));
    Ok(())
}
