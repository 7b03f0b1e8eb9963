//! Both ends of `verify`'s traffic: the server in its pod, and the client that calls it.

use std::net::Ipv4Addr;
use std::time::Duration;

use tokio::time::timeout;

use crate::app::signals::Signals;
use crate::{Error, Result, serving};

pub(super) const PORT: u16 = 8080;
const PATIENCE: Duration = Duration::from_secs(2);

/// Responds to every request with the token, until a signal comes.
pub(crate) async fn serve(token: String, signals: &Signals) -> Result<()> {
    let serving = serving::serve_text((Ipv4Addr::UNSPECIFIED, PORT).into(), token);
    signals.stop.run_until_cancelled(serving).await.unwrap_or(Ok(()))
}

pub(super) struct Client(reqwest::Client);

impl Client {
    /// Each request has a connection of its own, straight to the load balancer.
    pub fn new() -> Result<Self> {
        let client = reqwest::Client::builder().no_proxy().pool_max_idle_per_host(0);
        let client = client.redirect(reqwest::redirect::Policy::none()).tls_certs_only([]);
        client.build().map(Self).map_err(Error::from_source)
    }

    /// Fails unless the backend with this token responds.
    pub async fn call(&self, host: &str, port: u16, token: &str) -> Result<()> {
        let place = match host.contains(':') {
            true => format!("[{host}]:{port}"),
            false => format!("{host}:{port}"),
        };
        let exchange = async {
            let response = self.0.get(format!("http://{place}/")).send().await?;
            // Another server's response may be of any size.
            let is_plausible = response.content_length() == Some(token.len() as u64);
            reqwest::Result::Ok(is_plausible && response.bytes().await? == token)
        };
        let problem = match timeout(PATIENCE, exchange).await {
            Ok(Ok(true)) => return Ok(()),
            Ok(Ok(false)) => Error::transient("another server than the backend responded"),
            Ok(Err(error)) => Error::from_source(error.without_url()),
            Err(_) => Error::transient(format!("no response within {PATIENCE:?}")),
        };
        Err(problem.context(place))
    }
}
