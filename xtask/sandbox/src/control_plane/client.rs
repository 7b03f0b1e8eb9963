//! Reading and writing any object as JSON, by its path.

use std::fmt;

use anyhow::{Context, Result};
use bytes::Bytes;
use http::Method;
use http::header::{AUTHORIZATION, CONTENT_TYPE};
use serde_json::Value;

use super::ControlPlane;
use crate::objects::{items, name, text};
use crate::{PATIENCE, until, until_ok};

/// The API server's response to a request that it did not carry out; found with `downcast_ref`.
#[derive(Debug)]
pub struct Refusal {
    /// The HTTP status.
    pub status: u16,
    /// The server's explanation.
    pub message: String,
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.status, self.message)
    }
}

impl std::error::Error for Refusal {}

fn unless_missing(outcome: Result<Value>) -> Result<Option<Value>> {
    match outcome {
        Err(error)
            if error.downcast_ref().is_some_and(|refusal: &Refusal| refusal.status == 404) =>
        {
            Ok(None)
        }
        other => other.map(Some),
    }
}

impl ControlPlane {
    /// An administrator's request to [`send`](Self::send), for what the other methods do not cover.
    pub fn request(&self, method: Method, path: &str) -> http::request::Builder {
        let login = format!("Bearer {}", self.admin_token());
        http::Request::builder().method(method).uri(path).header(AUTHORIZATION, login)
    }

    async fn call(
        &self,
        method: Method,
        path: &str,
        body: Option<(&str, &Value)>,
    ) -> Result<Value> {
        let request = self.request(method.clone(), path);
        let request = match body {
            Some((kind, body)) => {
                request.header(CONTENT_TYPE, kind).body(serde_json::to_vec(body)?.into())?
            }
            None => request.body(Bytes::new())?,
        };
        let exchange = async {
            let (parts, body) = self.send(request).await?.into_parts();
            anyhow::Ok((parts.status, axum::body::to_bytes(body, usize::MAX).await?))
        };
        let (status, body) = tokio::time::timeout(PATIENCE, exchange).await??;
        if status.is_success() {
            return Ok(serde_json::from_slice(&body)?);
        }
        let message = String::from_utf8_lossy(&body).into_owned();
        let refusal = Refusal { status: status.as_u16(), message };
        Err(anyhow::Error::new(refusal).context(format!("{method} {path}")))
    }

    /// The object at `path`, which must exist.
    pub async fn get(&self, path: &str) -> Result<Value> {
        self.call(Method::GET, path, None).await
    }

    /// The object at `path`, if it exists.
    pub async fn find(&self, path: &str) -> Result<Option<Value>> {
        unless_missing(self.get(path).await)
    }

    /// The objects of the collection at `path`.
    pub async fn list(&self, path: &str) -> Result<Vec<Value>> {
        let mut listing = self.get(path).await?;
        listing["items"].as_array_mut().map(std::mem::take).context("the response is no listing")
    }

    /// Adds an object to the collection at `path`.
    pub async fn create(&self, path: &str, object: &Value) -> Result<Value> {
        self.call(Method::POST, path, Some(("application/json", object))).await
    }

    /// Replaces the object at `path`.
    pub async fn replace(&self, path: &str, object: &Value) -> Result<Value> {
        self.call(Method::PUT, path, Some(("application/json", object))).await
    }

    /// Applies a JSON merge patch.
    pub async fn patch(&self, path: &str, patch: &Value) -> Result<Value> {
        self.call(Method::PATCH, path, Some(("application/merge-patch+json", patch))).await
    }

    /// Applies a strategic merge patch, which merges lists such as conditions by their key.
    pub async fn patch_strategic(&self, path: &str, patch: &Value) -> Result<Value> {
        self.call(Method::PATCH, path, Some(("application/strategic-merge-patch+json", patch)))
            .await
    }

    /// Asks for deletion, without waiting for finalizers. A missing object is no error.
    pub async fn delete(&self, path: &str) -> Result<()> {
        unless_missing(self.call(Method::DELETE, path, None).await).map(drop)
    }

    /// Waits until the object at `path` exists and passes `test`, and returns it.
    pub async fn wait_for(
        &self,
        path: &str,
        what: &str,
        test: impl Fn(&Value) -> bool,
    ) -> Result<Value> {
        until_ok(&format!("{path} {what}"), || async {
            let mut object = self.get(path).await?;
            if test(&object) {
                return Ok(object);
            }
            for (part, bulk) in [("metadata", "managedFields"), ("status", "images")] {
                object[part].as_object_mut().map(|fields| fields.remove(bulk));
            }
            anyhow::bail!("it is {object}")
        })
        .await
    }

    /// Waits until nothing is at `path`.
    pub async fn wait_gone(&self, path: &str) -> Result<()> {
        until(&format!("{path} is gone"), || async { Ok(self.find(path).await?.is_none()) }).await
    }

    /// Creates or updates an object of any kind. A CRD is being served on return.
    pub async fn apply(&self, object: &Value) -> Result<Value> {
        let path = self.path_of(object).await?;
        let request = format!("{path}?fieldManager=sandbox&force=true");
        let applied = self
            .call(Method::PATCH, &request, Some(("application/apply-patch+yaml", object)))
            .await?;
        if object["kind"] == "CustomResourceDefinition" {
            let spec = &object["spec"];
            let served =
                items(&spec["versions"]).iter().filter(|version| version["served"] == true);
            for version in served.map(|version| text(&version["name"])).collect::<Vec<_>>() {
                let path = format!(
                    "/apis/{}/{version}/{}",
                    text(&spec["group"]),
                    text(&spec["names"]["plural"])
                );
                self.wait_for(&path, "is served", |_| true).await?;
            }
        }
        Ok(applied)
    }

    /// Where an object lives, by the API server's discovery.
    pub async fn path_of(&self, object: &Value) -> Result<String> {
        let version = text(&object["apiVersion"]);
        let root = if version.contains('/') {
            format!("/apis/{version}")
        } else {
            format!("/api/{version}")
        };
        let is_its_kind =
            |entry: &&Value| entry["kind"] == object["kind"] && !text(&entry["name"]).contains('/');
        let find =
            |discovery: &Value| items(&discovery["resources"]).iter().find(is_its_kind).cloned();
        let discovery = self
            .wait_for(&root, &format!("offers {}", object["kind"]), |all| find(all).is_some())
            .await?;
        let resource = find(&discovery).context("unknown kind")?;
        let scope = match object["metadata"]["namespace"].as_str().unwrap_or("default") {
            namespace if resource["namespaced"] == true => format!("/namespaces/{namespace}"),
            _ => String::new(),
        };
        Ok(format!("{root}{scope}/{}/{}", text(&resource["name"]), name(object)))
    }
}
