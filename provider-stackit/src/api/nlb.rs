//! The calls of the network load balancer API.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use ccm_core::{Error, Http, Result, null_as_default, path_segment};
use reqwest::Method;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use super::wire::{Credential, LoadBalancer};
use super::{Body, Client, Operation};

const GET: Operation = Operation::new("GetLoadBalancer", Method::GET, "nlb.loadbalancer.get");
const LIST: Operation = Operation::new("ListLoadBalancers", Method::GET, "nlb.loadbalancer.list");
const CREATE: Operation =
    Operation::new("CreateLoadBalancer", Method::POST, "nlb.loadbalancer.create");
const UPDATE: Operation =
    Operation::new("UpdateLoadBalancer", Method::PUT, "nlb.loadbalancer.update");
const DELETE: Operation =
    Operation::new("DeleteLoadBalancer", Method::DELETE, "nlb.loadbalancer.delete");
const LIST_CREDENTIALS: Operation =
    Operation::new("ListCredentials", Method::GET, "nlb.credentials.list");
const CREATE_CREDENTIAL: Operation =
    Operation::new("CreateCredentials", Method::POST, "nlb.credentials.create");
const UPDATE_CREDENTIAL: Operation =
    Operation::new("UpdateCredentials", Method::PUT, "nlb.credentials.update");
const DELETE_CREDENTIAL: Operation =
    Operation::new("DeleteCredentials", Method::DELETE, "nlb.credentials.delete");
const QUOTA: Operation = Operation::new("GetQuota", Method::GET, "nlb.quota.get");

pub(super) const QUOTA_REMEDY: &str =
    "delete what the project no longer uses, or ask STACKIT for a higher quota";

/// The body of a credential's create or update.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Login<'a> {
    pub display_name: &'a str,
    pub username: &'a str,
    pub password: &'a str,
}

impl Login<'_> {
    fn body(&self) -> Result<Body<'_>> {
        Ok(Body { secret: self.password, ..Body::of(self)? })
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Page {
    #[serde(deserialize_with = "null_as_default")]
    load_balancers: Vec<Named>,
    #[serde(deserialize_with = "null_as_default")]
    next_page_id: String,
}

#[derive(Deserialize)]
struct Named {
    name: String,
}

pub(crate) struct Nlb {
    client: Client,
    /// Whether the configured URL has shown itself to be the API.
    is_confirmed: AtomicBool,
}

impl Nlb {
    pub(super) fn new(client: Client) -> Self {
        Self { client, is_confirmed: AtomicBool::new(false) }
    }

    pub async fn load_balancer(&self, name: &str) -> Result<Option<LoadBalancer>> {
        let found = self.client.find(&GET, &balancer_path(name)).await?;
        self.is_confirmed.fetch_or(found.is_some(), Ordering::Relaxed);
        Ok(found)
    }

    /// Fails unless the URL leads to the API, without which a 404 proves nothing.
    pub async fn confirm_endpoint(&self) -> Result<()> {
        if !self.is_confirmed.load(Ordering::Relaxed) {
            match self
                .client
                .call::<Page>(&LIST, "load-balancers?pageSize=1", Body::default())
                .await
            {
                // The Go controller needs no right to list. A refusal shows that the path exists.
                Err(error) if error.status() != Some(403) => return Err(error),
                _ => self.is_confirmed.store(true, Ordering::Relaxed),
            }
        }
        Ok(())
    }

    pub async fn load_balancer_names(&self) -> Result<Vec<String>> {
        let (mut names, mut next) = (Vec::new(), String::new());
        for _ in 0..Http::MAX_PAGES {
            let path = format!("load-balancers?pageSize=100{next}");
            let page: Page = self.client.call(&LIST, &path, Body::default()).await?;
            names.extend(page.load_balancers.into_iter().map(|balancer| balancer.name));
            if page.next_page_id.is_empty() {
                return Ok(names);
            }
            next = format!("&pageId={}", path_segment(&page.next_page_id));
        }
        Err(Error::transient(format!("more than the limit of {} pages", Http::MAX_PAGES))
            .context(LIST.name))
    }

    pub async fn create(&self, body: &LoadBalancer) -> Result<LoadBalancer> {
        self.client.call(&CREATE, "load-balancers", Body::of(body)?).await
    }

    pub async fn update(&self, body: &LoadBalancer) -> Result<LoadBalancer> {
        self.client.call(&UPDATE, &balancer_path(&body.name), Body::of(body)?).await
    }

    pub async fn delete(&self, name: &str) -> Result<()> {
        self.client.find::<IgnoredAny>(&DELETE, &balancer_path(name)).await.map(drop)
    }

    pub async fn credentials(&self) -> Result<Vec<Credential>> {
        #[derive(Deserialize)]
        struct Listing {
            #[serde(default, deserialize_with = "null_as_default")]
            credentials: Vec<Credential>,
        }
        let listing: Listing =
            self.client.call(&LIST_CREDENTIALS, "credentials", Body::default()).await?;
        Ok(listing.credentials)
    }

    /// Returns the new credential's reference.
    pub async fn create_credential(&self, login: &Login<'_>) -> Result<String> {
        #[derive(Deserialize)]
        struct Created {
            credential: Credential,
        }
        let created: Created =
            self.client.call(&CREATE_CREDENTIAL, "credentials", login.body()?).await?;
        Ok(created.credential.credentials_ref)
    }

    pub async fn update_credential(&self, reference: &str, login: &Login<'_>) -> Result<()> {
        let path = credential_path(reference);
        self.client.call::<IgnoredAny>(&UPDATE_CREDENTIAL, &path, login.body()?).await.map(drop)
    }

    pub async fn delete_credential(&self, reference: &str) -> Result<()> {
        let path = credential_path(reference);
        self.client.find::<IgnoredAny>(&DELETE_CREDENTIAL, &path).await.map(drop)
    }

    /// For the `check` command: makes the read that every sync starts with.
    pub async fn check(self: Arc<Self>) -> Result<String> {
        self.load_balancer("ccm-check").await?;
        self.confirm_endpoint().await?;
        Ok("it answers for this project".to_owned())
    }

    /// For the `check` command: fails if no further load balancer or credential would fit.
    pub async fn check_quota(self: Arc<Self>) -> Result<String> {
        let quota: serde_json::Value = self.client.call(&QUOTA, "quota", Body::default()).await?;
        let describe =
            |field: &str, what: &str| {
                let used = quota[format!("used{field}")].as_u64().unwrap_or(0);
                // No limit is written as -1.
                match quota[format!("max{field}")].as_u64() {
                    None => Ok(format!("{used} {what}")),
                    Some(most) if used < most => Ok(format!("{used} of {most} {what}")),
                    Some(most) => Err(Error::invalid(format!("all {most} {what} are in use"))
                        .remedy(QUOTA_REMEDY)),
                }
            };
        let balancers = describe("LoadBalancers", "load balancers")?;
        Ok(format!("{balancers} and {} in use", describe("Credentials", "credentials")?))
    }
}

fn balancer_path(name: &str) -> String {
    format!("load-balancers/{}", path_segment(name))
}

fn credential_path(reference: &str) -> String {
    format!("credentials/{}", path_segment(reference))
}
