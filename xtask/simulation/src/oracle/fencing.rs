//! Whether each write came from the replica that held the Lease.

use std::time::Duration;

use tokio::time::Instant;

/// A restore of etcd takes the Lease back in time, which the leader learns only when it renews.
const LEASE_DURATION: Duration = Duration::from_secs(15);

/// One cluster's Lease.
#[derive(Default)]
pub struct Fencing {
    holder: String,
    /// What each replica last called itself.
    identities: [Option<String>; 2],
    /// A request that a replica was in the act of sending when it froze arrives as it thaws. No
    /// cloud can refuse a former leader, so nothing can prevent that.
    thawed_at: [Option<Instant>; 2],
    restored_at: Option<Instant>,
}

impl Fencing {
    pub fn saw_holder(&mut self, holder: &str) {
        holder.clone_into(&mut self.holder);
    }

    pub fn saw_candidate(&mut self, replica: usize, identity: String) {
        self.identities[replica] = Some(identity);
    }

    pub fn saw_thaw(&mut self, replica: usize) {
        self.thawed_at[replica] = Some(Instant::now());
    }

    pub fn saw_restore(&mut self) {
        self.restored_at = Some(Instant::now());
    }

    /// The replica that holds the Lease, or held it until it ended.
    pub fn leader(&self) -> Option<usize> {
        self.identities.iter().position(|identity| identity.as_ref() == Some(&self.holder))
    }

    pub fn may_write(&self, replica: usize, at: Instant) -> bool {
        self.leader() == Some(replica)
            || self.thawed_at[replica] == Some(at)
            || self.restored_at.is_some_and(|restored| at < restored + LEASE_DURATION)
    }
}
