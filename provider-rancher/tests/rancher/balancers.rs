//! One Service's balancer: its creation, its changes, and what is refused.

use anyhow::Result;
use ccm_core::testing::{self, Harness};
use ccm_core::{ErrorKind, Outcome, StepAction};
use sandbox::Simulator;
use sandbox::objects::items;
use serde_json::{Value, json};

use crate::world::{MARK, STACK, World, assert_says, balancer_name, node, service, service_with};

/// rancher/rancher#4036: a dot in a node's name made Go create and destroy the balancer in a loop.
#[tokio::test]
async fn a_balancer_is_built_as_planned_and_as_go_builds_it_and_then_removed() -> Result<()> {
    let world = World::start().await?;
    let (web, nodes) = (service(80), [world.join("edge.k8s", 1), world.join("node-2", 2)]);
    let name = "lb-a000000805d4a4b6c9e7f0a1b2c3d4e5";
    let expected = [
        "create stack kubernetes-loadbalancers",
        "create balancer LB from rancher/lb-service-haproxy:v0.9.14, publishing 80:80/tcp",
        "create and activate external services edge-k8s (192.0.2.1), node-2 (192.0.2.2)",
        "set the service links of LB: 2 added, 0 dropped",
        "set the port rules of LB: 2 added, 0 dropped",
        "activate balancer LB",
    ];
    let expected = expected.map(|step| step.replace("LB", name));
    assert_eq!(world.plan(&web, &nodes).await?, expected[..2]);
    assert_eq!(world.take_writes(), [""; 0]);

    let mut served = web.clone();
    assert_eq!(world.ensure(&mut served, &nodes).await.descriptions(), expected);
    assert_eq!(served.ingress()[0].to_string(), "192.0.2.1");
    assert_eq!(world.take_writes().len(), 7, "one for each step and external service");
    let (stack, balancer) =
        (world.named("stacks", STACK)?, world.named("loadbalancerservices", name)?);
    assert_eq!(stack["externalId"], "kubernetes-loadbalancers://");
    assert_eq!((&balancer["stackId"], &balancer["state"]), (&stack["id"], &json!("active")));
    assert_eq!(balancer["launchConfig"]["imageUuid"], "docker:rancher/lb-service-haproxy:v0.9.14");
    assert_eq!(
        balancer["linkedServices"]["edge-k8s"],
        world.named("externalservices", "edge-k8s")?["id"]
    );
    assert_eq!(world.routes(&web)?, ["80 tcp 192.0.2.1:30080", "80 tcp 192.0.2.2:30080"]);
    for created in world.live("services")? {
        let mut mark = json!({MARK: Harness::CLUSTER_ID});
        if created["id"] == balancer["id"] {
            mark["ccm.k8s.rs/cluster-name"] = json!("kubernetes");
        }
        assert_eq!(created["metadata"], mark);
    }

    world.remove(&web).await?;
    let deleted =
        ["delete loadbalancerservices", "delete externalservices", "delete externalservices"];
    assert_eq!(world.take_writes(), deleted, "Go cuts the traffic first");
    assert_eq!((world.live("services")?.len(), world.live("stacks")?.len()), (0, 1));
    world.remove(&web).await?;
    assert_eq!(world.take_writes(), [""; 0], "a second deletion finds nothing");
    Ok(())
}

#[tokio::test]
async fn gos_layout_is_taken_over_with_no_write() -> Result<()> {
    let world = World::start().await?;
    let nodes = [world.join("node-1.example.test", 1), node("node-2", ""), world.join("Node-3", 3)];
    world.join("node-2.example.test", 2);
    let members = [("node-1-example-test", 1), ("node-2", 2), ("node-3", 3)];
    let services = [world.lay_out_like_go(80, &members)?, world.lay_out_like_go(443, &members)?];
    // Go never deletes the external service of a node that has left.
    let stack = &world.named("stacks", STACK)?["id"];
    world.create(
        "externalservices",
        json!({"name": "left", "stackId": stack, "externalIpAddresses": ["192.0.2.9"]}),
    )?;
    // The setting is needed only to create a balancer.
    world.rancher.set_setting("lb.instance.image", None);

    for service in &services {
        let report = world.ensure_once(&mut service.clone(), &nodes).await;
        assert!(
            matches!(&report.outcome, Ok(Outcome::Ready(ingress)) if ingress.len() == 1),
            "{report:?}"
        );
        assert_eq!((report.steps.len(), report.notices.len()), (0, 0));
    }
    let orphans = world.orphans(&services[..1]).await?;
    assert_eq!(orphans.len(), 2, "{orphans:?}");
    assert_says(&orphans[0].resource, "balancer lb-a00000443");
    assert_says(&orphans[1].resource, "external service left");
    assert_eq!(world.take_writes(), [""; 0]);
    Ok(())
}

