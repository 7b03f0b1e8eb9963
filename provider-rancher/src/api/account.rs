//! Which account Cattle acts on. It gives no error for the wrong one: a user's own account has no
//! hosts, and the administrator's has those of every environment.

use ccm_core::{Answer, Error, Result, excerpt};

/// The kinds of an environment's own key, and of the two that Cattle injects into containers.
const ENVIRONMENT_KINDS: [&str; 3] = ["project", "projectadmin", "environment"];

/// The id of the environment that a response is for. `selected` is the one that the URL names.
pub fn environment(response: &Answer, selected: Option<&str>) -> Result<Option<String>> {
    let Some(account) = response.header("X-API-ACCOUNT-ID") else { return Ok(None) };
    // These two describe the caller, whichever account it selects.
    let (caller, kind) = (response.header("X-API-USER-ID"), response.header("X-API-ACCOUNT-KIND"));
    let is_personal =
        caller == Some(account) && kind.is_some_and(|kind| !ENVIRONMENT_KINDS.contains(&kind));
    let (id, other) = (excerpt(account), selected.filter(|selected| *selected != account));
    let problem = match other {
        Some(other) => format!("Cattle responds for account {id}, not for environment {other}"),
        None if is_personal => format!("Cattle responds for account {id}, which is no environment"),
        None => return Ok(Some(id)),
    };
    Err(Error::invalid(problem).remedy(REMEDY))
}

pub const REMEDY: &str =
    "use an API key of the cluster's environment, or end the Cattle URL in /v2-beta/projects/<id>";
