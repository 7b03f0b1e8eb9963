//! CloudStack's API: signed calls, paged listings and asynchronous jobs. Nothing here knows Kubernetes.

mod answer;
mod signing;
mod types;

use std::collections::HashSet;
use std::time::Duration;

use ccm_core::{Error, ErrorKind, Http, Result};
use k8s_openapi::jiff::{SignedDuration, Timestamp};
use reqwest::header::CONTENT_TYPE;
use reqwest::{Method, Url};
use secrecy::{ExposeSecret, SecretString};
use serde::Deserialize;
use serde_json::value::RawValue;
use tokio::sync::OnceCell;

use self::answer::Page;
pub use self::answer::{Progress, Queued, is_refusal};
pub use self::types::*;

const SIGNATURE_LIFETIME: SignedDuration = SignedDuration::from_mins(15);
/// Listing VMs is the one slow thing that a management server does within a call.
const VM_LISTING_DEADLINE: Duration = Duration::from_secs(60);
/// A throttled call was not executed, so it is safe to repeat after the shared pause.
const ATTEMPTS_WHILE_THROTTLED: usize = 4;
const MAX_ITEMS: usize = 100_000;

type Parameters<'a> = [(&'a str, &'a str)];

pub struct Endpoint {
    pub url: Url,
    pub key: SecretString,
    pub secret: SecretString,
}

pub struct Api {
    http: Http,
    endpoint: Endpoint,
    /// As configured: a UUID or a name.
    project: Option<String>,
    resolved_project: OnceCell<String>,
}

impl Api {
    pub fn new(http: Http, endpoint: Endpoint, project: Option<String>) -> Self {
        Self { http, endpoint, project, resolved_project: OnceCell::new() }
    }

    /// Unlike the Go controller's probe, this one is open to the User role.
    pub async fn version(&self) -> Result<Version> {
        #[derive(Deserialize)]
        struct Capabilities {
            capability: Capability,
        }
        #[derive(Deserialize)]
        struct Capability {
            cloudstackversion: String,
        }
        let read = |value: &RawValue| {
            answer::parse::<Capabilities>(value)?.capability.cloudstackversion.parse()
        };
        self.call(Method::GET, "listCapabilities", &[], read).await
    }

    /// The parameter `projectid`, if a project is configured.
    pub async fn project(&self) -> Result<Option<(&str, &str)>> {
        let id = match &self.project {
            None => return Ok(None),
            Some(id) if is_uuid(id) => id,
            Some(name) => {
                self.resolved_project.get_or_try_init(|| self.project_named(name)).await?
            }
        };
        Ok(Some(("projectid", id)))
    }

    async fn project_named(&self, name: &str) -> Result<String> {
        let mut projects = self.all_pages::<Project>(&[("name", name)]).await?;
        projects.retain(|project| project.name.eq_ignore_ascii_case(name));
        match <[Project; 1]>::try_from(projects) {
            Ok([project]) => Ok(project.id),
            Err(found) => Err(Error::invalid(format!(
                "the key's account has {} projects named \"{name:.80}\"",
                found.len()
            ))
            .remedy("set project-id in the cloud-config to the project's UUID")),
        }
    }

    /// Every match in the configured project or account. Items can shift between pages, so absence
    /// from a long listing proves nothing.
    pub async fn list<T: Listed>(&self, filters: &Parameters<'_>) -> Result<Vec<T>> {
        let mut parameters = filters.to_vec();
        if T::SCOPED {
            parameters.push(("listall", "true"));
            parameters.extend(self.project().await?);
        }
        self.all_pages(&parameters).await
    }

