//! CloudStack's API: signed calls, paged listings and asynchronous jobs. Nothing here knows Kubernetes.

mod permissions;
mod response;
mod signing;
mod types;

use std::collections::HashSet;
use std::time::Duration;

use ccm_core::{Error, ErrorKind, Http, Result, Secret, paginate};
use k8s_openapi::jiff::SignedDuration;
use reqwest::header::CONTENT_TYPE;
use reqwest::{Method, Url};
use serde::Deserialize;
use serde_json::value::RawValue;
use tokio::sync::OnceCell;

use self::permissions::Permissions;
pub use self::permissions::{TAGGING, acl_permission};
pub use self::response::{Cause, Queued, is_forbidden, is_refusal};
use self::response::{Page, parse};
pub use self::types::*;

/// A server may refuse more than 15 min, so this leaves room for a clock that is off either way.
const SIGNATURE_LIFETIME: SignedDuration = SignedDuration::from_mins(10);
/// Listing VMs is the one slow thing that a management server does within a call.
const VM_LISTING_DEADLINE: Duration = Duration::from_secs(60);
/// A throttled call was not executed, so it is safe to repeat after the shared pause.
const ATTEMPTS_WHILE_THROTTLED: usize = 4;
/// The core's limit on a listing. The first page gives the total, so it is refused at once.
const MAX_ITEMS: usize = 100_000;

/// From 4.17, only addresses in state `Allocated` are listed without this filter, even by id or tag.
/// With it and no other filter, the whole free pool is listed too.
pub const IN_ANY_STATE: (&str, &str) = ("allocatedonly", "false");

type Parameters<'a> = [(&'a str, &'a str)];

pub struct Endpoint {
    pub url: Url,
    pub key: Secret,
    pub secret: Secret,
}

pub struct Api {
    pub permissions: Permissions,
    http: Http,
    endpoint: Endpoint,
    /// As configured: a UUID or a name.
    project: Option<String>,
    resolved_project: OnceCell<String>,
}

impl Api {
    pub fn new(http: Http, endpoint: Endpoint, project: Option<String>) -> Self {
        Self {
            permissions: Permissions::default(),
            http,
            endpoint,
            project,
            resolved_project: OnceCell::new(),
        }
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
        let read =
            |value: &RawValue| parse::<Capabilities>(value)?.capability.cloudstackversion.parse();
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
        self.all_pages(&self.scoped::<T>(filters).await?).await
    }

    /// A listing that the Go controller does without, so that a role cut to its needs may lack it.
    pub async fn optional<T: Listed>(
        &self,
        listing: impl Future<Output = Result<Vec<T>>>,
    ) -> Result<Vec<T>> {
        Ok(self.permissions.optional(T::COMMAND, listing).await?.unwrap_or_default())
    }

    /// The cheapest call of a listing's command, to learn whether it works.
    pub async fn probe<T: Listed>(&self) -> Result<()> {
        let parameters = self.scoped::<T>(&[("page", "1"), ("pagesize", "1")]).await?;
        self.page::<T>(&parameters).await.map(drop)
    }

