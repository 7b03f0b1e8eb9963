//! What responses may cost: limits for each, and one for all that a client is reading at once.
//! It also measures responses for the limit of a listing.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::{Error, Result};

pub(super) const MAX_RESPONSE_BYTES: usize = 32 << 20;
/// Without this, a server that never ends any response would cost the limit of one for every call.
const MAX_BYTES_BESIDE: usize = 32 << 20;
/// A response up to this size is never refused for the sake of others.
const SMALL_RESPONSE_BYTES: usize = 256 << 10;
/// Bytes alone bound nothing, since `{},` is parsed into hundreds. A value takes about 64.
const MAX_JSON_VALUES: usize = 2_000_000;
/// How many values an object or an array counts as.
const CONTAINER_VALUES: usize = 8;

/// The size of some responses, which bounds the memory that they take once parsed.
#[derive(Clone, Copy, Default)]
pub(super) struct Cost {
    pub bytes: usize,
    pub values: usize,
}

tokio::task_local! {
    static MEASURED: Cell<Cost>;
}

/// Runs `work`, and returns `cost` plus that of every response that `work` has read.
pub(super) async fn measure<T>(cost: Cost, work: impl Future<Output = T>) -> (T, Cost) {
    MEASURED.scope(Cell::new(cost), async { (work.await, MEASURED.with(Cell::get)) }).await
}

/// How many bytes of unfinished responses a client holds. Clones share the count.
#[derive(Clone, Default)]
pub(super) struct ByteBudget(Arc<AtomicUsize>);

impl ByteBudget {
    pub fn reserve(&self, limit: usize) -> Reservation {
        Reservation { budget: self.clone(), limit, length: 0, json: JsonCount::default() }
    }
}

/// One response's part of the [`ByteBudget`], until it is dropped.
pub(crate) struct Reservation {
    budget: ByteBudget,
    limit: usize,
    length: usize,
    json: JsonCount,
}

impl Reservation {
    pub fn grow(&mut self, chunk: &[u8]) -> Result<()> {
        let beside = self.budget.0.fetch_add(chunk.len(), Ordering::Relaxed) - self.length;
        self.length += chunk.len();
        self.json.add(chunk);
        let too_large = |limit: String| Err(Error::from_source(TooLarge(limit)));
        if self.length > self.limit {
            too_large(size(self.limit))
        } else if self.json.values > MAX_JSON_VALUES {
            too_large(format!("{MAX_JSON_VALUES} JSON values"))
        } else if beside > MAX_BYTES_BESIDE && self.length > SMALL_RESPONSE_BYTES {
            Err(Error::transient(format!(
                "other unfinished responses are together over the size limit of {}",
                size(MAX_BYTES_BESIDE)
            )))
        } else {
            Ok(())
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.budget.0.fetch_sub(self.length, Ordering::Relaxed);
        let add = |Cost { bytes, values }| Cost {
            bytes: bytes + self.length,
            values: values + self.json.values,
        };
        _ = MEASURED.try_with(|cost| cost.update(add));
    }
}

fn size(bytes: usize) -> String {
    if bytes >= 1 << 20 { format!("{} MiB", bytes >> 20) } else { format!("{bytes} bytes") }
}

/// Counts the keys and values of JSON as it arrives, by their punctuation.
#[derive(Default)]
struct JsonCount {
    values: usize,
    in_string: bool,
    is_escaped: bool,
}

impl JsonCount {
    fn add(&mut self, chunk: &[u8]) {
        for byte in chunk {
            match (self.in_string, byte) {
                (true, _) if self.is_escaped => self.is_escaped = false,
                (true, b'\\') => self.is_escaped = true,
                (_, b'"') => self.in_string = !self.in_string,
                (false, b'{' | b'[') => self.values += CONTAINER_VALUES,
                (false, b',' | b':') => self.values += 1,
                _ => {}
            }
        }
    }
}

#[derive(Debug)]
struct TooLarge(String);

impl std::fmt::Display for TooLarge {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "the response is over the size limit of {}", self.0)
    }
}

impl std::error::Error for TooLarge {}

/// Whether asking for less at once would help.
pub(crate) fn is_too_large(error: &Error) -> bool {
    std::error::Error::source(error).is_some_and(|source| source.is::<TooLarge>())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn large_responses_share_a_limit_that_spares_small_ones() {
        let (budget, bytes) = (ByteBudget::default(), vec![b' '; 20 << 20]);
        let [mut first, mut second, mut third] =
            [(); 3].map(|()| budget.reserve(MAX_RESPONSE_BYTES));
        assert_eq!((first.grow(&bytes), second.grow(&bytes)), (Ok(()), Ok(())));
        assert_eq!(third.grow(&bytes[..SMALL_RESPONSE_BYTES]), Ok(()));
        assert_eq!(
            third.grow(b" ").unwrap_err().to_string(),
            "other unfinished responses are together over the size limit of 32 MiB"
        );
        drop((second, third));
        assert_eq!(first.grow(&bytes[..12 << 20]), Ok(()));
        assert_eq!(
            first.grow(b" ").unwrap_err().to_string(),
            "the response is over the size limit of 32 MiB"
        );
    }

    #[test]
    fn punctuation_in_a_string_is_not_counted_wherever_a_chunk_ends() {
        let json = br#"{"a\\": ["{,\":[", 1]}"#;
        for cut in 0..json.len() {
            let mut count = JsonCount::default();
            count.add(&json[..cut]);
            count.add(&json[cut..]);
            assert_eq!(count.values, 2 * CONTAINER_VALUES + 2);
        }
    }
}
