//! The size limits on answers: one for each, and one for all that a client is reading at once.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use futures::StreamExt;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, BodyStream, StreamBody};
use hyper::body::{Body, Bytes};
use tower::BoxError;

use crate::{Error, Result};

pub(super) const MAX_ANSWER_BYTES: usize = 32 << 20;
/// Without this, a server that never ends any answer would cost the limit of one for every call.
const MAX_BYTES_BESIDE: usize = 32 << 20;
/// An answer up to this size is never refused for the sake of others.
const SMALL_ANSWER_BYTES: usize = 256 << 10;

/// How many bytes of unfinished answers a client holds. Clones share the count.
#[derive(Clone, Default)]
pub(super) struct Intake(Arc<AtomicUsize>);

impl Intake {
    pub fn begin(&self, limit: usize) -> Portion {
        Portion { intake: self.clone(), limit, length: 0 }
    }
}

/// One answer's part of the [`Intake`], until it is dropped.
pub(super) struct Portion {
    intake: Intake,
    limit: usize,
    length: usize,
}

impl Portion {
    pub fn grow(&mut self, bytes: usize) -> Result<()> {
        let beside = self.intake.0.fetch_add(bytes, Ordering::Relaxed) - self.length;
        self.length += bytes;
        if self.length > self.limit {
            Err(too_large("the answer is", self.limit))
        } else if beside > MAX_BYTES_BESIDE && self.length > SMALL_ANSWER_BYTES {
            Err(too_large("other unfinished answers are together", MAX_BYTES_BESIDE))
        } else {
            Ok(())
        }
    }
}

impl Drop for Portion {
    fn drop(&mut self) {
        self.intake.0.fetch_sub(self.length, Ordering::Relaxed);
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
/// line counts as an answer.
pub(super) fn bound(
    body: impl Body<Data = Bytes, Error = BoxError> + Send + 'static,
    intake: Intake,
    is_watch: bool,
) -> Bounded {
    let mut portion = intake.begin(MAX_ANSWER_BYTES);
    let frames = BodyStream::new(body).map(move |frame| {
        let frame = frame?;
        match frame.data_ref() {
            Some(data) if is_watch && data.contains(&b'\n') => {
                portion = intake.begin(MAX_ANSWER_BYTES);
            }
            data => portion.grow(data.map_or(0, Bytes::len))?,
        }
        Ok(frame)
    });
    StreamBody::new(frames).boxed_unsync()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn large_answers_share_a_limit_that_spares_small_ones() {
        let intake = Intake::default();
        let [mut first, mut second, mut third] = [(); 3].map(|()| intake.begin(MAX_ANSWER_BYTES));
        assert_eq!((first.grow(20 << 20), second.grow(20 << 20)), (Ok(()), Ok(())));
        assert_eq!(third.grow(SMALL_ANSWER_BYTES), Ok(()));
        assert_eq!(
            third.grow(1).unwrap_err().to_string(),
            "other unfinished answers are together over the size limit of 32 MiB"
        );
        drop((second, third));
        assert_eq!(first.grow(12 << 20), Ok(()));
        assert_eq!(
            first.grow(1).unwrap_err().to_string(),
            "the answer is over the size limit of 32 MiB"
        );
    }
}
