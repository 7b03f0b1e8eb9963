//! Failures that are known and not yet fixed. A test requires each to fail, so a fix deletes its row.

use crate::oracle::Kind;
use crate::provider::Provider;
use crate::script::{Feature, Setup};

pub struct Known {
    pub provider: Provider,
    pub kind: Kind,
    /// `--pass-known` passes over this kind only on seeds that have all of these.
    pub needs: &'static [Feature],
    pub seed: u64,
    /// What shrinking left of the seed's events.
    pub events: &'static [usize],
}

pub const KNOWN: &[Known] = &[];

pub fn is_known(setup: &Setup, kind: Kind) -> bool {
    let mut rows = KNOWN.iter().filter(|row| row.provider == setup.provider && row.kind == kind);
    rows.any(|row| row.needs.iter().all(|feature| setup.has(*feature)))
}
