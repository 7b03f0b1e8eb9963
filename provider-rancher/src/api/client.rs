//! How any call reaches Cattle: the key, the origin, paging, and what a refusal means.

use std::time::Duration;

use ccm_core::{Answer, Error, ErrorKind, Http, Result};
use reqwest::header::ACCEPT;
use reqwest::{Method, RequestBuilder, Url};
use secrecy::ExposeSecret;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::wire::{Page, Problem};
use crate::config::{ApiKey, Config};

/// Ten times the nodes that Kubernetes allows.
const MAX_ITEMS: usize = 50_000;

/// Cattle's codes for a write that rested on something which has changed since it was read.
const OUTDATED: [&str; 7] = [
    "Conflict",
    "Not Found",
    "Method not allowed",
    "NotUnique",
    "ActionNotAvailable",
    "InvalidReference",
    "InvalidState",
];

pub struct Client {
    http: Http,
    root: Url,
    key: Option<ApiKey>,
    timeout: Duration,
}

impl Client {
    pub fn new(http: Http, config: &Config) -> Self {
        Self {
            http,
            root: config.cattle_url.clone(),
            key: config.key.clone(),
            timeout: config.request_timeout,
        }
    }

    /// A link's path and query on the configured origin, so that the key goes nowhere else. Behind a
    /// proxy, Cattle's links often name an origin that does not work anyway.
    pub fn rebase(&self, link: Option<&str>) -> Result<Url> {
        let link = link.and_then(|link| self.root.join(link).ok());
        let link =
            link.ok_or_else(|| Error::transient("Cattle's answer lacks a link that is needed"))?;
        let mut url = self.root.clone();
        url.set_path(link.path());
        url.set_query(link.query());
        Ok(url)
    }

    pub async fn get_root(&self) -> Result<Answer> {
        self.read("getRoot", self.root.clone()).await
    }

    /// One resource, or `None` if Cattle itself, and not a proxy, says that there is none.
    pub async fn get<T: DeserializeOwned>(
        &self,
        operation: &'static str,
        url: Url,
    ) -> Result<Option<T>> {
        let answer = self.send_read(operation, url).await?;
        if answer.status == 404 && problem(&answer).is_some() {
            return Ok(None);
        }
        accept(answer).and_then(|answer| answer.json()).map_err(|error| error.context(operation))
    }

    /// Every item of a collection.
    pub async fn list<T: DeserializeOwned>(
        &self,
        operation: &'static str,
        url: Url,
    ) -> Result<Vec<T>> {
        let mut items = Vec::new();
        self.visit(operation, url, |item| items.push(item)).await?;
        Ok(items)
    }

    /// Hands over a collection's items, holding one page at a time.
    pub async fn visit<T: DeserializeOwned>(
        &self,
        operation: &'static str,
        mut url: Url,
        mut take: impl FnMut(T),
    ) -> Result<()> {
        let over_limit = |limit, what| {
            Error::transient(format!("{operation}: over the limit of {limit} {what} per listing"))
        };
        let mut count = 0;
        for _ in 0..Http::MAX_PAGES {
            let page: Page<T> = self
                .read(operation, url)
                .await?
                .json()
                .map_err(|error| error.context(operation))?;
            count += page.data.len();
            if count > MAX_ITEMS {
                return Err(over_limit(MAX_ITEMS, "items"));
            }
            page.data.into_iter().for_each(&mut take);
            match page.pagination.next.filter(|next| !next.is_empty()) {
                Some(next) => url = self.rebase(Some(&next))?,
                None => return Ok(()),
            }
        }
        Err(over_limit(Http::MAX_PAGES, "pages"))
    }

    /// Sends a write once. If it rested on an outdated read, the error is a [conflict](ErrorKind::Conflict).
    pub async fn write(
        &self,
        operation: &'static str,
        method: Method,
        url: Url,
        body: Option<impl Serialize>,
    ) -> Result<Answer> {
        // The body may have a rule for every node, so only its text is held while Cattle works.
        let request = self.request(method, url);
        let request = body.into_iter().fold(request, |request, body| request.json(&body));
        let answer = self.http.write(operation, request).with_deadline(self.timeout).send().await?;
        let is_outdated =
            problem(&answer).is_some_and(|problem| OUTDATED.contains(&problem.code.as_str()));
        let error = match accept(answer) {
            // A proxy's page that says 200 does not mean that Cattle did anything.
            Ok(answer) => match answer.json::<serde::de::IgnoredAny>() {
                Ok(_) => return Ok(answer),
                Err(error) => error,
            },
            Err(error) if is_outdated => error.with_kind(ErrorKind::Conflict),
            Err(error) => error,
        };
        Err(error.context(operation))
    }

    async fn read(&self, operation: &'static str, url: Url) -> Result<Answer> {
        accept(self.send_read(operation, url).await?).map_err(|error| error.context(operation))
    }

    async fn send_read(&self, operation: &'static str, url: Url) -> Result<Answer> {
        self.http
            .read(operation, self.request(Method::GET, url))
            .with_deadline(self.timeout)
            .send()
            .await
    }

    fn request(&self, method: Method, url: Url) -> RequestBuilder {
        // Without this header Cattle may answer with its HTML browser.
        let request = self.http.request(method, url).header(ACCEPT, "application/json");
        match &self.key {
            Some(key) => {
                request.basic_auth(key.access.expose_secret(), Some(key.secret.expose_secret()))
            }
            None => request,
        }
    }
}

/// Cattle's own account of a failure.
fn problem(answer: &Answer) -> Option<Problem> {
    if answer.is_success() { None } else { answer.json().ok() }
}

fn accept(answer: Answer) -> Result<Answer> {
    if answer.is_success() {
        return Ok(answer);
    }
    let cause = problem(&answer).map_or("the answer is not Cattle's".to_owned(), |problem| {
        let details = [problem.field_name, problem.message].into_iter().flatten();
        details.fold(problem.code, |cause, detail| format!("{cause}, {detail}"))
    });
    let error = Error::from_status(answer.status, format_args!("{cause:.300}"));
    Err(match answer.status {
        300..=399 => {
            error.remedy("redirects are not followed, so set the Cattle URL to their destination")
        }
        401 => error
            .remedy("check the access key and secret key: both must be set, and active in Rancher"),
        403 => error.remedy("use an API key of the cluster's environment that is not read-only"),
        _ => error,
    })
}
