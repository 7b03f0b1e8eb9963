//! The first SIGTERM or SIGINT begins the shutdown, and a second cuts the drain short.

use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use crate::host::if_simulated;
use crate::{Error, Result};

#[derive(Clone, Default)]
pub(crate) struct Signals {
    pub stop: CancellationToken,
    pub hurry: CancellationToken,
}

impl Signals {
    #[expect(clippy::disallowed_methods, reason = "a simulated process never gets this far")]
    pub fn listen() -> Result<Self> {
        if_simulated!(process => Ok(process.listen_for_signals()));
        let listen = |kind| {
            signal(kind).map_err(|cause| Error::from_cause(&cause).context("listening for signals"))
        };
        let (mut terminate, mut interrupt) =
            (listen(SignalKind::terminate())?, listen(SignalKind::interrupt())?);
        let signals = Self::default();
        let in_order = [signals.stop.clone(), signals.hurry.clone()];
        tokio::spawn(async move {
            for token in in_order {
                tokio::select! {
                    biased;
                    _ = terminate.recv() => token.cancel(),
                    _ = interrupt.recv() => token.cancel(),
                }
            }
        });
        Ok(signals)
    }
}
