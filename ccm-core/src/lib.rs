//! A framework for Kubernetes cloud controller managers.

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
mod flags;
mod health;
mod metrics;
mod object;
mod queue;
mod serving;
mod sync;
pub mod testing;
#[cfg(test)]
mod tests;

pub use app::App;
pub use async_trait::async_trait;
pub use client::{Answer, Call, Http, HttpBuilder, Kube, Patch, Snapshot, path_segment};
pub use cloud::instances::{Freshness, Instance, Instances, Presence};
pub use cloud::load_balancers::{LoadBalancers, Orphan, Request, ServiceHandle};
pub use cloud::plan::{Notice, Outcome, Plan};
pub use cloud::profile::{Permission, Profile};
pub use cloud::routes::{Route, Routes};
pub use cloud::setup::Setup;
pub use cloud::{Cloud, Provider};
pub use cluster::{Change, Cluster, Selection, Store};
pub use controllers::{Context, Controller};
pub use error::{Error, ErrorKind, Problems, Result};
pub use flags::{Flag, Flags};
pub use metrics::{Metric, Metrics};
pub use object::{
    AddressKind, Condition, Ingress, IngressPort, IpMode, LoadBalancerStatus, Meta, Node,
    NodeAddress, NodeCondition, NodeSpec, NodeStatus, Object, Protocol, Resource, Service,
    ServicePort, ServiceSpec, ServiceStatus, Taint, null_as_default, parse_source_ranges,
};
pub use sync::Locked;
