//! Finds the credentials, in the places and the order of STACKIT's SDK.

use std::collections::HashMap;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use ccm_core::{Error, Result, Secret, Setup};
use reqwest::Url;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::jwt::{self, Credentials};
use crate::config::parse_url;

const EMAIL: &str = "STACKIT_SERVICE_ACCOUNT_EMAIL";
const KEY: &str = "STACKIT_SERVICE_ACCOUNT_KEY";
const PRIVATE_KEY: &str = "STACKIT_PRIVATE_KEY";
const TOKEN: &str = "STACKIT_SERVICE_ACCOUNT_TOKEN";
const FEDERATED_TOKEN_FILE: &str = "/var/run/secrets/stackit.cloud/serviceaccount/token";
const IDP_URL: &str = "https://accounts.stackit.cloud/oauth/v2/token";
const KEY_URL: &str = "https://service-account.api.stackit.cloud/token";

const JWT_BEARER: &str = "urn:ietf:params:oauth:grant-type:jwt-bearer";
const WORKLOAD_JWT: &str = "urn:schwarz:params:oauth:client-assertion-type:workload-jwt";

/// A way to a bearer token.
pub(super) struct Flow {
    /// The credentials in words.
    pub name: String,
    pub source: Source,
}

pub(super) enum Source {
    Fixed(Arc<Secret>),
    /// A token endpoint, which takes a form. The function gives a new assertion for the named field.
    Endpoint(Url, Vec<(&'static str, String)>, &'static str, Box<Assert>),
}

type Assert = dyn Fn() -> Result<String> + Send + Sync;

impl Flow {
    pub fn fixed(variable: &str, token: &str) -> Self {
        let source = Source::Fixed(Arc::new(Secret::new(token.trim())));
        Self { name: format!("the static token in {variable}"), source }
    }
}

/// The first flow that can be set up. Each one before it that was configured is reported.
pub(super) fn flow(setup: &Setup) -> Result<Flow> {
    let mut failures = Vec::new();
    let file = credentials_file(setup).unwrap_or_else(|error| {
        failures.push(error.context("the credentials file").to_string());
        HashMap::new()
    });
    let places = Places { setup, file };
    let flows: [(_, fn(&Places) -> _); 3] = [
        ("workload identity", workload_identity),
        ("the service account key", service_account_key),
        ("the static token", static_token),
    ];
    for (name, set_up) in flows {
        match set_up(&places) {
            Ok(None) => {}
            Ok(Some(flow)) => {
                failures.iter().for_each(|failure| tracing::warn!("passing over {failure}"));
                return Ok(flow);
            }
            Err(error) => failures.push(error.context(name).to_string()),
        }
    }
    Err(match failures.is_empty() {
        true => Error::invalid("no STACKIT credentials were found")
            .remedy(format!("set {KEY}_PATH, or {EMAIL} for workload identity, or {TOKEN}")),
        false => Error::invalid(failures.join("; ")).context("no STACKIT credentials are usable"),
    })
}

/// The environment, and the credentials file that may stand in for some of it.
struct Places<'a> {
    setup: &'a Setup,
    file: HashMap<String, Value>,
}

impl Places<'_> {
    fn in_file(&self, name: &str) -> Option<&str> {
        self.file.get(name)?.as_str().filter(|value| !value.is_empty())
    }

    /// The text that `<name>_PATH` points to or `name` holds, and where it was found.
    fn text(&self, name: &str) -> Result<Option<(String, String)>> {
        let path_name = format!("{name}_PATH");
        let in_environment = (self.setup.env(&path_name), self.setup.env(name));
        for place in [in_environment, (self.in_file(&path_name), self.in_file(name))] {
            match place {
                // The error would show the path.
                (Some(path), _) if path.trim_start().starts_with(['{', '-']) => {
                    return Err(Error::invalid(format!("{path_name} holds a key, not a path"))
                        .remedy(format!("set {name} instead")));
                }
                (Some(path), _) => return Ok(Some((self.setup.read_file(path)?, path.to_owned()))),
                (None, Some(text)) => return Ok(Some((text.to_owned(), name.to_owned()))),
                (None, None) => {}
            }
        }
        Ok(None)
    }
}

fn credentials_file(setup: &Setup) -> Result<HashMap<String, Value>> {
    let in_home = setup.env("HOME").map(|home| Path::new(home).join(".stackit/credentials.json"));
    let named = setup.env("STACKIT_CREDENTIALS_PATH").map(PathBuf::from);
    let Some(path) = named.or(in_home.filter(|path| path.exists())) else {
        return Ok(HashMap::new());
    };
    parse_json(&setup.read_file(&path)?, "a JSON object").map_err(|it| it.context(path.display()))
}

