//! The provider against its simulator: first with no Kubernetes, then as a binary with a real API server.

mod access;
mod addresses;
mod balancers;
mod clusters;
mod connection;
mod end_to_end;
mod instances;
mod real_server;
mod recovery;
mod schemas;
mod sharing;
mod world;
