//! An added controller is treated as the built-in ones are.

use anyhow::Result;
use sandbox::{Controller, Fault, Invocation, until};

use crate::cloud::Acme;

const RUNNING: &str = "running_managed_controllers";
const DUE: &str = "acme_maintenance_due";
const QUICKLY: [&str; 2] = ["--maintenance-period=100ms", "--leader-elect-retry-period=250ms"];

async fn health_shows(controller: &Controller, line: &str) -> Result<()> {
    until(&format!("/healthz shows {line}"), || async {
        Ok(controller.get("/healthz?verbose", None).await?.1.contains(line))
    })
    .await
}

#[tokio::test]
async fn its_flags_have_a_section_and_its_name_is_among_the_controllers() -> Result<()> {
    let binary = Invocation::new(env!("CARGO_BIN_EXE_ccm-acme"));
    let help = binary.clone().args(&["--help"]).output().await?.expect_code(0)?.stdout;
    let section = help.split("\n\n").find(|section| section.starts_with("Maintenance:"));
    assert!(section.is_some_and(|section| section.contains("--maintenance-period")), "{help}");
    let refused = binary.args(&["--controllers", "upkeep"]).output().await?.expect_code(1)?.stderr;
    assert!(refused.contains("--controllers") && refused.contains("maintenance"), "{refused}");
    Ok(())
}

#[tokio::test]
async fn it_obeys_the_controllers_flag_the_election_and_shutdown_and_shows_in_health_and_metrics()
-> Result<()> {
    let acme = Acme::start().await?;
    let without = acme.run(&[QUICKLY[0], "--controllers=*,-maintenance"])?;
    acme.join("a", "10.0.0.1").await?;
    without.metric_reaches(RUNNING, r#"name="route""#, 1).await?;
    assert_eq!(without.metric(RUNNING, r#"name="maintenance""#).await?, 0.0);
    without.stop().await?;

    let leader = acme.run(&QUICKLY)?;
    leader.metric_reaches(RUNNING, r#"name="maintenance""#, 1).await?;
    let standby = acme.run(&[&QUICKLY[..], &["--controllers=maintenance-controller"]].concat())?;
    health_shows(&standby, "check passed").await?;
    acme.set_server("a", "10.0.0.1", "maintenance-due");
    assert_eq!(acme.cluster.wait_event("a", "MaintenanceDue").await?.kind, "Warning");
    leader.metric_reaches(DUE, "", 1).await?;
    health_shows(&leader, "[+]maintenance-controller ok").await?;
    assert_eq!(standby.metric(DUE, "").await? + standby.metric(RUNNING, "").await?, 0.0);

    leader.stop().await?;
    standby.metric_reaches(DUE, "", 1).await?;
    assert_eq!(standby.metric(RUNNING, "").await?, 1.0, "only the one that was named runs");
    acme.traffic.fail("/servers", 1, Fault::Hang);
    health_shows(&standby, "[-]maintenance-controller failed: its loop is stuck").await
}