/// rancher/rancher#4319: Go kept serving the old port.
#[tokio::test]
async fn ports_change_in_place_and_an_operators_settings_survive() -> Result<()> {
    let world = World::start().await?;
    let nodes = [world.join("a", 1)];
    world.join("spare", 2);
    let before = world.balancer(&world.lay_out_like_go(666, &[("a", 1)])?)?;
    let (mut launch, mut config) = (before["launchConfig"].clone(), before["lbConfig"].clone());
    launch["labels"]["io.rancher.scheduler.affinity:host_label"] = json!("edge=true");
    config["config"] = json!("backend named\n  timeout server 5m");
    config["portRules"][0]["backendName"] = json!("named");
    world.operate(
        "PUT",
        &before,
        "",
        json!({"scale": 2, "launchConfig": launch, "lbConfig": config}),
    )?;
    let with_ports = |ports: &[(u16, u16)]| {
        let ports: Value = ports
            .iter()
            .map(|(port, node_port)| json!({"port": port, "nodePort": node_port}))
            .collect();
        service_with(666, json!({"ports": ports}))
    };

    let web = with_ports(&[(666, 30666), (443, 30443)]);
    assert_eq!(world.serve(&web, &nodes).await?, ["192.0.2.1", "192.0.2.2"], "each address once");
    assert_eq!(world.balancer(&web)?["lbConfig"]["portRules"][0]["backendName"], "named");

    world.serve(&with_ports(&[(6661, 30666)]), &nodes).await?;
    let after = world.balancer(&web)?;
    launch["ports"] = json!(["6661:6661/tcp"]);
    assert_eq!(
        [&after["id"], &after["scale"], &after["launchConfig"]],
        [&before["id"], &json!(2), &launch]
    );
    assert_eq!(after["lbConfig"]["config"], config["config"]);
    assert_eq!(world.routes(&web)?, ["6661 tcp 192.0.2.1:30666"]);
    assert!(items(&after["publicEndpoints"]).iter().all(|endpoint| endpoint["port"] == 6661));
    assert_eq!(world.take_writes(), ["update loadbalancerservices"; 2]);

    world.serve(&with_ports(&[(6661, 31000)]), &nodes).await?;
    assert_eq!(world.routes(&web)?, ["6661 tcp 192.0.2.1:31000"]);
    let written = world
        .traffic()
        .calls()
        .into_iter()
        .filter(|call| call.is_write())
        .map(|call| call.body)
        .collect::<Vec<_>>();
    assert_eq!(serde_json::from_slice::<Value>(&written.concat())?.get("launchConfig"), None);
    Ok(())
}

