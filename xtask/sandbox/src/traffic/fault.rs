//! The ways in which a call can go wrong.

use std::time::Duration;

use axum::body::Body;
use axum::response::{Html, IntoResponse, Response};
use http::{StatusCode, header};
use serde_json::Value;

use super::Effect;

/// What happens to a call in place of a plain response.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// This status with a line of text. The cloud never sees the call.
    Status(u16),
    /// 429 with a `Retry-After` of so many seconds. The cloud never sees the call.
    Throttle(u64),
    /// A proxy's web page with this status. The cloud never sees the call.
    Html(u16),
    /// No response, ever. The cloud never sees the call.
    Hang,
    /// The connection drops before the cloud sees the call.
    Disconnect,
    /// The call takes effect, then the connection drops.
    #[doc(alias = "LostResponse")]
    LostAnswer,
    /// The call takes effect, and only the first half of the response arrives.
    CutOff,
    /// A well-formed listing with nothing in it.
    EmptyListing,
    /// The listing without its last entry, and a count that agrees.
    PartialListing,
    /// What the same read gave before its response last changed, as from a replica that lags.
    Stale,
    /// A 200 whose body never ends. The cloud never sees the call.
    Endless,
    /// A 200 with this JSON. The cloud never sees the call.
    Forged(&'static str),
    /// The right response, so much later.
    Delay(Duration),
}

impl Fault {
    /// A short name for counting faults by kind.
    pub fn kind(self) -> &'static str {
        match self {
            Self::Status(_) => "error status",
            Self::Throttle(_) => "429",
            Self::Html(_) => "HTML page",
            Self::Hang => "hang",
            Self::Disconnect => "dropped connection",
            Self::LostAnswer => "lost response",
            Self::CutOff => "cut-off response",
            Self::EmptyListing => "empty listing",
            Self::PartialListing => "partial listing",
            Self::Stale => "stale read",
            Self::Endless => "endless response",
            Self::Forged(_) => "forged response",
            Self::Delay(_) => "slow response",
        }
    }

    /// Any fault that can befall a call with this effect, except an endless or a forged response.
    pub fn random(random: &mut fastrand::Rng, effect: Effect) -> Self {
        loop {
            // Hangs and 429s stall the controller, so they are rare: a stalled one meets no faults.
            let fault = match random.u8(..40) {
                0 => Self::Hang,
                1 => Self::Throttle(1),
                2..10 => Self::Status([500, 502, 503, 504][random.usize(..4)]),
                10..16 => Self::Html([200, 404, 502][random.usize(..3)]),
                16..19 => Self::Disconnect,
                19..27 => Self::LostAnswer,
                27..32 => Self::CutOff,
                32..38 => Self::EmptyListing,
                _ => Self::Delay(Duration::from_millis(random.u64(100..1000))),
            };
            if fault.applies_to(effect) {
                return fault;
            }
        }
    }

    /// Whether it can befall a call with this effect.
    pub fn applies_to(self, effect: Effect) -> bool {
        match self {
            Self::EmptyListing | Self::PartialListing => effect == Effect::List,
            Self::Stale => matches!(effect, Effect::Read | Effect::List),
            Self::CutOff => effect != Effect::Watch,
            _ => true,
        }
    }

    pub(super) fn reaches_cloud(self) -> bool {
        matches!(
            self,
            Self::LostAnswer
                | Self::CutOff
                | Self::EmptyListing
                | Self::PartialListing
                | Self::Stale
                | Self::Delay(_)
        )
    }

    /// What the caller gets in place of the cloud's `response`.
    pub(super) async fn spoil(self, response: Option<Response>) -> Option<Response> {
        let status = |code| StatusCode::from_u16(code).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        match self {
            Self::Status(code) => Some((status(code), "injected fault").into_response()),
            Self::Throttle(seconds) => Some(
                (status(429), [(header::RETRY_AFTER, seconds.to_string())], "slow down")
                    .into_response(),
            ),
            Self::Html(code) => Some(
                (status(code), Html("<html><body><h1>Down for maintenance</h1></body></html>"))
                    .into_response(),
            ),
            Self::Endless => {
                let spaces = futures::stream::repeat(Ok::<_, std::convert::Infallible>(
                    &[b' '; 1 << 16][..],
                ));
                Some(
                    ([(header::CONTENT_TYPE, "application/json")], Body::from_stream(spaces))
                        .into_response(),
                )
            }
            Self::Forged(json) => {
                Some(([(header::CONTENT_TYPE, "application/json")], json).into_response())
            }
            Self::Hang | Self::Disconnect | Self::LostAnswer => None,
            Self::Delay(_) | Self::Stale => response,
            Self::CutOff => rewrite(response?, |body| body[..body.len() / 2].to_vec()).await,
            Self::EmptyListing => rewrite(response?, |body| without(body, usize::MAX)).await,
            Self::PartialListing => rewrite(response?, |body| without(body, 1)).await,
        }
    }
}

async fn rewrite(response: Response, change: impl FnOnce(&[u8]) -> Vec<u8>) -> Option<Response> {
    let (mut parts, body) = response.into_parts();
    let body = axum::body::to_bytes(body, usize::MAX).await.ok()?;
    parts.headers.remove(header::CONTENT_LENGTH);
    Some(Response::from_parts(parts, change(&body).into()))
}

/// The listing without so many of its last entries.
fn without(body: &[u8], entries: usize) -> Vec<u8> {
    fn shorten(value: &mut Value, entries: usize) {
        match value {
            Value::Array(items) => items.truncate(items.len().saturating_sub(entries)),
            Value::Object(fields) => {
                let count = fields.remove("count").and_then(|count| count.as_u64());
                let left = count
                    .map(|count| count.saturating_sub(entries as u64))
                    .filter(|left| *left > 0);
                fields.extend(left.map(|left| ("count".to_owned(), left.into())));
                fields.values_mut().for_each(|field| shorten(field, entries));
            }
            _ => {}
        }
    }
    let Ok(mut listing) = serde_json::from_slice(body) else { return body.to_vec() };
    shorten(&mut listing, entries);
    listing.to_string().into_bytes()
}
