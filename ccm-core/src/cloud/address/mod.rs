//! Which address a Service is served on, whose an address is, and when one is released.
//!
//! A provider reports each [`Address`] that concerns a Service, and stores an [`AddressMark`] on the
//! named ones. The core answers with an [`Assignment`], so the rules are the same on every cloud.

pub(crate) mod assignment;
pub(crate) mod claim;
pub(crate) mod mark;
pub(crate) mod name;
pub(crate) mod observed;
#[cfg(test)]
mod tests;