fn workload_identity(Places { setup, .. }: &Places) -> Result<Option<Flow>> {
    let Some(account) = setup.env(EMAIL) else { return Ok(None) };
    let file = setup.env("STACKIT_FEDERATED_TOKEN_FILE").unwrap_or(FEDERATED_TOKEN_FILE).to_owned();
    let url = setup.env("STACKIT_IDP_TOKEN_ENDPOINT").unwrap_or(IDP_URL);
    let url = parse_url("STACKIT_IDP_TOKEN_ENDPOINT", url)?;
    // The kubelet keeps renewing the cluster's token in that file.
    let assert = Box::new(move || read_federated_token(&file));
    assert()?;
    let form = vec![
        ("grant_type", "client_credentials".to_owned()),
        ("client_id", account.trim().to_owned()),
        ("client_assertion_type", WORKLOAD_JWT.to_owned()),
    ];
    let source = Source::Endpoint(url, form, "client_assertion", assert);
    Ok(Some(Flow { name: format!("the workload identity of {}", account.trim()), source }))
}

/// Read directly and not through [`Setup`], since the hourly renewal is no reason to reload.
fn read_federated_token(path: &str) -> Result<String> {
    let mut text = String::new();
    let read = std::fs::File::open(path).and_then(|it| it.take(1 << 20).read_to_string(&mut text));
    let problem = match read {
        Ok(_) if jwt::claims(text.trim()).is_some() => return Ok(text.trim().to_owned()),
        Ok(_) => "holds no JWT".to_owned(),
        Err(cause) => format!("cannot be read: {cause}"),
    };
    Err(Error::denied(format!("{path} {problem}"))
        .remedy("project a token there, or set STACKIT_FEDERATED_TOKEN_FILE"))
}

fn service_account_key(places: &Places) -> Result<Option<Flow>> {
    #[derive(Deserialize)]
    struct KeyFile {
        credentials: Credentials,
    }

    let Some((text, source)) = places.text(KEY)? else { return Ok(None) };
    let expected = "a key file with credentials.kid, .iss, .sub and .aud";
    let KeyFile { mut credentials } =
        parse_json(&text, expected).map_err(|it| it.context(&source))?;
    let embedded = credentials.private_key.take().map(|pem| (pem, source.clone()));
    let (pem, pem_source) = match (places.text(PRIVATE_KEY), embedded) {
        (Ok(Some(separate)), _) if !separate.0.is_empty() => separate,
        (Ok(_), Some(embedded)) => embedded,
        (Err(error), Some(embedded)) => {
            tracing::warn!("passing over the separate private key: {error}");
            embedded
        }
        (Err(error), None) => return Err(error),
        (Ok(_), None) => {
            return Err(Error::invalid(format!("{source} holds no private key"))
                .remedy(format!("set {PRIVATE_KEY}_PATH")));
        }
    };
    let in_key = credentials.token_endpoint.as_deref().filter(|url| !url.is_empty());
    let url = match places.setup.env("STACKIT_TOKEN_BASEURL") {
        Some(url) => parse_url("STACKIT_TOKEN_BASEURL", url)?,
        None => parse_url("credentials.tokenEndpoint", in_key.unwrap_or(KEY_URL))?,
    };
    let key = jwt::parse_private_key(&pem).map_err(|error| error.context(pem_source))?;
    let name = format!("the service account key {} of {}", credentials.kid, credentials.iss);
    let form = vec![("grant_type", JWT_BEARER.to_owned())];
    let assert = Box::new(move || credentials.assertion(&key));
    Ok(Some(Flow { name, source: Source::Endpoint(url, form, "assertion", assert) }))
}

fn static_token(places: &Places) -> Result<Option<Flow>> {
    let token = places.setup.env(TOKEN).or(places.in_file(TOKEN));
    Ok(token.map(|token| Flow::fixed(TOKEN, token)))
}

/// The parser's own message may quote a value, so only its position is passed on.
fn parse_json<T: DeserializeOwned>(text: &str, expected: &str) -> Result<T> {
    serde_json::from_str(text).map_err(|cause| {
        let (line, column) = (cause.line(), cause.column());
        Error::invalid(format!("line {line} column {column}: expected {expected}"))
    })
}