#[tokio::test]
async fn ranges_and_affinity_come_and_go_beside_an_operators_own_lines() -> Result<()> {
    let world = World::start().await?;
    let nodes = [world.join("a", 1)];
    let before = world.balancer(&world.lay_out_like_go(80, &[("a", 1)])?)?;
    let mut config = before["lbConfig"].clone();
    config["config"] = json!("defaults\n  balance leastconn");
    world.operate("PUT", &before, "", json!({"lbConfig": config}))?;
    let listeners = || {
        let listeners = world.rancher.listeners().into_iter();
        Vec::from_iter(listeners.map(|it| format!("{} {:?}", it.is_sticky, it.sources)))
    };

    let spec = json!({"sessionAffinity": "ClientIP", "loadBalancerSourceRanges": ["10.0.0.0/8"]});
    let mut web = service_with(80, spec);
    world.serve(&web, &nodes).await?;
    web.spec.ports.extend(service(81).spec.ports);
    world.serve(&web, &nodes).await?;
    assert_eq!(listeners(), [r#"true {"10.0.0.0/8"}"#; 2]);
    assert_eq!(
        world.take_writes(),
        ["update loadbalancerservices"; 2],
        "a port must open in the same write as its filter"
    );

    web.spec.load_balancer_source_ranges = vec!["ten".to_owned()];
    web.spec.session_affinity = "None".to_owned();
    assert_says(world.failure(&web, &nodes).await, "ten");
    assert_eq!(listeners(), [r#"false {"10.0.0.0/8"}"#; 2]);

    world.serve(&service(80), &nodes).await?;
    assert_eq!(listeners(), [r#"false {"0.0.0.0/0"}"#]);
    assert_eq!(world.balancer(&web)?["lbConfig"]["config"], config["config"]);
    Ok(())
}

#[tokio::test]
async fn under_a_mistyped_restriction_ranges_narrow_and_never_widen() -> Result<()> {
    let world = World::start().await?;
    let nodes = [world.join("a", 1)];
    let mut web = service_with(80, json!({"loadBalancerSourceRanges": ["10.0.0.0/8"]}));
    world.ensure(&mut web, &nodes).await.outcome?;
    let typo = "service.beta.kubernetes.io/load-balancer-source-range";
    web.metadata.annotations.insert(typo.to_owned(), "10.0.0.0/8".to_owned());
    for (ranges, admitted) in
        [(&[][..], "10.0.0.0/8"), (&["10.1.0.0/16", "192.0.2.0/24"], "10.1.0.0/16")]
    {
        web.spec.load_balancer_source_ranges = ranges.iter().map(ToString::to_string).collect();
        let outcome = world.ensure(&mut web, &nodes).await.outcome;
        assert_eq!(world.rancher.listeners()[0].sources, [admitted.to_owned()].into());
        assert_says(outcome.unwrap_err(), typo);
    }
    Ok(())
}

#[tokio::test]
async fn what_cattle_cannot_do_is_refused_before_any_write() -> Result<()> {
    let world = World::start().await?;
    let nodes = [world.join("a", 1)];
    world.traffic().clear();
    let port = |port: Value| service_with(80, json!({"ports": [port]}));
    for (mut refused, why) in [
        (port(json!({"port": 53, "nodePort": 30053, "protocol": "UDP"})), "port 53 is UDP"),
        (port(json!({"port": 42, "nodePort": 30042})), "port 42 is reserved"),
        (port(json!({"port": 80})), "port 80 has no node port"),
        (service_with(80, json!({"ports": []})), "no ports"),
        (
            service_with(80, json!({"loadBalancerIP": "192.0.2.1"})),
            "loadBalancerIP cannot be honoured",
        ),
    ] {
        let error = world.ensure_once(&mut refused, &nodes).await.outcome.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Invalid);
        assert_says(error, why);
    }
    assert_eq!(world.take_writes(), [""; 0]);

    world.lay_out_like_go(80, &[("a", 1)])?;
    world.remove(&port(json!({"port": 53, "protocol": "UDP"}))).await?;
    assert_eq!(world.live("services")?.len(), 0, "an invalid Service can still be deleted");
    Ok(())
}

#[tokio::test]
async fn a_missing_image_setting_stops_a_creation_before_any_write() -> Result<()> {
    let world = World::start().await?;
    let nodes = [world.join("a", 1)];
    for value in [None, Some("")] {
        world.rancher.set_setting("lb.instance.image", value);
        assert_says(
            world.failure(&service(80), &nodes).await,
            "lb.instance.image is missing or empty",
        );
    }
    world.traffic().fail("get settings", 1, sandbox::Fault::Html(404));
    assert_says(world.failure(&service(80), &nodes).await, "getSetting: HTTP 404");
    assert_eq!(world.take_writes(), [""; 0]);
    Ok(())
}

#[tokio::test]
async fn nodes_without_a_usable_host_are_left_out_but_never_all_of_them() -> Result<()> {
    let world = World::start().await?;
    let nodes =
        [world.join("a", 1), world.join("bare", 2), node("edge", "metal://7"), node("ghost", "")];
    world.rancher.edit_host("bare", |host| host.set_address(None))?;
    world.lay_out_like_go(80, &[("a", 1)])?;
    let mut web = service_with(80, json!({"externalTrafficPolicy": "Local"}));

    let report = world.ensure_once(&mut web, &nodes).await;
    assert!(matches!(report.outcome, Ok(Outcome::Ready(_))), "{report:?}");
    assert!(report.notices.iter().all(|notice| notice.is_warning));
    let left_out = "bare (its host has no address), edge (it has no Cattle host), ghost (it has no Cattle host)";
    assert_says(&report.notices[0].message, left_out);
    assert_says(&report.notices[1].message, "healthCheckNodePort");

    assert_says(world.failure(&web, &nodes[1..]).await, "no node can be a member");
    assert_eq!(world.take_writes(), [""; 0]);

    assert_eq!(world.serve(&web, &[]).await?, ["192.0.2.1"]);
    let emptied = world.balancer(&web)?;
    assert_eq!(
        (&emptied["lbConfig"]["portRules"], &emptied["linkedServices"]),
        (&json!([]), &Value::Null)
    );
    Ok(())
}

#[tokio::test]
async fn with_no_usable_node_the_members_stay_and_a_removed_port_closes() -> Result<()> {
    let world = World::start().await?;
    let mut web = service(80);
    web.spec.ports.extend(service(81).spec.ports);
    world.ensure(&mut web, &[world.join("a", 1)]).await.outcome?;
    web.spec.ports.pop();
    assert_says(world.failure(&web, &[node("ghost", "")]).await, "no node can be a member");
    assert_eq!(world.routes(&web)?, ["80 tcp 192.0.2.1:30080"]);
    assert_eq!(world.balancer(&web)?["launchConfig"]["ports"], json!(["80:80/tcp"]));
    Ok(())
}

#[tokio::test]
async fn a_refused_service_gains_its_valid_ports_unless_its_ranges_cannot_be_read() -> Result<()> {
    let world = World::start().await?;
    let nodes = [world.join("a", 1), world.join("b", 2)];
    let mut web = service(80);
    world.ensure(&mut web, &nodes[..1]).await.outcome?;
    let udp = json!({"port": 80, "nodePort": 30080, "protocol": "UDP"});
    web.spec.ports.extend(service_with(80, json!({"ports": [udp]})).spec.ports);
    web.spec.ports.extend(service(81).spec.ports);
    web.spec.load_balancer_source_ranges = vec!["ten".to_owned()];
    assert_says(world.failure(&web, &nodes[1..]).await, "ten");
    assert_eq!(world.routes(&web)?, ["80 tcp 192.0.2.2:30080"]);
    web.spec.load_balancer_source_ranges.clear();
    assert_says(world.failure(&web, &nodes[1..]).await, "carry only TCP");
    assert_eq!(world.routes(&web)?, ["80 tcp 192.0.2.2:30080", "81 tcp 192.0.2.2:30081"]);
    Ok(())
}

#[tokio::test]
async fn unready_nodes_leave_unless_none_is_ready() -> Result<()> {
    let world = World::start().await?;
    let (web, hosts) = (service(80), [world.join("a", 1), world.join("b", 2)]);
    world.rancher.edit_host("b", |host| host.agent_state = "disconnected".to_owned())?;
    for (statuses, members) in
        [(["True", "Unknown"], 1), (["False", "Unknown"], 2), (["True", "True"], 2)]
    {
        let with_status = |(node, status): (&std::sync::Arc<ccm_core::Node>, &str)| {
            testing::node(json!({
                "metadata": {"name": node.name()}, "spec": {"providerID": node.spec.provider_id},
                "status": {"conditions": [{"type": "Ready", "status": status}]},
            }))
        };
        world.serve(&web, &hosts.iter().zip(statuses).map(with_status).collect::<Vec<_>>()).await?;
        let all = ["80 tcp 192.0.2.1:30080", "80 tcp 192.0.2.2:30080"];
        assert_eq!(world.routes(&web)?, all[..members], "{statuses:?}");
    }
    Ok(())
}

#[tokio::test]
async fn a_node_with_another_providers_id_is_a_member_by_name_as_in_go() -> Result<()> {
    let world = World::start().await?;
    let nodes = [world.join("a", 1), node("b", "k3s://b")];
    world.join("b", 2);
    world.serve(&world.lay_out_like_go(80, &[("a", 1), ("b", 2)])?, &nodes).await?;
    assert_eq!(world.take_writes(), [""; 0]);
    Ok(())
}

#[tokio::test]
async fn steps_say_what_they_do_and_whether_traffic_is_cut() -> Result<()> {
    use StepAction::{Create, Delete, Update};
    let world = World::start().await?;
    let (mut web, nodes) = (service(80), [world.join("a", 1)]);
    let fields = |steps: Vec<ccm_core::Step>| -> Vec<_> {
        let name = balancer_name(&service(80));
        let fields = steps
            .into_iter()
            .map(|it| (it.action, it.resource.replace(&name, "LB"), it.is_disruptive));
        fields.collect()
    };
    let step = |action, resource: &str, is_disruptive| (action, resource.to_owned(), is_disruptive);
    let harmless = step(Update, "balancer LB", false);
    let first = fields(world.ensure(&mut web, &nodes).await.steps);
    let created = ["stack kubernetes-loadbalancers", "balancer LB", "external service a"];
    assert_eq!(first[..3], created.map(|resource| step(Create, resource, false)));
    assert_eq!(first[3..], [harmless.clone(), harmless.clone(), harmless.clone()]);

    let mut edited = web.clone();
    edited.spec.ports.extend(service(81).spec.ports);
    assert_eq!(fields(world.plan_steps(&edited, &nodes).await?), [harmless]);
    edited.spec.ports.remove(0);
    let cutting = step(Update, "balancer LB", true);
    assert_eq!(fields(world.plan_steps(&edited, &nodes).await?), [cutting]);

    let deleted = [step(Delete, "balancer LB", true), step(Delete, "external service a", false)];
    assert_eq!(fields(world.delete(&mut web.clone()).await.steps), deleted);
    let again = fields(world.plan_steps(&web, &nodes).await?);
    assert_eq!(again[0], step(Create, "balancer LB", true), "the status still has an address");
    Ok(())
}
