//! The firewall that a VPC can have from 4.23.

use anyhow::Result;
use ccm_core::Service;
use serde_json::json;

use crate::world::*;

async fn vpc(is_in_conserve_mode: bool) -> Result<World> {
    World::with(|cloud| {
        cloud.use_vpc("custom");
        cloud.settings.version = "4.23.0.0".into();
        cloud.settings.vpc_firewall = true;
        cloud.settings.vpc_conserve_mode = is_in_conserve_mode;
    })
    .await
}

fn on_ports(ports: &[u16]) -> Service {
    let port = |port| json!({"port": port, "nodePort": 30000 + port});
    service(1, json!({"spec": {"ports": Vec::from_iter(ports.iter().map(port))}}))
}

fn node_ports(world: &World) -> Vec<u16> {
    world.rules().iter().map(|rule| rule.private_port).collect()
}

#[tokio::test(start_paused = true)]
async fn every_port_is_opened_though_the_tier_shows_no_firewall() -> Result<()> {
    for is_in_conserve_mode in [true, false] {
        let (world, mut web) =
            (vpc(is_in_conserve_mode).await?, on_ports(&[80, 81, 82, 83, 84, 85]));
        world.serve(&mut web).await?;
        assert_eq!((world.firewall().len(), world.admitted()), (6, vec![EVERYONE.to_owned()]));
        let writes = world.writes();
        let last_rule = writes.iter().rposition(|it| it == "createLoadBalancerRule");
        let first_opening = writes.iter().position(|it| it == "createFirewallRule");
        assert!(is_in_conserve_mode || last_rule < first_opening, "{writes:?}");
        annotate(&mut web, PROXY, "true");
        world.serve(&mut web).await?;
        assert_eq!((world.remove(&mut web).await?, world.acquired()), (String::new(), vec![]));
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_rule_is_replaced_if_the_server_will_take_its_successor() -> Result<()> {
    for (is_in_conserve_mode, ports) in [(true, &[80, 443][..]), (false, &[80])] {
        let (world, mut web) = (vpc(is_in_conserve_mode).await?, on_ports(ports));
        world.serve(&mut web).await?;
        web.spec.ports[0].node_port = 31000;
        world.serve(&mut web).await?;
        assert_eq!((node_ports(&world)[0], world.firewall().len()), (31000, ports.len()));
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_rule_that_could_not_be_made_again_stays_and_follows_the_nodes() -> Result<()> {
    let (mut world, mut web) = (vpc(false).await?, on_ports(&[80, 443]));
    world.serve(&mut web).await?;
    web.spec.ports[0].node_port = 31000;
    world.join("w3");
    restrict(&mut web, &["10.0.0.0/8"]);
    assert_says(world.refusal(&mut web).await?, &["port 80", "conserve mode"]);
    assert_eq!(
        (node_ports(&world), world.admitted()),
        (vec![30080, 30443], vec!["10.0.0.0/8".into()])
    );
    assert!(world.rules().iter().all(|rule| rule.members.len() == 3));

    world.cloud().firewall.clear();
    world.serve(&mut web).await?;
    assert_eq!((node_ports(&world), world.firewall().len()), (vec![31000, 30443], 2));
    Ok(())
}
