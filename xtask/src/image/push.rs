//! Uploading an image, by the OCI distribution protocol.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use reqwest::header::{CONTENT_TYPE, HeaderName, LOCATION, WWW_AUTHENTICATE};
use reqwest::{Client, Method, RequestBuilder, Response, StatusCode, Url};
use serde_json::Value;

use super::credentials::Login;
use super::oci::Blob;
use super::{Image, Name};

pub async fn push(image: &Image, name: &Name, login: Login) -> Result<()> {
    let mut registry = Registry::new(name, login)?;
    registry.sign_in(&name.repository).await?;
    for blob in [&image.layer, &image.config] {
        registry.upload(blob).await?;
    }
    let url = registry.repository.join(&format!("manifests/{}", name.tag))?;
    let put = registry.request(Method::PUT, url).header(CONTENT_TYPE, image.manifest.media_type);
    send(put.body(image.manifest.bytes.clone())).await.map(drop)
}

struct Registry {
    http: Client,
    repository: Url,
    login: Login,
    token: Option<String>,
}

impl Registry {
    fn new(name: &Name, login: Login) -> Result<Self> {
        sandbox::install_crypto();
        let mut http = Client::builder().timeout(Duration::from_secs(300));
        let mut repository =
            Url::parse(&format!("https://{}/v2/{}/", name.registry, name.repository))?;
        // As with Docker, a registry on this machine speaks plain HTTP.
        if is_loopback(&repository) {
            repository = Url::parse(&repository.as_str().replacen("https", "http", 1))?;
            http = http.no_proxy();
        }
        Ok(Self { http: http.build()?, repository, login, token: None })
    }

    /// Trades the login for a token, if the registry asks for one.
    async fn sign_in(&mut self, repository: &str) -> Result<()> {
        let answer = self.http.get(self.repository.join("/v2/")?).send().await?;
        let challenge = header(&answer, WWW_AUTHENTICATE);
        if !challenge.to_ascii_lowercase().starts_with("bearer ") {
            return Ok(());
        }
        let parameter =
            |name: &str| challenge.split(&format!("{name}=\"")).nth(1)?.split('"').next();
        let realm = Url::parse(parameter("realm").context("the registry names no token service")?)?;
        ensure!(
            realm.scheme() == "https" || is_loopback(&realm),
            "the registry wants the login sent to {realm}, which is not encrypted"
        );
        let scope = format!("repository:{repository}:pull,push");
        let mut fields = vec![("scope", scope.as_str())];
        fields.extend(parameter("service").map(|service| ("service", service)));
        let request = match &self.login {
            Login::Anonymous => self.http.get(realm).query(&fields),
            Login::Password { user, password } => {
                self.http.get(realm).query(&fields).basic_auth(user, Some(password))
            }
            Login::IdentityToken(token) => {
                fields.extend([
                    ("grant_type", "refresh_token"),
                    ("client_id", "ccm"),
                    ("refresh_token", token),
                ]);
                self.http.post(realm).form(&fields)
            }
        };
        let issued: Value = send(request).await?.json().await?;
        let token = issued["token"].as_str().or(issued["access_token"].as_str());
        self.token = Some(token.context("the token service gave no token")?.to_owned());
        Ok(())
    }

    async fn upload(&self, blob: &Blob) -> Result<()> {
        let url = self.repository.join(&format!("blobs/{}", blob.digest))?;
        if self.request(Method::HEAD, url).send().await?.status().is_success() {
            return Ok(());
        }
        let start = self.request(Method::POST, self.repository.join("blobs/uploads/")?);
        let started = send(start.header("content-length", 0)).await?;
        let put = self.request(Method::PUT, started.url().join(header(&started, LOCATION))?);
        let put =
            put.query(&[("digest", &blob.digest)]).header(CONTENT_TYPE, "application/octet-stream");
        send(put.body(blob.bytes.clone())).await.map(drop)
    }

    /// An upload may be handed to another host, which must not see the credentials.
    fn request(&self, method: Method, url: Url) -> RequestBuilder {
        let is_registry = url.origin() == self.repository.origin();
        let request = self.http.request(method, url);
        match (&self.token, &self.login) {
            (Some(token), _) if is_registry => request.bearer_auth(token),
            (None, Login::Password { user, password }) if is_registry => {
                request.basic_auth(user, Some(password))
            }
            _ => request,
        }
    }
}

fn is_loopback(url: &Url) -> bool {
    matches!(url.host_str(), Some("localhost" | "127.0.0.1"))
}

fn header(answer: &Response, name: HeaderName) -> &str {
    answer.headers().get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
}

async fn send(request: RequestBuilder) -> Result<Response> {
    let answer = request.send().await?;
    let (status, path) = (answer.status(), answer.url().path().to_owned());
    match status {
        _ if status.is_success() => Ok(answer),
        StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => {
            bail!("{path}: {status}. Run `docker login` with an account that may push there")
        }
        _ => bail!("{path}: {status}: {:.300}", answer.text().await?),
    }
}
