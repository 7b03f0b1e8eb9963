//! The calls of the network load balancer API.

use std::sync::Arc;

use ccm_core::{Answer, Error, ErrorKind, Result, null_as_default, paginate, path_segment};
use reqwest::Method;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::client::{Client, Operation};
use super::transport::{explanation, refusal};
use super::wire::{Credential, LoadBalancer, Pool, Summary};

const GET: Operation = Operation::new("GetLoadBalancer", Method::GET, "nlb.loadbalancer.get");
const LIST: Operation = Operation::list("ListLoadBalancers", "nlb.loadbalancer.list", 32);
const LIST_WHOLE: Operation = Operation::list("ListLoadBalancers", "nlb.loadbalancer.list", 8);
const CREATE: Operation =
    Operation::new("CreateLoadBalancer", Method::POST, "nlb.loadbalancer.create");
const UPDATE: Operation =
    Operation::new("UpdateLoadBalancer", Method::PUT, "nlb.loadbalancer.update");
const UPDATE_POOL: Operation =
    Operation::new("UpdateTargetPool", Method::PUT, "nlb.targetpool.replace");
const DELETE: Operation =
    Operation::new("DeleteLoadBalancer", Method::DELETE, "nlb.loadbalancer.delete");
const LIST_CREDENTIALS: Operation = Operation::list("ListCredentials", "nlb.credentials.list", 32);
const CREATE_CREDENTIAL: Operation =
    Operation::new("CreateCredentials", Method::POST, "nlb.credentials.create");
const UPDATE_CREDENTIAL: Operation =
    Operation::new("UpdateCredentials", Method::PUT, "nlb.credentials.update");
const DELETE_CREDENTIAL: Operation =
    Operation::new("DeleteCredentials", Method::DELETE, "nlb.credentials.delete");
const QUOTA: Operation = Operation::new("GetQuota", Method::GET, "nlb.quota.get");

/// The reason of an update that STACKIT refuses because it keeps the address ephemeral. STACKIT's
/// Go controller sends such updates, and its Gardener extension says that they are refused.
pub(crate) const EPHEMERAL_ADDRESS: &str = "EphemeralAddress";
/// The name of no load balancer.
pub(super) const UNUSED_NAME: &str = "ccm-check";
const LONGEST_PAGE_ID: usize = 4096;
const QUOTA_REMEDY: &str =
    "delete what the project no longer uses, or ask STACKIT for a higher quota";

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", bound = "T: DeserializeOwned")]
struct Page<T> {
    #[serde(default = "Vec::new", deserialize_with = "null_as_default")]
    load_balancers: Vec<T>,
    #[serde(default, deserialize_with = "null_as_default")]
    next_page_id: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Quota {
    used_load_balancers: Option<i64>,
    max_load_balancers: Option<i64>,
    used_credentials: Option<i64>,
    max_credentials: Option<i64>,
}

impl Quota {
    pub fn load_balancers(&self) -> Result<String> {
        usage(self.used_load_balancers, self.max_load_balancers, "load balancers")
    }

    pub fn credentials(&self) -> Result<String> {
        usage(self.used_credentials, self.max_credentials, "credentials")
    }
}

/// Fails if no more would fit. No limit is written as -1.
fn usage(used: Option<i64>, most: Option<i64>, what: &str) -> Result<String> {
    match (used.unwrap_or(0), most.unwrap_or(-1)) {
        (used, ..0) => Ok(format!("{used} {what}")),
        (used, most) if used < most => Ok(format!("{used} of {most} {what}")),
        (_, all) => {
            Err(Error::invalid(format!("all {all} {what} are in use")).remedy(QUOTA_REMEDY))
        }
    }
}

pub(crate) struct Nlb(pub(super) Client);

impl Nlb {
    pub async fn load_balancer(&self, name: &str) -> Result<Option<LoadBalancer>> {
        self.0.find(&GET, &balancer_path(name), is_no_web_page).await
    }

    pub async fn load_balancers(&self) -> Result<Vec<Summary>> {
        self.list(&LIST, |_| ()).await
    }

    /// Pools mostly have the targets of the pool before, and then share them.
    pub async fn whole_load_balancers(&self) -> Result<Vec<LoadBalancer>> {
        let share_targets = |page: &mut [LoadBalancer]| {
            let mut last = Arc::default();
            for pool in page.iter_mut().flat_map(|balancer| &mut balancer.target_pools) {
                if pool.targets != last {
                    last = pool.targets.clone();
                }
                pool.targets = Arc::clone(&last);
            }
        };
        self.list(&LIST_WHOLE, share_targets).await
    }

