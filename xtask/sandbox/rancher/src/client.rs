//! A small client of Cattle's API, for real servers and the simulator alike. It shares no code with
//! the provider's, which it helps to judge.

use std::fmt;

use anyhow::{Result, ensure};
use reqwest::Method;
use sandbox::objects::{items, text};
use sandbox::until_ok;
use serde_json::{Value, json};

use crate::Key;

/// A path is given below the API's root, such as `stacks?name=web`.
#[derive(Clone)]
pub struct Client {
    http: reqwest::Client,
    url: String,
    pub key: Key,
}

/// The server's refusal of a call.
#[derive(Debug)]
pub struct Refused {
    pub status: u16,
    pub body: Value,
}

impl fmt::Display for Refused {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.status, self.body)
    }
}

impl std::error::Error for Refused {}

impl Client {
    pub fn new(url: &str, key: Key) -> Result<Self> {
        Ok(Self { http: sandbox::http_client()?, url: url.trim_end_matches('/').to_owned(), key })
    }

    pub fn with_key(&self, key: Key) -> Self {
        Self { key, ..self.clone() }
    }

    /// A null `body` is not sent.
    pub async fn call(&self, method: Method, path: &str, body: &Value) -> Result<Value> {
        let request = self.http.request(method, format!("{}/{path}", self.url));
        let request = request.basic_auth(&self.key.access, Some(&self.key.secret));
        let request = if body.is_null() { request } else { request.json(body) };
        let response = request.header("accept", "application/json").send().await?;
        let (status, bytes) = (response.status(), response.bytes().await?);
        let body = if bytes.is_empty() { Value::Null } else { serde_json::from_slice(&bytes)? };
        ensure!(status.is_success(), Refused { status: status.as_u16(), body });
        Ok(body)
    }

    pub async fn get(&self, path: &str) -> Result<Value> {
        self.call(Method::GET, path, &Value::Null).await
    }

    pub async fn post(&self, path: &str, body: Value) -> Result<Value> {
        self.call(Method::POST, path, &body).await
    }

    /// The resources that are not removed, up to Cattle's largest page.
    pub async fn list(&self, collection: &str, filters: &str) -> Result<Vec<Value>> {
        let page = self.get(&format!("{collection}?removed_null=1&limit=3000&{filters}")).await?;
        ensure!(page["pagination"]["next"].is_null(), "there are too many {collection}");
        Ok(items(&page["data"]).to_vec())
    }

    /// Creates a resource, waits until it is active, and gives its id.
    pub async fn create(&self, collection: &str, body: Value) -> Result<String> {
        let id = text(&self.post(collection, body).await?["id"]).to_owned();
        self.reach(&format!("{collection}/{id}"), "active").await.map(|()| id)
    }

    /// Deactivates a resource and deletes it, as Cattle asks for hosts, keys and accounts.
    pub async fn retire(&self, path: &str) -> Result<()> {
        self.post(&format!("{path}?action=deactivate"), json!({})).await?;
        self.reach(path, "inactive").await?;
        self.remove(path).await
    }

    pub async fn remove(&self, path: &str) -> Result<()> {
        self.call(Method::DELETE, path, &Value::Null).await?;
        until_ok(&format!("{path} is removed"), || async {
            let found = self.get(path).await?;
            ensure!(found["removed"].is_string(), "it is {}", found["state"]);
            Ok(())
        })
        .await
    }

    /// Gives an account a new key, and returns the key with its id.
    pub async fn add_key(&self, account: &str) -> Result<(String, Key)> {
        let made = self.post("apikeys", json!({"accountId": account})).await?;
        let id = text(&made["id"]).to_owned();
        self.reach(&format!("apikeys/{id}"), "active").await.map(|()| (id, Key::of(&made)))
    }

    pub async fn reach(&self, path: &str, state: &str) -> Result<()> {
        until_ok(&format!("{path} is {state}"), || async {
            let found = self.get(path).await?;
            ensure!(
                found["state"] == state,
                "{} {}",
                found["state"],
                found["transitioningMessage"]
            );
            Ok(())
        })
        .await
    }
}

impl Key {
    /// From a credential as the API shows it.
    pub(crate) fn of(credential: &Value) -> Self {
        let [access, secret] =
            ["publicValue", "secretValue"].map(|it| text(&credential[it]).into());
        Self { access, secret }
    }
}
