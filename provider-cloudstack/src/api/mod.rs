//! CloudStack's API: signed calls, paged listings and asynchronous jobs. Nothing here knows Kubernetes.

mod permissions;
mod response;
mod signing;
mod types;

use std::collections::HashSet;
use std::sync::OnceLock;
use std::time::Duration;

use ccm_core::{Error, ErrorKind, Http, Result, Secret, Snapshot, ago, paginate};
use k8s_openapi::jiff::SignedDuration;
use reqwest::header::CONTENT_TYPE;
use reqwest::{Method, Url};
use serde::Deserialize;
use serde_json::value::RawValue;
use tokio::sync::OnceCell;

use self::permissions::Permissions;
pub use self::permissions::{TAGGING, acl_permission};
pub use self::response::{CONSERVE_REMEDY, Cause, Job, Queued, is_forbidden, is_refusal};
use self::response::{Page, parse};
pub use self::types::*;

/// A server may refuse more than 15 min, so this leaves room for a clock that is off either way.
const SIGNATURE_LIFETIME: SignedDuration = SignedDuration::from_mins(10);
/// A listing of VMs is slow, and a request for an address may wait for the account's lock.
const SLOW_COMMANDS: [&str; 3] = [Vm::COMMAND, Member::COMMAND, "associateIpAddress"];
const SLOW_DEADLINE: Duration = Duration::from_secs(60);
/// A network's services and ACL list, and the server's version, hardly ever change.
pub const SETTINGS_LIFETIME: Duration = Duration::from_secs(60);
/// A throttled call was not executed, so it is safe to repeat after the shared pause.
const ATTEMPTS_WHILE_THROTTLED: usize = 4;
/// The core's limit on a listing. The first page gives the total, so it is refused at once.
const MAX_ITEMS: usize = 100_000;

const UNPAGED: (&str, &str) = ("pagesize", "-1");
const FORM: &str = "application/x-www-form-urlencoded";

/// From 4.17, only addresses in state `Allocated` are listed without this filter, even by id or tag.
/// With it and no other filter, the whole free pool is listed too.
pub const IN_ANY_STATE: (&str, &str) = ("allocatedonly", "false");

type Parameters<'a> = [(&'a str, &'a str)];
/// The parameter `projectid`, or none for the key's own account.
type Scope<'a> = Option<(&'a str, &'a str)>;

pub struct Endpoint {
    pub url: Url,
    pub key: Secret,
    pub secret: Secret,
    /// A project's UUID or name.
    pub project: Option<String>,
    /// The server's, for a key that may not ask for it.
    pub version: Option<Version>,
}

pub struct Api {
    pub permissions: Permissions,
    http: Http,
    endpoint: Endpoint,
    project_id: OnceCell<String>,
    /// Holds the error if the key's role may not ask.
    version: Snapshot<Result<Version>>,
}

impl Api {
    pub fn new(http: Http, endpoint: Endpoint) -> Self {
        let (permissions, project_id, version) = Default::default();
        Self { permissions, http, endpoint, project_id, version }
    }

    /// The configured version, or the server's. Unlike the Go controller's probe, this one is open
    /// to the User role.
    pub async fn version(&self) -> Result<Version> {
        #[derive(Deserialize)]
        struct Capabilities {
            capability: Capability,
        }
        #[derive(Deserialize)]
        struct Capability {
            cloudstackversion: String,
        }
        if let Some(version) = self.endpoint.version {
            return Ok(version);
        }
        let read = |it: &RawValue| parse::<Capabilities>(it)?.capability.cloudstackversion.parse();
        let ask = async {
            match self.call(Method::GET, "listCapabilities", &[], read).await {
                Err(error) if !is_forbidden(&error) => Err(error),
                answer => Ok(answer),
            }
        };
        Result::clone(&*self.version.since(ago(SETTINGS_LIFETIME), ask).await?)
    }

