//! The writes: what they are as data, how each is spelled and shown, and how one is executed.

pub mod commands;
mod execute;
mod operation;
pub mod tags;

pub use self::commands::{AddressRef, NewRule, RuleRef};
pub use self::execute::Writer;
pub use self::operation::{Operation, Sequence, Write};
