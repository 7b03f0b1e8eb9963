//! The example's binary, against a real API server.

mod added_controller;
mod cloud;
mod routes;