    async fn scoped<'a, T: Listed>(
        &'a self,
        filters: &Parameters<'a>,
    ) -> Result<Vec<(&'a str, &'a str)>> {
        let mut parameters = filters.to_vec();
        if T::SCOPED {
            parameters.push(("listall", "true"));
            parameters.extend(self.project().await?);
        }
        Ok(parameters)
    }

    /// One entity; `None` only if the server says plainly that it has none with this id.
    pub async fn get<T: Listed>(&self, id: &str, details: &Parameters<'_>) -> Result<Option<T>> {
        let mut filters = [details, &[("id", id)]].concat();
        filters.extend((T::COMMAND == Address::COMMAND).then_some(IN_ANY_STATE));
        match self.list::<T>(&filters).await {
            Ok(items) if items.is_empty() => Ok(None),
            Ok(items) => match items.into_iter().find(|item| item.id() == id) {
                None => Err(Error::transient(format!(
                    "{}: the response is about another id than {id}",
                    T::COMMAND
                ))),
                found => Ok(found),
            },
            Err(error) if Cause::of(&error) == Some(Cause::UnknownId) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// An entity that something else has just pointed to.
    pub async fn require<T: Listed>(&self, id: &str) -> Result<T> {
        self.get(id, &[])
            .await?
            .ok_or_else(|| Error::transient(format!("{}: {id} was not found", T::COMMAND)))
    }

    /// The server's page size is unknown and may not be exceeded, so the first response sets it.
    async fn all_pages<T: Listed>(&self, parameters: &Parameters<'_>) -> Result<Vec<T>> {
        paginate(Cursor::default(), |cursor| async move {
            let (number, size) = ((cursor.pages + 1).to_string(), cursor.size.to_string());
            let paging = [("page", number.as_str()), ("pagesize", &size)];
            let paging = if cursor.pages == 0 { &[] } else { &paging[..] };
            let page = self.page::<T>(&[parameters, paging].concat()).await?;
            cursor.advance(page).map_err(|error| error.context(T::COMMAND))
        })
        .await
    }

    async fn page<T: Listed>(&self, parameters: &Parameters<'_>) -> Result<Page<T>> {
        self.call(Method::GET, T::COMMAND, parameters, Page::read).await
    }

    /// Sends a changing command, all of which run as jobs.
    pub async fn submit(
        &self,
        command: &'static str,
        parameters: &Parameters<'_>,
    ) -> Result<Queued> {
        self.call(Method::POST, command, parameters, |value| parse(value)).await
    }

    /// [`submit`](Self::submit) for a command that records an entity before it responds.
    pub async fn create(
        &self,
        command: &'static str,
        parameters: &Parameters<'_>,
    ) -> Result<Queued> {
        let queued =
            Some(self.submit(command, parameters).await?).filter(|queued| !queued.id.is_empty());
        queued.ok_or_else(|| Error::transient(format!("{command}: the response has no id")))
    }

    /// A job's result, or `None` while it runs.
    pub async fn poll(&self, job: &str) -> Result<Option<Result<()>>> {
        self.call(Method::GET, "queryAsyncJobResult", &[("jobid", job)], response::job_result).await
    }

    async fn call<T>(
        &self,
        method: Method,
        command: &'static str,
        parameters: &Parameters<'_>,
        read: impl FnOnce(&RawValue) -> Result<T>,
    ) -> Result<T> {
        let mut attempts = 1;
        // An error may quote the query, and a signature is redacted only while its `Secret` exists.
        let (response, _signature) = loop {
            let (call, signature) = self.prepare(&method, command, parameters);
            // Every read of a plan nests this future, and unboxed they would fill a thread's stack.
            match Box::pin(call.send()).await {
                Err(error)
                    if error.kind() == ErrorKind::Throttled
                        && attempts < ATTEMPTS_WHILE_THROTTLED =>
                {
                    attempts += 1
                }
                response => break (response?, signature),
            }
        };
        response::unwrap(command, response.status, &response.body)
            .and_then(read)
            .map_err(|error| error.context(command))
    }

    /// The signed call, and its signature.
    fn prepare(
        &self,
        method: &Method,
        command: &'static str,
        parameters: &Parameters<'_>,
    ) -> (ccm_core::Call<'_>, Secret) {
        let Endpoint { url, key, secret } = &self.endpoint;
        let expires =
            (ccm_core::now() + SIGNATURE_LIFETIME).strftime("%Y-%m-%dT%H:%M:%SZ").to_string();
        let envelope = [
            ("command", command),
            ("apiKey", key.expose()),
            ("response", "json"),
            ("signatureversion", "3"),
            ("expires", &expires),
        ];
        let (query, signature) = signing::signed_query([parameters, &envelope].concat(), secret);
        let mut url = url.clone();
        if method == Method::POST {
            let request = self
                .http
                .request(Method::POST, url)
                .header(CONTENT_TYPE, "application/x-www-form-urlencoded");
            return (self.http.write(command, request.body(query)), signature);
        }
        url.set_query(Some(&query));
        let call = self.http.read(command, self.http.request(Method::GET, url));
        if [Vm::COMMAND, Member::COMMAND].contains(&command) {
            (call.with_deadline(VM_LISTING_DEADLINE), signature)
        } else {
            (call, signature)
        }
    }
}

/// Where a listing stands.
#[derive(Default)]
struct Cursor {
    pages: usize,
    /// The page size and the total, as the first page gave them.
    size: usize,
    count: usize,
    /// Items can shift between pages, and so come twice.
    seen: HashSet<String>,
}

impl Cursor {
    /// The page's new items, and the cursor for the next page if there is one.
    fn advance<T: Listed>(
        mut self,
        Page { count, mut items }: Page<T>,
    ) -> Result<(Vec<T>, Option<Self>)> {
        if self.pages == 0 {
            if count <= items.len() {
                return Ok((items, None));
            }
            page_count(count, items.len())?;
            (self.size, self.count) = (items.len(), count);
        }
        self.pages += 1;
        items.retain(|item| self.seen.insert(item.id().to_owned()));
        let has_more = !items.is_empty()
            && self.seen.len() < self.count
            && self.pages * self.size < self.count;
        Ok((items, has_more.then_some(self)))
    }
}

/// How many pages a listing needs, unless that is past a limit.
fn page_count(items: usize, page_size: usize) -> Result<usize> {
    if page_size == 0 {
        return Err(Error::transient(format!("the response counts {items} items and holds none")));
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
