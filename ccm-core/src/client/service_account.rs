//! Tokens for `--use-service-account-credentials`.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use http::HeaderValue;
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use tokio::sync::Mutex;
use tokio::time::Instant;

use super::kube::Account;
use super::token::bearer;
use crate::{Error, ErrorKind, Kube, Resource, Result};

pub(crate) const ACCOUNTS: Resource = Resource::new("", "v1", "ServiceAccount", "serviceaccounts");
const NAMESPACE: &str = "kube-system";
const LIFETIME: Duration = Duration::from_secs(3600);

/// A ServiceAccount in `kube-system`, and its current token.
struct ServiceAccount {
    issuer: Kube,
    name: String,
    token: Mutex<Option<(HeaderValue, Instant)>>,
}

impl Kube {
    /// A sibling that drops these credentials for the tokens of a ServiceAccount in `kube-system`.
    pub(crate) fn as_service_account(&self, name: &str) -> Result<Self> {
        let (name, token) = (name.to_owned(), Mutex::default());
        self.signed_in(|issuer| Arc::new(ServiceAccount { issuer, name, token }))
    }
}

#[async_trait]
impl Account for ServiceAccount {
    async fn authorization(&self) -> Result<HeaderValue> {
        let mut token = self.token.lock().await;
        if let Some((header, _)) = token.as_ref().filter(|(_, until)| Instant::now() < *until) {
            return Ok(header.clone());
        }
        let doing = format!("getting a token for {NAMESPACE}/{}", self.name);
        Ok(token.insert(self.request_token().await.map_err(|it| it.context(doing))?).0.clone())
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
