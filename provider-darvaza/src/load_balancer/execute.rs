//! The writes: to the allocator and the Service's annotations, and to the kept addresses. The core
//! writes the status.

use std::time::Duration;

use ccm_core::{AddressClaim, ErrorKind, Result, Run, kube_vip};

use super::allocator::Pools;
use super::annotations::{ASSIGNED, HANDLED_REQUEST, announced, join, parse_addresses};
use super::desired::{Desired, choose, is_same};
use super::history::Assigned;
use super::plan::{Operation, outcome};
use super::site::Site;

const ADDRESSES: &str = "the addresses";

pub(super) async fn execute(pools: &Pools, operation: Operation, run: &Run) -> Result<()> {
    match operation {
        Operation::Assign { desired, claim, name } => {
            assign(pools, &desired, &claim, name, run).await
        }
        Operation::Keep { remove, put } => {
            // An address that was drawn may be another than the plan foresaw.
            let assigned = run.id(ADDRESSES).unwrap_or_default();
            let assigned = parse_addresses(&assigned).unwrap_or_default();
            pools.write_records(remove, put.map(|it| it.with(&assigned))).await
        }
        Operation::Annotate(edits) => pools.kube_vip.write(run, &edits, &[]).await,
    }
}

async fn assign(
    pools: &Pools,
    planned: &Desired,
    claim: &AddressClaim,
    name: Option<String>,
    run: &Run,
) -> Result<()> {
    let service = run.service()?.service().await;
    // A restore of etcd may have brought back a record that the broken watch has yet to show.
    let failure = pools.records().store.failure().filter(|it| it.kind() != ErrorKind::Denied);
    if let Some(error) =
        failure.filter(|_| planned.choices.iter().any(|it| it.drawn_from.is_some()))
    {
        run.postpone(Duration::from_secs(1), format!("The kept addresses cannot be read: {error}"));
        return Ok(());
    }
    // The allocator checks the plan and draws under one lock, so two plans cannot share an address.
    let hand_out = |site: &mut Site<'_>| {
        let addresses = choose(site).ok().filter(|now| now.fulfils(planned))?.addresses();
        site.index.hand_out(&service, &addresses).then_some(addresses)
    };
    let Some(addresses) = pools.at_site(&service, claim, hand_out).await? else {
        run.postpone(Duration::ZERO, "Another Service has just been given an address");
        return Ok(());
    };
    let (list, assigned) = (join(&addresses), Assigned::text(&service, &addresses, name));
    let request = planned.request.clone();
    let mut edits =
        vec![(HANDLED_REQUEST.name(), Some(request)), (ASSIGNED.name(), Some(assigned))];
    // The order and spelling of an annotation that a user wrote are kept.
    let before = announced(&service)?;
    if !is_same(&before, &addresses) {
        edits.push((kube_vip::ADDRESSES, Some(list.clone())));
        // It tells of the old address, and kube-vip writes it again with the new one.
        edits.extend((!before.is_empty()).then_some((kube_vip::HOST, None)));
    }
    pools.kube_vip.write(run, &edits, &[]).await?;
    run.set_id(ADDRESSES, list);
    run.report(outcome(&*run.service()?.service().await, &addresses, pools.waits_for_kube_vip));
    Ok(())
}