    pub async fn project(&self) -> Result<Scope<'_>> {
        let id = match &self.endpoint.project {
            None => return Ok(None),
            Some(id) if is_uuid(id) => id,
            Some(name) => self.project_id.get_or_try_init(|| self.project_named(name)).await?,
        };
        Ok(Some(("projectid", id)))
    }

    async fn project_named(&self, name: &str) -> Result<String> {
        let mut projects = self.all_pages::<Project>(&[("name", name)], None).await?;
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

    /// Every match in the configured project or account.
    pub async fn list<T: Listed>(&self, filters: &Parameters<'_>) -> Result<Vec<T>> {
        self.all_pages(filters, self.project().await?).await
    }

    /// A listing that the Go controller does without, so that a role cut to its needs may lack it.
    pub async fn list_if_allowed<T: Listed>(&self, filters: &Parameters<'_>) -> Result<Vec<T>> {
        Ok(self.permissions.optional(T::COMMAND, self.list(filters)).await?.unwrap_or_default())
    }

    /// The cheapest call of a listing's command, to learn whether it works.
    pub async fn probe<T: Listed>(&self) -> Result<()> {
        self.page::<T>(&[("page", "1"), ("pagesize", "1")], self.project().await?).await.map(drop)
    }

    /// One entity; `None` only if the server says plainly that it has none with this id.
    pub async fn get<T: Listed>(&self, id: &str, details: &Parameters<'_>) -> Result<Option<T>> {
        let mut filters = [details, &[("id", id)]].concat();
        filters.extend((T::COMMAND == Address::COMMAND).then_some(IN_ANY_STATE));
        let items = match self.list::<T>(&filters).await {
            Err(error) if Cause::of(&error) == Some(Cause::UnknownId) => return Ok(None),
            items => items?,
        };
        if items.iter().all(|item| item.id() != id) && !items.is_empty() {
            let problem = format!("{}: the response is about another id than {id}", T::COMMAND);
            return Err(Error::transient(problem));
        }
        Ok(items.into_iter().find(|item| item.id() == id))
    }

    /// An entity that something else has just pointed to.
    pub async fn require<T: Listed>(&self, id: &str) -> Result<T> {
        self.get(id, &[])
            .await?
            .ok_or_else(|| Error::transient(format!("{}: {id} was not found", T::COMMAND)))
    }

    /// The server's page size is unknown and may not be exceeded, so the first response sets it.
    /// Items that sort alike can change places between two pages, so that one comes twice and one
    /// never. Then all are asked for in one response.
    async fn all_pages<T: Listed>(
        &self,
        filters: &Parameters<'_>,
        project: Scope<'_>,
    ) -> Result<Vec<T>> {
        let first_count = &OnceLock::new();
        let items = paginate(Cursor::default(), |cursor| async move {
            let (number, size) = ((cursor.pages + 1).to_string(), cursor.size.to_string());
            let paging = [("page", number.as_str()), ("pagesize", &size)];
            let paging = if cursor.pages == 0 { &[] } else { &paging[..] };
            let page = self.page::<T>(&[filters, paging].concat(), project).await?;
            first_count.get_or_init(|| page.count);
            cursor.advance(page).map_err(|error| error.context(T::COMMAND))
        });
        let is_whole = |items: &Vec<T>| first_count.get().is_none_or(|count| items.len() >= *count);
        if let Some(items) = Some(items.await?).filter(is_whole) {
            return Ok(items);
        }
        let Page { count, items } =
            self.page::<T>(&[filters, &[UNPAGED]].concat(), project).await?;
        if items.len() < count {
            let problem = format!("the listing holds {} of its {count} items", items.len());
            return Err(Error::transient(problem).context(T::COMMAND));
        }
        Ok(items)
    }

    async fn page<T: Listed>(&self, filters: &Parameters<'_>, scope: Scope<'_>) -> Result<Page<T>> {
        let scope = [("listall", "true")].into_iter().chain(scope).filter(|_| T::SCOPED);
        let parameters = Vec::from_iter(filters.iter().copied().chain(scope));
        self.call(Method::GET, T::COMMAND, &parameters, Page::read).await
    }

    /// Whether a deletion failed only because its entity is gone. That has the same code as many
    /// other refusals, so it is looked up.
    pub async fn is_gone<T: Listed>(&self, id: &str, error: &Error) -> Result<bool> {
        Ok(error.status() == Some(431) && !id.is_empty() && self.get::<T>(id, &[]).await?.is_none())
    }

    /// Sends a changing command, all of which run as jobs.
    pub async fn submit(&self, command: &'static str, with: &Parameters<'_>) -> Result<Queued> {
        self.call(Method::POST, command, with, |value| parse(value)).await
    }

    /// [`submit`](Self::submit) for a command that records an entity before it responds.
    pub async fn create(&self, command: &'static str, with: &Parameters<'_>) -> Result<Queued> {
        let queued = Some(self.submit(command, with).await?).filter(|it| !it.id.is_empty());
        queued.ok_or_else(|| Error::transient(format!("{command}: the response has no id")))
    }

    pub async fn job(&self, id: &str) -> Result<Job> {
        self.call(Method::GET, "queryAsyncJobResult", &[("jobid", id)], Job::read).await
    }

    /// A job's result, or `None` while it runs.
    pub async fn poll(&self, id: &str) -> Result<Option<Result<()>>> {
        Ok(self.job(id).await?.result)
    }

    async fn call<T>(
        &self,
        method: Method,
        command: &'static str,
        parameters: &Parameters<'_>,
        read: impl FnOnce(&RawValue) -> Result<T>,
    ) -> Result<T> {
        let mut attempts = 1..ATTEMPTS_WHILE_THROTTLED;
        // An error may quote the query, and a signature is redacted only while its `Secret` exists.
        let (response, _signature) = loop {
            let (call, signature) = self.prepare(&method, command, parameters);
            // Every read of a plan nests this future, and unboxed they would fill a thread's stack.
            let response = Box::pin(call.send()).await;
            let is_throttled = response.as_ref().is_err_and(|it| it.kind() == ErrorKind::Throttled);
            if !is_throttled || attempts.next().is_none() {
                break (response?, signature);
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
        let Endpoint { url, key, secret, .. } = &self.endpoint;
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
        let call = if method == Method::POST {
            let request = self.http.request(Method::POST, url).body(query);
            self.http.write(command, request.header(CONTENT_TYPE, FORM))
        } else {
            url.set_query(Some(&query));
            self.http.read(command, self.http.request(Method::GET, url))
        };
        let call = call.with_pause_in_body(response::pause);
        let is_slow = SLOW_COMMANDS.contains(&command);
        (if is_slow { call.with_deadline(SLOW_DEADLINE) } else { call }, signature)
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
