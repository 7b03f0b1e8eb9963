//! Our errors from those of a Kubernetes API server and of kube.

use kube::client::AuthError;

use super::tls;
use crate::panics::contain;
use crate::{Error, ErrorKind, Result, excerpt};

pub(super) fn status_error(code: u16, message: &str) -> Error {
    let is_readable = !message.is_empty() && !message.trim_start().starts_with('<');
    let message =
        if is_readable { message } else { "the response is not from a Kubernetes API server" };
    let error = Error::from_status(code, excerpt(message));
    match code {
        401 => error.remedy("check the token or client certificate"),
        // Every patch carries the UID that it is meant for.
        422 if message.contains("metadata.uid") => error.with_kind(ErrorKind::Conflict),
        _ => error,
    }
}

pub(crate) fn error_from_kube(error: kube::Error) -> Error {
    match error {
        kube::Error::Api(status) => status_error(status.code, &status.message),
        kube::Error::Auth(cause) => plugin_error(cause),
        kube::Error::Service(cause) => match cause.downcast::<Error>() {
            Ok(ours) => *ours,
            Err(cause) => match cause.downcast::<kube::Error>() {
                Ok(inner) => error_from_kube(*inner),
                Err(cause) => match cause.downcast::<AuthError>() {
                    Ok(inner) => plugin_error(*inner),
                    Err(cause) => tls::explain(Error::from_cause(&*cause).with_boxed_source(cause)),
                },
            },
        },
        other => tls::explain(Error::from_source(other)),
    }
}

pub(super) fn load_credentials<T>(load: impl FnOnce() -> kube::Result<T>) -> Result<T> {
    contain(|| load().map_err(invalid)).map_err(|error| error.context("loading its credentials"))
}

pub(super) fn invalid(cause: kube::Error) -> Error {
    error_from_kube(cause).with_kind(ErrorKind::Invalid)
}

/// kube's own text quotes what the plugin printed, which may be a token.
fn plugin_error(error: AuthError) -> Error {
    match error {
        AuthError::AuthExecRun { cmd, out } => {
            Error::transient(format!("the exec plugin {cmd} failed with {}", out.status))
                .remedy("run it by hand to see why")
        }
        AuthError::AuthExecParse(_) => {
            Error::transient("the exec plugin printed no ExecCredential")
        }
        other => Error::from_source(other),
    }
}
