//! The provider against the simulator: alone, and as a binary on a real API server.

mod authentication;
mod end_to_end;
mod faults;
mod instances;
mod load_balancers;
mod remote_write;
mod rig;
