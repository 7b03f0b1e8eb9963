//! Input without end. Each kind is refused by the name of its limit, by a process that has no more
//! memory than the charts would let it use.

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::tear_down;
use crate::{Access, Fault, Invocation, Stage, each, until};

const MEMORY_MIB: usize = 256;

/// A cloud-config that never ends.
pub async fn huge_config(stage: &Stage) -> Result<()> {
    let invocation = stage.invocation(Access::Valid).args(&["--cloud-config=/dev/zero"]);
    refused(invocation, "/dev/zero is over the limit of 4 MiB").await
}

/// Every call to `operation` is answered with `page`, which promises another.
pub async fn endless_paging(
    stage: &Stage,
    operation: &str,
    page: &'static str,
    refusal: &str,
) -> Result<()> {
    stage.cloud.traffic().fail(operation, usize::MAX, Fault::Forged(page));
    let mut invocation = stage.invocation(Access::Valid);
    invocation.args.insert(0, "plan".to_owned());
    stage.join("paged").await?;
    refused(invocation, refusal).await?;
    stage.cloud.traffic().heal();
    super::remove_nodes(stage).await
}

/// Many calls at once get an answer that never ends, and the controller lives to finish its work.
pub async fn endless_answers(stage: &Stage) -> Result<()> {
    let controller = stage.invocation(Access::Valid).capped(MEMORY_MIB).spawn()?;
    stage.join("flooded").await?;
    stage.cluster.initialized("flooded").await?;

    let traffic = stage.cloud.traffic();
    traffic.fail("*", usize::MAX, Fault::Endless);
    let calls_before = traffic.total();
    let services: Vec<_> = (1..=16).map(|number| format!("flooded-{number}")).collect();
    each(&services, |name| stage.add_service(name, Value::Null)).await?;
    let has_ended = || controller.exit_status().is_some();
    until("the answers are refused", || async {
        let is_over = traffic.total() - calls_before > services.len();
        Ok(has_ended() || (is_over && controller.log().contains("over the size limit of")))
    })
    .await?;
    traffic.heal();
    ensure!(!has_ended(), "the controller has ended:\n{}", controller.log_tail(5));
    each(&services, |name| super::ready(stage, name)).await?;
    tear_down(stage, controller).await
}

async fn refused(invocation: Invocation, refusal: &str) -> Result<()> {
    let output = invocation.capped(MEMORY_MIB).output().await.context("it was not refused")?;
    let text = output.expect_code(1)?.text();
    ensure!(text.contains(refusal), "no word of {refusal:?} in:\n{text}");
    Ok(())
}
