//! A framework for Kubernetes cloud controller managers.
//!
//! It runs the node, node lifecycle, service and route controllers, with upstream's flags, Lease,
//! events and metrics. A [`Provider`] builds a [`Cloud`] from whichever of [`Instances`],
//! [`LoadBalancers`] and [`Routes`] it has, and [`App`] turns that into a program:
//!
//! ```no_run
//! use ccm_core::*;
//!
//! struct Rack;
//!
//! #[async_trait]
//! impl Provider for Rack {
//!     fn profile(&self) -> Profile {
//!         Profile::new("rack", "our rack")
//!     }
//!
//!     async fn connect(&self, _: &Setup) -> Result<Cloud> {
//!         Ok(Cloud::new().with_instances(Rack))
//!     }
//! }
//!
//! #[async_trait]
//! impl Instances for Rack {
//!     async fn lookup(&self, node: &Node, _: Freshness) -> Result<Presence> {
//!         let machine = self.list().await?.into_iter().find(|machine| machine.name == node.name());
//!         Ok(machine.map_or(Presence::Unlisted, Presence::from))
//!     }
//!
//!     async fn list(&self) -> Result<Vec<Instance>> {
//!         let mut machine = Instance::new("rack://1", "worker-1");
//!         machine.addresses.push(NodeAddress::internal("192.0.2.1"));
//!         Ok(vec![machine])
//!     }
//! }
//!
//! fn main() -> std::process::ExitCode {
//!     App::new(Rack).run()
//! }
//! ```
//!
//! The binary chooses the Kubernetes version: it depends on `k8s-openapi` with a feature such as
//! `earliest`.

#![cfg_attr(not(test), warn(clippy::disallowed_methods, clippy::iter_over_hash_type))]

mod app;
mod backoff;
mod client;
mod cloud;
mod cluster;
mod commands;
pub mod config;
mod controllers;
mod election;
mod error;
mod executor;
mod flags;
mod hash;
mod health;
mod host;
pub mod kube_vip;
mod metrics;
mod object;
mod panics;
mod plan;
mod queue;
mod secret;
mod serving;
mod sync;
#[cfg(any(test, feature = "testing"))]
pub mod testing;
#[cfg(test)]
mod tests;
mod text;

pub use app::App;
pub use async_trait::async_trait;
pub use backoff::Backoff;
pub use client::{Answer, Call, Http, HttpBuilder, Kube, Patch, Snapshot, ago, paginate};
pub use cloud::address::assignment::{Assignment, Fate};
pub use cloud::address::claim::AddressClaim;
pub use cloud::address::mark::{AddressMark, Keep};
pub use cloud::address::observed::{Address, Link, Neighbour};
pub use cloud::instances::{Freshness, Instance, Instances, Presence};
pub use cloud::load_balancers::{HealthCheck, LoadBalancers, Traits};
pub use cloud::orphan::Orphan;
pub use cloud::profile::{Permission, Profile, Sharing};
pub use cloud::request::{Desired, Goal, Read, Request, held_back};
pub use cloud::routes::{Route, Routes};
pub use cloud::setup::Setup;
pub use cloud::{Cloud, Provider};
pub use cluster::{Change, Cluster, Index, Selection, Store};
pub use config::exposure::Exposure;
pub use controllers::{Context, Controller, Reconciler, Runner};
pub use error::{Error, ErrorKind, Problems, Result};
pub use executor::{Run, ServiceHandle, await_job};
pub use flags::{Flag, Flags};
pub use host::{now, random_uuid};
pub use metrics::{Metric, Metrics};
pub use object::{
    AddressKind, Condition, Ingress, IngressPort, IpMode, Labels, LoadBalancerStatus, Meta, Node,
    NodeAddress, NodeCondition, NodeSpec, NodeStatus, Object, Protocol, Resource, Selector,
    Service, ServicePort, ServiceSpec, ServiceStatus, Taint, is_label_value, label_value,
    null_as_default, parse_source_ranges,
};
pub use panics::spawn_vital;
pub use plan::{Diagnosis, Effect, Hop, Notice, Outcome, Plan, Step, StepAction, Write};
pub use queue::{ReconcileRequest, Requeue};
pub use secret::Secret;
pub use sync::Locked;
pub use text::{excerpt, first_few, path_segment};
// Their types are in the API, so a provider must use these very versions.
pub use {ipnet, reqwest, serde, serde_json, tokio};
