//! The one error type. Its kind picks the retry, the event and the metric label.

use std::fmt::{self, Display, Write};
use std::sync::Arc;
use std::time::Duration;

use tower::BoxError;

use crate::text::{Clipped, one_line, quote};

/// The most that is kept of one text from outside, or of one problem.
const MAX_CHARACTERS: usize = 2000;

/// A result whose error is, unless stated, [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What a failure means for the next attempt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// It may work next time: retried soon, then less often.
    Transient,
    /// The other side asked for less traffic.
    Throttled,
    /// Credentials or permissions are wrong: retried slowly, and at once after a reload.
    Denied,
    /// A person must change something: retried slowly, and at once after an edit.
    Invalid,
    /// Someone else wrote first: retried at once, and reported only if it keeps happening.
    Conflict,
}

impl ErrorKind {
    pub(crate) fn label(self) -> &'static str {
        match self {
            Self::Transient => "transient",
            Self::Throttled => "throttled",
            Self::Denied => "denied",
            Self::Invalid => "invalid",
            Self::Conflict => "conflict",
        }
    }
}

/// A failure. Its text reaches logs, events and conditions, so it names the cause and the remedy
/// and never holds a secret.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    kind: ErrorKind,
    message: String,
    status: Option<u16>,
    retry_after: Option<Duration>,
    is_not_found: bool,
    pub(crate) reason: Option<&'static str>,
    source: Source,
}

/// Left out of comparisons and of `Debug`: the message has its text, with the secrets redacted.
#[derive(Clone, Default)]
struct Source(Option<Arc<dyn std::error::Error + Send + Sync>>);

impl PartialEq for Source {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Eq for Source {}

impl fmt::Debug for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("..")
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(self.source.0.as_deref()?)
    }
}

impl Error {
    /// An error of any kind.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        let (message, source) = (one_line(message.into()), Source::default());
        Self {
            kind,
            message,
            status: None,
            retry_after: None,
            is_not_found: false,
            reason: None,
            source,
        }
    }

    /// See [`ErrorKind::Transient`].
    pub fn transient(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Transient, message)
    }

    /// See [`ErrorKind::Denied`].
    pub fn denied(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Denied, message)
    }

    /// See [`ErrorKind::Invalid`].
    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Invalid, message)
    }

    /// See [`ErrorKind::Conflict`].
    pub fn conflict(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Conflict, message)
    }

    /// An error of the kind that an HTTP status usually means, reading `HTTP 403: <message>`.
    pub fn from_status(status: u16, message: impl Display) -> Self {
        let kind = match status {
            401 | 403 => ErrorKind::Denied,
            400 | 422 => ErrorKind::Invalid,
            409 => ErrorKind::Conflict,
            429 => ErrorKind::Throttled,
            _ => ErrorKind::Transient,
        };
        let message = quote(&format!("HTTP {status}: {message}"), MAX_CHARACTERS);
        Self { status: Some(status), ..Self::new(kind, message) }
    }

    /// A transient error that spells out a library error's whole chain of causes.
    pub fn from_cause(cause: &dyn std::error::Error) -> Self {
        let mut message = cause.to_string();
        for source in std::iter::successors(cause.source(), |source| source.source()) {
            let text = source.to_string();
            if !message.contains(&text) {
                let _ = write!(message, ": {text}");
            }
        }
        Self::transient(quote(&message, MAX_CHARACTERS))
    }

    /// As [`from_cause`](Self::from_cause), and keeps the cause as its
    /// [`source`](std::error::Error::source).
    pub fn from_source(cause: impl Into<BoxError>) -> Self {
        let cause = cause.into();
        Self::from_cause(&*cause).with_source(cause)
    }

    /// Keeps the error that led to this one, and leaves the message as it is.
    #[must_use]
    pub fn with_source(self, cause: impl Into<BoxError>) -> Self {
        Self { source: Source(Some(cause.into().into())), ..self }
    }

    /// Puts what was being done in front: `<context>: <message>`.
    #[must_use]
    pub fn context(self, context: impl Display) -> Self {
        Self { message: one_line(format!("{context}: {}", self.message)), ..self }
    }

    /// Puts what to do about it behind: `<message>; <remedy>`.
    #[must_use]
    pub fn remedy(self, remedy: impl Display) -> Self {
        Self { message: one_line(format!("{}; {remedy}", self.message)), ..self }
    }

    /// The same error as another kind, for a cloud whose status codes mislead.
    #[must_use]
    pub fn with_kind(self, kind: ErrorKind) -> Self {
        Self { kind, ..self }
    }

    /// The reason of a Service's condition, in UpperCamelCase, in place of the one for its kind.
    #[must_use]
    pub fn with_reason(self, reason: &'static str) -> Self {
        Self { reason: Some(reason), ..self }
    }

    /// Asks that the next attempt wait at least this long.
    #[must_use]
    pub fn with_retry_after(self, wait: Duration) -> Self {
        Self { retry_after: Some(wait), ..self }
    }

    /// What the failure means for the next attempt.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// Whether it was given this [reason](Self::with_reason). Code decides by that, never by the text.
    pub fn has_reason(&self, reason: &str) -> bool {
        self.reason == Some(reason)
    }

    /// The HTTP status behind it, if there was one.
    pub fn status(&self) -> Option<u16> {
        self.status
    }

    /// Whether the status is 403, so that work whose permission is optional can go on without it.
    pub fn is_forbidden(&self) -> bool {
        self.status == Some(403)
    }

    /// The least wait before the next attempt, if one was asked for.
    pub fn retry_after(&self) -> Option<Duration> {
        self.retry_after
    }

    /// Whether a Kubernetes API server itself said that the object does not exist. A proxy's 404
    /// does not count.
    pub fn is_not_found(&self) -> bool {
        self.is_not_found
    }

    pub(crate) fn for_missing_object(self) -> Self {
        Self { is_not_found: true, ..self }
    }
}

