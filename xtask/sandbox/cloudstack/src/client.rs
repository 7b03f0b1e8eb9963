//! A small client of the API, for real servers and the simulator alike. It shares no code with the
//! provider's, which it helps to judge.

use std::fmt;
use std::time::Duration;

use anyhow::{Context, Result};
use k8s_openapi::jiff::SignedDuration;
use sandbox::objects::{items, text};
use serde_json::Value;
use tokio::time::{Instant, sleep, timeout};

use crate::server::sign;

const SOONEST_POLL: Duration = Duration::from_millis(100);
const JOB_DEADLINE: Duration = Duration::from_secs(600);
/// The default of `default.page.size`.
const PAGE_SIZE: usize = 500;

/// A request is written `command&name=value&…`, with no encoding.
#[derive(Clone)]
pub struct Client {
    http: reqwest::Client,
    url: String,
    pub keys: (String, String),
    pub project: Option<String>,
}

/// The server's refusal of a call, or the failure of its job.
#[derive(Debug)]
pub struct Refused {
    pub code: u64,
    pub text: String,
    pub is_from_job: bool,
}

impl Refused {
    fn new(error: &Value, is_from_job: bool) -> Self {
        let text = error["errortext"].as_str().map_or_else(|| error.to_string(), str::to_owned);
        Self { code: error["errorcode"].as_u64().unwrap_or_default(), text, is_from_job }
    }
}

impl fmt::Display for Refused {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.code, self.text)
    }
}

impl std::error::Error for Refused {}

impl Client {
    pub fn new(url: &str, keys: (String, String), project: Option<String>) -> Result<Self> {
        Ok(Self { http: sandbox::http_client()?, url: url.to_owned(), keys, project })
    }

    /// The response, without its wrapper.
    pub async fn call(&self, request: &str) -> Result<Value> {
        let expires = sandbox::now() + SignedDuration::from_mins(10);
        let project = self.project.as_ref().map(|id| format!("&projectid={id}"));
        let all = format!(
            "command={request}&response=json&signatureversion=3&expires={}&apiKey={}{}",
            expires.strftime("%Y-%m-%dT%H:%M:%SZ"),
            self.keys.0,
            project.filter(|_| takes_project(request)).unwrap_or_default()
        );
        let pairs = all.split('&').filter_map(|pair| pair.split_once('='));
        let mut form = Vec::from_iter(pairs.map(|(name, value)| (name.into(), value.into())));
        form.push(("signature".into(), sign(&form, &self.keys.1)));
        let respond = async {
            let response = self.http.post(&self.url).form(&form).send().await?;
            let body = inner(&response.json().await?).clone();
            match body["errorcode"].is_null() {
                true => anyhow::Ok(body),
                false => Err(Refused::new(&body, false).into()),
            }
        };
        respond.await.with_context(|| command(request).to_owned())
    }

    /// The result of the call, or of its job if it starts one.
    pub async fn run(&self, request: &str) -> Result<Value> {
        let response = self.call(request).await?;
        let Some(id) = response["jobid"].as_str() else { return Ok(response) };
        self.finish(id).await.with_context(|| command(request).to_owned())
    }

    pub async fn finish(&self, job: &str) -> Result<Value> {
        let start = Instant::now();
        let poll = async {
            loop {
                sleep(SOONEST_POLL.max(start.elapsed() / 10)).await;
                let mut job = self.call(&format!("queryAsyncJobResult&jobid={job}")).await?;
                match job["jobstatus"].as_u64() {
                    Some(0) => {}
                    Some(1) => return Ok(job["jobresult"].take()),
                    _ => return Err(Refused::new(&job["jobresult"], true).into()),
                }
            }
        };
        timeout(JOB_DEADLINE, poll).await.context("the job does not end")?
    }

    /// The id of what the request creates.
    pub async fn create(&self, request: &str) -> Result<String> {
        let result = self.run(request).await?;
        let made = inner(&result);
        let id = made.get(0).unwrap_or(made)["id"].as_str();
        id.map(str::to_owned).with_context(|| format!("{} gave no id", command(request)))
    }

    /// Every page of a listing.
    pub async fn list(&self, request: &str) -> Result<Vec<Value>> {
        let mut all = Vec::new();
        for number in 1.. {
            let scope = if is_scoped(request) { "&listall=true" } else { "" };
            let page = format!("{request}{scope}&page={number}&pagesize={PAGE_SIZE}");
            let page = self.call(&page).await?;
            let page = items(inner(&page));
            all.extend_from_slice(page);
            if page.len() != PAGE_SIZE {
                break;
            }
        }
        Ok(all)
    }

    /// The id of a listing's first item.
    pub async fn find(&self, request: &str) -> Result<Option<String>> {
        Ok(self.list(request).await?.first().map(|it| text(&it["id"]).to_owned()))
    }

    pub async fn require(&self, request: &str) -> Result<String> {
        self.find(request).await?.with_context(|| format!("{request} lists nothing"))
    }
}

fn command(request: &str) -> &str {
    request.split('&').next().unwrap_or_default()
}

/// Other commands take their owner from the entity that they name.
fn takes_project(request: &str) -> bool {
    const OWNING: [&str; 4] =
        ["associateIpAddress", "createNetwork", "createVPC", "deployVirtualMachine"];
    OWNING.contains(&command(request)) || is_scoped(request)
}

/// Whether it is a listing by owner, and not of one rule's parts.
fn is_scoped(request: &str) -> bool {
    const UNSCOPED: [&str; 2] = ["listLoadBalancerRuleInstances", "listLBStickinessPolicies"];
    request.starts_with("list") && !UNSCOPED.contains(&command(request))
}

/// The one object or list inside a wrapper, whatever its name.
fn inner(wrapper: &Value) -> &Value {
    let mut values = wrapper.as_object().into_iter().flatten().map(|(_, value)| value);
    values.find(|it| it.is_object() || it.is_array()).unwrap_or(&Value::Null)
}
