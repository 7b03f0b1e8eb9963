//! Our errors from those of a Kubernetes API server and of kube.

use kube::client::AuthError;
use kube::core::Status;
use tower::BoxError;

use super::tls;
use crate::panics::contain;
use crate::{Error, ErrorKind, Result, excerpt};

pub(crate) fn status_error(status: &Status) -> Error {
    let (code, message) = (status.code, status.message.as_str());
    let mut causes = status.details.iter().flat_map(|details| &details.causes);
    let is_readable = !message.is_empty() && !message.trim_start().starts_with('<');
    let message =
        if is_readable { message } else { "the response is not from a Kubernetes API server" };
    let error = Error::from_status(code, excerpt(message));
    match code {
        401 => error.remedy("check the token or client certificate"),
        // Every patch carries the UID that it is meant for.
        422 if causes.any(|it| it.field == "metadata.uid") => error.with_kind(ErrorKind::Conflict),
        _ => error,
    }
}

/// kube's own text quotes what an exec plugin printed, which may be a token.
pub(super) fn explain(cause: BoxError) -> Error {
    if let Some(ours) = cause.downcast_ref::<Error>() {
        return ours.clone();
    }
    let mut causes =
        std::iter::successors(Some(&*cause as &dyn std::error::Error), |it| it.source());
    match causes.find_map(|cause| cause.downcast_ref()) {
        Some(AuthError::AuthExecRun { cmd, out }) => {
            Error::transient(format!("the exec plugin {cmd} failed with {}", out.status))
                .remedy("run it by hand to see why")
        }
        Some(AuthError::AuthExecParse(_)) => {
            Error::transient("the exec plugin printed no ExecCredential")
        }
        _ => tls::explain(Error::from_source(cause)),
    }
}

pub(super) fn load_credentials<T>(load: impl FnOnce() -> kube::Result<T>) -> Result<T> {
    contain(|| load().map_err(invalid)).map_err(|error| error.context("loading its credentials"))
}

pub(super) fn invalid(cause: impl Into<BoxError>) -> Error {
    explain(cause.into()).with_kind(ErrorKind::Invalid)
}