/// Collects everything wrong with an input, so that one message reports it all.
#[derive(Debug, Default)]
pub struct Problems {
    listed: Vec<String>,
    /// One slip may be repeated in thousands of entries, so the rest are only counted.
    more: usize,
}

impl Problems {
    /// Notes a problem.
    pub fn add(&mut self, problem: impl Display) {
        if self.listed.len() < 20 {
            self.listed.push(Clipped(&problem.to_string(), MAX_CHARACTERS).to_string());
        } else {
            self.more += 1;
        }
    }

    /// The value, or `None` with its error noted.
    pub fn keep<T>(&mut self, result: Result<T, impl Display>) -> Option<T> {
        result.map_err(|problem| self.add(problem)).ok()
    }

    /// An [`ErrorKind::Invalid`] error that lists the first 20 problems, if there are any.
    pub fn finish(self) -> Result<()> {
        let more = if self.more > 0 { format!(" and {} more", self.more) } else { String::new() };
        if self.listed.is_empty() {
            Ok(())
        } else {
            Err(Error::invalid(self.listed.join("; ") + &more))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_status_picks_the_kind_and_shows_in_the_text() {
        let error = Error::from_status(403, "no").context("listing").remedy("grant it");
        assert_eq!((error.kind(), error.status()), (ErrorKind::Denied, Some(403)));
        assert_eq!(error.to_string(), "listing: HTTP 403: no; grant it");
        assert_eq!(Error::from_status(404, "").kind(), ErrorKind::Transient);
    }

    #[test]
    fn the_source_survives_context_and_remedy() {
        let error =
            Error::from_source(std::io::Error::other("a\nb")).context("reading").remedy("c");
        assert_eq!(error.to_string(), "reading: a b; c");
        assert!(std::error::Error::source(&error).unwrap().is::<std::io::Error>());
    }

    #[test]
    fn an_error_stays_short_however_much_is_wrong() {
        let (long, mut problems) = ("x".repeat(200_000), Problems::default());
        (0..10_000).for_each(|_| problems.add(&long));
        let message = problems.finish().unwrap_err().to_string();
        assert!(message.len() < 50_000 && message.ends_with("x... and 9980 more"));
        assert!(Error::from_status(500, long).to_string().len() < 2100);
    }

    #[test]
    fn problems_are_reported_together() {
        let mut problems = Problems::default();
        assert_eq!(problems.keep(Ok::<_, Error>(1)), Some(1));
        assert_eq!(problems.keep(Err::<u8, _>("first")), None);
        problems.add("second");
        assert_eq!(problems.finish(), Err(Error::invalid("first; second")));
    }
}
