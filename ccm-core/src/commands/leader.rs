//! Whether a controller leads, and which.

use std::time::Duration;

use serde_json::Value;
use tokio::time::sleep;

use super::survey::Survey;
use crate::election::{LEASES, Settings, program_of};
use crate::text::age;
use crate::{Error, Result, excerpt};

/// The reason of the one error here that starting a controller would not mend.
pub(super) const OTHER_PROVIDER: &str = "OtherProvider";

/// Fails unless a controller of this provider holds the Lease.
pub(super) async fn describe(survey: &Survey) -> Result<String> {
    let Some(Settings { namespace, name, retry_period, .. }) =
        Settings::from_flags(survey.flags())?
    else {
        return Ok("not known, since --leader-elect is false".to_owned());
    };
    let (path, own) = (LEASES.path(&namespace, &name), survey.cloud.profile.binary_name());
    let read = async || {
        let lease = survey.cluster().kube().get::<Value>(&path).await;
        lease
            .map(|it| it.unwrap_or_default()["spec"].clone())
            .map_err(|it| it.context("reading the Lease"))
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
    let own_lease = "give each provider a --leader-elect-resource-name of its own";
    match program_of(&holder) {
        _ if !is_held => {
            Err(Error::transient(format!("no controller holds the {lease}")).remedy(format_args!(
                "start {own}, or see why its pods do not run; if it runs, give this command its \
                 --leader-elect-resource-name"
            )))
        }
        Some(program) if program == own => Ok(format!("{holder} holds the {lease}")),
        Some(program) => {
            Err(Error::invalid(format!("{program} holds the {lease}, so {own} never leads"))
                .remedy(own_lease)
                .with_reason(OTHER_PROVIDER))
        }
        None => Err(Error::transient(format!(
            "{holder} holds the {lease}, and is not this release of {own}"
        ))
        .remedy(format_args!("if it serves another cloud, {own_lease}"))),
    }
}
