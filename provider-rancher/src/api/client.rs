//! How any call reaches Cattle: the key, the origin, paging, and what a refusal means.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use ccm_core::{Answer, Error, ErrorKind, Http, Result, Secret, excerpt, paginate};
use reqwest::header::ACCEPT;
use reqwest::{Method, RequestBuilder, Url};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::wire::{Page, Problem};
use crate::config::{ApiKey, Config};

/// Cattle's codes for a write that rested on something which has changed since it was read.
const OUTDATED: [&str; 6] = [
    "Conflict",
    "Not Found",
    "NotUnique",
    "ActionNotAvailable",
    "InvalidReference",
    "InvalidState",
];

/// Ten times the Services that Kubernetes itself is tested with.
const MOST_VISITED: usize = 100_000;

/// What the metrics and the errors call an operation.
pub type Name = &'static str;

pub const WRITING_KEY: &str = "use an API key of the cluster's environment that is not read-only";

pub struct Client {
    http: Http,
    config: Config,
    /// The key as it is sent, held so that it is redacted from a response that quotes the request.
    _login: Option<Secret>,
}

impl Client {
    pub fn new(http: Http, config: &Config) -> Self {
        let login = |ApiKey { access, secret }: &ApiKey| {
            Secret::new(STANDARD.encode([access.expose(), secret.expose()].join(":")))
        };
        Self { http, config: config.clone(), _login: config.key.as_ref().map(login) }
    }

    /// A link's path and query on the configured origin, so that the key goes nowhere else. Behind a
    /// proxy, Cattle's links often name an origin that does not work anyway.
    pub fn rebase(&self, link: Option<&str>) -> Result<Url> {
        let mut url = self.config.cattle_url.clone();
        let link = link.and_then(|link| url.join(link).ok());
        let link =
            link.ok_or_else(|| Error::transient("Cattle's response lacks a link that is needed"))?;
        url.set_path(link.path());
        url.set_query(link.query());
        Ok(url)
    }

    pub async fn get_root(&self) -> Result<Answer> {
        let response = self.read("getRoot", self.config.cattle_url.clone()).await?;
        accept(&response).map_err(|error| error.context("getRoot"))?;
        Ok(response)
    }

    /// One resource, or `None` if Cattle itself, and not a proxy, says that there is none.
    pub async fn get<T: DeserializeOwned>(&self, operation: Name, url: Url) -> Result<Option<T>> {
        let response = self.read(operation, url).await?;
        let is_absent = response.status == 404 && problem(&response).is_some();
        if is_absent { Ok(None) } else { decode(operation, &response) }
    }

    /// Every item of a collection.
    pub async fn list<T: DeserializeOwned>(&self, operation: Name, url: Url) -> Result<Vec<T>> {
        paginate(url, |url| self.page(url, operation)).await
    }

    /// Hands over a collection's items, holding one page at a time.
    pub async fn visit<T: DeserializeOwned, F: FnMut(T)>(
        &self,
        operation: Name,
        url: Url,
        take: F,
    ) -> Result<()> {
        let fetch = |(url, mut take, before): (Url, F, usize)| async move {
            let (items, next) = self.page(url, operation).await?;
            let visited = before + items.len();
            if visited > MOST_VISITED {
                let message = format!("the listing is over the limit of {MOST_VISITED} items");
                return Err(Error::transient(message));
            }
            items.into_iter().for_each(&mut take);
            Ok((Vec::<()>::new(), next.map(|next| (next, take, visited))))
        };
        paginate((url, take, 0), fetch).await.map(drop)
    }

    /// The items of one page, and the URL of the next.
    async fn page<T: DeserializeOwned>(
        &self,
        url: Url,
        operation: Name,
    ) -> Result<(Vec<T>, Option<Url>)> {
        let page: Page<T> = decode(operation, &self.read(operation, url).await?)?;
        let next = page.pagination.next.filter(|next| !next.is_empty());
        Ok((page.data, next.map(|next| self.rebase(Some(&next))).transpose()?))
    }

    /// Sends a write once. If it rested on an outdated read, the error is a [conflict](ErrorKind::Conflict).
    pub async fn write<T: DeserializeOwned>(
        &self,
        operation: Name,
        method: Method,
        url: Url,
        body: Option<impl Serialize>,
    ) -> Result<T> {
        // The body may have a rule for every node, so only its text is held while Cattle works.
        let request = self.request(method, url);
        let request = body.into_iter().fold(request, |request, body| request.json(&body));
        let call = self.http.write(operation, request).with_deadline(self.config.request_timeout);
        let response = call.send().await?;
        // The body is decoded even if nobody reads it: a proxy's page may say 200 too.
        decode(operation, &response).map_err(|error| match problem(&response) {
            Some(it) if OUTDATED.contains(&it.code.as_str()) => {
                error.with_kind(ErrorKind::Conflict)
            }
            _ => error,
        })
    }

    async fn read(&self, operation: Name, url: Url) -> Result<Answer> {
        let call = self.http.read(operation, self.request(Method::GET, url));
        call.with_deadline(self.config.request_timeout).send().await
    }

    fn request(&self, method: Method, url: Url) -> RequestBuilder {
        // Without this header Cattle may respond with its HTML browser.
        let request = self.http.request(method, url).header(ACCEPT, "application/json");
        match &self.config.key {
            // With access control off, Cattle would otherwise take a wrong key for the administrator's.
            Some(key) => request
                .basic_auth(key.access.expose(), Some(key.secret.expose()))
                .header("X-ENFORCE-AUTHENTICATION", "true"),
            None => request,
        }
    }
}

/// Cattle's own account of a failure.
fn problem(response: &Answer) -> Option<Problem> {
    if response.is_success() { None } else { response.json().ok() }
}

fn decode<T: DeserializeOwned>(operation: Name, response: &Answer) -> Result<T> {
    accept(response).and_then(|()| response.json()).map_err(|error| error.context(operation))
}

fn accept(response: &Answer) -> Result<()> {
    if response.is_success() {
        return Ok(());
    }
    let cause = problem(response).map_or("the response is not Cattle's".to_owned(), |problem| {
        let details = [problem.field_name, problem.message].into_iter().flatten();
        details.fold(problem.code, |cause, detail| format!("{cause}, {detail}"))
    });
    let error = Error::from_status(response.status, excerpt(&cause));
    Err(match response.status {
        300..=399 => {
            error.remedy("redirects are not followed, so set the Cattle URL to their destination")
        }
        401 => error
            .remedy("check the access key and secret key: both must be set, and active in Rancher"),
        // Cattle gives 405 for a method that the key's role lacks.
        403 | 405 => error.with_kind(ErrorKind::Denied).remedy(WRITING_KEY),
        _ => error,
    })
}
