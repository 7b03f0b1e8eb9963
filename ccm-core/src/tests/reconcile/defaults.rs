//! `--default-annotations`.

use super::*;

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_served_service_gets_only_the_defaults_that_change_in_place() -> Result<()> {
    let mut it = Subject::served().await?;
    it.flags.push("--default-annotations=ccm.k8s.rs/max-members=2,ccm.k8s.rs/keep-address=true");
    it.restart();
    it.add("new", json!({})).await?;
    it.add("own", annotated(json!({KEEP_ALIAS: "false", "ccm.k8s.rs/max-members": "1"}))).await?;
    sleep(MINUTE).await;
    let sizes = |it: &Subject| ["web", "new", "own"].map(|name| it.members(name).len());
    let kept = |it: &Subject| Vec::from_iter(it.world().marks.values().map(|mark| mark.describe()));
    assert_eq!((sizes(&it), kept(&it)), ([2, 2, 1], vec!["default/new, kept".into()]));

    it.flags.pop();
    it.restart();
    sleep(MINUTE).await;
    assert_eq!((sizes(&it), kept(&it)), ([3, 3, 1], vec!["default/new, kept".into()]));
    Ok(())
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_written_default_outlasts_a_replacement_of_the_service_and_of_the_flag() -> Result<()> {
    const KEEP: &str = "ccm.k8s.rs/keep-address";
    let mut it = Subject::served().await?;
    it.flags.push("--default-annotations=ccm.k8s.rs/keep-address=true");
    it.restart();
    it.add("new", json!({})).await?;
    sleep(MINUTE).await;
    let served = it.status("new").await?;
    assert!(served.starts_with("Ready "), "{served}");
    it.flags.pop();
    // No controller sees a replacement happen. The second one overrules the default.
    it.process = None;
    for (own, expected) in [(json!({}), json!("true")), (json!({KEEP_ALIAS: "false"}), json!(null))]
    {
        let bare = json!({"metadata": {"annotations": null, "finalizers": null}});
        it.site.cluster.patch_service("new", &bare).await?;
        it.site.cluster.patch_service("new", &annotated(own)).await?;
        it.restart();
        sleep(MINUTE).await;
        let service = it.site.cluster.service("new").await?;
        assert_eq!(service["metadata"]["annotations"][KEEP], expected);
        assert_eq!(it.status("new").await?, served);
        it.process = None;
    }
    Ok(())
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_default_that_no_service_could_use_stops_the_start() -> Result<()> {
    let site = Site::new().await?;
    for (default, complaint) in [
        ("internal", "is not key=value"),
        ("a b=c", "is not key=value"),
        ("/a=b", "is not key=value"),
        ("my_team.example/a=b", "is not key=value"),
        ("example.com./a=b", "is not key=value"),
        ("ccm.k8s.rs/max-members=ten", "write a whole number"),
        ("ccm.k8s.rs/interal=true", "the nearest known key is ccm.k8s.rs/internal"),
        ("ccm.k8s.rs/internal=true", "has none"),
        ("ccm.k8s.rs/served-class=a", "only the controller writes"),
    ] {
        let process = site.start(site.app(), &[&format!("--default-annotations={default}")]);
        let exit = tokio::time::timeout(MINUTE, process).await.expect(default);
        let error = exit.error.unwrap_or_default();
        assert!(error.contains("--default-annotations: ") && error.contains(complaint), "{error}");
    }
    Ok(())
}
