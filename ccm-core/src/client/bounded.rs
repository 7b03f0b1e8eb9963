//! The size limit on a Kubernetes API server's answers. It sits in the transport, since the
//! watcher reads its lists and events without passing through our code.

use futures::StreamExt;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, BodyStream, StreamBody};
use hyper::body::{Body, Bytes};
use tower::BoxError;

use super::http::{MAX_ANSWER_BYTES, too_large};

pub(super) type Bounded = UnsyncBoxBody<Bytes, BoxError>;

/// A watch is endless by design, so there the limit holds for each line.
pub(super) fn bound(
    body: impl Body<Data = Bytes, Error = BoxError> + Send + 'static,
    is_watch: bool,
) -> Bounded {
    let mut length = 0;
    let frames = BodyStream::new(body).map(move |frame| {
        let frame = frame?;
        let data = frame.data_ref().map_or(&[][..], |data| data);
        length = if is_watch && data.contains(&b'\n') { 0 } else { length + data.len() };
        if length > MAX_ANSWER_BYTES { Err(too_large(MAX_ANSWER_BYTES).into()) } else { Ok(frame) }
    });
    StreamBody::new(frames).boxed_unsync()
}
