//! The limit on an account's calls.

use std::time::Duration;

use tokio::time::Instant;

use crate::fault::Fault;

/// Calls counted in the current interval.
#[derive(Default)]
pub(crate) struct Throttle(Option<(Instant, u32)>);

impl Throttle {
    pub fn admit(&mut self, most: u32, interval: Duration) -> Result<(), Fault> {
        let now = Instant::now();
        let (ends, calls) = self.0.filter(|&(ends, _)| ends > now).unwrap_or((now + interval, 0));
        self.0 = Some((ends, calls + 1));
        if calls < most {
            return Ok(());
        }
        let wait = (ends - now).as_millis();
        Err(Fault::new(
            429,
            format!(
                "The given user has reached his/her account api limit, please retry after [{wait}] ms."
            ),
        ))
    }
}
