//! The controllers, and what built-in and added ones share.

pub(crate) mod breaker;
mod context;
mod controller;
pub(crate) mod lifecycle;
pub(crate) mod log_limiter;
pub(crate) mod node;
pub(crate) mod registry;
pub(crate) mod route;
mod runner;
pub(crate) mod service;
pub(crate) mod trouble;

pub use context::Context;
pub use controller::Controller;
use controller::count_flag;
pub use runner::{Reconciler, Runner};
