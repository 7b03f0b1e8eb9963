//! The provider against the simulator and, in `end_to_end`, its binary against a real API server too.

mod addresses;
mod client;
mod crashes;
mod end_to_end;
mod instances;
mod openings;
mod rules;
mod takeover;
mod world;