    /// One entity; `None` only if the server says plainly that it has none with this id.
    pub async fn get<T: Listed>(&self, id: &str, details: &Parameters<'_>) -> Result<Option<T>> {
        match self.list::<T>(&[details, &[("id", id)]].concat()).await {
            Ok(items) if items.is_empty() => Ok(None),
            Ok(items) => match items.into_iter().find(|item| item.id() == id) {
                None => Err(Error::transient(format!(
                    "{}: the answer is about another id than {id}",
                    T::COMMAND
                ))),
                found => Ok(found),
            },
            Err(error) if answer::is_unknown_id(&error) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// An entity that something else has just pointed to.
    pub async fn require<T: Listed>(&self, id: &str) -> Result<T> {
        self.get(id, &[])
            .await?
            .ok_or_else(|| Error::transient(format!("{}: {id} was not found", T::COMMAND)))
    }

    /// The server's page size is unknown and may not be exceeded, so the first answer sets it.
    async fn all_pages<T: Listed>(&self, parameters: &Parameters<'_>) -> Result<Vec<T>> {
        let Page { count, mut items } =
            self.call(Method::GET, T::COMMAND, parameters, Page::<T>::read).await?;
        if count <= items.len() {
            return Ok(items);
        }
        let pages = page_count(count, items.len()).map_err(|error| error.context(T::COMMAND))?;
        let size = items.len().to_string();
        let mut seen: HashSet<String> = items.iter().map(|item| item.id().to_owned()).collect();
        for number in 2..=pages {
            let (number, before) = (number.to_string(), items.len());
            let paged = [parameters, &[("page", &number), ("pagesize", &size)]].concat();
            let page = self.call(Method::GET, T::COMMAND, &paged, Page::<T>::read).await?;
            items.extend(page.items.into_iter().filter(|item| seen.insert(item.id().to_owned())));
            if items.len() == before || items.len() >= count {
                break;
            }
        }
        Ok(items)
    }

    /// Sends a changing command, all of which run as jobs.
    pub async fn submit(
        &self,
        command: &'static str,
        parameters: &Parameters<'_>,
    ) -> Result<Queued> {
        self.call(Method::POST, command, parameters, |value| answer::parse(value)).await
    }

    /// [`submit`](Self::submit) for a command that records an entity before it answers.
    pub async fn create(
        &self,
        command: &'static str,
        parameters: &Parameters<'_>,
    ) -> Result<Queued> {
        let queued =
            Some(self.submit(command, parameters).await?).filter(|queued| !queued.id.is_empty());
        queued.ok_or_else(|| Error::transient(format!("{command}: the answer has no id")))
    }

    pub async fn progress(&self, job: &str) -> Result<Progress> {
        self.call(Method::GET, "queryAsyncJobResult", &[("jobid", job)], Progress::read).await
    }

    async fn call<T>(
        &self,
        method: Method,
        command: &'static str,
        parameters: &Parameters<'_>,
        read: impl FnOnce(&RawValue) -> Result<T>,
    ) -> Result<T> {
        let mut attempts = 1;
        let answer = loop {
            match self.prepare(&method, command, parameters).send().await {
                Err(error)
                    if error.kind() == ErrorKind::Throttled
                        && attempts < ATTEMPTS_WHILE_THROTTLED =>
                {
                    attempts += 1
                }
                answer => break answer?,
            }
        };
        answer::unwrap(answer.status, &answer.body)
            .and_then(read)
            .map_err(|error| error.context(command))
    }

    fn prepare(
        &self,
        method: &Method,
        command: &'static str,
        parameters: &Parameters<'_>,
    ) -> ccm_core::Call<'_> {
        let Endpoint { url, key, secret } = &self.endpoint;
        let expires =
            (Timestamp::now() + SIGNATURE_LIFETIME).strftime("%Y-%m-%dT%H:%M:%SZ").to_string();
        let envelope = [
            ("command", command),
            ("apiKey", key.expose_secret()),
            ("response", "json"),
            ("signatureversion", "3"),
            ("expires", &expires),
        ];
        let query = signing::signed_query([parameters, &envelope].concat(), secret);
        let mut url = url.clone();
        if method == Method::POST {
            let request = self
                .http
                .request(Method::POST, url)
                .header(CONTENT_TYPE, "application/x-www-form-urlencoded");
            return self.http.write(command, request.body(query));
        }
        url.set_query(Some(&query));
        let call = self.http.read(command, self.http.request(Method::GET, url));
        if [Vm::COMMAND, Member::COMMAND].contains(&command) {
            call.with_deadline(VM_LISTING_DEADLINE)
        } else {
            call
        }
    }
}

/// How many pages a listing needs, unless that is past a limit.
fn page_count(items: usize, page_size: usize) -> Result<usize> {
    if page_size == 0 {
        return Err(Error::transient(format!("the answer counts {items} items and holds none")));
    }
    match items.div_ceil(page_size) {
        pages if pages <= Http::MAX_PAGES && items <= MAX_ITEMS => Ok(pages),
        _ => Err(Error::transient(format!(
            "{items} items at {page_size} a page are past the limit of {} pages and {MAX_ITEMS} items",
            Http::MAX_PAGES
        ))
        .remedy("set project-id, use the keys of a smaller account, or raise default.page.size")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_endless_listing_is_refused_after_its_first_page() {
        assert_eq!(page_count(620, 500), Ok(2));
        assert_eq!(page_count(20_000, 20), Ok(1000));
        for (items, size) in [(20_001, 20), (100_001, 500), (usize::MAX, 1)] {
            assert!(
                page_count(items, size)
                    .unwrap_err()
                    .to_string()
                    .contains("limit of 1000 pages and 100000 items")
            );
        }
        assert!(page_count(1, 0).is_err());
    }
}
