//! The sandbox's own tests: a tool that judges the controllers must itself be right.

mod contract;
mod control_plane;
mod in_memory;
mod port;
mod process;
mod programs;
mod traffic;
