//! The provider against the simulator and, in `end_to_end`, its binary against a real API server too.

mod access;
mod address_states;
mod addresses;
mod client;
mod crashes;
mod end_to_end;
mod features;
mod fuzz;
mod guides;
mod harm;
mod instances;
mod leaseweb;
mod locks;
mod marks;
mod named;
mod real_server;
mod refusals;
mod routes;
mod rules;
mod source_changes;
mod takeover;
mod vpc_firewall;
mod world;
