//! Kept addresses, where CloudStack differs from the shared scenario.

use anyhow::Result;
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
