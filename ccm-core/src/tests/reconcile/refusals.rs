//! What becomes of a Service of which a part is refused.

use super::*;

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_selector_that_cannot_be_read_leaves_the_last_one_in_force() -> Result<()> {
    let mut it = Subject::served().await?;
    let selecting = |text: Value| annotated(json!({"ccm.k8s.rs/node-selector": text}));
    let edge = json!({"metadata": {"labels": {"role": "edge"}}});
    it.site.cluster.patch_node("worker-1", &edge).await?;
    it.edit(selecting("role=edge".into())).await?;
    sleep(MINUTE).await;
    it.process = None;
    it.edit(selecting("role: edge".into())).await?;
    it.site.cluster.patch_node("worker-2", &edge).await?;
    it.restart();
    sleep(MINUTE).await;
    let found = (it.members("web"), it.status("web").await?);
    assert_eq!(found, ("12".into(), format!("InvalidConfiguration {OLD}")));

    for text in [Value::Null, "role: edge".into()] {
        it.edit(selecting(text)).await?;
        sleep(MINUTE).await;
        assert_eq!(it.members("web"), "123");
    }
    Ok(())
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn the_refusal_of_a_restriction_names_what_it_holds_back() -> Result<()> {
    let it = Subject::served().await?;
    it.edit(merged(annotated(json!({"ccm.k8s.rs/source-ranges": ""})), port(443))).await?;
    sleep(MINUTE).await;
    let service = it.site.cluster.service("web").await?;
    let message = text(&ready(&service)["message"]);
    assert!(message.ends_with("; held back: set the ports to [443]"), "{message}");
    assert_eq!(it.count("apply"), 0);
    Ok(())
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_refused_service_with_no_load_balancer_loses_its_address_after_the_delay() -> Result<()> {
    let mut it = Subject::served().await?;
    it.world().balancers.clear();
    it.edit(annotated(json!({"refuse": "no"}))).await?;
    sleep(ADDRESS_CHANGE_DELAY - SECOND).await;
    assert_eq!(it.status("web").await?, format!("InvalidConfiguration {OLD}"));
    sleep(2 * SECOND).await;
    assert_eq!((it.count("apply"), it.status("web").await?), (0, "InvalidConfiguration".into()));
    assert_eq!(it.events("web").await?, "!AddressChanged !SyncFailed");
    Ok(())
}
