//! The provider against the simulator: alone, and as a binary on a real API server.

mod absence;
mod authentication;
mod bad_input;
mod end_to_end;
mod fail_closed;
mod faults;
mod fields;
mod fuzz;
mod instances;
mod load_balancers;
mod marks;
mod refusals;
mod remote_write;
mod rig;
mod routes;
mod security_groups;
mod updates;
