//! `--filename`: Service manifests that have not been applied yet.

mod apply;
mod check;
mod input;
mod proposal;
mod rules;
mod schema;
mod sharing;
#[cfg(test)]
mod tests;

pub(super) use self::check::check;
pub(super) use self::proposal::Proposal;
