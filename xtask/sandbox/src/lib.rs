//! A real Kubernetes control plane on loopback, and what the cloud simulators share.
//!
//! A [`Stage`] joins a [`ControlPlane`], a [`Simulator`] and a controller binary. Every simulator
//! serves its routes behind a [`Traffic`], which counts calls and injects faults. During a [`Run`]
//! all of it is in memory, with an [`ApiServer`] in place of the real one.

mod api_server;
mod control_plane;
mod controller;
mod convergence;
mod listener;
mod network;
pub mod objects;
mod pki;
mod port;
mod process;
pub mod programs;
mod real;
mod run;
pub mod scenarios;
mod simulator;
mod stage;
mod traffic;
mod wait;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use api_server::{ApiServer, Commit};
pub use control_plane::{
    Change, ControlPlane, Event, Identity, Mirror, NODES, Refusal, Request, SERVICES, Watch,
    kubeconfig, yaml_documents,
};
pub use controller::{Controller, Invocation, Output};
pub use listener::{HealthCheck, Listener, haproxy_config};
pub use network::Network;
pub use pki::{http_client, install_crypto};
pub use port::{Port, free_port};
pub use process::{Process, Scratch};
pub use real::{Real, RealServer, Setup};
pub use run::{EPOCH, Run, env_var, now, uuid};
pub use simulator::{
    Abilities, Access, Balancer, Launch, Machine, Naming, Options, POD_NETWORKS, PlainClient,
    Simulator,
};
pub use stage::{Stage, each};
pub use traffic::{Call, Effect, Fault, Moment, Operation, Relay, Server, Traffic};
pub use wait::{PATIENCE, until, until_ok, until_ok_within, until_within};

/// Locks a mutex even if a holder panicked: that panic is the failure worth reporting.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// For property tests that try the same cases on every run. `PROPTEST_CASES` asks for more, and
/// `PROPTEST_RNG_SEED` for others.
pub fn seeded() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed, contextualize_config};
    let rng_seed = RngSeed::Fixed(2026);
    contextualize_config(Config { rng_seed, failure_persistence: None, ..Config::default() })
}
