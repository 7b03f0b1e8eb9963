//! The example's binary against a real API server, and its provider in the test harness.

mod added_controller;
mod cloud;
#[path = "../../acme/src/main.rs"]
#[expect(dead_code, reason = "only its provider is called")]
mod example;
mod load_balancers;
mod routes;
