//! Tokens for `--use-service-account-credentials`.

use std::time::Duration;

use async_trait::async_trait;
use http::HeaderValue;
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use tokio::sync::Mutex;
use tokio::time::Instant;

use super::kube::{Kube, TokenSource};
use super::token::bearer;
use crate::{Error, ErrorKind, Resource, Result};

const ACCOUNTS: Resource = Resource::new("", "v1", "ServiceAccount", "serviceaccounts");
const NAMESPACE: &str = "kube-system";
const LIFETIME: Duration = Duration::from_secs(3600);

impl Kube {
    /// A client that drops these credentials for the tokens of a ServiceAccount in `kube-system`.
    pub(crate) fn as_service_account(&self, name: &str) -> Result<Self> {
        let (issuer, name) = (self.unrestricted_cap(), name.to_owned());
        self.with_tokens(ServiceAccount { issuer, name, token: Mutex::default() })
    }
}

struct ServiceAccount {
    issuer: Kube,
    name: String,
    token: Mutex<Option<(HeaderValue, Instant)>>,
}

#[async_trait]
impl TokenSource for ServiceAccount {
    async fn authorization(&self) -> Result<HeaderValue> {
        let mut token = self.token.lock().await;
        match &*token {
            Some((header, renew_at)) if Instant::now() < *renew_at => Ok(header.clone()),
            _ => {
                let context = |error: Error| {
                    error.context(format!("getting a token for {NAMESPACE}/{}", self.name))
                };
                Ok(token.insert(self.request_token().await.map_err(context)?).0.clone())
            }
        }
    }

    async fn discard(&self) {
        *self.token.lock().await = None;
    }
}

impl ServiceAccount {
    async fn request_token(&self) -> Result<(HeaderValue, Instant)> {
        let path = ACCOUNTS.path(NAMESPACE, &self.name);
        if self.issuer.get::<IgnoredAny>(&path).await?.is_none() {
            let account = json!({"metadata": {"name": self.name}});
            match self.issuer.create::<IgnoredAny>(&ACCOUNTS.path(NAMESPACE, ""), &account).await {
                Err(error) if error.kind() != ErrorKind::Conflict => return Err(error),
                _ => {}
            }
        }
        let request = json!({"spec": {"expirationSeconds": LIFETIME.as_secs()}});
        let response: Value = self.issuer.create(&format!("{path}/token"), &request).await?;
        let header = bearer(response["status"]["token"].as_str().unwrap_or_default())
            .map_err(|_| Error::transient("the response holds no token"))?;
        // The server may grant less than was asked for.
        let granted =
            response["spec"]["expirationSeconds"].as_u64().map_or(LIFETIME, Duration::from_secs);
        Ok((header, Instant::now() + granted.min(LIFETIME) * 4 / 5))
    }
}
