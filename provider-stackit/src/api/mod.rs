//! STACKIT's IaaS and network load balancer APIs: the wire, and no decisions.

mod iaas;
mod nlb;
pub(crate) mod transport;
pub(crate) mod wire;

use std::sync::Arc;
use std::time::Duration;

use ccm_core::{Answer, Error, ErrorKind, Result, Setup, path_segment};
use reqwest::header::CONTENT_TYPE;
use reqwest::{Method, Url};
use secrecy::ExposeSecret;
use serde::Serialize;
use serde::de::DeserializeOwned;

pub(crate) use self::iaas::Iaas;
pub(crate) use self::nlb::{Login, Nlb};
use self::transport::{Transport, explanation, refusal};
use crate::auth::Authenticator;
use crate::config::Config;

const EMERGENCY_TOKEN: &str = "STACKIT_LB_API_EMERGENCY_TOKEN";
/// A listing of servers cannot be paged, and carries each one's user data.
const MAX_LISTING_BYTES: usize = 128 << 20;

pub(crate) struct Apis {
    pub iaas: Iaas,
    pub nlb: Arc<Nlb>,
    pub authenticator: Arc<Authenticator>,
}

impl Apis {
    /// Finds the credentials, without a call.
    pub fn connect(setup: &Setup, config: &Config) -> Result<Self> {
        let transport = Transport::new(setup)?;
        let authenticator = Arc::new(Authenticator::discover(setup, transport.clone())?);
        let emergency = setup.env(EMERGENCY_TOKEN).map(|token| {
            let host = config.load_balancer_api.authority();
            tracing::warn!("calling the load balancer API at {host} with {EMERGENCY_TOKEN}");
            Arc::new(Authenticator::fixed(EMERGENCY_TOKEN, token, transport.clone()))
        });
        let (project, region) = (path_segment(&config.project_id), path_segment(&config.region));
        let client = |base: &Url, setting, authenticator: &Arc<Authenticator>| Client {
            transport: transport.clone(),
            authenticator: authenticator.clone(),
            prefix: format!(
                "{}/v2/projects/{project}/regions/{region}",
                base.as_str().trim_end_matches('/')
            ),
            setting,
        };
        let nlb_authenticator = emergency.as_ref().unwrap_or(&authenticator);
        let nlb = client(&config.load_balancer_api, "loadBalancerApi", nlb_authenticator);
        Ok(Self {
            iaas: Iaas(client(&config.iaas_api, "iaasApi", &authenticator)),
            nlb: Arc::new(Nlb::new(nlb)),
            authenticator,
        })
    }
}

/// One operation of an API, under the name that the Go controller's metrics give it.
struct Operation {
    name: &'static str,
    method: Method,
    permission: &'static str,
}

impl Operation {
    const fn new(name: &'static str, method: Method, permission: &'static str) -> Self {
        Self { name, method, permission }
    }
}

#[derive(Default)]
struct Body<'a> {
    json: Option<Vec<u8>>,
    /// What in it must never reach an error.
    secret: &'a str,
}

impl Body<'_> {
    fn of(value: &impl Serialize) -> Result<Self> {
        let json = serde_json::to_vec(value).map_err(|cause| Error::from_cause(&cause))?;
        Ok(Self { json: Some(json), secret: "" })
    }
}

/// One API, within our project and region.
struct Client {
    transport: Transport,
    authenticator: Arc<Authenticator>,
    prefix: String,
    /// The key of its URL under `global.apiEndpoints`.
    setting: &'static str,
}

impl Client {
    async fn call<T: DeserializeOwned>(
        &self,
        operation: &Operation,
        path: &str,
        body: Body<'_>,
    ) -> Result<T> {
        let answer = self.exchange(operation, path, &body).await?;
        self.decode(operation, &answer, &body)
    }

    /// `None` for a 404 that may come from the API and mean the thing itself. It is not yet proof:
    /// a gateway says the same of a path that it does not know.
    async fn find<T: DeserializeOwned>(
        &self,
        operation: &Operation,
        path: &str,
    ) -> Result<Option<T>> {
        let answer = self.exchange(operation, path, &Body::default()).await?;
        let is_about_the_thing = |answer| match explanation(answer) {
            Some(text) => !text.to_lowercase().starts_with("project"),
            None => answer.body.is_empty(),
        };
        if answer.status == 404 && is_about_the_thing(&answer) {
            return Ok(None);
        }
        self.decode(operation, &answer, &Body::default()).map(Some)
    }

    async fn exchange(&self, operation: &Operation, path: &str, body: &Body<'_>) -> Result<Answer> {
        let url = Url::parse(&format!("{}/{path}", self.prefix))
            .map_err(|cause| Error::from_cause(&cause))?;
        let (Operation { name, method, .. }, http) = (operation, self.transport.http());
        let mut is_retry = false;
        loop {
            let token = self.authenticator.token().await?;
            let prepare = |request: reqwest::RequestBuilder| {
                let mut request = request.bearer_auth(token.expose_secret());
                if let Some(json) = &body.json {
                    request = request.header(CONTENT_TYPE, "application/json").body(json.clone());
                }
                match *method {
                    Method::GET if name.starts_with("List") => {
                        http.read(name, request).with_limit(MAX_LISTING_BYTES)
                    }
                    Method::GET => http.read(name, request),
                    Method::POST => {
                        let id = uuid::Uuid::new_v4().to_string();
                        http.write(name, request.header("x-request-id", id)).without_throttling()
                    }
                    _ => http.write(name, request),
                }
            };
            let answer = self.transport.send(name, method, &url, prepare).await?;
            // A 401 means that nothing was done, so even a write may be sent again.
            if answer.status != 401 || !self.authenticator.discard(&token).await || is_retry {
                return Ok(answer);
            }
            is_retry = true;
        }
    }

    fn decode<T: DeserializeOwned>(
        &self,
        operation: &Operation,
        answer: &Answer,
        body: &Body<'_>,
    ) -> Result<T> {
        if answer.is_success() {
            return answer.json().map_err(|error| error.context(operation.name));
        }
        let error = refusal(answer, body.secret).context(operation.name);
        let scope = "check global.projectId and global.region";
        Err(match answer.status {
            401 => error.remedy(format!("check {}", self.authenticator.name())),
            403 => error.remedy(format!(
                "{scope}, and that the service account has the permission {}",
                operation.permission
            )),
            404 => error.remedy(format!("{scope}, and global.apiEndpoints.{}", self.setting)),
            // To a create, the API's 429 means a full quota. A gateway's still means throttling.
            429 => match (answer.header("retry-after"), explanation(answer)) {
                (None, Some(_)) => error.with_kind(ErrorKind::Invalid).remedy(nlb::QUOTA_REMEDY),
                (seconds, _) => {
                    let asked = seconds.and_then(|it| it.parse().ok()).map(Duration::from_secs);
                    error.with_retry_after(self.transport.http().throttle(asked))
                }
            },
            _ => error,
        })
    }
}

/// Whether it is a UUID as STACKIT writes them, in lower case.
pub(crate) fn is_uuid(text: &str) -> bool {
    uuid::Uuid::try_parse(text).is_ok_and(|uuid| uuid.to_string() == text)
}
