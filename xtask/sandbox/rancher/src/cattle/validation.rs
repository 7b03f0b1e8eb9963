//! What Cattle refuses, and with which code.

use serde::Deserialize;
use serde_json::{Value, json};

use super::model::{Project, Rule, SERVICE};

/// The balancer's own health check listens here.
pub const HEALTH_CHECK_PORT: u16 = 42;

/// An error response.
#[derive(Debug, PartialEq, Eq)]
pub struct Refusal {
    pub status: u16,
    pub code: &'static str,
    pub field: Option<&'static str>,
}

impl Refusal {
    pub const NOT_FOUND: Self = Self::new(404, "Not Found");
    pub const METHOD_NOT_ALLOWED: Self = Self::new(405, "Method not allowed");

    pub const fn new(status: u16, code: &'static str) -> Self {
        Self { status, code, field: None }
    }

    pub const fn invalid(code: &'static str, field: &'static str) -> Self {
        Self { status: 422, code, field: Some(field) }
    }

    pub fn body(&self) -> Value {
        json!({
            "id": sandbox::uuid().to_string(), "type": "error", "status": self.status, "code": self.code,
            "fieldName": self.field, "message": null, "detail": null,
        })
    }
}

pub fn stack_name(name: Option<&Value>) -> Result<&str, Refusal> {
    let refuse = |code| Err(Refusal::invalid(code, "name"));
    let Some(name) = name.and_then(Value::as_str) else { return refuse("MissingRequired") };
    let allowed = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
    match name.len() {
        0 => refuse("MinLengthExceeded"),
        64.. => refuse("MaxLengthExceeded"),
        _ if !allowed || name.starts_with('-') || name.ends_with('-') => {
            refuse("InvalidCharacters")
        }
        _ => Ok(name),
    }
}

pub fn service_name(name: Option<&Value>) -> Result<&str, Refusal> {
    let name = stack_name(name)?;
    if name.contains("--") { Err(Refusal::invalid("InvalidCharacters", "name")) } else { Ok(name) }
}

/// The port that `[ip:][public:]private[/protocol]` opens on the host.
pub fn public_port(spec: &str) -> Result<u16, Refusal> {
    let refusal = |code| Refusal::invalid(code, "ports");
    let (ports, protocol) = spec.split_once('/').unwrap_or((spec, "tcp"));
    let (public, private) = match ports.split(':').collect::<Vec<_>>()[..] {
        [private] => (private, private),
        [public, private] | [_, public, private] => (public, private),
        _ => return Err(refusal("PortWrongFormat")),
    };
    let number = |text: &str, code| {
        let number: u64 = text.parse().map_err(|_| refusal("PortWrongFormat"))?;
        u16::try_from(number).ok().filter(|port| *port > 0).ok_or(refusal(code))
    };
    number(private, "PortInvalidPrivatePort")?;
    let public = number(public, "PortInvalidPublicPort")?;
    if matches!(protocol, "tcp" | "udp") { Ok(public) } else { Err(refusal("PortInvalidProtocol")) }
}

pub fn launch_config(config: &Value) -> Result<(), Refusal> {
    let mut specs = config.get("ports").and_then(Value::as_array).into_iter().flatten();
    specs.try_for_each(|spec| public_port(spec.as_str().unwrap_or_default()).map(drop))
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SentRule {
    source_port: Option<u16>,
    target_port: Option<u16>,
    protocol: Option<String>,
    service_id: Option<String>,
    backend_name: Option<Box<str>>,
}

impl Project {
    pub(super) fn check_rule(&self, sent: SentRule) -> Result<Rule, Refusal> {
        let missing = |field| Refusal::invalid("MissingRequired", field);
        let source_port = sent.source_port.ok_or(missing("sourcePort"))?;
        if source_port == HEALTH_CHECK_PORT {
            return Err(Refusal::invalid(
                "InvalidOption",
                "Port 42 is reserved for the health check",
            ));
        }
        let protocol = sent.protocol.as_deref().unwrap_or("http");
        let protocol = ["http", "tcp", "https", "tls", "sni", "udp"]
            .into_iter()
            .find(|known| *known == protocol);
        let service = SERVICE.parse(&sent.service_id.ok_or(missing("serviceId"))?);
        Ok(Rule {
            source_port,
            target_port: sent.target_port.ok_or(missing("targetPort"))?,
            protocol: protocol.ok_or(Refusal::invalid("InvalidOption", "protocol"))?,
            service: service
                .filter(|id| {
                    self.services.get(id).is_some_and(|service| service.state != "removed")
                })
                .ok_or(Refusal::invalid("InvalidReference", "serviceId"))?,
            backend_name: sent.backend_name,
        })
    }
}
