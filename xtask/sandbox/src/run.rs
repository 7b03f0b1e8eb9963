//! One run of a simulation: a thread on which servers are in memory and the wall clock is virtual.

use std::cell::RefCell;
use std::ffi::OsString;
use std::marker::PhantomData;

use k8s_openapi::jiff::Timestamp;
use tokio::time::Instant;

use crate::Network;

/// The time of day at which every run begins: 2030-01-01T00:00:00Z.
pub const EPOCH: Timestamp = Timestamp::constant(1_893_456_000, 0);

thread_local! {
    static CURRENT: RefCell<Option<(Instant, Network)>> = const { RefCell::new(None) };
}

/// While it lives, this thread's servers bind no socket, and [`now`] follows tokio's clock.
///
/// A run is repeatable if its runtime has one thread and a paused clock, and `fastrand` is seeded.
pub struct Run {
    network: Network,
    _stays_on_its_thread: PhantomData<*const ()>,
}

impl Run {
    /// Begins a run at [`EPOCH`], with no servers. Call it inside the runtime.
    pub fn begin() -> Self {
        let network = Network::default();
        CURRENT.set(Some((Instant::now(), network.clone())));
        Self { network, _stays_on_its_thread: PhantomData }
    }

    /// The way to this run's servers.
    pub fn network(&self) -> Network {
        self.network.clone()
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        CURRENT.take();
    }
}

/// The network of this thread's run, if it has one.
pub(crate) fn network() -> Option<Network> {
    CURRENT.with_borrow(|run| run.as_ref().map(|(_, network)| network.clone()))
}

/// An environment variable. A [`Run`] sees none, so that its seed alone decides what happens.
pub fn env_var(name: &str) -> Option<OsString> {
    network().is_none().then(|| std::env::var_os(name)).flatten()
}

/// The time of day, which is virtual during a [`Run`].
pub fn now() -> Timestamp {
    let elapsed = CURRENT.with_borrow(|run| run.as_ref().map(|(start, _)| start.elapsed()));
    elapsed.map_or_else(Timestamp::now, |elapsed| EPOCH + elapsed)
}

/// A random UUID that follows the seed of `fastrand`.
pub fn uuid() -> uuid::Uuid {
    uuid::Builder::from_random_bytes(fastrand::u128(..).to_be_bytes()).into_uuid()
}
