//! Command-line flags: one table drives the parser, `--help`, `/configz` and the reference page.

pub(crate) mod common;
mod flag;
pub(crate) mod parser;
mod sections;
#[cfg(test)]
mod tests;
mod values;

pub use flag::Flag;
pub(crate) use flag::Visibility;
pub(crate) use sections::sections;
pub use values::Flags;
pub(crate) use values::Given;
