//! Bearer tokens: one exchange serves every caller, and a token that was refused is not used again.

mod discover;
mod jwt;

use std::sync::Arc;
use std::time::Duration;

use ccm_core::{Error, ErrorKind, Result, Secret, Setup, excerpt};
use reqwest::Method;
use serde::Deserialize;
use tokio::sync::Mutex;
use tokio::time::Instant;

use self::discover::{Flow, Source};
use crate::api::transport::{Transport, explanation, refusal};

pub(crate) type Token = Arc<Secret>;

const OPERATION: &str = "GetAccessToken";
/// Shorter than that of other calls, since all of them wait for this one.
const DEADLINE: Duration = Duration::from_secs(10);
/// A token is renewed this long before it expires, or halfway if it is short-lived.
const RENEWAL_MARGIN: Duration = Duration::from_secs(60);
const LONGEST_USE: Duration = Duration::from_secs(24 * 3600);

/// How the last exchange ended.
struct Exchange {
    token: Result<Token>,
    /// Callers who asked before this get the same result.
    good_until: Instant,
}

pub(crate) struct Authenticator {
    flow: Flow,
    transport: Transport,
    /// Held during an exchange, so that the other callers wait for it.
    last: Mutex<Option<Exchange>>,
}

impl Authenticator {
    /// Picks the first flow that can be set up.
    pub fn discover(setup: &Setup, transport: Transport) -> Result<Self> {
        let flow = discover::flow(setup)?;
        tracing::info!("authenticating with {}", excerpt(&flow.name));
        Ok(Self { flow, transport, last: Mutex::default() })
    }

    /// Always sends `token`, which comes from the variable `source`.
    pub fn fixed(source: &'static str, token: &str, transport: Transport) -> Self {
        Self { flow: Flow::fixed(source, token), transport, last: Mutex::default() }
    }

    /// The flow in words.
    pub fn name(&self) -> String {
        excerpt(&self.flow.name)
    }

    pub async fn token(&self) -> Result<Token> {
        let asked_at = Instant::now();
        let mut last = self.last.lock().await;
        if let Some(exchange) = last.as_ref().filter(|it| asked_at <= it.good_until) {
            return exchange.token.clone();
        }
        let (token, lasts) = match self.obtain().await {
            Ok((token, lasts)) => (Ok(token), lasts),
            Err(error) => (Err(error), Duration::ZERO),
        };
        last.insert(Exchange { token, good_until: Instant::now() + lasts }).token.clone()
    }

    /// Forgets a token that got a 401, and says whether another can be had.
    pub async fn discard(&self, refused: &Token) -> bool {
        let is_refused =
            |it: &mut Exchange| it.token.as_ref().is_ok_and(|it| Arc::ptr_eq(it, refused));
        self.last.lock().await.take_if(is_refused);
        !matches!(self.flow.source, Source::Fixed(_))
    }

    /// For the `check` command.
    pub async fn check(self: Arc<Self>) -> Result<String> {
        self.token().await.map(|_| self.name())
    }

    /// A token, and how long to use it.
    async fn obtain(&self) -> Result<(Token, Duration)> {
        #[derive(Deserialize)]
        struct Reply {
            access_token: Secret,
        }
        let (url, form, field, assertion) = match &self.flow.source {
            Source::Fixed(token) => return Ok((token.clone(), LONGEST_USE)),
            Source::Endpoint(url, form, field, assert) => {
                (url, form, field, Secret::new(assert()?))
            }
        };
        let form = [form, &[(*field, assertion.expose().to_owned())][..]].concat();
        let http = &self.transport.http;
        let prepare = |request: reqwest::RequestBuilder| {
            http.read(OPERATION, request.form(&form)).with_limit(1 << 20).with_deadline(DEADLINE)
        };
        let response = self.transport.send(OPERATION, &Method::POST, url, prepare).await?;
        if response.status != 200 {
            // Made anew without the status, which a caller would take for its own API's.
            let is_denied = response.status < 500 && explanation(&response).is_some();
            let kind = if is_denied { ErrorKind::Denied } else { ErrorKind::Transient };
            let error = Error::new(kind, refusal(&response).to_string());
            let remedy = format!("check {}, and this machine's clock", self.name());
            return Err(error.context(OPERATION).remedy(remedy));
        }
        let reply: Reply = response.json().map_err(|error| error.context(OPERATION))?;
        let lasts = usable_for(reply.access_token.expose(), jwt::unix_time());
        Ok((Arc::new(reply.access_token), lasts))
    }
}

/// How long to use a token, by its own `exp`. One without it is used until it is refused.
fn usable_for(token: &str, now: u64) -> Duration {
    let expiry = jwt::claims(token).and_then(|claims| claims["exp"].as_u64()).unwrap_or(u64::MAX);
    let left = Duration::from_secs(expiry.saturating_sub(now)).min(LONGEST_USE);
    left - RENEWAL_MARGIN.min(left / 2)
}

#[cfg(test)]
mod tests {
    use base64::Engine;
    use base64::engine::general_purpose::URL_SAFE_NO_PAD;
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_token_is_renewed_before_it_expires() {
        let seconds = |claims: &str| {
            usable_for(&format!("e30.{}.c2ln", URL_SAFE_NO_PAD.encode(claims)), 1000).as_secs()
        };
        assert_eq!(seconds(r#"{"exp": 4600}"#), 3540);
        assert_eq!(seconds(r#"{"exp": 1010}"#), 5);
        assert_eq!(seconds(r#"{"exp": 999}"#), 0);
        assert_eq!(seconds("not JSON"), (LONGEST_USE - RENEWAL_MARGIN).as_secs());
    }

    proptest! {
        #![proptest_config(sandbox::seeded())]
        #[test]
        fn fuzz_tokens(claims in r#"\{"exp": ?(-?[0-9]{1,22}(e[0-9]{1,3})?|.{0,6})\}|.{0,20}"#, now: u64) {
            let token = format!("e30.{}.c2ln", URL_SAFE_NO_PAD.encode(&claims));
            prop_assert!(usable_for(&token, now).max(usable_for(&claims, now)) < LONGEST_USE);
        }
    }
}