    async fn list<T: DeserializeOwned>(
        &self,
        operation: &Operation,
        shrink: fn(&mut [T]),
    ) -> Result<Vec<T>> {
        let fetch = |query: String| async move {
            let mut page: Page<T> =
                self.0.read(operation, &format!("load-balancers?pageSize=100{query}")).await?;
            shrink(&mut page.load_balancers);
            let Page { load_balancers, next_page_id: id } = page;
            if id.len() > LONGEST_PAGE_ID {
                let problem = format!("nextPageId is over the limit of {LONGEST_PAGE_ID} bytes");
                return Err(Error::transient(problem));
            }
            Ok((load_balancers, (!id.is_empty()).then(|| format!("&pageId={}", path_segment(&id)))))
        };
        paginate(String::new(), fetch).await.map_err(|it| it.context("listing load balancers"))
    }

    pub async fn create(&self, body: &LoadBalancer) -> Result<LoadBalancer> {
        self.post(&CREATE, "load-balancers", body, Quota::load_balancers).await
    }

    pub async fn update(&self, body: &LoadBalancer) -> Result<LoadBalancer> {
        let (operation, path) = (UPDATE, balancer_path(&body.name));
        let response = self.0.send(&operation, &path, Some(body)).await?;
        let is_about_it = |text: String| text.to_lowercase().contains("ephemeral");
        let is_barred = body.options.ephemeral_address
            && matches!(response.http.status, 400 | 409)
            && explanation(&response.http).is_some_and(is_about_it);
        let stored = self.0.decode(&response);
        stored.map_err(|error| if is_barred { error.with_reason(EPHEMERAL_ADDRESS) } else { error })
    }

    pub async fn update_pool(&self, balancer: &str, pool: &Pool) -> Result<()> {
        let path = format!("{}/target-pools/{}", balancer_path(balancer), path_segment(&pool.name));
        self.0.write::<IgnoredAny>(&UPDATE_POOL, &path, pool).await.map(drop)
    }

    pub async fn delete(&self, name: &str) -> Result<()> {
        self.0.find::<IgnoredAny>(&DELETE, &balancer_path(name), is_no_web_page).await.map(drop)
    }

    pub async fn credentials(&self) -> Result<Vec<Credential>> {
        #[derive(Deserialize)]
        struct Listing {
            #[serde(default, deserialize_with = "null_as_default")]
            credentials: Vec<Credential>,
        }
        Ok(self.0.read::<Listing>(&LIST_CREDENTIALS, "credentials").await?.credentials)
    }

    /// Returns the new credential's reference.
    pub async fn create_credential(&self, login: &Value) -> Result<String> {
        #[derive(Deserialize)]
        struct Created {
            credential: Credential,
        }
        let created: Created =
            self.post(&CREATE_CREDENTIAL, "credentials", login, Quota::credentials).await?;
        Ok(created.credential.credentials_ref)
    }

    pub async fn update_credential(&self, reference: &str, login: &Value) -> Result<()> {
        let path = credential_path(reference);
        self.0.write::<IgnoredAny>(&UPDATE_CREDENTIAL, &path, login).await.map(drop)
    }

    pub async fn delete_credential(&self, reference: &str) -> Result<()> {
        let path = credential_path(reference);
        self.0.find::<IgnoredAny>(&DELETE_CREDENTIAL, &path, is_no_web_page).await.map(drop)
    }

    /// Fails unless the URL leads to the API, and the API lets us in.
    pub async fn probe(&self) -> Result<()> {
        match self.0.read::<Page<Summary>>(&LIST, "load-balancers?pageSize=1").await {
            // The Go controller needs no right to list. A refusal shows that the path exists.
            Err(error) if error.is_forbidden() => self.load_balancer(UNUSED_NAME).await.map(drop),
            page => page.map(drop),
        }
    }

    pub(super) async fn quota(&self) -> Result<Quota> {
        self.0.read(&QUOTA, "quota").await
    }

    /// A create. Its 429 is a rate limit, unless the message or the quota says that nothing fits.
    async fn post<T: DeserializeOwned>(
        &self,
        operation: &Operation,
        path: &str,
        body: &impl Serialize,
        usage: fn(&Quota) -> Result<String>,
    ) -> Result<T> {
        let response = self.0.send(operation, path, Some(body)).await?;
        let http = &response.http;
        let is_full = http.status == 429
            && http.header("retry-after").is_none()
            && (explanation(http).is_some_and(|text| names_the_quota(&text))
                || self.quota().await.is_ok_and(|quota| usage(&quota).is_err()));
        if is_full {
            let error = refusal(http).context(operation.name);
            return Err(error.with_kind(ErrorKind::Invalid).remedy(QUOTA_REMEDY));
        }
        self.0.decode(&response)
    }
}

fn names_the_quota(message: &str) -> bool {
    let words = ["quota", "number of load balanc", "number of credentials"];
    words.iter().any(|words| message.to_lowercase().contains(words))
}

/// The body of this API's 404 is not documented, so only what is plainly a proxy's is ruled out.
fn is_no_web_page(response: &Answer) -> bool {
    !response.body.trim_ascii_start().starts_with(b"<")
}

fn balancer_path(name: &str) -> String {
    format!("load-balancers/{}", path_segment(name))
}

fn credential_path(reference: &str) -> String {
    format!("credentials/{}", path_segment(reference))
}
