//! Whether a controller leads, and which.

use std::time::Duration;

use tokio::time::sleep;

use super::inheritance::{LEASE_FLAG, read_lease};
use super::survey::Survey;
use crate::election::{Settings, program_of};
use crate::text::age;
use crate::{Error, Result, excerpt};

/// The reason of the one error here that starting a controller would not mend.
pub(super) const OTHER_PROVIDER: &str = "OtherProvider";
const NO_LEADER: &str = "NoLeader";

/// A Lease that cannot be read proves nothing.
pub(super) fn is_absent(leader: &Result<String>) -> bool {
    leader.as_ref().is_err_and(|it| it.has_reason(NO_LEADER) || it.has_reason(OTHER_PROVIDER))
}

/// Fails unless a controller of this provider holds the Lease.
pub(super) async fn find(survey: &Survey) -> Result<String> {
    let Some(Settings { namespace, name, retry_period, .. }) =
        Settings::from_flags(survey.flags())?
    else {
        return Ok("not known, since --leader-elect is false".to_owned());
    };
    let read = async || {
        read_lease(&survey.setup, &name).await.map(|it| it.unwrap_or_default()["spec"].clone())
    };
    let (spec, lease) = (read().await?, format!("Lease {namespace}/{name}"));
    let holder = excerpt(spec["holderIdentity"].as_str().unwrap_or_default());
    let duration = Duration::from_secs(spec["leaseDurationSeconds"].as_u64().unwrap_or_default());
    let mut is_held = !holder.is_empty();
    if is_held && age(spec["renewTime"].as_str()) > duration {
        // The holder's clock may be behind ours, so a renewal has the last word.
        sleep(retry_period * 2).await;
        is_held = read().await? != spec;
    }
    let (own, own_lease) = (
        survey.cloud.profile.binary_name(),
        format!("give each provider a --{LEASE_FLAG} of its own"),
    );
    let (reason, problem) = match program_of(&holder) {
        _ if !is_held => (
            NO_LEADER,
            format!(
                "no controller holds the {lease}; start {own}, or see why its pods do not run; if it \
                 runs, give this command its --leader-elect flags"
            ),
        ),
        Some(program) if program == own => return Ok(format!("{holder} holds the {lease}")),
        Some(program) => (
            OTHER_PROVIDER,
            format!("{program} holds the {lease}, so {own} never leads; {own_lease}"),
        ),
        None => (
            NO_LEADER,
            format!(
                "{holder} holds the {lease}, and is not this release of {own}; if it serves another \
                 cloud, {own_lease}"
            ),
        ),
    };
    Err(Error::invalid(problem).with_reason(reason))
}
