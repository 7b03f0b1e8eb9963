//! The sandbox's own tests: a tool that judges the controllers must itself be right.

mod control_plane;
mod process;
mod programs;
mod traffic;
