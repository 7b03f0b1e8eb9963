//! One listing that serves many keys.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, timeout_at};

use crate::Result;
use crate::sync::Watched;

/// Listings start at least this far apart, so that a stream of new Nodes shares them.
const SPACING: Duration = Duration::from_millis(500);
/// A caller that needs a newer listing waits at least this long for the one in flight.
const LEAST_WAIT: Duration = Duration::from_secs(2);
/// While listings hang, more of them would only add to the cloud's load.
const MOST_IN_FLIGHT: usize = 3;

/// The instant so long ago, for a listing that may be that old.
pub fn ago(age: Duration) -> Instant {
    let now = Instant::now();
    now.checked_sub(age).unwrap_or(now)
}

struct State<T> {
    /// The newest finished listing, and when it began.
    finished: Option<(Instant, Result<Arc<T>>)>,
    /// When each listing in flight began.
    in_flight: Vec<Instant>,
    last_start: Option<Instant>,
    last_duration: Duration,
    /// The start of the last listing that was invalidated. No two listings start at one instant, so
    /// this counts them even on a clock that stands still.
    invalid_through: Option<Instant>,
}

/// A shared listing. Each caller says how recent it must be; callers that one listing can satisfy
/// share it, and share its error too. A listing that hangs holds up only those that it was made for,
/// until three hang at once.
#[doc(alias("singleflight", "cache"))]
pub struct Snapshot<T>(Watched<State<T>>);

impl<T> Default for Snapshot<T> {
    fn default() -> Self {
        let (last_duration, in_flight) = (Duration::ZERO, Vec::new());
        Self(Watched::new(State {
            finished: None,
            in_flight,
            last_start: None,
            last_duration,
            invalid_through: None,
        }))
    }
}

enum Step<T> {
    Use(Result<Arc<T>>),
    Wait(Option<Instant>),
    Fetch(Instant),
}

impl<T> Snapshot<T> {
    /// A listing begun at or after `since`. `fetch` is run only if there is none yet.
    pub async fn since(
        &self,
        since: Instant,
        fetch: impl Future<Output = Result<T>>,
    ) -> Result<Arc<T>> {
        let asked_at = Instant::now();
        let floor = self.0.locked().invalid_through.map(|start| start + Duration::from_nanos(1));
        let since = since.min(asked_at);
        let since = floor.map_or(since, |floor| floor.max(since));
        let start = loop {
            let changed = self.0.changed();
            let step = self.0.locked().step(since, asked_at);
            match step {
                Step::Use(listing) => return listing,
                Step::Fetch(start) => break start,
                Step::Wait(Some(until)) => drop(timeout_at(until, changed).await),
                Step::Wait(None) => changed.await,
            }
        };
        let _flight = InFlight { snapshot: self, start };
        let listing = fetch.await.map(Arc::new);
        self.0.update(|state| {
            if state.finished.as_ref().is_none_or(|(began, _)| *began <= start) {
                state.finished = Some((start, listing.clone()));
                state.last_duration =
                    if listing.is_ok() { start.elapsed() } else { state.last_duration };
            }
        });
        listing
    }

    /// The newest listing, however old, unless it failed.
    pub fn latest(&self) -> Option<Arc<T>> {
        self.0.locked().finished.as_ref()?.1.as_ref().ok().cloned()
    }

    /// Makes later callers ignore every listing begun before now, finished or not.
    pub fn invalidate(&self) {
        self.0.update(|state| state.invalid_through = state.last_start);
    }
}

impl<T> State<T> {
    fn step(&mut self, since: Instant, asked_at: Instant) -> Step<T> {
        // An old failure says nothing about now, so it is shared only with those who asked at about that time.
        if let Some((began, listing)) = &self.finished
            && *began >= since
            && (listing.is_ok() || *began + SPACING > asked_at)
        {
            return Step::Use(listing.clone());
        }
        if self.in_flight.len() >= MOST_IN_FLIGHT || self.in_flight.iter().any(|&it| it >= since) {
            return Step::Wait(None);
        }
        let is_newest_in_flight =
            self.last_start.is_some_and(|start| self.in_flight.contains(&start));
        let gap =
            if is_newest_in_flight { LEAST_WAIT.max(self.last_duration * 2) } else { SPACING };
        let now = Instant::now();
        match self.last_start.map(|start| start + gap) {
            Some(earliest) if now < earliest => Step::Wait(Some(earliest)),
            _ => {
                self.last_start = Some(now);
                self.in_flight.push(now);
                Step::Fetch(now)
            }
        }
    }
}

