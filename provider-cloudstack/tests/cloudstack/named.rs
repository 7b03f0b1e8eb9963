//! Kept addresses, where CloudStack differs from the shared scenario.

use anyhow::Result;
use sandbox::Fault;
use serde_json::json;

use crate::world::*;

const KEEP_IP: &str = "service.beta.kubernetes.io/cloudstack-load-balancer-keep-ip";
const ADDRESS: &str = "service.beta.kubernetes.io/cloudstack-load-balancer-address";

#[tokio::test]
async fn leasewebs_annotations_keep_an_address_and_ask_for_it_even_with_no_right_to_tag()
-> Result<()> {
    for may_tag in [true, false] {
        let world = World::with(|cloud| {
            cloud.settings.denied.extend((!may_tag).then(|| "createTags".into()))
        })
        .await?;
        let (mut first, mut second) = (plain(), service(2, json!({})));
        annotate(&mut first, KEEP_IP, "true");
        let report = world.ensure(&mut first).await;
        assert_eq!(warnings(&report).contains("may not call createTags"), !may_tag);
        let ip = world.serve(&mut first).await?;
        world.remove(&mut first).await?;
        assert_eq!(world.acquired(), [ip.as_str()]);
        annotate(&mut second, ADDRESS, &ip);
        assert_eq!(world.serve(&mut second).await?, ip);
        world.remove(&mut second).await?;
        assert_eq!(world.acquired(), [ip]);
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_kept_address_is_never_taken_for_that_of_a_lost_response() -> Result<()> {
    let world = World::new().await?;
    let (mut first, mut second) = (plain(), service(2, json!({})));
    annotate(&mut first, "ccm.k8s.rs/address-name", "shop");
    annotate(&mut first, KEEP_IP, "true");
    let kept = world.serve(&mut first).await?;
    world.remove(&mut first).await?;
    world.edit_address(&kept, |it| it.tags.retain(|key, _| key.starts_with("ccm.k8s.rs/address/")));

    world.traffic().fail("associateIpAddress", 1, Fault::Disconnect);
    world.refusal(&mut second).await?;
    assert_ne!(world.serve(&mut second).await?, kept);
    assert_eq!(world.address(&kept).tags.len(), 1);
    Ok(())
}
