//! The size limits on responses: one for each, and one for all that a client is reading at once.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use futures::StreamExt;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, BodyStream, StreamBody};
use hyper::body::{Body, Bytes};
use tower::BoxError;

use crate::{Error, Result};

pub(super) const MAX_RESPONSE_BYTES: usize = 32 << 20;
/// Without this, a server that never ends any response would cost the limit of one for every call.
const MAX_BYTES_BESIDE: usize = 32 << 20;
/// A response up to this size is never refused for the sake of others.
const SMALL_RESPONSE_BYTES: usize = 256 << 10;

/// How many bytes of unfinished responses a client holds. Clones share the count.
#[derive(Clone, Default)]
pub(super) struct ByteBudget(Arc<AtomicUsize>);

impl ByteBudget {
    pub fn reserve(&self, limit: usize) -> Reservation {
        Reservation { budget: self.clone(), limit, length: 0 }
    }
}

/// One response's part of the [`ByteBudget`], until it is dropped.
pub(super) struct Reservation {
    budget: ByteBudget,
    limit: usize,
    length: usize,
}

impl Reservation {
    pub fn grow(&mut self, bytes: usize) -> Result<()> {
        let beside = self.budget.0.fetch_add(bytes, Ordering::Relaxed) - self.length;
        self.length += bytes;
        if self.length > self.limit {
            Err(too_large("the response is", self.limit))
        } else if beside > MAX_BYTES_BESIDE && self.length > SMALL_RESPONSE_BYTES {
            Err(too_large("other unfinished responses are together", MAX_BYTES_BESIDE))
        } else {
            Ok(())
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.budget.0.fetch_sub(self.length, Ordering::Relaxed);
    }
}

fn too_large(subject: &str, limit: usize) -> Error {
    let limit =
        if limit >= 1 << 20 { format!("{} MiB", limit >> 20) } else { format!("{limit} bytes") };
    Error::transient(format!("{subject} over the size limit of {limit}"))
}

pub(super) type Bounded = UnsyncBoxBody<Bytes, BoxError>;

/// The limits for a Kubernetes API server. They sit in the transport, since the watcher reads its
/// lists and events without passing through our code. A watch is endless by design, so there each
/// line counts as a response.
pub(super) fn bound(
    body: impl Body<Data = Bytes, Error = BoxError> + Send + 'static,
    budget: ByteBudget,
    is_watch: bool,
) -> Bounded {
    let mut reservation = budget.reserve(MAX_RESPONSE_BYTES);
    let frames = BodyStream::new(body).map(move |frame| {
        let frame = frame?;
        match frame.data_ref() {
            Some(data) if is_watch && data.contains(&b'\n') => {
                reservation = budget.reserve(MAX_RESPONSE_BYTES);
            }
            data => reservation.grow(data.map_or(0, Bytes::len))?,
        }
        Ok(frame)
    });
    StreamBody::new(frames).boxed_unsync()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn large_responses_share_a_limit_that_spares_small_ones() {
        let budget = ByteBudget::default();
        let [mut first, mut second, mut third] =
            [(); 3].map(|()| budget.reserve(MAX_RESPONSE_BYTES));
        assert_eq!((first.grow(20 << 20), second.grow(20 << 20)), (Ok(()), Ok(())));
        assert_eq!(third.grow(SMALL_RESPONSE_BYTES), Ok(()));
        assert_eq!(
            third.grow(1).unwrap_err().to_string(),
            "other unfinished responses are together over the size limit of 32 MiB"
        );
        drop((second, third));
        assert_eq!(first.grow(12 << 20), Ok(()));
        assert_eq!(
            first.grow(1).unwrap_err().to_string(),
            "the response is over the size limit of 32 MiB"
        );
    }
}
