//! Authenticated calls to one API, and what their statuses mean.

use std::sync::Arc;
use std::time::Duration;

use ccm_core::{Answer, Error, Result};
use reqwest::{Method, RequestBuilder, Url};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::transport::{Transport, explanation, refusal};
use super::wire::Listing;
use crate::auth::{Authenticator, Token};

const NO_BODY: Option<&()> = None;

/// One operation of an API, under the name that the Go controller's metrics give it.
pub(crate) struct Operation {
    pub name: &'static str,
    method: Method,
    permission: &'static str,
    /// How large its response may be.
    mebibytes: usize,
}

impl Operation {
    /// The largest load balancer, with 20 pools of 1,000 targets, fits into its response.
    pub const fn new(name: &'static str, method: Method, permission: &'static str) -> Self {
        Self { name, method, permission, mebibytes: 4 }
    }

    pub const fn list(name: &'static str, permission: &'static str, mebibytes: usize) -> Self {
        Self { name, method: Method::GET, permission, mebibytes }
    }
}

pub(crate) struct Response<'a> {
    pub http: Answer,
    operation: &'a Operation,
    /// A secret is redacted only while it exists, and a refused token has no other holder.
    _token: Token,
}

/// One API, within our project or routing table.
#[derive(Clone)]
pub(crate) struct Client {
    pub transport: Transport,
    pub authenticator: Arc<Authenticator>,
    /// An error if the configured URL is not usable.
    pub prefix: Result<String>,
    /// The key of its URL under `global.apiEndpoints`.
    pub setting: &'static str,
    /// The keys from which the rest of `prefix` is made.
    pub scope: &'static str,
}

impl Client {
    pub async fn read<T: DeserializeOwned>(&self, operation: &Operation, path: &str) -> Result<T> {
        self.decode(&self.send(operation, path, NO_BODY).await?)
    }

    /// For a listing of the IaaS API, which has no pages.
    pub async fn list<T: DeserializeOwned>(
        &self,
        operation: &Operation,
        path: &str,
    ) -> Result<Vec<T>> {
        self.read(operation, path).await.map(|Listing { items }| items)
    }

    pub async fn write<T: DeserializeOwned>(
        &self,
        operation: &Operation,
        path: &str,
        body: &impl Serialize,
    ) -> Result<T> {
        self.decode(&self.send(operation, path, Some(body)).await?)
    }

    /// `None` for a 404 that `may_be_absence` accepts. It is not yet proof: a gateway says the same
    /// of a path that it does not know.
    pub async fn find<T: DeserializeOwned>(
        &self,
        operation: &Operation,
        path: &str,
        may_be_absence: fn(&Answer) -> bool,
    ) -> Result<Option<T>> {
        let response = self.send(operation, path, NO_BODY).await?;
        if response.http.status == 404 && may_be_absence(&response.http) {
            return Ok(None);
        }
        self.decode(&response).map(Some)
    }

    /// For a deletion whose response has no body. A 404 counts only if it is about the thing itself.
    pub async fn delete(&self, operation: &Operation, path: &str, thing: &str) -> Result<()> {
        let response = self.send(operation, path, NO_BODY).await?;
        let is_about_it = |text: String| text.to_lowercase().starts_with(thing);
        match response.http.status {
            204 => Ok(()),
            404 if explanation(&response.http).is_some_and(is_about_it) => Ok(()),
            _ => self.decode(&response),
        }
    }

    /// A 429 to a create is handed back, since it may mean a full quota.
    pub async fn send<'a>(
        &self,
        operation: &'a Operation,
        path: &str,
        body: Option<&impl Serialize>,
    ) -> Result<Response<'a>> {
        let url = format!("{}/{path}", self.prefix.clone()?);
        let url = Url::parse(&url).map_err(Error::from_source)?;
        let (Operation { name, method, mebibytes, .. }, http) = (operation, &self.transport.http);
        let mut is_retry = false;
        loop {
            let token = self.authenticator.token().await?;
            let prepare = |request: RequestBuilder| {
                let request = body
                    .into_iter()
                    .fold(request.bearer_auth(token.expose()), RequestBuilder::json);
                let call = match *method {
                    Method::GET => http.read(name, request),
                    Method::POST => {
                        let id = ccm_core::random_uuid().to_string();
                        http.write(name, request.header("x-request-id", id)).without_throttling()
                    }
                    _ => http.write(name, request),
                };
                call.with_limit(mebibytes << 20)
            };
            let http = self.transport.send(name, method, &url, prepare).await?;
            // A 401 means that nothing was done, so even a write may be sent again.
            if http.status != 401 || !self.authenticator.discard(&token).await || is_retry {
                return Ok(Response { http, operation, _token: token });
            }
            is_retry = true;
        }
    }

    pub fn decode<T: DeserializeOwned>(&self, response: &Response<'_>) -> Result<T> {
        let Response { http, operation, .. } = response;
        if http.is_success() {
            return http.json().map_err(|error| error.context(operation.name));
        }
        let error = refusal(http).context(operation.name);
        let scope = format!("check {}", self.scope);
        Err(match http.status {
            401 => error.remedy(format!("check {}", self.authenticator.name())),
            403 => error.remedy(format!(
                "{scope}, and that the service account has the permission {}",
                operation.permission
            )),
            404 => error.remedy(format!("{scope}, and global.apiEndpoints.{}", self.setting)),
            429 => {
                let seconds = http.header("retry-after").and_then(|it| it.parse().ok());
                let pause = self.transport.http.throttle(seconds.map(Duration::from_secs));
                error.with_retry_after(pause)
            }
            _ => error,
        })
    }
}
