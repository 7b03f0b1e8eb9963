//! What the parts of a run share.

use std::sync::{Arc, Mutex};

use sandbox::{Stage, lock};

use super::ledger::Ledger;

pub struct World<'a> {
    pub stage: &'a Stage,
    pub ledger: Arc<Mutex<Ledger>>,
    /// Held while the API server is down, so that the workload's own requests never fail.
    pub api_server: tokio::sync::Mutex<()>,
}

impl World<'_> {
    pub fn note(&self, what: impl Into<String>) {
        lock(&self.ledger).note(what.into());
    }
}