/// Lets the others go on when the caller that fetches is done or cancelled.
struct InFlight<'a, T> {
    snapshot: &'a Snapshot<T>,
    start: Instant,
}

impl<T> Drop for InFlight<'_, T> {
    fn drop(&mut self) {
        self.snapshot.0.update(|state| state.in_flight.retain(|&began| began != self.start));
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU32, Ordering};

    use futures::future::{join, join_all};
    use tokio::time::{sleep, timeout};

    use super::*;
    use crate::Error;

    #[derive(Default)]
    struct Counted {
        snapshot: Snapshot<u32>,
        calls: AtomicU32,
    }

    impl Counted {
        async fn list(&self, since: Instant, takes: Duration) -> u32 {
            let fetch = async {
                let call = self.calls.fetch_add(1, Ordering::Relaxed) + 1;
                sleep(takes).await;
                Ok(call)
            };
            *self.snapshot.since(since, fetch).await.unwrap()
        }
    }

    const QUICK: Duration = Duration::from_millis(20);

    #[tokio::test(start_paused = true)]
    async fn callers_share_a_listing_until_one_needs_a_newer() {
        let (cloud, start) = (Counted::default(), Instant::now());
        assert_eq!(join_all((0..100).map(|_| cloud.list(start, QUICK))).await, [1; 100]);
        assert_eq!(cloud.list(start, QUICK).await, 1);
        assert_eq!(cloud.list(Instant::now(), QUICK).await, 2);
        assert_eq!(start.elapsed(), SPACING + QUICK);
        cloud.snapshot.invalidate();
        assert_eq!(cloud.list(start, QUICK).await, 3);
    }

    #[tokio::test(start_paused = true)]
    async fn a_listing_is_invalidated_even_in_the_instant_that_it_began() {
        let (cloud, start) = (Counted::default(), Instant::now());
        assert_eq!(cloud.list(start, Duration::ZERO).await, 1);
        assert_eq!(start.elapsed(), Duration::ZERO);
        cloud.snapshot.invalidate();
        assert_eq!(cloud.list(start, QUICK).await, 2);
    }

    #[tokio::test(start_paused = true)]
    async fn a_hung_listing_holds_up_no_later_caller() {
        let (cloud, start) = (Counted::default(), Instant::now());
        let later = async {
            sleep(QUICK).await;
            (cloud.list(Instant::now(), QUICK).await, start.elapsed())
        };
        let (_, served) = join(cloud.list(start, Duration::from_secs(900)), later).await;
        assert_eq!(served, (2, LEAST_WAIT + QUICK));
        assert_eq!(cloud.snapshot.latest().as_deref(), Some(&2));
    }

    #[tokio::test(start_paused = true)]
    async fn at_most_three_listings_hang_at_once() {
        let (cloud, hang) = (&Counted::default(), Duration::from_secs(100));
        let callers = join_all((0..20).map(|number| async move {
            sleep(LEAST_WAIT * number).await;
            cloud.list(Instant::now(), hang).await
        }));
        let calls_meanwhile = async {
            sleep(hang - QUICK).await;
            cloud.calls.load(Ordering::Relaxed)
        };
        let (served, calls) = join(callers, calls_meanwhile).await;
        assert_eq!((calls, &served[..3], &served[3..]), (3, &[1, 2, 3][..], &[4; 17][..]));
    }

    #[tokio::test(start_paused = true)]
    async fn a_cancelled_caller_hands_over() {
        let (cloud, start) = (Counted::default(), Instant::now());
        let (cancelled, served) =
            join(timeout(QUICK, cloud.list(start, SPACING)), cloud.list(start, QUICK)).await;
        assert_eq!((cancelled.ok(), served), (None, 2));
    }

    #[tokio::test(start_paused = true)]
    async fn a_failure_is_shared_but_not_kept() {
        let (cloud, start) = (Counted::default(), Instant::now());
        let failure = cloud.snapshot.since(start, async { Err(Error::transient("down")) }).await;
        assert_eq!(cloud.snapshot.since(start, async { Ok(7) }).await, failure);
        sleep(SPACING).await;
        assert_eq!(cloud.list(start, QUICK).await, 1);
    }
}
