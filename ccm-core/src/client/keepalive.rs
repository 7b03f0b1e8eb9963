//! How a connection that died without a word is noticed within 45 s.
//!
//! TCP's own keepalive is not enough, since a relay that has lost the far side still answers it.

use std::time::Duration;

/// An HTTP/2 connection that has been silent this long is pinged.
pub(super) const PING_AFTER: Duration = Duration::from_secs(20);
/// It is closed if the ping is not returned in this time.
pub(super) const PING_DEADLINE: Duration = Duration::from_secs(15);
/// HTTP/1.1 has no ping, so an idle connection is not used again after this long. A request that
/// takes a dead one just in time ends with it at its deadline, 30 s later.
pub(super) const LONGEST_IDLE: Duration = Duration::from_secs(15);
