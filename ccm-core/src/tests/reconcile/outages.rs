//! Ready is true only while nothing says that traffic cannot flow, and what is in trouble is named.

use super::*;
use crate::{Diagnosis, Hop};

impl Subject {
    /// The lines of a scrape that begin like this.
    fn series(&self, start: &str) -> usize {
        let scrape = self.world().handles.as_ref().unwrap().1.render();
        scrape.lines().filter(|line| line.starts_with(start)).count()
    }
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn an_outage_holds_no_write_back_warns_once_and_ends_by_itself() -> Result<()> {
    let mut it = Subject::served().await?;
    it.world().outage = Some(Diagnosis::outage(Hop::Members, "Dark", "no light", "turn it on"));
    it.wake();
    sleep(10 * MINUTE).await;
    assert_eq!(it.status("web").await?, format!("Dark {OLD}"));
    assert_eq!(it.events("web").await?, "!UnAvailable");
    assert_eq!(it.series(r#"ccm_service_not_ready_seconds{name="default/web",reason="Dark"}"#), 1);
    assert!(it.count("plan web") < 15, "{}", it.count("plan web"));

    it.join(4).await?;
    sleep(MINUTE).await;
    assert_eq!(
        (it.members("web"), it.status("web").await?),
        ("1234".into(), format!("Dark {OLD}"))
    );

    it.world().outage = None;
    it.world().announcer = Some("worker-2".into());
    sleep(3 * MINUTE).await;
    let service = it.site.cluster.service("web").await?;
    assert_eq!(
        ready(&service)["message"],
        format!("The load balancer is at {OLD}; Node worker-2 announces it")
    );
    assert_eq!(it.series("ccm_service_not_ready_seconds"), 0);
    Ok(())
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn credentials_near_their_end_get_a_warning_a_metric_and_a_line_in_check() -> Result<()> {
    let mut it = Subject::served().await?;
    for (days, is_near) in [(8, false), (6, true)] {
        it.world().expiry = Some(sandbox::now() + days * 24 * 60 * MINUTE);
        it.restart();
        sleep(MINUTE).await;
        assert_eq!(it.series("ccm_credentials_remaining_seconds"), 1);
        let events = it.site.cluster.list("/api/v1/events").await?;
        assert_eq!(events.iter().any(|it| it["reason"] == "CredentialsExpiring"), is_near);
        let check = it.site.start(it.site.app(), &["check"]).await.stdout;
        assert_eq!(check.contains("credentials expire in 5 days"), is_near, "{check}");
    }
    Ok(())
}
